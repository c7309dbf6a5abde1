"""Writes vision.npz: what transformers computes for the checkpoints of tiny_vision.py. Needs torch and transformers."""

import copy
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil, smart_resize
from transformers.models.siglip.modeling_siglip import SiglipEncoder

GOLDEN_DIRECTORY = Path(__file__).parent
sys.path.insert(0, str(GOLDEN_DIRECTORY.parents[1]))
from support import tiny_vision  # noqa: E402

IMAGES = [Image.fromarray(pixels) for pixels in tiny_vision.IMAGES]


def make_inputs(name, directory, **options):
    tokenizer, settings = transformers.PreTrainedTokenizerFast.from_pretrained(directory), tiny_vision.CONFIGS[name][1]
    text = tokenizer.apply_chat_template(tiny_vision.make_messages(*IMAGES), tokenize=False)
    if name == "smolvlm":
        processor = transformers.Idefics3Processor(Idefics3ImageProcessorPil(**settings), tokenizer, image_seq_len=4)
        return processor(text=text, images=IMAGES, return_tensors="pt", **options)
    inputs = Qwen2VLImageProcessorPil(**copy.deepcopy(settings) | options)(IMAGES, return_tensors="pt")
    first, *rest = text.split("<|image_pad|>")
    runs = (
        "<|image_pad|>" * (int(grid.prod()) // 4) + after
        for grid, after in zip(inputs.image_grid_thw, rest, strict=True)
    )
    ids = tokenizer(first + "".join(runs), return_tensors="pt").input_ids
    return {**inputs, "input_ids": ids, "mm_token_type_ids": (ids == tiny_vision.TOKEN_IDS["<|image_pad|>"]).int()}


def compute_outputs(name, directory):
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        directory, dtype=torch.float32, attn_implementation="eager"
    )
    inputs, model.generation_config.eos_token_id = make_inputs(name, directory), None
    output = model(**inputs, output_hidden_states=True)
    yield "ids", inputs["input_ids"][0].short()
    yield "rows", output.hidden_states[0][0, :, ::12]
    yield "logits", output.logits[0, -1]
    yield "greedy", model.generate(**inputs, max_new_tokens=12, do_sample=False)[0, -12:].short()
    inputs = make_inputs(
        name, directory, **({"do_image_splitting": False} if name == "smolvlm" else {"max_pixels": 1000})
    )
    yield "smaller/ids", inputs["input_ids"][0].short()
    yield "smaller/logits", model(**inputs).logits[0, -1]


def encode_minicpm_slice(directory, image):
    """transformers lacks MiniCPM-V 2.6. These are its equations for one slice, on the modules that its code uses."""
    config, functional = tiny_vision.CONFIGS["minicpm-v"][0], torch.nn.functional
    tensors = {name: values.float() for name, values in load_file(directory / "model.safetensors").items()}

    def filled(module, prefix):
        module.load_state_dict({name: tensors[f"{prefix}.{name}"] for name in module.state_dict()})
        return module.eval()

    def norm(x, name):
        return filled(torch.nn.LayerNorm(x.shape[-1], eps=1e-6), name)(x)

    pixels = torch.tensor(np.asarray(image)).permute(2, 0, 1) / 127.5 - 1
    x = filled(torch.nn.Conv2d(3, 48, 4, 4), "vpm.embeddings.patch_embedding")(pixels).permute(1, 2, 0)
    fractions = (torch.arange(0, 1 - 1e-6, 1 / torch.tensor(count)) for count in x.shape[:2])
    down, across = (torch.bucketize(each, torch.arange(1 / 70, 1.0, 1 / 70), right=True) for each in fractions)
    x = x + tensors["vpm.embeddings.position_embedding.weight"][down[:, None] * 70 + across]
    tower = transformers.SiglipVisionConfig(**config["vision_config"], attn_implementation="eager")
    x = norm(
        filled(SiglipEncoder(tower), "vpm.encoder")(x.flatten(0, 1)[None]).last_hidden_state[0], "vpm.post_layernorm"
    )
    x = norm(functional.linear(x, tensors["resampler.kv_proj.weight"]), "resampler.ln_kv")
    places = torch.cartesian_prod(torch.arange(len(down)), torch.arange(len(across))).flip(1)
    angles = places[..., None] / 10000 ** (torch.arange(64) / 64)
    keys = x + torch.cat([angles.sin(), angles.cos()], -1).flatten(1)
    attention = filled(torch.nn.MultiheadAttention(256, 2), "resampler.attn")
    mixed, _ = attention(norm(tensors["resampler.query"], "resampler.ln_q"), keys, x)
    return norm(mixed, "resampler.ln_post") @ tensors["resampler.proj"]


torch.set_grad_enabled(False)
golden_outputs = {}
for name in tiny_vision.CONFIGS:
    with tempfile.TemporaryDirectory() as temporary:
        directory = tiny_vision.write_checkpoint(Path(temporary), name)
        if name == "minicpm-v":  # 25 patches down is one of the counts at which its positions depend on rounding
            golden_outputs[f"{name}/rows"] = encode_minicpm_slice(directory, IMAGES[1])[:, ::4].numpy()
        else:
            golden_outputs |= {f"{name}/{key}": values.numpy() for key, values in compute_outputs(name, directory)}
smol = Idefics3ImageProcessorPil(size={"longest_edge": 2048}, max_image_size={"longest_edge": 512})
golden_outputs["sizes/smolvlm"] = np.array(
    [smol.get_number_of_image_patches(h, w)[:0:-1] for w, h in tiny_vision.SIZES]
)
golden_outputs["sizes/qwen2-vl"] = np.array([smart_resize(h, w)[::-1] for w, h in tiny_vision.SIZES])
boundaries = torch.arange(1 / 70, 1.0, 1 / 70)
buckets = (
    torch.bucketize(torch.arange(0, 1 - 1e-6, 1 / torch.tensor(n)), boundaries, right=True) for n in range(1, 120)
)
golden_outputs["buckets"] = torch.cat(list(buckets)).numpy().astype(np.uint8)
np.savez_compressed(GOLDEN_DIRECTORY / "vision.npz", **golden_outputs)
