"""Qwen3: Qwen2 without its biases, and with a norm on each head of the queries and keys."""

from dataclasses import replace

from edgeinfer.checkpoint import Config
from edgeinfer.ir.program import Add
from edgeinfer.models.attention import Heads, attend, project_qkv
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
from edgeinfer.models.qwen2 import read_optional_windows
from edgeinfer.models.rope import read_rotary


def qwen3(b: Builder, config: Config, prefix: str = "model", extras: int = 0) -> Decoder:
    """Adds the input `extras.N` (DeepStack) after each of the first `extras` layers."""
    config = config.with_defaults(max_position_embeddings=32768, head_dim=128)
    x = input_embeddings(b, config)
    norm = RmsNorm(b, read_epsilon(config, "rms_norm_eps", 1e-6))
    function = read_activation(config)
    heads = Heads.read(config, x.width)
    bias = config.get_flag("attention_bias", False)
    rotary = read_rotary(config, heads.size)
    windows = read_optional_windows(config)
    for index, layer in enumerate(list_layers(config, f"{prefix}.layers")):
        name = f"{layer}.self_attn"
        q, k, v = project_qkv(b, norm(x, f"{layer}.input_layernorm"), name, heads, bias=bias)
        q, k = norm(q, f"{name}.q_norm", heads.size), norm(k, f"{name}.k_norm", heads.size)
        attention_output = attend(b, name, q, k, v, heads, rotary, windows[index])
        x = b.linear(attention_output, f"{name}.o_proj", x.width, bias=bias, addend=x)
        x = gated_mlp(b, norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp", config, function, residual=x)
        if index < extras:
            x = b.emit(Add(f"{layer}.deepstack", x.width, x, b.input(f"extras.{index}", x.width)))
    decoder = finish_decoder(b, norm(x, f"{prefix}.norm"), config, f"{prefix}.embed_tokens", "lm_head")
    return replace(decoder, extras_count=extras)
