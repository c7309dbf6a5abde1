"""Tensors that apply a PEFT update to a base tensor as their rows are read."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgeinfer.checkpoint.tensor import ComputedTensor, Tensor

_CHUNK_ROWS = 1024


class _UpdatedTensor(ComputedTensor):
    def __init__(self, base: Tensor) -> None:
        super().__init__(base.name, base.shape, base.file)
        self._base = base

    def _read_base(self, rows: range) -> NDArray[Any]:
        return self._base.read(rows.start, rows.stop)


class LoraLinear(_UpdatedTensor):
    """base + scale * B A."""

    def __init__(self, base: Tensor, lora_a: Tensor, lora_b: Tensor, scale: float) -> None:
        super().__init__(base)
        self._lora_a = lora_a
        self._lora_b = lora_b
        self._scale = scale

    def compute_rows(self, rows: range, out: NDArray[np.float32]) -> None:
        lora_b = self._lora_b.read(rows.start, rows.stop).astype(np.float32)
        np.matmul(lora_b, self._lora_a.read().astype(np.float32) * self._scale, out=out)
        out += self._read_base(rows)


class LoraEmbedding(_UpdatedTensor):
    """base + scale * (B A)^T, since PEFT stores the factors of an embedding table transposed."""

    def __init__(self, base: Tensor, lora_a: Tensor, lora_b: Tensor, scale: float) -> None:
        super().__init__(base)
        # A lookup reads single rows, so the factors stay in memory. In float64 a single row rounds to the same float32
        # as in a chunk, whichever summation order BLAS uses.
        self._left = lora_a.read().T
        self._right = lora_b.read().T.astype(np.float64) * scale

    def compute_rows(self, rows: range, out: NDArray[np.float32]) -> None:
        np.matmul(self._left[rows.start : rows.stop].astype(np.float64), self._right, out=out)
        out += self._read_base(rows)


class LoraBias(_UpdatedTensor):
    """base + scale * the bias of B."""

    def __init__(self, base: Tensor, lora_bias: Tensor, scale: float) -> None:
        super().__init__(base)
        self._update = lora_bias.read().astype(np.float32) * scale

    def compute_rows(self, rows: range, out: NDArray[np.float32]) -> None:
        out[:] = self._read_base(rows).astype(np.float32) + self._update[rows.start : rows.stop]


class DoraLinear(_UpdatedTensor):
    """A LoRA-merged matrix with each row rescaled to its trained magnitude."""

    def __init__(self, merged: Tensor, magnitudes: Tensor) -> None:
        super().__init__(merged)
        self._magnitudes = magnitudes.read().astype(np.float32)

    def compute_rows(self, rows: range, out: NDArray[np.float32]) -> None:
        merged = self._read_base(rows)
        factors = _divide_by_norms(self._magnitudes[rows.start : rows.stop], np.linalg.norm(merged, axis=1))
        np.multiply(merged, factors[:, None], out=out)


class DoraEmbedding(_UpdatedTensor):
    """A LoRA-merged embedding table with each column rescaled to its trained magnitude."""

    def __init__(self, merged: Tensor, magnitudes: Tensor) -> None:
        super().__init__(merged)
        square_sums = np.zeros(self.shape[1])
        for start in range(0, self.shape[0], _CHUNK_ROWS):
            square_sums += np.square(merged.read(start, start + _CHUNK_ROWS), dtype=np.float64).sum(axis=0)
        self._factors = _divide_by_norms(magnitudes.read().astype(np.float32), np.sqrt(square_sums))

    def compute_rows(self, rows: range, out: NDArray[np.float32]) -> None:
        np.multiply(self._read_base(rows), self._factors, out=out)


class TrainedTokens(_UpdatedTensor):
    """A matrix in which the rows `token_ids` are replaced, for PEFT's `trainable_token_indices`."""

    def __init__(self, base: Tensor, token_ids: list[int], trained_rows: Tensor) -> None:
        super().__init__(base)
        self._token_ids = np.array(token_ids, np.int64)
        self._trained_rows = trained_rows.read().astype(np.float32)

    def compute_rows(self, rows: range, out: NDArray[np.float32]) -> None:
        out[:] = self._read_base(rows)
        is_selected = (rows.start <= self._token_ids) & (self._token_ids < rows.stop)
        out[self._token_ids[is_selected] - rows.start] = self._trained_rows[is_selected]


class ResizedTensor(ComputedTensor):
    """`base` truncated, or extended with its mean row, which approximates transformers' `resize_token_embeddings`."""

    def __init__(self, base: Tensor, row_count: int) -> None:
        super().__init__(base.name, (row_count, *base.shape[1:]), base.file)
        self._base = base
        row_sum = np.zeros(base.shape[1:])
        for start in range(0, base.shape[0], _CHUNK_ROWS):
            row_sum += base.read(start, start + _CHUNK_ROWS).astype(np.float64).sum(axis=0)
        self._mean_row = row_sum / base.shape[0]

    def compute_rows(self, rows: range, out: NDArray[np.float32]) -> None:
        base_rows = self._base.read(rows.start, rows.stop)
        out[: len(base_rows)] = base_rows
        out[len(base_rows) :] = self._mean_row


def _divide_by_norms(magnitudes: NDArray[np.float32], norms: NDArray[Any]) -> NDArray[np.float32]:
    """A zero vector, such as a padding row, stays zero."""
    factors: NDArray[np.float32] = (magnitudes / np.where(norms == 0, 1, norms)).astype(np.float32)
    return factors
