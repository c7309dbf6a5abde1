"""The supported architectures, keyed by the `model_type` of their config."""

from collections.abc import Callable
from dataclasses import dataclass

from edgeinfer.checkpoint import Checkpoint, Config, layout
from edgeinfer.common.errors import CheckpointError, UnsupportedError
from edgeinfer.models.builder import Builder, Decoder
from edgeinfer.models.chatglm import chatglm
from edgeinfer.models.gemma import gemma
from edgeinfer.models.gemma2 import gemma2
from edgeinfer.models.gemma3 import gemma3, gemma3_text
from edgeinfer.models.llama import llama
from edgeinfer.models.minicpmv import minicpmv
from edgeinfer.models.mistral import mistral
from edgeinfer.models.phi import phi, phi_msft
from edgeinfer.models.phi3 import phi3
from edgeinfer.models.qwen import qwen
from edgeinfer.models.qwen2 import qwen2
from edgeinfer.models.qwen3 import qwen3
from edgeinfer.models.qwen3_5 import qwen3_5
from edgeinfer.models.qwen_vl import qwen2_vl, qwen3_vl
from edgeinfer.models.smolvlm import smolvlm
from edgeinfer.models.vision.base import Encoder, VisionModel
from edgeinfer.models.vision.minicpmv import MiniCpmV
from edgeinfer.models.vision.qwen2_5_vl import Qwen25Vl
from edgeinfer.models.vision.qwen2_vl import Qwen2Vl
from edgeinfer.models.vision.qwen3_vl import Qwen3Vl
from edgeinfer.models.vision.smolvlm import SmolVlm


@dataclass(frozen=True)
class ModelSpec:
    """The components of one architecture."""

    build_decoder: Callable[[Builder, Config], Decoder]
    vision_model_class: type[VisionModel] | None = None  # None if the architecture takes no images


MODEL_SPECS: dict[str, ModelSpec] = {
    "chatglm": ModelSpec(chatglm),
    "gemma": ModelSpec(gemma),
    "gemma2": ModelSpec(gemma2),
    "gemma3": ModelSpec(gemma3),
    "gemma3_text": ModelSpec(gemma3_text),
    "idefics3": ModelSpec(smolvlm, SmolVlm),
    "llama": ModelSpec(llama),
    "minicpmv": ModelSpec(minicpmv, MiniCpmV),
    "mistral": ModelSpec(mistral),
    "phi": ModelSpec(phi),
    "phi-msft": ModelSpec(phi_msft),
    "phi3": ModelSpec(phi3),
    "qwen": ModelSpec(qwen),
    "qwen2": ModelSpec(qwen2),
    "qwen2_5_vl": ModelSpec(qwen2_vl, Qwen25Vl),
    "qwen2_vl": ModelSpec(qwen2_vl, Qwen2Vl),
    "qwen3": ModelSpec(qwen3),
    "qwen3_5": ModelSpec(qwen3_5, Qwen3Vl),
    "qwen3_5_text": ModelSpec(qwen3_5),
    "qwen3_vl": ModelSpec(qwen3_vl, Qwen3Vl),
    "smolvlm": ModelSpec(smolvlm, SmolVlm),
}


def get_model_spec(config: Config) -> ModelSpec:
    """Returns the spec for the config's `model_type`, or raises `UnsupportedError`."""
    model_type = config.get_string("model_type")
    if model_type not in MODEL_SPECS:
        raise UnsupportedError(
            f"{config.origin}: model_type {model_type!r} is not supported",
            hint=f"use a model of type {', '.join(MODEL_SPECS)}",
        )
    return MODEL_SPECS[model_type]


def build_decoder(checkpoint: Checkpoint) -> Decoder:
    """Returns the checkpoint's language model. Validates every setting and tensor shape, but loads no matrix."""
    builder = Builder(checkpoint)
    decoder = get_model_spec(checkpoint.config).build_decoder(builder, checkpoint.config)
    builder.validate_tensors()
    return decoder


def read_vision_model(checkpoint: Checkpoint) -> VisionModel | None:
    """Returns the checkpoint's vision model, or None if its architecture takes no images."""
    model_class = get_model_spec(checkpoint.config).vision_model_class
    if model_class is None:
        return None
    # Later releases of transformers nest the image processor's settings in the processor's, and prefer those.
    processor = checkpoint.metadata.read_config(layout.PROCESSOR_CONFIG)
    if "image_processor" in processor:
        return model_class(checkpoint.config, processor.get_section("image_processor"))
    return model_class(checkpoint.config, checkpoint.metadata.read_config(layout.PREPROCESSOR_CONFIG))


def has_encoder(checkpoint: Checkpoint) -> bool:
    """Returns whether the checkpoint stores any tensor of an image encoder."""
    model_class = get_model_spec(checkpoint.config).vision_model_class
    return model_class is not None and any(name.startswith(model_class.prefixes) for name in checkpoint.tensors)


def build_encoder(checkpoint: Checkpoint, vision_model: VisionModel) -> Encoder:
    """Returns the checkpoint's image encoder. Validates every setting and tensor shape, but loads no matrix."""
    if not has_encoder(checkpoint):
        if checkpoint.packed:
            reason = "was packed without its image encoder"
            hint = "pack the original again"
        else:
            reason = "holds no tensor of an image encoder"
            hint = "load the whole checkpoint"
        raise CheckpointError(
            f"{checkpoint.directory} {reason}", hint=f"{hint}, or pass your own encoder's rows as the image"
        )
    builder = Builder(checkpoint)
    encoder = vision_model.build_encoder(builder)
    builder.require_tensors()
    return encoder
