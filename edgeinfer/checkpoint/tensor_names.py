"""The normalization of tensor names, for models and adapters alike.

A state dict's keys record every module that wrapped the model when it was saved. `unwrap_tensors` removes the wrappers
of training tools. `get_match_key` also ignores the containers that vary between model classes and transformers
releases, such as the `model.` that `AutoModelForCausalLM` has and `AutoModel` lacks.
"""

import re
from collections.abc import Iterable, Mapping

from edgeinfer.checkpoint.tensor import Tensor
from edgeinfer.common.errors import CheckpointError

_WRAPPER = re.compile(
    r"""(?<![^.])(
        base_model\.model                   # PeftModel
        | base_layer | original_module | token_adapter  # PEFT's wrappers of one layer
        | modules_to_save(\.[^.]+(?=\.))?   # followed by the adapter's name, unless PEFT removed that
        | module | _forward_module          # DistributedDataParallel, DeepSpeed and Lightning
        | _orig_mod                         # torch.compile
        | _fsdp_wrapped_module | _checkpoint_wrapped_module
    )\.""",
    re.VERBOSE,
)
# A raw state dict has the adapter's name, usually "default", after the name of each PEFT parameter.
_ADAPTER_PARAMETER = re.compile(
    r"(?P<module>.+)\."
    r"(?P<parameter>lora_[AB]|lora_embedding_[AB]|lora_magnitude_vector|trainable_tokens_delta)"
    r"(\.[^.]+)??(\.weight|(?P<bias>\.bias))?"
)
_CONTAINERS = {"base_model", "model", "language_model", "text_model", "transformer", "llm", "pretrained_model"}
# PEFT can save several copies of one tensor. The trained copy has the highest priority, the frozen one the lowest.
_COPY_PRIORITIES = {"modules_to_save": 1, "base_layer": -1, "original_module": -2}


def unwrap_tensors(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns the tensors under names without wrapper modules and adapter names.

    A PEFT parameter is named `<module>.<parameter>`, as `split_adapter_name` returns them.
    """
    unwrapped: dict[str, Tensor] = {}
    stored_names: dict[tuple[str, int], str] = {}
    for stored_name in sorted(tensors, key=_get_copy_priority):
        name = _WRAPPER.sub("", stored_name)
        name = ".".join(split_adapter_name(name) or [name])
        first_name = stored_names.setdefault((name, _get_copy_priority(stored_name)), stored_name)
        if first_name != stored_name:
            raise CheckpointError(
                f"{tensors[stored_name].path} has both {first_name} and {stored_name}",
                hint="save one model or adapter with save_pretrained",
            )
        unwrapped[name] = tensors[stored_name]
    return unwrapped


def split_adapter_name(name: str) -> tuple[str, str] | None:
    """Returns the module and the PEFT parameter, such as `lora_A` or `lora_B.bias`, or None for an ordinary tensor."""
    match = _ADAPTER_PARAMETER.fullmatch(name)
    return None if match is None else (match["module"], match["parameter"] + (match["bias"] or ""))


def get_match_key(name: str) -> str:
    """Returns a key that is equal for all unwrapped names of the same tensor."""
    return ".".join(part for part in name.split(".") if part not in _CONTAINERS)


def rename_tensors(tensors: Mapping[str, Tensor], expected_names: Iterable[str]) -> dict[str, Tensor]:
    """Gives each tensor the first expected name with its match key. Tensors that share a key keep their names."""
    names_by_key: dict[str, list[str]] = {}
    for name in tensors:
        names_by_key.setdefault(get_match_key(name), []).append(name)
    renamed = dict(tensors)
    for expected_name in expected_names:
        matches = names_by_key.pop(get_match_key(expected_name), [])
        if len(matches) == 1:
            renamed[expected_name] = renamed.pop(matches[0])
    return renamed


def _get_copy_priority(name: str) -> int:
    return sum(_COPY_PRIORITIES.get(part, 0) for part in name.split("."))
