"""Loads matrices into memory: as floats, quantized while loading, or from a packed model."""

from edgeinfer.weights.loader import PRECISIONS, Weights

__all__ = ["PRECISIONS", "Weights"]
