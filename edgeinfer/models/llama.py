"""Llama 1 to 3 and SmolLM, and the decoder that Qwen2 and Mistral share with them."""

from collections.abc import Sequence

from edgeinfer.checkpoint import Config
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
from edgeinfer.models.rope import read_rotary


def llama(b: Builder, config: Config, prefix: str = "model", head: str = "lm_head") -> Decoder:
    config = config.with_defaults(max_position_embeddings=2048)
    bias = config.get_flag("attention_bias", False)
    mlp_bias = config.get_flag("mlp_bias", False)
    return llama_like(b, config, prefix, head, qkv_bias=bias, output_bias=bias, mlp_bias=mlp_bias)


def llama_like(
    b: Builder,
    config: Config,
    prefix: str,
    head: str,
    windows: Sequence[int | None] = (),
    *,
    qkv_bias: bool = False,
    output_bias: bool = False,
    mlp_bias: bool = False,
) -> Decoder:
    x = input_embeddings(b, config)
    norm = RmsNorm(b, read_epsilon(config, "rms_norm_eps", 1e-6))
    function = read_activation(config)
    heads = Heads.read(config, x.width)
    rotary = read_rotary(config, heads.size)
    for index, layer in enumerate(list_layers(config, f"{prefix}.layers")):
        name = f"{layer}.self_attn"
        q, k, v = project_qkv(b, norm(x, f"{layer}.input_layernorm"), name, heads, bias=qkv_bias)
        attention_output = attend(b, name, q, k, v, heads, rotary, windows[index] if windows else None)
        x = b.linear(attention_output, f"{name}.o_proj", x.width, bias=output_bias, addend=x)
        h = norm(x, f"{layer}.post_attention_layernorm")
        x = gated_mlp(b, h, f"{layer}.mlp", config, function, residual=x, bias=mlp_bias)
    return finish_decoder(b, norm(x, f"{prefix}.norm"), config, f"{prefix}.embed_tokens", head)
