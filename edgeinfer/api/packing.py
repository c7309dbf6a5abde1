"""`pack`: quantizes a model into a self-contained directory that loads on any processor."""

import os
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, cast

from edgeinfer.api.loading import Source, validate_count
from edgeinfer.checkpoint import Checkpoint, Tensor
from edgeinfer.checkpoint.packed import WEIGHTS, PackedWriter
from edgeinfer.common.errors import CheckpointError, Error, InputError, InputTypeError, StorageError, UnsupportedError
from edgeinfer.common.filesystem import create_staging_directory, parse_path, remove_stale_staging_directories
from edgeinfer.common.interrupts import signal_safe
from edgeinfer.common.options import format_value, validate_options
from edgeinfer.engine import Engine, Runtime
from edgeinfer.models.registry import has_encoder
from edgeinfer.weights.loader import Loader, Weights
from edgeinfer.weights.resolver import resolve_checkpoint
from edgeinfer.weights.row_chunks import QUANTIZED_FORMATS

_COPY_CHUNK_ROW_COUNT = 1024


@signal_safe
def pack(
    source: Source,
    out: Source,
    *,
    weights: str = "int8",
    threads: int | None = None,
    adapter: Source | None = None,
    vision: bool = True,
    **unknown: object,
) -> Path:
    """Quantizes `source` at `weights`, and creates the packed directory `out` atomically.

    `vision=False` omits the image encoder, for a machine whose prompts are text or embeddings.
    """
    validate_options(unknown, ("weights", "threads", "adapter", "vision"))
    if not isinstance(vision, bool):
        raise InputTypeError(f"vision is {format_value(vision)}", hint="use True or False")
    if not isinstance(weights, str) or weights not in WEIGHTS:
        raise InputError(f"weights is {format_value(weights)}", hint=f"pack at {' or '.join(WEIGHTS)}")
    output_directory = _resolve_output_directory(out)
    with (
        _translate_write_errors(output_directory),
        create_staging_directory(output_directory.parent) as staging_directory,
        closing(resolve_checkpoint(source, adapter)) as checkpoint,
    ):
        remove_stale_staging_directories(output_directory.parent)
        if checkpoint.packed:
            raise InputError(
                f"{checkpoint.directory} is packed already", hint="copy it, or pack the original checkpoint"
            )
        with _record_tensor_reads(checkpoint) as unquantized:
            engine = Engine(checkpoint, Runtime(validate_count("threads", threads)), weights=weights)
        with closing(engine):
            _write_packed_model(checkpoint, engine, unquantized, vision and has_encoder(checkpoint), staging_directory)
        staging_directory.rename(output_directory)  # fails if another process has put files there in the meantime
    return output_directory


def _write_packed_model(
    checkpoint: Checkpoint, engine: Engine, unquantized: dict[str, Tensor], vision: bool, directory: Path
) -> None:
    loaders: list[Loader] = [Weights(engine.decoder, engine.precision, engine.runtime.cpu)]
    if engine.precision == "int8":
        table = engine.decoder.embedding_table
        assert table.tensor is not None
        unquantized[table.name] = table.tensor
    encoder_names: set[str] = set()
    if vision:
        try:
            with _record_tensor_reads(checkpoint) as encoder_tensors:
                encoder = engine.encoder_runner.create_weights(engine.runtime.cpu)
        except (CheckpointError, UnsupportedError) as error:
            raise type(error)(
                error.reason, hint=f"{error.hint}, or pack without the image encoder (vision=False, --no-vision)"
            ) from None
        for weight, weight_format in encoder.formats.items():
            if weight_format not in QUANTIZED_FORMATS:
                encoder_tensors[weight.name] = checkpoint.tensors[weight.name]
        loaders.append(encoder)
        unquantized = unquantized | encoder_tensors
        encoder_names = encoder_tensors.keys() | encoder.get_tensor_specs().keys()
    descriptions = {name: (tensor.dtype, tensor.shape) for name, tensor in unquantized.items()}
    for loader in loaders:
        descriptions |= loader.get_tensor_specs()
    writer = PackedWriter(directory, engine.precision, descriptions, encoder_names)
    for name, contents in checkpoint.read_metadata_files().items():
        writer.add_file(name, contents)
    free_bytes = shutil.disk_usage(directory).free
    if writer.size > free_bytes:
        raise StorageError(
            f"the packed model takes {writer.size / 2**20:,.0f} MiB, and {directory.parent} has "
            f"{free_bytes / 2**20:,.0f} MiB free",
            hint="make room, or write to another disk",
        )
    for name, tensor in unquantized.items():
        for start in range(0, tensor.shape[0] if tensor.shape else 1, _COPY_CHUNK_ROW_COUNT):
            writer.append(name, tensor.read(start, start + _COPY_CHUNK_ROW_COUNT))
    for loader in loaders:
        loader.quantize(checkpoint, loader.allocate(), writer.append)
    writer.finish(durable=True)


def _resolve_output_directory(out: object) -> Path:
    """Returns the absolute path of `out`, which must be absent or an empty directory that a rename can replace."""
    output_directory = Path(os.path.realpath(parse_path(out, "output directory")))  # `resolve` raises on a symlink loop
    with _translate_write_errors(output_directory):
        if not os.path.lexists(output_directory):
            return output_directory
        if not output_directory.is_dir() or any(output_directory.iterdir()):
            raise StorageError(
                f"{output_directory} exists already, and pack overwrites nothing",
                hint="remove it, or name a new directory",
            )
        if output_directory.is_mount() or output_directory.samefile("."):
            raise StorageError(
                f"{output_directory} is a mount point or the current directory", hint="name a new directory inside it"
            )
    return output_directory


@contextmanager
def _translate_write_errors(output_directory: Path) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except OSError as error:
        raise StorageError(
            f"{output_directory} cannot be written ({error.strerror})", hint="fix that, or name another directory"
        ) from error


@contextmanager
def _record_tensor_reads(checkpoint: Checkpoint) -> Iterator[dict[str, Tensor]]:
    """Yields a dict that is filled on exit with the tensors that were read inside the block.

    Building a model reads every tensor that it needs except the matrices, so no architecture has to list them.
    """
    tensors = checkpoint.tensors
    names: set[str] = set()
    checkpoint.tensors = {name: cast(Tensor, _RecordingTensor(tensor, name, names)) for name, tensor in tensors.items()}
    read_tensors: dict[str, Tensor] = {}
    yield read_tensors
    checkpoint.tensors = tensors
    read_tensors.update((name, tensors[name]) for name in sorted(names))


class _RecordingTensor:
    """A proxy that adds its name to `names` when the tensor is read."""

    def __init__(self, tensor: Tensor, name: str, names: set[str]) -> None:
        self._tensor = tensor
        self._name = name
        self._names = names

    def __getattr__(self, attribute: str) -> Any:
        if attribute == "read":
            self._names.add(self._name)
        return getattr(self._tensor, attribute)
