"""Gemma, in the Hugging Face and gemma_pytorch layouts: Llama with 1 + w norm gains, GELU and scaled embeddings."""

from dataclasses import replace

from edgeinfer.checkpoint import Config, gemma_pytorch
from edgeinfer.ir.program import Function
from edgeinfer.models.attention import Heads, attend, project_fused_qkv, project_qkv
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


def gemma(b: Builder, config: Config) -> Decoder:
    config = config.with_defaults(max_position_embeddings=8192, head_dim=256, tie_word_embeddings=True)
    config.require_values(use_bidirectional_attention=False)
    x = input_embeddings(b, config)
    norm = RmsNorm(b, read_epsilon(config, "rms_norm_eps", 1e-6), offset=1)
    activation = _read_gemma_activation(config)
    heads = Heads.read(config, x.width)
    bias = config.get_flag("attention_bias", False)
    rotary = read_rotary(config, heads.size)
    is_gemma_pytorch = b.has(gemma_pytorch.EMBEDDING_TENSOR_NAME)
    for layer in list_layers(config, "model.layers"):
        h = norm(x, f"{layer}.input_layernorm")
        name = f"{layer}.self_attn"
        if is_gemma_pytorch:
            q, k, v = project_fused_qkv(b, h, f"{name}.qkv_proj", heads.get_qkv_rows())
        else:
            q, k, v = project_qkv(b, h, name, heads, bias=bias)
        x = b.linear(attend(b, name, q, k, v, heads, rotary), f"{name}.o_proj", x.width, bias=bias, addend=x)
        x = gated_mlp(b, norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp", config, activation, residual=x)
    b.ignore_tensors("freqs_cis")
    embedding_name = (
        gemma_pytorch.EMBEDDING_TENSOR_NAME.removesuffix(".weight") if is_gemma_pytorch else "model.embed_tokens"
    )
    return replace(
        finish_decoder(b, norm(x, "model.norm"), config, embedding_name, "lm_head"), embedding_scale=x.width**0.5
    )


def _read_gemma_activation(config: Config) -> Function:
    if "hidden_activation" in config:
        return read_activation(config, "hidden_activation")
    # Early configs specify "gelu" but mean its tanh approximation.
    return "gelu_tanh" if config.get("hidden_act", "gelu") == "gelu" else read_activation(config)
