"""Blocking iteration over generation requests, one at a time or as a batch."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Iterable
from itertools import islice

from edgeinfer.common.results import Chunk, Result
from edgeinfer.decoding.output_processor import collect_result
from edgeinfer.engine import scheduler
from edgeinfer.engine.core import EngineCore
from edgeinfer.engine.tasks.generation import GenerationRequest

_MAX_BUFFERED_CHUNKS = 4  # how far other threads' steps may run ahead of a stream that is not being read


def stream_request(core: EngineCore, request: GenerationRequest) -> Generator[Chunk, None, None]:
    """Submits the request when its first chunk is read, and cancels it when the stream is closed."""
    request.max_buffered_chunks = _MAX_BUFFERED_CHUNKS
    try:
        core.submit(request)
        yield from _iterate_chunks(core, request)
    finally:
        request.cancel()


def run_batch(core: EngineCore, requests: Iterable[GenerationRequest]) -> list[Result]:
    """Returns the results in order. Each request is created shortly before it can run, since it holds its prompt."""
    unsubmitted = iter(requests)
    submitted: deque[GenerationRequest] = deque()
    results = []

    def submit_more() -> None:
        unfinished_count = sum(not request.is_finished for request in submitted)
        for request in islice(unsubmitted, 2 * scheduler.MAX_BATCH_SIZE - unfinished_count):
            submitted.append(request)
            core.submit(request)

    try:
        submit_more()
        while submitted:
            chunks = []
            for chunk in _iterate_chunks(core, submitted[0]):
                chunks.append(chunk)
                if not submitted[0].chunks:  # the next iteration runs a step
                    submit_more()
            results.append(collect_result(chunks))
            submitted.popleft()
        return results
    finally:
        for request in submitted:
            request.cancel()


def _iterate_chunks(core: EngineCore, request: GenerationRequest) -> Generator[Chunk, None, None]:
    while True:
        core.wait_for_output(request)
        if not request.chunks:
            assert request.error is not None
            raise request.error
        chunk = request.chunks.popleft()
        is_last = chunk.finish_reason is not None  # read first, since the caller may modify the chunk
        yield chunk
        if is_last:
            return
