"""A new container format needs only a `CheckpointSource` and `Tensor` subclasses."""

import numpy as np
from safetensors.numpy import save_file

import edgeinfer
from edgeinfer.checkpoint.metadata import MetadataFiles
from edgeinfer.checkpoint.safetensors import read_safetensors
from edgeinfer.checkpoint.source import CheckpointSource, get_tensor_files
from edgeinfer.checkpoint.tensor import ComputedTensor
from edgeinfer.weights import resolver
from support import tiny
from support.adapters import compute_logits

SCALE = 1 / 32


class DequantizedTensor(ComputedTensor):
    def __init__(self, codes):
        super().__init__(codes.name, codes.shape, codes.file)
        self._codes = codes

    def compute_rows(self, rows, out):
        np.multiply(self._codes.read(rows.start, rows.stop), SCALE, out=out)


def test_single_file_with_quantized_tensors_and_embedded_metadata_loads_and_packs(tmp_path, monkeypatch):
    tensors = tiny.make_tensors(tiny.LLAMA, np.float32)
    codes = {name: np.round(values / SCALE).astype(np.int8) for name, values in tensors.items()}
    dequantized = {name: values.astype(np.float32) * SCALE for name, values in codes.items()}
    reference = tiny.write_checkpoint(tmp_path / "reference", tiny.LLAMA, dequantized)
    container = tmp_path / "model.container"
    save_file(codes, container, {path.name: path.read_text() for path in reference.glob("*.json")})
    expected = compute_logits(reference, "int8", "Hi")

    def read_container(path):
        stored_tensors, texts = read_safetensors(path)
        metadata = MetadataFiles(path, {name: text.encode() for name, text in texts.items()})
        tensors = {name: DequantizedTensor(tensor) for name, tensor in stored_tensors.items()}
        return CheckpointSource(metadata.read_config("config.json"), tensors, metadata, get_tensor_files(tensors))

    with monkeypatch.context() as patch:
        patch.setattr(resolver, "read_source", read_container)
        np.testing.assert_array_equal(compute_logits(container, "int8", "Hi"), expected)
        packed = edgeinfer.pack(container, tmp_path / "packed", threads=1)
    np.testing.assert_array_equal(compute_logits(packed, "int8", "Hi"), expected)
