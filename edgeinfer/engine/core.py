"""The engine loop. Each step schedules a batch, executes it, and updates the requests with its outputs."""

from __future__ import annotations

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import Any, TypeVar

import numpy as np

from edgeinfer.backends.base import BatchOutput
from edgeinfer.common.concurrency import FairRLock
from edgeinfer.common.errors import Error
from edgeinfer.common.interrupts import SIGNAL_POLL_SECONDS, defer_signals, raise_if_interrupted, signal_safe
from edgeinfer.common.progress import PREFILL, report_progress
from edgeinfer.engine.lifetime import Lifetime
from edgeinfer.engine.model_runner import ModelRunner
from edgeinfer.engine.request import DecoderRequest, Request, RequestStatus
from edgeinfer.engine.scheduler import ScheduledBatch, Scheduler
from edgeinfer.engine.sequence import Sequence
from edgeinfer.engine.speculation import CostModel
from edgeinfer.engine.tasks.device_call import DeviceCall

T = TypeVar("T")


class EngineCore:
    """There is no engine thread: a thread that waits for an output runs the next step, for all requests.

    This is `Model.scheduler`, whose `step` a caller may also drive itself, as the server does.
    """

    def __init__(self, runner: ModelRunner, lock: FairRLock, lifetime: Lifetime) -> None:
        self._runner = runner
        self._lock = lock
        self._lifetime = lifetime
        self._scheduler = Scheduler(runner.kv_cache, runner.max_batch_tokens)
        self.cost_model = CostModel(runner.kv_cache.is_recurrent)
        # Other threads and finalizers append to these queues without the lock.
        self._new_requests: deque[DecoderRequest] = deque()
        self._device_calls: deque[DeviceCall[Any]] = deque()
        self.dropped_sequences: deque[Sequence] = deque()
        self._is_device_call_next = False
        self._reset_step_condition()
        _cores.add(self)

    @property
    def running(self) -> int:
        """The number of requests in prefill or decode."""
        running_statuses = (RequestStatus.PREFILL, RequestStatus.DECODE)
        return sum(request.status in running_statuses for request in self._scheduler.requests)

    @property
    def waiting(self) -> int:
        """The number of requests that are not admitted yet, or preempted."""
        queued_count = sum(request.status is RequestStatus.WAITING for request in self._scheduler.requests)
        return len(self._new_requests) + queued_count

    def submit(self, request: DecoderRequest) -> None:
        self._new_requests.append(request)

    def step(self) -> bool:
        """Runs one step for all requests. Returns False if there was nothing to do."""
        with self._lock:
            return self._run_step()

    @signal_safe
    def wait_for_output(self, request: Request) -> None:
        """Runs steps, or waits for another thread's, until a submitted request has an output or has finished."""
        while not request.has_output:
            raise_if_interrupted()
            with defer_signals():
                if self._begin_stepping(request):
                    try:
                        with self._lock:
                            self._run_step()
                    finally:
                        self._end_stepping()

    def run_request(self, request: DecoderRequest | DeviceCall[Any]) -> None:
        """Submits a request, waits for it to finish, and raises its error if it failed."""
        try:
            if isinstance(request, DeviceCall):
                self._device_calls.append(request)
            else:
                self.submit(request)
            self.wait_for_output(request)
        except BaseException as error:
            # Another thread's step must not touch the caller's sequence after this returns.
            with self._lock:
                request.finish(Error(f"the request was interrupted by {type(error).__name__}"))
            raise
        if request.error:
            raise request.error

    def run_device_call(self, function: Callable[[], T]) -> T:
        """Returns the result of `function`, which runs between decoder batches, possibly on another thread."""
        call = DeviceCall(function)
        self.run_request(call)
        return call.result

    def update_queue(self) -> None:
        """Takes in new requests, and finishes those that are cancelled or expired. The caller holds the lock."""
        dropped_sequences = [self.dropped_sequences.popleft() for _ in range(len(self.dropped_sequences))]
        requests = self._scheduler.requests
        while self._new_requests:
            requests.append(self._new_requests.popleft())
        for request in requests:
            if request.is_finished:
                continue
            if self._lifetime.is_closed:
                request.finish(self._lifetime.create_error())
            elif request.is_cancelled or request.sequence in dropped_sequences:
                request.finish(Error("the request was cancelled", hint="submit it again"))
            else:
                _call_or_fail(request, request.finish_if_expired)
        for sequence in dropped_sequences:
            sequence.release()

    def _run_step(self) -> bool:
        try:
            self.update_queue()
            requests = self._scheduler.select_requests()
            if self._device_calls and (self._is_device_call_next or not requests):
                self._is_device_call_next = False
                self._run_device_call()
                return True
            self._is_device_call_next = True
            if requests:
                self._run_batch(requests)
            return bool(requests)
        finally:
            self._scheduler.remove_finished()

    def _run_device_call(self) -> None:
        call = self._device_calls[0]  # which stays queued if a signal interrupts it
        if self._lifetime.is_closed:
            call.finish(self._lifetime.create_error())
        elif not call.is_finished:
            call.execute()
        self._device_calls.popleft()

    def _run_batch(self, requests: list[DecoderRequest]) -> None:
        step_start = perf_counter()
        try:
            self._propose_draft_tokens(requests)
            batch = self._scheduler.schedule_batch(requests)
            if not batch:
                return
            execution_start = perf_counter()
            output = self._execute_batch(batch)
            end = perf_counter()
            if output is not None:
                self._update_cost_model(batch, end - execution_start)
                self._update_requests(batch, output, end - step_start)
        finally:
            for request in requests:  # those that were not scheduled, or whose step was interrupted
                if not request.is_finished:
                    request.sequence.discard_draft_tokens()

    def _propose_draft_tokens(self, requests: list[DecoderRequest]) -> None:
        decode_requests = [request for request in requests if request.status is RequestStatus.DECODE]
        batch_size = len(decode_requests)
        for request in decode_requests:
            max_count = self._runner.max_batch_tokens // batch_size - 1
            _call_or_fail(request, request.propose_draft_tokens, max_count, batch_size)

    def _execute_batch(self, batch: ScheduledBatch) -> BatchOutput | None:
        """Returns None if the executor failed, which fails every request in the batch."""
        top_ks = [request.top_k for request, scheduled in batch.items() if scheduled.output_count]
        top_k = max(top_ks, default=0) if all(top_ks) else 0
        _report_prefill_progress(batch)
        try:
            output = self._runner.execute_batch(list(batch.values()), top_k)
        except Exception as error:
            for request in batch:
                request.finish(error)
            return None
        _report_prefill_progress(batch)
        return output

    def _update_cost_model(self, batch: ScheduledBatch, seconds: float) -> None:
        """Only a step that decodes a single request shows what its draft tokens cost."""
        if len(batch) == 1:
            [(request, scheduled)] = batch.items()
            if request.status is RequestStatus.DECODE and scheduled.token_count == scheduled.output_count:
                self.cost_model.record_step(scheduled.token_count - 1, seconds)

    def _update_requests(self, batch: ScheduledBatch, output: BatchOutput, seconds: float) -> None:
        device = self._runner.executor.device
        start = 0
        fatal_error: BaseException | None = None
        for request, scheduled in batch.items():
            stop = start + scheduled.output_count
            outputs = {name: values[start:stop] for name, values in output.outputs.items()}
            start = stop
            request.record_step(seconds, device)
            if not (output.is_finite or all(np.isfinite(values).all() for values in outputs.values())):
                length = scheduled.sequence.computed_token_count
                # One NaN can spread to every token of its sequence in the step, so none of them may be reused.
                self._runner.kv_cache.trim_cache(scheduled.sequence.cache_state, length - scheduled.token_count)
                request.finish(self._runner.create_numeric_error(length - 1))
                continue
            try:
                _call_or_fail(request, request.process_outputs, outputs)
            except BaseException as error:  # a second Ctrl-C, or a panic in a tokenizer's or grammar's Rust code
                request.finish(Error("the request was interrupted between two tokens", hint="submit it again"))
                fatal_error = error
        if fatal_error is not None:  # raised only now, so that the other requests do not lose their outputs
            raise fatal_error

    def _reset_step_condition(self) -> None:
        self._step_mutex = threading.RLock()
        self._step_finished = threading.Condition(self._step_mutex)
        self._is_stepping = False

    def _begin_stepping(self, request: Request) -> bool:
        """Returns True if the caller is to run the next step, and False after waiting for another thread's."""
        with self._step_mutex:
            if request.has_output:
                return False
            if self._is_stepping:
                self._step_finished.wait(SIGNAL_POLL_SECONDS)
                return False
            self._is_stepping = True
            return True

    def _end_stepping(self) -> None:
        with self._step_mutex:
            self._is_stepping = False
            self._step_finished.notify_all()


def _call_or_fail(request: Request, method: Callable[..., None], *arguments: Any) -> None:
    """Calls one request's method. An exception fails that request, and leaves the others running."""
    try:
        method(*arguments)
    except Exception as error:
        request.finish(error)


def _report_prefill_progress(batch: ScheduledBatch) -> None:
    for request, scheduled in batch.items():
        if request.status is RequestStatus.PREFILL:
            report_progress(PREFILL, scheduled.sequence.computed_token_count, len(scheduled.sequence))


_cores: weakref.WeakSet[EngineCore] = weakref.WeakSet()


def _reset_after_fork() -> None:
    for core in _cores:
        core._reset_step_condition()  # the stepping thread, if any, does not exist in the child


os.register_at_fork(after_in_child=_reset_after_fork)
