"""Resolves the path or hub id that the user gave, and selects the reader of its container."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from edgeinfer.checkpoint import hub, layout, weight_files
from edgeinfer.checkpoint.directory import read_directory_source, read_packed_source
from edgeinfer.checkpoint.files import translate_read_errors
from edgeinfer.checkpoint.packed import MANIFEST, TENSORS
from edgeinfer.checkpoint.source import CheckpointSource
from edgeinfer.common.errors import InputError, NotFoundError
from edgeinfer.common.filesystem import parse_path


def locate_model(source: str | os.PathLike[str], validate_config: hub.ConfigValidator | None = None) -> Path:
    """Returns the local path of a model, or of an adapter that is given as the model.

    `validate_config` can reject a hub model before its weights are downloaded.
    """
    return _locate(source, "model", partial(hub.fetch_model, validate_config=validate_config))


def locate_adapter(source: str | os.PathLike[str]) -> Path:
    return _locate(source, "adapter", hub.fetch_adapter)


def list_directory(path: Path) -> tuple[Path, list[str]]:
    """Returns `path` if it is a directory and its parent otherwise, and the files there that may hold weights."""
    with translate_read_errors(path):
        directory = path if path.is_dir() else path.parent
        return directory, weight_files.list_candidate_files(directory)


def read_source(path: Path) -> CheckpointSource:
    """Reads the checkpoint at `path`, which is a directory, a weight file, an index or a config.json."""
    directory, names = list_directory(path)
    if MANIFEST in names or TENSORS in names:
        return read_packed_source(directory)
    if path != directory and weight_files.is_weight_file(path.name):
        name = weight_files.select_weight_file([path.name], directory)
        return read_directory_source(directory, weight_files.find_index(directory, name, names) or name, names)
    if path in (directory, directory / layout.CONFIG):
        return read_directory_source(directory, weight_files.select_weight_file(names, directory), names)
    raise InputError(f"{path} is not a checkpoint", hint="pass a model's directory, weight file or config.json")


def _locate(source: str | os.PathLike[str], kind: str, fetch: Callable[[str], Path]) -> Path:
    """Returns an existing absolute path. An existing path takes precedence over a hub id of the same name.

    Symlinks are not resolved, because the other files of a checkpoint are beside the link, not beside its target.
    """
    path = parse_path(source, kind).absolute()
    with translate_read_errors(path):
        if path.exists():
            return path
    if isinstance(source, str) and hub.is_hub_id(source):
        try:
            return fetch(source)
        except NotFoundError:
            # If a local directory has the owner's name, the user meant a path.
            if not path.parent.is_dir():
                raise
    raise NotFoundError(
        f"{str(path)!r} does not exist", hint=f"pass the {kind}'s directory, or a hub id of the form owner/name"
    )
