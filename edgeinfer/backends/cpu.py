"""The CPU device: a kernel set and a thread pool."""

import os
from collections.abc import Callable, Sequence

from edgeinfer import _core
from edgeinfer.backends.base import KVCacheDtype, Matrices
from edgeinfer.backends.lowering import has_native_kernel, lower
from edgeinfer.common import hardware
from edgeinfer.common.errors import DeviceError, OutOfMemoryError
from edgeinfer.ir.program import Op, Program, Weight


def choose_kernels() -> _core.KernelSet:
    """Returns the best kernel set that the processor can run, or the one that `EDGEINFER_ISA` names."""
    usable = {kernels.name: kernels for kernels in _core.kernel_sets()}
    name = os.environ.get("EDGEINFER_ISA") or list(usable)[-1]
    if name not in usable:
        raise DeviceError(
            f"EDGEINFER_ISA is {name!r}, which this processor cannot run",
            hint=f"unset it or use one of {', '.join(usable)}",
        )
    return usable[name]


class CpuDevice:
    name = "cpu"
    max_batch_tokens = 256  # bounds the arena, and amortizes the reading of the weights

    def __init__(self, threads: int | None = None) -> None:
        self.kernels = choose_kernels()
        fast, allowed = hardware.list_fast_cpus(), sorted(os.sched_getaffinity(0))
        # More threads than CPUs would only preempt each other.
        self.threads = min(threads or hardware.get_default_thread_count(), len(allowed))
        # An explicit `threads` is the total, so it gets no auxiliary threads on the slow cores.
        auxiliary_cpus = [] if threads else hardware.list_slow_cpus()
        self.pool = _core.Pool(self.threads, fast if self.threads <= len(fast) else allowed, auxiliary_cpus)

    @property
    def identity(self) -> str:
        return f"cpu {self.kernels.name}"

    def supports(self, op: Op) -> bool:
        return has_native_kernel(op)

    def upload_weights(self, weights: Sequence[Weight], precision: str, load: Callable[[], Matrices]) -> Matrices:
        return load()

    def create_executor(
        self, program: Program, weights: Matrices, max_batch_tokens: int, kv_cache_dtype: KVCacheDtype
    ) -> _core.CpuExecutor:
        try:
            return _core.CpuExecutor(lower(program, weights), self.kernels, self.pool, max_batch_tokens, kv_cache_dtype)
        except MemoryError as error:
            raise OutOfMemoryError(
                f"there is no memory left for batches of {max_batch_tokens} tokens",
                hint="free some, or use a smaller model or image",
            ) from error

    def get_free_bytes(self) -> int:
        return hardware.get_available_memory()

    def close(self) -> None:
        self.pool.stop()
