"""Saved sessions, whose format docs/sessions.md defines. The stored KV cache is used only where it is compatible."""

from __future__ import annotations

import hashlib
import json
import zlib
from collections.abc import Iterable, Mapping
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgeinfer.api.session_format import FORMAT, MAX_MANIFEST_BYTES, SESSION_FILE_FORMAT
from edgeinfer.checkpoint import Checkpoint
from edgeinfer.checkpoint.config import Config, parse_object
from edgeinfer.checkpoint.safetensors import TensorSpec, get_array_bytes, plan_safetensors, read_safetensors
from edgeinfer.checkpoint.tensor import OPAQUE, Tensor
from edgeinfer.common.errors import CheckpointError, InputError, NotFoundError, UnsupportedError, prefix_errors
from edgeinfer.common.filesystem import open_atomic, parse_path
from edgeinfer.common.options import Options
from edgeinfer.embeddings import NO_ID, Embeddings, concatenate_spans
from edgeinfer.embeddings.storage import TENSORS
from edgeinfer.engine import Engine
from edgeinfer.engine.cache_transfer import export_blocks, import_blocks
from edgeinfer.engine.sequence import Sequence
from edgeinfer.inputs.prepared import Segment
from edgeinfer.inputs.prompt import validate_prompt
from edgeinfer.ir.program import CacheKind, CacheSpec
from edgeinfer.weights.cache import Entry

FORMAT_VERSION = 1
_BYTE_DTYPE = np.dtype(np.uint8)
_CHECKSUM_DTYPE = np.dtype("<u4")
_CHECKSUM_CHUNK_BYTES = 1 << 22
# The model digest covers this many samples of each tensor, and ignores config keys that do not affect the model.
_SAMPLE_COUNT = 4
_SAMPLE_BYTES = 1 << 14
_IGNORED_CONFIG_KEYS = ("_name_or_path", "transformers_version")


def save_session(destination: object, sequence: Sequence, engine: Engine) -> None:
    path = parse_path(destination)
    manifest = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "model": compute_model_digest(engine.checkpoint),
        "name": engine.checkpoint.directory.name,
        "cache": _compute_cache_digest(engine),
        "prompt_rows": max(sequence.rope_length, 1),
    }
    arrays: dict[str, NDArray[Any]] = {"manifest": np.frombuffer(json.dumps(manifest).encode(), _BYTE_DTYPE)}
    cache_descriptions: dict[str, TensorSpec] = {}
    cache_blocks: list[Iterable[NDArray[np.uint8]]] = []
    with open_atomic(path, SESSION_FILE_FORMAT) as file:
        if len(sequence):
            history = sequence.history
            spans = [history.materialize_span(span) for span in history.iterate_spans(0, len(history))]
            embeddings = concatenate_spans(spans)
            arrays |= {name: getattr(embeddings, name) for name in TENSORS if getattr(embeddings, name) is not None}
            for spec, group in zip(engine.decoder.program.cache_groups, export_blocks(engine, sequence), strict=True):
                cache_descriptions[_get_tensor_name(spec)] = (_BYTE_DTYPE, group.shape)
                cache_blocks.append(group.blocks)
        descriptions: dict[str, TensorSpec] = {name: (array.dtype, array.shape) for name, array in arrays.items()}
        descriptions |= cache_descriptions | {"checksum": (_CHECKSUM_DTYPE, (1,))}
        header = np.frombuffer(plan_safetensors(descriptions)[0], _BYTE_DTYPE)
        checksum = 0
        for array in chain([header], arrays.values(), *cache_blocks):
            data = get_array_bytes(array)
            file.write(data)
            checksum = zlib.crc32(data, checksum)
        file.write(checksum.to_bytes(_CHECKSUM_DTYPE.itemsize, "little"))


def restore_session(source: object, sequence: Sequence, engine: Engine) -> None:
    """Fills an empty sequence from the file `source`."""
    path = parse_path(source)
    try:
        tensors, manifest = _open_session_file(path)
        if manifest.get_string("model") != compute_model_digest(engine.checkpoint):
            raise InputError(
                f"{path} was saved with another model ({manifest.get_string('name')!r}) "
                f"than {engine.checkpoint.directory}",
                hint="load the checkpoint and adapter that saved it",
            )
        if "rows" not in tensors:
            return
        arrays = {name: tensors[name].read() for name in TENSORS if name in tensors}
        with prefix_errors(path):
            embeddings = Embeddings(arrays.pop("rows"), **arrays)
            validate_prompt(embeddings, Options(), engine.info, engine)
        segments = _recover_text_segments(embeddings, engine)
        rope_length = min(manifest.get_size("prompt_rows"), len(embeddings))
        with engine.runtime.lock:
            sequence.set_rope_length(rope_length)
            sequence.append_prompt(segments, is_new_prompt=False)
        if manifest.get_string("cache") == _compute_cache_digest(engine):
            _restore_cache(path, tensors, sequence, engine)
    except NotFoundError:
        raise NotFoundError(f"{path} does not exist", hint="pass a file that Session.save wrote") from None
    except CheckpointError as error:
        raise _create_damage_error(path, error.reason) from None


def compute_model_digest(checkpoint: Checkpoint) -> str:
    """Identifies a model by content, not by path. It samples each tensor, since boards have slow storage."""
    config = {
        key: value for key, value in checkpoint.config.as_dict().items() if not key.endswith(_IGNORED_CONFIG_KEYS)
    }
    digest = hashlib.sha256(json.dumps(config, sort_keys=True).encode())
    for name, tensor in sorted(checkpoint.tensors.items()):
        digest.update(ascii((name, tuple(tensor.shape))).encode())
        if tensor.dtype is not OPAQUE and tensor.nbytes:
            row_count = tensor.shape[0] if tensor.shape else 1
            sample_row_count = max(_SAMPLE_BYTES * row_count // tensor.nbytes, 1)
            stride = max(sample_row_count, -(-row_count // _SAMPLE_COUNT))
            for start in range(0, row_count, stride):
                digest.update(tensor.read(start, start + sample_row_count).tobytes())
    return digest.hexdigest()


def _compute_cache_digest(engine: Engine) -> str:
    """Equal only for the same files, build, precision, device and KV cache dtype, which give the same cache bytes."""
    device_identity = f"{engine.runtime.cpu.kernels.name} {engine.device.identity} {engine.kv_cache_dtype}"
    return Entry(engine.checkpoint.get_fingerprint(), engine.precision, device_identity).path.name


def _get_tensor_name(spec: CacheSpec) -> str:
    if spec.kind is CacheKind.RECURRENT:
        return "state"
    return "pages" if spec.window is None else f"pages.window{spec.window}"


def _recover_text_segments(embeddings: Embeddings, engine: Engine) -> list[Segment]:
    """Turns runs of embeddings that equal their tokens' back into ids, which take no float memory."""
    if embeddings.positions is not None or embeddings.extras is not None:
        return [embeddings]
    segments: list[Segment] = []
    start = 0
    for has_ids, run in groupby((embeddings.ids != NO_ID).tolist()):
        stop = start + len(list(run))
        token_ids, rows = embeddings.ids[start:stop], embeddings.rows[start:stop]
        is_text = has_ids and np.array_equal(engine.embed(token_ids), rows)
        segments.append(token_ids if is_text else Embeddings.wrap_unchecked(rows.copy(), token_ids))
        start = stop
    return segments


def _open_session_file(path: Path) -> tuple[Mapping[str, Tensor], Config]:
    """Returns the tensors and the manifest, after verifying the format and the checksum."""
    tensors = read_safetensors(path)[0]
    manifest_tensor = tensors.get("manifest")
    if manifest_tensor is None or manifest_tensor.dtype != _BYTE_DTYPE or manifest_tensor.nbytes > MAX_MANIFEST_BYTES:
        raise _create_damage_error(path, "it has no manifest")
    manifest = Config(parse_object(bytearray(manifest_tensor.read().data), path), str(path))
    if manifest.get_string("format") != FORMAT:
        raise _create_damage_error(path, "its manifest names another format")
    # The version is checked first, since a newer format may compute its checksum differently.
    version = manifest.get_size("format_version")
    if version > FORMAT_VERSION:
        raise UnsupportedError(
            f"{path} holds a session in format {version}, and this edgeinfer reads up to {FORMAT_VERSION}",
            hint="upgrade edgeinfer",
        )
    file = manifest_tensor.file
    checksum_offset = file.size - _CHECKSUM_DTYPE.itemsize
    checksum = 0
    for offset in range(0, checksum_offset, _CHECKSUM_CHUNK_BYTES):
        checksum = zlib.crc32(file.read(offset, min(_CHECKSUM_CHUNK_BYTES, checksum_offset - offset)), checksum)
    if checksum != int.from_bytes(file.read(checksum_offset, _CHECKSUM_DTYPE.itemsize), "little"):
        raise _create_damage_error(path, "its checksum differs")
    return tensors, manifest


def _restore_cache(path: Path, tensors: Mapping[str, Tensor], sequence: Sequence, engine: Engine) -> None:
    group_tensors = []
    for spec, group in zip(engine.decoder.program.cache_groups, engine.kv_cache.groups, strict=True):
        name = _get_tensor_name(spec)
        valid_shapes = [(count, group.pool.block_bytes) for count in group.count_stored_blocks(len(sequence))]
        if name not in tensors or tensors[name].dtype != _BYTE_DTYPE or tensors[name].shape not in valid_shapes:
            raise _create_damage_error(path, f"its tensor {name} does not fit {len(sequence)} tokens")
        group_tensors.append(tensors[name])

    def read_block(group_index: int, block_index: int) -> NDArray[np.uint8]:
        return group_tensors[group_index].read(block_index, block_index + 1).reshape(-1)

    import_blocks(engine, sequence, [tensor.shape[0] for tensor in group_tensors], read_block)


def _create_damage_error(path: Path, cause: str) -> InputError:
    return InputError(f"{path} is not a complete saved session ({cause})", hint="copy it again, or start a new session")
