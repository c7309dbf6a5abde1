"""The thread that steps the scheduler and delivers chunks to the event loop.

It catches `BaseException`, which is what a panic in the Rust code of a tokenizer or a grammar raises.
"""

from __future__ import annotations

import asyncio
import threading
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple

from edgeinfer.entrypoints.server.errors import APIError, to_api_error
from edgeinfer.entrypoints.server.request_group import ChoiceChunk, RequestGroup

if TYPE_CHECKING:
    from edgeinfer.engine.core import EngineCore

# Waking the event loop and the client takes a core from the compute threads, which then wait for each other. So
# streamed chunks are batched over this interval. The first and last chunks of a request are flushed at once.
_FLUSH_INTERVAL_SECONDS = 0.04
# An unstreamed response is flushed at this many chunks, so that the event loop never formats thousands at once.
_MAX_PENDING_CHUNKS = 64


class _Delivery(NamedTuple):
    group: RequestGroup
    output: list[ChoiceChunk] | BaseException


class EngineLoop:
    """Create it on the event loop. A step that lasts `step_timeout` seconds counts as hung until it returns."""

    def __init__(self, scheduler: EngineCore, step_timeout: float) -> None:
        self._scheduler = scheduler
        self._step_timeout = step_timeout
        self._event_loop = asyncio.get_running_loop()
        self._groups: set[RequestGroup] = set()
        self._wake_event = threading.Event()
        self._should_stop = False
        self._has_crashed = False
        self._step_start_time: float | None = None
        self._last_flush_time = 0.0
        self._thread = threading.Thread(target=self._run_thread, name="edgeinfer-engine", daemon=True)
        self._thread.start()

    def add_group(self, group: RequestGroup) -> None:
        """Starts delivering the output of a group whose jobs have all been submitted."""
        self.check_responsive()
        self._groups.add(group)
        self.wake_thread()

    def acknowledge_chunks(self, group: RequestGroup, chunk_count: int) -> None:
        """Records that the handler has sent these chunks, which resumes a group that was paused."""
        was_backpressured = group.is_backpressured
        group.sent_chunk_count += chunk_count
        if was_backpressured:
            self.wake_thread()

    def wake_thread(self) -> None:
        self._wake_event.set()

    def stop_thread(self) -> None:
        self._should_stop = True
        self.wake_thread()
        self._thread.join()

    def check_responsive(self) -> None:
        """Raises a 503 if the thread has crashed or its current step is hung."""
        if self._has_crashed:
            raise APIError(503, "the engine thread has crashed", hint="restart the server", code="engine_crashed")
        start_time = self._step_start_time
        if start_time is not None and monotonic() - start_time > self._step_timeout:
            raise APIError(
                503,
                f"the current engine step has run for over {self._step_timeout:g} s",
                hint="restart the server, or raise --step-timeout",
                code="engine_hung",
            )

    def _run_thread(self) -> None:
        try:
            while not self._should_stop:
                self._run_iteration()
        except BaseException as error:
            self._event_loop.call_soon_threadsafe(self._handle_crash, to_api_error(error))

    def _handle_crash(self, error: APIError) -> None:
        self._has_crashed = True
        while self._groups:
            self._groups.pop().abort_request(error)

    def _run_iteration(self) -> None:
        self._wake_event.clear()
        groups = self._groups.copy()
        made_progress = False
        step_error = None
        self._step_start_time = monotonic()
        try:
            made_progress = self._scheduler.step()
        except BaseException as error:
            step_error = to_api_error(error)
            if any(job.error for group in groups for job in group.unfinished_jobs.values()):
                step_error = None  # The failed job may be the cause, so the other jobs get another step.
        self._step_start_time = None
        self._flush_outputs(groups, step_error)
        if not made_progress:
            self._wake_event.wait(_FLUSH_INTERVAL_SECONDS if self._groups else None)

    def _flush_outputs(self, groups: set[RequestGroup], step_error: APIError | None) -> None:
        deliveries = []
        now = monotonic()
        interval_has_elapsed = now - self._last_flush_time >= _FLUSH_INTERVAL_SECONDS
        if interval_has_elapsed:
            self._last_flush_time = now
        for group in groups:
            error = step_error or self._take_chunks(group)
            is_finished = error is not None or group.is_cancelled or not group.unfinished_jobs
            is_due = interval_has_elapsed if group.stream else len(group.pending_chunks) >= _MAX_PENDING_CHUNKS
            if group.pending_chunks and (is_due or is_finished or group.delivered_chunk_count == 0):
                deliveries.append(_Delivery(group, group.pending_chunks))
                group.delivered_chunk_count += len(group.pending_chunks)
                group.pending_chunks = []
            if error is not None:
                group.cancel_jobs()
                deliveries.append(_Delivery(group, error))
            if is_finished:
                self._groups.discard(group)
        if deliveries:
            self._event_loop.call_soon_threadsafe(_deliver_outputs, deliveries)

    def _take_chunks(self, group: RequestGroup) -> Exception | None:
        """Moves the jobs' chunks to `group.pending_chunks`. Returns the error of a job that has failed."""
        if group.is_backpressured:
            return None
        for choice_index, job in group.unfinished_jobs.copy().items():
            try:
                chunks = job.take()
            except Exception as error:
                return error
            group.pending_chunks += [ChoiceChunk(choice_index, chunk) for chunk in chunks]
            if chunks and chunks[-1].finish_reason is not None:
                del group.unfinished_jobs[choice_index]
            elif len(chunks) >= job.max_buffered_chunks:
                self.wake_thread()  # The job was paused, and can run again.
        return None


def _deliver_outputs(deliveries: list[_Delivery]) -> None:
    for group, output in deliveries:
        group.output_queue.put_nowait(output)
