"""Estimates the standard deviation of the error that int8 activation quantization adds to an op's inputs.

A whole row or head shares one scale, so its largest magnitude determines the error of all its values.
"""

from functools import reduce

import numpy as np

from edgeinfer.ir.program import Floats, Op, SpanAttention

# The block sizes of the Hadamard rotation.
_MATMUL_BLOCK_SIZE = 64
_HEAD_BLOCK_SIZE = 32
_INT8_RELATIVE_ERROR = 1 / 127 / 12**0.5  # the standard deviation of int8 rounding, relative to the largest magnitude


def estimate_matmul_input_error(x: Floats, smoothing_scales: Floats) -> Floats:
    """Rows are quantized after smoothing, so a column that is scaled down has a larger error once it is scaled back."""
    max_magnitudes = _compute_rotated_absmax(x * smoothing_scales, _MATMUL_BLOCK_SIZE)
    deviations: Floats = _INT8_RELATIVE_ERROR * max_magnitudes / np.abs(smoothing_scales)
    return deviations


def estimate_attention_input_error(op: SpanAttention, operand: Op, x: Floats) -> Floats:
    """Queries and keys have one scale per head, and values one per channel. Keys and values are centered first."""
    if operand is not op.q:
        x = x - x.mean(axis=0)
    if operand is op.v:
        max_magnitudes: Floats = np.abs(x).max(axis=0)
    else:
        per_head = _compute_rotated_absmax(x.reshape(-1, op.head_size), _HEAD_BLOCK_SIZE)
        max_magnitudes = per_head.reshape(len(x), -1).repeat(op.head_size, 1)
    return _INT8_RELATIVE_ERROR * max_magnitudes


def _compute_rotated_absmax(rows: Floats, block_size: int) -> Floats:
    """Returns each row's largest magnitude after a blockwise Hadamard rotation, with the shape (rows, 1)."""
    hadamard_2x2 = np.array([[1, 1], [1, -1]], np.float32) * np.float32(0.5**0.5)
    rotation = reduce(np.kron, [hadamard_2x2] * (block_size.bit_length() - 1))
    padded = np.pad(rows, ((0, 0), (0, -rows.shape[1] % block_size)))
    rotated = padded.reshape(-1, block_size) @ rotation
    max_magnitudes: Floats = np.abs(rotated).reshape(len(rows), -1).max(axis=1, keepdims=True)
    return max_magnitudes
