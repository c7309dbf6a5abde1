"""The jobs of one HTTP request, and the queue through which their output reaches its handler."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from edgeinfer.common.results import Chunk

if TYPE_CHECKING:
    from edgeinfer.engine.tasks.generation import GenerationRequest

# The engine loop stops taking a group's chunks while this many have been delivered but not sent to the client.
MAX_UNSENT_CHUNKS = 256
# The scheduler pauses a job while this many of its chunks have not been taken.
MAX_BUFFERED_CHUNKS = 16


class ChoiceChunk(NamedTuple):
    choice_index: int
    chunk: Chunk


@dataclass(eq=False, slots=True)
class RequestGroup:
    """Shared by the event loop, the worker threads and the engine thread. Each counter has a single writer."""

    stream: bool = False
    body_bytes: int = 0
    # Receives lists of chunks, or the error that ends the request early. Only the event loop may use it.
    output_queue: asyncio.Queue[list[ChoiceChunk] | BaseException] = field(default_factory=asyncio.Queue)
    unfinished_jobs: dict[int, GenerationRequest] = field(default_factory=dict)  # By choice index.
    pending_chunks: list[ChoiceChunk] = field(default_factory=list)  # Taken from the jobs but not yet delivered.
    delivered_chunk_count: int = 0  # Written by the engine thread.
    sent_chunk_count: int = 0  # Written by the event loop.
    is_cancelled: bool = False

    @property
    def is_backpressured(self) -> bool:
        return self.delivered_chunk_count - self.sent_chunk_count >= MAX_UNSENT_CHUNKS

    def add_job(self, choice_index: int, job: GenerationRequest) -> None:
        job.max_buffered_chunks = MAX_BUFFERED_CHUNKS
        self.unfinished_jobs[choice_index] = job
        if self.is_cancelled:
            job.cancel()

    def cancel_jobs(self) -> None:
        """Safe against `add_job` on another thread: each writes its own field before it reads the other's."""
        self.is_cancelled = True
        for job in self.unfinished_jobs.copy().values():
            job.cancel()

    def abort_request(self, error: BaseException) -> None:
        """Cancels the jobs and makes the handler report `error`. Call it only on the event loop."""
        self.cancel_jobs()
        self.output_queue.put_nowait(error)
