"""The backend for any PyTorch device. It runs programs with the reference interpreter."""

from __future__ import annotations

import os
import re
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgeinfer.backends.base import Batch, BatchOutput, DeviceWeights, KVCacheDtype, Matrices
from edgeinfer.backends.cpu import CpuDevice
from edgeinfer.backends.interpreter import Interpreter
from edgeinfer.common import hardware
from edgeinfer.common.errors import DeviceError, Error, OutOfMemoryError
from edgeinfer.common.options import format_value
from edgeinfer.common.progress import create_progress_bar
from edgeinfer.ir import reference
from edgeinfer.ir.program import Op, Program, Weight

_BUILTIN_DEVICES = ("cpu", "cuda", "meta", "mps")
# Other devices' plugins are named torch_NAME: torch_mlu, torch_npu, torch_musa.
_PLUGIN_MODULES = {"hpu": "habana_frameworks.torch.core", "xpu": "intel_extension_for_pytorch"}
_DTYPE_VARIABLE = "EDGEINFER_TORCH_DTYPE"


def open_device(detail: str, cpu: CpuDevice) -> TorchDevice:
    name = f"torch:{detail}"
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,31}(:(0|[1-9][0-9]?))?", detail):
        raise DeviceError(
            f"{format_value(name)} names no PyTorch device", hint="use one like torch:cpu, torch:cuda:1 or torch:mlu"
        )
    if not _import_if_installed("torch", name):
        raise DeviceError(
            f"{name} needs PyTorch, which is not installed",
            hint="install the vendor's build of it, or pip install torch",
        )
    kind = detail.partition(":")[0]
    plugin, hint = _PLUGIN_MODULES.get(kind, f"torch_{kind}"), "check its driver and index, or use device='cpu'"
    if kind not in _BUILTIN_DEVICES and not _import_if_installed(plugin, name):
        hint = f"check the name, or install its plugin ({plugin})"
    return TorchDevice(name, cpu, hint)


class TorchDevice:
    max_batch_tokens = 512

    def __init__(self, name: str, cpu: CpuDevice, hint: str) -> None:
        import torch  # type: ignore[import-not-found, unused-ignore]

        from edgeinfer.backends.torch.arrays import TorchArrays

        self.name, self._cpu, self._torch = name, cpu, torch
        self._dtype = os.environ.get(_DTYPE_VARIABLE)
        if self._dtype not in (None, "", "float32", "float16"):
            raise DeviceError(
                f"{_DTYPE_VARIABLE} is {format_value(self._dtype)}", hint="unset it, or use float32 or float16"
            )
        self.identity = f"{name} {self._dtype or 'default'}"
        try:
            self.xp = TorchArrays(torch.device(name.removeprefix("torch:")))
        except RuntimeError as error:
            raise DeviceError(f"PyTorch {torch.__version__} has no device {format_value(name)}", hint=hint) from error
        self._kind = name.split(":")[1]
        self._module: Any = getattr(torch, self._kind, None)  # such as torch.cuda
        if failure := self._run_self_test(use_float16=False):
            raise DeviceError(f"{name} cannot run in PyTorch {torch.__version__}: {failure}", hint=hint)
        if self._dtype == "float16" and (failure := self._run_self_test(use_float16=True)):
            raise DeviceError(f"{name} cannot multiply in float16: {failure}", hint=f"unset {_DTYPE_VARIABLE}")

    def supports(self, op: Op) -> bool:
        return reference.supports(op)

    def upload_weights(self, weights: Sequence[Weight], precision: str, load: Callable[[], Matrices]) -> DeviceWeights:
        from edgeinfer.backends.torch.arrays import DeviceMatrix

        on_cpu, use_float16 = self._kind == "cpu", self._dtype == "float16"
        if not self._dtype and precision != "float" and not on_cpu:  # the quantization error far exceeds float16's
            use_float16 = not self._run_self_test(use_float16=True)
        nbytes = sum(weight.n * weight.k for weight in weights) * (2 if use_float16 else 4)
        operation = f"the weights, which take {nbytes / 2**20:,.0f} MiB in float{16 if use_float16 else 32}"
        hint = "use a smaller model" if use_float16 else f"set {_DTYPE_VARIABLE}=float16, or use a smaller model"
        if (free := self._query_free_bytes()) is not None and nbytes > free:
            raise OutOfMemoryError(f"{self.name} has {free / 2**20:,.0f} MiB free for {operation}", hint=hint)
        matrices = None if precision == "float" else load()

        def read(weight: Weight, start: int, stop: int) -> NDArray[Any]:
            if matrices is None:
                assert weight.tensor is not None
                return weight.tensor.read(start, stop)
            return self._cpu.kernels.dequantize(matrices[weight], np.arange(start, stop))

        shard_count = self._cpu.threads if on_cpu else 1
        bar = create_progress_bar(weights, f"Copying to {self.name}", unit=" matrices")
        with bar, self.execution_scope(operation, hint):
            return {w: DeviceMatrix(self.xp, w.n, w.k, partial(read, w), use_float16, shard_count) for w in bar}

    def create_executor(
        self, program: Program, weights: DeviceWeights, max_batch_tokens: int, kv_cache_dtype: KVCacheDtype
    ) -> TorchExecutor:
        return TorchExecutor(self, program, weights, max_batch_tokens)

    def get_free_bytes(self) -> int:
        return hardware.get_available_memory() if (free := self._query_free_bytes()) is None else free

    def close(self) -> None:
        if self._kind not in ("cpu", "meta") and hasattr(self._module, "empty_cache"):
            self._module.empty_cache()

    @contextmanager
    def execution_scope(
        self, operation: str, hint: str = "use a shorter prompt, fewer concurrent requests or fewer pixels"
    ) -> Iterator[None]:
        """Applies our PyTorch settings temporarily, and translates PyTorch's exceptions to edgeinfer's."""
        torch = self._torch
        previous_count = torch.get_num_threads()
        thread_count = self._cpu.threads if self._kind == "cpu" else previous_count
        try:
            if thread_count != previous_count:
                torch.set_num_threads(thread_count)
            # inference_mode reduces per-op overhead, but not every port supports it.
            with (
                torch.inference_mode() if self._kind in ("cpu", "cuda") else nullcontext(),
                self._select_current_device(),
            ):
                yield
        except (RuntimeError, MemoryError) as error:
            if isinstance(error, Error):
                raise
            if self.xp.is_out_of_memory(error):
                raise OutOfMemoryError(f"{self.name} ran out of memory for {operation}", hint=hint) from _clear_frames(
                    error
                )
            reason = f"{self.name} failed on {operation}: {_get_first_sentence(error)}"
            raise DeviceError(reason, hint="use device='cpu'") from _clear_frames(error)
        finally:
            if thread_count != previous_count:
                torch.set_num_threads(previous_count)

    def _select_current_device(self) -> AbstractContextManager[Any]:
        """Some ports launch work on the thread's current device, wherever its tensors are."""
        index, select = self.xp.device.index, getattr(self._module, "device", None)
        return select(index) if index is not None and callable(select) else nullcontext()

    def _run_self_test(self, use_float16: bool) -> str | None:
        """Runs a matmul with a known result. Returns the reason for a failure, or None."""
        from edgeinfer.backends.torch.arrays import DeviceMatrix

        ones = np.ones((4, 4096), np.float32)  # a float16 accumulator would saturate at 2048
        try:
            with self._select_current_device():
                y = DeviceMatrix(self.xp, *ones.shape, lambda start, stop: ones[start:stop], use_float16)(
                    self.xp.upload(ones)
                )
                is_correct = self._kind == "meta" or np.allclose(self.xp.download(y), 4096, rtol=1e-3)
        except Exception as error:  # ports raise anything from AssertionError to ImportError
            return _get_first_sentence(error)
        return None if is_correct else "a test matmul gave an incorrect result"

    def _query_free_bytes(self) -> int | None:
        """Returns None if the port has no memory statistics."""
        if self._kind == "cpu":
            return hardware.get_available_memory()
        module, device = self._module, self.xp.device
        try:
            # Memory that PyTorch has reserved but not allocated is available too.
            if hasattr(module, "mem_get_info"):
                total = module.mem_get_info(device)[0] + module.memory_reserved(device)
            else:
                total = module.get_device_properties(device).total_memory
            return int(total - module.memory_allocated(device))
        except (AttributeError, AssertionError, RuntimeError, TypeError, ValueError):
            return None


class TorchExecutor(Interpreter):
    def __init__(self, device: TorchDevice, program: Program, weights: DeviceWeights, max_batch_tokens: int) -> None:
        self._execution_scope = device.execution_scope
        with self._execution_scope("the norms and biases", "use a smaller model"):
            super().__init__(device.name, device.xp, program, weights, max_batch_tokens)

    def run(self, batch: Batch, /) -> BatchOutput:
        with self._execution_scope(f"a batch of {len(batch.positions)} tokens"):
            return super().run(batch)

    def reserve_blocks(self, group: int, count: int, /) -> None:
        with self._execution_scope("the cache"):
            super().reserve_blocks(group, count)

    def read_block(self, group: int, block_id: int, /) -> NDArray[np.uint8]:
        with self._execution_scope("a copy of the cache"):
            return super().read_block(group, block_id)

    def write_block(self, group: int, block_id: int, data: NDArray[np.uint8], position: int, /) -> None:
        with self._execution_scope("a copy of the cache"):
            super().write_block(group, block_id, data, position)


def _import_if_installed(module: str, device: str) -> bool:
    """Imports `module`, and returns whether it is installed."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Failed to initialize NumPy")  # we do not use Tensor.numpy
            import_module(module)
    except Exception as error:  # a missing driver shows as OSError or RuntimeError
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            return False
        raise DeviceError(
            f"{device} needs {module}, which fails to import: {_get_first_sentence(error)}",
            hint="check its installation and driver",
        ) from error
    return True


def _get_first_sentence(error: BaseException) -> str:
    """PyTorch's messages can be pages long."""
    return re.split(r"\n|\. ", str(error).strip())[0][:200].rstrip(".") or type(error).__name__


def _clear_frames(error: BaseException) -> BaseException:
    """Clears the traceback's frames, which would keep device tensors alive as long as `error`."""
    traceback.clear_frames(error.__traceback__)
    return error
