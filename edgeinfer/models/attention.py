"""Attention components shared by the architectures."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from edgeinfer.checkpoint import Config
from edgeinfer.ir.program import Attention, Floats, Linear, Op
from edgeinfer.models.builder import MAX_HEAD_SIZE, MAX_LAYERS, MAX_QUERY_GROUP, MAX_WIDTH, Builder
from edgeinfer.models.rope import Rotary
from edgeinfer.models.views import Indices, get_stacked_rows

_MAX_UNSMOOTHED_QUERY_BIAS = 4  # about the largest magnitude of an ordinary query channel


@dataclass(frozen=True)
class Heads:
    queries: int
    keys: int
    size: int

    @staticmethod
    def read(
        config: Config,
        width: int,
        queries_key: str = "num_attention_heads",
        keys_key: str = "num_key_value_heads",
        size_key: str = "head_dim",
    ) -> Heads:
        queries = config.get_size(queries_key, limit=MAX_WIDTH // MAX_HEAD_SIZE)
        keys = config.get_size(keys_key, queries)
        size = config.get_size(size_key, width // queries)
        if queries % keys or queries // keys > MAX_QUERY_GROUP:
            expected = f"a divisor of the {queries} query heads, in groups of up to {MAX_QUERY_GROUP}"
            raise config.make_invalid_error(keys_key, expected)
        if size % 2 or not 0 < size <= MAX_HEAD_SIZE:
            raise config.make_invalid_error(size_key, f"even and at most {MAX_HEAD_SIZE}, not {size}")
        return Heads(queries, keys, size)

    def get_qkv_rows(self) -> dict[str, Indices]:
        """Returns the row indices of q, k and v in a fused matrix that stacks them in that order."""
        return get_stacked_rows(q=self.queries * self.size, k=self.keys * self.size, v=self.keys * self.size)


def project_qkv(b: Builder, x: Op, name: str, heads: Heads, *, bias: bool) -> list[Op]:
    return [
        b.linear(x, f"{name}.q_proj", heads.queries * heads.size, bias=bias),
        *project_kv(b, x, name, heads, bias=bias),
    ]


def project_kv(b: Builder, x: Op, name: str, heads: Heads, *, bias: bool) -> list[Op]:
    return [
        b.linear(x, f"{name}.{item}_proj", heads.keys * heads.size, bias=bias, keep_int8=item == "v") for item in "kv"
    ]


def project_fused_qkv(b: Builder, x: Op, name: str, rows: dict[str, Indices], *, bias: bool = False) -> list[Op]:
    return b.fused(x, name, rows, bias=bias, keep_int8="v")


def attend(
    b: Builder,
    name: str,
    q: Op,
    k: Op,
    v: Op,
    heads: Heads,
    rotary: Rotary,
    window: int | None = None,
    *,
    scale: float | None = None,
    soft_cap: float | None = None,
    query_rotary: Rotary | None = None,
) -> Op:
    """Applies RoPE to `q` and `k`, then emits causal attention."""
    bias = k.bias if isinstance(k, Linear) and not soft_cap else None  # centering the keys would alter capped scores
    center = None if bias is None else rotary.get_position_invariant_bias(bias, heads.size)
    smoothing = None
    if center is not None and isinstance(q, Linear) and q.bias is not None:
        smoothing = _compute_key_smoothing(rotary.get_position_invariant_bias(q.bias, heads.size), k.width, heads.size)
    q, k = b.rope(q, query_rotary or rotary, heads.size), b.rope(k, rotary, heads.size)
    scale = scale or heads.size**-0.5
    return b.emit(Attention(name, q.width, q, k, v, heads.size, scale, window, soft_cap, center, smoothing))


def _compute_key_smoothing(query_bias: Floats, kv_width: int, head_size: int) -> Floats | None:
    """Returns `Attention.key_smoothing`, or None if no channel of `query_bias` is an outlier.

    A query bias of 100, as in Qwen2, multiplies the rounding error of a key by 100. As in SmoothQuant, the square root
    of such a channel's magnitude moves to the keys, where centering has left that channel small.
    """
    magnitudes = np.abs(query_bias).reshape(kv_width // head_size, -1, head_size).mean(axis=1).ravel()
    factors: Floats = np.sqrt(np.maximum(magnitudes / _MAX_UNSMOOTHED_QUERY_BIAS, 1), dtype=np.float32)
    return factors if factors.max() > 1 else None


def match_layer_types(config: Config, kind: str, default: Callable[[int], bool]) -> list[bool]:
    """Returns whether each layer has type `kind` rather than full attention.

    The config's `layer_types` decides if present, otherwise `default(layer_index)`.
    """
    count = config.get_size("num_hidden_layers", limit=MAX_LAYERS)
    kinds = config.get("layer_types")
    if kinds is None:
        return [default(index) for index in range(count)]
    if (
        not isinstance(kinds, list)
        or len(kinds) != count
        or any(item not in (kind, "full_attention") for item in kinds)
    ):
        raise config.make_invalid_error("layer_types", f"full_attention or {kind} for each of the {count} layers")
    return [item == kind for item in kinds]


def read_windows(config: Config, is_sliding: Callable[[int], bool]) -> list[int | None]:
    """Returns each layer's sliding window size, or None for full attention."""
    window = config.get_size("sliding_window", 0) or None
    return [window if sliding else None for sliding in match_layer_types(config, "sliding_attention", is_sliding)]
