"""The files of a PEFT adapter. `weights.lora` merges its tensors into a model's."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from edgeinfer.checkpoint import layout, weight_files
from edgeinfer.checkpoint.config import Config, read_config
from edgeinfer.checkpoint.directory import list_settings_paths
from edgeinfer.checkpoint.locator import list_directory
from edgeinfer.checkpoint.metadata import MetadataFiles
from edgeinfer.checkpoint.tensor import Tensor
from edgeinfer.checkpoint.tensor_names import unwrap_tensors
from edgeinfer.common.errors import CheckpointError, NotFoundError
from edgeinfer.common.options import format_value

BASE_MODEL_HINT = "pass the base model as the model, and this as the adapter (adapter=, --adapter)"


@dataclass(frozen=True)
class Adapter:
    path: Path  # of the weight file
    config: Config
    tensors: Mapping[str, Tensor]  # by unwrapped name
    metadata: MetadataFiles

    def list_watched_paths(self) -> list[Path]:
        directory = self.metadata.directory
        return [directory / layout.ADAPTER_CONFIG, *list_settings_paths(directory)]

    def get_base_model(self) -> str | Path:
        """Returns the path or hub id of the model that the adapter was trained on."""
        name = self.config.get_string("base_model_name_or_path", "")
        if not name:
            raise CheckpointError(
                f"{self.metadata.directory} is an adapter with no base_model_name_or_path", hint=BASE_MODEL_HINT
            )
        revision = self.config.get("revision", "main")
        if revision != "main":
            logging.getLogger("edgeinfer").warning(
                "%s: ignoring the base model's revision %s", self.config.origin, format_value(revision)
            )
        # PEFT resolves a relative path against the working directory. That of the training run is usually the
        # adapter's parent directory. Unlike Path.exists, os.path.exists returns False for an invalid path.
        roots = (Path.cwd(), self.metadata.directory, self.metadata.directory.parent)
        return next((root / name for root in roots if os.path.exists(root / name)), name)  # noqa: PTH110

    def overlay_metadata(self, base: MetadataFiles) -> MetadataFiles:
        """Returns `base` with the adapter's vocabulary, tokenizer settings, templates and generation config.

        Each of these groups of files is taken from one side only, since a mixture would describe neither model.
        """
        own = self.metadata
        merged = base
        if own.select_vocabulary_files():
            merged = merged.overlay(own, layout.VOCABULARY_PATTERNS)
        if layout.TOKENIZER_CONFIG in own:
            merged = merged.overlay(own, layout.TOKENIZER_SETTINGS)
        if layout.GENERATION_CONFIG in own:
            merged = merged.overlay(own, [layout.GENERATION_CONFIG])
        if own.match_names(layout.TEMPLATE_PATTERNS) or _get_embedded_template(own):
            return merged.overlay(own, layout.TEMPLATE_PATTERNS)
        if layout.TOKENIZER_CONFIG in own and _get_embedded_template(base):
            settings = own.read_config(layout.TOKENIZER_CONFIG)
            values = settings.as_dict() | {"chat_template": _get_embedded_template(base)}
            return merged.replace_config(layout.TOKENIZER_CONFIG, Config(values, settings.origin))
        return merged


def is_adapter_path(path: Path) -> bool:
    """Returns whether `path` is one of an adapter's own files, or a directory that holds only an adapter."""
    directory, names = list_directory(path)
    if path != directory and path.name in (layout.ADAPTER_CONFIG, *weight_files.ADAPTER_WEIGHTS):
        return True
    return path == directory and weight_files.is_adapter_only(names)


def read_adapter(path: Path) -> Adapter:
    """Reads the adapter in the directory `path`, or in the directory of the file `path`."""
    directory, names = list_directory(path)
    weight_name = weight_files.select_adapter_file(names)
    if weight_name is None:
        raise NotFoundError(
            f"{directory} has no {weight_files.ADAPTER_WEIGHTS[0]}", hint="pass a directory that PEFT saved"
        )
    config = read_config(directory / layout.ADAPTER_CONFIG)
    tensors = unwrap_tensors(weight_files.read_weight_file(directory / weight_name))
    return Adapter(directory / weight_name, config, tensors, MetadataFiles.from_directory(directory))


def _get_embedded_template(files: MetadataFiles) -> object:
    return files.read_config(layout.TOKENIZER_CONFIG).get("chat_template")
