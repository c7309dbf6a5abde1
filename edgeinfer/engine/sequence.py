"""A growing list of input tokens, together with its share of the KV cache."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from hashlib import sha256

import numpy as np

from edgeinfer._core import PAGE_SIZE
from edgeinfer.embeddings import Embeddings
from edgeinfer.engine.input_history import EmbeddingTable, InputHistory, TextSpan, count_embedding_bytes
from edgeinfer.engine.kv_cache import KVCacheManager
from edgeinfer.engine.memory_budget import MemoryAccount
from edgeinfer.inputs.prepared import Segment
from edgeinfer.ir.program import Floats
from edgeinfer.models import Decoder
from edgeinfer.models.rope import MAX_POSITIONS


class Sequence:
    """Tokens are appended first and computed later. Callers hold the runtime's lock.

    Some RoPE scaling rules (LongRoPE, dynamic NTK) choose their frequencies by the prompt's length, `rope_length`.
    When the frequencies change, the cached keys are invalid and the whole sequence is recomputed.
    """

    def __init__(
        self, decoder: Decoder, table: EmbeddingTable, kv_cache: KVCacheManager, memory: MemoryAccount
    ) -> None:
        self._decoder = decoder
        self._table = table
        self._kv_cache = kv_cache
        self._memory = memory
        self.history = InputHistory(table)
        self.cache_state = kv_cache.create_state(self.history)
        self.draft_token_count = 0  # the trailing tokens that await verification
        self.rope_length = 0
        # Generating past this length switches the RoPE frequencies, as in transformers.
        self._rope_switch_length = min((rotary.switch_length for rotary in decoder.rotaries), default=MAX_POSITIONS)
        self._cache_salt: str | None = None
        self._rope_positions = range(0)
        self._rope_inputs: dict[str, Floats] = {}  # for `_rope_positions`

    def __len__(self) -> int:
        return len(self.history.token_ids)

    @property
    def computed_token_count(self) -> int:
        return self.cache_state.computed_token_count

    @property
    def pending_token_count(self) -> int:
        return len(self.history.token_ids) - self.cache_state.computed_token_count

    @property
    def max_draft_token_count(self) -> int:
        """Draft tokens must not cross the length at which the RoPE frequencies switch."""
        return self._rope_switch_length - len(self) if self.rope_length <= self._rope_switch_length else MAX_POSITIONS

    def restrict_sharing(self, cache_salt: str | None, uses_prefix_cache: bool) -> None:
        """Applies a request's cache options. They persist, so a later call on a session cannot expose earlier ones."""
        state = self.cache_state
        state.uses_prefix_cache &= uses_prefix_cache
        if cache_salt is not None:
            self._cache_salt = cache_salt
            state.is_isolated = True
            if self.rope_length:
                self.set_rope_length(self.rope_length)

    def append_prompt(self, segments: Iterable[Segment], *, is_new_prompt: bool = True) -> None:
        """A new prompt chooses the RoPE frequencies again, as if the whole sequence were one prompt."""
        for segment in segments:
            if isinstance(segment, Embeddings):
                with self._memory.charge(count_embedding_bytes(segment), "the prompt", "use a shorter one"):
                    self.history.append_embeddings(segment)
            else:
                self.history.token_ids += segment.tolist()
        if is_new_prompt:
            self.set_rope_length(len(self))
        else:
            self._update_rope_length()

    def append_tokens(self, token_ids: list[int]) -> None:
        self.history.token_ids += token_ids
        self._update_rope_length()

    def append_draft_tokens(self, token_ids: list[int]) -> None:
        self._kv_cache.begin_draft(self.cache_state)
        self.history.token_ids += token_ids
        self.draft_token_count = len(token_ids)

    def discard_draft_tokens(self, accepted_count: int = 0) -> None:
        if self.draft_token_count:
            rejected_count = self.draft_token_count - accepted_count
            self.draft_token_count = 0
            self.truncate(len(self) - rejected_count)
            self._kv_cache.end_draft(self.cache_state)

    def set_rope_length(self, rope_length: int) -> None:
        self.rope_length = rope_length
        seed = sha256(ascii(self._cache_salt).encode())
        for rotary in self._decoder.rotaries:
            seed.update(rotary.get_frequencies(rope_length).tobytes())
        if seed.digest() != self.history.seed:
            self._kv_cache.free_blocks(self.cache_state)
            self.history.set_seed(seed.digest())
            self._rope_positions = range(0)

    def truncate(self, length: int) -> None:
        self._kv_cache.trim_cache(self.cache_state, length)
        embedding_bytes = self.history.embedding_bytes
        self.history.truncate(length)
        self._memory.release(embedding_bytes - self.history.embedding_bytes)
        if length < self.rope_length:
            self.set_rope_length(length)

    def release(self) -> None:
        """Frees the sequence's blocks and inputs. Blocks in the prefix cache stay there."""
        self.discard_draft_tokens()
        self._kv_cache.free_blocks(self.cache_state)
        self.rope_length = 0
        self.truncate(0)

    def iterate_inputs(self, start: int, stop: int) -> Iterator[dict[str, Floats]]:
        """Yields the program's inputs for each span of the tokens from `start` to `stop`."""
        for span in self.history.iterate_spans(start, stop):
            extras = None
            if isinstance(span, TextSpan):
                embeddings = self._table.look_up(span.token_ids)
                rope_inputs = self._get_text_rope_inputs(span.base, span.base + len(embeddings))
            else:
                embeddings, extras = span.rows.rows, span.rows.extras
                if span.rows.positions is None:
                    rope_inputs = self._get_text_rope_inputs(span.base, span.end)
                else:
                    rope_inputs = self._decoder.compute_rope_inputs(span.get_positions(), self.rope_length)
            yield self._decoder.build_inputs(embeddings, rope_inputs, extras)

    def _update_rope_length(self) -> None:
        if not self.rope_length or len(self) > self._rope_switch_length >= self.rope_length:
            self.set_rope_length(len(self))

    def _get_text_rope_inputs(self, start: int, stop: int) -> dict[str, Floats]:
        """Computes a page ahead: with cold CPU caches, doing so for each token costs a few percent of a decode step."""
        if start < self._rope_positions.start or stop > self._rope_positions.stop:
            positions = range(start, max(stop, start + PAGE_SIZE))
            position_array = np.arange(positions.start, positions.stop, dtype=np.int32)
            self._rope_positions = range(0)  # stays empty if the computation is interrupted
            self._rope_inputs = self._decoder.compute_rope_inputs(position_array, self.rope_length)
            self._rope_positions = positions
        rows = slice(start - self._rope_positions.start, stop - self._rope_positions.start)
        return {name: table[rows] for name, table in self._rope_inputs.items()}
