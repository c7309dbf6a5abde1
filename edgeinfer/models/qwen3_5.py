"""Qwen3.5's language model: mostly Gated DeltaNet layers, and between them Qwen3's attention with an output gate."""

from dataclasses import replace

import numpy as np

from edgeinfer.checkpoint import Config
from edgeinfer.ir.program import DeltaRule, Linear, Op
from edgeinfer.models.attention import Heads, attend, match_layer_types, project_kv
from edgeinfer.models.blocks import (
    RmsNorm,
    activate,
    finish_decoder,
    gated_mlp,
    input_embeddings,
    list_layers,
    read_epsilon,
    read_text_config,
)
from edgeinfer.models.builder import MAX_HEAD_SIZE, MAX_TAPS, MAX_WIDTH, Builder, Decoder
from edgeinfer.models.qwen_vl import find_text_prefix, with_interleaved_axes
from edgeinfer.models.rope import Rotary, read_rotary, read_rotary_dim


def qwen3_5(b: Builder, config: Config) -> Decoder:
    config = read_text_config(config).with_defaults(max_position_embeddings=32768, head_dim=256)
    prefix = find_text_prefix(b)
    config.require_values(hidden_act="silu", attn_output_gate=True, attention_bias=False)
    b.ignore_tensors("mtp.")
    x = input_embeddings(b, config)
    norm = RmsNorm(b, read_epsilon(config, "rms_norm_eps", 1e-6), offset=1)
    heads = Heads.read(config, x.width)
    rotary = read_rotary(config, read_rotary_dim(config, heads.size, 0.25))
    period = config.get_size("full_attention_interval", 4)
    kinds = match_layer_types(config, "linear_attention", lambda index: (index + 1) % period > 0)
    for layer, recurrent in zip(list_layers(config, f"{prefix}.layers"), kinds, strict=True):
        h = norm(x, f"{layer}.input_layernorm")
        if recurrent:
            x = _gated_delta_net(b, h, f"{layer}.linear_attn", config, replace(norm, offset=0), residual=x)
        else:
            x = _gated_attention(b, h, f"{layer}.self_attn", heads, rotary, norm, residual=x)
        x = gated_mlp(b, norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp", config, "silu", residual=x)
    decoder = finish_decoder(b, norm(x, f"{prefix}.norm"), config, f"{prefix}.embed_tokens", "lm_head")
    return with_interleaved_axes(decoder, [11, 11, 10])


def _gated_attention(b: Builder, x: Op, name: str, heads: Heads, rotary: Rotary, norm: RmsNorm, *, residual: Op) -> Op:
    rows = np.arange(2 * heads.queries * heads.size).reshape(heads.queries, 2, heads.size)
    q, gate = b.fused(x, f"{name}.q_proj", {"q": rows[:, 0].ravel(), "gate": rows[:, 1].ravel()})
    k, v = project_kv(b, x, name, heads, bias=False)
    q, k = norm(q, f"{name}.q_norm", heads.size), norm(k, f"{name}.k_norm", heads.size)
    attention_output = activate(b, gate, "sigmoid", attend(b, name, q, k, v, heads, rotary))
    return b.linear(attention_output, f"{name}.o_proj", x.width, addend=residual)


def _gated_delta_net(b: Builder, x: Op, name: str, config: Config, norm: RmsNorm, *, residual: Op) -> Op:
    key_heads = config.get_size("linear_num_key_heads", 16)
    heads = config.get_size("linear_num_value_heads", 32, limit=MAX_WIDTH // MAX_HEAD_SIZE)
    if heads % key_heads:
        raise config.make_invalid_error("linear_num_key_heads", f"a divisor of the {heads} value heads")
    key_size, size = (config.get_size(f"linear_{item}_head_dim", 128, limit=MAX_HEAD_SIZE) for item in ("key", "value"))

    project_qkv = b.linear(x, f"{name}.in_proj_qkv", 2 * key_heads * key_size + heads * size)
    gate = b.linear(x, f"{name}.in_proj_z", heads * size)
    write = b.linear(x, f"{name}.in_proj_b", heads, keep_int8=True)
    weight = replace(b.matrix(f"{name}.in_proj_a.weight", heads, x.width), role="keep_int8")
    step = b.emit(Linear(f"{name}.in_proj_a", heads, x, weight, b.vector(f"{name}.dt_bias", heads)))
    taps = b.vector(
        f"{name}.conv1d.weight", project_qkv.width, 1, config.get_size("linear_conv_kernel_dim", 4, limit=MAX_TAPS)
    )
    rates = np.exp(b.vector(f"{name}.A_log", heads))
    attention_output = b.emit(
        DeltaRule(name, gate.width, project_qkv, step, write, taps[:, 0].T.copy(), rates, key_size)
    )
    gated = activate(b, gate, "silu", norm(attention_output, f"{name}.norm", size))
    return b.linear(gated, f"{name}.out_proj", x.width, addend=residual)
