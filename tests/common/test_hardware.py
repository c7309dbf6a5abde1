"""Core selection and memory limits, on fake sysfs and procfs trees."""

import os
import resource
import subprocess
import sys

import pytest

from edgeinfer.common import hardware

MIB = 2**20
RK3588 = [(414, 1800)] * 4 + [(1002, 2256)] * 2 + [(1024, 2304)] * 2
CGROUP_V2 = {
    "proc/self/cgroup": "0::/outer/inner",
    "proc/self/mountinfo": "20 1 0:5 / /proc rw - proc proc rw\n"
    "30 1 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 none rw",
}
CGROUP_V1_CONTAINER = {
    "proc/self/cgroup": "5:memory:/docker/abc\n4:cpu,cpuacct:/docker/abc\n3:cpuset:/\n0::/",
    "proc/self/mountinfo": "30 1 0:26 / /sys/fs/cgroup/cpuset ro - cgroup cgroup rw,cpuset\n"
    "31 1 0:27 /docker/abc /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct\n"
    "32 1 0:28 /docker/abc /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory",
}


@pytest.fixture
def create_fake_machine(tmp_path, monkeypatch):
    """A function that writes a tree from each CPU's (capacity, MHz) and from other files, and returns its root."""

    def create_files(cpus=((None, None),) * 8, files=(), allowed=None, limits=()):
        files = dict(files)
        for cpu, (capacity, mhz) in enumerate(cpus):
            files[f"sys/devices/system/cpu/cpu{cpu}/cpu_capacity"] = capacity
            files[f"sys/devices/system/cpu/cpu{cpu}/cpufreq/cpuinfo_max_freq"] = mhz and mhz * 1000
        for name, content in files.items():
            if content is not None:
                (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / name).write_text(f"{content}\n")
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed or range(len(cpus))))
        monkeypatch.setattr(resource, "getrlimit", lambda kind: (dict(limits).get(kind, resource.RLIM_INFINITY),) * 2)
        return tmp_path

    return create_files


def prefix_paths(directory, files):
    return {f"{directory}/{name}": content for name, content in files.items()}


@pytest.mark.parametrize(
    ("cpus", "allowed", "expected_cpus"),
    [
        pytest.param(RK3588, None, [4, 5, 6, 7], id="RK3588"),
        pytest.param(RK3588, [0, 4, 7], [4, 7], id="two big cores allowed"),
        pytest.param(RK3588, [1, 2], [1, 2], id="only little cores allowed"),
        pytest.param([(None, mhz) for _, mhz in RK3588], None, [4, 5, 6, 7], id="frequencies only"),
        pytest.param([(280, 2016)] * 3 + [(855, 2803)] * 4 + [(1024, 3187)], None, [3, 4, 5, 6, 7], id="three tiers"),
        pytest.param([(1024, 4500)] * 3 + [(1024, 5000)], None, [0, 1, 2, 3], id="a favored core"),
        pytest.param([(None, None)] * 3, None, [0, 1, 2], id="no sysfs files"),
    ],
)
def test_fast_cores_are_selected_by_capacity_or_frequency(create_fake_machine, cpus, allowed, expected_cpus):
    root = create_fake_machine(cpus, allowed=allowed)
    assert (hardware.list_fast_cpus(root), hardware.get_default_thread_count(root)) == (
        expected_cpus,
        len(expected_cpus),
    )


def test_intel_hybrid_uses_one_thread_per_physical_p_core(create_fake_machine):
    files = {f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n & 2}-{n | 1}" for n in range(4)}
    files["sys/devices/cpu_core/cpus"] = "0-3"
    cpus = [(1024, 4700)] * 4 + [(760, 4000)] * 4
    root = create_fake_machine(cpus, files)
    assert (hardware.list_fast_cpus(root), hardware.get_default_thread_count(root)) == ([0, 1, 2, 3], 2)
    assert hardware.list_fast_cpus(create_fake_machine(cpus, files, allowed=[5, 6])) == [5, 6]


@pytest.mark.parametrize(
    ("cpus", "allowed", "quota", "expected_cpus"),
    [
        (RK3588, None, "max", [0, 1, 2, 3]),
        (RK3588, None, "650000", [0, 1]),
        (RK3588, None, "300000", []),
        (RK3588, [1, 4], "max", [1]),
        (RK3588, [0, 1], "max", []),
        ([(1024, 2400)] * 4, None, "max", []),
    ],
)
def test_slow_cores_are_listed_within_the_affinity_and_quota(create_fake_machine, cpus, allowed, quota, expected_cpus):
    files = CGROUP_V2 | {"sys/fs/cgroup/outer/cpu.max": f"{quota} 100000"}
    assert hardware.list_slow_cpus(create_fake_machine(cpus, files, allowed)) == expected_cpus


def test_core_fields_are_read_from_sysfs(create_fake_machine):
    files = {
        "cpufreq/scaling_cur_freq": 408000,
        "cpufreq/scaling_governor": "ondemand",
        "topology/thread_siblings_list": "2,6",
    }
    root = create_fake_machine(RK3588, prefix_paths("sys/devices/system/cpu/cpu6", files), allowed=[6])
    assert hardware.list_cores(root) == [hardware.Core(6, 1024, 2304000, 408000, "ondemand", 2)]


@pytest.mark.parametrize(
    ("cgroup_files", "files", "expected_threads"),
    [
        (CGROUP_V2, {"outer/inner/cpu.max": "max 100000"}, 8),
        (CGROUP_V2, {"outer/inner/cpu.max": "600000 100000", "outer/cpu.max": "125000 50000"}, 2),
        (CGROUP_V2, {"cpu.max": "10000 100000"}, 1),
        (CGROUP_V1_CONTAINER, {"cpu,cpuacct/cpu.cfs_quota_us": 300000, "cpu,cpuacct/cpu.cfs_period_us": 100000}, 3),
        (CGROUP_V1_CONTAINER, {"cpu,cpuacct/cpu.cfs_quota_us": -1, "cpu,cpuacct/cpu.cfs_period_us": 100000}, 8),
    ],
)
def test_cgroup_quota_limits_the_thread_count(create_fake_machine, cgroup_files, files, expected_threads):
    assert (
        hardware.get_default_thread_count(
            create_fake_machine(files=cgroup_files | prefix_paths("sys/fs/cgroup", files))
        )
        == expected_threads
    )


@pytest.mark.parametrize(
    ("cgroup_files", "files", "limits", "expected_mib"),
    [
        (CGROUP_V2, {"outer/inner/memory.max": "max"}, {}, 1500),
        (
            CGROUP_V2,
            {
                "outer/inner/memory.max": 900 * MIB,
                "outer/memory.max": 800 * MIB,
                "outer/memory.current": 700 * MIB,
                "outer/memory.stat": f"shmem {MIB}\nactive_file {100 * MIB}\ninactive_file {200 * MIB}",
            },
            {},
            400,
        ),
        (
            CGROUP_V1_CONTAINER,
            {
                "memory/memory.limit_in_bytes": 800 * MIB,
                "memory/memory.usage_in_bytes": 700 * MIB,
                "memory/memory.stat": f"inactive_file {MIB}\ntotal_inactive_file {200 * MIB}",
            },
            {},
            300,
        ),
        ({}, {}, {resource.RLIMIT_AS: 1000 * MIB}, 700),
        ({}, {}, {resource.RLIMIT_DATA: 1000 * MIB}, 900),
        ({}, {}, {resource.RLIMIT_AS: MIB}, 0),
    ],
)
def test_available_memory_is_the_smallest_headroom(create_fake_machine, cgroup_files, files, limits, expected_mib):
    proc = {
        "proc/meminfo": "MemFree:  1 kB\nMemAvailable:  1024000 kB\nSwapFree:  512000 kB",
        "proc/self/status": "VmSize:\t  307200 kB\nVmData:\t  102400 kB",
    }
    root = create_fake_machine(files=cgroup_files | proc | prefix_paths("sys/fs/cgroup", files), limits=limits)
    assert hardware.get_available_memory(root) == expected_mib * MIB


@pytest.mark.parametrize(("content", "mode"), [("always [madvise] never", "madvise"), (None, None)])
def test_huge_page_mode_is_parsed(create_fake_machine, content, mode):
    assert (
        hardware.get_huge_page_mode(create_fake_machine(files={"sys/kernel/mm/transparent_hugepage/enabled": content}))
        == mode
    )


def test_peak_rss_includes_freed_memory_but_not_the_parent_process():
    parent_allocation = b"x" * (200 * MIB)
    code = "from edgeinfer.common.hardware import get_peak_rss_bytes as peak\n"
    code += "print(peak()); bytes([1]) * 2**26; print(peak())"
    before, after = map(int, subprocess.check_output([sys.executable, "-c", code]).split())
    assert before < len(parent_allocation)
    assert 50 * MIB < after - before < 80 * MIB
