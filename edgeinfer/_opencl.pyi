"""The types of `_core.opencl`. Driver errors raise `DeviceError` or `OutOfMemoryError`."""

from collections.abc import Callable, Sequence

from edgeinfer import _core

class Device:
    platform: str
    name: str
    version: str
    driver: str
    extensions: str
    is_gpu: bool
    is_cpu: bool
    shares_memory: bool
    compute_units: int
    max_group: int
    memory_bytes: int

def find_devices(library: str, /) -> list[Device]: ...

class Context:
    """csrc/opencl/context.h describes the arguments, as `Tuning` and `KernelCallbacks`."""

    def __init__(
        self,
        device: Device,
        group: int,
        options: str,
        warp_tiles: bool,
        get_source: Callable[[str], str],
        load_binary: Callable[[str], bytes | None],
        save_binary: Callable[[str, bytes], None],
    ) -> None: ...
    @property
    def used_bytes(self) -> int: ...
    def probe_memory(self, nbytes: int, /) -> None:
        """Allocates, fills and frees `nbytes` of device memory."""

    def measure_bandwidth(self, max_bytes: int = ...) -> float:
        """Returns the bytes per second that a large copy reads and writes. Allocates at most `max_bytes`."""

    def upload(self, matrix: _core.Matrix, /) -> Weights: ...

class Weights:
    @property
    def metadata(self) -> _core.Matrix:
        """The matrix's shape, format and input transform, for use in a program. It holds no weights."""

class Executor(_core.Executor):
    def __init__(
        self,
        program: _core.Program,
        context: Context,
        weights: Sequence[Weights],
        name: str,
        max_batch_tokens: int,
        kv_cache_dtype: str,
        timed: bool = False,
    ) -> None: ...
