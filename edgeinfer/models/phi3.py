"""Phi-3, Phi-3.5 and Phi-4: Llama with fused projections, and with LongRoPE in the long-context models."""

from edgeinfer.checkpoint import Config
from edgeinfer.models.attention import Heads, attend, project_fused_qkv
from edgeinfer.models.blocks import (
    RmsNorm,
    finish_decoder,
    input_embeddings,
    list_layers,
    project_fused_gate,
    read_activation,
    read_epsilon,
)
from edgeinfer.models.builder import MAX_WIDTH, Builder, Decoder
from edgeinfer.models.rope import read_rotary, read_rotary_dim, read_rule


def phi3(b: Builder, config: Config) -> Decoder:
    config, rule = config.with_defaults(max_position_embeddings=4096), read_rule(config)
    if rule.get("rope_type", rule.get("type")) == "yarn":  # LongRoPE's name in the first releases
        rule = Config(rule.as_dict() | {"rope_type": "longrope"}, rule.origin)
    x = input_embeddings(b, config)
    norm = RmsNorm(b, read_epsilon(config, "rms_norm_eps", 1e-5))
    function = read_activation(config)
    heads = Heads.read(config, x.width)
    window = config.get_size("sliding_window", 0) or None
    rotary = read_rotary(config, read_rotary_dim(config, heads.size, 1), rule)
    intermediate_size = config.get_size("intermediate_size", limit=MAX_WIDTH)
    for layer in list_layers(config, "model.layers"):
        name = f"{layer}.self_attn"
        q, k, v = project_fused_qkv(b, norm(x, f"{layer}.input_layernorm"), f"{name}.qkv_proj", heads.get_qkv_rows())
        x = b.linear(attend(b, name, q, k, v, heads, rotary, window), f"{name}.o_proj", x.width, addend=x)
        h = project_fused_gate(
            b, norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp.gate_up_proj", intermediate_size, function
        )
        x = b.linear(h, f"{layer}.mlp.down_proj", x.width, addend=x)
    return finish_decoder(b, norm(x, "model.norm"), config, "model.embed_tokens", "lm_head")
