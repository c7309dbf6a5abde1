"""Qwen 1: fused Q/K/V with a bias, and dynamic NTK and logn scaling beyond the trained length."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from edgeinfer.checkpoint import Config
from edgeinfer.ir.program import Floats
from edgeinfer.models.attention import Heads, attend, project_fused_qkv
from edgeinfer.models.blocks import RmsNorm, activate, finish_decoder, input_embeddings, list_layers, read_epsilon
from edgeinfer.models.builder import MAX_WIDTH, Builder, Decoder
from edgeinfer.models.rope import Rotary, compute_frequencies, read_base


def qwen(b: Builder, config: Config) -> Decoder:
    config = config.with_defaults(max_position_embeddings=8192)
    config.require_values(rotary_pct=1, use_cache_quantization=False)
    x = input_embeddings(b, config)
    norm = RmsNorm(b, read_epsilon(config, "layer_norm_epsilon", 1e-6))
    bias = not config.get_flag("no_bias", True)
    heads = Heads.read(config, x.width, size_key="kv_channels")
    intermediate_size = config.get_size("intermediate_size", limit=MAX_WIDTH) // 2
    for_keys, for_queries = _read_rotaries(config, heads.size)
    for layer in list_layers(config, "transformer.h"):
        q, k, v = project_fused_qkv(
            b, norm(x, f"{layer}.ln_1"), f"{layer}.attn.c_attn", heads.get_qkv_rows(), bias=True
        )
        attention_output = attend(b, f"{layer}.attn", q, k, v, heads, for_keys, query_rotary=for_queries)
        x = b.linear(attention_output, f"{layer}.attn.c_proj", x.width, bias=bias, addend=x)
        h = norm(x, f"{layer}.ln_2")
        gate, up = (b.linear(h, f"{layer}.mlp.{name}", intermediate_size, bias=bias) for name in ("w2", "w1"))
        x = b.linear(activate(b, gate, "silu", up), f"{layer}.mlp.c_proj", x.width, bias=bias, addend=x)
    return finish_decoder(b, norm(x, "transformer.ln_f"), config, "transformer.wte", "lm_head")


@dataclass(frozen=True, eq=False, kw_only=True)
class _Rotary(Rotary):
    base: float
    trained: int
    dynamic_ntk: bool  # the base increases with each doubling of the prompt length, and is fixed while decoding
    logn: bool  # scales queries beyond the trained length by the logarithm of their position

    def get_frequencies(self, length: int) -> Floats:
        if length <= self.trained or not self.dynamic_ntk:
            return self.frequencies
        size = 2 * len(self.frequencies)
        alpha = 2 ** math.ceil(math.log2(length / self.trained) + 1) - 1
        return compute_frequencies(self.base * alpha ** (size / max(size - 2, 1)), size)

    def compute_tables(self, positions: NDArray[np.int32], length: int) -> tuple[Floats, Floats]:
        cos, sin = super().compute_tables(positions, length)
        if not self.logn or positions.max() < self.trained:
            return cos, sin
        gains = np.maximum(np.log(positions + 1.0) / math.log(self.trained), 1).astype(np.float32)[:, None]
        return cos * gains, sin * gains


def _read_rotaries(config: Config, size: int) -> list[Rotary]:
    """Returns the RoPE for keys and the RoPE for queries."""
    base = read_base(config, "rotary_emb_base")
    trained = config.get_size("seq_length")
    if trained < 2:
        raise config.make_invalid_error("seq_length", "above 1")
    dynamic_ntk = config.get_flag("use_dynamic_ntk", True)
    return [
        _Rotary(compute_frequencies(base, size), base=base, trained=trained, dynamic_ntk=dynamic_ntk, logn=logn)
        for logn in (False, config.get_flag("use_logn_attn", True))
    ]
