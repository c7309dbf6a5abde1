"""The array interface that the reference uses, and its NumPy implementation.

It also uses arithmetic, `@`, slices, `reshape`, `swapaxes`, `sum` and `mean`, which are the same in PyTorch. Every
array is float32.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgeinfer.ir.program import Floats

Array = Any


class Arrays:
    score_values = 1 << 22  # attention scores held at a time
    recurrent_rows = 1  # tokens per chunk of the delta rule

    def __init__(self) -> None:
        self._triangles: dict[int, tuple[Array, Array, list[Array]]] = {}

    def upload(self, values: NDArray[Any]) -> Array:
        return values.astype(np.float32)

    def download(self, x: Array) -> Floats:
        return np.array(x, order="C")

    def zeros(self, shape: Sequence[int]) -> Array:
        return np.zeros(shape, np.float32)

    def is_out_of_memory(self, error: BaseException) -> bool:
        """Returns whether `error` is how this library reports a failed allocation."""
        return isinstance(error, MemoryError)

    def concat(self, parts: Sequence[Array], axis: int = 0) -> Array:
        """May return a single part without copying it."""
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis)

    def sqrt(self, x: Array) -> Array:
        return np.sqrt(x)

    def exp(self, x: Array) -> Array:
        return np.exp(x)

    def tanh(self, x: Array) -> Array:
        return np.tanh(x)

    def sigmoid(self, x: Array) -> Array:
        return (1 + np.tanh(x / 2)) / 2  # which cannot overflow

    def softplus(self, x: Array) -> Array:
        return np.logaddexp(x, 0)

    def softmax(self, x: Array) -> Array:
        """Over the last axis."""
        weights = np.exp(x - x.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True)

    def silu(self, x: Array) -> Array:
        return x * self.sigmoid(x)

    def gelu(self, x: Array) -> Array:
        """With the normal distribution's tail within 1e-7 (Abramowitz and Stegun 26.2.17). NumPy has no erf."""
        t = 1 / (1 + 0.2316419 * np.abs(x))
        series = t * (0.319381530 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))))
        tail = np.exp(-x * x / 2) * series / math.sqrt(2 * math.pi)
        return x * np.where(x < 0, tail, 1 - tail)

    def gelu_tanh(self, x: Array) -> Array:
        return x * self.sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))

    def triangles(self, size: int) -> tuple[Array, Array, list[Array]]:
        """Square masks of ones: where j <= i, where j < i, and the latter split by the top bit in which they differ."""
        if size not in self._triangles:
            i, j = np.indices((size, size))
            pairings = [self.upload((j < i) & ((i ^ j) >> bit == 1)) for bit in range((size - 1).bit_length())]
            self._triangles[size] = self.upload(j <= i), self.upload(j < i), pairings
        return self._triangles[size]
