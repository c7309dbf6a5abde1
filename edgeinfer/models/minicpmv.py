"""The Qwen2 inside MiniCPM-V 2.6."""

from dataclasses import replace

from edgeinfer.checkpoint import Config
from edgeinfer.common.errors import UnsupportedError
from edgeinfer.models.builder import Builder, Decoder
from edgeinfer.models.qwen2 import qwen2


def minicpmv(b: Builder, config: Config) -> Decoder:
    # The versions share a model_type but not a language model.
    if str(config.get("version")) != "2.6":
        raise UnsupportedError(
            f"{config.origin}: MiniCPM-V version {config.get('version')!r} is not supported", hint="use MiniCPM-V 2.6"
        )
    b.ignore_tensors("vpm.", "resampler.")
    return replace(qwen2(b, config, "llm.model", "llm.lm_head"), part_separator="\n")
