"""Tests each kernel set's matmuls against exact integer sums, and its quantizer against the formats' error bounds."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edgeinfer import _core
from edgeinfer._core import Format
from edgeinfer.ir.program import Activate, Linear
from support.native import (
    POOL,
    add_linear,
    add_op,
    create_matmul_executor,
    hadamard,
    integer_matrix,
    multiply,
    run_rows,
)

QUANTIZED_FORMATS = [Format.int8, Format.int4, Format.int8_planes]
DTYPES = {Format.float32: np.float32, Format.float16: np.float16, Format.bfloat16: ml_dtypes.bfloat16}


def assert_exact_matmul(kernels, format, inputs, codes, indices):
    """Uses inputs whose rotation is integers with a maximum of 127, which quantize losslessly with a scale of 1."""
    inputs[:, 0] = np.where(inputs[:, 0] < 0, -127, 127)
    matrix, weights = integer_matrix(kernels, format, codes, indices)
    np.testing.assert_array_equal(multiply(kernels, matrix, hadamard(inputs)), (inputs @ weights.T).astype(np.float32))


def assert_exact_random_matmul(kernels, format, m, n, k, seed=0):
    random = np.random.default_rng(seed)
    codes = random.integers(*((-8, 8) if format == Format.int4 else (-127, 128)), (n, k))
    assert_exact_matmul(
        kernels, format, random.integers(-127, 128, (m, k)), codes, random.integers(0, 16, (n, k // 32))
    )


@pytest.mark.parametrize("format", QUANTIZED_FORMATS, ids=lambda format: format.name)
class TestIntegerSums:
    def test_row_counts_up_to_several_tiles(self, kernels, format):
        for m in [*range(1, 28), 49]:
            assert_exact_random_matmul(kernels, format, m, 70, 128)

    def test_strip_and_panel_boundaries(self, kernels, format):
        for n in (1, 3, 4, 15, 16, 17, 63, 64, 65, 129):
            assert_exact_random_matmul(kernels, format, 7, n, 64)

    @pytest.mark.parametrize("m", [1, 9, 26])
    def test_depths_beyond_one_k_block(self, kernels, format, m):
        for k in (2048, 2112, 4160):
            assert_exact_random_matmul(kernels, format, m, 17, k)

    @pytest.mark.parametrize("m", [2, 26])
    def test_extreme_values_neither_saturate_nor_overflow(self, kernels, format, m):
        k = 18944  # the largest K of a 7B model
        extremes = [-8, 7] if format == Format.int4 else [-127, 127]
        codes = np.array([np.resize(run, k) for run in (extremes[:1], extremes[1:], extremes, extremes[::-1])] * 2)
        indices = np.array([7, 15]).repeat(4)[:, None].repeat(k // 32, axis=1)
        inputs = np.array([np.resize([[127], [-127], [127, -127]][row % 3], k) for row in range(m)])
        assert_exact_matmul(kernels, format, inputs, codes, indices)

    @pytest.mark.parametrize("m", [1, 30])
    def test_inputs_parallel_to_the_weights(self, kernels, format, m):
        """Uses values at which a sum of eight products is near int16 overflow. Each run has one nonzero weight row."""
        random, k = np.random.default_rng(m), 4160
        for magnitude in (40, 64, 65, 127):
            signs = np.resize([1, -1], k) * random.choice([-1, 1], k // 2).repeat(2)  # no pair saturates
            codes = (
                (np.arange(70)[:, None] == np.arange(k) // 16 % 70)
                * signs
                * (7 if format == Format.int4 else magnitude)
            )
            magnitudes = (4096 // magnitude + np.arange(m) // 2 - m // 4) * np.resize([1, -1], m)
            assert_exact_matmul(kernels, format, magnitudes[:, None] * signs, codes, np.full((70, k // 32), 7))

    @pytest.mark.parametrize("first", [0, 2, 80, 82, 112])
    def test_large_weights_in_one_half_run(self, kernels, format, first):
        signs, magnitudes = np.resize([1, -1], 128), np.ones(128, int)
        magnitudes[first + np.array([0, 1, 4, 5, 8, 9, 12, 13])] = 7 if format == Format.int4 else 127
        codes, inputs = np.tile(signs * magnitudes, (70, 1)), np.tile(63 * signs, (8, 1))
        assert_exact_matmul(kernels, format, inputs, codes, np.full((70, 4), 7))

    def test_input_pairs_near_the_saturation_bound(self, kernels, format):
        magnitudes = np.array([(first, total - first) for total in (127, 128, 129, 130) for first in (3, 64, 127)])
        inputs = np.zeros((2 * len(magnitudes), 128), int)
        inputs[:, 64:66] = inputs[:, 98:100] = np.concatenate([magnitudes, -magnitudes])
        extremes = [-8, 7] if format == Format.int4 else [-128, 127]
        for rows in (inputs, inputs[:1], inputs[-1:]):
            assert_exact_matmul(
                kernels, format, rows, np.array(extremes)[:, None].repeat(128, axis=1), np.full((2, 4), 7)
            )

    @settings(max_examples=15)
    @given(st.integers(1, 40), st.integers(1, 150), st.integers(1, 6), st.integers(0, 2**32))
    def test_random_shapes(self, kernels, format, m, n, blocks, seed):
        assert_exact_random_matmul(kernels, format, m, n, 64 * blocks, seed)


def test_input_limits_follow_weight_updates_after_executor_creation(kernels):
    signs = np.resize([1, -1], (64, 128))
    matrix, _ = integer_matrix(kernels, Format.int8, signs)
    inputs = 63 * signs[:8]
    inputs[:, 0] = 127
    executor = create_matmul_executor(kernels, [matrix], 8)
    matrix.set_rows(0, (127 * signs).astype(np.uint8), np.ones(64, np.float32), np.empty((64, 0), np.uint8))
    np.testing.assert_array_equal(run_rows(executor, hadamard(inputs))[0], inputs @ (127 * signs).T)


def test_matrices_that_share_an_input_are_all_exact(kernels):
    random = np.random.default_rng(0)
    inputs = np.resize([63, -63], (50, 128)) + random.integers(-9, 9, (50, 128))
    inputs[:, 0] = 127
    matrices, expected = [], []
    for format, magnitude in [(Format.int8, 1), (Format.int8, 127), (Format.int4, 7), (Format.int8, 2)]:
        matrix, weights = integer_matrix(
            kernels, format, np.resize([magnitude, -magnitude], (100, 128)), np.full((100, 4), 7)
        )
        matrices.append(matrix)
        expected.append(inputs @ weights.T)
    np.testing.assert_array_equal(run_rows(create_matmul_executor(kernels, matrices, 50), hadamard(inputs)), expected)


@pytest.mark.parametrize("format", DTYPES, ids=lambda format: format.name)
@pytest.mark.parametrize("shape", [(1, 1, 1), (5, 17, 33), (13, 130, 100)])
def test_float_matmul_of_small_integers_is_exact(kernels, format, shape):
    m, n, k = shape
    random = np.random.default_rng(0)
    weights, inputs = random.integers(-99, 99, (n, k)), random.integers(-99, 99, (m, k))
    [matrix] = kernels.allocate([(format, n, k)])
    matrix.set_rows(0, weights.astype(DTYPES[format]).view(np.uint8))
    np.testing.assert_array_equal(multiply(kernels, matrix, inputs), inputs @ weights.T)


@pytest.mark.parametrize("format", DTYPES)
@pytest.mark.parametrize(("n", "k"), [(1, 1), (7, 3), (8, 64), (9, 77), (17, 577)])
def test_column_moments_are_exact_on_small_integers(kernels, format, n, k):
    weights = np.random.default_rng(0).integers(-99, 99, (n, k))
    moments = kernels.measure_columns(weights.astype(DTYPES[format]).view(np.uint8), format)
    np.testing.assert_array_equal(moments, [weights.sum(0), (weights**2).sum(0)])


def test_every_float16_is_read_exactly(kernels):
    values = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    sums, _ = kernels.measure_columns(values[None].view(np.uint8), Format.float16)
    np.testing.assert_array_equal(sums, values.astype(np.float32))


def create_quantized_matrix(kernels, format, weights, smoothing_scales, center=None):
    [matrix] = kernels.allocate([(format, *weights.shape)])
    matrix.set_input_transform(smoothing_scales, center)
    matrix.set_rows(0, *kernels.quantize(weights.view(np.uint8), Format.float32, format, smoothing_scales, center))
    return matrix


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


# For Gaussian values, 8 bits over 4 standard deviations leave an error of 4 / 127 / sqrt(12), under 1%. The best fixed
# 4-bit grid leaves 9.7% (Max, 1960), which the per-group scale search must improve on.
@pytest.mark.parametrize(
    ("format", "max_error"), [(Format.int8, 0.01), (Format.int8_planes, 0.01), (Format.int4, 0.09)]
)
def test_quantized_weights_are_within_the_error_bound(kernels, format, max_error):
    random = np.random.default_rng(0)
    smoothing_scales = (random.uniform(0.1, 10, 1000) * random.choice([-1, 1], 1000)).astype(np.float32)
    center = random.normal(size=1000).astype(np.float32)
    deviations = random.normal(size=(40, 1000)).astype(np.float32) * smoothing_scales
    matrix = create_quantized_matrix(kernels, format, deviations + center, smoothing_scales, center)
    dequantized = kernels.dequantize(matrix, np.arange(40))
    assert (
        compute_relative_error((dequantized - center) / smoothing_scales, deviations / smoothing_scales).mean()
        < max_error
    )
    inputs = random.normal(size=(3, 1000)) / smoothing_scales
    assert compute_relative_error(multiply(kernels, matrix, inputs), inputs @ dequantized.T).max() < 0.012


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("fused_op", ["none", "addend", "silu", "gated_silu", "gelu_tanh"])
def test_epilogue_is_identical_in_full_and_partial_panels(kernels, fused_op, has_bias):
    """Arm has specialized epilogues for full panels. Outputs 64 to 126 repeat outputs 0 to 62 in a partial panel."""
    random = np.random.default_rng(0)
    repeated = np.arange(127) % 64
    weights, up_weights = random.normal(size=(2, 64, 127)).astype(np.float32)[:, repeated]
    bias = random.normal(size=64).astype(np.float32)[repeated] if has_bias else None
    row_magnitudes = np.array([1, 1e-3, 0.1, 1, 10, 1e6, 0])[:, None]
    inputs = random.normal(size=(7, 64))[:, repeated] * row_magnitudes
    matrix, up_matrix = (
        create_quantized_matrix(kernels, Format.int8, np.ascontiguousarray(values), np.ones(127, np.float32))
        for values in (weights, up_weights)
    )
    program = _core.Program()
    x = program.add_input("x", 127)
    y = add_op(program, Linear, 127, x, matrix, bias, x if fused_op == "addend" else None)
    if fused_op not in ("none", "addend"):
        factor = add_linear(program, x, up_matrix) if fused_op == "gated_silu" else None
        y = add_op(program, Activate, 127, y, fused_op.removeprefix("gated_"), factor)
    program.add_output("y", y)

    [outputs] = run_rows(_core.CpuExecutor(program, kernels, POOL, 7, "int16"), inputs, first_position=0)

    assert np.isfinite(outputs).all()
    np.testing.assert_array_equal(outputs[:, :63], outputs[:, 64:])


def test_relative_error_is_independent_of_input_magnitude(kernels):
    random = np.random.default_rng(0)
    weights = random.normal(size=(64, 200)).astype(np.float32)
    inputs = random.normal(size=(6, 200)) * np.array([1e-12, 1e-3, 1, 100, 1e12, 0])[:, None]
    inputs[3, 7] = 1e5
    outputs = multiply(
        kernels, create_quantized_matrix(kernels, Format.int8, weights, np.ones(200, np.float32)), inputs
    )
    assert compute_relative_error(outputs[:5], inputs[:5] @ weights.T).max() < 0.02
    assert not outputs[5].any()


def test_nan_smoothing_scale_propagates_to_outputs(kernels):
    matrix, _ = integer_matrix(kernels, Format.int8, np.ones((3, 64), int))
    matrix.set_input_transform(np.full(64, np.nan, np.float32), None)
    assert np.isnan(multiply(kernels, matrix, np.ones((1, 64)))).all()


def test_position_zero_is_quantized_to_15_bits(kernels):
    random = np.random.default_rng(0)
    matrix, weights = integer_matrix(kernels, Format.int8, random.integers(-127, 128, (64, 128)))
    inputs = random.normal(size=(8, 128))
    errors = compute_relative_error(multiply(kernels, matrix, inputs, first_position=0), hadamard(inputs) @ weights.T)
    assert errors[0] < 1e-4 < errors[1:].min()


@pytest.mark.parametrize("top", [1, 5, 16])
@pytest.mark.parametrize("m", [1, 3])
def test_top_k_pruning_keeps_the_largest_outputs_exact(kernels, top, m):
    random = np.random.default_rng(top)
    matrix, _ = integer_matrix(
        kernels, Format.int8_planes, random.normal(0, 32, (40_000, 64)).clip(-127, 127).astype(int)
    )
    inputs = random.normal(size=(m, 64))
    exact, pruned = (multiply(kernels, matrix, inputs, top=count) for count in (0, top))
    assert (pruned != exact).any()
    np.testing.assert_array_equal(np.argsort(-pruned, stable=True)[:, :top], np.argsort(-exact, stable=True)[:, :top])
    np.testing.assert_array_equal(np.sort(pruned)[:, -top:], np.sort(exact)[:, -top:])
