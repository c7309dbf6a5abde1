"""Rewrites a tiny checkpoint as an equivalent model in a layout that transformers lacks."""

import numpy as np

from support import tiny
from support.torch_archives import make_archive

QWEN2 = tiny.QWEN2 | {"num_key_value_heads": 4, "tie_word_embeddings": False}
QWEN = {key: tiny.BASE[key] for key in ("hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size")} | {
    "model_type": "qwen",
    "intermediate_size": 2 * 136,
    "kv_channels": 24,
    "layer_norm_epsilon": 1e-5,
    "rotary_emb_base": 1e6,
    "seq_length": 512,
}
CHATGLM = {
    "model_type": "chatglm",
    "hidden_size": tiny.HIDDEN_SIZE,
    "ffn_hidden_size": 136,
    "num_layers": 2,
    "num_attention_heads": 4,
    "multi_query_attention": True,
    "multi_query_group_num": 2,
    "kv_channels": 24,
    "padded_vocab_size": tiny.VOCAB_SIZE,
    "rope_ratio": 50,
}
OLD_PHI = {
    "model_type": "phi-msft",
    "n_embd": tiny.HIDDEN_SIZE,
    "n_layer": 2,
    "n_head": 4,
    "n_head_kv": 2,
    "n_inner": 136,
}
OLD_PHI |= {"rotary_dim": 12, "layer_norm_epsilon": 1e-2, "vocab_size": tiny.VOCAB_SIZE - 9}


def relayout(tensors, names, fused=None):
    """Concatenates Q, K and V under the name `fused`, then applies the substring replacements in `names`."""
    tensors = dict(tensors)
    for name in [name for name in tensors if fused and "q_proj" in name]:
        parts = [tensors.pop(name.replace("q_proj", f"{each}_proj")) for each in "qkv"]
        tensors[name.replace("q_proj", fused)] = np.concatenate(parts)
    for old, new in names.items():
        tensors = {name.replace(old, new): values for name, values in tensors.items()}
    return tensors


def write_as_qwen(directory, tensors, **settings):
    names = {"model.layers": "transformer.h", "model.embed_tokens": "transformer.wte", "model.norm": "transformer.ln_f"}
    names |= {"self_attn": "attn", "input_layernorm": "ln_1", "post_attention_layernorm": "ln_2"}
    names |= {"o_proj": "c_proj", "down_proj": "c_proj", "gate_proj": "w2", "up_proj": "w1"}
    return tiny.write_checkpoint(directory, QWEN | settings, relayout(tensors, names, "c_attn"))


def write_as_old_phi(directory, tensors, **settings):
    names = {"lm_head": "lm_head.linear", "model.final_layernorm": "lm_head.ln", "model.layers": "transformer.h"}
    names |= {"model.embed_tokens": "transformer.embd.wte", "self_attn": "mixer", "dense": "out_proj"}
    return tiny.write_checkpoint(
        directory, OLD_PHI | settings, relayout(tensors, names | {"input_layernorm": "ln"}, "Wqkv")
    )


def write_as_chatglm(directory, tensors):
    # Phi-3 rotates the pairs (i, i + 6) of a head's first twelve values, and ChatGLM the pairs (2i, 2i + 1).
    head = [0, 6, 1, 7, 2, 8, 3, 9, 4, 10, 5, 11, *range(12, 24)]
    rows = [24 * index + at for index in range(6) for at in head] + list(range(144, 192))
    tensors = {name: values[rows] if "qkv" in name else values for name, values in tensors.items()}
    names = {"model.embed_tokens": "transformer.embedding.word_embeddings", "lm_head": "transformer.output_layer"}
    names |= {"model.norm": "model.final_layernorm", "model.": "transformer.encoder.", "self_attn": "self_attention"}
    names |= {"qkv_proj": "query_key_value", "o_proj": "dense", "gate_up_proj": "dense_h_to_4h"}
    return tiny.write_checkpoint(directory, CHATGLM, relayout(tensors, names | {"down_proj": "dense_4h_to_h"}))


def write_as_gemma_pytorch(directory, tensors):
    state = relayout(tensors, {"model.embed_tokens": "embedder"}, "qkv_proj")
    directory.mkdir()
    (directory / "gemma.ckpt").write_bytes(
        make_archive({"model_state_dict": state | {"freqs_cis": np.zeros((4, 16), "c8")}})
    )
    return directory


def make_renamed_case(name, names):
    config = tiny.CONFIGS[name]
    return config, lambda directory, tensors: tiny.write_checkpoint(directory, config, relayout(tensors, names))


EQUIVALENT_MODELS = {
    "qwen": (QWEN2, write_as_qwen),
    "phi-msft": (tiny.PHI, write_as_old_phi),
    "phi-with-old-names": (tiny.PHI, lambda directory, tensors: write_as_old_phi(directory, tensors, model_type="phi")),
    "chatglm": (tiny.PHI3 | {"partial_rotary_factor": 0.5, "rope_theta": 5e5}, write_as_chatglm),
    "gemma-pytorch": (tiny.GEMMA | {"rms_norm_eps": 1e-6}, write_as_gemma_pytorch),
    "qwen2-vl-new": make_renamed_case("qwen2-vl", {"model.": "model.language_model."}),
    "qwen2.5-vl-old": make_renamed_case("qwen2.5-vl", {"language_model.": ""}),
    "gemma3-new": make_renamed_case("gemma3-multimodal", {"language_model.model.": "model.language_model."}),
    "qwen3.5-text": (
        tiny.CONFIGS["qwen3.5"],
        lambda directory, tensors: tiny.write_checkpoint(
            directory, tiny.QWEN3_5, relayout(tensors, {"language_model.": ""})
        ),
    ),
}
