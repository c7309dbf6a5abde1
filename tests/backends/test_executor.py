"""The CPU executor against the reference, and its batch invariance."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import edgeinfer
from edgeinfer import _core
from edgeinfer.backends.base import Batch
from edgeinfer.backends.cpu import CpuDevice
from edgeinfer.ir.program import Activate, Add, Attention, Input, Linear, Norm, Program, Rope, SpanAttention
from support import tiny
from support.executors import (
    build_batch,
    build_program,
    get_first_output,
    reserve_cache,
    run_program,
    run_reference,
)
from support.metrics import compute_max_row_error
from support.native import POOL, add_linear, add_op, integer_matrix

# On random inputs, int8 rounds each of q, k, v and the weights by about 0.6%. The worst row has twice that error.
SPAN_ERROR = 3e-2


def compute_op_error(op, kv_cache_dtype="float32", rows=5, **given):
    """The largest error of any row, relative to that row's norm."""
    inputs = [given.get(value.label, tiny.make_random_array(value.label, rows, value.width)) for value in op.operands]
    program = build_program(op)
    [actual], [expected] = run_program(CpuDevice(), program, {}, inputs, kv_cache_dtype), run_reference(program, inputs)
    return compute_max_row_error(actual, expected)


@pytest.mark.usefixtures("selected_isa")
class TestOps:
    @pytest.mark.parametrize("size", [3, 16, 40, 239, 4097])
    @pytest.mark.parametrize("centered", [False, True])
    def test_norm(self, size, centered):
        bias = tiny.make_random_array("bias", size) if centered else None
        op = Norm("", 2 * size, Input("x", 2 * size), tiny.make_random_array("gain", size), 1e-2, bias, centered)
        assert compute_op_error(op, x=tiny.make_random_array("x", 5, 2 * size) * 300 + 100) < 2e-6
        assert compute_op_error(op, x=tiny.make_random_array("x", 5, 2 * size) / 10) < 2e-6

    @pytest.mark.parametrize(("head_size", "pairs"), [(2, 1), (64, 32), (80, 16), (96, 48), (50, 19)])
    def test_rope(self, head_size, pairs):
        x, cos, sin = Input("x", 3 * head_size), Input("cos", pairs), Input("sin", pairs)
        assert compute_op_error(Rope("", x.width, x, cos, sin, head_size)) < 1e-6

    @pytest.mark.parametrize("function", ["silu", "gelu_tanh", "gelu", "quick_gelu"])
    @pytest.mark.parametrize("gated", [False, True])
    def test_activate(self, function, gated):
        op = Activate("", 37, Input("x", 37), function, Input("factor", 37) if gated else None)
        assert (
            compute_op_error(op, x=tiny.make_random_array("x", 5, 37) * np.float32([[0.01], [1], [5], [100], [1e6]]))
            < 1e-6
        )

    def test_add(self):
        assert compute_op_error(Add("", 37, Input("x", 37), Input("y", 37))) == 0

    # Values have 13 bits in the int16 cache, and its exponential 1e-4.
    @pytest.mark.parametrize(("kv_cache_dtype", "limit"), [("float32", 3e-6), ("int16", 5e-4)])
    @pytest.mark.parametrize(
        ("rows", "heads", "kv_heads", "size", "window", "cap"),
        [
            (1, 2, 2, 64, None, None),
            (5, 7, 1, 128, None, None),
            (239, 3, 1, 80, None, None),
            (513, 8, 1, 6, None, None),
            (70, 2, 2, 256, 1, None),
            (600, 1, 1, 96, 100, 2.0),
            (300, 1, 1, 16, 2**31 - 1, None),
            (3, 96, 1, 512, None, None),
            (9, 96, 1, 2, 3, None),
        ],
    )
    def test_attention(self, kv_cache_dtype, limit, rows, heads, kv_heads, size, window, cap):
        q, k, v = Input("q", heads * size), Input("k", kv_heads * size), Input("v", kv_heads * size)
        assert (
            compute_op_error(Attention("", q.width, q, k, v, size, size**-0.5, window, cap), kv_cache_dtype, rows)
            < limit
        )

    def test_attention_sums_cannot_overflow(self):
        """Equal huge queries and keys, and equal values over whole segments, maximize every integer sum."""
        op = Attention("", 128, Input("q", 128), Input("k", 128), Input("v", 128), 128, 128**-0.5)
        thirty = np.full((300, 128), 30, np.float32)
        assert compute_op_error(op, "int16", 300, q=thirty, k=thirty, v=-thirty) < 5e-4

    def test_a_key_center_keeps_small_differences_between_huge_keys(self):
        center = np.float32([300, 0, 0, 0] * 16)
        op = Attention("", 64, Input("q", 64), Input("k", 64), Input("v", 64), 64, 1 / 8, key_center=center)
        assert compute_op_error(op, "int16", 50, k=tiny.make_random_array("k", 50, 64) + center) < 5e-4

    @pytest.mark.parametrize(("kv_cache_dtype", "limit"), [("float32", 3e-6), ("int16", SPAN_ERROR)])
    @pytest.mark.parametrize(
        ("size", "lengths"),
        [(64, [1]), (80, [64, 64, 16, 48]), (72, [3, 530, 1, 97]), (6, [257, 255]), (512, [9]), (128, [130])],
    )
    def test_span_attention(self, kv_cache_dtype, limit, size, lengths):
        ends = np.cumsum(lengths)
        spans = np.float32([ends - lengths, ends]).T.repeat(lengths, axis=0)
        assert compute_op_error(make_span_attention(3, size), kv_cache_dtype, ends[-1], spans=spans) < limit

    @pytest.mark.parametrize(("kv_cache_dtype", "limit"), [("float32", 3e-6), ("int16", SPAN_ERROR)])
    def test_each_row_may_have_its_own_span(self, kv_cache_dtype, limit):
        spans = np.sort(np.random.default_rng(0).uniform(0, 299, (300, 2)).astype(np.float32)) + np.float32([0, 1])
        assert compute_op_error(make_span_attention(1, 24), kv_cache_dtype, 300, spans=spans) < limit

    def test_span_attention_is_precise_with_a_large_common_offset(self):
        offset, spans = tiny.make_random_array("offset", 80) * 100, np.tile(np.float32([0, 200]), (200, 1))
        op, (q, k, v) = make_span_attention(1, 80), tiny.make_random_array("qkv", 3, 200, 80)
        program = build_program(op)
        [actual] = run_program(CpuDevice(), program, {}, [q, k + offset, v + offset, spans], "int16")
        [expected] = run_reference(program, [q, k, v, spans])
        assert np.linalg.norm(actual - offset - expected) < SPAN_ERROR * np.linalg.norm(expected)

    def test_keys_whose_weights_round_to_zero_still_count(self):
        """Beside a sink, 95 keys with a thousandth of its weight each make up 9% of the result."""
        q, k, v = np.zeros((3, 96, 4), np.float32)
        q[:, 0], k[0, 0], v[1:] = 2, np.log(1000), 1
        assert (
            compute_op_error(make_span_attention(1, 4), "int16", 96, q=q, k=k, v=v, spans=np.float32([[0, 96]] * 96))
            < SPAN_ERROR
        )

    @pytest.mark.parametrize("kv_cache_dtype", ["float32", "int16"])
    @pytest.mark.parametrize("poisoned", range(3))
    def test_nan_fails_a_span_attention_and_leaves_no_trace(self, kv_cache_dtype, poisoned):
        program, zeros = build_program(make_span_attention(1, 40)), np.zeros(130, np.int32)
        executor = CpuDevice(1).create_executor(program, {}, 130, kv_cache_dtype)

        def run(qkv):
            rows = qkv.shape[1]
            return executor.run(
                build_batch(program, [*qkv, np.float32([[0, rows]] * rows)], zeros[:rows], zeros[:rows], rows)
            )

        qkv = tiny.make_random_array("qkv", 3, 130, 40)
        before, corrupted = run(qkv[:, :7]), qkv.copy()
        corrupted[poisoned, 20, 39] = np.nan
        assert not run(corrupted).is_finite
        np.testing.assert_array_equal(get_first_output(run(qkv[:, :7])), get_first_output(before))

    def test_spans_are_clamped_to_at_least_one_row_of_the_step(self):
        op = make_span_attention(2, 8)
        program, qkv = build_program(op), list(tiny.make_random_array("qkv", 3, 5, 16))
        invalid_spans = np.float32([[np.nan, np.nan], [-np.inf, np.inf], [1e30, -1e30], [3, 1], [-7, 2.5]])
        [expected] = run_reference(program, [*qkv, np.float32([[0, 1], [0, 5], [4, 5], [3, 4], [0, 3]])])
        np.testing.assert_allclose(
            run_program(CpuDevice(), program, {}, [*qkv, invalid_spans], "float32")[0], expected, atol=1e-6
        )


def make_span_attention(heads, size):
    q, k, v = (Input(label, heads * size) for label in "qkv")
    return SpanAttention("", q.width, q, k, v, Input("spans", 2), size, size**-0.5)


@pytest.mark.parametrize("format", [_core.Format.int8, _core.Format.int4])
def test_an_encoder_is_batch_invariant(kernels, format):
    """The step has several blocks of rows, and the output tokens start inside one."""
    random, width = np.random.default_rng(0), 64
    program = _core.Program()
    x, spans = program.add_input("x", width), program.add_input("spans", 2)

    def linear(value, addend=None):
        codes, indices = random.integers(-8, 8, (width, width)), random.integers(0, 16, (width, 2))
        return add_linear(program, value, integer_matrix(kernels, format, codes, indices)[0], addend)

    for _ in range(2):
        normed = add_op(program, Norm, width, x, np.full(width, 0.01, np.float32), 1e-6, None, True)
        x = linear(
            add_op(program, SpanAttention, width, linear(normed), linear(normed), linear(normed), spans, 32, 0.1), x
        )
        x = linear(add_op(program, Activate, width, linear(x), "gelu"), x)
    program.add_output("y", x)
    executor = _core.CpuExecutor(program, kernels, POOL, 700, "int16")
    rows, bounds = (
        tiny.make_random_array("rows", 700, width),
        np.float32([[0, 100], [100, 700]]).repeat([100, 600], axis=0),
    )

    def run(count, output_count):
        zeros, positions = np.zeros(count, np.int32), np.arange(count, dtype=np.int32)
        return executor.run(
            Batch({"x": rows[:count], "spans": bounds[:count]}, zeros, positions, [], output_count)
        ).outputs["y"]

    whole = run(700, 700)
    np.testing.assert_array_equal(run(100, 100), whole[:100])
    for output_count in (0, 1, 300):
        np.testing.assert_array_equal(run(700, output_count), whole[700 - output_count :])


SEQUENCE_LENGTH = 530  # into a third segment


@pytest.fixture(scope="module", params=["float", "int8", "int4"])
def ragged(request, kernels, tmp_path_factory):
    """A step function over two sequences with shuffled pages, and each sequence's logits from a plain run."""
    config = tiny.CONFIGS["qwen2-window"] | {"sliding_window": 300, "max_position_embeddings": SEQUENCE_LENGTH}
    directory = tiny.write_checkpoint(tmp_path_factory.mktemp("ragged"), config, tokenizer=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EDGEINFER_ISA", kernels.name)
        model = edgeinfer.load(directory, weights=request.param)
    rows, decoder, executor = (
        tiny.make_random_array("rows", 2, SEQUENCE_LENGTH, tiny.HIDDEN_SIZE),
        model.engine.decoder,
        model.engine.runner.executor,
    )
    logits = np.array([model.forward(array).logits for array in rows])
    table = np.random.default_rng(0).permutation(18).reshape(2, 9).astype(np.int32)
    reserve_cache(executor, decoder.program, table.size)

    def step(tokens, output_count, poison=0):
        sequences, positions = np.array(tokens, np.int32).T
        inputs = decoder.build_inputs(
            rows[sequences, positions] + np.float32(poison), decoder.compute_rope_inputs(positions, SEQUENCE_LENGTH)
        )
        outputs, finite = executor.run(build_batch(decoder.program, inputs, sequences, positions, output_count, table))
        return outputs["logits"] if finite else None

    return step, logits


@settings(max_examples=3)
@given(st.randoms(use_true_random=True))
def test_batching_and_chunking_are_bit_identical(ragged, random):
    step, logits = ragged
    lengths = [0, 0]
    while min(lengths) < SEQUENCE_LENGTH:
        tokens = []
        for sequence in random.sample([0, 1], 2):
            count = min(random.choice([1, 1, 2, 3, 7, 64, 120]), SEQUENCE_LENGTH - lengths[sequence])
            tokens += [(sequence, lengths[sequence] + row) for row in range(count)]
            lengths[sequence] += count
        output_count = random.randint(0, len(tokens))
        sequences, positions = np.array(tokens)[len(tokens) - output_count :].T
        np.testing.assert_array_equal(step(tokens, output_count), logits[sequences, positions])


def test_pages_are_reusable_after_nan(ragged):
    step, logits = ragged
    assert step([(0, position) for position in range(128)], 1, poison=np.nan) is None
    for start, stop in [(0, 1), (1, 4), (4, 5), (5, 67)]:
        tokens = [(0, position) for position in range(start, stop)]
        np.testing.assert_array_equal(step(tokens, stop - start), logits[0, start:stop])


def create_attention_executor(kernels, width, head_size, max_batch_tokens, kv_cache_dtype):
    program = _core.Program()
    x = program.add_input("x", width)
    program.add_output("y", add_op(program, Attention, width, x, x, x, head_size, 1.0))
    return _core.CpuExecutor(program, kernels, POOL, max_batch_tokens, kv_cache_dtype)


def test_a_large_page_is_copied_whole(kernels):
    executor = create_attention_executor(kernels, 35 * 80, 80, 1, "int16")
    executor.reserve_blocks(0, 3)
    data = np.random.default_rng(0).integers(1, 256, executor.get_block_bytes(0), np.uint8)
    executor.write_block(0, 0, data, 0)
    executor.copy_block(0, 0, 1, 0)
    np.testing.assert_array_equal(executor.read_block(0, 1), data)
    assert len(data) > 2**19 and not executor.read_block(0, 2).any()


def test_an_executor_reports_a_failed_allocation(monkeypatch):
    def raise_bad_alloc(*arguments):
        raise MemoryError("std::bad_alloc")

    monkeypatch.setattr(_core, "CpuExecutor", raise_bad_alloc)
    with pytest.raises(edgeinfer.OutOfMemoryError, match="batches of 7 tokens"):
        CpuDevice().create_executor(Program.from_values([], [], []), {}, 7, "int16")


class TestValidation:
    """The core validates every argument from Python before it accesses memory."""

    @pytest.mark.parametrize(
        "build",
        [
            lambda p, x: add_op(p, Add, 8, x, 9),
            lambda p, x: add_op(p, Add, 8, x, -1),
            lambda p, x: add_op(p, Add, 8, x, p.add_input("y", 7)),
            lambda p, x: add_op(p, Add, 9, x, x),
            lambda p, x: p.add_input("y", 0),
            lambda p, x: p.add_input("x", 8),
            lambda p, x: p.add_output("y", x),
            lambda p, x: add_op(p, Linear, 8, x, None),
            lambda p, x: add_op(p, Norm, 8, x, np.ones(3, np.float32), 1e-5),
            lambda p, x: add_op(p, Norm, 8, x, np.ones(0, np.float32), 1e-5),
            lambda p, x: add_op(p, Rope, 8, x, x, x, 8),
            lambda p, x: add_op(p, Activate, 8, x, "relu"),
            lambda p, x: add_op(p, Attention, 8, x, x, x, 0, 1.0),
            lambda p, x: add_op(p, Attention, 8, x, x, p.add_input("v", 4), 4, 1.0),
            lambda p, x: add_op(p, Attention, 8, x, x, x, 4, 1.0, None, None, np.ones(3, np.float32)),
        ],
    )
    def test_invalid_op_is_rejected(self, build):
        program = _core.Program()
        with pytest.raises(ValueError):
            build(program, program.add_input("x", 8))

    @pytest.mark.parametrize(
        "change",
        [
            {"inputs": {}},
            {"inputs": {"x": np.ones((2, 9), np.float32)}},
            {"sequence_indices": [0, 1]},
            {"sequence_indices": [0]},
            {"positions": [0, -1]},
            {"positions": [0, 64]},
            {"block_tables": [[[10**6]]]},
            {"block_tables": [[[-1]]]},
            {"output_count": 3},
            {"inputs": {"x": np.ones((3, 8), np.float32)}, "sequence_indices": [0] * 3, "positions": [0, 1, 2]},
        ],
    )
    def test_invalid_batch_is_rejected(self, change):
        executor = create_attention_executor(_core.kernel_sets()[-1], 8, 4, 2, "float32")
        executor.reserve_blocks(0, 1)
        ones = np.ones((2, 8), np.float32)
        batch = Batch({"x": ones}, [0, 0], [0, 1], [[[0]]], 2)
        with pytest.raises(ValueError):
            executor.run(batch._replace(**change))
        np.testing.assert_array_equal(executor.run(batch).outputs["y"], ones)
