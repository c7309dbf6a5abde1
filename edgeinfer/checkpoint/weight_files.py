"""Selects and reads a checkpoint's weight files. The selection applies to directories and hub listings alike."""

import glob
import re
from collections import defaultdict
from collections.abc import Callable, Collection
from pathlib import Path, PurePath

from edgeinfer.checkpoint import layout
from edgeinfer.checkpoint.config import Config, read_config
from edgeinfer.checkpoint.files import is_contained_path, make_damaged_file_error
from edgeinfer.checkpoint.onnx import read_onnx
from edgeinfer.checkpoint.pytorch import read_pytorch
from edgeinfer.checkpoint.quantization import USE_FLOAT_CHECKPOINT
from edgeinfer.checkpoint.safetensors import read_safetensors
from edgeinfer.checkpoint.tensor import Tensor
from edgeinfer.common.errors import CheckpointError, NotFoundError, UnsupportedError

INDEX_SUFFIX = ".index.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")  # in order of preference

# The reader of each weight format, by suffix, in order of preference.
_READERS: dict[str, Callable[[Path], dict[str, Tensor]]] = {
    ".safetensors": lambda path: read_safetensors(path)[0],
    **dict.fromkeys((".bin", ".ckpt", ".pt", ".pth"), read_pytorch),
    ".onnx": lambda path: read_onnx(path, read_model_config(path)),
}
_UNSUPPORTED_FORMATS = {".gguf": "a GGUF file", ".rkllm": "an RKLLM export"}
_ONNX_SUBDIRECTORY = "onnx"  # where hub models keep their ONNX files
_STANDARD_STEMS = ("model", "pytorch_model", "decoder_model", "decoder_model_merged")
# Trainers save their state and adapters beside the weights, and macOS adds `._name` files to copies.
_IGNORED_PREFIXES = (".", "training_args", "optimizer", "scheduler", "scaler", "rng_state", "adapter_model")
_SHARD_NAME = re.compile(r"(?P<stem>.*)-(?P<index>\d{1,9})-of-(?P<count>\d{1,9})(?P<suffix>\.\w+)")


def is_weight_file(name: str) -> bool:
    """Returns whether `name` is that of a weight file or index, in a supported format or not."""
    return _get_format(name) in _READERS or _get_format(name) in _UNSUPPORTED_FORMATS


def is_shard(name: str) -> bool:
    """Returns whether `name` is that of one of several numbered shards."""
    match = _SHARD_NAME.fullmatch(name)
    return match is not None and int(match["count"]) > 1


def list_candidate_files(directory: Path) -> list[str]:
    """Returns the relative paths of the files among which the weights of `directory` are selected."""
    exports = glob.glob(f"{_ONNX_SUBDIRECTORY}/*.onnx", root_dir=directory)  # noqa: PTH207 (lists dangling symlinks)
    return sorted([entry.name for entry in directory.iterdir()] + exports)


def select_adapter_file(names: Collection[str]) -> str | None:
    return next((name for name in ADAPTER_WEIGHTS if name in names), None)


def is_adapter_only(names: Collection[str]) -> bool:
    """Returns whether the files are those of a PEFT adapter, with no complete model beside it."""
    has_model = layout.CONFIG in names and any(map(is_weight_file, _filter_ignored(names)))
    return layout.ADAPTER_CONFIG in names and select_adapter_file(names) is not None and not has_model


def select_weight_file(names: Collection[str], origin: object) -> str:
    """Returns the weight file, index or first shard to open, among the relative paths `names` in `origin`."""
    names = _filter_ignored(names)
    locations = [*(("", suffix) for suffix in _READERS), (_ONNX_SUBDIRECTORY, ".onnx")]
    for subdirectory, suffix in locations:
        files = [name for name in names if _get_format(name) == suffix and name.rpartition("/")[0] == subdirectory]
        standard_files = [name for name in files if PurePath(name.removesuffix(INDEX_SUFFIX)).stem in _STANDARD_STEMS]
        indexes = [name for name in files if name.endswith(INDEX_SUFFIX)]
        first_shards = [shards[0] for shards in _find_complete_shard_sets(files)]
        candidates = standard_files[:1] or indexes or first_shards or files
        if len(candidates) > 1:
            raise _make_ambiguity_error(origin, candidates, suffix)
        if candidates:
            return candidates[0]
    for suffix, description in _UNSUPPORTED_FORMATS.items():
        for name in names:
            if _get_format(name) == suffix:
                raise UnsupportedError(
                    f"{origin}: {name} is {description}, which is not supported", hint=USE_FLOAT_CHECKPOINT
                )
    raise NotFoundError(f"{origin} has no weight file", hint="pass a model's directory as downloaded, or a hub id")


def find_index(directory: Path, shard: str, names: Collection[str]) -> str | None:
    """Returns the index among `names` that lists `shard`, so that one shard can stand for the whole model."""
    indexes = (name for name in names if name.endswith(PurePath(shard).suffix + INDEX_SUFFIX))
    return next((index for index in indexes if shard in _read_index(directory / index)), None)


def list_shards(directory: Path, weight_name: str, names: Collection[str]) -> dict[str, list[str]]:
    """Returns the files that `weight_name` stands for, each with the tensors that an index assigns to it.

    `names` are the files that exist in `directory`, or on the hub.
    """
    shard_sets = _find_complete_shard_sets([name for name in names if _get_format(name) == _get_format(weight_name)])
    if not weight_name.endswith(INDEX_SUFFIX):
        shards = next((shards for shards in shard_sets if weight_name in shards), [weight_name])
        return {shard: [] for shard in shards}
    index = _read_index(directory / weight_name)
    # Tools that reshard a model often copy the old index. If some of its shards exist, the download is incomplete.
    if len(shard_sets) == 1 and not any(shard in names or (directory / shard).exists() for shard in index):
        return {shard: [] for shard in shard_sets[0]}
    return index


def read_shards(directory: Path, weight_name: str, names: Collection[str]) -> dict[str, Tensor]:
    """Returns the tensors of all the files that `weight_name` stands for."""
    shards = list_shards(directory, weight_name, names)
    # If the numbering shows that no shard is missing, the index is needed only to choose between duplicates.
    is_complete = list(shards) in _find_complete_shard_sets(shards)
    tensors: dict[str, Tensor] = {}
    for shard, assigned_names in shards.items():
        shard_tensors = read_weight_file(directory / shard)
        missing_names = [name for name in assigned_names if name not in shard_tensors]
        if missing_names and not is_complete:
            raise CheckpointError(
                f"{directory / shard} lacks {missing_names[0]!r}, which {weight_name} assigns to it",
                hint="download both again",
            )
        assigned_tensors = {name: shard_tensors[name] for name in assigned_names if name in shard_tensors}
        tensors = shard_tensors | tensors | assigned_tensors
    return tensors


def read_weight_file(path: Path) -> dict[str, Tensor]:
    return _READERS[_get_format(path.name)](path)


def get_metadata_directory(weight_path: Path) -> Path:
    """Returns the directory with the config and tokenizer of a weight file."""
    directory = weight_path.parent
    is_nested = weight_path.suffix == ".onnx" and directory.name == _ONNX_SUBDIRECTORY
    if is_nested and (directory.parent / layout.CONFIG).exists() and not (directory / layout.CONFIG).exists():
        return directory.parent
    return directory


def requires_config(weight_name: str) -> bool:
    """Returns whether this weight file needs a config.json. gemma_pytorch checkpoints have none."""
    return _get_format(weight_name) != ".ckpt"


def read_model_config(weight_path: Path) -> Config:
    # A fragment of an ONNX export has no config.json, and the error that it is a fragment is more useful.
    is_optional = not requires_config(weight_path.name) or weight_path.suffix == ".onnx"
    return read_config(get_metadata_directory(weight_path) / layout.CONFIG, optional=is_optional)


def _get_format(name: str) -> str:
    """Returns the suffix of a weight file, or of the shards that an index lists."""
    return PurePath(name.removesuffix(INDEX_SUFFIX)).suffix.lower()


def _filter_ignored(names: Collection[str]) -> list[str]:
    return sorted(name for name in names if not PurePath(name).name.startswith(_IGNORED_PREFIXES))


def _find_complete_shard_sets(names: Collection[str]) -> list[list[str]]:
    """Returns each set of shards, such as model-00001-of-00003.safetensors, of which none is missing."""
    groups: dict[tuple[str, int, str], dict[int, str]] = defaultdict(dict)
    for match in filter(None, map(_SHARD_NAME.fullmatch, _filter_ignored(names))):
        groups[match["stem"], int(match["count"]), match["suffix"]][int(match["index"])] = match[0]
    return [
        sorted(shards.values())
        for (_, count, _), shards in groups.items()
        if len(shards) == count and min(shards) <= 1 and max(shards) - min(shards) == count - 1
    ]


def _read_index(path: Path) -> dict[str, list[str]]:
    """Returns the names of the tensors in each shard."""
    weight_map = read_config(path).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict):
        raise make_damaged_file_error(path, "it has no weight_map")
    shards: dict[str, list[str]] = defaultdict(list)
    for tensor_name, shard in weight_map.items():
        if not isinstance(shard, str) or not shard.isprintable() or _get_format(shard) not in _READERS:
            raise make_damaged_file_error(path, f"{shard!r} is not the name of a weight file")
        if not is_contained_path(shard):
            raise make_damaged_file_error(path, f"{shard!r} points outside its directory")
        shards[shard].append(tensor_name)
    return dict(sorted(shards.items()))


def _make_ambiguity_error(origin: object, candidates: list[str], suffix: str) -> CheckpointError:
    reason = f"{origin} has {len(candidates)} weight files, such as {candidates[0]}"
    if suffix == ".onnx":
        return CheckpointError(
            f"{reason}, and no model.onnx",
            hint="pass the one that holds the whole decoder, or else load the original checkpoint",
        )
    stem = "pytorch_model" if suffix == ".bin" else "model"
    return CheckpointError(
        f"{reason}, and no {stem}{suffix}{INDEX_SUFFIX}", hint="download that index, or pass the path of one file"
    )
