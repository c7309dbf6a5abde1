"""The `kv_cache` setting of `load`."""

from types import SimpleNamespace

import numpy as np
import pytest

import edgeinfer
from edgeinfer.backends.kv_cache_dtype import resolve_kv_cache_dtype
from support import tiny

PROMPT = tiny.make_prompt_ids(70)


def create_cpu(kernel_set):
    return SimpleNamespace(name="cpu", identity=f"cpu {kernel_set}", kernels=SimpleNamespace(name=kernel_set))


@pytest.mark.parametrize(
    ("setting", "precision", "kernel_set", "expected"),
    [
        ("auto", "float", "neon_dot", "float32"),
        ("auto", "int8", "neon_dot", "int8"),
        ("auto", "int8", "neon", "int16"),
        ("auto", "int4", "neon_dot", "int8"),
        ("auto", "int4", "neon_i8mm", "int8"),
        ("auto", "int4", "avx2", "int16"),
        ("int16", "int4", "neon_dot", "int16"),
        ("int8", "float", "avx2", "int8"),
    ],
)
def test_setting_resolves_to_dtype(setting, precision, kernel_set, expected):
    cpu = create_cpu(kernel_set)
    assert resolve_kv_cache_dtype(setting, precision, cpu, cpu) == expected


def test_device_without_int8_cache_rejects_only_explicit_setting():
    gpu, cpu = SimpleNamespace(name="opencl", identity="opencl Mali"), create_cpu("neon_dot")
    assert resolve_kv_cache_dtype("auto", "int4", gpu, cpu) == "int16"
    with pytest.raises(edgeinfer.UnsupportedError, match="kv_cache is 'int8', which device 'opencl'"):
        resolve_kv_cache_dtype("int8", "int4", gpu, cpu)


@pytest.mark.parametrize("setting", ["int4", None, 8, ["int8"]])
def test_invalid_setting_raises(tiny_llama, setting):
    with pytest.raises(edgeinfer.InputError, match="kv_cache is"):
        edgeinfer.load(tiny_llama, kv_cache=setting)


@pytest.mark.parametrize("weights", ["float", "int8", "int4"])
def test_int8_cache_passes_verify(tiny_qwen2, weights):
    report = edgeinfer.verify(PROMPT, tiny_qwen2, weights=weights, device="cpu", kv_cache="int8")
    assert report.ok, report.faults


def test_session_saved_with_another_dtype_is_recomputed(tiny_llama, tmp_path):
    path = tmp_path / "session"
    with edgeinfer.load(tiny_llama, device="cpu", kv_cache="int16") as model, model.session() as session:
        session.forward(PROMPT)
        session.save(path)
        int16_logits = session.forward([5]).logits
    with edgeinfer.load(tiny_llama, device="cpu", kv_cache="int8") as model:
        actual = model.session(path).forward([5]).logits
        session = model.session()
        session.forward(PROMPT, cache_prompt=False)
        expected = session.forward([5]).logits
    np.testing.assert_array_equal(actual, expected)
    assert not np.array_equal(actual, int16_logits)
