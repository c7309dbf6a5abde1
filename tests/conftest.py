import functools
import os
import signal

import pytest
from hypothesis import settings

from edgeinfer import _core
from support import tiny

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.register_profile("quick", settings.get_profile("seeded"), phases=["generate"])  # no shrinking
settings.load_profile("seeded")
# A shell starts background jobs with SIGINT ignored, which would hang the tests that send it.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def use_temporary_cache(tmp_path_factory):
    os.environ["EDGEINFER_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", params=_core.kernel_sets(), ids=lambda kernels: kernels.name)
def kernels(request):
    return request.param


@pytest.fixture
def selected_isa(kernels, monkeypatch):
    monkeypatch.setenv("EDGEINFER_ISA", kernels.name)


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return tiny.write_checkpoint(tmp_path_factory.mktemp("llama"), tiny.LLAMA)


@pytest.fixture(scope="session")
def tiny_qwen2(tmp_path_factory):
    return tiny.write_checkpoint(tmp_path_factory.mktemp("qwen2"), tiny.QWEN2)


@pytest.fixture(scope="session")
def get_checkpoint_directory(tmp_path_factory):
    """Returns a function from a name in `tiny.CONFIGS` to that checkpoint's directory."""
    return functools.cache(lambda name: tiny.write_checkpoint(tmp_path_factory.mktemp(name), tiny.CONFIGS[name]))
