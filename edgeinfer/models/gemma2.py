"""Gemma 2: Gemma with a norm after each block too, soft caps, and a window on every other layer."""

from collections.abc import Callable
from dataclasses import replace

from edgeinfer.checkpoint import Config
from edgeinfer.ir.program import Add, Op
from edgeinfer.models.attention import Heads, attend, project_qkv, read_windows
from edgeinfer.models.blocks import (
    RmsNorm,
    finish_decoder,
    gated_mlp,
    input_embeddings,
    list_layers,
    read_activation,
    read_epsilon,
)
from edgeinfer.models.builder import Builder, Decoder
from edgeinfer.models.rope import read_positive_number, read_rotary

# A multimodal checkpoint's text_config omits settings that equal these defaults.
DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}


def gemma2(b: Builder, config: Config) -> Decoder:
    config = config.with_defaults(**DEFAULTS, max_position_embeddings=8192)
    config = config.with_defaults(attn_logit_softcapping=50, final_logit_softcapping=30)
    heads, scale = read_heads(config)
    rotary = read_rotary(config, heads.size)
    cap = _read_soft_cap(config, "attn_logit_softcapping")
    windows = read_windows(config, lambda index: index % 2 == 0)

    def emit_attention(name: str, index: int, q: Op, k: Op, v: Op) -> Op:
        return attend(b, name, q, k, v, heads, rotary, windows[index], scale=scale, soft_cap=cap)

    return build_sandwich_decoder(b, config, "model", "lm_head", heads, emit_attention)


def build_sandwich_decoder(
    b: Builder,
    config: Config,
    prefix: str,
    head: str,
    heads: Heads,
    emit_attention: Callable[[str, int, Op, Op, Op], Op],
) -> Decoder:
    """Builds a decoder with a norm before and after each block. `emit_attention` maps Q/K/V to attention output."""
    config.require_values(use_bidirectional_attention=False)
    x = input_embeddings(b, config)
    norm = read_norm(b, config)
    bias = config.get_flag("attention_bias", False)
    function = read_activation(config, "hidden_activation", "gelu_pytorch_tanh")
    for index, layer in enumerate(list_layers(config, f"{prefix}.layers")):
        name = f"{layer}.self_attn"
        q, k, v = project_qkv(b, norm(x, f"{layer}.input_layernorm"), name, heads, bias=bias)
        h = b.linear(emit_attention(name, index, q, k, v), f"{name}.o_proj", x.width, bias=bias)
        x = b.emit(Add(f"{name}.residual", x.width, x, norm(h, f"{layer}.post_attention_layernorm")))
        h = gated_mlp(b, norm(x, f"{layer}.pre_feedforward_layernorm"), f"{layer}.mlp", config, function, residual=None)
        x = b.emit(Add(f"{layer}.mlp.residual", x.width, x, norm(h, f"{layer}.post_feedforward_layernorm")))
    decoder = finish_decoder(b, norm(x, f"{prefix}.norm"), config, f"{prefix}.embed_tokens", head)
    return replace(decoder, embedding_scale=x.width**0.5, logit_cap=_read_soft_cap(config, "final_logit_softcapping"))


def read_heads(config: Config) -> tuple[Heads, float]:
    """Returns the head configuration and the attention score scale."""
    return Heads.read(config, config.get_size("hidden_size")), read_positive_number(
        config, "query_pre_attn_scalar", 256
    ) ** -0.5


def read_norm(b: Builder, config: Config) -> RmsNorm:
    return RmsNorm(b, read_epsilon(config, "rms_norm_eps", 1e-6), offset=1)


def _read_soft_cap(config: Config, key: str) -> float | None:
    if key in config and not 1e-3 < config.get_number(key) < 1e6:
        raise config.make_invalid_error(key, "a positive number below a million")
    return config.get_number(key, 0) or None
