"""Tiny seeded checkpoints. Their weights come from a hash, so no NumPy release can change them."""

import hashlib
import json

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from support import layouts
from support.tiny_tokenizers import CHATML, make_byte_level_json, write_tokenizer

HIDDEN_SIZE, VOCAB_SIZE = 96, 320
GOLDEN_LOGIT_SLICE = np.s_[::23, ::3]  # the prompt logits stored in tests/data/golden
BASE = {
    "hidden_size": HIDDEN_SIZE,
    "intermediate_size": 136,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "vocab_size": VOCAB_SIZE,
    "eos_token_id": 257,
}
LLAMA = BASE | {"model_type": "llama", "tie_word_embeddings": False}
QWEN2 = BASE | {"model_type": "qwen2", "tie_word_embeddings": True, "rope_theta": 1e6}
SHORT = {"original_max_position_embeddings": 32}
QWEN3 = LLAMA | {"model_type": "qwen3", "head_dim": 32}
QWEN3_5 = QWEN3 | {
    "model_type": "qwen3_5_text",
    "layer_types": ["linear_attention", "full_attention"],
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]},
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 24,
    "linear_num_value_heads": 4,
    "linear_value_head_dim": 40,
}
PHI = LLAMA | {"model_type": "phi", "partial_rotary_factor": 0.5, "layer_norm_eps": 1e-2}
PHI3 = LLAMA | {"model_type": "phi3", "pad_token_id": 0}
GEMMA = BASE | {"model_type": "gemma", "head_dim": 32, "tie_word_embeddings": True}
GEMMA2 = GEMMA | {"model_type": "gemma2", "sliding_window": 9, "query_pre_attn_scalar": 48}
GEMMA3 = GEMMA2 | {"model_type": "gemma3_text", "sliding_window_pattern": 2}
MROPE = {"rope_type": "default", "rope_theta": 5e4, "mrope_section": [4, 4, 4]}
LONGROPE = {"type": "longrope", "short_factor": [1 + i / 8 for i in range(12)], "long_factor": list(range(2, 14))}
ROPE_BY_LAYER = {
    "full_attention": {"rope_type": "linear", "factor": 2.0, "rope_theta": 3e4},
    "sliding_attention": {"rope_type": "default", "rope_theta": 200.0},
}


def make_multimodal_config(model_type, text):
    return {"model_type": model_type, "text_config": text, "tie_word_embeddings": text["tie_word_embeddings"]}


# Each has expected outputs from transformers in tests/data/golden.
CONFIGS = {
    "llama": LLAMA,
    "llama-biased": LLAMA | {"attention_bias": True, "mlp_bias": True, "head_dim": 80, "hidden_act": "gelu_new"},
    "llama-linear": LLAMA | {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "llama-dynamic": LLAMA | {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}},
    "llama3": LLAMA
    | {"rope_scaling": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0} | SHORT},
    "llama-yarn": LLAMA | {"rope_parameters": {"rope_type": "yarn", "factor": 16.0, "rope_theta": 5e4} | SHORT},
    "qwen2": QWEN2,
    "qwen2-window": QWEN2 | {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    "qwen2-vl": QWEN2 | {"model_type": "qwen2_vl", "rope_scaling": {"type": "mrope", "mrope_section": [4, 4, 4]}},
    "qwen2.5-vl": make_multimodal_config(
        "qwen2_5_vl", QWEN2 | {"model_type": "qwen2_5_vl_text", "rope_parameters": MROPE}
    ),
    "qwen3": QWEN3,
    "qwen3-vl": make_multimodal_config(
        "qwen3_vl", QWEN3 | {"model_type": "qwen3_vl_text", "head_dim": 24, "rope_parameters": MROPE}
    ),
    "qwen3.5": make_multimodal_config("qwen3_5", QWEN3_5),
    "mistral": LLAMA | {"model_type": "mistral", "sliding_window": 9},
    "phi": PHI,
    "phi3": PHI3 | {"sliding_window": 9, "partial_rotary_factor": 0.5},
    "phi3-long": PHI3 | SHORT | {"rope_scaling": LONGROPE},
    # Its prompts are shorter than the original length, and one completion exceeds it.
    "phi3-growing": PHI3 | {"original_max_position_embeddings": 72, "rope_scaling": LONGROPE},
    "gemma": GEMMA | {"hidden_act": "gelu"},
    "gemma2": GEMMA2 | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 3.0},
    "gemma3": GEMMA3 | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 500.0},
    "gemma3-multimodal": make_multimodal_config("gemma3", GEMMA3 | {"rope_parameters": ROPE_BY_LAYER}),
}


def make_random_array(seed, *shape):
    """Returns uniform float32 values with a standard deviation of 1."""
    words = np.frombuffer(hashlib.shake_128(seed.encode()).digest(2 * int(np.prod(shape))), "<i2")
    return (words.reshape(shape) * (3**0.5 / 32768)).astype(np.float32)


def make_prompt_ids(count):
    return [(7 * index * index + 3) % VOCAB_SIZE for index in range(count)]


def make_tensors(config, dtype=ml_dtypes.bfloat16):
    text = config.get("text_config", config)
    shapes, tied = layouts.shapes(config), text["tie_word_embeddings"]
    # These architectures' norms multiply by 1 + w.
    gain = 0 if text["model_type"].startswith(("gemma", "qwen3_5")) else 1
    tensors = {}
    for name, shape in shapes.items():
        module = name.removesuffix(".weight")
        if module == name:  # a bias or another non-weight parameter
            tensors[name] = make_random_array(name, *shape) / 2
        elif len(shape) == 1:
            tensors[name] = (gain or module.endswith("linear_attn.norm")) + make_random_array(module, *shape) / 4
        else:
            tensors[name] = make_random_array(module, *shape) / shape[-1] ** 0.5
        if module.endswith("embed_tokens") and not tied:
            # Matches the magnitude of a layer's output. With a smaller residual stream, random attention can amplify
            # rounding errors tenfold.
            tensors[name] *= shape[-1] ** 0.5
    return {name: values.astype(dtype) for name, values in tensors.items()}


def write_checkpoint(directory, config, tensors=None, tokenizer=True):
    """With a tokenizer, byte b is token b, and <|im_start|>, <|im_end|> and <|endoftext|> follow."""
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "config.json").write_text(json.dumps(config))
    save_file(make_tensors(config) if tensors is None else tensors, directory / "model.safetensors", {"format": "pt"})
    if tokenizer:
        description = make_byte_level_json() | {"post_processor": None}
        special = ["<|im_start|>", "<|im_end|>", "<|endoftext|>"]
        tokens = [*list(description["model"]["vocab"])[4:260], *special]
        description["model"] |= {"vocab": {token: index for index, token in enumerate(tokens)}, "merges": []}
        flags = description["added_tokens"][0]
        description["added_tokens"] = [flags | {"id": tokens.index(token), "content": token} for token in special]
        write_tokenizer(directory, description, bos_token=None, eos_token="<|im_end|>", chat_template=CHATML)
    return directory
