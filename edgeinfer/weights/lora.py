"""Overlays a PEFT LoRA adapter on a checkpoint. It is merged before quantization, so it adds no inference cost."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from edgeinfer.checkpoint import Checkpoint, Config, Tensor, layout
from edgeinfer.checkpoint.adapter import Adapter
from edgeinfer.checkpoint.source import CheckpointSource, get_tensor_files
from edgeinfer.checkpoint.tensor_names import get_match_key, split_adapter_name
from edgeinfer.common.errors import CheckpointError, InputError, UnsupportedError
from edgeinfer.models import build_decoder
from edgeinfer.models.builder import require_float
from edgeinfer.weights.lora_config import MERGE_HINT, find_trained_token_ids, read_lora_scale
from edgeinfer.weights.lora_tensors import (
    DoraEmbedding,
    DoraLinear,
    LoraBias,
    LoraEmbedding,
    LoraLinear,
    ResizedTensor,
    TrainedTokens,
)

_VOCABULARY_MODULE = re.compile(r"\b(lm_head|embed_tokens|wte|word_embeddings|output_layer)\.")
_BASE_MODEL_HINT = "use the adapter's base model"
_TRAINED_TOKENS = "trainable_tokens_delta"


class _VocabularyTensors(NamedTuple):
    """The names of the tensors with one row per token."""

    table: str
    head: str
    head_bias: str
    is_tied: bool


def apply_adapter(source: CheckpointSource, adapter: Adapter) -> CheckpointSource:
    """Returns `source` with the adapter's tensors merged in and its metadata files overlaid."""
    if source.packed:
        raise InputError(
            f"{source.directory} is packed, so an adapter cannot be merged into it",
            hint="load or pack the original checkpoint with the adapter",
        )
    if not adapter.tensors:
        raise CheckpointError(f"{adapter.path} has no tensors, so it matches no layer", hint="save the adapter again")
    changes_vocabulary = any(map(_VOCABULARY_MODULE.search, adapter.tensors))
    vocabulary = _find_vocabulary_tensors(source) if changes_vocabulary else None
    updated_tensors = _Merger(source.tensors, adapter, vocabulary).merge_tensors()

    config = source.config
    metadata = adapter.overlay_metadata(source.metadata)
    if vocabulary and vocabulary.table in updated_tensors:
        vocab_size = updated_tensors[vocabulary.table].shape[0]
        if vocab_size != source.tensors[vocabulary.table].shape[0]:
            config = _replace_vocab_size(config, vocab_size)
            metadata = metadata.replace_config(layout.CONFIG, config)
    return replace(
        source,
        config=config,
        tensors={**source.tensors, **updated_tensors},
        metadata=metadata,
        files=source.files | get_tensor_files(adapter.tensors),
        watched_paths=(*source.watched_paths, *adapter.list_watched_paths()),
        adapted_names=source.adapted_names.union(updated_tensors),
        adapter_configs=(*source.adapter_configs, adapter.config),
    )


class _Merger:
    """Matches an adapter's tensors to a model's, and builds the updated tensors under the model's names."""

    def __init__(self, tensors: Mapping[str, Tensor], adapter: Adapter, vocabulary: _VocabularyTensors | None) -> None:
        self._base_tensors = dict(tensors)
        self._adapter = adapter
        self._vocabulary = vocabulary
        self._updated: dict[str, Tensor] = {}
        if vocabulary:
            # PEFT adapts the output head separately from the embedding table, even if they are tied.
            self._base_tensors.setdefault(vocabulary.head, tensors[vocabulary.table])
        self._names_by_key = {get_match_key(name): name for name in self._base_tensors}

    def merge_tensors(self) -> dict[str, Tensor]:
        parameters_by_module: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in self._adapter.tensors.items():
            require_float(tensor)
            adapter_name = split_adapter_name(name)
            if adapter_name is None:
                self._replace_tensor(name, tensor)
            else:
                module, parameter = adapter_name
                parameters_by_module[module][parameter] = tensor
        if self._vocabulary:
            self._resize_vocabulary(self._vocabulary)
        for module, parameters in parameters_by_module.items():
            if parameters.keys() == {_TRAINED_TOKENS}:
                self._merge_trained_tokens(module, parameters[_TRAINED_TOKENS])
            else:
                self._merge_lora(module, parameters)
        if self._vocabulary:
            self._set_head(self._vocabulary)
        return self._updated

    def _replace_tensor(self, name: str, tensor: Tensor) -> None:
        """Applies a tensor that was saved whole: a trained bias, one of `modules_to_save`, or a resized table."""
        target = self._find_target(name)
        vocabulary = self._vocabulary
        is_resizable = vocabulary and target in (vocabulary.table, vocabulary.head, vocabulary.head_bias)
        if is_resizable and tensor.shape and tensor.shape[0]:
            self._check_shape(name, tensor.shape, (tensor.shape[0], *self._get_tensor(target).shape[1:]))
        else:
            self._check_shape(name, tensor.shape, self._get_tensor(target).shape)
        self._updated[target] = tensor

    def _resize_vocabulary(self, vocabulary: _VocabularyTensors) -> None:
        """Gives the tensors that the adapter omits the vocabulary size of those that it saves."""
        names = [
            name for name in (vocabulary.table, vocabulary.head, vocabulary.head_bias) if name in self._base_tensors
        ]
        saved = [self._updated[name] for name in names if name in self._updated]
        vocab_sizes = {tensor.shape[0] for tensor in saved}
        if len(vocab_sizes) > 1:
            raise CheckpointError(
                f"{self._adapter.path} has embeddings for different vocabulary sizes, {sorted(vocab_sizes)}",
                hint="save the adapter again",
            )
        for name in names:
            base = self._get_tensor(name)
            if saved and base.shape[0] not in vocab_sizes:
                is_tied_copy = vocabulary.is_tied and base.shape[1:] == saved[0].shape[1:]
                self._updated[name] = saved[0] if is_tied_copy else ResizedTensor(base, saved[0].shape[0])

    def _set_head(self, vocabulary: _VocabularyTensors) -> None:
        """Gives the head a tensor of its own, unless the adapter keeps it tied and has no update for it."""
        stays_tied = vocabulary.is_tied and self._adapter.config.get_flag("ensure_weight_tying", False)
        self._updated.setdefault(vocabulary.head, self._get_tensor(vocabulary.table if stays_tied else vocabulary.head))

    def _merge_lora(self, module: str, parameters: dict[str, Tensor]) -> None:
        is_embedding = "lora_embedding_A" in parameters
        prefix = "lora_embedding" if is_embedding else "lora"
        lora_a = parameters.pop(f"{prefix}_A", None)
        lora_b = parameters.pop(f"{prefix}_B", None)
        if not (
            lora_a and lora_b and len(lora_a.shape) == len(lora_b.shape) == 2 and lora_a.shape[0] == lora_b.shape[1] > 0
        ):
            raise self._make_module_error(module, "lacks a pair of LoRA factors of equal rank")
        rank, input_size = lora_a.shape
        output_size = lora_b.shape[0]
        scale = read_lora_scale(self._adapter.config, module, rank)
        shape = (input_size, output_size) if is_embedding else (output_size, input_size)
        target = self._find_float_target(f"{module}.weight", shape)
        merged: Tensor = (LoraEmbedding if is_embedding else LoraLinear)(
            self._get_tensor(target), lora_a, lora_b, scale
        )

        if self._adapter.config.get_flag("use_dora", False):
            magnitudes = parameters.pop("lora_magnitude_vector", None)
            if magnitudes is None or magnitudes.shape != (output_size,):
                raise self._make_module_error(module, f"lacks the {output_size} magnitudes that use_dora requires")
            merged = (DoraEmbedding if is_embedding else DoraLinear)(merged, magnitudes)
        elif "lora_B.bias" in parameters:
            lora_bias = parameters.pop("lora_B.bias")
            bias_target = self._find_float_target(f"{module}.bias", lora_bias.shape)
            self._updated[bias_target] = LoraBias(self._get_tensor(bias_target), lora_bias, scale)
        if parameters:
            raise self._make_module_error(module, f"has a {min(parameters)} that {layout.ADAPTER_CONFIG} does not use")
        self._updated[target] = merged

    def _merge_trained_tokens(self, module: str, trained_rows: Tensor) -> None:
        config, vocabulary = self._adapter.config, self._vocabulary
        target = self._find_target(f"{module}.weight")
        targets = [target]
        token_ids = find_trained_token_ids(config, module)
        if vocabulary and vocabulary.is_tied:
            # A tied head shares the table's trained rows, unless it has different indices of its own.
            head_ids = find_trained_token_ids(config, vocabulary.head.removesuffix(".weight"))
            if target == vocabulary.head and token_ids is None:
                return
            if target == vocabulary.table and head_ids in (None, token_ids):
                targets.append(vocabulary.head)
        for name in targets:
            base = self._get_tensor(name)
            require_float(base)
            row_count = base.shape[0] if base.shape else 0
            if not isinstance(token_ids, list) or not all(type(id) is int and 0 <= id < row_count for id in token_ids):
                raise config.make_invalid_error(
                    "trainable_token_indices", f"a list of token ids below {row_count} for {module}"
                )
            self._check_shape(f"{module}.{_TRAINED_TOKENS}", trained_rows.shape, (len(token_ids), *base.shape[1:]))
            self._updated[name] = TrainedTokens(base, token_ids, trained_rows)

    def _get_tensor(self, name: str) -> Tensor:
        return self._updated.get(name) or self._base_tensors[name]

    def _find_target(self, name: str) -> str:
        """Returns the model's name for the adapter's tensor `name`."""
        target = self._names_by_key.get(get_match_key(name))
        if target is None:
            raise CheckpointError(f"{self._adapter.path}: {name} matches no layer of the model", hint=_BASE_MODEL_HINT)
        return target

    def _find_float_target(self, name: str, shape: tuple[int, ...]) -> str:
        target = self._find_target(name)
        self._check_shape(name, shape, self._get_tensor(target).shape)
        require_float(self._get_tensor(target))
        return target

    def _check_shape(self, name: str, shape: tuple[int, ...], model_shape: tuple[int, ...]) -> None:
        if shape != model_shape:
            raise CheckpointError(
                f"{self._adapter.path}: {name} is for the shape {shape}, and the model has {model_shape}",
                hint=_BASE_MODEL_HINT,
            )

    def _make_module_error(self, module: str, reason: str) -> CheckpointError:
        return CheckpointError(f"{self._adapter.path}: {module} {reason}", hint="save or download the adapter again")


def _find_vocabulary_tensors(source: CheckpointSource) -> _VocabularyTensors:
    decoder = build_decoder(Checkpoint(source))
    head_module = decoder.program.outputs["logits"].label
    head = f"{head_module}.weight"
    if decoder.embedding_table.name == head:
        raise UnsupportedError(
            f"{source.directory} stores its embedding table as {head}, which the adapter changes", hint=MERGE_HINT
        )
    is_tied = decoder.config.get_flag("tie_word_embeddings", False)
    return _VocabularyTensors(decoder.embedding_table.name, head, f"{head_module}.bias", is_tied)


def _replace_vocab_size(config: Config, vocab_size: int) -> Config:
    updates: dict[str, object] = {"vocab_size": vocab_size}
    if "padded_vocab_size" in config:  # ChatGLM's name for the table's row count
        updates["padded_vocab_size"] = vocab_size
    if "text_config" in config:
        updates["text_config"] = config.get("text_config") | {"vocab_size": vocab_size}
    return config.with_overrides(**updates)
