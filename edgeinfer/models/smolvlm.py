"""The Llama inside SmolVLM and Idefics3."""

from edgeinfer.checkpoint import Config
from edgeinfer.models.blocks import read_text_config
from edgeinfer.models.builder import Builder, Decoder
from edgeinfer.models.llama import llama


def smolvlm(b: Builder, config: Config) -> Decoder:
    text = read_text_config(config)
    if text.get_string("model_type", "llama") != "llama":
        raise text.make_invalid_error("model_type", "llama")
    # These configs are saved without the settings that equal Llama's defaults.
    text = text.with_defaults(hidden_size=4096, intermediate_size=11008, num_hidden_layers=32, num_attention_heads=32)
    b.ignore_tensors("model.vision_model.", "model.connector.")
    return llama(b, text, "model.text_model")
