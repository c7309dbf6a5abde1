"""Threads for the blocking work that prepares a request."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from edgeinfer.entrypoints.server.errors import to_api_error

_T = TypeVar("_T")


class WorkerPool:
    """Runs tasks in order of arrival. A request has one task here at a time, so requests are served round-robin.

    Tasks wait on a semaphore in the event loop, since the executor's own queue would retain the prompt of a
    cancelled request.
    """

    def __init__(self, thread_count: int, name: str) -> None:
        self._executor = ThreadPoolExecutor(thread_count, name)
        self._idle_threads = asyncio.Semaphore(thread_count)

    async def run_task(self, function: Callable[..., _T], *arguments: Any) -> _T:
        event_loop = asyncio.get_running_loop()
        await self._idle_threads.acquire()
        future = self._executor.submit(function, *arguments)
        future.add_done_callback(lambda _: event_loop.call_soon_threadsafe(self._idle_threads.release))
        try:
            return await asyncio.wrap_future(future)
        except (Exception, asyncio.CancelledError, GeneratorExit):
            raise
        except BaseException as panic:  # Raised by a panic in the Rust code of a tokenizer or a grammar.
            raise to_api_error(panic) from None
        finally:
            del future  # Breaks the reference cycle through its exception's traceback and this frame.

    def close(self) -> None:
        self._executor.shutdown()
