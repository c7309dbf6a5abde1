"""The interface between a container format and the rest of edgeinfer."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from edgeinfer.checkpoint.config import Config
from edgeinfer.checkpoint.files import OpenFile
from edgeinfer.checkpoint.metadata import MetadataFiles
from edgeinfer.checkpoint.packed import PackedModel
from edgeinfer.checkpoint.tensor import Tensor


@dataclass(frozen=True)
class CheckpointSource:
    """The contents of a checkpoint in Hugging Face conventions, independent of the container that stores them.

    A container's reader is a function that returns one of these. A transformation, such as applying an adapter or
    renaming tensors, returns a modified copy. Neither reads the large tensors.
    """

    config: Config
    # Named and oriented as in transformers. A quantized tensor is presented as a `ComputedTensor` that dequantizes.
    tensors: Mapping[str, Tensor]
    # The vocabulary, chat templates, generation config and image processor config. Its config.json holds `config`.
    metadata: MetadataFiles
    # The open files that the tensors read, including those that a `ComputedTensor` reads indirectly.
    files: frozenset[OpenFile] = frozenset()
    # Other paths whose creation, change or removal affects the source, such as a shard index.
    watched_paths: tuple[Path, ...] = ()
    # The matrices that edgeinfer has already quantized, if this is a packed model.
    packed: PackedModel | None = None
    # The names of the tensors that adapters changed, and the configs of those adapters.
    adapted_names: frozenset[str] = frozenset()
    adapter_configs: tuple[Config, ...] = ()

    @property
    def directory(self) -> Path:
        """The path by which error messages refer to the checkpoint."""
        return self.metadata.directory


def get_tensor_files(tensors: Mapping[str, Tensor]) -> frozenset[OpenFile]:
    return frozenset(tensor.file for tensor in tensors.values())
