"""The interpreter with its paged cache against the uncached reference, in NumPy and in PyTorch."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edgeinfer.backends.base import PAGE_SIZE
from edgeinfer.checkpoint import open_checkpoint
from edgeinfer.ir import reference
from edgeinfer.ir.program import Activate, Add, Attention, DeltaRule, Input, Program, SpanAttention
from edgeinfer.models import build_decoder
from support import tiny
from support.executors import (
    build_batch,
    build_program,
    open_device,
    reserve_cache,
    run_program,
)

SEQUENCE_LENGTH = 200
TOLERANCE = 2e-5  # float32 sums in another order, through two layers


@pytest.fixture(scope="module", params=["numpy", "torch:cpu"])
def device(request):
    return open_device(request.param)


def assert_close(actual, expected, limit=TOLERANCE):
    assert actual.shape == expected.shape
    assert (np.linalg.norm(actual - expected, axis=1) <= limit * np.linalg.norm(expected, axis=1)).all()


class Harness:
    """Two sequences with a common prefix of 1.5 pages, and their logits from the uncached reference."""

    def __init__(self, device, directory):
        self.checkpoint = open_checkpoint(directory)
        self.device, self.decoder = device, build_decoder(self.checkpoint)
        self.device_weights = device.upload_weights(self.decoder.program.weights, "float", None)
        self.rows = tiny.make_random_array("rows", 2, SEQUENCE_LENGTH, tiny.HIDDEN_SIZE)
        self.rows[1, :96] = self.rows[0, :96]
        inputs = (self.decoder.build_prompt_inputs(rows) for rows in self.rows)
        self.logits = np.array([reference.run(self.decoder.program, array)["logits"] for array in inputs])

    def start(self, table=((0, 1, 2, 3), (4, 5, 6, 7))):
        self.table = np.int32(table)
        self.executor = self.device.create_executor(self.decoder.program, self.device_weights, 256, "float32")
        reserve_cache(self.executor, self.decoder.program, self.table.max() + 1, 2)
        return self.executor

    def run_step(self, tokens, output_count, poison=0):
        sequences, positions = np.array(tokens, np.int32).T
        inputs = self.decoder.build_inputs(
            self.rows[sequences, positions] + np.float32(poison),
            self.decoder.compute_rope_inputs(positions, SEQUENCE_LENGTH),
        )
        batch = build_batch(self.decoder.program, inputs, sequences, positions, output_count, self.table, states=[1, 0])
        return self.executor.run(batch)

    def assert_logits_match(self, tokens, output_count=None):
        output_count = len(tokens) if output_count is None else output_count
        outputs, finite = self.run_step(tokens, output_count)
        assert finite and outputs["hidden_states"].shape == (output_count, tiny.HIDDEN_SIZE)
        assert_close(outputs["logits"], self.logits[tuple(np.array(tokens)[len(tokens) - output_count :].T)])


def make_tokens(sequence, start, stop):
    return [(sequence, position) for position in range(start, stop)]


CONFIGS = {
    "windowed": tiny.CONFIGS["gemma2"] | {"sliding_window": 70},
    "recurrent": tiny.CONFIGS["qwen3.5"],
    "parallel": tiny.PHI,
}


@pytest.fixture(scope="module")
def harnesses(device, tmp_path_factory):
    harnesses = {
        name: Harness(device, tiny.write_checkpoint(tmp_path_factory.mktemp(name), c)) for name, c in CONFIGS.items()
    }
    yield harnesses
    for harness in harnesses.values():
        harness.checkpoint.close()


@pytest.mark.parametrize("name", CONFIGS)
@settings(max_examples=4)
@given(random=st.randoms(use_true_random=True))
def test_any_chunking_matches_the_unchunked_reference(harnesses, name, random):
    harness, lengths = harnesses[name], [0, 0]
    harness.start(np.reshape(random.sample(range(8), 8), (2, 4)))
    while min(lengths) < SEQUENCE_LENGTH:
        tokens = []
        for sequence in random.choices([0, 1], k=3):
            count = min(random.choice([1, 1, 2, 7, 64, 80]), SEQUENCE_LENGTH - lengths[sequence])
            tokens += make_tokens(sequence, lengths[sequence], lengths[sequence] + count)
            lengths[sequence] += count
        if tokens:
            harness.assert_logits_match(tokens, random.choice([0, 1, random.randint(0, len(tokens)), len(tokens)]))


def test_a_sequence_reads_the_page_that_another_fills_later_in_the_step(harnesses):
    harness = harnesses["windowed"]
    harness.start([[2, 0], [2, 1]])
    harness.assert_logits_match(make_tokens(1, PAGE_SIZE, 110) + make_tokens(0, 0, 100))


def test_a_sequence_rewinds_over_pages_full_of_nan(harnesses):
    harness = harnesses["windowed"]
    harness.start()
    harness.assert_logits_match(make_tokens(0, 0, 3))
    with np.errstate(all="ignore"):
        assert not harness.run_step(make_tokens(0, 3, 128), 1, poison=np.nan)[1]
    for start, stop in [(3, 4), (4, 67), (2, 5)]:
        harness.assert_logits_match(make_tokens(0, start, stop))


def test_the_cache_keeps_its_contents_as_it_grows(harnesses):
    harness = harnesses["parallel"]
    executor = harness.start([[0]])
    harness.assert_logits_match(make_tokens(0, 0, 64))
    for pages in (2, 17, 18, 1):
        executor.reserve_blocks(0, pages)
    harness.table = np.int32([[0, 17]])
    harness.assert_logits_match(make_tokens(0, 64, 70))


def test_the_cache_does_not_overallocate_when_memory_is_low(harnesses, monkeypatch):
    harness = harnesses["parallel"]
    executor = harness.start([[0, 15]])
    harness.assert_logits_match(make_tokens(0, 0, 70))
    zeros = harness.device.xp.zeros

    def allocate_with_limit(shape):
        if shape[1] > 17 * PAGE_SIZE:
            raise MemoryError
        return zeros(shape)

    monkeypatch.setattr(harness.device.xp, "zeros", allocate_with_limit)
    executor.reserve_blocks(0, 17)
    with pytest.raises(MemoryError):
        executor.reserve_blocks(0, 18)
    harness.assert_logits_match(make_tokens(0, 70, 72))


def test_pages_and_states_move_to_another_executor(harnesses):
    harness = harnesses["recurrent"]
    state_group, page_group = range(2)
    first = harness.start()
    harness.assert_logits_match(make_tokens(0, 0, 70), 0)
    pages, state = [first.read_block(page_group, index) for index in (0, 1)], first.read_block(state_group, 1)
    assert (len(pages[0]), len(state)) == (first.get_block_bytes(page_group), first.get_block_bytes(state_group))
    harness.assert_logits_match(make_tokens(0, 70, 72))  # which must not change the copies
    second = harness.start([[0, 0], [3, 1]])
    second.write_block(page_group, 3, pages[0], 0)
    second.write_block(page_group, 1, pages[1], 0)
    second.write_block(state_group, 0, state, 70)
    harness.assert_logits_match(make_tokens(1, 70, 96))


def test_an_interrupted_step_invalidates_its_recurrent_state(harnesses, monkeypatch):
    harness = harnesses["recurrent"]
    harness.start()
    harness.assert_logits_match(make_tokens(0, 0, 5))

    def interrupt(x):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(harness.device.xp, "softmax", interrupt)
        harness.run_step(make_tokens(0, 5, 6), 1)
    with pytest.raises(ValueError, match="cannot rewind"):
        harness.run_step(make_tokens(0, 5, 6), 1)
    harness.assert_logits_match(make_tokens(0, 0, 9))


@pytest.mark.parametrize(
    ("table", "tokens", "output_count", "message"),
    [
        ([[0]], make_tokens(0, 0, 2), 3, "output_count=3"),
        ([[0]], make_tokens(0, 0, SEQUENCE_LENGTH) * 2, 1, "max_batch_tokens=256"),
        ([[0]], make_tokens(1, 0, 2), 1, "not in the block table"),
        ([[0]], make_tokens(0, 0, 65), 1, "beyond the block table"),
        ([[-1, 0]], make_tokens(0, 0, 2), 1, "not reserved"),
        ([[0]], make_tokens(0, -1, 1), 1, "position=-1 is out of range"),
        ([[0]], make_tokens(0, 1, 2), 1, "skip ahead"),
        ([[0]], make_tokens(0, 0, 2) * 2, 1, "cannot rewind"),
    ],
)
def test_an_invalid_batch_is_rejected(harnesses, table, tokens, output_count, message):
    harnesses["recurrent"].start(table)
    with pytest.raises(ValueError, match=message):
        harnesses["recurrent"].run_step(tokens, output_count)


def run_op(device, op, inputs, output_count=None):
    return run_program(device, build_program(op), {}, inputs, "float32", output_count)[0]


def compute_naive_attention(q, k, v, size, spans):
    """One query and head at a time, in float64."""
    q, k, v = (np.float64(x).reshape(len(x), -1, size) for x in (q, k, v))
    y = np.empty_like(q)
    for row, head in np.ndindex(q.shape[:2]):
        visible = slice(*spans[row]), head * k.shape[1] // q.shape[1]
        scores = k[visible] @ q[row, head] / size**0.5
        weights = np.exp(scores - scores.max())
        y[row, head] = weights @ v[visible] / weights.sum()
    return y.reshape(len(q), -1)


@pytest.mark.parametrize("window", [None, 1, 130])
def test_causal_attention(device, window):
    op = Attention("", 48, Input("q", 48), Input("k", 16), Input("v", 16), 8, 8**-0.5, window)
    inputs = [tiny.make_random_array(x.label, 300, x.width) for x in op.operands]
    spans = [(max(row + 1 - (window or 300), 0), row + 1) for row in range(300)]
    assert_close(run_op(device, op, inputs), compute_naive_attention(*inputs, 8, spans))


def test_attention_whose_queries_are_its_keys(device):
    x = Input("x", 8)
    rows = tiny.make_random_array("x", 9, 8)
    expected = compute_naive_attention(rows, rows, rows, 8, [(0, row + 1) for row in range(9)])
    assert_close(run_op(device, Attention("", 8, x, x, x, 8, 8**-0.5), [rows], output_count=2), expected[-2:])


SPANS = SpanAttention("", 16, *(Input(name, 16) for name in "qkv"), Input("spans", 2), 8, 8**-0.5)


@pytest.mark.parametrize("output_count", [300, 7])
def test_span_attention(device, output_count):
    spans = np.int64([(0, 140)] * 140 + [(140, 144)] * 4 + [(row - 9, row + 1) for row in range(144, 300)])
    given = np.float32(spans)
    given[-4:], spans[-4:] = [(-5, 1e30), (7, 7), (np.nan, np.nan), (400, 2)], [(0, 300), (7, 8), (0, 1), (299, 300)]
    inputs = [tiny.make_random_array(name, 300, 16) for name in "qkv"]
    assert_close(
        run_op(device, SPANS, [*inputs, given], output_count),
        compute_naive_attention(*inputs, 8, spans)[-output_count:],
    )


def test_a_large_image_is_scored_in_blocks(device, monkeypatch):
    sizes, softmax = [], device.xp.softmax
    monkeypatch.setattr(device.xp, "score_values", 50_000)
    monkeypatch.setattr(device.xp, "softmax", lambda x: sizes.append(np.prod(x.shape)) or softmax(x))
    run_op(device, SPANS, [*(tiny.make_random_array(name, 1000, 16) for name in "qkv"), np.float32([[0, 1000]] * 1000)])
    assert max(sizes) <= 50_000 and sum(sizes) == 2 * 1000 * 1000


@pytest.mark.parametrize("function", ["silu", "gelu_tanh", "sigmoid", "gelu", "quick_gelu"])
def test_activations_from_tiny_to_huge(device, function):
    op, x = Activate("", 37, Input("x", 37), function), tiny.make_random_array("x", 5, 37)
    x *= np.float32([[0.01], [1], [5], [100], [1e6]])
    assert_close(run_op(device, op, [x]), reference.evaluate(op, {op.x: x}), 1e-6)


@pytest.mark.parametrize("taps", [1, 4])
@pytest.mark.parametrize("rate", [0, 0.05, 1e4])
@pytest.mark.parametrize("identical_keys", [False, True])
def test_the_chunked_delta_rule_matches_the_recurrent_form(device, taps, rate, identical_keys):
    """Identical keys with beta near 1 are the ill-conditioned case for the chunk's matrix inverse."""
    inputs = Input("x", 2 * 2 * 8 + 4 * 5), Input("step", 4), Input("write", 4)
    op = DeltaRule(
        "", 20, *inputs, tiny.make_random_array("taps", taps, 52), np.float32([rate, rate, rate / 100, 1]), 8
    )
    x, time_step, write = (tiny.make_random_array(value.label, 97, value.width) for value in inputs)
    if identical_keys:
        x[:, :32], write = x[0, :32], write + 20
    expected = reference.evaluate(op, dict(zip(inputs, (x, time_step, write), strict=True)))
    assert_close(run_op(device, op, [x, time_step, write]), expected)


def test_an_output_shares_no_memory_with_the_caller(device):
    x, rows = Input("x", 3), np.ones((2, 3), np.float32)
    twice = Add("", 3, x, x)
    same, doubled = run_program(device, Program.from_values([x], [twice], [x, twice]), {}, [rows], "float32")
    assert not np.shares_memory(same, rows) and (same == 1).all() and (doubled == 2).all()
