"""Processes matrices in row chunks on a thread pool, so that no whole float matrix is ever in memory."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from edgeinfer._core import Format
from edgeinfer.common.concurrency import ThreadPool
from edgeinfer.ir.program import Weight

T = TypeVar("T")
R = TypeVar("R")

Append = Callable[[str, NDArray[Any]], None]  # appends rows to the named tensor

QUANTIZED_FORMATS = (Format.int8, Format.int8_planes, Format.int4)

# Small enough to stay in the CPU cache between reading and quantizing, large enough to amortize task overhead.
_CHUNK_VALUE_COUNT = 1 << 20
_BACKLOG_BYTES = 32 << 20


def get_chunk_row_count(weight: Weight) -> int:
    return max(1, _CHUNK_VALUE_COUNT // weight.k // 64) * 64


def get_chunk_starts(weight: Weight) -> range:
    return range(0, weight.n, get_chunk_row_count(weight))


def get_float_format(weight: Weight) -> Format:
    assert weight.tensor is not None
    return Format.__members__.get(weight.tensor.dtype.name, Format.float32)


class Workers(ThreadPool):
    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        self._window = 4 * threads
        self._local = threading.local()

    def map_ordered(self, work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """Like `map`, but with a bounded number of pending results, since the consumer may be a slow disk."""
        pending: deque[Future[R]] = deque()
        for item in items:
            pending.append(self.submit(work, item))
            if len(pending) > self._window:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    def read(self, weight: Weight, start: int) -> NDArray[np.uint8]:
        """Returns a row chunk in `get_float_format(weight)`, as bytes. It is valid until this thread's next read."""
        assert weight.tensor is not None
        rows = get_chunk_row_count(weight)
        size = rows * weight.k * weight.tensor.dtype.itemsize
        if len(getattr(self._local, "buffer", ())) < size:
            self._local.buffer = np.empty(size, np.uint8)
        chunk = weight.tensor.read(start, start + rows, self._local.buffer)
        return (chunk.astype(np.float32) if chunk.dtype == np.float64 else chunk).view(np.uint8)


@contextmanager
def append_in_background(append: Append) -> Iterator[Append]:
    """Runs `append` calls in order on a background thread, so that disk writes overlap with quantization."""
    pending_writes: deque[tuple[Future[None], int]] = deque()

    def wait(max_pending_bytes: int) -> None:
        while pending_writes and (
            pending_writes[0][0].done() or sum(size for _, size in pending_writes) > max_pending_bytes
        ):
            pending_writes.popleft()[0].result()

    def defer(name: str, rows: NDArray[Any]) -> None:
        if rows.size:
            pending_writes.append((thread.submit(append, name, rows), rows.nbytes))
            wait(_BACKLOG_BYTES)

    thread = ThreadPool(1)
    try:
        yield defer
        wait(0)
    finally:
        thread.shutdown(cancel_futures=True)  # after an error or SIGINT, pending writes are useless
