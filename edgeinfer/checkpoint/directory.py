"""Checkpoint sources for the two directory layouts: Hugging Face's, and edgeinfer's packed format."""

from collections.abc import Collection
from pathlib import Path

from edgeinfer.checkpoint import gemma_pytorch, layout, weight_files
from edgeinfer.checkpoint.config import read_config
from edgeinfer.checkpoint.metadata import MetadataFiles
from edgeinfer.checkpoint.packed import MANIFEST, PackedModel
from edgeinfer.checkpoint.quantization import reject_quantized_tensors
from edgeinfer.checkpoint.source import CheckpointSource, get_tensor_files


def read_directory_source(directory: Path, weight_name: str, names: Collection[str]) -> CheckpointSource:
    """Reads the weight file or index `weight_name`, one of the `names` in `directory`, and the metadata beside it."""
    weight_path = directory / weight_name
    config = weight_files.read_model_config(weight_path)
    metadata = MetadataFiles.from_directory(weight_files.get_metadata_directory(weight_path))
    tensors = weight_files.read_shards(directory, weight_name, names)
    reject_quantized_tensors(config, tensors)
    if gemma_pytorch.EMBEDDING_TENSOR_NAME in tensors:
        config = gemma_pytorch.infer_config(config, tensors)
        metadata = metadata.replace_config(layout.CONFIG, config)
    elif not config.keys():
        config = read_config(metadata.directory / layout.CONFIG)  # raises NotFoundError if the file is missing
    watched_paths = (weight_path, *list_settings_paths(metadata.directory))
    return CheckpointSource(config, tensors, metadata, get_tensor_files(tensors), watched_paths)


def read_packed_source(directory: Path) -> CheckpointSource:
    packed = PackedModel(directory)
    return CheckpointSource(
        read_config(directory / layout.CONFIG),
        packed.tensors,
        MetadataFiles.from_directory(directory),
        get_tensor_files(packed.tensors),
        (directory / MANIFEST, *list_settings_paths(directory)),
        packed,
    )


def list_settings_paths(directory: Path) -> list[Path]:
    """Returns the paths of the settings files that `directory` can have, whether or not they exist."""
    return [directory / name for name in layout.SETTINGS_PATTERNS]
