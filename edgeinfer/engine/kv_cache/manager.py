"""Coordinates a model's cache groups, so that all of them hold the same prefix of each sequence."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from edgeinfer._core import PAGE_SIZE
from edgeinfer.backends.base import NO_BLOCK, Executor, Indices
from edgeinfer.common.errors import Error
from edgeinfer.engine.input_history import InputHistory
from edgeinfer.engine.kv_cache.block_pool import BlockPool
from edgeinfer.engine.kv_cache.groups import CacheGroup, FullAttentionGroup, RecurrentGroup, SlidingWindowGroup
from edgeinfer.engine.kv_cache.state import CacheState
from edgeinfer.engine.memory_budget import MemoryAccount
from edgeinfer.ir.program import CacheKind, CacheSpec

_MAX_IDLE_BLOCKS = 1024  # per group, since their hashes take memory too
# The next prompt often differs from this one only near its end. A recurrent state is cached at these distances from
# the end (the larger ones only in long prompts), and sliding-window pages for every distance up to the margin.
_SNAPSHOT_DISTANCES = (32, 128, 512)
_WINDOW_RESUME_MARGIN = 256


class KVCacheManager:
    """Allocates blocks to sequences and matches prefixes. Callers hold the runtime's lock.

    `prefix_cache_bytes` bounds the idle blocks that are kept in preference to growing; 0 disables prefix caching.
    """

    def __init__(
        self,
        executor: Executor,
        specs: Sequence[CacheSpec],
        memory: MemoryAccount,
        prefix_cache_bytes: int,
        max_step_tokens: int,
    ) -> None:
        self._is_caching_enabled = prefix_cache_bytes > 0
        self._max_step_tokens = max_step_tokens
        self.groups = _create_groups(executor, specs, memory, prefix_cache_bytes)
        self._recurrent_group = next((group for group in self.groups if isinstance(group, RecurrentGroup)), None)

    @property
    def is_recurrent(self) -> bool:
        return self._recurrent_group is not None

    @property
    def used_bytes(self) -> int:
        """The size of the blocks that sequences hold."""
        return sum(group.pool.used_block_count * group.pool.block_bytes for group in self.groups)

    @property
    def allocated_bytes(self) -> int:
        """The size of all blocks, including free and idle ones."""
        return sum(group.pool.block_count * group.pool.block_bytes for group in self.groups)

    def create_state(self, history: InputHistory) -> CacheState:
        return CacheState(history, [[] for _ in self.groups], uses_prefix_cache=self._is_caching_enabled)

    def match_prefix(self, state: CacheState, max_token_count: int) -> None:
        """Sets the computed tokens to the longest prefix that is available, of at most `max_token_count` tokens."""
        # A page can serve a prefix of its tokens. Looking one token further lets a repeated prompt match an
        # isolated sequence, which is indexed at the end of its prompt but not before its last token.
        max_length = max_token_count if self.is_recurrent else min(max_token_count + 1, len(state.history))
        full_attention_groups = [group for group in self.groups if type(group) is FullAttentionGroup]
        shared_length = min((group.find_prefix(state, max_length) for group in full_attention_groups), default=0)
        self._restore_longest_prefix(state, max_length)
        self.trim_cache(state, max_token_count)
        if state.uses_prefix_cache:
            self._plan_snapshots(state, shared_length)

    def trim_cache(self, state: CacheState, token_count: int) -> None:
        """Discards what was computed after `token_count` tokens, and more if some group cannot resume there."""
        if token_count < state.computed_token_count:
            self._restore_longest_prefix(state, token_count)

    def free_blocks(self, state: CacheState) -> None:
        self._restore_longest_prefix(state, 0)

    def recover_from_failed_step(self, state: CacheState) -> None:
        """A step that did not finish leaves a recurrent state undefined. Pages are unharmed."""
        if self._recurrent_group is not None:
            self._recurrent_group.discard_state(state)
            self._restore_longest_prefix(state, state.computed_token_count)

    def allocate_slots(self, state: CacheState) -> None:
        """Provides the blocks that the sequence's next step writes, or raises OutOfMemoryError."""
        for group in self.groups:
            group.allocate_slots(state, self._max_step_tokens)

    def choose_chunk_size(self, state: CacheState, max_token_count: int) -> int:
        """Returns how many pending tokens to compute next. Chunks end at planned snapshots, and are of even size.

        A chunk has half of `max_token_count` if the others can hold the rest. The NPU reads all weights once per half,
        so 300 tokens take three passes as 128 + 172, and four as 150 + 150.
        """
        snapshot_lengths = state.snapshot_lengths
        while snapshot_lengths and snapshot_lengths[-1] <= state.computed_token_count:
            snapshot_lengths.pop()
        remaining_count = min([len(state.history), *snapshot_lengths[-1:]]) - state.computed_token_count
        chunk_count = -(-remaining_count // max_token_count)
        half_count = max_token_count // 2
        if chunk_count > 1 and remaining_count - half_count <= (chunk_count - 1) * max_token_count:
            return half_count
        return -(-remaining_count // chunk_count)

    def cache_blocks(self, state: CacheState, *, is_final: bool = False) -> None:
        """Makes the computed tokens available to other sequences."""
        if state.uses_prefix_cache:
            for group in self.groups:
                group.cache_blocks(state, is_final)
            state.cached_token_count = state.computed_token_count

    def cache_completed_pages(self, state: CacheState) -> None:
        """Calls `cache_blocks` once a page is full. Doing so for each decoded token would slow a small model."""
        if state.computed_token_count // PAGE_SIZE > state.cached_token_count // PAGE_SIZE:
            self.cache_blocks(state)

    def cache_final_blocks(self, state: CacheState) -> None:
        """Caches a sequence that stops running, so that the next turn can resume at its end."""
        with suppress(Error):  # hashing reads the embedding table, whose file may have been closed or rewritten
            self.cache_blocks(state, is_final=True)

    def will_share_tokens(self, leader: CacheState, follower: CacheState) -> bool:
        """Returns whether `leader` is about to cache tokens that `follower` would otherwise compute itself."""
        if not (leader.uses_prefix_cache and follower.uses_prefix_cache):
            return False
        first_length = leader.computed_token_count + 1
        last_length = min(leader.computed_token_count + PAGE_SIZE, len(leader.history), len(follower.history))
        lengths = leader.select_shareable_lengths(range(first_length, last_length + 1), is_final=False)
        if not lengths or min(lengths[0], len(follower.history) - 1) <= follower.computed_token_count:
            return False
        leader_hashes = leader.history.compute_hashes(lengths[0])
        follower_hashes = follower.history.compute_hashes(lengths[0])
        return leader_hashes[lengths[0] - 1] == follower_hashes[lengths[0] - 1]

    def begin_draft(self, state: CacheState) -> None:
        """Makes it cheap to trim back to the current length, until `end_draft`."""
        if self._recurrent_group is not None:
            self._recurrent_group.save_draft_snapshot(state)

    def end_draft(self, state: CacheState) -> None:
        if self._recurrent_group is not None:
            self._recurrent_group.release_draft_snapshot(state)

    def build_block_tables(self, states: Sequence[CacheState]) -> list[Indices]:
        """Returns the executor's block table for each group, with a row for each sequence."""
        arrays = []
        for group in self.groups:
            tables = [state.block_tables[group.index] for state in states]
            column_count = max(map(len, tables))
            rows = [[NO_BLOCK if block is None else block.block_id for block in table] for table in tables]
            arrays.append(np.array([row + [NO_BLOCK] * (column_count - len(row)) for row in rows], np.int32))
        return arrays

    def finish_import(self, state: CacheState) -> None:
        """Marks the whole history as computed, once the caller has written the blocks of each `import_blocks`."""
        state.computed_token_count = len(state.history)
        self.cache_blocks(state, is_final=True)

    def close(self) -> None:
        for group in self.groups:
            group.pool.close()

    def _restore_longest_prefix(self, state: CacheState, max_length: int) -> None:
        length = max_length
        while True:  # shortening the prefix for one group may put it out of another's reach
            previous_length = length
            for group in self.groups:
                length = group.find_prefix(state, length)
            if length == previous_length:
                break
        for group in self.groups:
            group.restore_prefix(state, length)
        state.computed_token_count = length
        state.cached_token_count = min(state.cached_token_count, length)

    def _plan_snapshots(self, state: CacheState, shared_length: int) -> None:
        """`shared_length` is where this prompt diverges from a cached one, as the next prompt may well do too."""
        start, length = state.computed_token_count, len(state.history)
        state.resume_lengths = [
            range(length - _WINDOW_RESUME_MARGIN, length + 1),
            range(shared_length, shared_length + 1),
        ]
        if not self.is_recurrent:
            return
        min_distance, *distances = _SNAPSHOT_DISTANCES
        snapshot_lengths = {length - min_distance}
        snapshot_lengths.update(length - distance for distance in distances if length - start >= 8 * distance)
        if shared_length - start >= min_distance:
            snapshot_lengths.add(shared_length)
        if length - start < min_distance:  # a session that grows by a few tokens at a time
            snapshot_lengths.add(length - length % PAGE_SIZE)
        if state.is_isolated:
            snapshot_lengths = {each - each % PAGE_SIZE for each in snapshot_lengths}
        state.snapshot_lengths = sorted(snapshot_lengths, reverse=True)


def _create_groups(
    executor: Executor, specs: Sequence[CacheSpec], memory: MemoryAccount, prefix_cache_bytes: int
) -> list[CacheGroup]:
    paged_indices = [index for index, spec in enumerate(specs) if spec.kind is not CacheKind.RECURRENT]
    # One recurrent state stands for a whole prefix but is large, so states get three quarters of the budget.
    page_budget = prefix_cache_bytes if len(paged_indices) == len(specs) else prefix_cache_bytes // 4
    page_bytes = sum(executor.get_block_bytes(index) for index in paged_indices)
    groups: list[CacheGroup] = []
    for index, spec in enumerate(specs):
        if spec.kind is CacheKind.RECURRENT:
            idle_count = (prefix_cache_bytes - page_budget) // executor.get_block_bytes(index)
            idle_count = min(max(idle_count, len(_SNAPSHOT_DISTANCES)), _MAX_IDLE_BLOCKS)
            groups.append(RecurrentGroup(index, BlockPool(executor, index, idle_count, memory, tokens_per_block=0)))
            continue
        pool = BlockPool(executor, index, min(page_budget // page_bytes, _MAX_IDLE_BLOCKS), memory, PAGE_SIZE)
        if spec.window is None:
            groups.append(FullAttentionGroup(index, pool))
        else:
            groups.append(SlidingWindowGroup(index, pool, spec.window))
    return groups
