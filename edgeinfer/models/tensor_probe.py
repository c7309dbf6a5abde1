"""Runs an architecture's function without tensors, to validate a config or to list the tensor names that it expects."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from edgeinfer.checkpoint import Checkpoint, Config
from edgeinfer.checkpoint.metadata import MetadataFiles
from edgeinfer.checkpoint.source import CheckpointSource
from edgeinfer.common.errors import Error
from edgeinfer.models.builder import Builder
from edgeinfer.models.registry import get_model_spec, read_vision_model


class _ProbeBuilder(Builder):
    """Finds no tensor, so `missing` lists all required ones. `has` answers from `stored_names`, to select a layout."""

    def __init__(self, config: Config, stored_names: Collection[str]) -> None:
        super().__init__(Checkpoint(CheckpointSource(config, {}, MetadataFiles(Path(config.origin).parent, {}))))
        self._stored_names = stored_names
        self.optional_names: list[str] = []

    def has(self, name: str) -> bool:
        self.optional_names.append(name)
        return name in self._stored_names


def validate_config(config: Config) -> None:
    """Raises the error that loading would raise for an unsupported architecture or setting."""
    _probe_decoder(config, ())


def has_expected_names(source: CheckpointSource) -> bool:
    """Returns whether the source has every tensor of the language model under the expected name."""
    return _probe_decoder(source.config, source.tensors).missing.keys() <= source.tensors.keys()


def list_expected_names(source: CheckpointSource) -> list[str]:
    """Returns the names that the language model and the image encoder require, then those that are optional."""
    builder = _probe_decoder(source.config, source.tensors)
    with suppress(Error):  # a model with an unusable image encoder still takes text
        vision_model = read_vision_model(Checkpoint(replace(source, tensors={})))
        if vision_model is not None:
            vision_model.build_encoder(builder)
    return [*builder.missing, *builder.optional_names]


def _probe_decoder(config: Config, stored_names: Collection[str]) -> _ProbeBuilder:
    builder = _ProbeBuilder(config, stored_names)
    get_model_spec(config).build_decoder(builder, config)
    return builder
