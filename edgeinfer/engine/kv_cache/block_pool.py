"""The blocks of one KV cache group: allocation, reference counts, the prefix hash index and LRU eviction.

A block is a page of `PAGE_SIZE` tokens' keys and values, or a recurrent state. The executor owns the storage.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from edgeinfer.backends.base import Executor
from edgeinfer.common.errors import OutOfMemoryError
from edgeinfer.engine.memory_budget import MemoryAccount


@dataclass(eq=False, slots=True)
class CacheBlock:
    block_id: int
    ref_count: int = 1
    prefix_hashes: list[bytes] = field(default_factory=list)  # under which other sequences can find it, in token order
    cached_token_count: int = 0  # the leading tokens of a page that those hashes cover, which must not be overwritten
    is_transient: bool = False  # if so, it is freed with its last reference instead of staying in the prefix cache


class BlockPool:
    """A block is free, in use, or idle: unreferenced but still in the prefix cache.

    The pool grows in preference to evicting, until more than `max_idle_count` blocks are idle.
    """

    def __init__(
        self, executor: Executor, group: int, max_idle_count: int, memory: MemoryAccount, tokens_per_block: int
    ) -> None:
        """`tokens_per_block` is 0 for recurrent states."""
        self._executor = executor
        self._group = group
        self._max_idle_count = max_idle_count
        self._memory = memory
        self._tokens_per_block = tokens_per_block
        self.block_bytes = executor.get_block_bytes(group)
        self.block_count = 0
        self.cached_blocks: dict[bytes, CacheBlock] = {}  # by prefix hash
        self._free_ids: list[int] = []
        self._idle_blocks: dict[CacheBlock, None] = {}  # an ordered set, least recently used first

    @property
    def used_block_count(self) -> int:
        return self.block_count - len(self._free_ids) - len(self._idle_blocks)

    def allocate_blocks(self, count: int) -> list[CacheBlock]:
        """Returns `count` blocks with one reference each, or raises OutOfMemoryError and allocates none."""
        self._evict_blocks(min(count - len(self._free_ids), len(self._idle_blocks) - self._max_idle_count))
        while (missing_count := count - len(self._free_ids)) > 0:
            try:
                self._grow(missing_count)
            except OutOfMemoryError:
                if not self._idle_blocks:
                    raise
                self._evict_blocks(min(missing_count, len(self._idle_blocks)))
        return [CacheBlock(self._free_ids.pop()) for _ in range(count)]

    def retain_block(self, block: CacheBlock) -> CacheBlock:
        block.ref_count += 1
        self._idle_blocks.pop(block, None)
        return block

    def release_block(self, block: CacheBlock) -> None:
        block.ref_count -= 1
        if block.ref_count:
            return
        if block.is_transient or not block.prefix_hashes:
            self._free_block(block)
            return
        # A duplicate may have replaced it in the index, and been evicted since.
        self.cached_blocks.update(dict.fromkeys(block.prefix_hashes, block))
        self._idle_blocks[block] = None

    def cache_block(self, block: CacheBlock, prefix_hashes: Sequence[bytes]) -> None:
        """Indexes `block` under more hashes, and frees idle blocks that it makes redundant."""
        block.prefix_hashes += prefix_hashes
        for prefix_hash in prefix_hashes:
            duplicate = self.cached_blocks.get(prefix_hash)
            self.cached_blocks[prefix_hash] = block
            if duplicate in self._idle_blocks and duplicate.prefix_hashes[-1] == prefix_hash:
                self._free_block(duplicate)

    def copy_on_write(self, source: CacheBlock, token_count: int) -> CacheBlock:
        """Exchanges a reference to `source` for a private copy. `token_count` is the sequence's computed length."""
        [copy] = self.allocate_blocks(1)
        try:
            self._executor.copy_block(self._group, source.block_id, copy.block_id, token_count)
        except BaseException:
            self.release_block(copy)
            raise
        self.release_block(source)
        return copy

    def read_block(self, block: CacheBlock) -> NDArray[np.uint8]:
        return self._executor.read_block(self._group, block.block_id)

    def write_block(self, block: CacheBlock, data: NDArray[np.uint8], token_count: int) -> None:
        self._executor.write_block(self._group, block.block_id, data, token_count)

    def close(self) -> None:
        """Drops the executor, and with it the weights. Sequences may still release their blocks."""
        del self._executor

    def _evict_blocks(self, count: int) -> None:
        for _ in range(count):
            self._free_block(next(iter(self._idle_blocks)))

    def _free_block(self, block: CacheBlock) -> None:
        self._idle_blocks.pop(block, None)
        for prefix_hash in block.prefix_hashes:
            if self.cached_blocks.get(prefix_hash) is block:
                del self.cached_blocks[prefix_hash]
        self._free_ids.append(block.block_id)

    def _grow(self, count: int) -> None:
        token_count = count * self._tokens_per_block
        subject = f"the KV cache for {token_count} more tokens" if token_count else "a sequence's recurrent state"
        hint = "use a shorter prompt or completion, or run fewer requests at once"
        with self._memory.allocate(count * self.block_bytes, subject, hint):
            self._executor.reserve_blocks(self._group, self.block_count + count)
        # Blocks are popped from the end, so those whose memory is already committed are reused first.
        self._free_ids[:0] = reversed(range(self.block_count, self.block_count + count))
        self.block_count += count
