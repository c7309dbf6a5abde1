"""`BlockPool` alone, on a fake executor."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeinfer import OutOfMemoryError
from edgeinfer.engine.kv_cache.block_pool import BlockPool
from edgeinfer.engine.memory_budget import MemoryBudget

BLOCK_BYTES = 100


class FakeExecutor:
    def __init__(self, capacity):
        self.capacity = capacity
        self.blocks = []

    def get_block_bytes(self, group):
        return BLOCK_BYTES

    def get_free_bytes(self):
        return (self.capacity - len(self.blocks)) * BLOCK_BYTES

    def reserve_blocks(self, group, count):
        self.blocks += [None] * (count - len(self.blocks))

    def copy_block(self, group, source_id, target_id, position):
        self.blocks[target_id] = self.blocks[source_id]


def create_pool(max_idle_count, capacity=1000):
    executor = FakeExecutor(capacity)
    memory = MemoryBudget().open_account(executor.get_free_bytes)
    return BlockPool(executor, 0, max_idle_count, memory, tokens_per_block=64), executor


def add_idle_block(pool, *prefix_hashes):
    [block] = pool.allocate_blocks(1)
    pool.cache_block(block, prefix_hashes)
    pool.release_block(block)
    return block


def test_unhashed_block_is_reused_at_once():
    pool, _ = create_pool(max_idle_count=8)
    [block] = pool.allocate_blocks(1)
    pool.release_block(block)
    assert pool.allocate_blocks(1)[0].block_id == block.block_id
    assert pool.block_count == 1


def test_pool_grows_until_idle_limit_then_evicts_least_recently_used():
    pool, _ = create_pool(max_idle_count=2)
    first, _, _ = (add_idle_block(pool, prefix_hash) for prefix_hash in (b"a", b"b", b"c"))
    pool.release_block(pool.retain_block(first))
    add_idle_block(pool, b"d")
    assert (pool.block_count, set(pool.cached_blocks)) == (3, {b"a", b"c", b"d"})


def test_referenced_block_is_never_evicted():
    pool, _ = create_pool(max_idle_count=0, capacity=2)
    retained = pool.retain_block(add_idle_block(pool, b"a"))
    pool.allocate_blocks(1)
    with pytest.raises(OutOfMemoryError, match="KV cache for 64 more tokens"):
        pool.allocate_blocks(1)
    assert pool.cached_blocks == {b"a": retained}


def test_idle_blocks_are_evicted_when_memory_runs_out():
    pool, _ = create_pool(max_idle_count=8, capacity=2)
    add_idle_block(pool, b"a")
    add_idle_block(pool, b"b")
    assert len(pool.allocate_blocks(2)) == 2
    assert not pool.cached_blocks


def test_transient_block_leaves_the_index_with_its_last_reference():
    pool, _ = create_pool(max_idle_count=8)
    [block] = pool.allocate_blocks(1)
    block.is_transient = True
    pool.cache_block(block, [b"a"])
    pool.release_block(pool.retain_block(block))
    assert b"a" in pool.cached_blocks
    pool.release_block(block)
    assert (pool.cached_blocks, pool.used_block_count) == ({}, 0)


def test_idle_block_is_freed_only_when_a_duplicate_covers_all_its_tokens():
    pool, _ = create_pool(max_idle_count=8)
    add_idle_block(pool, b"a", b"b")
    [duplicate] = pool.allocate_blocks(1)
    pool.cache_block(duplicate, [b"a"])
    assert pool.cached_blocks[b"b"] is not duplicate
    pool.cache_block(duplicate, [b"b"])
    pool.allocate_blocks(1)
    assert pool.block_count == 2


def test_copy_on_write_keeps_the_source_for_its_other_holder():
    pool, executor = create_pool(max_idle_count=8)
    [source] = pool.allocate_blocks(1)
    executor.blocks[source.block_id] = "keys"
    copy = pool.copy_on_write(pool.retain_block(source), token_count=5)
    assert copy.block_id != source.block_id
    assert (executor.blocks, source.ref_count, copy.ref_count) == (["keys", "keys"], 1, 1)


def test_failed_copy_releases_its_target():
    pool, executor = create_pool(max_idle_count=8)
    [source] = pool.allocate_blocks(1)
    executor.copy_block = lambda *arguments: 1 / 0
    with pytest.raises(ZeroDivisionError):
        pool.copy_on_write(source, token_count=5)
    assert (pool.used_block_count, source.ref_count) == (1, 1)


@given(st.lists(st.tuples(st.sampled_from(["allocate", "cache", "retain", "release"]), st.integers(0, 5))))
def test_no_block_is_lost_or_given_to_two_owners(operations):
    pool, _ = create_pool(max_idle_count=2, capacity=6)
    references = []
    for operation, number in operations:
        prefix_hash = bytes([number])
        if operation == "allocate":
            if len(set(references)) + number <= 6:
                references += pool.allocate_blocks(number)
            else:
                with pytest.raises(OutOfMemoryError):
                    pool.allocate_blocks(number)
        elif operation == "retain" and prefix_hash in pool.cached_blocks:
            references.append(pool.retain_block(pool.cached_blocks[prefix_hash]))
        elif operation == "cache" and references:
            pool.cache_block(references[-1], [prefix_hash])
        elif operation == "release" and references:
            pool.release_block(references.pop(number % len(references)))
        live_blocks = {*references, *pool.cached_blocks.values()}
        assert len({block.block_id for block in live_blocks}) == len(live_blocks)
        assert pool.used_block_count == len(set(references))
        assert all(block.ref_count == references.count(block) for block in live_blocks)
