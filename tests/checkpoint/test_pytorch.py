import contextlib
import json
import os
import pickle
import random
import tracemalloc
import zipfile
from collections import OrderedDict

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import edgeinfer
from edgeinfer import CheckpointError, Error, NotFoundError, UnsupportedError
from edgeinfer.checkpoint import open_checkpoint, strided
from edgeinfer.checkpoint.pytorch import read_pytorch
from support import tiny
from support.torch_archives import Call, make_archive, make_tensor_call, make_zip_archive

BASE = tiny.make_random_array("base", 12, 10)
STATE = {
    "whole": BASE,
    "rows": BASE[3:7],
    "transposed": BASE.T,
    "columns": BASE[:, 2:9:3],
    "float16": BASE.astype(np.float16),
    "bfloat16": BASE.astype(ml_dtypes.bfloat16),
    "scalar": np.array(7),
    "empty": np.zeros((0, 3), np.float32),
}


@pytest.fixture(scope="module")
def read_archive(tmp_path_factory):
    path = tmp_path_factory.mktemp("archive") / "model.pt"

    def read_archive(data):
        path.unlink(missing_ok=True)
        path.write_bytes(data)
        return read_pytorch(path)

    return read_archive


def assert_tensors_equal(tensors, state):
    assert list(tensors) == list(state)
    for name, array in state.items():
        np.testing.assert_array_equal(tensors[name].read(), array, strict=True)


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("state_dict_key", [None, "model_state_dict", "state_dict"])
def test_reads_views_of_shared_storages(read_archive, legacy, protocol, state_dict_key):
    state = OrderedDict(STATE | {"rows": Call("torch._utils._rebuild_parameter", STATE["rows"], True, OrderedDict())})
    state._metadata = {"": {"version": 1}}
    saved = {state_dict_key: state, "epoch": 3, "optimizer": {0: [BASE, 0.5]}} if state_dict_key else state
    assert_tensors_equal(read_archive(make_archive(saved, legacy=legacy, protocol=protocol)), STATE)


def test_reads_zip64(read_archive, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 16)
    data = make_archive(STATE)
    assert b"PK\6\6" in data
    assert_tensors_equal(read_archive(data), STATE)


@given(st.permutations(range(3)), st.tuples(*[st.slices(7)] * 3), st.slices(7), st.integers(1, 600))
def test_row_ranges_of_strided_views_equal_numpy_indexing(read_archive, axes, slices, rows, chunk_bytes):
    forward_slices = tuple(slice(axis_slice.start, axis_slice.stop, abs(axis_slice.step or 1)) for axis_slice in slices)
    array = tiny.make_random_array("cube", 7, 7, 7).transpose(axes)[forward_slices]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(strided, "CHUNK_BYTES", chunk_bytes)
        stored_tensor = read_archive(make_archive({"a": array if array.size else array.copy()}))["a"]
        actual = stored_tensor.read(rows.start, rows.stop, np.empty(array.nbytes, np.uint8))
    np.testing.assert_array_equal(actual, array[rows.start : rows.stop], strict=True)
    assert actual.flags.c_contiguous
    ids = list(range(len(array)))[::-2]
    np.testing.assert_array_equal(stored_tensor.take(ids), array[ids])


def test_transposed_matrix_is_read_once_in_long_runs(read_archive, monkeypatch):
    array = tiny.make_random_array("wide", 100, 1000).T
    stored_tensor = read_archive(make_archive({"a": array}))["a"]
    read_sizes = []
    preadv = os.preadv

    def record_preadv(*arguments):
        read_sizes.append(preadv(*arguments))
        return read_sizes[-1]

    monkeypatch.setattr(strided, "CHUNK_BYTES", array[:224].nbytes)
    monkeypatch.setattr(os, "preadv", record_preadv)
    np.testing.assert_array_equal(
        np.concatenate([stored_tensor.read(row, row + 30) for row in range(0, 1000, 30)]), array
    )
    assert (sum(read_sizes), len(read_sizes)) == (array.nbytes, 5 * 100)


def test_unsupported_tensors_raise_error_only_when_read(read_archive):
    broadcast = make_tensor_call(BASE, shape=(2**40, 2**40), strides=(0, 0))
    tensors = read_archive(make_archive({"freqs_cis": np.ones((4, 2), np.complex64), "broadcast": broadcast}))
    assert tensors["freqs_cis"].shape == (4, 2)
    for name, stored_tensor in tensors.items():
        with pytest.raises(UnsupportedError, match=name):
            stored_tensor.read(0, 1)


@pytest.mark.parametrize(
    "serialize", [make_archive, lambda state: make_archive(state, legacy=True), lambda state: None]
)
def test_disallowed_global_is_named_and_never_called(read_archive, tmp_path, serialize):
    class MakeDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    state = {"a": MakeDirectory()}
    with pytest.raises(UnsupportedError, match=r"imports 'posix\.mkdir'"):
        read_archive(serialize(state) or pickle.dumps(state))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "lacks the signature"),
        (make_archive(STATE)[:-30], "damaged"),
        (make_archive(STATE, legacy=True)[:-30], "ends"),
        (make_archive(STATE, compression=zipfile.ZIP_DEFLATED), "compressed"),
        (make_archive(STATE, byteorder="big"), "big-endian"),
        (make_archive(STATE, byteorder="big", legacy=True), "big-endian"),
        (make_archive(BASE), "no named tensors"),
        (make_archive({"a": make_tensor_call(BASE, offset=1)}), "beyond its storage"),
        (make_archive({"a": make_tensor_call(BASE, strides=(-10, 1))}), "out of range"),
        (make_zip_archive({"notes.txt": b""}), "without PyTorch's data.pkl"),
        (make_zip_archive({"data.pkl": bytes(3 << 20)}), "pickle of 3145728 bytes"),
        (make_zip_archive({"data.pkl": b"}r\xff\xff\xff\xff."}), "no named tensors"),  # a memo index of 2**32 - 1
        (make_zip_archive({"data.pkl": b"\x8e" + bytes(5) + b"\1\0\0."}), "damaged"),  # a string of a terabyte
        (
            make_zip_archive({"data.pkl": b"})q\0" + b"h\0\x86q\0" * 100 + b"Ns."}),
            "no named tensors",
        ),  # a key of 2**100 nested items
    ],
    ids=range(14),
)
def test_invalid_archive_is_rejected_with_bounded_memory(read_archive, data, message):
    tracemalloc.start()
    try:
        with pytest.raises((CheckpointError, UnsupportedError), match=message):
            read_archive(data)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def generate_mutations(data, positions, count):
    generator = random.Random(0)
    for _ in range(count):
        position = generator.choice(positions)
        change = generator.choice([b"\0", b"\xff" * 4, generator.randbytes(1), generator.randbytes(3)])
        yield data[:position] + change + data[position + len(change) :]


def test_corrupt_zip_gives_correct_tensors_or_error(read_archive):
    state = {name: STATE[name] for name in ("whole", "transposed", "columns")}
    data = make_archive(state)
    start = data.index(BASE.tobytes())  # the tensor data has no verified checksum, so it is not mutated
    error_count = 0
    for corrupt_data in generate_mutations(data, [*range(start - 3), *range(start + BASE.nbytes, len(data))], 1500):
        try:
            assert_tensors_equal(read_archive(corrupt_data), state)
        except Error as error:
            assert len(str(error).splitlines()) == 1
            error_count += 1
    assert 500 < error_count < 1500


@pytest.mark.filterwarnings("ignore:.*invalid escape sequence")
def test_corrupt_legacy_pickle_raises_only_edgeinfer_errors(read_archive):
    data = make_archive(STATE, legacy=True)
    for corrupt_data in generate_mutations(data, range(data.index(BASE.tobytes())), 1500):
        with contextlib.suppress(Error):
            for stored_tensor in read_archive(corrupt_data).values():
                assert stored_tensor.read().shape == stored_tensor.shape


def test_shards_among_trainer_files_give_same_logits_as_safetensors(tiny_llama, tmp_path):
    tensors = {name: np.asfortranarray(values) for name, values in tiny.make_tensors(tiny.LLAMA).items()}
    shards = {name: f"pytorch_model-{index % 2}.bin" for index, name in enumerate(tensors)}
    for shard in set(shards.values()):
        (tmp_path / shard).write_bytes(make_archive({name: tensors[name] for name in tensors if shards[name] == shard}))
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shards}))
    (tmp_path / "config.json").write_text(json.dumps(tiny.LLAMA))
    (tmp_path / "training_args.bin").touch()
    actual, expected = (
        edgeinfer.load(path, weights="float").forward([5, 9, 2]).logits for path in (tmp_path, tiny_llama)
    )
    np.testing.assert_array_equal(actual, expected)


def write_gemma_checkpoint(directory, **extra_tensors):
    layer = {"self_attn.qkv_proj": (64, 20), "self_attn.o_proj": (20, 32), "mlp.gate_proj": (50, 20)}
    shapes = {f"model.layers.{index}.{name}": shape for index in range(3) for name, shape in layer.items()}
    state = {f"{name}.weight": np.zeros(shape, np.float16) for name, shape in (shapes | {"embedder": (70, 20)}).items()}
    state |= {"freqs_cis": np.zeros((6, 4), np.complex64), **extra_tensors}
    (directory / "gemma-2b-it.ckpt").write_bytes(make_archive({"model_state_dict": state}))
    return directory


def test_gemma_pytorch_needs_no_config(tmp_path):
    sizes = {"vocab_size": 70, "hidden_size": 20, "intermediate_size": 50, "num_hidden_layers": 3, "head_dim": 8}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 8192}
    assert open_checkpoint(write_gemma_checkpoint(tmp_path)).config.as_dict() == {"model_type": "gemma", **sizes}
    assert json.loads(open_checkpoint(tmp_path).read_metadata_files()["config.json"]) == {
        "model_type": "gemma",
        **sizes,
    }
    (tmp_path / "config.json").write_text('{"max_position_embeddings": 99}')
    config = open_checkpoint(tmp_path).config
    assert (config.get_string("model_type"), config.get_size("max_position_embeddings")) == ("gemma", 99)


def test_quantized_gemma_or_other_checkpoint_without_config_is_rejected(tmp_path):
    with pytest.raises(UnsupportedError, match="quantized Gemma"):
        open_checkpoint(write_gemma_checkpoint(tmp_path, **{"embedder.weight_scaler": BASE}))
    (tmp_path / "gemma-2b-it.ckpt").write_bytes(make_archive(STATE))
    with pytest.raises(NotFoundError, match=r"config\.json is missing"):
        open_checkpoint(tmp_path)
