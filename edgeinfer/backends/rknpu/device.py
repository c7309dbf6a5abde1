"""The NPU of RK3588 and RK3576: the CPU executor, with its large matmuls on the NPU. See docs/rknpu.md."""

import logging
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from edgeinfer import _core
from edgeinfer._core import Format
from edgeinfer.backends.base import KVCacheDtype, Matrices
from edgeinfer.backends.cpu import CpuDevice
from edgeinfer.backends.lowering import has_native_kernel, lower
from edgeinfer.backends.rknpu.driver import MAX_DOMAIN_COUNT, Driver, find_driver, read_clock
from edgeinfer.common import hardware
from edgeinfer.common.errors import DeviceError, Error, OutOfMemoryError
from edgeinfer.common.options import format_value
from edgeinfer.ir.program import Op, Program, Weight

_ROOT = Path("/")
_TIMEOUT_SECONDS = 30  # the driver times out after 6 s, so only a blocked library reaches this
_RESERVED_BYTES = 512 << 20  # what must remain for activations and the KV cache after a second copy of the weights

_log = logging.getLogger("edgeinfer")


class RknpuDevice:
    """With `allow_cpu_fallback`, work that the NPU cannot do runs on the CPU with a warning. Otherwise it raises."""

    def __init__(self, cpu: CpuDevice, driver: Driver | None, *, allow_cpu_fallback: bool) -> None:
        self._cpu = cpu
        self._allow_cpu_fallback = allow_cpu_fallback
        self._min_rows = _read_integer_variable("EDGEINFER_RKNN_MIN_ROWS", maximum=1 << 16)
        timeout_seconds = _read_integer_variable("EDGEINFER_RKNN_TIMEOUT", maximum=86400) or _TIMEOUT_SECONDS
        if not driver and not _is_library_overridden():
            raise DeviceError(
                "this machine has no Rockchip NPU with the rknpu driver",
                hint='on an RK3588 or RK3576 boot a vendor kernel, and elsewhere use device="cpu"',
            )
        library = _get_library_path()
        node = driver.find_accessible_node() if driver else None
        self.npu = _core.rknpu.Npu(
            cpu.kernels,
            library=os.fsencode(library),
            lock_path=os.fsencode(node or library),
            chip=(driver.chip if driver else None) or "",
            domain_count=driver.domain_count if driver else MAX_DOMAIN_COUNT,
            timeout_seconds=timeout_seconds,
            allow_cpu_fallback=allow_cpu_fallback,
        )
        self._npu_weights: set[Weight] = set()
        self._rejection_reason: str | None = None
        self._has_logged_fallback = False
        self._process_id = os.getpid()

    @property
    def name(self) -> str:
        return "cpu" if self.reason else "rknpu"

    @property
    def reason(self) -> str | None:
        """Why everything runs on the CPU, if it does."""
        return self.npu.fallback_reason or (None if self._npu_weights else self._rejection_reason)

    @property
    def identity(self) -> str:
        return self._cpu.identity  # their results are bit-identical

    @property
    def max_batch_tokens(self) -> int:
        return self._cpu.max_batch_tokens

    def supports(self, op: Op) -> bool:
        return has_native_kernel(op)

    def upload_weights(self, weights: Sequence[Weight], precision: str, load: Callable[[], Matrices]) -> Matrices:
        """Only validates them. They move to the NPU with their first executor, which shows which share an input."""
        if precision == "float":
            self._reject_weights(
                DeviceError('the NPU cannot run weights="float"', hint='use "int8" or "int4", or device="cpu"')
            )
            return load()
        matrices = load()
        if error := _find_memory_error(weights, matrices):
            self._reject_weights(error)
        else:
            self._npu_weights.update(weights)
        return matrices

    def create_executor(
        self, program: Program, weights: Matrices, max_batch_tokens: int, kv_cache_dtype: KVCacheDtype
    ) -> _core.CpuExecutor:
        executor = _Executor(
            lower(program, weights), self._cpu.kernels, self._cpu.pool, max_batch_tokens, kv_cache_dtype
        )
        executor.before_step = self._require_same_process
        executor.after_step = self._log_fallback
        if self._npu_weights.issuperset(program.weights):
            self.npu.attach_executor(executor, self._min_rows or _estimate_break_even_rows(program))
            self._log_fallback()
        return executor

    def get_free_bytes(self) -> int:
        return self._cpu.get_free_bytes()

    def close(self) -> None:
        self.npu.close()

    def _reject_weights(self, error: Error) -> None:
        if not self._allow_cpu_fallback:
            raise error
        self._rejection_reason = str(error)
        _log.warning("not using the NPU: %s", error)

    def _require_same_process(self) -> None:
        """The driver's buffers, which hold the weights, are not mapped in a forked child."""
        if self._npu_weights and os.getpid() != self._process_id:
            raise DeviceError("the NPU was opened before this process forked", hint="start workers with spawn")

    def _log_fallback(self) -> None:
        if not self._has_logged_fallback and self.npu.fallback_reason:
            self._has_logged_fallback = True
            _log.warning("moved from the NPU to the CPU: %s", self.npu.fallback_reason)


class _Executor(_core.CpuExecutor):
    before_step: Callable[[], None]
    after_step: Callable[[], None]

    def run(self, batch: tuple[Any, ...], /) -> Any:
        self.before_step()
        try:
            return super().run(batch)
        finally:
            self.after_step()


def open_device(detail: str, cpu: CpuDevice) -> RknpuDevice:
    if detail:
        raise DeviceError(
            f"there is no device {format_value(f'rknpu:{detail}')}", hint="use 'rknpu', which uses all the NPU's cores"
        )
    return RknpuDevice(cpu, find_driver(_ROOT), allow_cpu_fallback=False)


def open_auto_device(cpu: CpuDevice, nbytes: int) -> RknpuDevice | None:
    """Returns the NPU if there is one and it passes its self-test. `upload_weights` checks the weights later."""
    driver = find_driver(_ROOT)
    if not driver and not _is_library_overridden():
        return None
    try:
        return RknpuDevice(cpu, driver, allow_cpu_fallback=True)
    except DeviceError as error:
        _log.warning("not using the NPU: %s", error)
        return None


def get_status(root: Path | None = None) -> dict[str, Any]:
    """Runs the self-test and describes the NPU. `found` is one line; `advice` is None unless something is wrong."""
    root = root or _ROOT
    driver = find_driver(root)
    library = _get_library_path()
    entry: dict[str, Any] = {
        "usable": False,
        "driver": str(driver) if driver else None,
        "library": library,
        "stand_in": not driver and _is_library_overridden(),
        "chip": driver.chip if driver else None,
        "cores": None,
        "reason": None,
    }
    try:
        device = RknpuDevice(CpuDevice(1), driver, allow_cpu_fallback=False)
    except DeviceError as error:
        if not driver and not _is_library_overridden():
            return entry | {"reason": str(error), "found": "none", "advice": None}
        found = f"unusable, with driver {driver or 'none'} and library {library}"
        return entry | {"reason": str(error), "found": found, "advice": str(error)}
    device.close()

    npu = device.npu
    found = f"{npu.chip}, whose {npu.core_count} cores passed the self-test, with "
    found += f"driver {driver}" if driver else f"no driver: {library} is a fake library, and its speed is not the NPU's"
    advice = None
    if clock := read_clock(root):
        found += f", at {clock.current_hertz // 10**6} of {clock.max_hertz // 10**6} MHz"
        if clock.current_hertz < clock.max_hertz:
            advice = "prefill follows this clock; run `echo performance | sudo tee /sys/class/devfreq/*.npu/governor`"
    if driver and driver.domain_count == 1:
        advice = "this driver limits the NPU to 2 GB of weights; use a kernel with rknpu 0.9.8 or later"
    return entry | {"usable": True, "chip": npu.chip, "cores": npu.core_count, "found": found, "advice": advice}


def _list_matrix_sizes(weights: Sequence[Weight]) -> list[int]:
    """Returns the element counts of the matrices that the NPU multiplies."""
    return [weight.n * weight.k for weight in weights if weight.role != "vocabulary"]


def _find_memory_error(weights: Sequence[Weight], matrices: Matrices) -> Error | None:
    """Returns an error if the NPU's int8 copy of int4 weights does not fit in memory."""
    if not any(matrices[weight].format == Format.int4 for weight in weights):
        return None
    required_bytes = sum(_list_matrix_sizes(weights)) + _RESERVED_BYTES
    # The NPU's buffers are never swapped.
    available_bytes = max(0, hardware.get_available_memory() - hardware.get_free_swap())
    if required_bytes <= available_bytes:
        return None
    return OutOfMemoryError(
        f"at int4 the NPU needs {required_bytes / 2**20:,.0f} MiB more for an int8 copy, and "
        f"{available_bytes / 2**20:,.0f} MiB are available",
        hint='use weights="int8", which needs one copy, or device="cpu"',
    )


def _estimate_break_even_rows(program: Program) -> int:
    """Returns the row count from which the NPU is faster than the CPU, by published figures for RK3588.

    With its smallest row bucket, the NPU takes as long per weight as the CPU does for about 10 rows. Each matrix also
    costs it about 60 microseconds, in which the CPU does 14 million multiply-adds.
    """
    sizes = _list_matrix_sizes(program.weights)
    return min(32, 10 + math.ceil(14e6 * len(sizes) / max(1, sum(sizes))))


def _get_library_path() -> str:
    return os.environ.get("EDGEINFER_RKNN_LIBRARY") or "librknnrt.so"


def _is_library_overridden() -> bool:
    return bool(os.environ.get("EDGEINFER_RKNN_LIBRARY"))


def _read_integer_variable(name: str, maximum: int) -> int | None:
    text = os.environ.get(name)
    if not text:
        return None
    if not (text.isascii() and text.isdigit() and len(text) < 10 and 1 <= int(text) <= maximum):
        raise DeviceError(f"{name} is {format_value(text)}", hint=f"unset it, or use an integer from 1 to {maximum:,}")
    return int(text)
