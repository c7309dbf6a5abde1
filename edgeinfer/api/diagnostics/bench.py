"""`bench`: measures a model's speed and memory on this machine, and compares them with the machine's roofline."""

from dataclasses import dataclass
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from edgeinfer import _core
from edgeinfer.api.loading import LOAD_DEFAULTS, Source, load, resolve_source
from edgeinfer.api.model import Model
from edgeinfer.backends import Device
from edgeinfer.backends.cpu import CpuDevice
from edgeinfer.backends.opencl.device import OpenClDevice
from edgeinfer.common import hardware
from edgeinfer.common.errors import InputError
from edgeinfer.common.hardware import guard_allocation
from edgeinfer.common.interrupts import signal_safe
from edgeinfer.common.options import format_value, validate_options
from edgeinfer.common.results import Stats
from edgeinfer.weights.resolver import resolve_checkpoint

# Rounds repeat until either limit is reached, so a slow board runs only one.
_MAX_ROUNDS = 7
_MAX_SECONDS = 3.0
_PROBE_BYTES = 256 << 20


@dataclass(frozen=True)
class Speed:
    """A measured throughput and its roofline.

    `ceiling` counts only the weights: their int8 multiply-adds for prefill, and their bytes for decode. It is None if
    the device's peak rate is not measured.
    """

    tokens: int
    tokens_per_second: float
    ceiling: float | None

    def __str__(self) -> str:
        line = f"{self.tokens_per_second:,.1f} tokens/s over {self.tokens}"
        if self.ceiling is None:
            return line
        return f"{line}, {self.tokens_per_second / self.ceiling:.0%} of the ceiling of {self.ceiling:,.1f}"


@dataclass(frozen=True)
class Benchmark:
    model: str
    weights: str
    device: str
    kernels: str
    threads: int
    load_s: float
    prefill: Speed
    decode: Speed
    weight_bytes: int
    peak_rss_bytes: int
    bytes_per_second: float | None
    int8_macs_per_second: float | None

    def __str__(self) -> str:
        peaks = [
            self.bytes_per_second and f"reads {self.bytes_per_second / 1e9:,.1f} GB/s",
            self.int8_macs_per_second and f"does {self.int8_macs_per_second / 1e9:,.0f} G int8 multiply-adds/s",
        ]
        return (
            f"model    {self.model} at {self.weights}\n"
            f"device   {self.device} ({self.kernels}), threads: {self.threads}\n"
            f"machine  {', '.join(peak for peak in peaks if peak) or 'not measured on this device'}\n"
            f"load     {self.load_s:.2f} s\n"
            f"prefill  {self.prefill}\n"
            f"decode   {self.decode}\n"
            f"memory   {self.peak_rss_bytes / 2**20:,.0f} MiB at peak, {self.weight_bytes / 2**20:,.0f} MiB of weights"
        )


class _ModelCosts(NamedTuple):
    weight_bytes: int
    macs_per_prompt_token: int
    bytes_per_decode_step: int


@signal_safe
def bench(
    source: Source | None = None, *, prompt_tokens: int = 128, new_tokens: int = 32, **settings: Any
) -> Benchmark:
    """Loads a model with `load`'s options, and times greedy completions of random token ids."""
    validate_options(dict.fromkeys(settings), LOAD_DEFAULTS)
    for name, count in (("prompt_tokens", prompt_tokens), ("new_tokens", new_tokens)):
        if type(count) is not int or count < 1:
            raise InputError(f"{name} is {format_value(count)}", hint="use a positive integer")
    source = resolve_source(source)
    resolve_checkpoint(source, settings.get("adapter")).close()  # keeps any download out of the load time
    start = perf_counter()
    with load(source, **settings) as model:
        load_s = perf_counter() - start
        engine = model.engine
        rounds = _run_rounds(model, prompt_tokens, new_tokens)
        costs = _compute_costs(model)
    peak_rss_bytes = hardware.get_peak_rss_bytes()  # before the bandwidth probe allocates its buffer
    bytes_per_second, macs_per_second = _measure_peak_rates(
        engine.device, engine.runtime.cpu.threads, rounds[-1].devices
    )
    return Benchmark(
        model=str(source),
        weights=engine.precision,
        device=engine.device.name,
        kernels=engine.runtime.cpu.kernels.name if isinstance(engine.device, CpuDevice) else engine.device.identity,
        threads=engine.runtime.cpu.threads,
        load_s=load_s,
        prefill=Speed(
            prompt_tokens,
            prompt_tokens / median(stats.prefill_s for stats in rounds),
            macs_per_second / costs.macs_per_prompt_token if macs_per_second and engine.precision != "float" else None,
        ),
        decode=Speed(
            new_tokens,
            new_tokens / median(stats.decode_s + stats.sample_s for stats in rounds),
            bytes_per_second and bytes_per_second / costs.bytes_per_decode_step,
        ),
        weight_bytes=costs.weight_bytes,
        peak_rss_bytes=peak_rss_bytes,
        bytes_per_second=bytes_per_second,
        int8_macs_per_second=macs_per_second,
    )


def _run_rounds(model: Model, prompt_tokens: int, new_tokens: int) -> list[Stats]:
    engine = model.engine
    random = np.random.default_rng(0)
    if prompt_tokens + new_tokens >= engine.info.context_length:
        raise InputError(
            f"{prompt_tokens} prompt tokens and {new_tokens} new ones leave no room in a context of "
            f"{engine.info.context_length}",
            hint="use fewer tokens, or a larger context",
        )

    def measure_generation(token_count: int, step_count: int) -> Stats:
        ids = random.integers(engine.info.vocab_size, size=token_count)  # new each time, to miss the prefix cache
        return model.generate(ids, max_new_tokens=step_count + 1, temperature=0, ignore_eos=True, speculate=False).stats

    measure_generation(1, 1)  # warms up the worker threads and the CPU clocks
    deadline = perf_counter() + _MAX_SECONDS
    rounds = [measure_generation(prompt_tokens, new_tokens)]
    while len(rounds) < _MAX_ROUNDS and perf_counter() < deadline:
        rounds.append(measure_generation(prompt_tokens, new_tokens))
    return rounds


def _compute_costs(model: Model) -> _ModelCosts:
    loaded = model.engine.runner.weights
    weights = model.engine.decoder.program.weights
    macs = sum(weight.n * weight.k for weight in weights if weight.role != "vocabulary")
    step_bytes = sum(_core.Matrix.bytes(loaded.formats[weight], weight.n, weight.k) for weight in weights)
    return _ModelCosts(loaded.nbytes, macs, step_bytes)


def _measure_peak_rates(device: Device, threads: int, stages: dict[str, str]) -> tuple[float | None, float | None]:
    """Returns the bytes per second of the decode device, and the int8 multiply-adds per second of the prefill one."""
    if isinstance(device, OpenClDevice):
        return device.context.measure_bandwidth(), None
    if stages["decode"] not in ("cpu", "rknpu", "torch:cpu"):  # the devices that read host memory
        return None, None
    bytes_per_second, macs_per_second = _measure_cpu_peak_rates(threads)
    return bytes_per_second, macs_per_second if stages["prefill"] == "cpu" else None


def _measure_cpu_peak_rates(threads: int) -> tuple[float, float]:
    cpu = CpuDevice(threads)
    try:
        with guard_allocation("measuring memory bandwidth", _PROBE_BYTES, "close other programs"):
            return _core.measure_roofline(cpu.kernels, cpu.pool)
    finally:
        cpu.pool.stop()
