"""Qwen1.5, Qwen2 and Qwen2.5: Llama with Q/K/V biases, and an optional sliding window on some layers."""

from edgeinfer.checkpoint import Config
from edgeinfer.models.attention import read_windows
from edgeinfer.models.blocks import list_layers
from edgeinfer.models.builder import Builder, Decoder
from edgeinfer.models.llama import llama_like


def qwen2(b: Builder, config: Config, prefix: str = "model", head: str = "lm_head") -> Decoder:
    config = config.with_defaults(max_position_embeddings=32768)
    return llama_like(b, config, prefix, head, read_optional_windows(config), qkv_bias=True)


def read_optional_windows(config: Config) -> list[int | None]:
    if not config.get_flag("use_sliding_window", False):
        return [None for _ in list_layers(config, "")]
    first = config.get_number("max_window_layers", 28)
    return read_windows(config.with_defaults(sliding_window=4096), lambda index: index >= first)
