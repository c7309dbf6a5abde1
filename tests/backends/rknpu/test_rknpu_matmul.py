"""The NPU's results are bit-identical to the CPU's, for any shape and row count. These tests use the fake library."""

import os
import re
import resource
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import edgeinfer
from edgeinfer import _core
from edgeinfer._core import Format
from edgeinfer.backends.base import Batch
from edgeinfer.ir.program import Activate
from support import REPOSITORY_ROOT, native, tiny, tiny_vision
from support.equivalent_models import write_as_chatglm

VENDOR_VECTORS = REPOSITORY_ROOT.parent / "shared/rknpu/layout_vectors.npz"
GREEDY = {"temperature": 0, "ignore_eos": True, "speculate": False}
CORE_COUNTS = {"rk3588": 3, "rk3576": 2}
BEST_KERNELS = _core.kernel_sets()[-1]


def attach_npu(fake_npu, executor, min_rows, kernels=BEST_KERNELS):
    path = os.fsencode(fake_npu.path)  # also the lock path
    _core.rknpu.Npu(kernels, path, path, "", 16, 600, allow_cpu_fallback=False).attach_executor(executor, min_rows)


def run_step(executor, rows, new_sequence_count=0):
    """The first `new_sequence_count` rows have position 0, so each also takes a residual row."""
    positions = (np.arange(len(rows)) >= new_sequence_count).astype(np.int32)
    (output,) = executor.run(Batch({"x": rows}, np.zeros_like(positions), positions, [], len(rows))).outputs.values()
    return output


def make_random_matrix(kernels, format, n, k, random):
    bound = 8 if format == Format.int4 else 128
    codes = random.integers(-bound, bound, (n, k), np.int8)
    return native.integer_matrix(kernels, format, codes, random.integers(0, 16, (n, k // 32), np.int8))


def create_random_executor(n, k, max_batch_tokens=256):
    matrix, _ = make_random_matrix(BEST_KERNELS, Format.int8, n, k, np.random.default_rng(0))
    return native.create_matmul_executor(BEST_KERNELS, [matrix], max_batch_tokens)


def make_random_rows(row_count, k):
    return np.random.default_rng(row_count).standard_normal((row_count, k), np.float32)


def test_layouts_follow_their_formulas():
    random = np.random.default_rng(0)
    m, k, n = 7, 160, 64
    a = random.integers(-128, 128, (m, k), np.int8)
    b = random.integers(-128, 128, (n, k), np.int8)
    c = np.arange(m * n, dtype=np.int32)
    native_a, native_b, sums = _core.rknpu.convert_layouts(a, b, c)
    np.testing.assert_array_equal(native_a, a.reshape(m, k // 16, 16).transpose(1, 0, 2).ravel())
    np.testing.assert_array_equal(native_b, b.reshape(n // 32, 32, k // 32, 32).transpose(0, 2, 1, 3).ravel())
    np.testing.assert_array_equal(sums, c.reshape(n // 4, m, 4).transpose(1, 0, 2).reshape(m, n))


@pytest.mark.skipif(not VENDOR_VECTORS.exists(), reason="the vectors are not part of the project")
def test_layouts_match_the_vendor_demo():
    expected = np.load(VENDOR_VECTORS)
    b = np.ascontiguousarray(expected["i8_B"].T)
    actual = _core.rknpu.convert_layouts(expected["i8_A"], b, expected["i8_C_native"])
    for array, name in zip(actual, ("i8_A_native", "i8_B_native", "i8_C"), strict=True):
        np.testing.assert_array_equal(array, expected[name])


@settings(max_examples=6, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(1, 300), st.integers(1, 9), st.integers(5, 140), st.sampled_from([Format.int8, Format.int4]))
@example(65, 129, 7, Format.int8)  # k-slices of unequal size
@example(33, 1, 47, Format.int8)  # with the checksum row, these fill the first row bucket, and then exceed it
@example(33, 1, 48, Format.int8)
@example(33, 1, 131, Format.int8)  # likewise for one chunk
@example(33, 1, 132, Format.int8)
def test_integer_sums_are_exact(fake_npu, chip, kernels, n, block_count, m, format):
    """Steps of fewer than `m` rows run on the CPU, which at int8 reads the weights in the NPU's layout."""
    random = np.random.default_rng(n)
    k = 64 * block_count
    matrix, weights = make_random_matrix(kernels, format, n, k, random)
    codes = random.integers(-127, 128, (m, k))
    codes[:, 0] = 127  # makes each row's scale exactly 1
    rows = native.hadamard(codes).astype(np.float32)
    expected = (codes @ weights.T.astype(np.int64)).astype(np.float32)
    executor = native.create_matmul_executor(kernels, [matrix], 256)
    attach_npu(fake_npu, executor, m, kernels)
    for row_count in (m, 1, 2, 3, 4, min(m - 1, 11)):
        np.testing.assert_array_equal(run_step(executor, rows[:row_count]), expected[:row_count])
        assert executor.device == ("rknpu" if row_count == m else "cpu")
    fake_npu.read_counters()


def test_int8_extremes_do_not_saturate(fake_npu, kernels):
    matrix, _ = native.integer_matrix(kernels, Format.int8, np.full((3, 1024), -128))
    executor = native.create_matmul_executor(kernels, [matrix], 256)
    rows = native.hadamard(np.full((2, 1024), -127)).astype(np.float32)
    attach_npu(fake_npu, executor, 2, kernels)
    for row_count in (1, 2):
        assert (run_step(executor, rows[:row_count]) == 1024 * 127 * 128).all()


@pytest.mark.parametrize(("row_count", "new_sequence_count"), [(256, 7), (256, 66), (256, 256), (1100, 1)])
def test_long_steps_and_many_new_sequences(fake_npu, row_count, new_sequence_count):
    executor = create_random_executor(70, 64, row_count)
    rows = make_random_rows(row_count, 64)
    expected = run_step(executor, rows, new_sequence_count)
    attach_npu(fake_npu, executor, 32)
    np.testing.assert_array_equal(run_step(executor, rows, new_sequence_count), expected)
    assert executor.device == "rknpu"


@pytest.mark.parametrize(("n", "k"), [(192, 16384), (1536, 11264)])
def test_partial_sums_of_more_jobs_than_output_buffers(fake_npu, chip, n, k):
    executor = create_random_executor(n, k)
    rows = make_random_rows(200, k)
    steps = [(rows[:40], 0), (rows, 200)]  # one chunk, and four
    expected = [run_step(executor, *step) for step in steps]
    attach_npu(fake_npu, executor, 32)
    for step, expected_output in zip(steps, expected, strict=True):
        fake_npu.read_counters()
        np.testing.assert_array_equal(run_step(executor, *step), expected_output)
    assert sum(fake_npu.read_counters()["runs"]) > 18


def test_a_wide_gated_matmul_runs_in_several_rounds(fake_npu, chip):
    """The CPU then applies the epilogue to one round while the NPU computes the next."""
    random = np.random.default_rng(0)
    program = _core.Program()
    x = program.add_input("x", 64)
    matrices = (make_random_matrix(BEST_KERNELS, Format.int8, 3100, 64, random)[0] for _ in range(2))
    gate, up = (native.add_linear(program, x, matrix) for matrix in matrices)
    program.add_output("y", native.add_op(program, Activate, 3100, gate, "silu", up))
    executor = _core.CpuExecutor(program, BEST_KERNELS, native.POOL, 40, "int16")
    rows = make_random_rows(40, 64) / 500
    expected = run_step(executor, rows, 1)
    attach_npu(fake_npu, executor, 32)
    fake_npu.read_counters()
    np.testing.assert_array_equal(run_step(executor, rows, 1), expected)
    assert min(fake_npu.read_counters()["runs"][: CORE_COUNTS[chip]]) >= 2


def test_weights_are_streamed_about_once_and_never_flushed_in_a_step(fake_npu):
    n, k = 1536, 8960  # the down projection of Qwen2.5-1.5B
    executor = create_random_executor(n, k)
    attach_npu(fake_npu, executor, 32)
    for row_count in (128, 40):
        fake_npu.read_counters()
        run_step(executor, make_random_rows(row_count, k), 1)
        counters = fake_npu.read_counters()
        assert counters["weight_bytes"] <= 1.15 * n * k
        assert counters["synced_bytes"] == counters["input_bytes"] + counters["output_bytes"] <= 0.7 * n * k
        assert len(set(counters["runs"])) == 1


@pytest.mark.parametrize(
    ("name", "weights"), [("qwen2", "int8"), ("qwen2", "int4"), ("phi", "int8"), ("qwen3.5", "int8")]
)
def test_model_output_is_bit_identical_to_the_cpu(fake_npu, chip, tmp_path, name, weights):
    directory = tiny.write_checkpoint(tmp_path, tiny.CONFIGS[name], tokenizer=False)
    ids = tiny.make_prompt_ids(45)
    with edgeinfer.load(directory, weights=weights, device="cpu", threads=1) as model:
        expected_logits = model.forward(ids).logits
        expected = model.generate(ids[1:], max_new_tokens=4, logprobs=1, **GREEDY)
    with edgeinfer.load(directory, weights=weights, device="rknpu", threads=2) as model:
        fake_npu.read_counters()
        np.testing.assert_array_equal(model.forward(ids).logits, expected_logits)
        actual = model.generate(ids[1:], max_new_tokens=4, logprobs=1, **GREEDY)
    assert (actual.tokens, actual.logprobs) == (expected.tokens, expected.logprobs)
    assert actual.stats.devices == {"prefill": "rknpu", "decode": "cpu"}
    counters = fake_npu.read_counters()
    assert np.count_nonzero(counters["runs"]) == CORE_COUNTS[chip]
    assert (counters["contexts"], counters["buffers"]) == (0, 0)


@pytest.mark.parametrize("name", ["smolvlm", "qwen2.5-vl"])
def test_image_encoding_is_bit_identical_to_the_cpu(fake_npu, tmp_path, name):
    directory = tiny_vision.write_checkpoint(tmp_path, name)
    prompt = tiny_vision.make_messages(tiny_vision.IMAGES[0])
    completions = {}
    for device in ("cpu", "rknpu"):
        with edgeinfer.load(directory, device=device, threads=1) as model:
            completions[device] = model.generate(prompt, max_new_tokens=2, logprobs=3, **GREEDY)
    assert completions["rknpu"].logprobs == completions["cpu"].logprobs
    assert completions["rknpu"].stats.devices["vision"] == "rknpu"


def test_any_prompt_length_runs_on_one_loaded_model(fake_npu, chip, tmp_path):
    directory = write_as_chatglm(tmp_path, tiny.make_tensors(tiny.PHI3))
    cpu, npu = (edgeinfer.load(directory, device=device, context=1024, threads=1) for device in ("cpu", "rknpu"))
    with cpu, npu:
        for token_count in (1, 20, 44, 257, 1000):
            prompt = tiny.make_random_array(str(token_count), token_count, tiny.HIDDEN_SIZE)
            expected, actual = (model.generate(prompt, max_new_tokens=2, logprobs=3, **GREEDY) for model in (cpu, npu))
            assert actual.logprobs == expected.logprobs
            assert actual.stats.devices["prefill"] == ("rknpu" if token_count >= 32 else "cpu")


def test_min_rows_is_configurable(fake_npu, tiny_qwen2, monkeypatch):
    monkeypatch.setenv("EDGEINFER_RKNN_MIN_ROWS", "1")
    with edgeinfer.load(tiny_qwen2, device="rknpu") as model:
        assert model.generate([5], max_new_tokens=2, **GREEDY).stats.devices == {"prefill": "rknpu", "decode": "rknpu"}
    monkeypatch.setenv("EDGEINFER_RKNN_MIN_ROWS", "many")
    with pytest.raises(edgeinfer.Error, match="EDGEINFER_RKNN_MIN_ROWS is 'many'"):
        edgeinfer.load(tiny_qwen2, device="rknpu")


def test_prompts_create_no_context_or_buffer_and_flush_no_weights(fake_npu, tiny_qwen2):
    with edgeinfer.load(tiny_qwen2, device="rknpu") as model:
        for token_count in (40, 200):
            fake_npu.read_counters()
            model.forward(tiny.make_prompt_ids(token_count))
            counters = fake_npu.read_counters()
            assert counters["creations"] == counters["allocations"] == 0
            assert 0 < counters["synced_bytes"] == counters["input_bytes"] + counters["output_bytes"]


def test_a_prompt_streams_the_weights_once_per_128_tokens(fake_npu, tiny_qwen2):
    with edgeinfer.load(tiny_qwen2, device="rknpu") as model:
        streamed_bytes = {}
        for token_count in (128, 270, 300, 400):
            fake_npu.read_counters()
            model.forward(tiny.make_prompt_ids(token_count))
            streamed_bytes[token_count] = fake_npu.read_counters()["weight_bytes"]
    assert [size / streamed_bytes[128] for size in streamed_bytes.values()] == [1, 3, 3, 4]


def test_a_model_spans_domains(fake_npu, chip, tmp_path):
    directory = tiny.write_checkpoint(tmp_path, tiny.QWEN2 | {"num_hidden_layers": 5}, tokenizer=False)
    fake_npu.shrink_domains()
    cpu, npu = (edgeinfer.load(directory, device=device, threads=1) for device in ("cpu", "rknpu"))
    with cpu, npu:
        for token_count in (40, 250, 100):
            fake_npu.read_counters()
            ids = tiny.make_prompt_ids(2 * token_count)[token_count:]
            np.testing.assert_array_equal(npu.forward(ids).logits, cpu.forward(ids).logits)
            assert 3 <= fake_npu.read_counters()["domains"] <= 6


def test_a_low_soft_descriptor_limit_is_raised(fake_npu, tiny_qwen2):
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(list(Path("/proc/self/fd").iterdir())) + 20, hard_limit))
    try:
        with edgeinfer.load(tiny_qwen2, device="rknpu") as model:
            assert model.generate(tiny.make_prompt_ids(40), max_new_tokens=1).stats.devices["prefill"] == "rknpu"
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft_limit, hard_limit))
    assert fake_npu.read_counters()["peak_descriptors"] > 20


def read_resident_bytes():
    return int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def test_int8_weights_are_stored_once(fake_npu):
    n, k = 4096, 8192
    [matrix] = BEST_KERNELS.allocate([(Format.int8, n, k)])
    codes = np.random.default_rng(0).integers(0, 256, (64, k), np.uint8)
    for first_row in range(0, n, 64):
        matrix.set_rows(first_row, codes, np.ones(64, np.float32), np.empty((64, 0), np.uint8))
    executor = native.create_matmul_executor(BEST_KERNELS, [matrix], 1)
    expected = BEST_KERNELS.dequantize(matrix, [0, 99, n - 1])
    resident_bytes = read_resident_bytes()
    attach_npu(fake_npu, executor, 32)
    io_buffer_bytes = fake_npu.read_counters()["peak_bytes"] - n * k
    assert io_buffer_bytes > 0
    assert read_resident_bytes() - resident_bytes - io_buffer_bytes < n * k / 4
    np.testing.assert_array_equal(BEST_KERNELS.dequantize(matrix, [0, 99, n - 1]), expected)


def test_two_models_share_the_npu_from_two_threads(fake_npu, tiny_qwen2, tiny_llama):
    ids = tiny.make_prompt_ids(40)
    directories = (tiny_qwen2, tiny_llama)
    fake_npu.shrink_domains()
    first = edgeinfer.load(tiny_qwen2, device="rknpu", threads=1)
    fake_npu.shrink_domains(extra_bytes=200_000)  # for the second self-test
    second = edgeinfer.load(tiny_llama, device="rknpu", threads=1)
    with first, second, ThreadPoolExecutor(2) as threads:
        fake_npu.read_counters()
        results = list(threads.map(lambda model: [model.forward(ids).logits for _ in range(4)], (first, second)))
    assert fake_npu.read_counters()["domains"] > 2
    for directory, logits in zip(directories, results, strict=True):
        with edgeinfer.load(directory, device="cpu") as model:
            np.testing.assert_array_equal(logits, [model.forward(ids).logits] * 4)


def test_verify_runs_each_matmul_on_the_npu_and_keeps_no_copy(fake_npu, tiny_qwen2):
    with edgeinfer.load(tiny_qwen2, device="rknpu") as model:
        fake_npu.read_counters()
        model.forward(tiny.make_prompt_ids(40))
        shard_count = sum(fake_npu.read_counters()["runs"])
        assert edgeinfer.verify(tiny.make_prompt_ids(40), model).ok
        model.engine.device.close()  # frees everything except the weights
        counters = fake_npu.read_counters()
        assert sum(counters["runs"]) > 2 * shard_count
        assert counters["buffers"] == shard_count
