"""PyTorch as the reference's array library, using only real-valued ops of PyTorch 1.9 and its vendor ports."""

import ctypes
import math
import platform
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch  # type: ignore[import-not-found, unused-ignore]
from numpy.typing import NDArray
from torch.nn import functional  # type: ignore[import-not-found, unused-ignore]

from edgeinfer.common.errors import DeviceError
from edgeinfer.ir.arrays import Array, Arrays
from edgeinfer.ir.program import Floats

# In float16, each row of both operands is scaled to at most this L2 norm. No partial sum can then exceed 2^14,
# in whatever order and precision the device accumulates.
_FLOAT16_MAX_NORM = 128.0
_CHUNK_VALUE_COUNT = 1 << 22  # weights staged on the host per upload
_MAX_SHARDED_TOKENS = 32  # up to this token count, a CPU multiplies by a matrix's shards in parallel
_MIN_ONEDNN_TOKENS = 8  # from this token count, oneDNN amortizes its setup
# Ports report a failed allocation as a plain RuntimeError, so only its text identifies it.
_OUT_OF_MEMORY = re.compile(r"out of memory|not enough memory|(can't|cannot|failed to) allocate", re.IGNORECASE)


class TorchArrays(Arrays):
    recurrent_rows = 32

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        # On a CPU the scores should fit the cache. On an accelerator, fewer and larger calls are faster.
        self.score_values = 1 << (21 if device.type == "cpu" else 25)
        # On AMD processors, oneDNN's matmul is twice as fast as that of PyTorch's bundled BLAS.
        self.has_onednn = (
            device.type == "cpu" and platform.machine() == "x86_64" and torch.backends.mkldnn.is_available()
        )

    def upload(self, values: NDArray[Any], dtype: torch.dtype = torch.float32) -> Array:
        host = torch.empty(values.shape, dtype=dtype, device="cpu")
        _view_as_numpy(host)[...] = values
        return host.to(self.device)

    def download(self, x: Array) -> Floats:
        if self.device.type == "meta":
            raise DeviceError("torch:meta runs on shapes alone and has no values", hint="use a real device")
        host = x.contiguous().cpu()
        return _view_as_numpy(host).copy()

    def zeros(self, shape: Sequence[int]) -> Array:
        return torch.zeros(tuple(shape), dtype=torch.float32, device=self.device)

    def is_out_of_memory(self, error: BaseException) -> bool:
        return super().is_out_of_memory(error) or bool(_OUT_OF_MEMORY.search(str(error)))

    def concat(self, parts: Sequence[Array], axis: int = 0) -> Array:
        return parts[0] if len(parts) == 1 else torch.cat(list(parts), axis)

    def sqrt(self, x: Array) -> Array:
        return torch.sqrt(x)

    def exp(self, x: Array) -> Array:
        return torch.exp(x)

    def tanh(self, x: Array) -> Array:
        return torch.tanh(x)

    def sigmoid(self, x: Array) -> Array:
        return torch.sigmoid(x)

    def softplus(self, x: Array) -> Array:
        return functional.softplus(x)

    def softmax(self, x: Array) -> Array:
        return torch.softmax(x, -1)

    def silu(self, x: Array) -> Array:
        return functional.silu(x)

    def gelu(self, x: Array) -> Array:
        return functional.gelu(x)


class DeviceMatrix:
    """An (`n`, `k`) weight matrix on the device. Calling it computes `x @ weight.T`, with float32 input and output."""

    def __init__(
        self,
        xp: TorchArrays,
        n: int,
        k: int,
        read: Callable[[int, int], NDArray[Any]],
        use_float16: bool,
        shard_count: int = 1,
    ) -> None:
        """`read(start, stop)` returns weight rows. Small batches use `shard_count` shards in parallel."""
        dtype = torch.float16 if use_float16 else torch.float32
        padded = torch.empty((math.ceil(n / shard_count) * shard_count, k), dtype=dtype, device=xp.device)
        if n % shard_count:
            padded[n:] = 0
        rows, scales = max(1, _CHUNK_VALUE_COUNT // k), []
        for start in range(0, n, rows):
            chunk = read(start, min(start + rows, n))
            if use_float16:
                chunk, scale = _normalize_rows(chunk.astype(np.float32))
                scales.append(scale)
            padded[start : start + len(chunk)] = xp.upload(chunk, dtype)
        self._n, self._matrix, self._transposed = n, padded[:n], padded[:n].t()
        self._onednn = xp.has_onednn and not use_float16
        self._shards = padded.reshape(shard_count, -1, k) if shard_count > 1 else None
        self._scales = xp.upload(np.concatenate(scales)) if use_float16 else None

    def __call__(self, x: Array) -> Array:
        if self._scales is None:
            return self._multiply(x)
        scales = torch.sqrt((x * x).sum(-1, keepdim=True)) / _FLOAT16_MAX_NORM + 1e-18
        return self._multiply((x / scales).half()).float() * self._scales * scales

    def _multiply(self, x: Array) -> Array:
        if self._onednn and x.shape[0] >= _MIN_ONEDNN_TOKENS and torch.backends.mkldnn.enabled:
            return functional.linear(x.to_mkldnn(), self._matrix).to_dense()
        if self._shards is None or x.shape[0] > _MAX_SHARDED_TOKENS:
            return torch.mm(x, self._transposed)
        # A BLAS may run a matmul of few tokens on one thread, but it parallelizes a batched one.
        y = torch.bmm(self._shards, x.t().expand(self._shards.shape[0], -1, -1))
        return y.reshape(-1, x.shape[0])[: self._n].t().contiguous()


def _normalize_rows(chunk: Floats) -> tuple[Floats, Floats]:
    """Returns the scaled rows and their power-of-two scales. float16 then holds a weight to 2^-31 of its row's norm."""
    norms = np.sqrt(np.einsum("ij,ij->i", chunk, chunk, dtype=np.float64))
    scales = np.ldexp(np.float32(1), np.frexp(norms / _FLOAT16_MAX_NORM)[1].clip(-126, 127))
    return chunk / scales[:, None], scales


def _view_as_numpy(host: Array) -> NDArray[Any]:
    """Returns a view of a contiguous tensor, valid while it lives. Before 2.3, `Tensor.numpy` rejects NumPy 2."""
    memory = (ctypes.c_char * (host.numel() * host.element_size())).from_address(host.data_ptr())
    return np.frombuffer(memory, f"f{host.element_size()}").reshape(tuple(host.shape))
