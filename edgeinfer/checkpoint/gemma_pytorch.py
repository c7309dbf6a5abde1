"""Infers the config of a gemma_pytorch checkpoint from its tensor shapes, since the publisher keeps it in code."""

from collections.abc import Mapping

from edgeinfer.checkpoint.config import Config
from edgeinfer.checkpoint.tensor import Tensor
from edgeinfer.common.errors import CheckpointError, UnsupportedError

EMBEDDING_TENSOR_NAME = "embedder.weight"
_FIRST_LAYER = "model.layers.0"
# Unsupported variants, by a tensor that only they have.
_UNSUPPORTED_VARIANTS = {
    f"{EMBEDDING_TENSOR_NAME}_scaler": "a quantized Gemma",
    f"{_FIRST_LAYER}.pre_feedforward_layernorm.weight": "Gemma 2 or 3",
}


def infer_config(explicit_config: Config, tensors: Mapping[str, Tensor]) -> Config:
    """Returns a Hugging Face config. The settings in `explicit_config` override the inferred ones."""
    path = tensors[EMBEDDING_TENSOR_NAME].path
    for name, variant in _UNSUPPORTED_VARIANTS.items():
        if name in tensors:
            raise UnsupportedError(
                f"{path} is {variant} in gemma_pytorch's format", hint="use the model's bf16 safetensors checkpoint"
            )

    def get_shape(name: str) -> tuple[int, ...]:
        if name not in tensors or len(tensors[name].shape) != 2 or not all(tensors[name].shape):
            raise CheckpointError(
                f"{path} lacks the matrix {name}, from which Gemma's sizes are inferred", hint="download it again"
            )
        return tensors[name].shape

    vocab_size, hidden_size = get_shape(EMBEDDING_TENSOR_NAME)
    # The RoPE table has one complex number per pair of head dimensions.
    head_dim = explicit_config.get_size("head_dim", 2 * get_shape("freqs_cis")[1] if "freqs_cis" in tensors else 256)
    query_size = get_shape(f"{_FIRST_LAYER}.self_attn.o_proj.weight")[1]
    key_value_size = get_shape(f"{_FIRST_LAYER}.self_attn.qkv_proj.weight")[0] - query_size
    inferred = {
        "model_type": "gemma",
        "vocab_size": vocab_size,
        "hidden_size": hidden_size,
        "intermediate_size": get_shape(f"{_FIRST_LAYER}.mlp.gate_proj.weight")[0],
        "num_hidden_layers": sum(name.endswith(".self_attn.o_proj.weight") for name in tensors),
        "head_dim": head_dim,
        "num_attention_heads": query_size // head_dim,
        "num_key_value_heads": key_value_size // (2 * head_dim),
        "max_position_embeddings": 8192,
    }
    origin = explicit_config.origin if explicit_config.keys() else str(path)
    return Config(inferred | explicit_config.as_dict(), origin)
