"""Attention over the int8 KV cache, on every CPU kernel set."""

from itertools import pairwise

import numpy as np
import pytest

from edgeinfer.backends.base import Batch, reserve_sequence
from edgeinfer.backends.cpu import CpuDevice
from edgeinfer.ir.program import Attention, Input
from support import tiny
from support.executors import build_program, run_program, run_reference
from support.metrics import compute_max_row_error

pytestmark = pytest.mark.usefixtures("selected_isa")

# Each of q, k and v is rounded to within about 0.6%. The worst token has about twice the combined error.
TOLERANCE = 3e-2


def create_attention(head_count=1, kv_head_count=1, head_size=64, **fields):
    q = Input("q", head_count * head_size)
    k, v = (Input(name, kv_head_count * head_size) for name in "kv")
    return Attention("y", q.width, q, k, v, head_size, head_size**-0.5, **fields)


def create_inputs(op, token_count):
    return {value.label: tiny.make_random_array(value.label, token_count, value.width) for value in op.operands}


def compute_max_error(op, inputs):
    """Returns the largest relative error of any token's output."""
    program = build_program(op)
    operands = list(inputs.values())
    [actual] = run_program(CpuDevice(1), program, {}, operands, "int8")
    [expected] = run_reference(program, operands)
    return compute_max_row_error(actual, expected)


def run_batch(executor, block_tables, inputs, start, stop):
    batch_inputs = {name: values[start:stop] for name, values in inputs.items()}
    positions = np.arange(start, stop, dtype=np.int32)
    return executor.run(Batch(batch_inputs, np.zeros_like(positions), positions, block_tables, stop - start))


@pytest.mark.parametrize(
    ("token_count", "head_count", "kv_head_count", "head_size", "window", "soft_cap"),
    [
        (1, 2, 2, 64, None, None),
        (5, 7, 1, 128, None, None),
        (239, 3, 1, 80, None, None),
        (513, 8, 1, 6, None, None),
        (70, 2, 2, 256, 1, None),
        (600, 1, 1, 96, 100, 2.0),
        (3, 96, 1, 512, None, None),
    ],
)
def test_matches_reference(token_count, head_count, kv_head_count, head_size, window, soft_cap):
    op = create_attention(head_count, kv_head_count, head_size, window=window, soft_cap=soft_cap)
    assert compute_max_error(op, create_inputs(op, token_count)) < TOLERANCE


def test_outlier_key_channel_does_not_set_quantization_step():
    """Without the Hadamard transform, the step of the other key channels would be 30 / 127."""
    op = create_attention()
    inputs = create_inputs(op, 100)
    inputs["k"][:, 5] = 30
    inputs["q"][:, 5] = 0
    assert compute_max_error(op, inputs) < 4e-2


def test_key_smoothing_reduces_error_of_large_query_bias():
    smoothing = np.ones(128, np.float32)
    smoothing[[5, 64 + 9]] = 10
    plain_op, smoothed_op = create_attention(4, 2), create_attention(4, 2, key_smoothing=smoothing)
    inputs = create_inputs(plain_op, 100)
    inputs["q"][:, [5, 64 + 5, 128 + 9, 192 + 9]] += 100
    assert compute_max_error(smoothed_op, inputs) < compute_max_error(plain_op, inputs) / 2


def test_small_weights_beside_attention_sink_are_kept():
    """Each later key has e^-7 of the first key's weight, which rounds to 0 in 8 bits. They sum to 0.23 of it."""
    op = create_attention()
    q, k, v = (np.zeros((256, 64), np.float32) for _ in range(3))
    q[:, 0] = 8
    k[0, 0] = 7
    v[0, 0] = 1
    v[1:, 1] = 1
    assert compute_max_error(op, {"q": q, "k": k, "v": v}) < 5e-3


def test_sums_do_not_overflow_at_largest_codes():
    """A single nonzero channel makes every rotated code 127 in magnitude."""
    op = create_attention()
    x = np.zeros((300, 64), np.float32)
    x[:, 0] = 30
    assert compute_max_error(op, {"q": x, "k": x, "v": -x}) < 1e-3


@pytest.mark.parametrize("window", [None, 77])
def test_result_is_independent_of_batching_and_stale_pages(window):
    op = create_attention(7, 1, 48, window=window)
    program, inputs = build_program(op), create_inputs(op, 330)
    executor = CpuDevice(2).create_executor(program, {}, 330, "int8")
    block_tables = reserve_sequence(executor, program, 330)
    expected = run_batch(executor, block_tables, inputs, 0, 330).outputs["y"].copy()

    for name in "kv":
        stale_inputs = inputs | {name: np.full_like(inputs[name], np.nan)}
        assert not run_batch(executor, block_tables, stale_inputs, 0, 330).is_finite
        for start, stop in pairwise([0, 1, 3, 6, 63, 65, 250, 255, 256, 257, 262, 329, 330]):
            actual = run_batch(executor, block_tables, inputs, start, stop).outputs["y"]
            np.testing.assert_array_equal(actual, expected[start:stop])


def test_page_has_one_byte_per_element_and_two_scales_per_position():
    executor = CpuDevice(1).create_executor(build_program(create_attention()), {}, 1, "int8")
    assert executor.get_block_bytes(0) == 64 * (2 * 64 + 2 * 4)
