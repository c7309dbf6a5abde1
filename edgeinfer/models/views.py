"""Lazy views of checkpoint tensors. Rows are read from the file on demand."""

from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from edgeinfer.checkpoint import Tensor

Indices = NDArray[np.intp]

_CHUNK_ROW_COUNT = 256


class Selection(Tensor):
    """Selected rows of a matrix, in any order. A read spans the lowest to the highest index, so keep them local."""

    def __init__(self, name: str, source: Tensor, indices: Indices) -> None:
        super().__init__(name, (len(indices), *source.shape[1:]), source.dtype, source.file, 0)
        self._source = source
        self._indices = indices

    def _read_rows(self, rows: range, data: memoryview) -> None:
        if not rows:
            return
        indices = self._indices[rows.start : rows.stop]
        out = np.frombuffer(data, np.uint8)
        first = int(indices.min())
        end = int(indices.max()) + 1
        if np.array_equal(indices, np.arange(first, end)):
            self._source.read(first, end, out)
        else:
            out[:] = self._source.read(first, end)[indices - first].view(np.uint8).ravel()


class PatchKernel(Tensor):
    """A convolution's (outputs, channels, height, width) kernel, as a matrix with columns in HWC order.

    A video kernel has a frame axis after the channels. It is summed, since a still image repeats in every frame.
    """

    def __init__(self, source: Tensor) -> None:
        outputs, channels, *_, down, across = source.shape
        super().__init__(source.name, (outputs, down * across * channels), np.dtype(np.float32), source.file, 0)
        self._source = source

    def _read_rows(self, rows: range, data: memoryview) -> None:
        kernel = self._source.read(rows.start, rows.stop).astype(np.float32)
        still = kernel.sum(axis=2) if kernel.ndim == 5 else kernel
        np.frombuffer(data, np.float32)[:] = still.transpose(0, 2, 3, 1).ravel()


class Transposed(Tensor):
    """A transposed matrix. Each read scans the whole source in row chunks."""

    def __init__(self, source: Tensor) -> None:
        super().__init__(source.name, source.shape[::-1], source.dtype, source.file, 0)
        self._source = source

    def _read_rows(self, rows: range, data: memoryview) -> None:
        out = np.frombuffer(data, np.uint8).view(self.dtype).reshape(len(rows), self.shape[1])
        for start in range(0, self.shape[1], _CHUNK_ROW_COUNT):
            chunk = self._source.read(start, start + _CHUNK_ROW_COUNT)
            out[:, start : start + _CHUNK_ROW_COUNT] = chunk[:, rows.start : rows.stop].T


def get_stacked_rows(**sizes: int) -> dict[str, Indices]:
    """Returns the row indices of each part of a matrix that stacks parts of the given sizes."""
    ends = accumulate(sizes.values())
    return {part: np.arange(end - size, end) for (part, size), end in zip(sizes.items(), ends, strict=True)}
