"""Valid and invalid random programs, batches and arrays. tests/sanitize runs them under the sanitizers.

FUZZ_EXAMPLES sets the number of seeds.
"""

import os
from collections import Counter
from contextlib import suppress
from functools import partial
from typing import get_args

import numpy as np
import pytest

from edgeinfer import _core
from edgeinfer._core import PAGE_SIZE, Format
from edgeinfer.backends.base import Batch
from edgeinfer.ir import program as ir
from support.native import POOL, add_op

SEEDS = range(int(os.environ.get("FUZZ_EXAMPLES", "60")))
SINGLE_THREAD_POOL = _core.Pool(1, [])
VALIDATION_ERRORS = (ValueError, TypeError)  # the second for a number that does not fit its C type
SIZES = [1, 2, 3, 7, 8, 15, 16, 17, 31, 33, 63, 64, 65, 96, 130]
INTEGERS = [-(2**31), -1, 0, 1, 513, 2**24 + 1, 2**31 - 1]
FLOATS = [np.nan, np.inf, -np.inf, 3e38, -3e38, 1e-44, 0.0, -1.0]
KV_CACHE_DTYPES = ["int16", "float32", "int8"]
FLOAT_FORMATS = {Format.float32: 4, Format.float16: 2, Format.bfloat16: 2}  # with their bytes


class RandomSource:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def draw_index(self, count):
        return int(self.random.integers(count))

    def pick(self, choices):
        return choices[self.draw_index(len(choices))]

    def maybe(self, value):
        return self.pick([None, value])

    def floats(self, *shape):
        return self.random.standard_normal(shape, np.float32)

    def bytes(self, *shape):
        return self.random.integers(256, size=shape, dtype=np.uint8)

    def corrupt(self, value):
        """Returns a mutation of `value`."""
        if isinstance(value, list) and value:
            index = self.draw_index(len(value))
            changed = self.pick([[self.corrupt(value[index])]] * 4 + [[], [value[index]] * 2])
            return [*value[:index], *changed, *value[index + 1 :]]
        if isinstance(value, np.ndarray):
            return self._corrupt_array(value)
        if isinstance(value, Format):
            return self.pick(list(Format))
        if isinstance(value, float):
            return self.pick(FLOATS)
        if isinstance(value, int):
            return self.pick([value - 1, value + 1, value // 2, 2 * value, self.pick(INTEGERS), self.pick(INTEGERS)])
        return self.pick([None, 0, self.floats(self.pick(SIZES))])

    def _corrupt_array(self, array):
        if array.size and self.draw_index(2):
            array = array.copy()
            for index in self.random.integers(array.size, size=self.pick([1, 1, 50])):
                array.flat[index] = np.array(self.corrupt(array.flat[index].item())).astype(array.dtype)
            return array
        unaligned = np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)
        slices = [array[1:].copy(), array[..., 1:].copy(), array[:0], array[..., :0], array[::-1]]
        return self.pick([*slices, np.concatenate([array, array]), array.T, array.ravel(), array[None], unaligned])

    def call_with_corrupt_argument(self, function, *arguments):
        """Calls `function` with one corrupted argument. Returns None if it raises a validation error."""
        arguments = list(arguments)
        index = self.draw_index(len(arguments))
        with np.errstate(all="ignore"):
            arguments[index] = self.corrupt(arguments[index])
        with suppress(*VALIDATION_ERRORS):
            return function(*arguments)


def make_stored_rows(source, matrix, rows, k):
    """Arguments for `set_rows`, with any codes."""
    if matrix.format in FLOAT_FORMATS:
        return [source.bytes(rows, k * FLOAT_FORMATS[matrix.format]) & 0xBB, None, None]  # each below 1
    blocks, is_int4 = -(-k // 64), matrix.format == Format.int4
    codes = source.bytes(rows, blocks * (32 if is_int4 else 64))
    return [codes, source.floats(rows) / 500, source.bytes(rows, blocks * is_int4)]


class RandomProgram:
    """With `corrupted`, each op is also tried with a corrupted argument, and is kept if the core accepts it."""

    def __init__(self, source, kernels, corrupted=False):
        self.source, self.kernels, self.corrupted = source, kernels, corrupted
        self.program, self.widths, self.inputs, self.ops = _core.Program(), {}, [], Counter()
        self.spans = set()
        self.cache_groups = []
        for _ in range(source.pick([1, 2, 4, 8])):
            last = source.pick(self.OPS)(self)
        if not source.draw_index(3):
            last = self.linear(n=source.pick([520, 1100]), format=Format.int8_planes)
        results = sorted(self.widths.keys() - {*self.inputs, last})
        self.outputs = [last, *(value for value in results if not source.draw_index(8))]
        for value in self.outputs:
            self.program.add_output(str(value), value)
        if corrupted:
            source.call_with_corrupt_argument(self.program.add_output, "duplicate", last)

    def value(self, width=None):
        """Returns a value of `width`: usually an existing one, and preferably the latest."""
        known = [value for value, own in self.widths.items() if width in (None, own)]
        if known and self.source.draw_index(6):
            return self.source.pick([known[-1], self.source.pick(known)])
        width = width or self.source.pick([*SIZES, 2100])
        return self.linear(width) if known or (self.widths and self.source.draw_index(2)) else self.input(width)

    def input(self, width):
        self.inputs.append(self.program.add_input(str(len(self.inputs)), width))
        self.widths[self.inputs[-1]] = width
        return self.inputs[-1]

    def append_op(self, op_type, width, *fields):
        value = add_op(self.program, op_type, width, *fields)
        spec = op_type("", width, *fields).cache_spec
        if spec and spec not in self.cache_groups:
            self.cache_groups.append(spec)
        return value

    def op(self, op_type, width, *fields):
        if self.corrupted:
            self.source.call_with_corrupt_argument(partial(self.append_op, op_type), width, *fields)
        value = self.append_op(op_type, width, *fields)
        self.widths[value] = width
        self.ops[op_type] += 1
        return value

    def linear(self, n=None, format=None, x=None):
        source = self.source
        x, n = self.value() if x is None else x, n or source.pick(SIZES)
        k = self.widths[x]
        [matrix] = self.kernels.allocate([(format or source.pick(list(Format)), n, k)])
        matrix.set_rows(0, *make_stored_rows(source, matrix, n, k))
        if matrix.format not in FLOAT_FORMATS and not source.draw_index(3):
            matrix.set_input_transform(source.floats(k), source.maybe(source.floats(k)))
        addend = source.pick([None, None, *(value for value, width in self.widths.items() if width == n)])
        return self.op(ir.Linear, n, x, matrix, source.maybe(source.floats(n)), addend)

    def gate(self):
        """Adds matmuls of one input, which the plan groups, and an activation that it may fuse."""
        x, n, format = self.value(), self.source.pick(SIZES), self.source.maybe(self.source.pick(list(Format)))
        matmuls = [self.linear(n, format, x) for _ in range(1 + self.source.draw_index(3))]
        function, factor = self.source.pick(get_args(ir.Function)), self.source.pick([None, *matmuls])
        return self.op(ir.Activate, n, self.source.pick(matmuls), function, factor)

    def activate(self):
        width = self.widths[x := self.value()]
        return self.op(
            ir.Activate, width, x, self.source.pick(get_args(ir.Function)), self.source.maybe(self.value(width))
        )

    def add(self):
        width = self.widths[x := self.value()]
        return self.op(ir.Add, width, x, self.value(width))

    def norm(self):
        source, size = self.source, self.source.pick(SIZES)
        width = size * source.pick([1, 1, 3])
        gain, bias = source.floats(2, size)
        return self.op(ir.Norm, width, self.value(width), gain, 1e-5, source.maybe(bias), bool(source.draw_index(2)))

    def head(self):
        return self.source.pick([*SIZES[1:], 511, 512])

    def rope(self):
        size = self.head()
        width, pairs = (
            size * self.source.pick([1, 3]),
            self.source.pick([size // 2, 1 + self.source.draw_index(size // 2)]),
        )
        return self.op(ir.Rope, width, self.value(width), self.value(pairs), self.value(pairs), size)

    def attention(self):
        source, size = self.source, self.source.pick([1, self.head(), self.head()])
        kv_width = size * source.pick([1, 2])
        width = kv_width * source.pick([1, 2, 3, 7, 49, 96] if size < 8 else [1, 2, 3])
        q, k, v = self.value(width), self.value(kv_width), self.value(kv_width)
        window, cap = source.pick([0, 0, 1, 9, 64, 300, 2**31 - 1]), source.pick([0.0, 2.0])
        return self.op(ir.Attention, width, q, k, v, size, 0.1, window, cap, source.maybe(source.floats(kv_width)))

    def span_attention(self):
        size = self.source.pick([1, self.head(), self.head()])
        width = size * self.source.pick([1, 2])
        q, k, v = (self.value(width) for _ in range(3))
        self.spans.add(spans := self.input(2))
        return self.op(ir.SpanAttention, width, q, k, v, spans, size, 0.1)

    def delta_rule(self):
        source = self.source
        key_size, value_size = source.random.permutation([self.head(), source.pick(SIZES[:9])]).tolist()
        key_heads = source.pick([1, 2])
        heads = key_heads * source.pick([1, 3])
        width = 2 * key_heads * key_size + heads * value_size
        operands = self.value(width), self.value(heads), self.value(heads)
        taps, rates = source.floats(source.pick([1, 2, 4, 16]), width), abs(source.floats(heads))
        return self.op(ir.DeltaRule, heads * value_size, *operands, taps, rates, key_size)

    OPS = (linear, gate, activate, add, norm, rope, attention, span_attention, delta_rule)


def run_batch(executor, inputs, *fields):
    """Takes `inputs` as a list, so that `RandomSource.corrupt` can alter it, and returns the outputs as one."""
    outputs, is_finite = executor.run(Batch({str(index): array for index, array in enumerate(inputs)}, *fields))
    return list(outputs.values()), is_finite


class BatchGenerator:
    """Generates batches that mix three sequences at random, with a shuffled block table."""

    COLUMNS = 20

    def __init__(self, random_program, max_rows):
        self.random_program, self.source, self.max_rows = random_program, random_program.source, max_rows
        self.table = self.source.random.permutation(3 * self.COLUMNS).astype(np.int32).reshape(3, -1)
        self.states = self.source.random.permutation(3).astype(np.int32)[:, None]
        self.block_tables = [
            self.states if spec.kind is ir.CacheKind.RECURRENT else self.table for spec in random_program.cache_groups
        ]
        self.lengths = [0, *(self.source.pick([0, 63, 255, 256, 511, 600]) for _ in range(2))]

    def executor(self, pool, kv_cache_dtype):
        executor = _core.CpuExecutor(
            self.random_program.program, self.random_program.kernels, pool, self.max_rows, kv_cache_dtype
        )
        for group, table in enumerate(self.block_tables):
            executor.reserve_blocks(group, table.size)
            if table is self.states:
                zeros = np.zeros(executor.get_block_bytes(group), np.uint8)
                for state, length in zip(self.states[:, 0], self.lengths, strict=True):
                    executor.write_block(group, state, zeros, length)
        return executor

    def draw(self):
        """Returns the arguments for `run_batch` after its executor."""
        source, random_program = self.source, self.random_program
        rows = min(source.pick([1, 2, 8, source.pick(SIZES), self.max_rows]), self.max_rows)
        sequences = source.random.integers(3, size=rows, dtype=np.int32)
        sequences = source.pick([sequences, np.sort(sequences), np.full_like(sequences, sequences[0])])
        positions = np.empty_like(sequences)
        for sequence, length in enumerate(self.lengths):
            own = sequences == sequence
            positions[own] = np.arange(own.sum()) + (length if length + rows <= self.COLUMNS * PAGE_SIZE else 0)
        inputs = [source.floats(rows, random_program.widths[value]) for value in random_program.inputs]
        for value, array in zip(random_program.inputs, inputs, strict=True):
            if value in random_program.spans:
                array[:] = source.pick([(0, rows), array * rows, array[0] * rows])
        output_count = source.pick([0, 1, rows, rows, source.draw_index(rows + 1)])
        return [inputs, sequences, positions, self.block_tables, output_count, source.pick([0, 1, 2])]

    def run(self, executor, step):
        try:
            result = run_batch(executor, *step)
        except ValueError as error:
            if "needs output_count=token_count" not in str(error):
                raise
            step[4] = len(step[1])
            result = run_batch(executor, *step)
        for sequence, position in zip(step[1], step[2], strict=True):
            self.lengths[sequence] = int(position) + 1
        return result


def test_valid_batches_are_bit_identical_for_any_thread_count(kernels):
    compared = Counter()
    for seed in SEEDS:
        random_program = RandomProgram(source := RandomSource(seed), kernels)
        batches, kv_cache_dtype = (
            BatchGenerator(random_program, source.pick([1, 8, 17, 17, 70, 70, 70, 260])),
            source.pick(KV_CACHE_DTYPES),
        )
        one, many = batches.executor(SINGLE_THREAD_POOL, kv_cache_dtype), batches.executor(POOL, kv_cache_dtype)
        for _ in range(3):
            step = batches.draw()
            (expected, finite), (actual, also_finite) = batches.run(one, step), batches.run(many, step)
            assert [each.shape for each in actual] == [
                (step[4], random_program.widths[value]) for value in random_program.outputs
            ], seed
            assert finite == also_finite == all(np.isfinite(each).all() for each in actual), seed
            if finite:
                assert all(map(np.array_equal, actual, expected)), seed
                compared += random_program.ops
    assert len(compared) == 8


def test_corrupted_programs_and_batches_run_or_are_rejected(kernels):
    rejected = Counter()
    for seed in SEEDS:
        random_program = RandomProgram(source := RandomSource([seed, 1]), kernels, corrupted=True)
        batches = BatchGenerator(random_program, source.pick([1, 8, 17, 70]))
        source.call_with_corrupt_argument(
            _core.CpuExecutor, random_program.program, kernels, POOL, batches.max_rows, "int16"
        )
        try:
            # Tokens with the same cache slot would race.
            executor = batches.executor(
                SINGLE_THREAD_POOL if random_program.ops[ir.Attention] else POOL, source.pick(KV_CACHE_DTYPES)
            )
        except ValueError as error:
            assert "group is too large" in str(error), seed
            continue
        for _ in range(8):
            rejected[source.call_with_corrupt_argument(partial(run_batch, executor), *batches.draw()) is None] += 1
            group = source.draw_index(len(random_program.cache_groups) or 1)
            data = source.bytes(executor.get_block_bytes(group) if random_program.cache_groups else 0)
            source.call_with_corrupt_argument(executor.read_block, group, source.draw_index(3))
            source.call_with_corrupt_argument(
                executor.write_block, group, source.draw_index(3), data, batches.lengths[0]
            )
            source.call_with_corrupt_argument(
                executor.copy_block, group, source.draw_index(3), source.draw_index(3), batches.lengths[0]
            )
            source.call_with_corrupt_argument(executor.reserve_blocks, group, source.draw_index(9))
    assert min(rejected[True], rejected[False]) > len(SEEDS)


def test_matrices_accept_or_reject_any_rows(kernels):
    for seed in SEEDS:
        source = RandomSource(seed)
        n, k, format = source.pick(SIZES), source.pick(SIZES), source.pick(list(Format))
        source.call_with_corrupt_argument(_core.Matrix.bytes, format, n, k)
        source.call_with_corrupt_argument(lambda *shape: kernels.allocate([shape]), format, n, k)
        [matrix] = kernels.allocate([(format, n, k)])
        first, source_format = source.draw_index(n), source.pick(list(FLOAT_FORMATS))
        weights, transform = (
            source.bytes(n - first, k * FLOAT_FORMATS[source_format]),
            [source.floats(k), source.floats(k)],
        )
        rows = make_stored_rows(source, matrix, n - first, k)
        for _ in range(6):
            source.call_with_corrupt_argument(matrix.set_rows, first, *rows)
            source.call_with_corrupt_argument(matrix.set_input_transform, *transform)
            source.call_with_corrupt_argument(kernels.measure_columns, weights, source_format)
            source.call_with_corrupt_argument(kernels.quantize, weights, source_format, format, *transform)
            source.call_with_corrupt_argument(kernels.dequantize, matrix, source.random.integers(n, size=3))
        if format not in FLOAT_FORMATS:
            matrix.set_rows(first, *kernels.quantize(weights, source_format, format, *transform))
            assert kernels.dequantize(matrix, np.arange(first, n)).shape == (n - first, k)


@pytest.mark.parametrize("axis", [0, 1])
def test_any_filter_gives_its_sums_or_is_rejected(axis):
    for seed in SEEDS:
        source = RandomSource(seed)
        pixels = source.bytes(source.pick([0, *SIZES[:10]]), source.pick([0, *SIZES[:13]]), 3)
        outputs, taps = source.pick([0, *SIZES[:10]]), source.draw_index(min(pixels.shape[axis], 9) + 1)
        starts = source.random.integers(pixels.shape[axis] - taps + 1, size=outputs, dtype=np.int32)
        weights = source.random.integers(-(2**18), 2**19, (outputs, taps), np.int32)
        windows = np.moveaxis(pixels, axis, 0)[starts[:, None] + np.arange(taps)]
        expected = (np.einsum("ot,otxc->oxc", weights, windows) + 2**21 >> 22).clip(0, 255)
        assert np.array_equal(_core.filter_pixels(pixels, axis, starts, weights), np.moveaxis(expected, 0, axis)), seed
        for _ in range(4):
            source.call_with_corrupt_argument(_core.filter_pixels, pixels, axis, starts, weights)
