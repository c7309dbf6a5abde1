import json
import os
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load, save, save_file

from edgeinfer.checkpoint.safetensors import read_safetensors, serialize_safetensors
from edgeinfer.common.errors import CheckpointError, InputError, UnsupportedError

seeded_settings = settings(derandomize=True, deadline=None, database=None)
TABLE = np.arange(60, dtype=np.float32).reshape(10, 2, 3)
FILE_BYTES = save({"table": TABLE, "bias": np.ones(3, np.float16)})


@pytest.fixture
def path(tmp_path):
    (tmp_path / "w.safetensors").write_bytes(FILE_BYTES)
    return tmp_path / "w.safetensors"


@pytest.fixture(scope="module")
def shared_path(tmp_path_factory):
    return tmp_path_factory.mktemp("tensors") / "w.safetensors"


def open_table(path):
    return read_safetensors(path)[0]["table"]


def make_file(header, data_bytes):
    encoded = json.dumps(header).encode()
    return len(encoded).to_bytes(8, "little") + encoded + bytes(data_bytes)


def make_entry(dtype="F32", shape=(2,), offsets=(0, 8)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float32, np.int8, np.int64, np.bool_])
def test_reads_files_of_safetensors_library(path, dtype):
    arrays = {"table": TABLE.astype(dtype), "scalar": np.array(1, dtype), "empty": np.zeros((0, 4), dtype)}
    save_file(arrays, path, {"key": "value"})
    tensors, metadata = read_safetensors(path)
    assert metadata == {"key": "value"}
    for name, array in arrays.items():
        tensor = tensors[name]
        assert (tensor.shape, tensor.dtype, tensor.nbytes, tensor.path) == (array.shape, dtype, array.nbytes, path)
        np.testing.assert_array_equal(tensor.read(), array, strict=True)


def test_safetensors_library_reads_serialized_arrays():
    arrays = {"odd_size": np.arange(3, dtype=np.int8), "strided": TABLE[::2, :, 1], "ids": np.arange(2)}
    actual = load(serialize_safetensors(arrays, {"key": "value"}))
    assert actual.keys() == arrays.keys()
    for name, expected in arrays.items():
        np.testing.assert_array_equal(actual[name], expected, strict=True)


@seeded_settings
@given(st.integers(-12, 12), st.none() | st.integers(-12, 12), st.lists(st.integers(0, 9)))
def test_rows_equal_numpy_indexing(shared_path, start, stop, ids):
    shared_path.write_bytes(FILE_BYTES)
    table = open_table(shared_path)
    np.testing.assert_array_equal(table.read(start, stop), TABLE[start:stop], strict=True)
    np.testing.assert_array_equal(table.take(np.array(ids, np.int8)), TABLE[ids], strict=True)


def test_reads_into_given_buffer(path):
    out = np.zeros(1000, np.uint8)
    rows = open_table(path).read(2, 4, out)
    assert np.shares_memory(rows, out) and np.array_equal(rows, TABLE[2:4])


@pytest.mark.parametrize("row", [-1, 10])
def test_out_of_range_id_is_rejected(path, row):
    with pytest.raises(InputError, match=f"id {row} is outside table"):
        open_table(path).take([0, row])


def test_concurrent_reads_of_one_tensor(path):
    table = open_table(path)
    with ThreadPoolExecutor(4) as pool:
        rows = list(pool.map(lambda n: table.take([n % 10]), range(1000)))
    np.testing.assert_array_equal(np.concatenate(rows), np.tile(TABLE, (100, 1, 1)))


def test_tensor_is_readable_after_file_is_replaced_or_deleted(path):
    table = open_table(path)
    path.with_name("new").write_bytes(b"other")
    path.with_name("new").replace(path)
    np.testing.assert_array_equal(table.read(), TABLE)
    path.unlink()
    np.testing.assert_array_equal(table.take([3]), TABLE[[3]])


@pytest.mark.parametrize("content", [FILE_BYTES[:20], bytes(len(FILE_BYTES))], ids=["truncated", "same size"])
def test_rewrite_in_place_raises_error(path, content):
    os.utime(path, (1, 1))
    table = open_table(path)
    path.write_bytes(content)
    for read_table in (table.read, lambda: table.take([9])):
        with pytest.raises(CheckpointError, match=r"w\.safetensors has changed"):
            read_table()


def test_descriptor_is_closed_when_last_tensor_is_collected(path):
    descriptor = open_table(path).file.get_descriptor()
    with pytest.raises(OSError, match="Bad file descriptor"):
        os.fstat(descriptor)


def test_unknown_dtype_raises_error_only_when_read(path):
    path.write_bytes(make_file({"float": make_entry(), "unknown": make_entry("F4", [6], [8, 11])}, 11))
    tensors, _ = read_safetensors(path)
    assert tensors["float"].read().tolist() == [0, 0]
    with pytest.raises(UnsupportedError, match="unknown"):
        tensors["unknown"].read()


def test_truncation_at_any_byte_is_detected(path):
    for size in range(len(FILE_BYTES)):
        path.write_bytes(FILE_BYTES[:size])
        with pytest.raises(CheckpointError, match=r"w\.safetensors is truncated"):
            read_safetensors(path)


@pytest.mark.parametrize(
    "content",
    [
        b"<!DOCTYPE html>",
        FILE_BYTES + b"x",
        make_file([], 0),
        make_file({"a": 1}, 0),
        make_file({"__metadata__": {"a": 1}}, 0),
        make_file({"a": make_entry(shape=[3])}, 8),
        make_file({"a": make_entry(shape=[-1, -2])}, 8),
        make_file({"a": make_entry(offsets=[4, 12])}, 12),
        make_file({"a": make_entry(), "b": make_entry()}, 8),
        make_file({"a": make_entry(shape=[2**62, 0], offsets=[0, 0])}, 0),
        make_file({"a": make_entry(shape=[2] + [1] * 70)}, 8),
    ],
    ids=range(11),
)
def test_damaged_header_is_rejected(path, content):
    path.write_bytes(content)
    with pytest.raises(CheckpointError, match=r"w\.safetensors is damaged"):
        read_safetensors(path)


@seeded_settings
@given(st.integers(0, len(FILE_BYTES) - TABLE.nbytes), st.integers(0, 255))
def test_corrupt_header_byte_gives_edgeinfer_error_or_readable_tensors(shared_path, position, byte):
    shared_path.write_bytes(FILE_BYTES[:position] + bytes([byte]) + FILE_BYTES[position + 1 :])
    try:
        assert sorted(tensor.read().nbytes for tensor in read_safetensors(shared_path)[0].values()) == [6, TABLE.nbytes]
    except (CheckpointError, UnsupportedError) as error:
        assert "w.safetensors" in str(error) and "\n" not in str(error)


@pytest.mark.parametrize("name", ["a\x1b[2J\ud800", "a" * 5000], ids=range(2))
def test_error_is_one_printable_line_for_any_names(tmp_path, name):
    path = tmp_path / "two\nlines"
    path.write_bytes(make_file({name: make_entry(shape=[2], dtype="F4")}, 8))
    with pytest.raises(UnsupportedError, match=r"two\\nlines: a.* use a bf16, fp16 or fp32 checkpoint$") as error_info:
        read_safetensors(path)[0][name].read()
    assert str(error_info.value).isprintable() and len(str(error_info.value)) < 1300
