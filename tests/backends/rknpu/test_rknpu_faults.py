"""Every NPU failure ends in a clear error or a logged fallback to the CPU, never in wrong text, a hang or a leak."""

import fcntl
import gc
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from click.testing import CliRunner

import edgeinfer
from edgeinfer.backends.cpu import CpuDevice
from edgeinfer.backends.rknpu import device as rknpu
from edgeinfer.common import hardware
from edgeinfer.common.errors import DeviceError, OutOfMemoryError
from edgeinfer.entrypoints.cli.report import report
from support import tiny

IDS = tiny.make_prompt_ids(40)
OPTIONS = {"temperature": 0, "ignore_eos": True, "speculate": False, "max_new_tokens": 3, "logprobs": 2}
STEP_FAULTS = {
    "bind": "rknn_matmul_set_io_mem returned -1",
    "submit": "rknn_matmul_run returned -1",
    "timeout": r"returned -2 \(timeout\)",
    "zeros": "wrong result",
    "stale": "wrong result",
}
# These calls are made only while loading.
LOAD_FAULTS = {
    "no-device": "rknn_matmul_create returned -1",
    "dims": "lays out a matmul",
    "allocation": "rknn_create_mem could not allocate",
    "sync": "rknn_mem_sync returned -1",
}
skip_if_emulated = pytest.mark.skipif("EDGEINFER_TEST_STANDIN" in os.environ, reason="it starts a process")


@pytest.fixture(scope="module")
def expected_logprobs(tiny_qwen2):
    with edgeinfer.load(tiny_qwen2, device="cpu") as model:
        return model.generate(IDS, **OPTIONS).logprobs


def load_model(directory, **options):
    return edgeinfer.load(directory, device="rknpu", threads=1, **options)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def count_npu_threads():
    name_files = (task / "comm" for task in Path("/proc/self/task").iterdir())
    return sum(path.exists() and path.read_text() == "edgeinfer-npu\n" for path in name_files)


@pytest.mark.parametrize(("fault", "message"), (STEP_FAULTS | LOAD_FAULTS).items())
def test_a_fault_in_the_self_test_rejects_the_device(fake_npu, tiny_qwen2, fault, message, caplog):
    fake_npu.configure(fault=fault)
    with pytest.raises(DeviceError, match=f"{message}.*; .*cpu"):
        load_model(tiny_qwen2)
    assert rknpu.open_auto_device(CpuDevice(1), 0) is None
    assert "not using the NPU" in caplog.text
    entry = rknpu.get_status()
    assert not entry["usable"]
    assert entry["advice"] == entry["reason"]


def test_the_self_test_checks_every_core_at_two_row_counts(fake_npu, chip, system_root):
    (system_root / "sys/class/misc/rknpu").mkdir(parents=True)
    (system_root / "dev").mkdir()
    (system_root / "dev/rknpu").touch()
    (system_root / "proc/device-tree").mkdir(parents=True)
    (system_root / "proc/device-tree/compatible").write_text(f"rockchip,{chip}\0")
    rknpu.get_status()
    runs = fake_npu.read_counters()["runs"]
    assert runs == {"rk3588": [2, 2, 2], "rk3576": [2, 2, 0]}[chip]
    for after in range(sum(runs)):
        fake_npu.configure(fault="zeros", after=after, times=1)
        assert "failed its self-test" in rknpu.get_status()["reason"]


@pytest.mark.parametrize("after", [0, 4])
@pytest.mark.parametrize("fault", STEP_FAULTS)
def test_a_fault_in_a_step_raises_and_the_next_call_works(fake_npu, tiny_qwen2, expected_logprobs, fault, after):
    with load_model(tiny_qwen2) as model:
        fake_npu.configure(fault=fault, after=after)
        with pytest.raises(DeviceError, match=f"{STEP_FAULTS[fault]}.*; .*cpu"):
            model.generate(IDS, **OPTIONS)
        fake_npu.configure()
        completion = model.generate(IDS, **OPTIONS)
    assert completion.logprobs == expected_logprobs
    assert completion.stats.devices["prefill"] == "rknpu"


@pytest.mark.parametrize("fault", STEP_FAULTS)
def test_a_fault_in_a_step_falls_back_to_the_cpu(fake_npu, auto_selected, tiny_qwen2, expected_logprobs, fault, caplog):
    with load_model(tiny_qwen2) as model:
        fake_npu.configure(fault=fault, after=5)
        completion = model.generate(IDS, **OPTIONS)
        counters = fake_npu.read_counters()
        assert counters["faults"]
        assert (counters["contexts"], counters["buffers"]) == (0, 0)
        assert completion.logprobs == expected_logprobs
        assert completion.stats.devices == {"prefill": "cpu", "decode": "cpu"}
        assert model.engine.device.name == "cpu"
    assert caplog.text.count("moved from the NPU to the CPU") == 1


@pytest.mark.parametrize("fault", ["zeros", "stale"])
@pytest.mark.parametrize("token_count", [40, 140])
def test_one_wrong_matmul_anywhere_is_detected(fake_npu, tiny_qwen2, fault, token_count):
    """After the first prompt, the output buffers hold plausible sums from these same weights and inputs."""
    ids = tiny.make_prompt_ids(token_count)
    with load_model(tiny_qwen2) as model:
        fake_npu.read_counters()
        model.forward(ids)
        for after in range(sum(fake_npu.read_counters()["runs"])):
            fake_npu.configure(fault=fault, after=after, times=1)
            with pytest.raises(DeviceError, match="wrong result"):
                model.forward(ids)


@pytest.mark.parametrize(
    ("fault", "after"),
    [*(("allocation", after) for after in (7, 20, 30, 40)), ("no-device", 10), ("dims", 10), ("sync", 30)],
)
def test_a_fault_while_loading_weights(fake_npu, tiny_qwen2, expected_logprobs, fault, after, request, caplog):
    fake_npu.configure(fault=fault, after=after)
    with pytest.raises(DeviceError, match=f"{LOAD_FAULTS[fault]}.*; .*cpu"):
        load_model(tiny_qwen2)
    request.getfixturevalue("auto_selected")
    fake_npu.configure(fault=fault, after=after)
    with load_model(tiny_qwen2) as model:
        assert "moved from the NPU to the CPU" in caplog.text
        assert model.generate(IDS, **OPTIONS).logprobs == expected_logprobs


@pytest.mark.parametrize("is_automatic", [False, True])
def test_a_hanging_run_times_out(fake_npu, tiny_qwen2, expected_logprobs, monkeypatch, request, is_automatic):
    if is_automatic:
        request.getfixturevalue("auto_selected")
    monkeypatch.setenv("EDGEINFER_RKNN_TIMEOUT", "2")
    with load_model(tiny_qwen2) as model:
        fake_npu.configure(fault="hang", after=4, times=1)
        if is_automatic:
            completion = model.generate(IDS, **OPTIONS)
            assert completion.logprobs == expected_logprobs
            assert completion.stats.devices["prefill"] == "cpu"
        else:
            with pytest.raises(DeviceError, match="timed out: no result in 2 s"):
                model.forward(IDS)
            with pytest.raises(DeviceError, match="still not finished"):
                model.forward(IDS)
            assert model.generate(IDS[:5], **OPTIONS).stats.devices["prefill"] == "cpu"
    gc.collect()  # a traceback may reference the executor
    # Nothing may be freed during the run, and everything is freed when it returns.
    assert fake_npu.read_counters()["buffers"]
    fake_npu.configure()
    wait_until(lambda: not fake_npu.read_counters()["contexts"] and not count_npu_threads())


def test_closing_leaks_no_descriptor_and_no_thread(fake_npu, tiny_qwen2):
    descriptor_count = len(list(Path("/proc/self/fd").iterdir()))
    with load_model(tiny_qwen2) as model:
        model.forward(IDS)
        assert count_npu_threads() == 3
    assert len(list(Path("/proc/self/fd").iterdir())) <= descriptor_count
    wait_until(lambda: not count_npu_threads())


def test_no_thread_stays_reniced(fake_npu, tiny_qwen2):
    """The library renices each thread that creates a context, and threads that it starts later would inherit that."""
    expected_nice = os.getpriority(os.PRIO_PROCESS, 0)
    existing_threads = set(Path("/proc/self/task").iterdir())
    with edgeinfer.load(tiny_qwen2, device="rknpu", threads=2) as model:
        model.forward(IDS)
        assert os.getpriority(os.PRIO_PROCESS, 0) == expected_nice
        new_threads = set(Path("/proc/self/task").iterdir()) - existing_threads
        assert {os.getpriority(os.PRIO_PROCESS, int(thread.name)) for thread in new_threads} == {expected_nice}


def test_float_weights_do_not_run_on_the_npu(fake_npu, tiny_qwen2, request, caplog):
    with pytest.raises(DeviceError, match='cannot run weights="float"; use "int8"'):
        load_model(tiny_qwen2, weights="float")
    request.getfixturevalue("auto_selected")
    with load_model(tiny_qwen2, weights="float") as model:
        assert model.generate(IDS, **OPTIONS).stats.devices["prefill"] == model.engine.device.name == "cpu"
    assert "not using the NPU" in caplog.text


def test_int4_needs_memory_for_both_copies(fake_npu, tiny_qwen2, monkeypatch, request):
    monkeypatch.setattr(hardware, "get_available_memory", lambda: 300 << 20)
    with pytest.raises(OutOfMemoryError, match='use weights="int8", which needs one copy'):
        load_model(tiny_qwen2, weights="int4")
    request.getfixturevalue("auto_selected")
    for weights, device in (("int4", "cpu"), ("int8", "rknpu")):
        with load_model(tiny_qwen2, weights=weights) as model:
            assert model.generate(IDS, **OPTIONS).stats.devices["prefill"] == device


def test_processes_share_the_npu_only_in_domain_0(fake_npu, tiny_qwen2, expected_logprobs):
    with Path(fake_npu.path).open() as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_SH)
        with load_model(tiny_qwen2) as model:
            assert model.generate(IDS, **OPTIONS).logprobs == expected_logprobs
        fake_npu.shrink_domains()
        with pytest.raises(DeviceError, match="another process is using the NPU"):
            load_model(tiny_qwen2)
        fcntl.flock(lock_file, fcntl.LOCK_UN)
        with load_model(tiny_qwen2), pytest.raises(BlockingIOError):
            fcntl.flock(lock_file, fcntl.LOCK_SH | fcntl.LOCK_NB)


@skip_if_emulated
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("device", ["rknpu", "auto"])
def test_a_forked_child_does_not_use_its_parents_npu(fake_npu, tiny_qwen2, expected_logprobs, device):
    with edgeinfer.load(tiny_qwen2, device=device) as model:
        child_pid = os.fork()
        if child_pid == 0:
            try:
                calls = (lambda: model.forward(IDS), lambda: model.forward(IDS[:2]), lambda: load_model(tiny_qwen2))
                for call in calls:
                    with pytest.raises(DeviceError, match="start workers with spawn"):
                        call()
                model.close()
                os._exit(fake_npu.read_report()["violations"])
            finally:
                os._exit(99)
        assert os.waitpid(child_pid, 0)[1] == 0
        assert model.generate(IDS, **OPTIONS).logprobs == expected_logprobs


@skip_if_emulated
def test_a_low_hard_descriptor_limit_shares_contexts_or_is_reported(fake_npu, tiny_qwen2):
    script = """
import os, resource, sys, edgeinfer
prompts = [[n] * n for n in (40, 100, 150, 250)]
with edgeinfer.load(sys.argv[1], device="cpu") as model:
    expected = [model.generate(ids, max_new_tokens=1, temperature=0, logprobs=1).logprobs for ids in prompts]
for free_count in (100, 20):
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + free_count,) * 2)
    try:
        with edgeinfer.load(sys.argv[1], device="rknpu") as model:
            actual = [model.generate(ids, max_new_tokens=1, temperature=0, logprobs=1) for ids in prompts]
        assert [completion.logprobs for completion in actual] == expected
        print(*(completion.stats.devices["prefill"] for completion in actual))
    except edgeinfer.Error as error:
        print(error)
"""
    devices, error = subprocess.check_output([sys.executable, "-c", script, tiny_qwen2], text=True).splitlines()
    assert devices == "rknpu rknpu rknpu rknpu"
    assert "limit of open files; raise that, as with `ulimit -n" in error


@skip_if_emulated
def test_a_report_has_every_part_even_when_the_npu_fails(fake_npu, tiny_qwen2):
    fake_npu.configure(fault="zeros", after=20)
    result = CliRunner().invoke(report, ["--model", str(tiny_qwen2), "--device", "rknpu", "--threads", "1", "--json"])
    parts = json.loads(result.stdout)
    assert result.exit_code == 1
    assert list(parts) == ["doctor", "verify", "bench", "bench_cpu"]
    assert "wrong result" in parts["verify"]["error"]
    assert parts["bench_cpu"]["device"] == "cpu"
