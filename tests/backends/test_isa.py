"""The choice of a kernel set, against what the machine is known to have."""

import os
import platform
from pathlib import Path

import pytest

import edgeinfer
from edgeinfer import _core

# The flags in /proc/cpuinfo that each set needs, the best set last.
REQUIRED_FLAGS = {
    "x86_64": {
        "generic": set(),
        "avx2": {"avx2", "fma"},
        "avx_vnni": {"avx2", "fma", "avx_vnni"},
        "avx512_vnni": {"avx512f", "avx512dq", "avx512bw", "avx512vl", "avx512_vnni"},
    },
    "aarch64": {"generic": set(), "neon": set(), "neon_dot": {"asimddp"}, "neon_i8mm": {"asimddp", "i8mm"}},
}


def list_usable_sets():
    # An emulator shows the host's /proc/cpuinfo, so wheels/test names the sets of the processor that it emulates.
    if names := os.environ.get("EDGEINFER_TEST_ISAS"):
        return names.split(",")
    flags = set(Path("/proc/cpuinfo").read_text().split())
    return [name for name, required in REQUIRED_FLAGS[platform.machine()].items() if required <= flags]


USABLE = list_usable_sets()
UNUSABLE = sorted({name for sets in REQUIRED_FLAGS.values() for name in sets} - set(USABLE))


def test_the_core_finds_every_set_that_the_processor_can_run():
    assert [kernels.name for kernels in _core.kernel_sets()] == USABLE


def test_a_model_gets_the_best_set(tiny_llama, monkeypatch):
    monkeypatch.delenv("EDGEINFER_ISA", raising=False)
    with edgeinfer.load(tiny_llama) as model:
        assert model.engine.runtime.cpu.kernels.name == USABLE[-1]


@pytest.mark.parametrize("name", USABLE)
def test_a_set_can_be_forced(tiny_llama, monkeypatch, name):
    monkeypatch.setenv("EDGEINFER_ISA", name)
    with edgeinfer.load(tiny_llama) as model:
        assert model.engine.runtime.cpu.kernels.name == name


@pytest.mark.parametrize("name", [*UNUSABLE, "sse9"])
def test_forcing_a_set_that_the_processor_lacks_lists_those_it_has(tiny_llama, monkeypatch, name):
    monkeypatch.setenv("EDGEINFER_ISA", name)
    with pytest.raises(edgeinfer.DeviceError, match=f"'{name}'.* {', '.join(USABLE)}$"):
        edgeinfer.load(tiny_llama)
