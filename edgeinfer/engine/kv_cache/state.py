"""One sequence's share of the KV cache."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from edgeinfer._core import PAGE_SIZE
from edgeinfer.engine.input_history import InputHistory
from edgeinfer.engine.kv_cache.block_pool import CacheBlock


class Snapshot(NamedTuple):
    """A recurrent state after `token_count` tokens."""

    block: CacheBlock
    token_count: int


@dataclass(eq=False, slots=True)
class CacheState:
    """The cache holds the first `computed_token_count` tokens of `history`. Only `KVCacheManager` moves that mark."""

    history: InputHistory
    block_tables: list[list[CacheBlock | None]]  # per cache group; None for a page that has left its sliding window
    uses_prefix_cache: bool
    is_isolated: bool = False  # see `select_shareable_lengths`
    prompt_length: int = 0  # of the current request
    computed_token_count: int = 0
    cached_token_count: int = 0  # tokens that `KVCacheManager.cache_blocks` has processed
    snapshot_lengths: list[int] = field(default_factory=list)  # where to cache the recurrent state, in descending order
    resume_lengths: list[range] = field(default_factory=list)  # where later prompts are likely to diverge from this one
    draft_snapshot: Snapshot | None = None  # the recurrent state from before the draft tokens

    @property
    def has_blocks(self) -> bool:
        return any(self.block_tables)

    def select_shareable_lengths(self, lengths: range, is_final: bool) -> range | list[int]:
        """Returns those of the prefix `lengths` at which other sequences may match this one.

        An isolated sequence can be matched only at the end of a page, of its prompt, or of its finished completion.
        If any length could match, cached token counts and timing would confirm a guess at its content token by token.
        """
        if not self.is_isolated:
            return lengths
        final_length = self.computed_token_count if is_final and self.computed_token_count > self.prompt_length else 0
        return [length for length in lengths if length % PAGE_SIZE == 0 or length in (self.prompt_length, final_length)]
