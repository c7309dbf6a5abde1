"""The safetensors format: an 8-byte header length, a JSON header, then the contiguous tensor data.

The safetensors library is not used because it maps the whole file to validate the header, which fails under an
address-space limit that the quantized model would fit in.
"""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from edgeinfer.checkpoint.config import parse_object
from edgeinfer.checkpoint.files import OpenFile, make_damaged_file_error
from edgeinfer.checkpoint.tensor import OPAQUE, Tensor
from edgeinfer.common.errors import CheckpointError

_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_MAX_DIMENSIONS = 32
_MAX_EMPTY_TENSOR_EXTENT = 1 << 24
_DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(bool),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}

# The dtype and shape of a tensor.
TensorSpec = tuple[np.dtype[Any], tuple[int, ...]]


class SafetensorsPlan(NamedTuple):
    header: bytes
    offsets: dict[str, int]  # of each tensor, from the start of the file
    file_size: int


class _HeaderEntry(NamedTuple):
    """The byte range comes first, so that entries sort in file order."""

    begin: int
    end: int
    name: str
    dtype_name: str
    shape: tuple[int, ...]


def get_array_bytes(array: NDArray[Any]) -> memoryview:
    """Returns the bytes of an array in row-major order. Unlike `array.data`, this works for bfloat16."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def plan_safetensors(tensors: Mapping[str, TensorSpec], metadata: Mapping[str, str] | None = None) -> SafetensorsPlan:
    """Returns the layout of a file with `tensors` in this order, so that it can be written incrementally."""
    entries: dict[str, Any] = {"__metadata__": dict(metadata)} if metadata else {}
    data_size = 0
    for name, (dtype, shape) in tensors.items():
        end = data_size + math.prod(shape) * dtype.itemsize
        entries[name] = {"dtype": _DTYPE_NAMES[dtype], "shape": shape, "data_offsets": (data_size, end)}
        data_size = end
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    header = len(text).to_bytes(_LENGTH_BYTES, "little") + text
    offsets = {name: len(header) + entries[name]["data_offsets"][0] for name in tensors}
    return SafetensorsPlan(header, offsets, len(header) + data_size)


def serialize_safetensors(arrays: Mapping[str, NDArray[Any]], metadata: Mapping[str, str]) -> bytes:
    """Returns a whole file. The widest dtypes come first, which aligns every tensor."""
    names = sorted(arrays, key=lambda name: -arrays[name].itemsize)
    plan = plan_safetensors({name: (arrays[name].dtype, arrays[name].shape) for name in names}, metadata)
    return b"".join([plan.header, *(get_array_bytes(arrays[name]) for name in names)])


def read_safetensors_header(file: OpenFile) -> tuple[dict[str, Any], int]:
    """Returns the JSON header, with its entries unchecked, and the offset of the tensor data."""
    _require_size(file, _LENGTH_BYTES)
    header_bytes = int.from_bytes(file.read(0, _LENGTH_BYTES), "little")
    if header_bytes > _MAX_HEADER_BYTES:
        raise make_damaged_file_error(file.path, "it does not start with a safetensors header")
    data_start = _LENGTH_BYTES + header_bytes
    _require_size(file, data_start)
    return parse_object(file.read(_LENGTH_BYTES, header_bytes), file.path), data_start


def read_safetensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Returns the tensors and metadata of one file, which stays open while any of its tensors is referenced."""
    file = OpenFile(Path(path))
    header, data_start = read_safetensors_header(file)

    metadata = header.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise make_damaged_file_error(path, "its metadata is not a map of strings")

    tensors = {}
    data_size = 0
    for entry in sorted(_parse_entry(path, name, value) for name, value in header.items()):
        tensor = Tensor(entry.name, entry.shape, _DTYPES.get(entry.dtype_name, OPAQUE), file, data_start + entry.begin)
        if entry.begin != data_size or (tensor.dtype is not OPAQUE and entry.end - entry.begin != tensor.nbytes):
            raise make_damaged_file_error(
                path, f"the data_offsets of {entry.name} do not match its shape or the previous tensor's end"
            )
        tensors[entry.name] = tensor
        data_size = entry.end
    _require_size(file, data_start + data_size)
    if file.size > data_start + data_size:
        raise make_damaged_file_error(path, f"{file.size - data_start - data_size} bytes follow its last tensor")
    return tensors, metadata


def _parse_entry(path: Path, name: str, entry: object) -> _HeaderEntry:
    match entry:
        case {"dtype": str(dtype_name), "shape": [*shape], "data_offsets": [begin, end]}:
            are_uint64 = all(type(value) is int and 0 <= value < 2**64 for value in (*shape, begin, end))
            if (
                are_uint64
                and begin <= end
                and len(shape) <= _MAX_DIMENSIONS
                and _is_plausible_shape(shape, end - begin)
            ):
                return _HeaderEntry(begin, end, name, dtype_name, tuple(shape))
    raise make_damaged_file_error(path, f"the header entry of {name} is malformed")


def _is_plausible_shape(shape: list[int], byte_count: int) -> bool:
    """A dimension of size 0 would otherwise let the other dimensions be too large to iterate over or allocate."""
    return math.prod(filter(None, shape)) <= max(8 * byte_count, _MAX_EMPTY_TENSOR_EXTENT)


def _require_size(file: OpenFile, size: int) -> None:
    if file.size < size:
        raise CheckpointError(
            f"{file.path} is truncated ({file.size} bytes of at least {size})", hint="download it again"
        )
