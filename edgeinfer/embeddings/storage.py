"""The file formats of embeddings: versioned safetensors with all arrays, or .npy with `rows` only.

See docs/embeddings.md.
"""

import io
import zlib
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.lib.format import MAGIC_PREFIX, open_memmap
from numpy.typing import NDArray

from edgeinfer.checkpoint.files import OpenFile, format_cause
from edgeinfer.checkpoint.safetensors import (
    get_array_bytes,
    read_safetensors,
    read_safetensors_header,
    serialize_safetensors,
)
from edgeinfer.common.errors import CheckpointError, InputError, NotFoundError, UnsupportedError
from edgeinfer.common.filesystem import FileFormat, open_atomic, parse_path, reraise_os_error
from edgeinfer.common.options import format_value

FORMAT = "edgeinfer.embeddings"
FORMAT_VERSION = 1
TENSORS = ("rows", "ids", "positions", "extras")
# The header of a .npy file is a Python literal, and NumPy propagates the exceptions of the Python parser.
NPY_ERRORS: tuple[type[Exception], ...] = (
    *(OSError, ValueError, TypeError, LookupError, OverflowError),
    *(SyntaxError, TokenError, RecursionError, MemoryError),
)
_SIGNATURE_BYTES = 12
_DAMAGED_HINT = "copy or save the embeddings again"

Arrays = Mapping[str, NDArray[Any]]


def write_arrays(destination: object, arrays: Arrays) -> None:
    """Writes the file atomically, in the format that its suffix selects."""
    path = parse_path(destination)
    file_format = select_file_format(path)
    data = _serialize_npy(path, arrays) if file_format is _NPY_FORMAT else _serialize_safetensors(arrays)
    with open_atomic(path, file_format) as file:
        file.write(data)


def select_file_format(path: Path) -> FileFormat:
    """Returns the format in which `write_arrays` writes `path`."""
    return _NPY_FORMAT if path.suffix.lower() == ".npy" else _SAFETENSORS_FORMAT


def read_arrays(source: object) -> Arrays:
    """Reads either format, detected by content. The caller validates shapes and values."""
    path = parse_path(source)
    try:
        with closing(OpenFile(path)) as file:
            signature = file.read(0, min(file.size, _SIGNATURE_BYTES))
        if signature[8:9] == b"{":
            return _read_safetensors(path)
    except NotFoundError as error:
        raise NotFoundError(f"{path} does not exist", hint="give the path of a .npy or .safetensors file") from error
    except CheckpointError as error:
        raise InputError(error.reason, hint=_DAMAGED_HINT) from error
    return {"rows": _map_npy(path)}


def _is_safetensors_embeddings(path: Path) -> bool:
    """Reads only the header, so a truncated file or one of a newer version also matches."""
    try:
        with closing(OpenFile(path)) as file:
            metadata = read_safetensors_header(file)[0].get("__metadata__")
    except CheckpointError as error:
        reraise_os_error(error)
        return False
    return isinstance(metadata, dict) and metadata.get("format") == FORMAT


def _is_npy_embeddings(path: Path) -> bool:
    """A .npy file has no metadata, so its dtype and shape decide. Those of an image or of token ids do not match."""
    try:
        array = _map_npy(path)
    except InputError as error:
        reraise_os_error(error)
        return False
    return array.dtype.kind == "f" and array.ndim >= 2 and array.shape[:-2] in ((), (1,))


_SAFETENSORS_FORMAT = FileFormat("a safetensors file of embeddings", _is_safetensors_embeddings)
_NPY_FORMAT = FileFormat("a .npy file of embeddings", _is_npy_embeddings)


def _compute_checksum(arrays: Arrays) -> str:
    checksum = 0
    for name in TENSORS:
        if name in arrays:
            checksum = zlib.crc32(get_array_bytes(arrays[name]), checksum)
    return f"{checksum:08x}"


def _serialize_npy(path: Path, arrays: Arrays) -> bytes:
    lost_names = [name for name in ("positions", "extras") if name in arrays]
    if lost_names:
        raise InputError(
            f"{path} would hold the rows without their {' and '.join(lost_names)}, which the model needs",
            hint=f"save them as {path.with_suffix('.safetensors')}",
        )
    buffer = io.BytesIO()
    np.save(buffer, arrays["rows"])
    return buffer.getvalue()


def _serialize_safetensors(arrays: Arrays) -> bytes:
    metadata = {"format": FORMAT, "format_version": str(FORMAT_VERSION), "crc32": _compute_checksum(arrays)}
    return serialize_safetensors(arrays, metadata)


def _map_npy(path: Path) -> NDArray[Any]:
    """Memory-maps the file, which never unpickles and never allocates the size that a damaged header declares."""
    with path.open("rb") as file:
        signature = file.read(_SIGNATURE_BYTES)
    # From version 2, the header length has 32 bits, and NumPy allocates it before comparing it with the file size.
    is_header_truncated = signature[6:7] > b"\1" and int.from_bytes(signature[8:], "little") > path.stat().st_size
    if not signature.startswith(MAGIC_PREFIX) or is_header_truncated:
        raise InputError(
            f"{path} is not a whole .npy or .safetensors file", hint="write it with numpy.save or Embeddings.save"
        )
    try:
        return open_memmap(path, mode="r")
    except NPY_ERRORS as error:
        raise InputError(
            f"{path} is not a whole .npy file of numbers ({format_cause(error)})", hint="write it with numpy.save"
        ) from error


def _read_safetensors(path: Path) -> Arrays:
    tensors, metadata = read_safetensors(path)
    if metadata.get("format") != FORMAT:
        raise InputError(
            f"{path} is a safetensors file, but its metadata lacks the format {FORMAT!r}",
            hint="write it with Embeddings.save, or only the rows with numpy.save",
        )
    # The version is checked first, since a newer version may have other tensors.
    version = metadata.get("format_version")
    if version != str(FORMAT_VERSION):
        raise UnsupportedError(
            f"{path} holds embeddings in format {format_value(version)}, and this edgeinfer reads up to "
            f"{FORMAT_VERSION}",
            hint="upgrade edgeinfer, or save them again with this release",
        )
    if "rows" not in tensors or tensors.keys() - set(TENSORS):
        raise InputError(
            f"{path} holds the tensors {format_value(sorted(tensors))}",
            hint=f"store 'rows', and any of {', '.join(TENSORS[1:])}",
        )
    for name, tensor in tensors.items():
        if not tensor.nbytes or len(tensor.shape) > 3:
            raise InputError(
                f"{path} holds {name} of shape {format_value(tensor.shape)} and type {tensor.dtype}",
                hint="save the embeddings again",
            )
    arrays = {name: tensor.read() for name, tensor in tensors.items()}
    if "crc32" in metadata and metadata["crc32"] != _compute_checksum(arrays):
        raise InputError(f"{path} is damaged (checksum mismatch)", hint=_DAMAGED_HINT)
    return arrays
