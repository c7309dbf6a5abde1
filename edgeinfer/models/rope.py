"""RoPE tables. Scaling rules only change the frequencies and amplitude, so kernels are independent of them."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from edgeinfer.checkpoint import Config
from edgeinfer.common.errors import UnsupportedError
from edgeinfer.ir.program import Floats

MAX_POSITIONS = 1 << 24  # the limit of consecutive integers in float32


@dataclass(frozen=True, eq=False)
class Rotary:
    frequencies: Floats  # radians per position, for each pair
    amplitude: float = 1.0
    # The sequence length up to which these tables are valid. Beyond it, some rules change every position's angle.
    limit: int = MAX_POSITIONS
    # A sequence that grows past this length is recomputed with the tables for its new length.
    switch_length: int = MAX_POSITIONS
    # M-RoPE: the position axis of each pair: time (0), image y (1) or image x (2).
    axes: NDArray[np.intp] | None = None

    def get_frequencies(self, length: int) -> Floats:
        """Returns the frequencies for all positions of a sequence whose prompt has `length` tokens."""
        return self.frequencies

    def compute_tables(self, positions: NDArray[np.int32], length: int) -> tuple[Floats, Floats]:
        # In float32, as in training: the rounding of a large angle is part of the model.
        coordinates = (
            positions[:, None] if self.axes is None or positions.ndim == 1 else positions.take(self.axes, axis=1)
        )
        angles = coordinates.astype(np.float32) * self.get_frequencies(length)
        cos, sin = np.cos(angles), np.sin(angles)
        return (cos, sin) if self.amplitude == 1 else (cos * self.amplitude, sin * self.amplitude)

    def get_position_invariant_bias(self, bias: Floats, head_size: int) -> Floats:
        """Returns `bias` without the RoPE pairs that rotate by one radian or more over 4096 positions.

        Qwen2 has key biases in the hundreds in the remaining low-frequency pairs.
        """
        slow = (self.frequencies < 1 / 4096) * np.float32(self.amplitude)
        kept = np.concatenate([slow, slow, np.ones(head_size - 2 * len(slow), np.float32)])
        return bias * np.resize(kept, len(bias))


@dataclass(frozen=True, eq=False, kw_only=True)
class LongRotary(Rotary):
    """LongRoPE: one set of frequencies up to the original length, and another for all of a longer sequence."""

    long_frequencies: Floats

    def get_frequencies(self, length: int) -> Floats:
        return self.long_frequencies if length > self.switch_length else self.frequencies


def compute_frequencies(base: float, size: int) -> Floats:
    """Returns the unscaled frequencies for a rotary dimension of `size`."""
    return (1 / base ** (np.arange(0, size, 2) / size)).astype(np.float32)


def read_base(config: Config, key: str, default: float = 10000) -> float:
    base = config.get_number(key, default)
    if base <= 1:
        raise config.make_invalid_error(key, "above 1")
    return base


def read_rule(config: Config) -> Config:
    return config.get_section("rope_scaling" if "rope_scaling" in config else "rope_parameters")


def read_rotary_dim(config: Config, head_size: int, default_fraction: float) -> int:
    """Returns the rotary dimension, for architectures that may apply RoPE to only part of each head."""
    key = "partial_rotary_factor"
    rule = read_rule(config)
    section = rule if key in rule else config
    size = head_size * section.get_number(key, default_fraction)
    if not 2 <= size <= head_size or int(size) % 2:
        raise section.make_invalid_error(key, f"a fraction that selects an even number of a head's {head_size} values")
    return int(size)


def read_rotary(config: Config, size: int, rule: Config | None = None) -> Rotary:
    """Returns the RoPE for a rotary dimension of `size`. `rule` defaults to `rope_scaling` or `rope_parameters`."""
    rule = rule or read_rule(config)
    context = config.get_size("max_position_embeddings")
    base = read_base(rule if "rope_theta" in rule else config, "rope_theta")
    frequencies = compute_frequencies(base, size)
    original = config.get_size(
        "original_max_position_embeddings", rule.get_size("original_max_position_embeddings", context)
    )
    kind = rule.get_string("rope_type", rule.get_string("type", "default"))
    match kind:
        case "default" | "mrope":  # the architecture assigns the axes
            return Rotary(frequencies)
        case "dynamic":
            return Rotary(frequencies, limit=context)
        case "linear":
            return Rotary(frequencies / read_positive_number(rule, "factor"))
        case "llama3":
            rotation_counts = original * frequencies / (2 * math.pi)
            low = rule.get_number("low_freq_factor")
            high = rule.get_number("high_freq_factor")
            return Rotary(
                _blend_frequencies(
                    frequencies, read_positive_number(rule, "factor"), _compute_ramp(rotation_counts, low, high)
                )
            )
        case "yarn":
            return _read_yarn(
                rule, frequencies, base, original, read_positive_number(rule, "factor", context / original)
            )
        case "longrope" | "su":
            return _read_long_rope(rule, frequencies, original, context)
    raise UnsupportedError(
        f"{rule.origin}: the RoPE scaling {kind!r} is not supported",
        hint="use a model with linear, dynamic, llama3, yarn or longrope",
    )


def _read_long_rope(rule: Config, frequencies: Floats, original: int, context: int) -> Rotary:
    rule.require_values(short_mscale=None, long_mscale=None)

    def scale_frequencies(key: str) -> Floats:
        factors = rule.get(key)
        usable = isinstance(factors, list) and all(type(f) in (int, float) and 1e-6 < f < 1e6 for f in factors)
        if not usable or len(factors) != len(frequencies):
            raise rule.make_invalid_error(key, f"a list of {len(frequencies)} positive numbers")
        result: Floats = np.divide(frequencies, factors, dtype=np.float32)
        return result

    stretch = max(read_positive_number(rule, "factor", context / original), 1)
    amplitude = rule.get_number("attention_factor", math.sqrt(1 + math.log(stretch, max(original, 2))))
    return LongRotary(
        scale_frequencies("short_factor"),
        amplitude,
        switch_length=original,
        long_frequencies=scale_frequencies("long_factor"),
    )


def _read_yarn(rule: Config, frequencies: Floats, base: float, original: int, factor: float) -> Rotary:
    pairs = len(frequencies)

    def find_pair_with_rotations(times: float) -> float:
        return pairs * math.log(original / (times * 2 * math.pi)) / math.log(base)

    def amplitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    low = find_pair_with_rotations(read_positive_number(rule, "beta_fast", 32))
    high = find_pair_with_rotations(read_positive_number(rule, "beta_slow", 1))
    if rule.get_flag("truncate", True):
        low = math.floor(low)
        high = math.ceil(high)
    kept = 1 - _compute_ramp(np.arange(pairs, dtype=np.float32), max(low, 0), min(high, 2 * pairs - 1))
    above = rule.get_number("mscale", 0)
    below = rule.get_number("mscale_all_dim", 0)
    default = amplitude(above) / amplitude(below) if above and below else amplitude(1)
    return Rotary(_blend_frequencies(frequencies, factor, kept), rule.get_number("attention_factor", default))


def _compute_ramp(values: Floats, low: float, high: float) -> Floats:
    ramp: Floats = np.clip((values - low) / (high - low or 0.001), 0, 1)
    return ramp


def _blend_frequencies(frequencies: Floats, factor: float, kept: Floats) -> Floats:
    """Interpolates between `frequencies / factor` (`kept` = 0) and `frequencies` (`kept` = 1)."""
    blend: Floats = frequencies * kept + frequencies / factor * (1 - kept)
    return blend


def read_positive_number(config: Config, key: str, default: float = 0) -> float:
    value = config.get_number(key, default)
    if value <= 0:
        raise config.make_invalid_error(key, "a positive number")
    return value
