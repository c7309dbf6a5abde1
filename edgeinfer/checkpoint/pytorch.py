"""Reads the files of `torch.save`: a pickle that describes tensors as views of storages, and the storages' raw bytes.

Since PyTorch 1.6 these are the members of an uncompressed zip file. The legacy format concatenates them.
"""

import math
import pickle
import struct
import zipfile
import zlib
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from edgeinfer.checkpoint.files import OpenFile, format_cause, make_damaged_file_error, translate_read_errors
from edgeinfer.checkpoint.memory_file import MemoryFile
from edgeinfer.checkpoint.strided import ChunkCache, compute_extent, create_view
from edgeinfer.checkpoint.tensor import OPAQUE, Tensor
from edgeinfer.checkpoint.unpickle import unpickle
from edgeinfer.common.errors import CheckpointError, Error, UnsupportedError

_MAX_PICKLE_BYTES = 2 << 20  # one tensor takes under 200 bytes
_MAX_DIMENSIONS = 16
# Limits for an archive of one tensor. Parsed, a pickle or a zip directory takes many times its stored size.
_MAX_SINGLE_TENSOR_PICKLE_BYTES = 16 << 10
_MAX_SINGLE_TENSOR_MEMBERS = 64
_ZIP_DIRECTORY_SIGNATURE = b"PK\1\2"
_ZIP_LOCAL_HEADER = struct.Struct("<4s22xHH")  # the signature, then the lengths of the name and of the extra field
_PARSE_ERRORS = (ValueError, TypeError, LookupError, NotImplementedError, struct.error, zipfile.BadZipFile)
_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_STATE_DICT_KEYS = ("model_state_dict", "state_dict", "model", "module")  # under which trainers nest the weights
_SAVE_HINT = "save only the model's state_dict() with torch.save, or use its safetensors checkpoint"


class _ElementType(NamedTuple):
    dtype: np.dtype[Any]
    itemsize: int


class _Storage(NamedTuple):
    key: str
    element_type: _ElementType
    nbytes: int


class _View(NamedTuple):
    """`offset` and `strides` are in elements."""

    storage: _Storage
    element_type: _ElementType
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def _rebuild_tensor(
    storage: Any, offset: Any, shape: Any, strides: Any, _requires_grad: Any, _hooks: Any, dtype: Any = None
) -> _View:
    """Replaces `_rebuild_tensor_v2`, and `_rebuild_tensor_v3`, which passes a dtype that has no storage class."""
    if not (isinstance(storage, _Storage) and len(shape) == len(strides) <= _MAX_DIMENSIONS):
        raise ValueError("a tensor is malformed")
    if not all(type(value) is int and 0 <= value < 2**48 for value in (offset, *shape, *strides)):
        raise ValueError("a tensor's offset, shape or strides are out of range")
    element_type = dtype if isinstance(dtype, _ElementType) else storage.element_type
    return _View(storage, element_type, offset, tuple(shape), tuple(strides))


_STORAGE_DTYPES = {
    **{"Double": "f8", "Float": "f4", "Half": "f2", "BFloat16": ml_dtypes.bfloat16},
    **{"Long": "i8", "Int": "i4", "Short": "i2", "Char": "i1", "Byte": "u1", "Bool": "?"},
}
_OPAQUE_ITEMSIZES = {
    **{"ComplexFloatStorage": 8, "ComplexDoubleStorage": 16, "complex32": 4, "uint16": 2, "uint32": 4, "uint64": 8},
    **dict.fromkeys(("storage.UntypedStorage", "float8_e4m3fn", "float8_e5m2"), 1),
}
# The only globals that a pickle may refer to, each with its inert replacement.
_ALLOWED_GLOBALS: dict[str, object] = {
    "collections.OrderedDict": lambda: {},
    "torch._utils._rebuild_tensor_v2": _rebuild_tensor,
    "torch._utils._rebuild_tensor_v3": _rebuild_tensor,
    "torch._utils._rebuild_parameter": lambda data, requires_grad, hooks: data,
    **{
        f"torch.{name}Storage": _ElementType(np.dtype(dtype), np.dtype(dtype).itemsize)
        for name, dtype in _STORAGE_DTYPES.items()
    },
    **{f"torch.{name}": _ElementType(OPAQUE, itemsize) for name, itemsize in _OPAQUE_ITEMSIZES.items()},
}


def read_pytorch(path: Path) -> dict[str, Tensor]:
    """Returns the tensors of one archive, which stays open while any of them is referenced."""
    reader = _ArchiveReader(OpenFile(path))
    try:
        return reader.read_state_dict()
    except Error:
        raise
    except _PARSE_ERRORS as error:
        raise make_damaged_file_error(path, error) from error


def parse_pytorch_tensor(data: bytes, name: str) -> NDArray[Any]:
    """Returns the array that `torch.save(tensor, file)` wrote to `data`. Error messages call it `name`.

    No code is executed, and the array is no larger than `data`.
    """
    file = MemoryFile(data, name)
    try:
        if data.startswith(b"PK") and data.count(_ZIP_DIRECTORY_SIGNATURE) > _MAX_SINGLE_TENSOR_MEMBERS:
            raise ValueError(f"it has over {_MAX_SINGLE_TENSOR_MEMBERS} zip members")
        return _ArchiveReader(file, _MAX_SINGLE_TENSOR_PICKLE_BYTES).read_single_tensor().read()
    except Error:
        raise
    except (*_PARSE_ERRORS, OverflowError) as error:
        raise make_damaged_file_error(file.path, error) from error


class _ArchiveReader:
    def __init__(self, file: OpenFile, max_pickle_bytes: int = _MAX_PICKLE_BYTES) -> None:
        self._file = file
        self._max_pickle_bytes = max_pickle_bytes
        self._storages: dict[str, _Storage] = {}
        self._storage_offsets: dict[str, int] = {}
        self._chunk_cache = ChunkCache()

    def read_state_dict(self) -> dict[str, Tensor]:
        state = self._read_root_object()
        for key in _STATE_DICT_KEYS:
            if isinstance(state, dict) and isinstance(state.get(key), dict):
                state = state[key]
        items = state.items() if isinstance(state, dict) else ()
        tensors = {name: self._create_tensor(name, value) for name, value in items if isinstance(value, _View)}
        if not tensors:
            raise CheckpointError(f"{self._file.path} holds no named tensors", hint=_SAVE_HINT)
        return tensors

    def read_single_tensor(self) -> Tensor:
        root = self._read_root_object()
        if not isinstance(root, _View):
            raise CheckpointError(f"{self._file.path} does not hold a single tensor", hint="pass one to torch.save")
        return self._create_tensor("the tensor", root)

    def _read_root_object(self) -> object:
        signature = self._file.read(0, min(self._file.size, 32))
        if signature.startswith(b"PK"):
            return self._read_zip()
        if signature.startswith(pickle.PROTO):
            return self._read_legacy(has_magic=_LEGACY_MAGIC in signature)
        raise make_damaged_file_error(self._file.path, "it lacks the signature of a PyTorch archive")

    def _open_stream(self) -> BinaryIO:
        if isinstance(self._file, MemoryFile):
            return BytesIO(self._file.data)
        return open(self._file.get_descriptor(), "rb", closefd=False)

    def _read_zip(self) -> object:
        with translate_read_errors(self._file.path), self._open_stream() as stream, zipfile.ZipFile(stream) as archive:
            # All members are in one directory, which has the name under which the file was first saved.
            members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        if "data.pkl" not in members:
            raise make_damaged_file_error(self._file.path, "it is a zip file without PyTorch's data.pkl")
        if "byteorder" in members and self._read_member(members["byteorder"]) != b"little":
            raise self._make_big_endian_error()
        root = self._unpickle(BytesIO(self._read_member(members["data.pkl"])))
        for key, storage in self._storages.items():
            member = members.get(f"data/{key}")
            if member is None or member.file_size != storage.nbytes:
                raise ValueError(f"storage {key!r} is missing or has the wrong size")
            self._storage_offsets[key] = self._find_data_offset(member)
        return root

    def _read_member(self, member: zipfile.ZipInfo) -> bytearray:
        if member.file_size > self._max_pickle_bytes:
            raise UnsupportedError(f"{self._file.path} has a pickle of {member.file_size} bytes", hint=_SAVE_HINT)
        data = self._file.read(self._find_data_offset(member), member.file_size)
        if member.CRC not in (0, zlib.crc32(data)):  # PyTorch has an option to write 0 instead of checksums
            raise ValueError(f"{member.filename!r} fails its checksum")
        return data

    def _find_data_offset(self, member: zipfile.ZipInfo) -> int:
        if member.compress_type != zipfile.ZIP_STORED:
            raise UnsupportedError(f"{self._file.path} is compressed, which torch.save never does", hint=_SAVE_HINT)
        if 0 <= member.header_offset < self._file.size:
            header = self._file.read(member.header_offset, _ZIP_LOCAL_HEADER.size)
            signature, name_length, extra_length = _ZIP_LOCAL_HEADER.unpack(header)
            start: int = member.header_offset + len(header) + name_length + extra_length
            end = start + member.file_size
            # Every zip record starts with "PK", so finding that after the data validates the lengths above.
            if signature == b"PK\3\4" and end < self._file.size and self._file.read(end, 2) == b"PK":
                return start
        raise ValueError(f"{member.filename!r} is not at the offset that the zip directory gives")

    def _read_legacy(self, *, has_magic: bool) -> object:
        stream = BytesIO(self._file.read(0, min(self._file.size, self._max_pickle_bytes)))
        self._unpickle(stream)  # for a pickle that is no PyTorch archive, this reports the first disallowed global
        if not has_magic:
            return None
        _version, system_info, root, storage_keys = (self._unpickle(stream) for _ in range(4))
        if not system_info["little_endian"]:
            raise self._make_big_endian_error()
        offset = stream.tell()
        for key in storage_keys:
            storage = self._storages.pop(str.__str__(key))  # rejects a key of another type before it is hashed
            element_count = int.from_bytes(self._file.read(offset, 8), "little")
            if element_count * storage.element_type.itemsize != storage.nbytes:
                raise ValueError(f"storage {key!r} has the wrong size")
            self._storage_offsets[key] = offset + 8
            offset += 8 + storage.nbytes
            if offset > self._file.size:
                raise ValueError(f"it ends inside storage {key!r}")
        return root

    def _unpickle(self, stream: BytesIO) -> Any:
        return unpickle(stream, self._find_global, self._load_storage)

    def _find_global(self, name: str) -> object:
        if name not in _ALLOWED_GLOBALS:
            raise UnsupportedError(
                f"{self._file.path} imports {format_cause(name)!r}, and edgeinfer runs no code from a checkpoint",
                hint=_SAVE_HINT,
            )
        return _ALLOWED_GLOBALS[name]

    def _load_storage(self, persistent_id: object) -> _Storage:
        match persistent_id:
            case ("storage", _ElementType() as element_type, str(key), _, int(element_count)) | (
                ("storage", _ElementType() as element_type, str(key), _, int(element_count), None)
            ) if element_count >= 0:
                storage = _Storage(key, element_type, element_count * element_type.itemsize)
                if self._storages.setdefault(key, storage).nbytes == storage.nbytes:
                    return storage
        raise ValueError("a storage is malformed")

    def _create_tensor(self, name: str, view: _View) -> Tensor:
        dtype, itemsize = view.element_type
        if (view.offset + compute_extent(view.shape, view.strides)) * itemsize > view.storage.nbytes:
            raise ValueError(f"{name!r} extends beyond its storage")
        offset = self._storage_offsets[view.storage.key] + view.offset * itemsize
        # A broadcast view can have any size. No weight is one, so a view larger than the file is unreadable.
        if dtype is OPAQUE or math.prod(max(size, 1) for size in view.shape) * itemsize > self._file.size:
            return Tensor(name, view.shape, OPAQUE, self._file, offset)
        return create_view(name, view.shape, view.strides, dtype, self._file, offset, self._chunk_cache)

    def _make_big_endian_error(self) -> Error:
        return UnsupportedError(
            f"{self._file.path} was saved on a big-endian machine", hint="use its safetensors checkpoint"
        )
