import ctypes
import gc
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from edgeinfer.backends.rknpu import device as rknpu


def build_fake_library(output_path, *flags):
    if not shutil.which(os.environ.get("CC", "cc").split()[0]):
        pytest.skip("building the fake library needs a C compiler")
    subprocess.run([Path(__file__).with_name("build-standin"), output_path, "-Werror", *flags], check=True)
    return output_path


class FakeNpu:
    """Controls the fake library, which the backend loads too."""

    def __init__(self, path):
        self.path = path
        self.chip = "rk3588"
        self.library = ctypes.CDLL(str(path))
        self.library.fake_rknn_take_report.restype = ctypes.c_char_p

    def configure(self, **settings):
        words = (f"{name}={value}" for name, value in ({"chip": self.chip} | settings).items())
        self.library.fake_rknn_configure(" ".join(words).encode())

    def shrink_domains(self, extra_bytes=0):
        """Leaves each domain room for a tiny model's input and output buffers, and for less than two of its layers."""
        self.configure(domain_bytes={"rk3588": 1_540_000, "rk3576": 2_760_000}[self.chip] + extra_bytes)

    def read_report(self):
        """Returns the counters since the previous read, and resets them."""
        return json.loads(self.library.fake_rknn_take_report())

    def read_counters(self):
        """Like `read_report`, but fails the test on a violation."""
        report = self.read_report()
        assert not report["violations"], report["first_violation"]
        return report


@pytest.fixture(scope="session")
def fake_library_path(tmp_path_factory):
    """No compiler can be started under emulation, so there the variable names a prebuilt library."""
    prebuilt_path = os.environ.get("EDGEINFER_TEST_STANDIN")
    return prebuilt_path or build_fake_library(tmp_path_factory.mktemp("fake_npu") / "librknnrt.so")


@pytest.fixture
def old_library_path(tmp_path):
    if os.environ.get("EDGEINFER_TEST_STANDIN"):
        pytest.skip("building the old library needs a C compiler")
    return build_fake_library(tmp_path / "old.so", "-O0", "-DBEFORE_2_1")


@pytest.fixture
def system_root(tmp_path, monkeypatch):
    """An empty replacement for the root directory, so that no test detects or uses a real NPU."""
    monkeypatch.setattr(rknpu, "_ROOT", tmp_path / "root")
    for name in ("LIBRARY", "MIN_ROWS", "TIMEOUT"):
        monkeypatch.delenv(f"EDGEINFER_RKNN_{name}", raising=False)
    return tmp_path / "root"


@pytest.fixture
def fake_npu(fake_library_path, system_root, monkeypatch):
    """Fails the test on any violation, and on any leaked context or buffer."""
    monkeypatch.setenv("EDGEINFER_RKNN_LIBRARY", str(fake_library_path))
    fake_npu = FakeNpu(fake_library_path)
    fake_npu.configure()
    yield fake_npu
    fake_npu.configure()
    if fake_npu.read_counters()["contexts"]:
        gc.collect()  # a traceback may reference a model
    counters = fake_npu.read_counters()
    assert (counters["contexts"], counters["buffers"]) == (0, 0)


@pytest.fixture(params=["rk3588", "rk3576"])
def chip(request, fake_npu):
    fake_npu.chip = request.param
    fake_npu.configure()
    return request.param


@pytest.fixture
def auto_selected(monkeypatch):
    """Makes device="rknpu" behave as if "auto" had selected it, whatever other devices this machine has."""
    monkeypatch.setattr(rknpu, "open_device", lambda detail, cpu: rknpu.open_auto_device(cpu, 0) or cpu)
