"""The C++ core. The headers in csrc/core/ state the preconditions; a violation raises ValueError."""

from collections.abc import Sequence
from enum import Enum
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from edgeinfer import _opencl, _rknpu

opencl = _opencl
rknpu = _rknpu

_Floats: TypeAlias = NDArray[np.float32]
_Bytes: TypeAlias = NDArray[np.uint8]
_Indices: TypeAlias = NDArray[np.int32]

PAGE_SIZE: int
OP_TYPES: frozenset[str]  # the names of the op dataclasses that the native executors implement

class Format(Enum):
    float32 = ...
    float16 = ...
    bfloat16 = ...
    int8 = ...
    int4 = ...
    int8_planes = ...

class Matrix:
    @staticmethod
    def bytes(format: Format, n: int, k: int, /) -> int: ...
    @property
    def format(self) -> Format: ...
    @property
    def shape(self) -> tuple[int, int]: ...
    @property
    def smoothing_scales(self) -> list[float]: ...
    def set_rows(
        self, first_row: int, codes: _Bytes, scales: _Floats | None = None, groups: _Bytes | None = None
    ) -> None: ...
    def set_input_transform(self, smoothing_scales: _Floats, center: _Floats | None, /) -> None: ...

class KernelSet:
    @property
    def name(self) -> str: ...
    def allocate(self, shapes: Sequence[tuple[Format, int, int]], /) -> list[Matrix]: ...
    def measure_columns(self, rows: _Bytes, format: Format, /) -> _Floats:
        """Returns shape (2, k): the sum and the sum of squares of each column."""

    def quantize(
        self, rows: _Bytes, source: Format, target: Format, smoothing_scales: _Floats, center: _Floats | None, /
    ) -> tuple[_Bytes, _Floats, _Bytes]:
        """Returns the `codes`, `scales` and `groups` for `Matrix.set_rows`."""

    def dequantize(self, matrix: Matrix, rows: Sequence[int] | NDArray[np.int64], /) -> _Floats: ...

def kernel_sets() -> list[KernelSet]:
    """Returns the kernel sets that this CPU supports, with the fastest last."""

class Program:
    """Built by `edgeinfer.backends.lowering`. A value is the index that `add_input` or `add_op` returned."""

    def add_input(self, name: str, width: int, /) -> int: ...
    def add_op(
        self,
        type_name: str,
        width: int,
        fields: dict[str, object],
        context_fields: Sequence[str],
        cache: tuple[str, int] | None,
        /,
    ) -> int:
        """`fields` has values for operands and matrices for weights. `cache` is (kind, window or 0)."""

    def add_output(self, name: str, value: int, /) -> None: ...

def filter_pixels(pixels: _Bytes, axis: int, starts: _Indices, weights: _Indices, /) -> _Bytes:
    """Resamples along `axis`: output i is the dot product of weights[i] (22 fractional bits) and pixels[starts[i]:]."""

class Pool:
    def __init__(self, threads: int, cpus: Sequence[int], auxiliary_cpus: Sequence[int] = ()) -> None: ...
    @property
    def auxiliary_task_count(self) -> int: ...
    def stop(self) -> None: ...

def measure_roofline(kernels: KernelSet, pool: Pool, /) -> tuple[float, float]:
    """Returns the pool's peak bytes read per second and int8 multiply-adds per second. Allocates 256 MiB."""

class Profile:
    """An executor's totals since its creation. The counters stay 0 on the CPU."""

    seconds: dict[str, float]  # CPU: "tokenwise", "matmul" and "mixing". OpenCL: by kernel, if the executor is timed.
    launch_count: int
    wait_count: int
    uploaded_bytes: int
    downloaded_bytes: int

class Executor:
    """Implements `edgeinfer.backends.base.Executor`."""

    @property
    def device(self) -> str: ...
    def run(self, batch: tuple[Any, ...], /) -> Any:
        """Takes a `Batch` and returns a `BatchOutput`."""

    def get_profile(self) -> Profile: ...
    def get_block_bytes(self, group: int, /) -> int: ...
    def reserve_blocks(self, group: int, count: int, /) -> None: ...
    def read_block(self, group: int, block_id: int, /) -> _Bytes: ...
    def write_block(self, group: int, block_id: int, data: _Bytes, position: int, /) -> None: ...
    def copy_block(self, group: int, source_id: int, target_id: int, position: int, /) -> None: ...

class CpuExecutor(Executor):
    def __init__(
        self, program: Program, kernels: KernelSet, pool: Pool, max_batch_tokens: int, kv_cache_dtype: str
    ) -> None: ...
