"""OpenCL device discovery, selection and weight upload. The executor is in csrc/opencl/."""

from __future__ import annotations

import functools
import json
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edgeinfer import _core
from edgeinfer.backends.base import DeviceWeights, KVCacheDtype, Matrices
from edgeinfer.backends.cpu import CpuDevice
from edgeinfer.backends.lowering import has_native_kernel, lower
from edgeinfer.backends.opencl import kernels as opencl_kernels
from edgeinfer.backends.opencl.self_test import check_float_kernels, check_quantized_kernels
from edgeinfer.common import hardware
from edgeinfer.common.errors import DeviceError, Error, OutOfMemoryError
from edgeinfer.common.options import format_value
from edgeinfer.ir.program import Op, Program, Weight

if TYPE_CHECKING:
    from edgeinfer import _opencl

_LOADER = "libOpenCL.so.1"
_INSTALL_HINT = 'install the GPU\'s OpenCL driver and loader (see docs/devices.md), or use device="cpu"'
_WORKING_BYTES = 512 << 20  # that "auto" requires in addition to the weights, for the KV cache and one step
# The GPU-to-CPU bandwidth ratio that "auto" requires. The CPU decodes closer to its bandwidth than a GPU does.
_MIN_BANDWIDTH_RATIO = 1.5
_PROBE_TIMEOUT_SECONDS = 60
_NVIDIA, _AMD, _INTEL = 0x10DE, 0x1002, 0x8086


@dataclass(frozen=True)
class OpenClDevice:
    name: str
    info: _opencl.Device
    tuning: opencl_kernels.Tuning
    context: _opencl.Context

    def __str__(self) -> str:
        return f"{self.name} ({self.info.name})"

    @property
    def identity(self) -> str:
        return f"opencl {self.info.name} {self.info.driver}"

    @property
    def max_batch_tokens(self) -> int:
        return 1024 if _is_discrete(self.info) else 256  # enough tiles for every compute unit

    def supports(self, op: Op) -> bool:
        return has_native_kernel(op)

    def upload_weights(self, weights: Sequence[Weight], precision: str, load: Callable[[], Matrices]) -> DeviceWeights:
        # A lower bound on the size, so that a model that is far too large is rejected before it is read.
        min_bytes = sum(weight.n * weight.k for weight in weights) * {"int4": 1, "int8": 2, "float": 4}[precision] // 2
        self._require_memory(min_bytes, precision, "at least ")
        matrices = dict(load())
        self._require_memory(sum(_core.Matrix.bytes(matrices[w].format, w.n, w.k) for w in weights), precision)
        # Each host matrix is freed after its upload, so a shared-memory GPU never holds the model twice.
        device_weights = {}
        try:
            for weight in dict.fromkeys(weights):
                device_weights[weight] = self.context.upload(matrices.pop(weight))
        except BaseException:
            device_weights.clear()  # the traceback would hold the device's memory
            raise
        return device_weights

    def create_executor(
        self,
        program: Program,
        weights: DeviceWeights,
        max_batch_tokens: int,
        kv_cache_dtype: KVCacheDtype,
        timed: bool = False,
    ) -> _opencl.Executor:
        program_weights = {weight: weights[weight] for weight in program.weights}
        lowered = lower(program, {weight: uploaded.metadata for weight, uploaded in program_weights.items()})
        return _core.opencl.Executor(
            lowered, self.context, list(program_weights.values()), self.name, max_batch_tokens, kv_cache_dtype, timed
        )

    def get_free_bytes(self) -> int:
        return (
            min(self._get_unused_bytes(), hardware.get_available_memory())
            if self.info.shares_memory
            else self._get_unused_bytes()
        )

    def close(self) -> None:
        """Device memory is freed with its last matrix or executor. Compiled kernels stay cached."""

    def _get_unused_bytes(self) -> int:
        return self.info.memory_bytes - self.context.used_bytes

    def _require_memory(self, nbytes: int, precision: str, bound: str = "") -> None:
        if nbytes > self._get_unused_bytes():
            smaller = "a smaller model" if precision == "int4" else 'weights="int4", a smaller model'
            raise OutOfMemoryError(
                f"at {precision} the model needs {bound}{nbytes / 2**20:,.0f} MiB, and {self} has "
                f"{self._get_unused_bytes() / 2**20:,.0f} MiB left",
                hint=f'use {smaller} or device="cpu"',
            )


def open_device(detail: str, cpu: CpuDevice) -> OpenClDevice:
    """Opens device "opencl:`detail`". `detail` is empty, or an index into `list_devices()`."""
    name = f"opencl:{detail}" if detail else "opencl"
    if detail and not (detail.isascii() and detail.isdigit() and len(detail) < 10):
        raise DeviceError(f"there is no device {format_value(name)}", hint="use 'opencl', or 'opencl:N' with a number")
    library, index = _get_library_path(), int(detail or 0)
    if index >= len(devices := _find_devices(library)):
        known = ", ".join(f"'opencl:{device_index}' ({info.name})" for device_index, info in enumerate(devices))
        raise DeviceError(f"there is no device {format_value(name)}", hint=f"use {known}")
    return replace(_open_tested_device(library, index), name=name)


def open_auto_device(cpu: CpuDevice, nbytes: int) -> OpenClDevice | None:
    """Returns a discrete GPU that passes its self-test, fits `nbytes` of weights and has faster memory than the CPU."""
    if not _may_have_gpu():
        return None
    for entry in list_devices(nbytes):
        if entry["automatic"]:
            with suppress(Error):
                return open_device(entry["device"].partition(":")[2], cpu)
    return None


def list_devices(nbytes: int = 0) -> list[dict[str, Any]]:
    """Returns each device's `device` (as for `load`), `name`, `driver`, `kind` and `memory_bytes`, whether it is the
    `automatic` choice for that many bytes of weights, and if not the `reason`. Where there is no device, the one entry
    has a `device` of None and the `reason`.

    The probe runs in a child process, which isolates a driver that crashes or hangs.
    """
    script = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import _print_devices; "
    script += "_print_devices(int(sys.argv[1]))"
    try:
        if getattr(sys, "frozen", False) or not Path(sys.executable or "").name.startswith("python"):
            raise OSError("this program is not a Python interpreter")
        command = [sys.executable, "-c", script, str(nbytes), *sys.path]
        child = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PROBE_TIMEOUT_SECONDS)
        if child.returncode:
            return _make_no_device_entry(f"an OpenCL driver crashed (status {child.returncode}); update or remove it")
        entries: list[dict[str, Any]] = json.loads(child.stdout.splitlines()[-1])
    except subprocess.TimeoutExpired:
        return _make_no_device_entry(
            f"an OpenCL driver did not respond in {_PROBE_TIMEOUT_SECONDS} s; update or remove it"
        )
    except (OSError, ValueError, TypeError, IndexError) as error:
        return _make_no_device_entry(
            f'the OpenCL drivers could not be probed in a child process ({error}); use device="opencl"'
        )
    return entries


def _print_devices(nbytes: int) -> None:
    """The entry point of the child process of `list_devices`."""
    print(f"\n{json.dumps(_probe_devices(nbytes))}", flush=True)
    os._exit(0)  # a driver's exit handlers may print, or take long


def _probe_devices(nbytes: int) -> list[dict[str, Any]]:
    entries: list[dict[str, Any]] = []
    try:
        for index, info in enumerate(_find_devices(_get_library_path())):
            chosen = next((entry["device"] for entry in entries if entry["automatic"]), None)
            reason = f"{chosen} comes first" if chosen else _get_auto_rejection(index, info, nbytes)
            entries.append(
                {
                    "device": f"opencl:{index}" if index else "opencl",
                    "name": info.name,
                    "driver": f"{info.platform} {info.driver}",
                    "kind": _get_kind(info),
                    "memory_bytes": info.memory_bytes,
                    "automatic": reason is None,
                    "reason": reason,
                }
            )
    except Error as error:
        return _make_no_device_entry(str(error))
    return entries


def _get_auto_rejection(index: int, info: _opencl.Device, nbytes: int) -> str | None:
    if not _is_discrete(info):
        return "it shares the CPU's memory, and so cannot decode faster" if info.is_gpu else "it is not a GPU"
    try:
        context = _open_tested_device(_get_library_path(), index).context
        context.probe_memory(nbytes + _WORKING_BYTES)
        gpu_bandwidth, cpu_bandwidth = context.measure_bandwidth(_WORKING_BYTES), _measure_cpu_bandwidth()
    except OutOfMemoryError:
        return f"it cannot allocate {(nbytes + _WORKING_BYTES) / 2**20:,.0f} MiB"
    except Error as error:
        return str(error)
    if gpu_bandwidth < _MIN_BANDWIDTH_RATIO * cpu_bandwidth:
        return (
            f"its memory bandwidth of {gpu_bandwidth / 1e9:,.0f} GB/s is too low to outperform "
            f"the CPU's {cpu_bandwidth / 1e9:,.0f} GB/s"
        )
    return None


def _measure_cpu_bandwidth() -> float:
    """Returns bytes per second, or 0 if the measurement's buffer cannot be allocated."""
    with closing(CpuDevice()) as cpu, suppress(MemoryError):
        return _core.measure_roofline(cpu.kernels, cpu.pool)[0]
    return 0


def _make_no_device_entry(reason: str) -> list[dict[str, Any]]:
    return [{"device": None, "automatic": False, "reason": reason}]


def _may_have_gpu(root: Path = Path("/")) -> bool:
    """Returns whether a discrete GPU and an OpenCL driver may be installed, without loading a library."""
    chosen = any(os.environ.get(name) for name in ("EDGEINFER_OPENCL_LIBRARY", "OCL_ICD_VENDORS", "OCL_ICD_FILENAMES"))
    with suppress(OSError, ValueError):
        if not chosen and not any(any(Path(base, "etc/OpenCL/vendors").glob("*.icd")) for base in (root, sys.prefix)):
            return False
        if (root / "dev/nvidiactl").exists() or (root / "dev/dxg").exists():  # the second is WSL's
            return True
        for card in (root / "sys/bus/pci/devices").iterdir():
            if (card / "class").read_text().startswith("0x03"):
                vendor = int((card / "vendor").read_text(), 16)
                if vendor in (_NVIDIA, _AMD) or (vendor == _INTEL and not card.name.startswith("0000:00:")):
                    return True
    return False


def _get_library_path() -> str:
    return os.environ.get("EDGEINFER_OPENCL_LIBRARY") or _LOADER


def _is_discrete(info: _opencl.Device) -> bool:
    return info.is_gpu and not info.is_cpu and not info.shares_memory


def _get_kind(info: _opencl.Device) -> str:
    if _is_discrete(info):
        return "discrete GPU"
    return "CPU" if info.is_cpu else "integrated GPU" if info.is_gpu else "accelerator"


@functools.cache
def _find_devices(library: str) -> list[_opencl.Device]:
    """Returns the devices in order of preference: discrete GPUs, other GPUs, the rest."""
    try:
        devices = _core.opencl.find_devices(library)
    except DeviceError as error:
        raise DeviceError(f"OpenCL cannot start: {error.reason}", hint=_INSTALL_HINT) from error
    if not devices:
        raise DeviceError(f"{library} finds no OpenCL device", hint=_INSTALL_HINT)
    return sorted(devices, key=lambda info: (not _is_discrete(info), not info.is_gpu))


@functools.cache
def _open_tested_device(library: str, index: int) -> OpenClDevice:
    """Opens a device with the best tuning that passes the self-test. Drivers advertise extensions that do not work."""
    info = _find_devices(library)[index]
    *optimized, portable = opencl_kernels.list_tunings(info)

    def open_and_test(tuning: opencl_kernels.Tuning) -> OpenClDevice:
        device = OpenClDevice(f"opencl:{index}", info, tuning, opencl_kernels.open_context(info, tuning))
        check_quantized_kernels(device, info.compute_units)
        return device

    for tuning in optimized:
        with suppress(DeviceError):
            device = open_and_test(tuning)
            break
    else:
        device = open_and_test(portable)
    check_float_kernels(device, info.compute_units)
    return device
