import contextlib
import json
import random
import tracemalloc

import numpy as np
import pytest

import edgeinfer
from edgeinfer import CheckpointError, Error, NotFoundError, UnsupportedError
from edgeinfer.checkpoint import open_checkpoint
from support import tiny
from support.protobufs import Graph, encode_message

TENSORS = tiny.make_tensors(tiny.QWEN2, np.float32)
TABLE = "model.embed_tokens.weight"
MINIMAL_TENSORS = {
    TABLE: tiny.make_random_array("table", 5, 4),
    "model.layers.0.mlp.up_proj.weight": tiny.make_random_array("up", 3, 4),
}


def write_export(directory, graph, config=None):
    (directory / "config.json").write_text(json.dumps(config or {"num_hidden_layers": 1}))
    (directory / "model.onnx").write_bytes(graph.model())
    (directory / "model.onnx.data").write_bytes(graph.external)
    return directory


def assert_tensors_equal(directory, expected):
    tensors = open_checkpoint(directory).tensors
    assert tensors.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(tensors[name].read(), array, strict=True)


@pytest.mark.parametrize("style", ["torchscript", "dynamo"])
@pytest.mark.parametrize("wrapper", ["", "model.", "wrapper.lm."])
@pytest.mark.parametrize("location", [None, "model.onnx.data"])
def test_names_and_orientation_are_recovered(tmp_path, style, wrapper, location):
    assert_tensors_equal(write_export(tmp_path, Graph(style, wrapper, location).add(TENSORS), tiny.QWEN2), TENSORS)


@pytest.mark.parametrize("weights", ["float", "int8"])
def test_merged_export_gives_same_logits_as_safetensors(tmp_path, tiny_qwen2, weights):
    tensors = tiny.make_tensors(tiny.QWEN2)
    write_export(tmp_path, Graph().add(tensors | {"lm_head.weight": tensors[TABLE]}).wrap_in_if(), tiny.QWEN2)
    (tmp_path / "model.onnx").rename(tmp_path / "decoder_model_merged.onnx")
    (tmp_path / "decoder_with_past_model.onnx").touch()
    for path in tiny_qwen2.glob("tokenizer*"):
        (tmp_path / path.name).symlink_to(path)
    actual, expected = (
        edgeinfer.load(path, weights=weights).forward([5, 9, 2]).logits for path in (tmp_path, tiny_qwen2)
    )
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("source", [".", "config.json", "onnx", "onnx/model.onnx"])
def test_export_in_subdirectory_uses_config_and_tokenizer_of_parent(tmp_path, source):
    exports = tiny.write_checkpoint(tmp_path, tiny.QWEN2) / "onnx"
    exports.mkdir()
    (write_export(exports, Graph(location="model.onnx.data").add(TENSORS)) / "config.json").unlink()
    (exports / "model_q4.onnx").touch()
    assert open_checkpoint(tmp_path).weight_files == [tmp_path / "model.safetensors"]
    (tmp_path / "model.safetensors").unlink()
    assert_tensors_equal(tmp_path / source, TENSORS)
    assert edgeinfer.load(tmp_path / source, weights="float").tokenize("Hi", chat=False) == list(b"Hi")


def test_tied_and_deduplicated_weights_get_all_their_names(tmp_path):
    norm_weight = tiny.make_random_array("gain", 4)
    graph = Graph().add(MINIMAL_TENSORS)
    graph.add_node("MatMul", "lm_head", "x", graph.add_node("Transpose", "lm_head", TABLE))
    graph.add_node("Mul", "model.first", "x", graph.add_initializer("model.first.weight", norm_weight))
    graph.add_node("Mul", "model.second", "x", "model.first.weight")
    graph.add_node("Mul", "model.third", "x", graph.add_node("Identity", "", "model.first.weight"))
    norm_weights = {f"model.{name}.weight": norm_weight for name in ("first", "second", "third")}
    assert_tensors_equal(
        write_export(tmp_path, graph), MINIMAL_TENSORS | norm_weights | {"lm_head.weight": MINIMAL_TENSORS[TABLE]}
    )


def test_fused_nodes_and_head_without_parent_module(tmp_path):
    matrix = tiny.make_random_array("m", 4, 6)
    norm_weight = tiny.make_random_array("g", 4)
    bias = tiny.make_random_array("b", 4)
    graph = Graph().add(MINIMAL_TENSORS)
    graph.add_node(
        "LayerNormalization",
        "model.n",
        "x",
        graph.add_initializer("n.weight", norm_weight),
        graph.add_initializer("n.bias", bias),
    )
    graph.add_node(
        "Gemm", "model.g", "x", graph.add_initializer("m", matrix), "n.bias", attributes=[{1: "transB", 3: 1}]
    )
    graph.add_node("MatMul", "output_layer", "x", "m")
    expected = {"model.n.weight": norm_weight, "model.n.bias": bias, "model.g.weight": matrix, "model.g.bias": bias}
    assert_tensors_equal(
        write_export(tmp_path, graph), MINIMAL_TENSORS | expected | {"transformer.output_layer.weight": matrix.T}
    )


def test_folded_norm_weights_are_restored_only_for_gemma(tmp_path):
    norm_weight = np.float32([0.5, -0.25, 2])
    graph = Graph().add(MINIMAL_TENSORS)
    graph.add_node("Mul", "model.folded", "x", graph.add_initializer("onnx::Mul_7", 1 + norm_weight))
    graph.add_node("Add", "model.unfolded", "one", graph.add_initializer("model.unfolded.weight", norm_weight))
    common_tensors = MINIMAL_TENSORS | {"model.unfolded.weight": norm_weight}
    assert_tensors_equal(
        write_export(tmp_path, graph, {"model_type": "gemma"}), common_tensors | {"model.folded.weight": norm_weight}
    )
    assert_tensors_equal(write_export(tmp_path, graph, {"model_type": "llama"}), common_tensors)


def test_inline_weights_are_not_loaded_into_memory(tmp_path):
    write_export(tmp_path, Graph().add(MINIMAL_TENSORS | {"lm_head.weight": np.ones((2048, 1024), np.float32)}))
    tracemalloc.start()
    try:
        assert open_checkpoint(tmp_path).tensors["lm_head.weight"].nbytes == 8 << 20
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def make_quantized_graph():
    graph = Graph().add(MINIMAL_TENSORS)
    graph.add_node("MatMulNBits", "lm_head", "x")
    return graph


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (make_quantized_graph(), "is quantized, as its 'MatMulNBits'"),
        (
            Graph().add(MINIMAL_TENSORS | {"lm_head.weight": np.ones((2, 2), np.int8)}),
            "is quantized, as 'lm_head.weight'",
        ),
        (Graph("anonymous").add(MINIMAL_TENSORS), "which layer its matrix 'onnx::MatMul_1'"),
        (Graph().add({TABLE: MINIMAL_TENSORS[TABLE]}), "holds 0 of the 1 layers"),
        (Graph(location="../model.onnx.data").add(MINIMAL_TENSORS), "outside its directory"),
        (Graph(location="/model.onnx.data").add(MINIMAL_TENSORS), "outside its directory"),
    ],
)
def test_unsupported_export_is_rejected_with_hint(tmp_path, graph, message):
    with pytest.raises(UnsupportedError, match=f"{message}.*load the checkpoint that it was exported from"):
        open_checkpoint(write_export(tmp_path, graph))


def test_exports_of_single_layers_are_rejected(tmp_path):
    for index in range(2):
        (tmp_path / f"block_{index}.onnx").write_bytes(
            Graph().add({"mlp.up_proj.weight": MINIMAL_TENSORS[TABLE]}).model()
        )
    with pytest.raises(UnsupportedError, match=r"block_0\.onnx is only part of a decoder"):
        open_checkpoint(tmp_path / "block_0.onnx")
    with pytest.raises(CheckpointError, match="the whole decoder, or else load the original"):
        open_checkpoint(tmp_path)


def test_missing_config_or_external_data_is_named(tmp_path):
    write_export(tmp_path, Graph(location="model.onnx.data").add(MINIMAL_TENSORS))
    (tmp_path / "config.json").unlink()
    with pytest.raises(NotFoundError, match=r"config\.json is missing"):
        open_checkpoint(tmp_path)
    (tmp_path / "model.onnx.data").write_bytes(b"short")
    with pytest.raises(CheckpointError, match=r"model\.onnx\.data is damaged"):
        open_checkpoint(tmp_path)
    (tmp_path / "model.onnx.data").unlink()
    with pytest.raises(NotFoundError, match=r"model\.onnx\.data is missing"):
        open_checkpoint(tmp_path)


def test_deeply_nested_subgraphs_are_rejected(tmp_path):
    graph = b""
    for _ in range(2000):
        graph = encode_message({1: {4: "If", 5: {1: "then_branch", 6: graph}}})
    (tmp_path / "model.onnx").write_bytes(encode_message({7: graph}))
    with pytest.raises(UnsupportedError, match="only part of a decoder"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize("location", [None, "model.onnx.data"])
def test_corrupt_graph_raises_only_edgeinfer_errors(tmp_path, location):
    graph = Graph("dynamo", location=location).add(MINIMAL_TENSORS).wrap_in_if()
    generator = random.Random(0)
    path = write_export(tmp_path, graph) / "model.onnx"
    data = graph.model()
    for _ in range(600):
        position = generator.randrange(len(data))
        path.unlink()
        path.write_bytes(data[:position] + generator.randbytes(2) + data[position + 2 :])
        with contextlib.suppress(Error):
            for tensor in open_checkpoint(tmp_path).tensors.values():
                assert tensor.read().shape == tensor.shape
    for size in range(0, len(data), 7):
        path.unlink()
        path.write_bytes(data[:size])
        with pytest.raises(Error):
            open_checkpoint(tmp_path)
