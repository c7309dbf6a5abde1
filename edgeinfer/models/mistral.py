"""Mistral: Llama with an optional sliding window."""

from edgeinfer.checkpoint import Config
from edgeinfer.models.attention import read_windows
from edgeinfer.models.builder import Builder, Decoder
from edgeinfer.models.llama import llama_like


def mistral(b: Builder, config: Config) -> Decoder:
    config = config.with_defaults(max_position_embeddings=131072, num_key_value_heads=8, sliding_window=4096)
    return llama_like(b, config, "model", "lm_head", read_windows(config, lambda index: True))
