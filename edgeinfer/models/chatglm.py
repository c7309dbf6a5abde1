"""ChatGLM2 and ChatGLM3: fused projections, grouped K/V heads, and interleaved RoPE on half of each head."""

import numpy as np

from edgeinfer.checkpoint import Config
from edgeinfer.common.errors import UnsupportedError
from edgeinfer.models.attention import Heads, attend, project_fused_qkv
from edgeinfer.models.blocks import (
    RmsNorm,
    finish_decoder,
    input_embeddings,
    list_layers,
    project_fused_gate,
    read_epsilon,
)
from edgeinfer.models.builder import MAX_WIDTH, Builder, Decoder
from edgeinfer.models.rope import Rotary, compute_frequencies, read_positive_number
from edgeinfer.models.views import Indices


def chatglm(b: Builder, config: Config) -> Decoder:
    config = config.with_defaults(
        max_position_embeddings=config.get_size("seq_length", 2048), multi_query_attention=False
    )
    config.require_values(position_encoding_2d=None, pre_seq_len=None, quantization_bit=0, multi_query_attention=True)
    config.require_values(rmsnorm=True, post_layer_norm=True, apply_residual_connection_post_layernorm=False)
    x = input_embeddings(b, config)
    norm = RmsNorm(b, read_epsilon(config, "layernorm_epsilon", 1e-5))
    bias = config.get_flag("add_bias_linear", False)
    heads = Heads.read(config, x.width, keys_key="multi_query_group_num", size_key="kv_channels")
    rotary = _rotary(config, heads)
    rows = _rows(heads)
    intermediate_size = config.get_size("ffn_hidden_size", limit=MAX_WIDTH)
    qkv_bias = bias or config.get_flag("add_qkv_bias", False)
    for layer in list_layers(config, "transformer.encoder.layers", "num_layers"):
        name = f"{layer}.self_attention"
        q, k, v = project_fused_qkv(
            b, norm(x, f"{layer}.input_layernorm"), f"{name}.query_key_value", rows, bias=qkv_bias
        )
        x = b.linear(attend(b, name, q, k, v, heads, rotary), f"{name}.dense", x.width, bias=bias, addend=x)
        h = norm(x, f"{layer}.post_attention_layernorm")
        h = project_fused_gate(b, h, f"{layer}.mlp.dense_h_to_4h", intermediate_size, "silu", bias=bias)
        x = b.linear(h, f"{layer}.mlp.dense_4h_to_h", x.width, bias=bias, addend=x)
    hidden = norm(x, "transformer.encoder.final_layernorm")
    size = config.get_size("padded_vocab_size")
    table = "transformer.embedding.word_embeddings"
    head = "transformer.output_layer"
    return finish_decoder(b, hidden, config, table, head, size=size)


def _rotary(config: Config, heads: Heads) -> Rotary:
    if heads.size % 4:
        raise config.make_invalid_error("kv_channels", "a multiple of 4")
    ratio = read_positive_number(config, "rope_ratio", 1)
    if ratio == 16:
        raise UnsupportedError(
            f"{config.origin}: rope_ratio is 16, as in ChatGLM2-6B-32K, whose code gives it another meaning than "
            "ChatGLM3's",
            hint="use ChatGLM3-6B-32K",
        )
    return Rotary(compute_frequencies(10000 * ratio, heads.size // 2))


def _rows(heads: Heads) -> dict[str, Indices]:
    """Returns Q/K/V row indices that convert interleaved RoPE pairs to the half-split layout.

    Attention scores are invariant to a permutation applied to both queries and keys.
    """
    half = heads.size // 2
    rows = heads.get_qkv_rows()
    order = np.r_[0:half:2, 1:half:2, half : heads.size]
    return rows | {part: rows[part].reshape(-1, heads.size)[:, order].ravel() for part in "qk"}
