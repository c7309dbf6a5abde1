"""The kernels in cl/: their sources, their build options for a device, and the cache of their binaries."""

from __future__ import annotations

import hashlib
import os
import re
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from edgeinfer import _core
from edgeinfer.common.errors import DeviceError
from edgeinfer.common.filesystem import get_cache_directory

if TYPE_CHECKING:
    from edgeinfer import _opencl

_PACKAGE = Path(__file__).resolve().parents[2]
# A wheel has them inside the package, and a checkout beside it.
SOURCE_DIRECTORY = _PACKAGE / "cl" if (_PACKAGE / "cl").is_dir() else _PACKAGE.parent / "cl"
_KERNEL_INCLUDES = {"matmul": ["dot.cl"], "attention": ["softmax.cl"], "attention_merge": ["softmax.cl"]}

# The integer dot products of cl/dot.cl in order of preference, and the extension that advertises each.
_DOT_EXTENSIONS = {
    "mma": "cl_nv_device_attribute_query",
    "dp4a": "cl_nv_device_attribute_query",
    "arm_accumulate": "cl_arm_integer_dot_product_accumulate_int8",
    "khronos": "cl_khr_integer_dot_product",
    "arm": "cl_arm_integer_dot_product_int8",
    "qualcomm": "cl_qcom_dot_product8",
}
_MAX_GROUP_SIZE, _MIN_GROUP_SIZE = 256, 16
_MAX_CACHED_BINARIES = 256
_DIGEST_BYTES = hashlib.sha256().digest_size


@dataclass(frozen=True)
class Tuning:
    group: int  # maximum work-group size; with 1, a work-item uses a full CPU vector register
    dot: str = "plain"

    @property
    def options(self) -> str:
        return f"-cl-std=CL{'3.0' if self.dot == 'khronos' else '1.2'} -w{' -DNVIDIA' * (self.dot in ('mma', 'dp4a'))}"

    def get_source(self, kernel: str) -> str:
        """Only the matmul source depends on `dot`, so another `dot` recompiles no other kernel."""
        return f"#define DOT_{self.dot.upper()}\n" * (kernel == "matmul") + read_source(kernel)


def list_tunings(device: _opencl.Device) -> list[Tuning]:
    """Returns the candidate tunings in order of preference. The last needs only OpenCL 1.2."""
    if (device.is_cpu and not device.is_gpu) or device.max_group < _MIN_GROUP_SIZE:
        return [Tuning(1)]
    group, extensions = min(_MAX_GROUP_SIZE, 1 << device.max_group.bit_length() - 1), device.extensions.split()
    return [
        *(Tuning(group, dot) for dot, extension in _DOT_EXTENSIONS.items() if extension in extensions),
        Tuning(group),
    ]


def open_context(device: _opencl.Device, tuning: Tuning) -> _opencl.Context:
    return _core.opencl.Context(
        device, tuning.group, tuning.options, tuning.dot == "mma", tuning.get_source, load_binary, save_binary
    )


def read_source(kernel: str) -> str:
    names = ["params.h", "common.cl", *_KERNEL_INCLUDES.get(kernel, ()), f"{kernel}.cl"]
    try:
        return "".join(f'#line 1 "{name}"\n{(SOURCE_DIRECTORY / name).read_text("ascii")}' for name in names)
    except (OSError, UnicodeError) as error:
        raise DeviceError(f"the OpenCL kernels cannot be read ({error})", hint="install edgeinfer again") from error


def load_binary(key: str) -> bytes | None:
    """A driver may crash on a corrupt binary, so each file starts with a digest of its key and content."""
    with suppress(OSError):
        content = _get_binary_path(key).read_bytes()
        digest, binary = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
        if digest == _compute_digest(key, binary):
            return binary
    return None


def save_binary(key: str, binary: bytes) -> None:
    path = _get_binary_path(key)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, prefix=path.name) as file:
            file.write(_compute_digest(key, binary) + binary)
            file.flush()
            os.replace(file.name, path)  # noqa: PTH105
    with suppress(OSError):  # evict the oldest binaries
        binaries = (entry for entry in path.parent.iterdir() if re.match("[0-9a-f]{64}", entry.name))
        for old in sorted(binaries, key=os.path.getmtime)[:-_MAX_CACHED_BINARIES]:
            old.unlink()


def _get_binary_path(key: str) -> Path:
    return get_cache_directory() / "kernels" / _compute_digest(key, b"").hex()


def _compute_digest(key: str, binary: bytes) -> bytes:
    return hashlib.sha256(key.encode() + binary).digest()
