"""Auxiliary threads on slow cores: the pool's policies, and their effect on a model."""

import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import edgeinfer
from edgeinfer.common import hardware
from support import tiny

TEST_SOURCE = Path(__file__).with_name("pool_test.cpp")
CSRC_DIRECTORY = Path(__file__).parents[2] / "csrc"
TIMEOUT_SECONDS = 60
MAX_ATTEMPTS = 200


@pytest.fixture(scope="module")
def pool_test_binary(tmp_path_factory):
    binary = tmp_path_factory.mktemp("pool") / "pool_test"
    sources = [TEST_SOURCE, CSRC_DIRECTORY / "core/pool.cpp"]
    subprocess.run(["c++", "-std=c++20", "-pthread", "-I", CSRC_DIRECTORY, *sources, "-o", binary], check=True)
    return binary


@pytest.mark.parametrize("name", re.findall(r"^void test_(\w+)", TEST_SOURCE.read_text(), re.MULTILINE))
def test_pool(pool_test_binary, name):
    subprocess.run([pool_test_binary, name], check=True, timeout=TIMEOUT_SECONDS)


@pytest.fixture
def big_little_model(tmp_path, monkeypatch):
    """A model directory, on a machine that appears to have one fast and one slow core."""
    cpus = sorted(os.sched_getaffinity(0))
    monkeypatch.setattr(hardware, "list_fast_cpus", lambda: cpus[:1])
    monkeypatch.setattr(hardware, "get_default_thread_count", lambda: 1)
    monkeypatch.setattr(hardware, "list_slow_cpus", lambda: cpus[-1:])
    return tiny.write_checkpoint(tmp_path, tiny.LLAMA | {"intermediate_size": 4096})


@pytest.mark.parametrize("weights", ["float", "int8", "int4"])
def test_auxiliary_threads_share_a_prefill_with_identical_logits(big_little_model, weights):
    ids = tiny.make_prompt_ids(200)
    with edgeinfer.load(big_little_model, weights=weights, threads=1) as model:
        expected = model.forward(ids).logits
        assert model.engine.runtime.cpu.pool.auxiliary_task_count == 0
    for _ in range(MAX_ATTEMPTS):  # on a busy machine, the auxiliary thread may not be scheduled in time
        with edgeinfer.load(big_little_model, weights=weights) as model:
            np.testing.assert_array_equal(model.forward(ids).logits, expected)
            if model.engine.runtime.cpu.pool.auxiliary_task_count:
                return
    pytest.fail("the auxiliary thread ran no task")


def test_auxiliary_threads_take_no_part_in_decode(big_little_model):
    with edgeinfer.load(big_little_model, weights="float") as model:
        model.generate([1, 2, 3], max_new_tokens=50, ignore_eos=True)
        assert model.engine.runtime.cpu.pool.auxiliary_task_count == 0
