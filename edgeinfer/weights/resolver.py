"""Opens the checkpoint that the user means, including the steps that depend on the model's architecture."""

import os
from dataclasses import replace

from edgeinfer.checkpoint import Checkpoint, layout
from edgeinfer.checkpoint.adapter import BASE_MODEL_HINT, Adapter, is_adapter_path, read_adapter
from edgeinfer.checkpoint.config import read_config
from edgeinfer.checkpoint.locator import locate_adapter, locate_model, read_source
from edgeinfer.checkpoint.source import CheckpointSource
from edgeinfer.checkpoint.tensor_names import rename_tensors, split_adapter_name, unwrap_tensors
from edgeinfer.common.errors import CheckpointError, Error
from edgeinfer.models.tensor_probe import has_expected_names, list_expected_names, validate_config
from edgeinfer.weights.lora import apply_adapter
from edgeinfer.weights.lora_config import MERGE_HINT, validate_adapter_config


def resolve_checkpoint(model: str | os.PathLike[str], adapter: str | os.PathLike[str] | None = None) -> Checkpoint:
    """Opens `model` with its tensor names normalized and `adapter` merged in. Each is a path or a hub id.

    If `model` is itself an adapter, it is merged into the base model that it names. An unsupported hub model or
    adapter is rejected before the model's weights are downloaded.
    """
    adapters = [] if adapter is None else [read_adapter(locate_adapter(adapter))]
    for each in adapters:
        validate_adapter_config(each.config)
    path = locate_model(model, validate_config)
    if is_adapter_path(path):
        adapters.insert(0, read_adapter(path))
        validate_adapter_config(adapters[0].config)
        source = _read_base_model(adapters[0])
    else:
        source = read_source(path)
    source = _normalize_tensor_names(source)
    for each in adapters:
        source = apply_adapter(source, each)
    return Checkpoint(source)


def _read_base_model(adapter: Adapter) -> CheckpointSource:
    base_model = adapter.get_base_model()
    try:
        return read_source(locate_model(base_model, validate_config))
    except Error as error:
        raise type(error)(
            f"{adapter.metadata.directory} is an adapter, and its base model cannot be opened: {error.reason}",
            hint=BASE_MODEL_HINT,
        ) from error


def _normalize_tensor_names(source: CheckpointSource) -> CheckpointSource:
    """Renames tensors only if the stored names do not load, because saved sessions identify a model by its names."""
    if source.packed or has_expected_names(source):
        return source
    tensors = unwrap_tensors(source.tensors)
    adapter_tensors = {name: tensors.pop(name) for name in list(tensors) if split_adapter_name(name)}
    expected_names = list_expected_names(replace(source, tensors=tensors))
    source = replace(source, tensors=rename_tensors(tensors, expected_names))
    if not adapter_tensors:
        return source
    # This is the state dict of a whole PeftModel. Its scale is recorded only in the adapter's config.
    config_path = source.directory / layout.ADAPTER_CONFIG
    if not config_path.exists():
        raise CheckpointError(
            f"{source.directory} has unmerged adapter tensors, such as {min(adapter_tensors)}, "
            f"and no {layout.ADAPTER_CONFIG}",
            hint=f"add that file, or {MERGE_HINT}",
        )
    config = read_config(config_path)
    validate_adapter_config(config)
    return apply_adapter(source, Adapter(source.directory, config, adapter_tensors, source.metadata))
