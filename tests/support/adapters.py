"""Tiny LoRA adapters, and the checkpoints that result from merging them."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors.numpy import save_file

import edgeinfer
from support import tiny

Q = "model.layers.0.self_attn.q_proj"
DOWN = "model.layers.1.mlp.down_proj"
TABLE = "model.embed_tokens"
HEAD = "lm_head"


class AdapterCase(NamedTuple):
    base: Path
    adapter: Path
    merged: Path


def make_lora_factors(module, shape, rank=4):
    """Returns PEFT's tensors for a matrix of `shape`, and their product. Multiples of 1/64 keep all sums exact."""
    lora_a = np.round(tiny.make_random_array(module + "a", rank, shape[1]) * 4) / 64
    lora_b = np.round(tiny.make_random_array(module + "b", shape[0], rank) * 4) / 64
    if module.endswith("embed_tokens"):
        tensors = {f"{module}.lora_embedding_A": lora_b.T.copy(), f"{module}.lora_embedding_B": lora_a.T.copy()}
    else:
        tensors = {f"{module}.lora_A.weight": lora_a, f"{module}.lora_B.weight": lora_b}
    return tensors, lora_b @ lora_a


def write_adapter(directory, tensors, **settings):
    directory.mkdir(exist_ok=True)
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8} | settings
    (directory / "adapter_config.json").write_text(json.dumps(config))
    prefixed_tensors = {f"base_model.model.{name}": values for name, values in tensors.items()}
    save_file(prefixed_tensors, directory / "adapter_model.safetensors")
    return directory


def write_adapter_case(root, config, scales, ranks=None, **settings):
    """Writes a model, an adapter for the modules in `scales`, and the model with that adapter merged in."""
    merged_tensors = tiny.make_tensors(config)
    adapter_tensors = {}
    if HEAD in scales or TABLE in scales:
        merged_tensors.setdefault(f"{HEAD}.weight", merged_tensors[f"{TABLE}.weight"])
    for module, scale in scales.items():
        weight = merged_tensors[f"{module}.weight"].astype(np.float32)
        lora_tensors, product = make_lora_factors(module, weight.shape, (ranks or {}).get(module, 4))
        adapter_tensors |= lora_tensors
        merged_tensors[f"{module}.weight"] = weight + scale * product
    merged_config = config | {"tie_word_embeddings": f"{HEAD}.weight" not in merged_tensors}
    return AdapterCase(
        tiny.write_checkpoint(root / "base", config),
        write_adapter(root / "adapter", adapter_tensors, **settings),
        tiny.write_checkpoint(root / "merged", merged_config, merged_tensors),
    )


def compute_logits(source, weights="float", ids=None, **settings):
    """Loads `source` and returns its logits for `ids`, by default a fixed prompt."""
    with edgeinfer.load(source, weights=weights, threads=1, **settings) as model:
        return model.forward(tiny.make_prompt_ids(20) if ids is None else ids).logits
