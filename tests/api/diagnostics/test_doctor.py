"""`edgeinfer.doctor` on fake sysfs and procfs trees."""

import functools
import json
import os
import shutil

import pytest
from click.testing import CliRunner

import edgeinfer
from edgeinfer import _core
from edgeinfer.api.diagnostics import doctor
from edgeinfer.backends.opencl import device as opencl
from edgeinfer.entrypoints.cli import main

CPU = "sys/devices/system/cpu/cpu"
HUGE_PAGES = "sys/kernel/mm/transparent_hugepage/enabled"
TUNED_RK3588 = {
    "proc/device-tree/model": "Orange Pi 5\0",
    "proc/meminfo": "MemAvailable: 7168000 kB\nSwapFree: 0 kB",
    HUGE_PAGES: "always [madvise] never",
    "sys/class/devfreq/dmc/cur_freq": 2_112_000_000,
    "sys/class/devfreq/dmc/max_freq": 2_112_000_000,
    "sys/class/thermal/thermal_zone0/temp": 45_000,
} | {
    f"{CPU}{cpu}/{name}": value
    for cpu, (capacity, khz, governor) in enumerate(
        [(414, 1800000, "ondemand")] * 4 + [(1024, 2304000, "performance")] * 4
    )
    for name, value in [("cpu_capacity", capacity), ("cpufreq/scaling_governor", governor)]
    + [(f"cpufreq/{clock}_freq", khz) for clock in ("cpuinfo_max", "scaling_max", "scaling_cur")]
}
QUOTA = {
    "proc/self/cgroup": "0::/",
    "proc/self/mountinfo": "30 1 0:26 / /sys/fs/cgroup rw - cgroup2 none rw",
    "sys/fs/cgroup/cpu.max": "100000 100000",
}


@pytest.fixture(scope="module", autouse=True)
def cache_opencl_device_list():
    """Listing the OpenCL devices starts a subprocess, and gives the same result each time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(opencl, "list_devices", functools.cache(opencl.list_devices))
        yield


@pytest.fixture
def run_doctor(tmp_path, monkeypatch):
    """A function that returns the findings by topic, for the tuned board with some of its files changed."""
    monkeypatch.setenv("EDGEINFER_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("EDGEINFER_ISA", raising=False)
    monkeypatch.setattr(doctor, "_SLOW_KERNEL_ADVICE", {})  # independent of the host's processor
    usage = shutil.disk_usage(tmp_path)._replace(free=8 << 30)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)

    def get_findings(changes=(), allowed=range(8)):
        for name, content in (TUNED_RK3588 | dict(changes)).items():
            if content is not None:
                (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / name).write_text(f"{content}\n")
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed))
        before = sorted(tmp_path.rglob("*"))
        findings = edgeinfer.doctor(tmp_path).findings
        assert sorted(tmp_path.rglob("*")) == before
        return {finding.topic: finding for finding in findings}

    return get_findings


def get_advice(findings):
    return {topic: finding.advice for topic, finding in findings.items() if finding.advice}


def test_a_tuned_board_has_findings_and_no_advice(run_doctor, tmp_path):
    findings = run_doctor()
    assert get_advice(findings) == {}
    found = {topic: finding.found for topic, finding in findings.items()}
    assert found["system"].startswith("Orange Pi 5, Linux")
    assert found["kernels"].startswith(f"{_core.kernel_sets()[-1].name}, of generic")
    assert found.items() >= {
        ("cores", "4 at up to 1800 MHz, 4 at up to 2304 MHz"),
        ("threads", "4, on CPUs 4, 5, 6, 7; CPUs 0, 1, 2, 3 join a prefill if that is faster"),
        ("clock", "2304 MHz now"),
        ("memory clock", "2112 of 2112 MHz"),
        ("temperature", "45 C"),
        ("memory", "7,000 MiB available"),
        ("huge pages", "madvise"),
        ("cache", f"{tmp_path / 'cache'}, using 0 MiB of at most 4,096 MiB"),
    }


@pytest.mark.parametrize(
    ("changes", "topic", "expected"),
    [
        ({f"{CPU}6/cpufreq/scaling_governor": "powersave"}, "governor", "echo performance"),
        ({f"{CPU}5/cpufreq/scaling_max_freq": 1_200_000}, "clock", "capped at 1200 MHz"),
        ({"sys/class/devfreq/dmc/cur_freq": 528_000_000}, "memory clock", "dmc/governor"),
        ({"sys/class/thermal/thermal_zone3/temp": 86_000}, "temperature", "fan"),
        ({"proc/meminfo": "MemAvailable: 300000 kB\nSwapFree: 4000000 kB"}, "memory", "int4"),
        ({HUGE_PAGES: "always madvise [never]"}, "huge pages", "echo madvise"),
        ({HUGE_PAGES: None}, "huge pages", "CONFIG_TRANSPARENT_HUGEPAGE"),
        (QUOTA, "threads", "3 of 4 fast cores idle"),
    ],
)
def test_each_misconfiguration_gets_only_its_own_advice(run_doctor, changes, topic, expected):
    advice_by_topic = get_advice(run_doctor(changes))
    assert list(advice_by_topic) == [topic] and expected in advice_by_topic[topic]


def test_affinity_to_little_cores_gets_advice(run_doctor):
    assert "only little cores" in get_advice(run_doctor(allowed=range(4)))["cores"]


def test_missing_system_files_are_tolerated(run_doctor):
    findings = run_doctor(dict.fromkeys(TUNED_RK3588))
    assert (findings["cores"].found, findings["memory"].found) == ("8", "unknown")
    assert list(get_advice(findings)) == ["huge pages"]


def test_a_forced_slower_kernel_set_gets_advice(run_doctor, kernels, monkeypatch):
    monkeypatch.setenv("EDGEINFER_ISA", kernels.name)
    best = _core.kernel_sets()[-1].name
    forced = {"kernels": f"EDGEINFER_ISA forces {kernels.name}; unset it to get {best}"}
    assert get_advice(run_doctor()) == ({} if kernels.name == best else forced)


def test_invalid_environment_variables_get_advice(run_doctor, monkeypatch):
    monkeypatch.setenv("EDGEINFER_ISA", "sve9")
    monkeypatch.setenv("EDGEINFER_CACHE", os.devnull)
    advice_by_topic = get_advice(run_doctor())
    assert "'sve9'" in advice_by_topic["kernels"] and "cannot be written" in advice_by_topic["cache"]


def test_the_command_prints_findings_from_back_ends(monkeypatch):
    monkeypatch.setattr(doctor, "CHECKS", [*doctor.CHECKS, lambda root: [doctor.Finding("npu", "none", "buy one")]])
    text, as_json = (CliRunner().invoke(main, ["doctor", *flags]) for flags in ([], ["--json"]))
    assert text.exit_code == 0 and text.stdout.endswith("\n- npu: buy one\n")
    assert json.loads(as_json.stdout)["findings"][-1] == {"topic": "npu", "found": "none", "advice": "buy one"}
