"""The language models inside Qwen2-VL, Qwen2.5-VL and Qwen3-VL, whose positions have three axes (M-RoPE)."""

from dataclasses import replace

import numpy as np

from edgeinfer.checkpoint import Config
from edgeinfer.models.blocks import list_layers, read_layer_indices, read_text_config
from edgeinfer.models.builder import MAX_HEAD_SIZE, Builder, Decoder
from edgeinfer.models.qwen2 import qwen2
from edgeinfer.models.qwen3 import qwen3
from edgeinfer.models.rope import read_rule


def qwen2_vl(b: Builder, config: Config) -> Decoder:
    text = read_text_config(config).with_defaults(rope_theta=1e6, rms_norm_eps=1e-5, max_window_layers=80)
    decoder = qwen2(b, text, find_text_prefix(b))
    (rotary,) = decoder.rotaries
    axes = np.repeat(np.arange(3), _read_mrope_sections(text, [16, 24, 24]))
    if len(axes) != len(rotary.frequencies):
        raise read_rule(text).make_invalid_error(
            "mrope_section", f"three counts that add up to {len(rotary.frequencies)}"
        )
    return replace(decoder, rotaries=[replace(rotary, axes=axes)])


def qwen3_vl(b: Builder, config: Config) -> Decoder:
    text = read_text_config(config).with_defaults(rope_theta=5e5, max_position_embeddings=128000)
    if (extras := len(read_deepstack_layers(config))) > len(list_layers(text, "")):
        raise text.make_invalid_error("num_hidden_layers", f"at least the {extras} of deepstack_visual_indexes")
    return with_interleaved_axes(qwen3(b, text, find_text_prefix(b), extras), [24, 20, 20])


def read_deepstack_layers(config: Config) -> list[int]:
    """Returns the indices of the encoder layers whose outputs are added after the decoder's first layers."""
    if config.get_string("model_type") != "qwen3_vl" or "vision_config" not in config:
        return []
    return read_layer_indices(config.get_section("vision_config"), "deepstack_visual_indexes", [8, 16, 24])


def with_interleaved_axes(decoder: Decoder, default: list[int]) -> Decoder:
    """Assigns RoPE pairs to the three axes round-robin. Pairs beyond an axis's `mrope_section` count use time."""
    counts = np.array(_read_mrope_sections(decoder.config, default))
    rotaries = []
    for rotary in decoder.rotaries:
        rounds, axes = np.divmod(np.arange(len(rotary.frequencies)), 3)
        rotaries.append(replace(rotary, axes=np.where(rounds < counts[axes], axes, 0)))
    return replace(decoder, rotaries=rotaries)


def find_text_prefix(b: Builder) -> str:
    """Returns the language model's tensor prefix, which depends on the transformers release that saved it."""
    b.ignore_tensors("visual.", "model.visual.")
    return "model.language_model" if b.has("model.language_model.norm.weight") else "model"


def _read_mrope_sections(config: Config, default: list[int]) -> list[int]:
    rule = read_rule(config)
    counts: list[int] = rule.get("mrope_section", default)
    if (
        not isinstance(counts, list)
        or [type(item) is int and 0 <= item <= MAX_HEAD_SIZE for item in counts] != [True] * 3
    ):
        raise rule.make_invalid_error("mrope_section", "three counts of pairs")
    return counts
