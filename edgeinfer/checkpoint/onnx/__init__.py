"""Reads a decoder's ONNX export as a weight file. The graph is used only to identify the tensors."""

import math
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from edgeinfer.checkpoint.config import Config
from edgeinfer.checkpoint.files import OpenFile, is_contained_path, make_damaged_file_error
from edgeinfer.checkpoint.onnx.graph import Initializer, iterate_nodes
from edgeinfer.checkpoint.onnx.names import is_parameter, make_export_error, recover_weight_names
from edgeinfer.checkpoint.onnx.protobuf import BufferedReader, Message
from edgeinfer.checkpoint.strided import ChunkCache, create_view
from edgeinfer.checkpoint.tensor import Tensor

# By TensorProto.DataType.
_DTYPES: dict[int, Any] = {1: np.float32, 10: np.float16, 11: np.float64, 16: ml_dtypes.bfloat16}


class _FoldedNormWeight(Tensor):
    """The weight `w` of a Gemma norm, for which constant folding stored `1 + w`."""

    def _read_rows(self, rows: range, data: memoryview) -> None:
        super()._read_rows(rows, data)
        np.frombuffer(data, self.dtype)[:] -= 1


def read_onnx(path: Path, config: Config) -> dict[str, Tensor]:
    """Returns the tensors of an export, with the names and orientation of the checkpoint that `config` describes."""
    model_file = OpenFile(path)
    nodes = iterate_nodes(Message(BufferedReader(model_file), range(model_file.size)))
    layer_count = config.get_size("num_hidden_layers", config.get_size("num_layers", 1))
    open_external_file = cache(lambda name: OpenFile(path.parent / name))
    chunk_cache = ChunkCache()

    tensors = {}
    for name, initializer in recover_weight_names(nodes, path, layer_count).items():
        if initializer.data_type not in _DTYPES:
            raise make_export_error(path, f"is quantized, as {name!r} is not stored in floats")
        dtype = np.dtype(_DTYPES[initializer.data_type])
        shape = initializer.shape
        file, offset = _locate_data(initializer, math.prod(shape) * dtype.itemsize, model_file, open_external_file)
        if initializer.is_transposed:
            tensors[name] = create_view(name, shape[::-1], (1, shape[1]), dtype, file, offset, chunk_cache)
        elif len(shape) == 2 or is_parameter(initializer):
            tensors[name] = Tensor(name, shape, dtype, file, offset)
        elif config.get_string("model_type", "").startswith("gemma"):
            tensors[name] = _FoldedNormWeight(name, shape, dtype, file, offset)
    return tensors


def _locate_data(
    initializer: Initializer, byte_count: int, model_file: OpenFile, open_external_file: Callable[[str], OpenFile]
) -> tuple[OpenFile, int]:
    """Returns the file that holds an initializer's data, and the offset in it."""
    name = initializer.name
    external_data = initializer.external_data
    if not external_data:
        if byte_count and [len(span) for span in initializer.inline_spans] == [byte_count]:
            return model_file, initializer.inline_spans[0].start
        raise make_export_error(model_file.path, f"does not hold {name!r} as the raw bytes that its shape implies")
    location = external_data.get("location", "")
    offset = external_data.get("offset", "0")
    if not is_contained_path(location):
        raise make_export_error(model_file.path, f"stores its weights in {location!r}, outside its directory")
    if not (byte_count and offset.isdecimal() and external_data.get("length", str(byte_count)) == str(byte_count)):
        raise make_damaged_file_error(model_file.path, f"the offset or length of {name!r} does not match its shape")
    file = open_external_file(location)
    if int(offset) + byte_count > file.size:
        raise make_damaged_file_error(file.path, f"it ends inside {name!r}")
    return file, int(offset)
