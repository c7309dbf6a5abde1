"""Error handling in loading and execution. After each error, the model's results equal a new model's."""

import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

import edgeinfer
from edgeinfer.backends.base import Batch
from edgeinfer.common import errors, hardware
from support import tiny, tiny_vision
from support.metrics import compute_max_row_error

IDS = tiny.make_prompt_ids(9)
PRECISIONS = ["float", "int8", "int4"]


def compute_logits(directory, **options):
    with edgeinfer.load(directory, **options) as model:
        return model.forward(IDS).logits


def write_altered(tmp_path, config=tiny.LLAMA, without=(), **changes):
    tensors = {name: values for name, values in tiny.make_tensors(config).items() if name not in without}
    return tiny.write_checkpoint(tmp_path / "altered", config | changes, tensors)


@pytest.mark.parametrize("weights", PRECISIONS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_stored_type_of_equal_values_changes_nothing(tmp_path, tiny_llama, dtype, weights):
    tensors = {name: values.astype(dtype) for name, values in tiny.make_tensors(tiny.LLAMA).items()}
    wide = tiny.write_checkpoint(tmp_path, tiny.LLAMA, tensors)
    np.testing.assert_array_equal(compute_logits(wide, weights=weights), compute_logits(tiny_llama, weights=weights))


@pytest.mark.parametrize("weights", PRECISIONS)
def test_a_tied_model_may_store_only_its_head(tmp_path, tiny_qwen2, weights):
    tensors = tiny.make_tensors(tiny.QWEN2)
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    directory = tiny.write_checkpoint(tmp_path, tiny.QWEN2, tensors)
    np.testing.assert_array_equal(
        compute_logits(directory, weights=weights), compute_logits(tiny_qwen2, weights=weights)
    )


def test_a_stored_head_that_differs_in_one_row_is_used(tmp_path, tiny_qwen2):
    tensors = tiny.make_tensors(tiny.QWEN2)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].copy()
    tensors["lm_head.weight"][301] *= 2
    expected = compute_logits(tiny_qwen2, weights="float")
    expected[:, 301] *= 2
    np.testing.assert_array_equal(
        compute_logits(tiny.write_checkpoint(tmp_path, tiny.QWEN2, tensors), weights="float"), expected
    )


@pytest.mark.parametrize("weights", PRECISIONS)
def test_the_number_of_threads_does_not_affect_results(tmp_path, monkeypatch, tiny_qwen2, weights):
    monkeypatch.setenv("EDGEINFER_CACHE", str(tmp_path / "one"))
    one = compute_logits(tiny_qwen2, weights=weights, threads=1)
    monkeypatch.setenv("EDGEINFER_CACHE", str(tmp_path / "many"))
    np.testing.assert_array_equal(compute_logits(tiny_qwen2, weights=weights, threads=64), one)


def test_large_image_embeddings_do_not_reduce_other_tokens_precision(tiny_llama):
    rows = tiny.make_random_array("rows", 105, tiny.HIDDEN_SIZE)
    rows[20:84] *= 100
    rows[20:84, 5] = 1000
    exact, quantized = (edgeinfer.load(tiny_llama, weights=w).forward(rows).logits for w in ("float", "int8"))
    assert compute_max_row_error(quantized, exact) < 0.04


def test_missing_tensors_are_all_named(tmp_path):
    missing = ["model.layers.1.self_attn.q_proj.weight", "model.norm.weight", "lm_head.weight"]
    with pytest.raises(errors.CheckpointError, match=", ".join(missing)):
        edgeinfer.load(write_altered(tmp_path, without=missing))


def test_a_tied_model_needs_one_of_its_matrices(tmp_path):
    with pytest.raises(errors.CheckpointError, match=r"lacks model\.embed_tokens\.weight"):
        edgeinfer.load(write_altered(tmp_path, tiny.QWEN2, without=["model.embed_tokens.weight"]))


def test_extra_tensors_get_one_line(tmp_path, tiny_llama, caplog):
    extras = {f"vpm.{index}": np.zeros(3, np.float32) for index in range(50)}
    directory = tiny.write_checkpoint(tmp_path, tiny.LLAMA, tiny.make_tensors(tiny.LLAMA) | extras)
    np.testing.assert_array_equal(compute_logits(directory), compute_logits(tiny_llama))
    assert caplog.messages == [f"{directory}: ignoring vpm.0, vpm.1 and 48 more tensors"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "'mamba' is not supported"),
        ({"intermediate_size": 100}, r"gate_proj\.weight has shape \(136, 96\).*\(100, 96\)"),
        ({"num_key_value_heads": 3}, "num_key_value_heads is 3"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000"),
        ({"hidden_act": "relu6"}, "'relu6' is not supported"),
        ({"rope_scaling": {"rope_type": "spiral"}}, "'spiral' is not supported"),
        ({"rope_scaling": {"rope_type": "linear"}}, "factor is missing"),
    ],
)
def test_settings_that_are_unsupported(tmp_path, changes, message):
    with pytest.raises(edgeinfer.Error, match=message):
        edgeinfer.load(write_altered(tmp_path, **changes))


@pytest.mark.parametrize(
    "option",
    [{"weights": "int3"}, {"weights": 8}, {"device": "cuda"}, {"threads": 0}, {"threads": 1.5}, {"context": -1}],
)
def test_load_options_are_checked(tiny_llama, option):
    with pytest.raises(edgeinfer.Error, match=str(*option.values())):
        edgeinfer.load(tiny_llama, **option)


@pytest.mark.parametrize("weights", PRECISIONS)
def test_a_nan_weight_is_an_error_and_never_text(tmp_path, weights):
    tensors = tiny.make_tensors(tiny.LLAMA)
    tensors["model.layers.0.mlp.up_proj.weight"][3, 4] = np.nan
    with pytest.raises(edgeinfer.Error, match=r"cpu backend.*NaN" if weights == "float" else r"up_proj.*NaN"):
        edgeinfer.run("Hi", tiny.write_checkpoint(tmp_path, tiny.LLAMA, tensors), weights=weights)


def test_a_model_too_big_for_the_memory_is_rejected(tiny_llama, monkeypatch):
    monkeypatch.setattr(hardware, "get_available_memory", lambda: 2**20)
    with pytest.raises(errors.OutOfMemoryError, match=r"needs \d+ MiB, and 1 MiB are available.*int4"):
        edgeinfer.load(tiny_llama)


def test_a_cache_too_big_for_the_memory_is_rejected(tiny_llama, monkeypatch):
    model = edgeinfer.load(tiny_llama)
    with monkeypatch.context() as patch, pytest.raises(errors.OutOfMemoryError, match="KV cache for 512 more tokens"):
        patch.setattr(hardware, "get_available_memory", lambda: 1000)
        model.generate([1] * 500)
    np.testing.assert_array_equal(model.forward(IDS).logits, compute_logits(tiny_llama))


def test_a_signal_ends_a_step_between_its_stages(tmp_path):
    """Ctrl-C arrives early in a step that is slow, as it attends to a very long context."""
    model = edgeinfer.load(tiny.write_checkpoint(tmp_path, tiny.LLAMA | {"num_hidden_layers": 32}), threads=1)
    before = model.forward(IDS).logits
    engine = model.engine
    positions = np.arange(256, dtype=np.int32) + 2**17
    rope_inputs = engine.decoder.compute_rope_inputs(positions, prompt_length=2**18)
    inputs = engine.decoder.build_inputs(tiny.make_random_array("rows", 256, tiny.HIDDEN_SIZE), rope_inputs)
    block_table = np.zeros((1, 2**11 + 4), np.int32)  # the same page throughout
    batch = Batch(inputs, positions * 0, positions, [block_table], output_count=1)
    finished = []
    threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        # Python looks for signals only between its own instructions, and there are none before `extend` ends.
        finished.extend(map(engine.runner.executor.run, [batch]))
    assert not finished
    np.testing.assert_array_equal(model.forward(IDS).logits, before)


def run_script(script, directory):
    done = subprocess.run([sys.executable, "-c", script, directory], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")


def test_idle_workers_sleep_and_closing_ends_them(tiny_llama):
    script = """
import contextlib, pathlib, sys, time, edgeinfer

def wait_for_sleeping_workers(count):
    while True:
        with contextlib.suppress(OSError):  # a thread exited during the scan
            states = [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/stat")]
            if [state.split()[2] for state in states if "(edgeinfer)" in state] == ["S"] * count:
                return
        time.sleep(0.01)

with edgeinfer.load(sys.argv[1]) as model:
    model.forward([1, 2, 3])
    wait_for_sleeping_workers(model.engine.runtime.cpu.threads - 1)
wait_for_sleeping_workers(0)
"""
    run_script(script, tiny_llama)


def test_a_forked_child_gets_its_own_workers(tiny_llama):
    script = """
import os, sys, warnings, edgeinfer
warnings.simplefilter("ignore", DeprecationWarning)
model = edgeinfer.load(sys.argv[1])
expected = model.forward([1, 2, 3]).logits
child = os.fork()
assert (model.forward([1, 2, 3]).logits == expected).all()
model.close()
sys.exit(child and os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""
    run_script(script, tiny_llama)


def test_auto_reserves_memory_for_the_image_encoder_too(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr("edgeinfer.backends.select_device", lambda name, cpu, nbytes: asked.append(nbytes) or cpu)
    engine = edgeinfer.load(tiny_vision.write_checkpoint(tmp_path, "qwen2-vl")).engine
    encoder = sum(weight.n * weight.k for weight in engine.encoder_runner.encoder.weights)
    assert encoder <= asked[0] - engine.runner.weights.nbytes < 1.5 * encoder


@pytest.mark.parametrize("changes", [{"query_pre_attn_scalar": 5e-324}, {"attn_logit_softcapping": 1e300}])
def test_a_setting_beyond_float32(tmp_path, changes):
    with pytest.raises(errors.CheckpointError, match=r"beyond float32|softcapping"):
        edgeinfer.load(write_altered(tmp_path, tiny.GEMMA2, **changes))
