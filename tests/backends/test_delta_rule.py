"""The CPU executor's delta rule against the reference, and the validation of its recurrent state."""

import numpy as np
import pytest

import edgeinfer
from edgeinfer import _core
from edgeinfer.backends.cpu import CpuDevice
from edgeinfer.ir.program import DeltaRule, Input, Program
from support import tiny
from support.executors import (
    build_batch,
    get_first_output,
    run_program,
    run_reference,
)
from support.metrics import compute_max_row_error
from support.native import POOL, add_op


def build_delta_program(key_heads, heads, key_size, value_size, taps, rates=None):
    inputs = [Input("x", 2 * key_heads * key_size + heads * value_size), Input("step", heads), Input("write", heads)]
    rates = np.exp(tiny.make_random_array("rates", heads) - 2) if rates is None else np.float32(rates)
    op = DeltaRule(
        "", heads * value_size, *inputs, tiny.make_random_array("taps", taps, inputs[0].width), rates, key_size
    )
    return Program.from_values(inputs, [op], [op])


def make_inputs(program, *rows):
    return [tiny.make_random_array(value.label, *rows, value.width) for value in program.inputs.values()]


def compute_max_error(program, inputs):
    [actual], [expected] = run_program(CpuDevice(), program, {}, inputs, "int16"), run_reference(program, inputs)
    return compute_max_row_error(actual, expected)


@pytest.mark.usefixtures("selected_isa")
class TestValues:
    @pytest.mark.parametrize(
        ("rows", "sizes"),
        [(1, (2, 2, 128, 128, 4)), (70, (1, 3, 128, 128, 4)), (33, (3, 3, 7, 5, 1)), (65, (2, 4, 17, 81, 16))],
    )
    def test_any_sizes(self, rows, sizes):
        program = build_delta_program(*sizes)
        assert compute_max_error(program, make_inputs(program, rows)) < 1e-5

    def test_decays_from_none_to_total(self):
        program = build_delta_program(1, 6, 32, 32, 4, rates=[0, 1e-3, 0.3, 4, 30, 1e4])
        x, step, write = make_inputs(program, 300)
        step[::50], write[7::50] = 200, -200
        assert compute_max_error(program, [x, step, write]) < 1e-5

    def test_any_mix_of_sequences_and_chunks_is_bit_identical(self):
        program, length, random = (
            build_delta_program(2, 4, 24, 72, 4, rates=[0.01, 0.5, 3, 50]),
            150,
            np.random.default_rng(0),
        )
        inputs = make_inputs(program, 3, length)
        expected = np.array(
            [run_program(CpuDevice(), program, {}, [array[s] for array in inputs], "int16")[0] for s in range(3)]
        )
        executor, lengths = CpuDevice().create_executor(program, {}, 128, "int16"), [0, 0, 0]
        executor.reserve_blocks(0, 4)
        while min(lengths) < length:
            counts = [min(random.choice([0, 1, 2, 3, 40]), length - count) for count in lengths]
            sequences = random.permutation(np.repeat(np.arange(3, dtype=np.int32), counts))
            positions = np.empty_like(sequences)
            for sequence, count in enumerate(counts):
                positions[sequences == sequence] = lengths[sequence] + np.arange(count)
                lengths[sequence] += count
            if len(sequences):
                rows = [array[sequences, positions] for array in inputs]
                batch = build_batch(program, rows, sequences, positions, len(sequences), states=[3, 0, 2])
                actual = get_first_output(executor.run(batch))
                np.testing.assert_array_equal(actual, expected[sequences, positions])


class TestState:
    @pytest.fixture
    def step(self):
        program = build_delta_program(1, 2, 8, 8, 4)
        executor, inputs = CpuDevice().create_executor(program, {}, 8, "int16"), make_inputs(program, 8)
        executor.reserve_blocks(0, 2)

        def run(positions, sequences=None, states=(0,), poison=0):
            rows = [array[positions] + np.float32(poison) for array in inputs]
            sequences = sequences or [0] * len(positions)
            batch = build_batch(program, rows, sequences, positions, len(positions), states=states)
            return get_first_output(executor.run(batch))

        return run

    def test_position_zero_resets_the_state(self, step):
        expected = step([0, 1, 2])
        assert np.isnan(step([3, 4], poison=np.nan)).all()
        np.testing.assert_array_equal(step([0, 1, 2]), expected)

    @pytest.mark.parametrize(
        "call",
        [
            {"positions": [2]},
            {"positions": [4]},
            {"positions": [3, 3]},
            {"positions": [3, 0]},
            {"positions": [3], "states": [1]},
            {"positions": [3], "states": []},
            {"positions": [3], "states": [2]},
            {"positions": [3], "states": [-1]},
            {"positions": [3], "sequences": [1]},
            {"positions": [3], "sequences": [-1]},
            {"positions": [3, 0], "sequences": [0, 1], "states": [0, 0]},
        ],
    )
    def test_an_invalid_batch_is_rejected_and_preserves_the_state(self, step, call):
        expected = step([0, 1, 2, 3])[3:]
        step([0, 1, 2])
        with pytest.raises(ValueError, match=r"state|block"):
            step(**call)
        np.testing.assert_array_equal(step([3]), expected)


@pytest.mark.parametrize(
    "change",
    [
        {"x": 31},
        {"x": 16},
        {"x": 64},
        {"write": 3},
        {"rates": 1},
        {"taps": 0},
        {"taps": 33},
        {"taps": 17 * 32},
        {"key_size": 0},
        {"value_size": -8},
        {"key_size": 2**31 - 1},
    ],
)
def test_an_op_with_invalid_shapes_is_rejected(change):
    def build(x=32, write=2, taps=None, rates=2, key_size=8, value_size=8):
        program = _core.Program()
        arrays = np.ones(4 * x if taps is None else taps, np.float32), np.ones(rates, np.float32)
        operands = map(program.add_input, ("x", "time_step", "beta_logit"), (x, 2, write))
        add_op(program, DeltaRule, 2 * value_size, *operands, *arrays, key_size)
        return _core.CpuExecutor(program, _core.kernel_sets()[-1], POOL, 1, "int16")

    assert build().get_block_bytes(0) > 0
    with pytest.raises(ValueError):
        build(**change)


def test_interleaved_streams_keep_their_own_states(tmp_path):
    prompts = [tiny.make_prompt_ids(300), tiny.make_prompt_ids(9)[::-1]]
    options = {"max_new_tokens": 10, "temperature": 0, "ignore_eos": True}
    with edgeinfer.load(tiny.write_checkpoint(tmp_path, tiny.CONFIGS["qwen3.5"])) as model:
        expected = [model.generate(prompt, **options).tokens for prompt in prompts]
        rounds = list(zip(*(model.stream(prompt, **options) for prompt in prompts), strict=True))
    assert [[chunk.tokens[0] for chunk in chunks] for chunks in zip(*rounds, strict=True)] == expected
