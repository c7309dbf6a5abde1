"""Tiny seeded checkpoints with image encoders, and test images."""

import json

import ml_dtypes
import numpy as np
from PIL import Image

from support import tiny
from support.layouts import get_layer_norm_shapes, get_linear_shapes

SPECIAL_TOKENS = [
    *("<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"),
    *("<image>", "</image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"),
    *("<unk>", "<slice>", "</slice>", "<image_id>", "</image_id>"),
]
TOKEN_IDS = {token: index for index, token in enumerate(SPECIAL_TOKENS, 259)}
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{% for part in message.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}{% endfor %}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)
QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
QWEN_IDS = {f"{name}_token_id": TOKEN_IDS[f"<|{name}|>"] for name in ("vision_start", "vision_end")} | {
    f"{name}_token_id": TOKEN_IDS[f"<|{name}_pad|>"] for name in ("image", "video")
}
QWEN_TOWER = {"depth": 3, "num_heads": 2, "patch_size": 4, "spatial_merge_size": 2, "temporal_patch_size": 2}
QWEN_SIZES = {"hidden_size": 48, "intermediate_size": 70, "out_hidden_size": tiny.HIDDEN_SIZE}
QWEN_PROCESSOR = {
    "patch_size": 4,
    "size": {"shortest_edge": 256, "longest_edge": 4096},
    "image_mean": [0.4, 0.5, 0.6],
    "image_std": [0.3, 0.25, 0.2],
}
QWEN3_TOWER = QWEN_TOWER | QWEN_SIZES | {"num_position_embeddings": 49}
SIGLIP = {"hidden_size": 48, "intermediate_size": 70, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
UNEVEN_MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 4, 2]}


def make_qwen_config(model_type, text, tower):
    return tiny.make_multimodal_config(model_type, text) | QWEN_IDS | {"vision_config": tower}


# Each has a config.json and a preprocessor_config.json.
CONFIGS = {
    "smolvlm": (
        tiny.make_multimodal_config("idefics3", tiny.LLAMA)
        | {"vision_config": SIGLIP | {"image_size": 24}, "scale_factor": 3, "image_token_id": TOKEN_IDS["<image>"]},
        {"size": {"longest_edge": 70}, "max_image_size": {"longest_edge": 24}},
    ),
    "qwen2-vl": (
        make_qwen_config(
            "qwen2_vl",
            tiny.QWEN2 | {"model_type": "qwen2_vl_text", "rope_parameters": UNEVEN_MROPE},
            QWEN_TOWER | {"embed_dim": 48, "mlp_ratio": 2, "hidden_size": tiny.HIDDEN_SIZE},
        ),
        QWEN_PROCESSOR,
    ),
    "qwen2.5-vl": (
        make_qwen_config(
            "qwen2_5_vl",
            tiny.QWEN2 | {"model_type": "qwen2_5_vl_text", "rope_parameters": UNEVEN_MROPE},
            QWEN_TOWER | QWEN_SIZES | {"window_size": 24, "fullatt_block_indexes": [1]},
        ),
        QWEN_PROCESSOR,
    ),
    "qwen3-vl": (
        make_qwen_config(
            "qwen3_vl",
            tiny.QWEN3 | {"model_type": "qwen3_vl_text", "head_dim": 24, "rope_parameters": UNEVEN_MROPE},
            QWEN3_TOWER | {"deepstack_visual_indexes": [0, 2]},
        ),
        QWEN_PROCESSOR,
    ),
    "qwen3.5": (make_qwen_config("qwen3_5", tiny.QWEN3_5, QWEN3_TOWER), QWEN_PROCESSOR),
    "minicpm-v": (
        tiny.QWEN2
        | {"model_type": "minicpmv", "version": 2.6, "hidden_size": 256, "query_num": 8, "tie_word_embeddings": False}
        | {"drop_vision_last_layer": False, "vision_config": SIGLIP | {"image_size": 280}},
        {"patch_size": 4, "scale_resolution": 40, "max_slice_nums": 4, "use_image_id": True},
    ),
}


def make_image(width, height, seed="picture"):
    """Returns coarse color blocks with fine noise, so that both the resize filter and patch positions matter."""
    coarse = tiny.make_random_array(seed, -(-height // 9), -(-width // 9), 3).repeat(9, 0).repeat(9, 1)[:height, :width]
    return (128 + 50 * coarse + 22 * tiny.make_random_array(seed + " grain", height, width, 3)).astype(np.uint8)


# The first is scaled down or split, the second is narrow, and the third is scaled up.
IMAGES = [make_image(125, 81), make_image(16, 100, "narrow"), make_image(7, 5, "small")]


def make_messages(*images, text="What is this?"):
    parts = [image if isinstance(image, dict) else {"type": "image", "image": image} for image in images]
    between = [each for part in parts for each in (part, {"type": "text", "text": "and"})][:-1]
    return [{"role": "user", "content": [*between, {"type": "text", "text": text}]}]


def make_tensors(config):
    model_type, tower = config["model_type"], config["vision_config"]
    if model_type == "minicpmv":
        text = {f"llm.{name}": values for name, values in tiny.make_tensors(config | {"model_type": "qwen2"}).items()}
        shapes = _get_siglip_shapes("vpm", tower) | _get_resampler_shapes(config)
    elif model_type == "idefics3":
        text = {
            name.replace("language_model", "text_model"): values for name, values in tiny.make_tensors(config).items()
        }
        shapes = _get_siglip_shapes("model.vision_model", tower)
        shapes |= get_linear_shapes(
            "model.connector.modality_projection.proj", tiny.HIDDEN_SIZE, 9 * tower["hidden_size"]
        )
    else:
        text, shapes = (
            tiny.make_tensors(config),
            {f"model.visual.{k}": v for k, v in _get_qwen_shapes(model_type, tower).items()},
        )
    return text | {name: _make_values(name, shape).astype(ml_dtypes.bfloat16) for name, shape in shapes.items()}


def write_checkpoint(directory, name, tensors=None, **changes):
    config, processor = CONFIGS[name]
    config = config | changes
    image = "<image>" if name == "smolvlm" else QWEN_IMAGE
    tiny.write_checkpoint(directory, config, make_tensors(config) if tensors is None else tensors)
    (directory / "preprocessor_config.json").write_text(json.dumps(processor))
    description = json.loads((directory / "tokenizer.json").read_text())
    description["added_tokens"] += [
        description["added_tokens"][0] | {"id": TOKEN_IDS[token], "content": token} for token in SPECIAL_TOKENS
    ]
    (directory / "tokenizer.json").write_text(json.dumps(description))
    if name != "minicpm-v":  # whose template takes no parts
        (directory / "chat_template.jinja").write_text(TEMPLATE.replace("IMAGE", image))
    return directory


def save_image(path, pixels):
    Image.fromarray(pixels).save(path)
    return str(path)


def _make_values(name, shape):
    values = tiny.make_random_array(name, *shape)
    if len(shape) == 1:
        return 1 + values / 4 if name.endswith("weight") else values / 2
    if "pos" in name or "query" in name:
        return values / 2
    # Rounded to bfloat16's eight bits here, since some releases of ml_dtypes round a float64 twice.
    fractions, exponents = np.frexp(values / np.prod(shape[1:]) ** 0.5)
    return np.ldexp(np.rint(fractions * 256), exponents - 8)


def _get_siglip_shapes(prefix, tower):
    hidden_size, intermediate_size, size = tower["hidden_size"], tower["intermediate_size"], tower["patch_size"]
    tensor_shapes = {
        "embeddings.patch_embedding.weight": (hidden_size, 3, size, size),
        "embeddings.patch_embedding.bias": (hidden_size,),
        "embeddings.position_embedding.weight": ((tower["image_size"] // size) ** 2, hidden_size),
    } | get_layer_norm_shapes("post_layernorm", hidden_size)
    layer = get_layer_norm_shapes("layer_norm1", hidden_size) | get_layer_norm_shapes("layer_norm2", hidden_size)
    layer |= get_linear_shapes("mlp.fc1", intermediate_size, hidden_size, True) | get_linear_shapes(
        "mlp.fc2", hidden_size, intermediate_size, True
    )
    for name in ("q", "k", "v", "out"):
        layer |= get_linear_shapes(f"self_attn.{name}_proj", hidden_size, hidden_size, True)
    tensor_shapes |= {f"encoder.layers.{i}.{k}": v for i in range(tower["num_hidden_layers"]) for k, v in layer.items()}
    return {f"{prefix}.{name}": shape for name, shape in tensor_shapes.items()}


def _get_resampler_shapes(config):
    hidden_size = config["hidden_size"]
    tensor_shapes = {"query": (config["query_num"], hidden_size), "proj": (hidden_size, hidden_size)}
    tensor_shapes |= {"attn.in_proj_weight": (3 * hidden_size, hidden_size), "attn.in_proj_bias": (3 * hidden_size,)}
    tensor_shapes |= get_linear_shapes("attn.out_proj", hidden_size, hidden_size, True)
    tensor_shapes |= get_linear_shapes("kv_proj", hidden_size, config["vision_config"]["hidden_size"])
    for name in ("q", "kv", "post"):
        tensor_shapes |= get_layer_norm_shapes(f"ln_{name}", hidden_size)
    return {f"resampler.{name}": shape for name, shape in tensor_shapes.items()}


def _get_qwen_shapes(model_type, tower):
    hidden_size, size, is_qwen3 = (
        tower.get("embed_dim", tower["hidden_size"]),
        tower["patch_size"],
        model_type.startswith("qwen3"),
    )
    intermediate_size, out = (
        tower.get("intermediate_size", 2 * hidden_size),
        tower.get("out_hidden_size", tower["hidden_size"]),
    )

    def norm(name, hidden_size):
        return (
            {f"{name}.weight": (hidden_size,)}
            if model_type == "qwen2_5_vl"
            else get_layer_norm_shapes(name, hidden_size)
        )

    def mlp(first, second, sizes):
        return get_linear_shapes(first, sizes[1], sizes[0], True) | get_linear_shapes(second, sizes[2], sizes[1], True)

    tensor_shapes, merged = (
        {"patch_embed.proj.weight": (hidden_size, 3, 2, size, size)},
        (4 * hidden_size, 4 * hidden_size, out),
    )
    layer = norm("norm1", hidden_size) | norm("norm2", hidden_size)
    layer |= get_linear_shapes("attn.qkv", 3 * hidden_size, hidden_size, True) | get_linear_shapes(
        "attn.proj", hidden_size, hidden_size, True
    )
    if is_qwen3:
        tensor_shapes |= {
            "patch_embed.proj.bias": (hidden_size,),
            "pos_embed.weight": (tower["num_position_embeddings"], hidden_size),
        }
        layer |= mlp("mlp.linear_fc1", "mlp.linear_fc2", (hidden_size, intermediate_size, hidden_size))
        deepstack_names = [
            f"deepstack_merger_list.{index}" for index, _ in enumerate(tower.get("deepstack_visual_indexes", []))
        ]
        for name in ["merger", *deepstack_names]:
            tensor_shapes |= norm(f"{name}.norm", 4 * hidden_size if name in deepstack_names else hidden_size)
            tensor_shapes |= mlp(f"{name}.linear_fc1", f"{name}.linear_fc2", merged)
    else:
        tensor_shapes |= norm("merger.ln_q", hidden_size) | mlp("merger.mlp.0", "merger.mlp.2", merged)
        if model_type == "qwen2_vl":
            layer |= mlp("mlp.fc1", "mlp.fc2", (hidden_size, intermediate_size, hidden_size))
        else:
            layer |= mlp("mlp.up_proj", "mlp.down_proj", (hidden_size, intermediate_size, hidden_size))
            layer |= get_linear_shapes("mlp.gate_proj", intermediate_size, hidden_size, True)
    return tensor_shapes | {
        f"blocks.{index}.{name}": shape for index in range(tower["depth"]) for name, shape in layer.items()
    }


# Image sizes for which tests/data/golden stores the layouts under the publishers' real settings.
SIZES = [(1, 1), (27, 29), (42, 70), (448, 448), (640, 200), (200, 640), (513, 511), (1920, 1080), (3024, 4032)]
SIZES += [(5000, 30), (16320, 12240), *((37 * n % 2900 + 20, 101 * n * n % 2300 + 20) for n in range(1, 60))]
