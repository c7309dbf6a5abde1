"""`doctor`: reports this machine's configuration, with advice on anything that reduces speed. It changes nothing.

A back end adds its findings with a function in `CHECKS`.
"""

import os
import platform
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from edgeinfer import _core
from edgeinfer.backends.cpu import choose_kernels
from edgeinfer.backends.opencl import device as opencl
from edgeinfer.backends.rknpu import device as rknpu
from edgeinfer.common import hardware
from edgeinfer.common.errors import DeviceError
from edgeinfer.common.filesystem import get_cache_directory
from edgeinfer.common.interrupts import signal_safe
from edgeinfer.weights import cache

_LITTLE_CAPACITY = 600  # on the Linux scheduler's scale of 1024
_HOT_CELSIUS = 80  # where a Raspberry Pi starts to throttle; an RK3588 starts at 85
_LOW_MEMORY_BYTES = 512 << 20  # about what the default model needs
_LOW_CACHE_BYTES = 1 << 30
_SLOW_KERNEL_ADVICE = {
    "generic": "this processor lacks AVX2 or NEON, so it is several times slower; in a VM, pass through the host CPU",
    "neon": "this processor lacks dot-product instructions, so prefill is slow; prefer short prompts",
}


@dataclass(frozen=True)
class Finding:
    topic: str
    found: str
    advice: str | None = None


@dataclass(frozen=True)
class Diagnosis:
    findings: list[Finding]

    def __str__(self) -> str:
        width = max(len(finding.topic) for finding in self.findings)
        lines = [f"{finding.topic:{width}}  {finding.found}" for finding in self.findings]
        advice = [f"- {finding.topic}: {finding.advice}" for finding in self.findings if finding.advice]
        return "\n".join([*lines, "", "Performance issues:" if advice else "No performance issues found.", *advice])


@signal_safe
def doctor(root: Path = Path("/")) -> Diagnosis:
    """Inspects the machine. `root` is the directory that contains `sys` and `proc`."""
    return Diagnosis([finding for check in CHECKS for finding in check(root)])


def _check_software(root: Path) -> Iterator[Finding]:
    packages = (f"{name} {_get_version(name)}" for name in ("edgeinfer", "numpy", "tokenizers", "huggingface_hub"))
    yield Finding("versions", f"{', '.join(packages)}, Python {platform.python_version()}")
    system = f"{platform.system()} {platform.release()} on {platform.machine()}"
    details = [hardware.get_board_name(root), system, " ".join(platform.libc_ver()).strip()]
    yield Finding("system", ", ".join([*filter(None, details), f"{os.sysconf('SC_PAGE_SIZE') >> 10} KiB pages"]))


def _check_cores(root: Path) -> Iterator[Finding]:
    cores = hardware.list_cores(root)
    fast_cpus = hardware.list_fast_cpus(root)
    threads = hardware.get_default_thread_count(root)
    clusters = Counter(core.max_khz for core in cores)
    found = ", ".join(f"{count} at up to {khz // 1000} MHz" if khz else f"{count}" for khz, count in clusters.items())
    only_little_cores = all(core.capacity and core.capacity < _LITTLE_CAPACITY for core in cores)
    advice = "only little cores are allowed; widen taskset or the cpuset"
    yield Finding("cores", found, advice if only_little_cores else None)
    physical = len({core.physical_id for core in cores if core.id in fast_cpus})
    advice = f"a CPU quota leaves {physical - threads} of {physical} fast cores idle; raise it, as with docker's --cpus"
    found = f"{threads}, on CPUs {', '.join(map(str, fast_cpus))}"
    if slow_cpus := hardware.list_slow_cpus(root):
        found += f"; CPUs {', '.join(map(str, slow_cpus))} join a prefill if that is faster"
    yield Finding("threads", found, advice if threads < physical else None)


def _check_clocks(root: Path) -> Iterator[Finding]:
    fast_cores = [core for core in hardware.list_cores(root) if core.id in hardware.list_fast_cpus(root)]
    governors = sorted({core.governor for core in fast_cores if core.governor})
    if governors:
        advice = (
            "the CPU frequency may lag behind the load; run "
            "`echo performance | sudo tee /sys/devices/system/cpu/cpufreq/policy*/scaling_governor`"
        )
        yield Finding("governor", ", ".join(governors), None if governors == ["performance"] else advice)
    clocks = [core.current_khz for core in fast_cores if core.current_khz]
    if clocks:
        limits = [(hardware.get_frequency_limit_khz(core, root), core.max_khz) for core in fast_cores]
        capped = [limit for limit, maximum in limits if limit and maximum and limit < 0.95 * maximum]
        advice = f"capped at {min(capped, default=0) // 1000} MHz; check the cooling, the power and scaling_max_freq"
        yield Finding("clock", f"{max(clocks) // 1000} MHz now", advice if capped else None)
    memory_clock = hardware.get_memory_frequency(root)
    if memory_clock:
        current_mhz, max_mhz = (hertz // 10**6 for hertz in memory_clock)
        advice = "this clock limits decode speed; run `echo performance | sudo tee /sys/class/devfreq/dmc/governor`"
        yield Finding("memory clock", f"{current_mhz} of {max_mhz} MHz", advice if current_mhz < max_mhz else None)
    celsius = hardware.get_max_temperature(root)
    if celsius:
        advice = "the processor throttles at about this temperature; add a heat sink or a fan"
        yield Finding("temperature", f"{celsius:.0f} C", advice if celsius >= _HOT_CELSIUS else None)


def _check_kernels(root: Path) -> Iterator[Finding]:
    usable = [kernels.name for kernels in _core.kernel_sets()]
    try:
        name = choose_kernels().name
    except DeviceError as error:
        yield Finding("kernels", f"none, of {', '.join(usable)}", str(error))
        return
    forced = f"EDGEINFER_ISA forces {name}; unset it to get {usable[-1]}"
    yield Finding(
        "kernels", f"{name}, of {', '.join(usable)}", _SLOW_KERNEL_ADVICE.get(name) if name == usable[-1] else forced
    )


def _check_memory(root: Path) -> Iterator[Finding]:
    available = hardware.get_available_memory(root)
    swap = hardware.get_free_swap(root)
    found = f"{_format_mib(available)} available" + (f", counting up to {_format_mib(swap)} of swap" if swap else "")
    advice = 'a model that does not fit fails to load, or swaps; close other programs, or use weights="int4"'
    found = found if available < sys.maxsize else "unknown"
    yield Finding("memory", found, advice if available - swap < _LOW_MEMORY_BYTES else None)
    mode = hardware.get_huge_page_mode(root)
    hints = {
        "never": "run `echo madvise | sudo tee /sys/kernel/mm/transparent_hugepage/enabled`",
        None: "use a kernel that is built with CONFIG_TRANSPARENT_HUGEPAGE",
    }
    advice = f"without them, decode reads memory more slowly; {hints.get(mode)}"
    yield Finding("huge pages", mode or "not in this kernel", advice if mode in hints else None)


def _check_cache(root: Path) -> Iterator[Finding]:
    used = sum(cache.list_entries().values())
    budget = cache.get_size_limit()
    found = f"{get_cache_directory()}, using {_format_mib(used)} of at most {_format_mib(budget)}"
    cause = "it has little free space" if budget else "it cannot be written"
    advice = f"{cause}, so loads may quantize again; point EDGEINFER_CACHE elsewhere, or load a packed model"
    yield Finding("cache", found, advice if budget < _LOW_CACHE_BYTES else None)


def _check_gpus(root: Path) -> Iterator[Finding]:
    for entry in opencl.list_devices():
        if entry["device"] is None:
            yield Finding("opencl", f"none: {entry['reason']}")
        else:
            choice = '"auto" selects it if the model fits' if entry["automatic"] else f'not "auto": {entry["reason"]}'
            description = f"{entry['name']} ({entry['kind']}, {_format_mib(entry['memory_bytes'])}), {entry['driver']}"
            yield Finding(entry["device"], f"{description}; {choice}")


def _check_npu(root: Path) -> Iterator[Finding]:
    entry = rknpu.get_status(root)
    yield Finding("rknpu", entry["found"], entry["advice"])


def _get_version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "(not installed)"


def _format_mib(byte_count: int) -> str:
    return f"{byte_count / 2**20:,.0f} MiB"


CHECKS: list[Callable[[Path], Iterator[Finding]]] = [
    _check_software,
    _check_cores,
    _check_clocks,
    _check_kernels,
    _check_gpus,
    _check_npu,
    _check_memory,
    _check_cache,
]
