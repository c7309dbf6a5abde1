"""Reads the CPU, memory and thermal resources that are available to this process from Linux's sysfs and procfs.

`root` is the directory that contains `sys` and `proc`. Boards and containers lack many of these files, so a missing
file means "unknown" or "no limit".
"""

import ctypes
import math
import os
import re
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from edgeinfer.common.errors import OutOfMemoryError
from edgeinfer.common.filesystem import suppress_os_errors

_ROOT = Path("/")

# Only cores near the fastest one's speed count as fast. Little cores have about half its capacity or less, and the big
# cores of a chip with a prime core have two thirds or more.
_MIN_CAPACITY_RATIO = 0.6
# Used if only frequencies differ. It excludes 1.8 GHz little cores next to 2.2 GHz big cores, but includes the ordinary
# cores of a chip with favored (higher turbo) cores.
_MIN_FREQUENCY_RATIO = 0.82


@dataclass(frozen=True)
class Core:
    """A logical CPU."""

    id: int
    capacity: int | None  # the kernel scheduler's rating, which is 1024 for the fastest core
    max_khz: int | None
    current_khz: int | None
    governor: str | None
    physical_id: int  # the lowest id among the logical CPUs of the same physical core


class MemoryFrequency(NamedTuple):
    current_hz: int
    max_hz: int


def list_cores(root: Path = _ROOT) -> list[Core]:
    """Returns the logical CPUs in the process's affinity mask."""
    return [_read_core(root / f"sys/devices/system/cpu/cpu{cpu}", cpu) for cpu in sorted(os.sched_getaffinity(0))]


def list_fast_cpus(root: Path = _ROOT) -> list[int]:
    """Returns the ids of the fastest logical CPUs in the affinity mask."""
    return [core.id for core in _list_fast_cores(root)]


def get_default_thread_count(root: Path = _ROOT) -> int:
    """Returns the number of fast physical cores, limited by the cgroup CPU quota."""
    physical_count = len({core.physical_id for core in _list_fast_cores(root)})
    # Rounded down, because spinning workers would exhaust the quota early and be throttled for the rest of its period.
    return max(1, math.floor(min([physical_count, *_read_cpu_quotas(root)])))


def list_slow_cpus(root: Path = _ROOT) -> list[int]:
    """Returns one logical CPU for each slow physical core, as many as the CPU quota allows beside the fast cores."""
    fast_ids = {core.physical_id for core in _list_fast_cores(root)}
    slow_cpus = {core.physical_id: core.id for core in list_cores(root) if core.physical_id not in fast_ids}
    core_limit = math.floor(min([len(fast_ids) + len(slow_cpus), *_read_cpu_quotas(root)]))
    return list(slow_cpus.values())[: max(0, core_limit - len(fast_ids))]


def get_available_memory(root: Path = _ROOT) -> int:
    """Returns the bytes that the process can allocate before an allocation fails or the OOM killer ends it."""
    meminfo = _read_counters(root / "proc/meminfo")
    system_bytes = meminfo.get("MemAvailable", sys.maxsize) + meminfo.get("SwapFree", 0)
    return max(0, min([system_bytes, *_read_cgroup_headrooms(root), *_read_rlimit_headrooms(root)]))


def get_free_swap(root: Path = _ROOT) -> int:
    """Returns the free swap space in bytes."""
    return _read_counters(root / "proc/meminfo").get("SwapFree", 0)


def get_peak_rss_bytes(root: Path = _ROOT) -> int:
    """Returns the peak resident set size. `ru_maxrss` is unsuitable: it inherits the parent's peak across exec."""
    match = re.search(r"^VmHWM:\s*(\d+)", _read_text(root / "proc/self/status"), re.MULTILINE)
    return int(match[1]) * 1024 if match else 0


@contextmanager
def guard_allocation(description: str, nbytes: int, hint: str, available: int | None = None) -> Iterator[None]:
    """Raises `OutOfMemoryError` if `nbytes` exceeds the available memory, or if the block raises `MemoryError`.

    Linux overcommits: it would grant the allocation, and kill the process when the pages are first written.
    """
    if available is None:
        available = get_available_memory()
    reason = f"{description} needs {nbytes / 2**20:,.0f} MiB, and {available / 2**20:,.0f} MiB are available"
    if nbytes > available:
        raise OutOfMemoryError(reason, hint=hint)
    try:
        yield
    except MemoryError as error:
        raise OutOfMemoryError(reason, hint=hint) from error


def release_freed_memory() -> None:
    """Returns glibc's free heap pages to the kernel. Other C libraries have no `malloc_trim`."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def get_huge_page_mode(root: Path = _ROOT) -> str | None:
    """Returns the transparent huge page mode ("always", "madvise" or "never"), or None without kernel support."""
    match = re.search(r"\[(\w+)\]", _read_text(root / "sys/kernel/mm/transparent_hugepage/enabled"))
    return match[1] if match else None


def get_frequency_limit_khz(core: Core, root: Path = _ROOT) -> int | None:
    """Returns the current frequency limit, which thermal throttling or a setting can hold below `core.max_khz`."""
    return _read_integer(root / f"sys/devices/system/cpu/cpu{core.id}/cpufreq/scaling_max_freq")


def get_memory_frequency(root: Path = _ROOT) -> MemoryFrequency | None:
    """Returns the DRAM frequency on boards that scale it through devfreq, as Rockchip's do."""
    current_hz = _read_integer(root / "sys/class/devfreq/dmc/cur_freq")
    max_hz = _read_integer(root / "sys/class/devfreq/dmc/max_freq")
    return MemoryFrequency(current_hz, max_hz) if current_hz and max_hz else None


def get_max_temperature(root: Path = _ROOT) -> float | None:
    """Returns the temperature of the hottest thermal zone, in degrees Celsius."""
    millidegrees = [_read_integer(path) for path in root.glob("sys/class/thermal/thermal_zone*/temp")]
    return max((value / 1000 for value in millidegrees if value), default=None)


def get_board_name(root: Path = _ROOT) -> str | None:
    return _read_text(root / "proc/device-tree/model").rstrip("\0") or None


def _read_core(directory: Path, cpu: int) -> Core:
    return Core(
        id=cpu,
        capacity=_read_integer(directory / "cpu_capacity"),
        max_khz=_read_integer(directory / "cpufreq/cpuinfo_max_freq"),
        current_khz=_read_integer(directory / "cpufreq/scaling_cur_freq"),
        governor=_read_text(directory / "cpufreq/scaling_governor") or None,
        physical_id=min(_read_cpu_list(directory / "topology/thread_siblings_list"), default=cpu),
    )


def _list_fast_cores(root: Path) -> list[Core]:
    cores = list_cores(root)
    # Intel's hybrid CPUs list their P-cores explicitly, and their E-cores would pass both thresholds.
    performance_ids = _read_cpu_list(root / "sys/devices/cpu_core/cpus")
    performance_cores = [core for core in cores if core.id in performance_ids]
    if performance_cores:
        return performance_cores
    capacities = [core.capacity or 0 for core in cores]
    frequencies = [core.max_khz or 0 for core in cores]
    for speeds, min_ratio in ((capacities, _MIN_CAPACITY_RATIO), (frequencies, _MIN_FREQUENCY_RATIO)):
        if all(speeds) and min(speeds) < max(speeds):
            return [core for core, speed in zip(cores, speeds, strict=True) if speed >= min_ratio * max(speeds)]
    return cores


def _find_cgroup_directories(root: Path, controller: str) -> Iterator[Path]:
    """Yields the directories of the process's cgroup and its visible ancestors, for cgroup v1 or v2."""
    memberships = re.findall(r"^\d+:([^:]*):(.*)$", _read_text(root / "proc/self/cgroup"), re.MULTILINE)
    paths_by_controller = {name: PurePosixPath(path) for names, path in memberships for name in names.split(",")}
    is_v1 = controller in paths_by_controller
    cgroup_path = paths_by_controller.get(controller if is_v1 else "")  # the v2 entry lists no controllers
    if cgroup_path is None:
        return
    mountinfo = _read_text(root / "proc/self/mountinfo")
    mounts = re.findall(r"^(?:\S+ ){3}(\S+) (\S+) .* - (cgroup2?) \S* (\S+)$", mountinfo, re.MULTILINE)
    for subtree, mount_point, filesystem_type, options in mounts:
        has_controller = controller in options.split(",") if is_v1 else filesystem_type == "cgroup2"
        # A container mounts only a subtree of the hierarchy, but /proc/self/cgroup may give the full path.
        if has_controller and cgroup_path.is_relative_to(subtree):
            relative_path = cgroup_path.relative_to(subtree)
            for ancestor in (relative_path, *relative_path.parents):
                yield root / mount_point.lstrip("/") / ancestor


def _read_cpu_quotas(root: Path) -> Iterator[float]:
    """Yields each cgroup's CPU limit, in cores."""
    for directory in _find_cgroup_directories(root, "cpu"):
        v1_values = [_read_text(directory / "cpu.cfs_quota_us"), _read_text(directory / "cpu.cfs_period_us")]
        quota, period = _read_text(directory / "cpu.max").split() or v1_values
        if quota.isdigit() and period.isdigit():  # an unlimited quota is "max" or "-1"
            yield int(quota) / int(period)


def _read_cgroup_headrooms(root: Path) -> Iterator[int]:
    """Yields the bytes that remain below each cgroup's memory limit."""
    for directory in _find_cgroup_directories(root, "memory"):
        for limit_file, usage_file, counter_prefix in (
            ("memory.max", "memory.current", ""),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ):
            limit = _read_integer(directory / limit_file)
            if limit is None:
                continue
            usage = _read_integer(directory / usage_file) or 0
            # Usage includes the page cache, such as a checkpoint that was just downloaded, which is reclaimable.
            counters = _read_counters(directory / "memory.stat")
            reclaimable = sum(
                counters.get(counter_prefix + name, 0) for name in ("active_file", "inactive_file", "slab_reclaimable")
            )
            yield limit - max(0, usage - reclaimable)


def _read_rlimit_headrooms(root: Path) -> Iterator[int]:
    """Yields the bytes that remain below the address space limit and the data segment limit."""
    usage = _read_counters(root / "proc/self/status")
    for rlimit, counter in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
        soft_limit, _ = resource.getrlimit(rlimit)
        if soft_limit != resource.RLIM_INFINITY:
            yield soft_limit - usage.get(counter, 0)


def _read_text(path: Path) -> str:
    """Returns an empty string if the file cannot be read."""
    with suppress_os_errors():
        return os.fsdecode(path.read_bytes()).strip()
    return ""


def _read_integer(path: Path) -> int | None:
    text = _read_text(path)
    return int(text) if text.isdigit() else None


def _read_counters(path: Path) -> dict[str, int]:
    """Parses lines of the form `name value` or `name: value kB`, and converts the values to bytes."""
    matches = re.findall(r"^(\w+):?[ \t]+(\d+)( kB)?$", _read_text(path), re.MULTILINE)
    return {name: int(value) * (1024 if unit else 1) for name, value, unit in matches}


def _read_cpu_list(path: Path) -> set[int]:
    """Parses a list such as `0-3,8`."""
    ranges = re.findall(r"(\d+)(?:-(\d+))?", _read_text(path))
    return {cpu for first, last in ranges for cpu in range(int(first), int(last or first) + 1)}
