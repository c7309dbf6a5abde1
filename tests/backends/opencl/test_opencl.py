"""The OpenCL executor against the reference and the CPU executor, with both CPU and GPU work-group sizes."""

import functools
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import edgeinfer
from edgeinfer._core import Format
from edgeinfer.backends.base import select_kv_cache_dtype
from edgeinfer.backends.cpu import CpuDevice
from edgeinfer.backends.opencl import device as opencl
from edgeinfer.backends.opencl import kernels as opencl_kernels
from edgeinfer.common.errors import DeviceError, NumericError
from edgeinfer.ir.program import (
    Activate,
    Attention,
    DeltaRule,
    Input,
    Linear,
    Norm,
    Program,
    Rope,
    SpanAttention,
    Weight,
)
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
from support.opencl_programs import (
    PAGE_GROUP,
    STATE_GROUP,
    build_all_ops_program,
    make_inputs,
    make_matrix,
    open_untested_device,
    upload_matrices,
)

try:
    TUNINGS = opencl_kernels.list_tunings(opencl._find_devices(opencl._get_library_path())[0])
except DeviceError as device_error:
    pytest.skip(str(device_error), allow_module_level=True)

PRECISIONS = ["float", "int8", "int4"]
open_cached_device = functools.cache(open_untested_device)


@pytest.fixture(scope="module", params=[*TUNINGS, opencl_kernels.Tuning(64)], ids=lambda t: f"{t.group}-{t.dot}")
def device(request):
    return open_cached_device(request.param)


def compute_op_error(device, op, kv_cache_dtype="float32", rows=5, **given):
    inputs = [given.get(value.label, tiny.make_random_array(value.label, rows, value.width)) for value in op.operands]
    program = build_program(op)
    return compute_max_row_error(
        run_program(device, program, {}, inputs, kv_cache_dtype)[0], run_reference(program, inputs)[0]
    )


@pytest.mark.parametrize("size", [3, 40, 239, 4097])
@pytest.mark.parametrize("runs", [1, 2])
@pytest.mark.parametrize("centered", [False, True])
def test_norm(device, size, runs, centered):
    bias, x = tiny.make_random_array("bias", size) if centered else None, tiny.make_random_array("x", 5, runs * size)
    op = Norm("", runs * size, Input("x", runs * size), tiny.make_random_array("gain", size), 1e-2, bias, centered)
    assert compute_op_error(device, op, x=x * 300 + 100) < 2e-6
    assert compute_op_error(device, op, x=x / 10) < 2e-6


@pytest.mark.parametrize(("head_size", "pairs"), [(2, 1), (64, 32), (80, 16), (96, 48), (50, 19)])
def test_rope(device, head_size, pairs):
    x, cos, sin = Input("x", 3 * head_size), Input("cos", pairs), Input("sin", pairs)
    assert compute_op_error(device, Rope("", x.width, x, cos, sin, head_size)) < 1e-6


@pytest.mark.parametrize("function", ["silu", "gelu_tanh", "sigmoid", "gelu", "quick_gelu"])
@pytest.mark.parametrize("gated", [False, True])
def test_activate(device, function, gated):
    op = Activate("", 37, Input("x", 37), function, Input("factor", 37) if gated else None)
    assert (
        compute_op_error(
            device, op, x=tiny.make_random_array("x", 5, 37) * np.float32([[0.01], [1], [5], [100], [1e6]])
        )
        < 1e-6
    )


# Keys and values have 16 bits in the int16 cache.
@pytest.mark.parametrize(("kv_cache_dtype", "limit"), [("float32", 3e-6), ("int16", 1e-4)])
@pytest.mark.parametrize(
    ("rows", "heads", "kv_heads", "size", "window", "cap"),
    [
        (1, 2, 2, 64, None, None),
        (5, 7, 1, 128, None, None),
        (239, 3, 1, 80, None, None),
        (513, 2, 1, 6, None, None),
        (70, 2, 2, 256, 1, None),
        (300, 1, 1, 96, 100, 2.0),
        (130, 1, 1, 16, 2**31 - 1, None),
        (3, 96, 1, 512, None, None),
    ],
)
def test_attention(device, kv_cache_dtype, limit, rows, heads, kv_heads, size, window, cap):
    q, k, v = Input("q", heads * size), Input("k", kv_heads * size), Input("v", kv_heads * size)
    assert (
        compute_op_error(device, Attention("", q.width, q, k, v, size, size**-0.5, window, cap), kv_cache_dtype, rows)
        < limit
    )


def test_scores_beyond_float16_stay_finite(device):
    op = Attention("", 128, Input("q", 128), Input("k", 128), Input("v", 128), 128, 128**-0.5)
    thirty = np.full((70, 128), 30, np.float32)
    assert compute_op_error(device, op, "int16", 70, q=thirty, k=thirty, v=-thirty) < 1e-4


def make_spans(*lengths):
    ends = np.cumsum(lengths)
    return np.float32(np.stack([ends - lengths, ends], axis=1).repeat(lengths, axis=0))


@pytest.mark.parametrize(
    "spans",
    [make_spans(239), make_spans(1, 3, 64, 70, 5), np.float32([[max(0, i - 9), min(150, i + 70)] for i in range(150)])],
    ids=["whole", "runs", "overlapping"],
)
def test_span_attention(device, spans):
    q, k, v = (Input(name, 2 * 40) for name in "qkv")
    op = SpanAttention("", 80, q, k, v, Input("spans", 2), 40, 0.2)
    assert compute_op_error(device, op, "float32", len(spans), spans=spans) < 3e-6


@pytest.mark.parametrize(
    ("key_heads", "heads", "key_size", "value_size", "taps"), [(1, 1, 1, 1, 1), (2, 4, 24, 40, 4), (1, 2, 128, 128, 16)]
)
def test_delta_rule(device, key_heads, heads, key_size, value_size, taps):
    x = Input("x", 2 * key_heads * key_size + heads * value_size)
    weights, rates = tiny.make_random_array("taps", taps, x.width), np.exp(tiny.make_random_array("rates", heads))
    op = DeltaRule("", heads * value_size, x, Input("step", heads), Input("write", heads), weights, rates, key_size)
    assert compute_op_error(device, op, rows=21) < 2e-5


@pytest.mark.parametrize("format", list(Format))
@pytest.mark.parametrize(("rows", "n", "k"), [(1, 1, 1), (3, 65, 239), (5, 17, 17_000), (67, 130, 513)])
def test_matmul_matches_the_cpu(device, format, rows, n, k):
    """Both quantize the input identically and sum integers exactly, so only the float epilogue differs."""
    weight, x = Weight("w", n, k, None), Input("x", k)
    op = Linear("", n, x, weight, tiny.make_random_array("bias", n))
    program, matrices, inputs = (
        Program.from_values([x], [op], [op]),
        {weight: make_matrix(weight, format)},
        [tiny.make_random_array("x", rows, k)],
    )
    [actual], [expected] = (
        run_program(each, program, upload_matrices(each, matrices), inputs, "int16") for each in (device, CpuDevice(1))
    )
    assert np.median(np.abs(actual - expected)) < 5e-6
    assert np.abs(actual - expected).max() < 5e-3  # an input that lies at a tie may round the other way


def test_matrices_of_any_kernel_set_upload_correctly(kernels):
    device, x = open_cached_device(TUNINGS[0]), Input("x", 130)
    for format in (Format.int8, Format.int4, Format.int8_planes):
        weight = Weight("w", 70, 130, None)
        op, matrix = Linear("", 70, x, weight), make_matrix(weight, format, kernels)
        inputs = [tiny.make_random_array("x", 1, 130)]  # a first token has a residual slot, so 15 bits
        [actual] = run_program(
            device, Program.from_values([x], [op], [op]), upload_matrices(device, {weight: matrix}), inputs, "int16"
        )
        assert compute_max_row_error(actual, inputs[0] @ kernels.dequantize(matrix, np.arange(70)).T) < 1e-4


SEQUENCE_LENGTH = 200


@pytest.fixture(scope="module", params=PRECISIONS)
def ragged(request, device):
    """An executor, a step function over two sequences with shuffled pages, and each one's logits from a plain run."""
    program, matrices = build_all_ops_program(request.param)
    kv_cache_dtype, device_weights = select_kv_cache_dtype(request.param), upload_matrices(device, matrices)
    inputs = [make_inputs(SEQUENCE_LENGTH, seed) for seed in "ab"]
    logits = np.array([run_program(device, program, device_weights, each, kv_cache_dtype)[0] for each in inputs])
    # Rounding to int8 occasionally amplifies a last-bit difference to a quantization step.
    expected = run_program(CpuDevice(1), program, matrices, inputs[0], kv_cache_dtype)[0]
    assert compute_max_row_error(logits[0], expected) < (1e-5 if kv_cache_dtype == "float32" else 0.05)
    executor, columns = (
        device.create_executor(program, device_weights, 240, kv_cache_dtype),
        [np.array(each) for each in zip(*inputs, strict=True)],
    )
    shuffled = np.random.default_rng(0).permutation(8).reshape(2, 4).astype(np.int32)
    reserve_cache(executor, program, 8, 2)

    def step(tokens, output_count, table=shuffled, poison=0):
        sequences, positions = np.array(tokens, np.int32).T
        rows = [each[sequences, positions] + np.float32(poison) for each in columns]
        result = executor.run(build_batch(program, rows, sequences, positions, output_count, table, [1, 0]))
        return get_first_output(result) if result.is_finite else None

    return executor, step, logits


@settings(settings.get_profile("quick"), max_examples=3)
@given(st.randoms(use_true_random=True))
def test_batching_and_chunking_are_bit_identical(ragged, random):
    _, step, logits = ragged
    lengths = [0, 0]
    while min(lengths) < SEQUENCE_LENGTH:
        tokens = []
        for sequence in random.sample([0, 1], 2):
            count = min(random.choice([0, 1, 1, 2, 3, 7, 17, 64, 120]), SEQUENCE_LENGTH - lengths[sequence])
            tokens += [(sequence, lengths[sequence] + row) for row in range(count)]
            lengths[sequence] += count
        if tokens:
            output_count = random.randint(0, len(tokens))
            sequences, positions = np.array(tokens)[len(tokens) - output_count :].T
            np.testing.assert_array_equal(step(tokens, output_count), logits[sequences, positions])


def test_pages_and_states_are_reusable_after_nan(ragged):
    _, step, logits = ragged
    assert step([(0, position) for position in range(128)], 1, poison=np.nan) is None
    for start, stop in [(0, 1), (1, 4), (4, 5), (5, 67), (67, 68)]:
        tokens = [(0, position) for position in range(start, stop)]
        np.testing.assert_array_equal(step(tokens, stop - start), logits[0, start:stop])


def test_pages_and_states_can_be_copied_and_survive_growth(ragged):
    executor, step, logits = ragged
    table = np.int32([[3, 5], [3, 5]])
    step([(0, position) for position in range(70)], 0, table)
    page, state = executor.read_block(PAGE_GROUP, 5), executor.read_block(STATE_GROUP, 1)
    step([(0, 70)], 0, table)
    with pytest.raises(ValueError, match="cannot rewind"):
        step([(0, 70)], 1, table)
    executor.reserve_blocks(PAGE_GROUP, 40)
    executor.reserve_blocks(STATE_GROUP, 5)
    executor.write_block(PAGE_GROUP, 39, page, 0)
    executor.write_block(STATE_GROUP, 1, state, 70)
    np.testing.assert_array_equal(step([(0, 70)], 1, np.int32([[3, 39], [0, 0]])), logits[0, 70:71])
    with pytest.raises(ValueError, match="not reserved"):
        step([(0, 0)], 1, np.int32([[40], [0]]))


def test_a_decode_step_uploads_its_row_and_waits_once(ragged):
    executor, step, _ = ragged
    step([(0, 0)], 0)
    before = executor.get_profile()
    step([(0, 1)], 1)
    after = executor.get_profile()
    assert (after.wait_count - before.wait_count, after.downloaded_bytes - before.downloaded_bytes) == (
        1,
        4 * (77 + 70),
    )
    assert after.uploaded_bytes - before.uploaded_bytes < 2048


@pytest.mark.parametrize("precision", PRECISIONS)
def test_an_images_result_does_not_depend_on_the_others(device, precision):
    program, matrices = build_all_ops_program(precision, spans=True)
    executor = device.create_executor(program, upload_matrices(device, matrices), 140, select_kv_cache_dtype(precision))

    def encode(rows, *lengths):
        inputs, count = [*(each[rows] for each in make_inputs(140)), make_spans(*lengths)], sum(lengths)
        return get_first_output(executor.run(build_batch(program, inputs, np.zeros(count), np.ones(count), count)))

    np.testing.assert_array_equal(encode(np.s_[:], 7, 100, 33)[7:107], encode(np.s_[7:107], 100))


def test_200_runs_of_239_rows_give_the_same_bits(device):
    program, matrices = build_all_ops_program("int8")
    executor, inputs = (
        device.create_executor(program, upload_matrices(device, matrices), 239, "int16"),
        make_inputs(239),
    )
    reserve_cache(executor, program, 4, 1)
    batch = build_batch(program, inputs, np.zeros(239), np.arange(239), 239, [[0, 1, 2, 3]], [0])
    # A CPU driver takes a group's work-items in a fixed order, so a GPU's shape has no more ways to differ there.
    runs = 200 if device.tuning in TUNINGS else 10
    assert len({get_first_output(executor.run(batch)).tobytes() for _ in range(runs)}) == 1


@pytest.mark.parametrize("precision", PRECISIONS)
def test_kernel_tunings_are_bit_identical(device, precision):
    program, matrices = build_all_ops_program(precision)
    actual, expected = (
        run_program(each, program, upload_matrices(each, matrices), make_inputs(70), select_kv_cache_dtype(precision))[
            0
        ]
        for each in (device, open_cached_device(TUNINGS[0]))
    )
    np.testing.assert_array_equal(actual, expected)


def test_a_long_step_is_interruptible_between_time_slices():
    device, weight, x = open_cached_device(TUNINGS[0]), Weight("w", 2048, 2048, None), Input("x", 2048)
    op, rows = Linear("", 2048, x, weight), np.tile(tiny.make_random_array("x", 100, 2048), (26, 1))
    program, device_weights = (
        Program.from_values([x], [op], [op]),
        upload_matrices(device, {weight: make_matrix(weight, Format.int8)}),
    )
    ones = np.ones(len(rows), np.int32)
    batch = build_batch(program, [rows], ones, ones, len(rows))

    executor = device.create_executor(program, device_weights, len(rows), "int16")
    actual = get_first_output(executor.run(batch))
    np.testing.assert_array_equal(actual, np.tile(actual[:100], (26, 1)))
    assert executor.get_profile().launch_count == 3

    def interrupt(*_):
        try:
            executor.get_profile()
        except ValueError:  # raised while a step is running
            raise KeyboardInterrupt from None

    executor, previous = (
        device.create_executor(program, device_weights, len(rows), "int16"),
        signal.signal(signal.SIGALRM, interrupt),
    )
    signal.setitimer(signal.ITIMER_REAL, 1e-3, 1e-3)
    try:
        with pytest.raises(KeyboardInterrupt):
            executor.run(batch)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert executor.get_profile().launch_count == 2
    np.testing.assert_array_equal(get_first_output(executor.run(batch)), actual)


def test_each_host_matrix_returns_its_own_pages():
    def get_resident_bytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    matrices = CpuDevice(1).kernels.allocate([(Format.float32, 2048, 2048)] * 2)
    matrices[0].set_rows(0, np.ones((2048, 4 * 2048), np.uint8))
    before = get_resident_bytes()
    del matrices[0]
    assert before - get_resident_bytes() > 15 << 20


def test_bench_measures_the_devices_own_bandwidth(tiny_llama):
    report = edgeinfer.bench(tiny_llama, device="opencl", prompt_tokens=4, new_tokens=2, threads=1)
    assert (report.device, report.prefill.ceiling, report.int8_macs_per_second) == ("opencl", None, None)
    assert report.decode.ceiling == report.bytes_per_second / report.weight_bytes


def test_threads_share_a_device_and_an_executor():
    device, (program, matrices) = open_cached_device(TUNINGS[0]), build_all_ops_program("int8", spans=True)
    device_weights = upload_matrices(device, matrices)
    executors = [device.create_executor(program, device_weights, 30, "int16") for _ in range(2)]

    def encode(index):
        inputs, ones = [*make_inputs(30, str(index)), make_spans(30)], np.ones(30, np.int32)
        return get_first_output(executors[index % 2].run(build_batch(program, inputs, ones, ones, 30)))

    with ThreadPoolExecutor(4) as threads:
        np.testing.assert_array_equal(list(threads.map(encode, range(24))), [encode(index) for index in range(24)])


@pytest.mark.parametrize("name", ["llama-biased", "qwen2-window", "qwen3.5", "phi", "gemma2"])
def test_architectures_match_the_cpu(get_checkpoint_directory, name):
    ids = tiny.make_prompt_ids(70)
    actual, expected = (
        edgeinfer.load(get_checkpoint_directory(name), weights="float", device=each, threads=1)
        for each in ("opencl", "cpu")
    )
    assert compute_max_row_error(actual.forward(ids).logits, expected.forward(ids).logits) < 1e-4


@pytest.mark.parametrize("name", ["opencl", "opencl:0"])
def test_a_model_reports_its_device_and_frees_its_memory(tiny_qwen2, name):
    """The int4 embedding table is tied to the LM head, so the host must keep its copy."""
    context = opencl.open_device("", CpuDevice(1)).context
    before, ids = context.used_bytes, tiny.make_prompt_ids(9)
    with edgeinfer.load(tiny_qwen2, weights="int4", device=name, threads=1) as model:
        assert model.generate(ids, max_new_tokens=3, ignore_eos=True).stats.devices == {"prefill": name, "decode": name}
        np.testing.assert_array_equal(model.embed(ids), edgeinfer.load(tiny_qwen2, weights="int4").embed(ids))
        assert context.used_bytes > before
    assert context.used_bytes <= before


def test_nan_in_a_weight_is_an_error_that_names_the_device(tmp_path):
    tensors = tiny.make_tensors(tiny.LLAMA)
    tensors["model.layers.0.self_attn.v_proj.weight"][3, 5] = np.nan
    model = edgeinfer.load(
        tiny.write_checkpoint(tmp_path, tiny.LLAMA, tensors), weights="float", device="opencl", threads=1
    )
    with pytest.raises(NumericError, match="opencl"):
        model.generate(tiny.make_prompt_ids(5))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_rejected_and_does_not_hang():
    device, x = open_cached_device(TUNINGS[0]), Input("x", 4)
    op = Activate("", 4, x, "silu")
    if (child := os.fork()) == 0:
        try:
            run_program(device, Program.from_values([x], [op], [op]), {}, [np.ones((1, 4), np.float32)], "int16")
        except DeviceError as device_error:
            os._exit("spawn" not in str(device_error))
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
