"""Cache groups and batch validation on every executor."""

import os
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from edgeinfer.backends.base import NO_BLOCK, PAGE_SIZE, Batch, reserve_sequence
from edgeinfer.backends.cpu import CpuDevice
from edgeinfer.ir import reference
from edgeinfer.ir.program import Attention, CacheKind, CacheSpec, DeltaRule, Input, Program
from support import tiny
from support.executors import DEVICE_NAMES, open_device

WIDTH = 16
WINDOW = 65
TOKEN_COUNT = 600  # into the CPU's third attention segment
COLUMN_COUNT = -(-TOKEN_COUNT // PAGE_SIZE)
WINDOW_GROUP, RECURRENT_GROUP, FULL_GROUP = range(3)


def build_hybrid_program():
    x, gate = Input("x", WIDTH), Input("gate", 1)
    first = Attention("first", WIDTH, x, x, x, 8, 0.3, WINDOW)
    rule = DeltaRule(
        "rule", 8, first, gate, gate, tiny.make_random_array("conv_weights", 2, WIDTH), np.float32([0.5]), 4
    )
    full = Attention("full", 8, rule, rule, rule, 8, 0.3)
    last = Attention("last", 8, full, rule, rule, 8, 0.3, WINDOW)
    return Program.from_values([x, gate], [first, rule, full, last], [last])


PROGRAM = build_hybrid_program()
INPUTS = {name: tiny.make_random_array(name, TOKEN_COUNT, value.width) for name, value in PROGRAM.inputs.items()}


def build_batch(start, stop, block_tables):
    positions = np.arange(start, stop, dtype=np.int32)
    inputs = {name: array[start:stop] for name, array in INPUTS.items()}
    return Batch(inputs, np.zeros_like(positions), positions, block_tables, stop - start)


@pytest.fixture(params=DEVICE_NAMES)
def device(request):
    return open_device(request.param)


def test_groups_are_in_order_of_first_use():
    expected = [CacheSpec(CacheKind.WINDOW, WINDOW), CacheSpec(CacheKind.RECURRENT), CacheSpec(CacheKind.FULL)]
    assert PROGRAM.cache_groups == expected


@pytest.mark.parametrize("kv_cache_dtype", ["float32", "int16", "int8"])
def test_releasing_pages_before_window_is_bit_identical(device, kv_cache_dtype):
    """The second executor recycles four window pages, and fills each one that it releases with NaN."""
    if kv_cache_dtype == "int8" and device.name != "cpu":
        pytest.skip("only the CPU kernels support an int8 KV cache")
    keeping, releasing = (device.create_executor(PROGRAM, {}, 128, kv_cache_dtype) for _ in range(2))
    kept_tables = reserve_sequence(keeping, PROGRAM, TOKEN_COUNT)
    free_ids = [2, 0, 3, 1]
    for group, count in enumerate([len(free_ids), 1, COLUMN_COUNT]):
        releasing.reserve_blocks(group, count)
    window_table = np.full((1, COLUMN_COUNT + 2), NO_BLOCK, np.int32)
    block_ids = window_table[0]
    # All bits set is NaN, in the floats of an exact cache and in the scales of a quantized one.
    nan_page = np.full(releasing.get_block_bytes(WINDOW_GROUP), 0xFF, np.uint8)
    blank_page = releasing.read_block(WINDOW_GROUP, 0)

    outputs = []
    for start, stop in pairwise([0, 127, 128, 129, 255, 256, 257, 319, 320, 323, 440, 511, 513, 575, 576, TOKEN_COUNT]):
        first_column = max(start + 1 - WINDOW, 0) // PAGE_SIZE
        for column in np.flatnonzero(block_ids[:first_column] != NO_BLOCK):
            free_ids.append(int(block_ids[column]))
            releasing.write_block(WINDOW_GROUP, free_ids[-1], nan_page, 0)
            block_ids[column] = NO_BLOCK
        for column in range(first_column, (stop - 1) // PAGE_SIZE + 1):
            if block_ids[column] == NO_BLOCK:
                block_ids[column] = free_ids.pop(0)
                releasing.write_block(WINDOW_GROUP, block_ids[column], blank_page, 0)
        expected = keeping.run(build_batch(start, stop, kept_tables))
        actual = releasing.run(build_batch(start, stop, [window_table, *kept_tables[1:]]))
        assert actual.is_finite
        np.testing.assert_array_equal(actual.outputs["last"], expected.outputs["last"])
        outputs.append(actual.outputs["last"])
    if kv_cache_dtype == "float32":
        np.testing.assert_allclose(np.concatenate(outputs), reference.run(PROGRAM, INPUTS)["last"], atol=1e-5)


@pytest.mark.parametrize(
    ("group", "column", "position"),
    [(WINDOW_GROUP, 0, 127), (WINDOW_GROUP, 2, 128), (FULL_GROUP, 0, 128), (RECURRENT_GROUP, 0, 128)],
)
def test_batch_that_accesses_no_block_is_rejected(device, group, column, position):
    executor = device.create_executor(PROGRAM, {}, 128, "int16")
    tables = reserve_sequence(executor, PROGRAM, TOKEN_COUNT)
    executor.run(build_batch(0, position, tables))
    invalid_tables = [table.copy() for table in tables]
    invalid_tables[group][0, column] = NO_BLOCK
    with pytest.raises(ValueError, match="block_id=-1 is not reserved"):
        executor.run(build_batch(position, position + 1, invalid_tables))
    assert executor.run(build_batch(position, position + 1, tables)).is_finite


def test_groups_have_separate_pools(device):
    executor = device.create_executor(PROGRAM, {}, 1, "float32")
    assert executor.get_block_bytes(WINDOW_GROUP) >= 3 * executor.get_block_bytes(FULL_GROUP)
    executor.reserve_blocks(WINDOW_GROUP, 2)
    executor.reserve_blocks(FULL_GROUP, 1)
    data = np.ones(executor.get_block_bytes(WINDOW_GROUP), np.uint8)
    executor.write_block(WINDOW_GROUP, 1, data, 0)
    executor.copy_block(WINDOW_GROUP, 1, 0, 0)
    np.testing.assert_array_equal(executor.read_block(WINDOW_GROUP, 0), data)
    assert not executor.read_block(FULL_GROUP, 0).any()
    for group, block_id in [(FULL_GROUP, 1), (RECURRENT_GROUP, 0), (3, 0), (-1, 0)]:
        with pytest.raises(ValueError, match=r"not reserved|cache groups"):
            executor.read_block(group, block_id)


def test_inputs_are_matched_by_name(device):
    executor = device.create_executor(PROGRAM, {}, 5, "float32")
    batch = build_batch(0, 5, reserve_sequence(executor, PROGRAM, 5))
    x, gate = batch.inputs.values()
    reordered = executor.run(batch._replace(inputs={"gate": gate, "x": x}))
    np.testing.assert_array_equal(reordered.outputs["last"], executor.run(batch).outputs["last"])
    for inputs in ({"x": x}, {"x": x, "other": gate}, {"x": x, "gate": gate, "other": gate}, {"x": gate, "gate": x}):
        with pytest.raises(ValueError, match="input"):
            executor.run(batch._replace(inputs=inputs))
    with pytest.raises(ValueError, match="one table per cache group"):
        executor.run(batch._replace(block_tables=batch.block_tables[:2]))


@pytest.mark.skipif("asan" in os.environ.get("LD_PRELOAD", ""), reason="the sanitizer build commits whole buffers")
def test_cpu_commits_16_mib_for_all_groups_and_nothing_for_unused_blocks():
    def get_resident_mib():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20

    x = Input("x", 4096)  # 2 MiB per float32 page
    ops = [Attention(f"window {window}", x.width, x, x, x, 64, 1.0, window) for window in (None, 64, 128)]
    device = CpuDevice(1)
    before = get_resident_mib()
    executor = device.create_executor(Program.from_values([x], ops, ops), {}, 1, "float32")
    for group in range(len(ops)):
        executor.reserve_blocks(group, 100)
    huge_page_mib = 2
    assert get_resident_mib() - before < 16 + huge_page_mib * (len(ops) + 1)
