"""The packed format, in which `edgeinfer pack` and the load cache store quantized weights. See docs/formats.md."""

from __future__ import annotations

import json
import math
import os
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgeinfer.checkpoint.config import Config, parse_object
from edgeinfer.checkpoint.files import OpenFile, is_contained_path, read_bytes
from edgeinfer.checkpoint.metadata import MetadataFiles
from edgeinfer.checkpoint.safetensors import TensorSpec, get_array_bytes, plan_safetensors, read_safetensors
from edgeinfer.common.errors import CheckpointError, UnsupportedError

FORMAT_VERSION = 2
MANIFEST = "edgeinfer.json"
TENSORS = "packed.safetensors"
WEIGHTS = ("int8", "int4")

_CHECKSUM_KEY = b',\n "checksum": '


def _append_checksum(body: bytes | bytearray) -> bytes:
    """Completes an unterminated JSON object with a last member that is the CRC-32 of all preceding bytes."""
    return b"%b%b%d\n}\n" % (bytes(body), _CHECKSUM_KEY, zlib.crc32(body))


class PackedModel:
    """An open packed directory. Tensor data is verified as it is read, and all other bytes when it is opened."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        manifest = self._read_manifest()
        self.weights = manifest.get_string("weights")
        if self.weights not in WEIGHTS:
            raise manifest.make_invalid_error("weights", " or ".join(WEIGHTS))
        self._verify_files(manifest.get_section("files"))
        self.tensors = read_safetensors(directory / TENSORS)[0]
        with closing(OpenFile(directory / TENSORS)) as file:
            header = file.read(0, 8 + int.from_bytes(file.read(0, 8), "little"))
        self._tensor_checksums = manifest.get_section("tensors")
        if zlib.crc32(header) != manifest.get("header"):
            raise self.make_corruption_error(TENSORS)
        encoder_names = manifest.get("encoder", [])
        if not isinstance(encoder_names, list) or not all(isinstance(name, str) for name in encoder_names):
            raise manifest.make_invalid_error("encoder", "a list of tensor names")
        self.encoder_names = set(encoder_names)
        # The shape of each quantized matrix, by its name in the original checkpoint.
        self.matrices: dict[str, tuple[int, ...]] = {}
        for key, row_scales in self.tensors.items():
            name = key.removesuffix(":scales")
            smoothing_scales = self.tensors.get(f"{name}:equaliser")
            if smoothing_scales is not None:
                self.matrices[name] = (*row_scales.shape, *smoothing_scales.shape)

    def read_chunks(self, name: str, chunk_rows: int) -> Iterator[NDArray[Any]]:
        """Yields a tensor in row chunks that share one buffer. A checksum mismatch raises before the last chunk."""
        if name not in self.tensors:
            raise self.make_corruption_error(name)
        tensor = self.tensors[name]
        row_count, *row_shape = tensor.shape or (1,)
        buffer = np.empty(min(chunk_rows, row_count) * math.prod(row_shape) * tensor.dtype.itemsize, np.uint8)
        checksum = 0
        for start in range(0, row_count, chunk_rows):
            chunk = tensor.read(start, start + chunk_rows, buffer)
            checksum = zlib.crc32(get_array_bytes(chunk), checksum)
            if start + chunk_rows >= row_count and checksum != self._tensor_checksums.get(name):
                raise self.make_corruption_error(name)
            yield chunk

    def read(self, name: str) -> NDArray[Any]:
        """Returns a small tensor, such as a matrix's scales. NaN or infinity is an error despite a valid checksum."""
        values = next(self.read_chunks(name, 1 << 30))
        if not np.isfinite(values).all():
            raise self.make_corruption_error(name)
        return values

    def make_corruption_error(self, name: str) -> CheckpointError:
        """Returns the error for a corrupt file or tensor."""
        return CheckpointError(
            f"{self.directory}: {name} is damaged or was changed after packing", hint="copy or pack it again"
        )

    def _read_manifest(self) -> Config:
        path = self.directory / MANIFEST
        data = read_bytes(path)
        manifest = Config(parse_object(data, path), str(path))
        # The version is checked first, since a newer format may use another checksum.
        version = manifest.get_size("format_version")
        if version > FORMAT_VERSION:
            raise UnsupportedError(
                f"{self.directory} is packed in format {version}, and this edgeinfer reads up to {FORMAT_VERSION}",
                hint="upgrade edgeinfer, or pack the model again with this release",
            )
        if data != _append_checksum(data.rpartition(_CHECKSUM_KEY)[0]):
            raise self.make_corruption_error(MANIFEST)
        return manifest

    def _verify_files(self, checksums: Config) -> None:
        for name, checksum in checksums.as_dict().items():
            if not is_contained_path(name):
                raise self.make_corruption_error(MANIFEST)
            if zlib.crc32(read_bytes(self.directory / name)) != checksum:
                raise self.make_corruption_error(name)
        for name in MetadataFiles.from_directory(self.directory).list_used_files():
            if name not in checksums:
                raise CheckpointError(
                    f"{self.directory / name} was added after packing",
                    hint="remove it, or add it to the source and repack",
                )


class PackedWriter:
    """Writes a packed model into an empty directory, which is valid only after `finish`."""

    def __init__(
        self, directory: Path, weights: str, tensors: Mapping[str, TensorSpec], encoder_names: Collection[str] = ()
    ) -> None:
        """`encoder_names` are the tensors that only image prompts need."""
        self._directory = directory
        self._weights = weights
        self._encoder_names = sorted(encoder_names)
        self._header, self._write_offsets, self.size = plan_safetensors(tensors)
        self._tensor_checksums = dict.fromkeys(tensors, 0)
        self._file_checksums: dict[str, int] = {}
        (directory / TENSORS).write_bytes(self._header)

    def append(self, name: str, rows: NDArray[Any]) -> None:
        """Writes the next rows of the tensor `name`."""
        data = get_array_bytes(rows)
        with (self._directory / TENSORS).open("r+b") as file:
            file.seek(self._write_offsets[name])
            self._write_offsets[name] += file.write(data)
        self._tensor_checksums[name] = zlib.crc32(data, self._tensor_checksums[name])

    def add_file(self, name: str, data: bytes | bytearray) -> None:
        path = self._directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        self._file_checksums[name] = zlib.crc32(data)
        self.size += len(data)

    def finish(self, *, durable: bool) -> None:
        """Writes the manifest. `durable` syncs all files, so that a power loss cannot leave it without its data."""
        manifest = {
            "format_version": FORMAT_VERSION if self._encoder_names else 1,  # the oldest version that suffices
            "weights": self._weights,
            "files": self._file_checksums,
            "header": zlib.crc32(self._header),
            "tensors": self._tensor_checksums,
        }
        if self._encoder_names:
            manifest["encoder"] = self._encoder_names
        body = json.dumps(manifest, indent=1).removesuffix("\n}").encode()
        (self._directory / MANIFEST).write_bytes(_append_checksum(body))
        if durable:
            for path in (*self._directory.rglob("*"), self._directory):
                _sync_path(path)


def _sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
