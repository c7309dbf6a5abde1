"""An open checkpoint."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

from edgeinfer.checkpoint import layout
from edgeinfer.checkpoint.checksums import load_or_compute_checksums
from edgeinfer.checkpoint.config import Config
from edgeinfer.checkpoint.locator import locate_model, read_source
from edgeinfer.checkpoint.source import CheckpointSource
from edgeinfer.checkpoint.tensor import Tensor
from edgeinfer.checkpoint.tokenizer.tokenizer import Tokenizer
from edgeinfer.common.concurrency import cached_property


class Checkpoint:
    """The configs, tensors and tokenizer of a `CheckpointSource`. Construction reads no tensor data."""

    def __init__(self, source: CheckpointSource) -> None:
        self.directory = source.directory
        self.config = source.config
        self.metadata = source.metadata
        self.packed = source.packed
        self.tensors: Mapping[str, Tensor] = source.tensors
        self.adapted_names = source.adapted_names
        self.generation_config = _read_generation_config(source)
        self._files = sorted(source.files, key=lambda file: file.path)
        self.weight_files = [file.path for file in self._files]
        metadata_paths = map(self.metadata.get_path, self.metadata.list_used_files())
        watched_paths = [*source.watched_paths, *self.weight_files, *metadata_paths]
        self._file_versions = {path: _get_file_version(path) for path in watched_paths}
        self._fingerprint = _compute_fingerprint(source)

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        """Loaded on first use, since token ids and embeddings need no tokenizer."""
        return Tokenizer(self.metadata, self.config) if self.metadata.select_vocabulary_files() else None

    def read_metadata_files(self) -> dict[str, bytes]:
        """Returns, by name, the metadata files that a copy of the checkpoint with other weight files needs."""
        return {name: bytes(self.metadata.read_bytes(name)) for name in self.metadata.list_used_files()}

    def get_fingerprint(self) -> str:
        """Returns a digest of the files as they were when opened, as the cache key of data derived from them."""
        return self._fingerprint

    def has_changed(self) -> bool:
        """Returns whether opening the checkpoint again might yield a different model."""
        return any(_get_file_version(path) != version for path, version in self._file_versions.items())

    def record_checksums(self) -> None:
        """Lets later reads of the weight files distinguish a change of timestamps from a change of contents."""
        for file in self._files:
            if file.block_checksums is None:
                file.block_checksums = load_or_compute_checksums(file)

    def close(self) -> None:
        """Closes the weight files now, without waiting for the last tensor to be garbage collected."""
        for file in self._files:
            file.close()


def open_checkpoint(source: str | os.PathLike[str]) -> Checkpoint:
    """Opens a directory, a weight file, an index, a config.json or a hub id, with the tensor names as stored.

    `weights.resolver.resolve_checkpoint` adds the steps that depend on the architecture.
    """
    return Checkpoint(read_source(locate_model(source)))


def _read_generation_config(source: CheckpointSource) -> Config:
    """Falls back to config.json, where older checkpoints keep these settings."""
    if layout.GENERATION_CONFIG in source.metadata:
        return source.metadata.read_config(layout.GENERATION_CONFIG)
    config = source.config
    # eos_token_id is omitted, because that of config.json extends the tokenizer's EOS and does not replace it.
    return Config(
        config.get_section("text_config").as_dict() | config.as_dict() | {"eos_token_id": None}, config.origin
    )


def _compute_fingerprint(source: CheckpointSource) -> str:
    # Reading the metadata files here also reports an unreadable one before the weights are loaded.
    metadata = source.metadata
    digests = [(name, hashlib.sha256(metadata.read_bytes(name)).digest()) for name in metadata.list_used_files()]
    identities = sorted(file.identity for file in source.files)
    adapters = [(config.origin, config.as_dict()) for config in source.adapter_configs]
    return hashlib.sha256(ascii((digests, identities, adapters)).encode()).hexdigest()


def _get_file_version(path: Path) -> tuple[int, ...] | None:
    """Returns a value that changes when the file is written, replaced, created or removed."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
