"""Copies a sequence's KV cache blocks out of and into the executor, for saved sessions.

The runtime's lock is taken for one block at a time, so other requests keep running during the file's I/O.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgeinfer._core import PAGE_SIZE
from edgeinfer.engine.engine import Engine
from edgeinfer.engine.kv_cache.block_pool import BlockPool, CacheBlock
from edgeinfer.engine.kv_cache.groups import RecurrentGroup, count_pages
from edgeinfer.engine.model_runner import ScheduledSequence
from edgeinfer.engine.sequence import Sequence

BlockData = NDArray[np.uint8]


class ExportedGroup(NamedTuple):
    shape: tuple[int, int]  # the number of blocks, and the bytes of each
    blocks: Iterator[BlockData]  # read lazily, so the sequence must not change until this is exhausted


def export_blocks(engine: Engine, sequence: Sequence) -> list[ExportedGroup]:
    """Computes the pending tokens of a sequence that is not empty, and returns its blocks for each cache group."""
    engine.forward(sequence, output_count=0)
    last_blocks = engine.core.run_device_call(partial(_read_last_blocks, engine, sequence))
    exported = []
    for group, last_block in zip(engine.kv_cache.groups, last_blocks, strict=True):
        blocks = [block for block in sequence.cache_state.block_tables[group.index] if block is not None]
        shape = (len(blocks), group.pool.block_bytes)
        exported.append(ExportedGroup(shape, _iterate_blocks(engine, group.pool, blocks[:-1], last_block)))
    return exported


def import_blocks(
    engine: Engine, sequence: Sequence, block_counts: list[int], read_block: Callable[[int, int], BlockData]
) -> None:
    """Fills the cache of an uncomputed sequence. `read_block` takes the indices of a group and of a block in it."""
    for group, block_count in zip(engine.kv_cache.groups, block_counts, strict=True):
        with engine.runtime.lock:
            engine.require_open()
            blocks = group.import_blocks(sequence.cache_state, block_count)
        for block_index, block in enumerate(blocks):
            data = read_block(group.index, block_index)
            with engine.runtime.lock:
                engine.require_open()
                group.pool.write_block(block, data, len(sequence))
    with engine.runtime.lock:
        engine.require_open()
        engine.kv_cache.finish_import(sequence.cache_state)


def _iterate_blocks(
    engine: Engine, pool: BlockPool, blocks: list[CacheBlock], last_block: BlockData
) -> Iterator[BlockData]:
    for block in blocks:
        with engine.runtime.lock:
            engine.require_open()
            data = pool.read_block(block)
        yield data
    yield last_block


def _read_last_blocks(engine: Engine, sequence: Sequence) -> list[BlockData]:
    """Returns each group's last block. A partly filled page is first overwritten to its end with padding tokens,
    because the rest of it may hold another conversation's keys and values."""
    kv_cache, state = engine.kv_cache, sequence.cache_state
    padding_count = count_pages(len(sequence)) * PAGE_SIZE - len(sequence)
    with engine.runtime.lock:
        try:
            if padding_count:
                sequence.append_draft_tokens([0] * padding_count)
                kv_cache.allocate_slots(state)
                engine.runner.execute_batch([ScheduledSequence(sequence, padding_count, 0)], top_k=0)
            last_blocks = []
            for group in kv_cache.groups:
                block = state.block_tables[group.index][-1]
                if isinstance(group, RecurrentGroup) and state.draft_snapshot is not None:
                    block = state.draft_snapshot.block  # the state from before the padding
                assert block is not None
                last_blocks.append(group.pool.read_block(block))
            return last_blocks
        finally:
            sequence.discard_draft_tokens()
