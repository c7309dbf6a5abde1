"""The Rockchip NPU. csrc/rknpu/npu.h states the contract; its failures raise DeviceError."""

import numpy as np
from numpy.typing import NDArray

from edgeinfer._core import CpuExecutor, KernelSet

class Npu:
    def __init__(
        self,
        kernels: KernelSet,
        library: bytes,
        lock_path: bytes,
        chip: str,
        domain_count: int,
        timeout_seconds: float,
        allow_cpu_fallback: bool,
    ) -> None:
        """Loads the library, and runs the self-test. An empty `chip` is detected."""

    @property
    def chip(self) -> str: ...
    @property
    def core_count(self) -> int: ...
    @property
    def fallback_reason(self) -> str | None:
        """The error after which all work runs on the CPU, if any."""

    def attach_executor(self, executor: CpuExecutor, min_rows: int) -> None:
        """Uploads the executor's matrices, and from then on runs its matmuls of at least `min_rows` rows."""

    def close(self) -> None: ...

def convert_layouts(
    a: NDArray[np.int8], b: NDArray[np.int8], c: NDArray[np.int32], /
) -> tuple[NDArray[np.int8], NDArray[np.int8], NDArray[np.int32]]:
    """For tests: converts A (m, k) and B (64, k) to the NPU's layouts, and C (m, 64) from its layout."""
