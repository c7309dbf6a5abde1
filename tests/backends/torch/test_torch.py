"""PyTorch-specific behavior. test_interpreter.py tests the batches and the ops."""

import sys
from contextlib import contextmanager, nullcontext
from importlib.util import find_spec
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import edgeinfer
from edgeinfer import backends as devices
from edgeinfer.backends.cpu import CpuDevice
from edgeinfer.common import hardware
from edgeinfer.common.errors import DeviceError, NumericError, OutOfMemoryError
from support import tiny
from support.executors import build_batch, reserve_cache
from support.metrics import compute_max_row_error

IDS = tiny.make_prompt_ids(70)
GREEDY = {"temperature": 0, "ignore_eos": True, "max_new_tokens": 4}
# The ops that a vendor port must provide. Each is real-valued, and exists in PyTorch 1.9.
OPS = """
    add add_ alias bmm cat clone copy_ detach div empty exp expand fill_ gelu lift_fresh mean mm mul neg scalar_tensor
    select sigmoid silu slice softplus sqrt sub sum t tanh transpose unsqueeze view zeros _softmax _to_copy _unsafe_view
    contiguous matmul reshape softmax swapaxes to
"""
CPU_OPS = "linear mkldnn_linear to_dense to_mkldnn _to_dense"


@pytest.fixture
def torch():
    if not find_spec("torch"):
        pytest.skip("PyTorch is not installed")
    return devices.select_device("torch:cpu", CpuDevice(1))._torch


@pytest.fixture(scope="module")
def get_directory(tmp_path_factory):
    return lambda name: tiny.write_checkpoint(tmp_path_factory.getbasetemp() / f"torch-{name}", tiny.CONFIGS[name])


def load_model(directory, device="torch:cpu", weights="float", threads=1):
    return edgeinfer.load(directory, weights=weights, device=device, threads=threads)


@contextmanager
def record_ops(torch):
    """Records each op that PyTorch dispatches, with the device and dtype of its tensors."""
    dispatch = pytest.importorskip("torch.utils._python_dispatch", reason="this PyTorch cannot list its ops")
    if not hasattr(dispatch, "TorchDispatchMode"):
        pytest.skip("this PyTorch cannot list its ops")
    calls = []

    class OpRecorder(dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            flat = [array for arg in (*args, result) for array in (arg if isinstance(arg, list) else [arg])]
            tensors = [(x.device.type, x.dtype) for x in flat if isinstance(x, torch.Tensor)]
            calls.append((op.overloadpacket.__name__, tensors))
            return result

    with OpRecorder():
        yield calls


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_each_architecture_matches_the_cpu_in_float(torch, get_directory, name):
    with load_model(get_directory(name)) as model, load_model(get_directory(name), "cpu") as cpu:
        assert (
            compute_max_row_error(model.forward(IDS).logits, cpu.forward(IDS).logits) < 2e-5
        )  # float32 sums in another order
        result = model.generate(IDS, **GREEDY)
        assert result.tokens == cpu.generate(IDS, **GREEDY).tokens
        assert result.stats.devices == {"prefill": "torch:cpu", "decode": "torch:cpu"}


@pytest.mark.parametrize("name", ["qwen3.5", "gemma2", "phi", "llama3"])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_only_pytorch_1_9_ops_run_and_no_tensor_is_complex_or_bfloat16(torch, get_directory, monkeypatch, name, dtype):
    monkeypatch.setenv("EDGEINFER_TORCH_DTYPE", dtype)
    with record_ops(torch) as calls, load_model(get_directory(name), threads=2) as model:  # the checkpoint is bfloat16
        model.generate(IDS, **GREEDY)
    assert {op for op, _ in calls} <= {*OPS.split(), *CPU_OPS.split()}
    assert {kind for _, tensors in calls for _, kind in tensors} == {torch.float32, getattr(torch, dtype)}


@pytest.mark.parametrize("name", ["qwen3.5", "gemma2", "phi"])
@pytest.mark.parametrize("weights", ["float", "int4"])
def test_no_activation_is_copied_to_the_host(torch, get_directory, name, weights):
    """The meta device has no values, so a step that completes on it has read none."""
    with record_ops(torch) as calls, load_model(get_directory(name), "torch:meta", weights) as model:
        decoder, executor = model.engine.decoder, model.engine.runner.executor
        executor.xp.download = lambda x: np.zeros(x.shape, np.float32)
        reserve_cache(executor, decoder.program, 2, 1)
        calls.clear()
        for positions in (np.arange(70, dtype=np.int32), np.int32([70])):
            inputs = decoder.build_inputs(model.embed(positions).rows, decoder.compute_rope_inputs(positions, 70))
            executor.run(build_batch(decoder.program, inputs, 0 * positions, positions, 1, [[1, 0]], [0]))
    assert {op for op, _ in calls} <= set(OPS.split())
    host_ops = [op for op, tensors in calls if "cpu" in dict(tensors)]
    assert len(calls) > 200 and set(host_ops) == {"empty", "_to_copy"}
    assert all(tensors[-1][0] == "meta" for op, tensors in calls if op == "_to_copy")
    # Only the inputs and a few masks are uploaded: no weights, norm gains or cached keys.
    assert host_ops.count("_to_copy") <= 2 * len(inputs) + 12


def test_the_meta_device_reports_that_it_has_no_values(torch, tiny_llama):
    with (
        record_ops(torch),
        load_model(tiny_llama, "torch:meta") as model,
        pytest.raises(DeviceError, match="no values"),
    ):
        model.forward(IDS)


@pytest.mark.parametrize("name", ["qwen2-window", "qwen3.5"])
def test_batches_shared_prefixes_and_saved_sessions(torch, get_directory, tmp_path, name):
    prompts = [IDS, [*IDS[:66], 5, 6], IDS[:3]]
    with load_model(get_directory(name), weights=None) as model, load_model(get_directory(name), "cpu") as cpu:
        assert model.engine.precision == "float"
        expected = [cpu.generate(prompt, **GREEDY).tokens for prompt in prompts]
        for _ in range(2):  # the second time from the cache
            assert [result.tokens for result in model.generate_batch(prompts, **GREEDY)] == expected
        session = model.session()
        session.forward(IDS[:66])
        session.save(tmp_path / "session")
        logits = model.session(tmp_path / "session").forward(IDS[66:]).logits
        assert compute_max_row_error(logits, cpu.forward(IDS).logits[66:]) < 2e-5


def test_float_weights_never_exist_on_the_host(torch, tiny_llama):
    with load_model(tiny_llama) as model:
        weights = model.engine.decoder.program.weights
        assert set(model.engine.device.upload_weights(weights, "float", load=pytest.fail)) == set(weights)


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_quantized_and_packed_weights_match_the_cpu(torch, tiny_qwen2, tmp_path, weights):
    """The CPU also rounds its activations to 8 bits."""
    edgeinfer.pack(tiny_qwen2, tmp_path / "packed", weights=weights)
    with load_model(tiny_qwen2, weights=weights) as model, load_model(tiny_qwen2, "cpu", weights) as cpu:
        logits = model.forward(IDS).logits
        assert compute_max_row_error(logits, cpu.forward(IDS).logits) < 0.05
    with load_model(tmp_path / "packed", weights=weights) as packed:
        np.testing.assert_array_equal(packed.forward(IDS).logits, logits)


def create_matmul(torch, weights, use_float16, shard_count=1):
    from edgeinfer.backends.torch.arrays import DeviceMatrix, TorchArrays

    xp = TorchArrays(torch.device("cpu"))
    multiply = DeviceMatrix(xp, *weights.shape, lambda start, stop: weights[start:stop], use_float16, shard_count)
    return lambda x: xp.download(multiply(xp.upload(x)))


@pytest.mark.parametrize("shard_count", [1, 2, 7])
@pytest.mark.parametrize("rows", [1, 3, 32, 33])
@pytest.mark.parametrize("onednn", [False, True])
def test_each_matmul_path(torch, shard_count, rows, onednn, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", onednn)
    monkeypatch.setattr("edgeinfer.backends.torch.arrays._CHUNK_VALUE_COUNT", 100)
    weights, x = tiny.make_random_array("w", 5, 40), tiny.make_random_array("x", rows, 40)
    assert compute_max_row_error(create_matmul(torch, weights, False, shard_count)(x), np.float64(x) @ weights.T) < 1e-6


class TestFloat16:
    @pytest.fixture(autouse=True)
    def select_float16(self, torch, monkeypatch):
        """Skips only if PyTorch itself has no float16 matmul on the CPU. A failure of our self-test is an error."""
        identity = torch.eye(2, dtype=torch.float16)
        try:
            torch.mm(identity, identity)
        except RuntimeError as error:
            pytest.skip(f"PyTorch {torch.__version__} has no float16 matmul on the CPU: {error}")
        monkeypatch.setenv("EDGEINFER_TORCH_DTYPE", "float16")
        devices.select_device("torch:cpu", CpuDevice(1))

    @pytest.mark.parametrize("size", [1e-12, 1, 30, 1e12])
    def test_a_matmul_neither_overflows_nor_underflows(self, torch, size):
        """Equal weights and inputs maximize each sum. float16 rounds both operands and the result by 2^-11."""
        weights = np.float32([[size] * 4096, tiny.make_random_array("w", 4096) * size, [0] * 4096])
        x = np.float32([[30] * 4096, [1e-9] * 4096, [1e9] * 4096, [3e5] + [1] * 4095, [0] * 4096])
        bound = np.linalg.norm(np.float64(x), axis=1)[:, None] * np.linalg.norm(np.float64(weights), axis=1)
        assert (np.abs(create_matmul(torch, weights, True)(x) - np.float64(x) @ weights.T) <= 3 * 2**-11 * bound).all()

    def test_bfloat16_weights_are_held_exactly_beyond_the_range_of_float16(self, torch):
        weights = (tiny.make_random_array("w", 3, 64) * np.float32([[1e-9], [1], [1e9]])).astype(ml_dtypes.bfloat16)
        np.testing.assert_array_equal(create_matmul(torch, weights, True)(np.eye(64)).T, weights.astype(np.float32))

    @pytest.mark.filterwarnings("ignore::edgeinfer.EmbeddingsWarning")
    def test_huge_key_biases_and_embeddings(self, tmp_path):
        """Both exceed float16's range. The tolerance is its rounding error, amplified by two layers."""
        tensors = tiny.make_tensors(tiny.QWEN2)
        for name in tensors:
            if name.endswith("k_proj.bias"):
                tensors[name][11::12] = 1e5
        directory, rows = (
            tiny.write_checkpoint(tmp_path, tiny.QWEN2 | {"rope_theta": 1e12}, tensors),
            tiny.make_random_array("x", 70, tiny.HIDDEN_SIZE),
        )
        rows[5:40] *= 1e5
        with load_model(directory) as model, load_model(directory, "cpu") as cpu:
            assert compute_max_row_error(model.forward(rows).logits, cpu.forward(rows).logits) < 0.02


def test_the_thread_count_is_set_for_a_step_and_restored(torch, tiny_llama, monkeypatch):
    before, seen = torch.get_num_threads(), set()
    torch.set_num_threads(3)
    try:
        with load_model(tiny_llama, threads=1) as model:
            monkeypatch.setattr(model.engine.device.xp, "silu", lambda x: seen.add(torch.get_num_threads()) or x)
            model.generate(IDS, **GREEDY)
        assert (seen, torch.get_num_threads()) == ({1}, 3)
    finally:
        torch.set_num_threads(before)


def test_the_callers_default_dtype_has_no_effect(torch, tiny_llama):
    with load_model(tiny_llama) as model:
        expected = model.forward(IDS).logits
    torch.set_default_dtype(torch.float64)
    try:
        with load_model(tiny_llama) as model:
            np.testing.assert_array_equal(model.forward(IDS).logits, expected)
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_nan_weight_is_an_error_that_names_the_device(torch, tmp_path):
    tensors = tiny.make_tensors(tiny.LLAMA)
    tensors["model.layers.0.mlp.up_proj.weight"][3, 5] = np.nan
    with (
        load_model(tiny.write_checkpoint(tmp_path, tiny.LLAMA, tensors)) as model,
        pytest.raises(NumericError, match="torch:cpu"),
    ):
        model.generate(IDS)


class TestErrors:
    @pytest.mark.parametrize("name", ["torch", "torch:", "torch:../x", "torch:a.b", "torch:cuda:-1", "torch:cpu:999"])
    def test_a_malformed_name(self, name):
        with pytest.raises(DeviceError, match="names no PyTorch device; use one like torch:cpu"):
            devices.select_device(name, CpuDevice(1))

    def test_no_pytorch(self, monkeypatch):
        monkeypatch.setitem(sys.modules, "torch", None)
        with pytest.raises(DeviceError, match=r"needs PyTorch, which is not installed.*pip install torch"):
            devices.select_device("torch:cpu", CpuDevice(1))

    @pytest.mark.parametrize(("name", "hint"), [("nonesuch", r"plugin \(torch_nonesuch\)"), ("cuda:99", "driver")])
    def test_no_such_device(self, torch, name, hint):
        with pytest.raises(DeviceError, match=f"torch:{name}.*{hint}") as error_info:
            devices.select_device(f"torch:{name}", CpuDevice(1))
        assert "\n" not in str(error_info.value)

    @pytest.mark.parametrize("source", ["raise OSError('libdriver.so is missing')", "import libdriver"])
    def test_a_broken_plugin(self, torch, tmp_path, monkeypatch, source):
        (tmp_path / "torch_broken.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        with pytest.raises(DeviceError, match=r"needs torch_broken, which fails to import: .*libdriver"):
            devices.select_device("torch:broken:1", CpuDevice(1))

    def test_a_device_that_fails_the_self_test(self, torch, monkeypatch):
        monkeypatch.setattr(torch, "mm", lambda a, b: a @ b * 0)
        with pytest.raises(DeviceError, match="a test matmul gave an incorrect result"):
            devices.select_device("torch:cpu", CpuDevice(1))

    def test_an_unknown_dtype(self, torch, monkeypatch):
        monkeypatch.setenv("EDGEINFER_TORCH_DTYPE", "bfloat16")
        with pytest.raises(DeviceError, match="float32 or float16"):
            devices.select_device("torch:cpu", CpuDevice(1))

    def test_weights_that_do_not_fit(self, torch, tiny_llama, monkeypatch):
        with load_model(tiny_llama) as model:
            monkeypatch.setattr(hardware, "get_available_memory", lambda: 1000)
            with pytest.raises(OutOfMemoryError, match=r"MiB in float32; set EDGEINFER_TORCH_DTYPE=float16"):
                model.engine.device.upload_weights(model.engine.decoder.program.weights, "float", None)

    def test_faults_in_a_step_leave_the_model_working(self, torch, get_directory, monkeypatch):
        def raise_not_implemented(x):
            raise NotImplementedError("Could not run 'aten::silu' with this backend. This could be\nbecause")

        with load_model(get_directory("qwen3.5")) as model:
            expected = model.generate(IDS, **GREEDY).tokens
            for fault, kind, message in [
                (lambda x: torch.empty(1 << 60), OutOfMemoryError, "torch:cpu ran out of memory for a batch"),
                (raise_not_implemented, DeviceError, "Could not run 'aten::silu' with this backend; use"),
            ]:
                with monkeypatch.context() as patch, pytest.raises(kind, match=message):
                    patch.setattr(model.engine.device.xp, "silu", fault)
                    model.generate(IDS[::-1], **GREEDY)
                assert model.generate(IDS, **GREEDY).tokens == expected


def test_a_plugin_is_imported_by_name_and_queried_for_its_memory(torch, tmp_path, monkeypatch):
    """The fake plugin registers a device name, as a port does, and maps it to the CPU."""
    (tmp_path / "torch_port.py").write_text("import torch; torch.port.register()")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torch_port", raising=False)
    real, emptied, selected = torch.device, [], []
    port = SimpleNamespace(
        register=lambda: monkeypatch.setattr(torch, "device", lambda name: real(name.replace("port", "cpu"))),
        get_device_properties=lambda device: SimpleNamespace(total_memory=1000),
        device=lambda index: nullcontext(selected.append(index)),
        memory_allocated=lambda device: 300,
        empty_cache=lambda: emptied.append(True),
    )
    monkeypatch.setattr(torch, "port", port, raising=False)
    device = devices.select_device("torch:port:1", CpuDevice(1))
    assert (device.name, device.get_free_bytes()) == ("torch:port:1", 700)
    port.mem_get_info, port.memory_reserved = lambda device: (50, 1000), lambda device: 400
    assert device.get_free_bytes() == 150
    device.close()
    assert emptied and selected == [1]
