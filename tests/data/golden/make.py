"""Writes answers.npz: what transformers computes for the checkpoints of tiny.py. Needs torch and transformers."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

GOLDEN_DIRECTORY = Path(__file__).parent
sys.path.insert(0, str(GOLDEN_DIRECTORY.parents[1]))
from support import tiny  # noqa: E402

# The checkpoints have no vision tower. transformers initializes a random one, which text does not use.
TOWER = {
    "depth": 1,
    "num_hidden_layers": 1,
    "num_heads": 2,
    "num_attention_heads": 2,
    "hidden_size": 32,
    "embed_dim": 32,
}


def load(config):
    multimodal = "text_config" in config or config["model_type"] == "qwen2_vl"
    with tempfile.TemporaryDirectory() as directory:
        tiny.write_checkpoint(
            Path(directory), config | ({"vision_config": TOWER} if multimodal else {}), tokenizer=False
        )
        kind = AutoModelForImageTextToText if multimodal else AutoModelForCausalLM
        return kind.from_pretrained(directory, dtype=torch.float32, attn_implementation="eager")


def generate_greedy(model, rows, count):
    """Decodes without a KV cache, so that LongRoPE uses the factors for the current length at all positions."""
    for _ in range(count):
        token = model(inputs_embeds=rows).logits[:, -1:].argmax(-1)
        rows = torch.cat([rows, model.get_input_embeddings()(token)], 1)
        yield token.item()


torch.set_grad_enabled(False)
golden_outputs = {}
for name, config in tiny.CONFIGS.items():
    model, rows = load(config), torch.tensor(tiny.make_random_array("embeddings", 1, 70, tiny.HIDDEN_SIZE))
    golden_outputs[f"{name}/ids"] = (
        model(torch.tensor([tiny.make_prompt_ids(70)])).logits[0][tiny.GOLDEN_LOGIT_SLICE].numpy()
    )
    golden_outputs[f"{name}/embeddings"] = model(inputs_embeds=rows).logits[0, -1].numpy()
    golden_outputs[f"{name}/hidden"] = model.model(inputs_embeds=rows).last_hidden_state[0, -1].numpy()
    golden_outputs[f"{name}/greedy"] = np.array(list(generate_greedy(model, rows, 12)), np.int16)
np.savez(GOLDEN_DIRECTORY / "answers.npz", **golden_outputs)
