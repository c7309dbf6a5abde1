"""Detects checkpoints that another tool has quantized, which are not supported."""

import re
from collections.abc import Mapping

from edgeinfer.checkpoint.config import Config
from edgeinfer.checkpoint.tensor import Tensor
from edgeinfer.common.errors import UnsupportedError
from edgeinfer.common.options import format_value

USE_FLOAT_CHECKPOINT = "load the original bf16, fp16 or fp32 safetensors checkpoint, which edgeinfer quantizes itself"

# These methods store quantized weights in recognizable tensors, so their config is stale if there are none, as after
# merging a QLoRA adapter. Others, such as BitNet, quantize float weights at run time and give other results without.
_STORAGE_METHODS = {"awq", "bitsandbytes", "compressed-tensors", "eetq", "fbgemm_fp8", "fp8", "gptq", "hqq", "quanto"}
_QUANTIZED_TENSOR_NAME = re.compile(
    r"\.(qweight|qzeros|scales|absmax|quant_map|quant_state|SCB|W_q|_data|(weight|input)_(scales?|packed|scale_inv))(\.|$)"
)


def check_quantization_config(config: Config, *, has_float_weights: bool) -> None:
    """Raises `UnsupportedError` if there is a quantization_config, unless the weights show that it is stale."""
    for section in (config, config.get_section("text_config")):
        if not section.get("quantization_config"):
            continue
        settings = section.get_section("quantization_config")
        # Early bitsandbytes configs have no quant_method.
        is_bitsandbytes = "load_in_4bit" in settings or "load_in_8bit" in settings
        method = settings.get_string("quant_method", "bitsandbytes" if is_bitsandbytes else "unnamed")
        if not has_float_weights or method.lower() not in _STORAGE_METHODS or settings.get("transform_config"):
            raise UnsupportedError(
                f"{config.origin} has a quantization_config ({method.upper()}), which is not supported",
                hint=USE_FLOAT_CHECKPOINT,
            )


def reject_quantized_tensors(config: Config, tensors: Mapping[str, Tensor]) -> None:
    has_float_weights = not any(
        _QUANTIZED_TENSOR_NAME.search(name) or (name.endswith("weight") and not tensor.is_float)
        for name, tensor in tensors.items()
    )
    check_quantization_config(config, has_float_weights=has_float_weights)
    # Early GPTQ and AWQ checkpoints have no quantization_config.
    for name, tensor in tensors.items():
        if name.endswith(".qweight"):
            raise UnsupportedError(
                f"{tensor.path} is quantized by GPTQ or AWQ, as {format_value(name)} shows, which is not supported",
                hint=USE_FLOAT_CHECKPOINT,
            )
