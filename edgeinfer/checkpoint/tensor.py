"""Lazy tensors, whose data stays in the file until rows are read."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgeinfer.checkpoint.files import OpenFile
from edgeinfer.common.errors import InputError, UnsupportedError

# The placeholder for a stored dtype that NumPy lacks. Such a tensor is listed, and raises an error only when read.
OPAQUE = np.dtype("V0")
_FLOAT_DTYPE_NAMES = ("bfloat16", "float16", "float32", "float64")


class Tensor:
    """Contiguous row-major data at `offset` in an open file. It is thread-safe."""

    def __init__(self, name: str, shape: tuple[int, ...], dtype: np.dtype[Any], file: OpenFile, offset: int) -> None:
        self.name = name
        self.shape = shape
        self.dtype = dtype
        self.file = file
        self._offset = offset
        self._row_count = shape[0] if shape else 1
        self._row_bytes = math.prod(shape[1:]) * dtype.itemsize

    def __repr__(self) -> str:
        return f"Tensor({self.name!r}, {self.shape}, {self.dtype})"

    @property
    def path(self) -> Path:
        return self.file.path

    @property
    def nbytes(self) -> int:
        return self._row_count * self._row_bytes

    @property
    def is_float(self) -> bool:
        """Whether the dtype is a float of 16 bits or more."""
        return self.dtype.name in _FLOAT_DTYPE_NAMES

    def read(self, start: int = 0, stop: int | None = None, out: NDArray[np.uint8] | None = None) -> NDArray[Any]:
        """Returns rows `start:stop` of axis 0, clipped like a slice, in the stored dtype.

        If `out`, a flat buffer of sufficient size, is given, the result is a view of it and no memory is allocated.
        """
        rows = range(self._row_count)[start:stop]
        byte_count = len(rows) * self._row_bytes
        data = np.empty(byte_count, np.uint8) if out is None else out[:byte_count]
        self._read_rows(rows, data.data)
        return data.view(self.dtype).reshape((len(rows), *self.shape[1:]) if self.shape else ())

    def take(self, ids: Sequence[int] | NDArray[np.integer[Any]]) -> NDArray[Any]:
        """Returns the rows with the indices `ids`, in the stored dtype, like `numpy.take` on axis 0."""
        row_bytes = self._row_bytes
        data = memoryview(bytearray(len(ids) * row_bytes))
        for position, row in enumerate(map(int, ids)):
            if not 0 <= row < self._row_count:
                raise InputError(f"id {row} is outside {self.name}", hint=f"use ids from 0 to {self._row_count - 1}")
            self._read_rows(range(row, row + 1), data[position * row_bytes : (position + 1) * row_bytes])
        return np.ndarray((len(ids), *self.shape[1:]), self.dtype, data)

    def _read_rows(self, rows: range, data: memoryview) -> None:
        if self.dtype is OPAQUE:
            raise UnsupportedError(
                f"{self.path}: {self.name} is stored in an unsupported type", hint="use a bf16, fp16 or fp32 checkpoint"
            )
        self.file.read_into(data, self._offset + rows.start * self._row_bytes)


class ComputedTensor(Tensor):
    """A float32 tensor whose rows are computed from stored tensors when read: merged with LoRA, or dequantized."""

    def __init__(self, name: str, shape: tuple[int, ...], file: OpenFile) -> None:
        super().__init__(name, shape, np.dtype(np.float32), file, 0)

    def compute_rows(self, rows: range, out: NDArray[np.float32]) -> None:
        """Writes `rows` to `out`. It must be thread-safe."""
        raise NotImplementedError

    def _read_rows(self, rows: range, data: memoryview) -> None:
        self.compute_rows(rows, np.ndarray((len(rows), *self.shape[1:]), np.float32, data))
