"""Scheduled work. Each task in `edgeinfer.engine.tasks` is a subclass that handles its own outputs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from enum import Enum, auto

from edgeinfer.engine.kv_cache import KVCacheManager
from edgeinfer.engine.sequence import Sequence
from edgeinfer.ir.program import Floats


class RequestStatus(Enum):
    WAITING = auto()  # not admitted yet, or preempted
    PREFILL = auto()
    DECODE = auto()
    FINISHED = auto()


class Request:
    """Any thread may cancel a request or read its outputs. All else needs the runtime's lock."""

    def __init__(self) -> None:
        self.status = RequestStatus.WAITING
        self.error: Exception | None = None
        self.is_cancelled = False

    @property
    def is_finished(self) -> bool:
        return self.status is RequestStatus.FINISHED

    @property
    def has_output(self) -> bool:
        """Whether a thread that waits for the request can proceed."""
        return self.status is RequestStatus.FINISHED

    def cancel(self) -> None:
        """Stops the work. The next step frees its resources."""
        self.is_cancelled = True

    def finish(self, error: Exception | None = None) -> None:
        if not self.is_finished:
            self._release_resources()
            self.error = error
            self.status = RequestStatus.FINISHED  # last, since other threads read it without the lock

    def _release_resources(self) -> None:
        pass


class DecoderRequest(Request, ABC):
    """A request that runs a sequence through the decoder, batched with others.

    The scheduler shares the model fairly among groups of requests. By default each request is a group of its own.
    """

    def __init__(self, sequence: Sequence, kv_cache: KVCacheManager, group: Hashable | None = None) -> None:
        super().__init__()
        self.sequence = sequence
        self.group = object() if group is None else group
        self._kv_cache = kv_cache

    @property
    def is_paused(self) -> bool:
        """Whether it must not be scheduled until its reader catches up."""
        return False

    @property
    def pending_token_count(self) -> int:
        return self.sequence.pending_token_count

    @property
    @abstractmethod
    def first_output_position(self) -> int:
        """The position of the first token whose outputs the task needs. All later ones are needed too."""

    @property
    @abstractmethod
    def top_k(self) -> int:
        """How many of each token's largest logits must be exact, or 0 for all."""

    @abstractmethod
    def process_outputs(self, outputs: Mapping[str, Floats]) -> None:
        """Consumes the program's outputs for the tokens of this request that the last step computed, if any."""

    def match_prefix(self) -> None:
        """Reuses the cached tokens that precede the outputs. Called before each attempt at admission."""
        self._kv_cache.match_prefix(self.sequence.cache_state, self.first_output_position)

    def preempt(self) -> None:
        """Frees the request's KV cache blocks. They are recomputed when it is next scheduled."""
        self.sequence.discard_draft_tokens()
        self._kv_cache.free_blocks(self.sequence.cache_state)
        self.status = RequestStatus.WAITING

    def finish_if_expired(self) -> None:
        """Finishes a request that has a deadline, once that has passed."""

    def propose_draft_tokens(self, max_count: int, batch_size: int) -> None:
        """May append up to `max_count` draft tokens to a request that is decoding."""

    def record_step(self, seconds: float, device: str) -> None:
        """Adds a step to the request's statistics."""
