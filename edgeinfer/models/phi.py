"""Phi-1.5 and Phi-2: parallel attention and ungated MLP, layer norms, and a bias on every projection."""

from edgeinfer.checkpoint import Config
from edgeinfer.ir.program import Function, Op
from edgeinfer.models.attention import Heads, attend, project_fused_qkv, project_qkv
from edgeinfer.models.blocks import (
    LayerNorm,
    activate,
    finish_decoder,
    input_embeddings,
    list_layers,
    read_activation,
    read_epsilon,
)
from edgeinfer.models.builder import MAX_WIDTH, Builder, Decoder
from edgeinfer.models.rope import Rotary, compute_frequencies, read_rotary, read_rotary_dim


def phi(b: Builder, config: Config) -> Decoder:
    if "n_embd" in config and not b.has("model.final_layernorm.weight"):
        return phi_msft(b, config)
    config = config.with_defaults(max_position_embeddings=2048)
    config.require_values(qk_layernorm=False)
    x = input_embeddings(b, config)
    norm = LayerNorm(b, read_epsilon(config, "layer_norm_eps", 1e-5))
    heads = Heads.read(config, x.width)
    function = read_activation(config, default="gelu_new")
    rotary = read_rotary(config, read_rotary_dim(config, heads.size, 0.5))
    intermediate_size = config.get_size("intermediate_size", limit=MAX_WIDTH)
    for layer in list_layers(config, "model.layers"):
        h = norm(x, f"{layer}.input_layernorm")
        name = f"{layer}.self_attn"
        q, k, v = project_qkv(b, h, name, heads, bias=True)
        x = _mlp(b, h, f"{layer}.mlp", intermediate_size, function, residual=x)
        x = b.linear(attend(b, name, q, k, v, heads, rotary), f"{name}.dense", x.width, bias=True, addend=x)
    return finish_decoder(b, norm(x, "model.final_layernorm"), config, "model.embed_tokens", "lm_head", bias=True)


def phi_msft(b: Builder, config: Config) -> Decoder:
    """The same model as it was published before January 2024, with other names and fused Q/K/V."""
    config = config.with_defaults(max_position_embeddings=config.get_size("n_positions", 2048))
    x = input_embeddings(b, config, "n_embd")
    norm = LayerNorm(b, read_epsilon(config, "layer_norm_epsilon", 1e-5))
    heads = Heads.read(config, x.width, "n_head", "n_head_kv")
    function = read_activation(config, "activation_function", "gelu_new")
    turned = min(config.get_size("rotary_dim", 32), heads.size)
    if turned % 2:
        raise config.make_invalid_error("rotary_dim", "even")
    rotary = Rotary(compute_frequencies(10000, turned))
    intermediate_size = config.get_size("n_inner", 4 * x.width, limit=MAX_WIDTH)
    for layer in list_layers(config, "transformer.h", "n_layer"):
        h = norm(x, f"{layer}.ln")
        name = f"{layer}.mixer"
        q, k, v = project_fused_qkv(b, h, f"{name}.Wqkv", heads.get_qkv_rows(), bias=True)
        x = _mlp(b, h, f"{layer}.mlp", intermediate_size, function, residual=x)
        x = b.linear(attend(b, name, q, k, v, heads, rotary), f"{name}.out_proj", x.width, bias=True, addend=x)
    size = config.get_size("vocab_size")
    size += -size % config.get_size("pad_vocab_size_multiple", 64)
    hidden = norm(x, "lm_head.ln")
    return finish_decoder(b, hidden, config, "transformer.embd.wte", "lm_head.linear", bias=True, size=size)


def _mlp(b: Builder, x: Op, name: str, intermediate_size: int, function: Function, *, residual: Op) -> Op:
    """Must directly follow the Q/K/V projections, so that all four matmuls share one pass over `x`."""
    hidden = activate(b, b.linear(x, f"{name}.fc1", intermediate_size, bias=True), function)
    return b.linear(hidden, f"{name}.fc2", x.width, bias=True, addend=residual)
