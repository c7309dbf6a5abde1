"""The caching policy of each kind of layer. Layers with the same `CacheSpec` share a block pool and a block table."""

from __future__ import annotations

from abc import ABC, abstractmethod

from edgeinfer._core import PAGE_SIZE
from edgeinfer.engine.kv_cache.block_pool import BlockPool, CacheBlock
from edgeinfer.engine.kv_cache.state import CacheState, Snapshot


def count_pages(token_count: int) -> int:
    return -(-token_count // PAGE_SIZE)


class CacheGroup(ABC):
    def __init__(self, index: int, pool: BlockPool) -> None:
        self.index = index
        self.pool = pool

    @abstractmethod
    def find_prefix(self, state: CacheState, max_length: int) -> int:
        """Returns the longest length up to `max_length` from which the sequence's own or cached blocks can resume."""

    @abstractmethod
    def restore_prefix(self, state: CacheState, length: int) -> None:
        """Makes the block table hold a prefix that `find_prefix` returned, and releases all other blocks."""

    @abstractmethod
    def allocate_slots(self, state: CacheState, max_step_tokens: int) -> None:
        """Provides private blocks for the next step to write. Raises OutOfMemoryError, leaving the table valid."""

    @abstractmethod
    def cache_blocks(self, state: CacheState, is_final: bool) -> None:
        """Adds newly computed blocks to the prefix cache."""

    @abstractmethod
    def count_stored_blocks(self, token_count: int) -> range:
        """Returns the valid numbers of blocks with which a sequence of `token_count` tokens can be imported."""

    def import_blocks(self, state: CacheState, block_count: int) -> list[CacheBlock]:
        """Fills an empty table with the last `block_count` blocks of the whole history, for the caller to write."""
        blocks = self.pool.allocate_blocks(block_count)
        max_block_count = self.count_stored_blocks(len(state.history))[-1]
        state.block_tables[self.index] += [None] * (max_block_count - block_count) + blocks
        return blocks


class FullAttentionGroup(CacheGroup):
    """Keeps a page for every `PAGE_SIZE` tokens of the sequence."""

    def find_prefix(self, state: CacheState, max_length: int) -> int:
        length = state.computed_token_count
        if max_length <= length or not state.uses_prefix_cache:
            return min(max_length, length)
        hashes = state.history.compute_hashes(max_length)
        page_end = (length // PAGE_SIZE + 1) * PAGE_SIZE
        while page_end < max_length and hashes[page_end - 1] in self.pool.cached_blocks:
            length = page_end
            page_end += PAGE_SIZE
        return find_cached_length(self.pool, hashes, length, min(page_end, max_length))

    def restore_prefix(self, state: CacheState, length: int) -> None:
        table = state.block_tables[self.index]
        if self._owns_prefix(state, length):
            self._truncate_table(table, count_pages(length))
            return
        first_page = self._get_first_page(length - 1)
        pages = [self._find_page(state, page_index, length) for page_index in range(first_page, count_pages(length))]
        for page in pages:
            assert page is not None
            self.pool.retain_block(page)
        self._release_pages_before(state, first_page)
        self._truncate_table(table, 0)
        table += [None] * first_page + pages

    def allocate_slots(self, state: CacheState, max_step_tokens: int) -> None:
        # The whole prompt is reserved at once, so that two long prompts cannot deadlock half way.
        self._extend_table(state, len(state.history))

    def cache_blocks(self, state: CacheState, is_final: bool) -> None:
        table = state.block_tables[self.index]
        computed_count = state.computed_token_count
        hashes = state.history.compute_hashes(computed_count)
        for page_index in range(state.cached_token_count // PAGE_SIZE, count_pages(computed_count)):
            if (page := table[page_index]) is None:
                continue
            page_start = page_index * PAGE_SIZE
            page_end = min(page_start + PAGE_SIZE, computed_count)
            new_lengths = range(page_start + page.cached_token_count + 1, page_end + 1)
            if lengths := state.select_shareable_lengths(new_lengths, is_final):
                self.pool.cache_block(page, [hashes[length - 1] for length in lengths])
                page.cached_token_count = lengths[-1] - page_start

    def count_stored_blocks(self, token_count: int) -> range:
        page_count = count_pages(token_count)
        first_page = min(self._get_first_page(token_count), page_count - 1)
        return range(page_count - first_page, page_count + 1)

    def _get_first_page(self, position: int) -> int:
        """Returns the index of the first page that the token at `position` attends to."""
        return 0

    def _release_pages_before(self, state: CacheState, page_index: int) -> None:
        """Releases the pages that no later token attends to. With full attention there are none."""

    def _owns_prefix(self, state: CacheState, length: int) -> bool:
        if length > state.computed_token_count:
            return False
        # The pages that a sequence holds are contiguous, so it is enough to check the first one that is needed.
        first_page = min(self._get_first_page(length), count_pages(length) - 1)
        return length == 0 or state.block_tables[self.index][first_page] is not None

    def _find_page(self, state: CacheState, page_index: int, length: int) -> CacheBlock | None:
        """Returns the sequence's own or a cached block that holds this page of the first `length` tokens."""
        page_end = min((page_index + 1) * PAGE_SIZE, length)
        if page_end <= state.computed_token_count and (page := state.block_tables[self.index][page_index]):
            return page
        if not state.uses_prefix_cache:
            return None
        return self.pool.cached_blocks.get(state.history.compute_hashes(page_end)[page_end - 1])

    def _extend_table(self, state: CacheState, token_count: int) -> list[CacheBlock]:
        """Makes the table writable up to `token_count`, and returns the pages that it appended."""
        table = state.block_tables[self.index]
        page_index, offset = divmod(state.computed_token_count, PAGE_SIZE)
        if offset:
            page = table[page_index]
            assert page is not None
            if page.ref_count > 1 or page.cached_token_count > offset:
                table[page_index] = self.pool.copy_on_write(page, state.computed_token_count)
                state.cached_token_count = min(state.cached_token_count, page_index * PAGE_SIZE)
        missing_count = count_pages(token_count) - len(table)
        if missing_count <= 0:
            return []
        pages = self.pool.allocate_blocks(missing_count)
        table += pages
        return pages

    def _truncate_table(self, table: list[CacheBlock | None], page_count: int) -> None:
        # Later pages are released first, so they are evicted first: they are useless without the earlier ones.
        while len(table) > page_count:
            if (page := table.pop()) is not None:
                page.is_transient = False
                self.pool.release_block(page)


class SlidingWindowGroup(FullAttentionGroup):
    """Keeps only the pages within the window, and frees each one as the window passes it.

    The exceptions are the pages that a later prompt would need to resume at one of the sequence's `resume_lengths`.
    Those stay in the prefix cache.
    """

    def __init__(self, index: int, pool: BlockPool, window: int) -> None:
        super().__init__(index, pool)
        self._window = window

    def find_prefix(self, state: CacheState, max_length: int) -> int:
        length = max_length
        while not self._owns_prefix(state, length):
            page_indices = reversed(range(self._get_first_page(length - 1), count_pages(length)))
            missing_index = next((index for index in page_indices if not self._find_page(state, index, length)), None)
            if missing_index is None:
                break
            length = min((missing_index + 1) * PAGE_SIZE, length) - 1
        return length

    def allocate_slots(self, state: CacheState, max_step_tokens: int) -> None:
        # The window of the last computed token is kept, because generation may start by recomputing that token.
        self._release_pages_before(state, self._get_first_page(state.computed_token_count - 1))
        token_count = min(len(state.history), state.computed_token_count + max_step_tokens)
        for page in self._extend_table(state, token_count):
            page.is_transient = True

    def _get_first_page(self, position: int) -> int:
        return max(position - self._window + 1, 0) // PAGE_SIZE

    def _release_pages_before(self, state: CacheState, page_index: int) -> None:
        table = state.block_tables[self.index]
        for index in reversed(range(min(page_index, len(table)))):
            if (page := table[index]) is None:
                break
            table[index] = None
            for lengths in state.resume_lengths:
                if self._get_first_page(lengths[0] - 1) <= index < count_pages(lengths[-1]):
                    page.is_transient = False
            self.pool.release_block(page)


class RecurrentGroup(CacheGroup):
    """Keeps one fixed-size state. It cannot be rolled back, so a sequence resumes only from a snapshot."""

    def find_prefix(self, state: CacheState, max_length: int) -> int:
        own_lengths = [snapshot.token_count for snapshot in self._list_own_snapshots(state)]
        length = max((length for length in own_lengths if length <= max_length), default=0)
        if length == max_length or not state.uses_prefix_cache:
            return length
        return find_cached_length(self.pool, state.history.compute_hashes(max_length), length, max_length)

    def restore_prefix(self, state: CacheState, length: int) -> None:
        block = None
        if length:
            own_blocks = {snapshot.token_count: snapshot.block for snapshot in self._list_own_snapshots(state)}
            block = own_blocks.get(length) or self.pool.cached_blocks[state.history.compute_hashes(length)[length - 1]]
            self.pool.retain_block(block)
        self.discard_state(state)
        if block is not None:
            state.block_tables[self.index].append(block)

    def allocate_slots(self, state: CacheState, max_step_tokens: int) -> None:
        table = state.block_tables[self.index]
        block = self._get_block(state)
        if block is None:
            table += self.pool.allocate_blocks(1)
        elif block.ref_count > 1 or block.prefix_hashes:
            table[0] = self.pool.copy_on_write(block, state.computed_token_count)

    def cache_blocks(self, state: CacheState, is_final: bool) -> None:
        length = state.computed_token_count
        if not is_final and length not in state.snapshot_lengths:
            return
        block = self._get_block(state)
        is_shareable = length > 0 and state.select_shareable_lengths(range(length, length + 1), is_final)
        if is_shareable and block is not None and not block.prefix_hashes:
            self.pool.cache_block(block, [state.history.compute_hashes(length)[length - 1]])

    def count_stored_blocks(self, token_count: int) -> range:
        return range(1, 2)

    def discard_state(self, state: CacheState) -> None:
        if (block := self._get_block(state)) is not None:
            state.block_tables[self.index].clear()
            self.pool.release_block(block)

    def save_draft_snapshot(self, state: CacheState) -> None:
        """Retains the current state, so that the next step works on a copy."""
        if (block := self._get_block(state)) is not None:
            state.draft_snapshot = Snapshot(self.pool.retain_block(block), state.computed_token_count)

    def release_draft_snapshot(self, state: CacheState) -> None:
        if state.draft_snapshot is not None:
            self.pool.release_block(state.draft_snapshot.block)
            state.draft_snapshot = None

    def _get_block(self, state: CacheState) -> CacheBlock | None:
        table = state.block_tables[self.index]
        return table[0] if table else None

    def _list_own_snapshots(self, state: CacheState) -> list[Snapshot]:
        snapshots = [] if state.draft_snapshot is None else [state.draft_snapshot]
        if (block := self._get_block(state)) is not None:
            snapshots.append(Snapshot(block, state.computed_token_count))
        return snapshots


def find_cached_length(pool: BlockPool, hashes: list[bytes], min_length: int, max_length: int) -> int:
    """Returns the greatest length up to `max_length` whose prefix hash is cached, or else `min_length`."""
    lengths = range(max_length, min_length, -1)
    return next((length for length in lengths if hashes[length - 1] in pool.cached_blocks), min_length)
