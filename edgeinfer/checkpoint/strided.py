"""Tensors whose rows are not contiguous in their file: PyTorch views, and ONNX's transposed matrices."""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgeinfer.checkpoint.files import OpenFile
from edgeinfer.checkpoint.tensor import Tensor

# A row chunk of a transposed matrix takes one read per column, so it must be large for each to move a page or more.
CHUNK_BYTES = 16 << 20
_MAX_CACHED_CHUNKS = 2  # threads that read a matrix in order can be on both sides of a chunk boundary
_TILE_COLUMNS = 64  # transposing this many columns at a time keeps the source in the L1 cache


def compute_extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Returns the number of stored elements from a view's first element to its last, inclusive."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) if all(shape) else 0


def create_view(
    name: str,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: np.dtype[Any],
    file: OpenFile,
    offset: int,
    chunk_cache: ChunkCache,
) -> Tensor:
    """Returns the tensor at byte `offset` with `strides`, which are in elements."""
    is_contiguous = all(size == 1 or strides[axis] == math.prod(shape[axis + 1 :]) for axis, size in enumerate(shape))
    if is_contiguous or not all(shape):
        return Tensor(name, shape, dtype, file, offset)
    return _StridedTensor(name, shape, strides, dtype, file, offset, chunk_cache)


@dataclass
class _CachedChunk:
    rows: NDArray[Any]
    unread_row_count: int


class ChunkCache:
    """The row chunks that a file's strided tensors read last. A chunk is evicted once all its rows have been read."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._chunks: dict[tuple[str, range], _CachedChunk] = {}

    def get_rows(self, tensor: _StridedTensor, chunk_rows: range, rows: range) -> NDArray[Any]:
        """Returns `rows`, a subrange of `chunk_rows`."""
        key = (tensor.name, chunk_rows)
        with self._lock:
            if key not in self._chunks:
                if len(self._chunks) == _MAX_CACHED_CHUNKS:
                    del self._chunks[next(iter(self._chunks))]
                self._chunks[key] = _CachedChunk(tensor.gather_rows(chunk_rows), len(chunk_rows))
            chunk = self._chunks[key]
            chunk.unread_row_count -= len(rows)
            if chunk.unread_row_count <= 0:
                del self._chunks[key]
        return chunk.rows[rows.start - chunk_rows.start : rows.stop - chunk_rows.start]


class _StridedTensor(Tensor):
    def __init__(
        self,
        name: str,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        dtype: np.dtype[Any],
        file: OpenFile,
        offset: int,
        chunk_cache: ChunkCache,
    ) -> None:
        super().__init__(name, shape, dtype, file, offset)
        self._strides = strides
        self._chunk_cache = chunk_cache

    def _read_rows(self, rows: range, data: memoryview) -> None:
        out = np.ndarray((len(rows), *self.shape[1:]), self.dtype, data)
        if not rows:
            return
        if len(rows) == 1:  # an embedding lookup, for which caching the adjacent rows is useless
            out[:] = self.gather_rows(rows)
            return
        chunk_size = max(1, CHUNK_BYTES // self._row_bytes)
        # Columns that are a power of two apart share one cache set, and transpose at a third of the speed.
        if chunk_size > 32:
            chunk_size -= (chunk_size - 32) % 64
        for chunk_start in range(rows.start // chunk_size * chunk_size, rows.stop, chunk_size):
            chunk_rows = range(chunk_start, min(chunk_start + chunk_size, self._row_count))
            overlap = range(max(rows.start, chunk_rows.start), min(rows.stop, chunk_rows.stop))
            source = self._chunk_cache.get_rows(self, chunk_rows, overlap)
            target = out[overlap.start - rows.start : overlap.stop - rows.start]
            for column in range(0, source.shape[-1], _TILE_COLUMNS):
                target[..., column : column + _TILE_COLUMNS] = source[..., column : column + _TILE_COLUMNS]

    def gather_rows(self, rows: range) -> NDArray[Any]:
        """Returns a strided array of `rows`, read in one run per index of the axis with the largest stride."""
        shape = [len(rows), *self.shape[1:]]
        strides = list(self._strides)
        itemsize = self.dtype.itemsize
        start = self._offset + rows.start * strides[0] * itemsize
        outer_axis = max(range(len(shape)), key=lambda axis: strides[axis] * (shape[axis] > 1))
        run_length = compute_extent([*shape[:outer_axis], 1, *shape[outer_axis + 1 :]], strides)
        if 0 < run_length < strides[outer_axis]:
            stride_bytes = strides[outer_axis] * itemsize
            offsets = range(start, start + shape[outer_axis] * stride_bytes, stride_bytes)
            strides[outer_axis] = run_length
        else:
            offsets = range(start, start + 1)
            run_length = compute_extent(shape, strides)
        data = np.empty(len(offsets) * run_length * itemsize, np.uint8)
        self.file.read_runs(data.data, offsets)
        return np.ndarray(shape, self.dtype, data, strides=[stride * itemsize for stride in strides])
