"""Finds a model or adapter in the shared Hugging Face cache by its hub id, or downloads it into that cache."""

import errno
import fnmatch
import glob
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from edgeinfer.checkpoint import layout, weight_files
from edgeinfer.checkpoint.config import Config, read_config
from edgeinfer.checkpoint.files import format_cause
from edgeinfer.checkpoint.metadata import MetadataFiles
from edgeinfer.checkpoint.packed import MANIFEST
from edgeinfer.checkpoint.quantization import check_quantization_config
from edgeinfer.common.errors import CheckpointError, Error, NotFoundError, StorageError

# Raises an `Error` if the model that a config.json describes cannot be run.
ConfigValidator = Callable[[Config], None]

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_STORAGE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.ENOTDIR)
_LISTING_TIMEOUT_SECONDS = 30
# poll() takes a 32-bit count of milliseconds, so a timeout above 2,147,483 s raises OverflowError.
_MAX_TIMEOUT_SECONDS = 2_000_000
_FLOAT_DTYPES = {"BF16", "F16", "F32", "F64"}


class _Listing(NamedTuple):
    names: list[str]
    has_float_weights: bool  # False if the hub does not report the dtypes


def is_hub_id(source: str) -> bool:
    """Returns whether `source` has the form owner/name and is not the path of a checkpoint's file."""
    return bool(_HUB_ID.fullmatch(source)) and not (source.endswith(".json") or weight_files.is_weight_file(source))


def fetch_model(repo_id: str, validate_config: ConfigValidator | None = None) -> Path:
    """Returns the snapshot directory of a model, or of an adapter if the repository has no model.

    The network is used only if the cache is incomplete. `validate_config` runs before any weights are downloaded.
    """
    cached_model = _find_cached_model(repo_id)
    cached_adapter = _find_cached_adapter(repo_id, as_model=True)
    if cached_model and _has_vocabulary(cached_model) and not _list_unknown_settings(cached_model):
        return cached_model
    if cached_adapter:
        return fetch_adapter(repo_id)

    def download(commit: str | None) -> Path:
        listing = _fetch_listing(repo_id, commit)
        if weight_files.is_adapter_only(listing.names):
            return _download_adapter(repo_id, commit, listing.names)
        return _download_model(repo_id, cached_model, listing, validate_config)

    return _download_or_use_cache(repo_id, cached_model, download)


def fetch_adapter(repo_id: str) -> Path:
    """Returns the snapshot directory of a PEFT adapter. The network is used only if the cache is incomplete."""
    cached = _find_cached_adapter(repo_id, as_model=False)
    if cached and not _list_unknown_settings(cached):
        return cached
    return _download_or_use_cache(
        repo_id, cached, lambda commit: _download_adapter(repo_id, commit, _fetch_listing(repo_id, commit).names)
    )


def _download_or_use_cache(repo_id: str, cached: Path | None, download: Callable[[str | None], Path]) -> Path:
    """Calls `download` with the cached commit, so that cached weights are never replaced by a newer commit's."""
    try:
        return download(cached.name if cached else None)
    except Error:
        raise
    except Exception as error:  # The client's exceptions have no common base class, and depend on its HTTP library.
        if cached:
            return cached
        raise _translate_error(repo_id, error) from error


def _get_snapshot_directory(repo_id: str) -> Path:
    """Reads the cache's documented layout directly, since importing the client takes a third of a second."""
    from huggingface_hub.constants import HF_HUB_CACHE

    repo_directory = Path(HF_HUB_CACHE).expanduser() / f"models--{repo_id.replace('/', '--')}"
    commit = (repo_directory / "refs" / "main").read_text().strip()
    return repo_directory / "snapshots" / commit


def _find_cached_model(repo_id: str) -> Path | None:
    """Returns the cached snapshot if it has the config and all the weights."""
    with suppress(OSError, Error):
        directory = _get_snapshot_directory(repo_id)
        names = weight_files.list_candidate_files(directory)
        weight_name = weight_files.select_weight_file(names, directory)
        required_names = list(weight_files.list_shards(directory, weight_name, names))
        if required_names == [weight_name] and weight_files.is_shard(weight_name):
            return None
        if weight_files.requires_config(weight_name):
            required_names.append(layout.CONFIG)
        if all((directory / name).exists() for name in required_names):
            return directory
    return None


def _find_cached_adapter(repo_id: str, *, as_model: bool) -> Path | None:
    """Returns the cached snapshot if it has an adapter's config and weights.

    With `as_model`, it must also have no config.json, which suggests that the repository has a merged model too.
    """
    with suppress(OSError):
        directory = _get_snapshot_directory(repo_id)
        names = [path.name for path in directory.iterdir() if path.exists()]
        has_adapter = layout.ADAPTER_CONFIG in names and weight_files.select_adapter_file(names)
        if has_adapter and not (as_model and layout.CONFIG in names):
            return directory
    return None


def _has_vocabulary(directory: Path) -> bool:
    return bool(MetadataFiles.from_directory(directory).select_vocabulary_files())


def _list_unknown_settings(directory: Path) -> list[str]:
    """Returns the settings files that the snapshot lacks and the hub may have. Other tools cache only what they use."""
    names = [layout.GENERATION_CONFIG, layout.TOKENIZER_CONFIG]
    if "vision_config" in read_config(directory / layout.CONFIG, optional=True):
        names.append(layout.PREPROCESSOR_CONFIG)
    return [
        name for name in names if not (directory / name).exists() and not _get_absence_marker(directory, name).exists()
    ]


def _get_absence_marker(directory: Path, name: str) -> Path:
    """Returns the path of the empty file with which the cache records that a commit has no file `name`."""
    return directory.parents[1] / ".no_exist" / directory.name / name


def _download_model(
    repo_id: str, cached: Path | None, listing: _Listing, validate_config: ConfigValidator | None
) -> Path:
    names = listing.names
    # A cached weight format is kept, even if the hub has a preferred one.
    weight_name = weight_files.select_weight_file(
        weight_files.list_candidate_files(cached) if cached else names, repo_id
    )
    small_names = layout.select_metadata_downloads(names)
    if MANIFEST in names:
        small_names.append(MANIFEST)
    if weight_name in names and weight_name.endswith(weight_files.INDEX_SUFFIX):
        small_names.append(weight_name)
    # The small files come first, so that an unsupported model is rejected before the long download, and complete
    # weights in the cache imply that the other files are there.
    directory = _download_metadata(repo_id, cached.name if cached else None, small_names)
    if not cached:
        config = weight_files.read_model_config(directory / weight_name)
        check_quantization_config(config, has_float_weights=listing.has_float_weights or MANIFEST in names)
        if validate_config and weight_files.requires_config(weight_name):
            validate_config(config)
    external_data_names = [name for name in names if name.startswith((f"{weight_name}.data", f"{weight_name}_data"))]
    if external_data_names:
        _download_files(repo_id, directory.name, external_data_names)
    shards = weight_files.list_shards(directory, weight_name, names)
    return _download_files(repo_id, directory.name, [name for name in shards if name in names])


def _download_adapter(repo_id: str, commit: str | None, names: Collection[str]) -> Path:
    weight_name = weight_files.select_adapter_file(names)
    if weight_name is None or layout.ADAPTER_CONFIG not in names:
        raise NotFoundError(
            f"{repo_id} has no {layout.ADAPTER_CONFIG} and weights", hint="pass an adapter that PEFT saved"
        )
    metadata_names = layout.select_metadata_downloads(names)
    if weight_files.is_adapter_only(names) and layout.CONFIG in names:
        metadata_names.remove(layout.CONFIG)  # a copy of the base model's, which `_find_cached_adapter` would misread
    directory = _download_metadata(repo_id, commit, [layout.ADAPTER_CONFIG, *metadata_names])
    return _download_files(repo_id, directory.name, [weight_name])


def _download_metadata(repo_id: str, commit: str | None, names: list[str]) -> Path:
    """Downloads `names`, and records the settings files that the repository lacks so that no later load asks again."""
    directory = _download_files(repo_id, commit, names)
    with suppress(OSError):
        for name in _list_unknown_settings(directory):
            marker = _get_absence_marker(directory, name)
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()
    return directory


def _download_files(repo_id: str, commit: str | None, names: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    directory = Path(snapshot_download(repo_id, revision=commit, allow_patterns=list(map(glob.escape, names))))
    # After a connection failure, older clients return a partial snapshot.
    for name in names:
        if not (directory / name).exists():
            raise ConnectionError(f"{name} was not downloaded")
    return directory


def _fetch_listing(repo_id: str, commit: str | None) -> _Listing:
    from huggingface_hub import model_info

    _clamp_timeouts()
    info = model_info(repo_id, revision=commit, timeout=_LISTING_TIMEOUT_SECONDS)
    dtypes = set(info.safetensors.parameters) if info.safetensors else set()
    return _Listing([file.rfilename for file in info.siblings or ()], bool(dtypes) and dtypes <= _FLOAT_DTYPES)


def _clamp_timeouts() -> None:
    """Limits the HF_HUB_*_TIMEOUT settings to a value that sockets accept.

    The client's constants are changed because they override its timeout parameters.
    """
    from huggingface_hub import constants

    for name in fnmatch.filter(vars(constants), "HF_HUB_*_TIMEOUT"):
        timeout = getattr(constants, name)
        if timeout is not None and timeout > _MAX_TIMEOUT_SECONDS:
            setattr(constants, name, _MAX_TIMEOUT_SECONDS)


def _translate_error(repo_id: str, error: Exception) -> Error:
    from huggingface_hub import constants, errors

    if isinstance(error, errors.GatedRepoError):
        return CheckpointError(f"{repo_id} is gated", hint="accept its terms on its hub page, then run `hf auth login`")
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return NotFoundError(
            f"{repo_id} is neither a directory nor a model on the hub",
            hint="check the spelling, or run `hf auth login` if the model is private",
        )
    if isinstance(error, OSError) and error.errno in _STORAGE_ERRNOS:
        return StorageError(
            f"{repo_id} cannot be saved in {constants.HF_HUB_CACHE} ({error.strerror})",
            hint="free disk space there, or set HF_HOME to another directory",
        )
    reason = f"{repo_id} is neither a directory nor a fully downloaded model"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return NotFoundError(f"{reason}, and HF_HUB_OFFLINE is set", hint="check the spelling, or unset it to download")
    return NotFoundError(
        f"{reason}, and downloading it failed ({format_cause(error)})", hint="check the connection and retry"
    )
