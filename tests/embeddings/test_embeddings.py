"""Saving, loading, copying and pickling of `Embeddings`."""

import copy
import json
import os
import pickle
import zlib
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

from edgeinfer import Embeddings, Error, InputError, InputTypeError, NotFoundError, StorageError, UnsupportedError
from support import DATA_DIRECTORY

# The first release wrote both files from ARRAYS. Never regenerate them.
V1_FILE = DATA_DIRECTORY / "embeddings" / "v1.safetensors"
V1_PICKLE = DATA_DIRECTORY / "embeddings" / "v1.pickle"
METADATA = {"format": "edgeinfer.embeddings", "format_version": "1"}
ARRAYS: dict[str, Any] = {
    "rows": np.arange(12, dtype=np.float32).reshape(3, 4) / 4 - 1,
    "ids": np.array([7, -1, 9], np.int64),
    "positions": np.array([[0, 0, 0], [1, 1, 2], [3, 3, 3]], np.int32),
    "extras": np.arange(24, dtype=np.float32).reshape(3, 2, 4) / -8,
}


def make_embeddings(**overrides: Any) -> Embeddings:
    arrays = ARRAYS | overrides
    return Embeddings(arrays.pop("rows"), **arrays)


def assert_arrays_equal(embeddings: Embeddings, expected: dict[str, Any] = ARRAYS) -> None:
    for name in ARRAYS:
        np.testing.assert_array_equal(getattr(embeddings, name), expected.get(name), strict=True)


def try_load(path: Path, data: bytes | bytearray) -> Embeddings | None:
    """Writes `data` to `path` and loads it. Returns None after a one-line error that names the file."""
    path.write_bytes(data)
    try:
        return Embeddings.load(path)
    except Error as error:
        assert str(path) in str(error) and "\n" not in str(error)
        return None


@pytest.fixture
def path(tmp_path: Path) -> Path:
    return tmp_path / "prompt.safetensors"


def test_version_1_file_loads() -> None:
    assert_arrays_equal(Embeddings.load(V1_FILE))


def test_pickle_from_the_first_release_loads() -> None:
    embeddings = pickle.loads(V1_PICKLE.read_bytes())
    assert type(embeddings) is Embeddings
    assert_arrays_equal(embeddings)
    assert_arrays_equal(copy.deepcopy(embeddings))  # reads every slot


@pytest.mark.parametrize("absent", [(), ("extras",), ("positions",), ("positions", "extras")])
def test_save_and_load_round_trip(path: Path, absent: tuple[str, ...]) -> None:
    make_embeddings(**dict.fromkeys(absent)).save(path)
    assert_arrays_equal(Embeddings.load(str(path)), ARRAYS | dict.fromkeys(absent))
    assert list(path.parent.iterdir()) == [path]


def test_saved_file_matches_the_documented_format(path: Path) -> None:
    make_embeddings().save(path)
    with safetensors.safe_open(path, "np") as file:
        data = b"".join(file.get_tensor(name).tobytes() for name in ARRAYS)
        assert data == b"".join(array.tobytes() for array in ARRAYS.values())
        assert file.metadata() == METADATA | {"crc32": f"{zlib.crc32(data):08x}"}


def test_minimal_file_from_another_program_loads(path: Path) -> None:
    safetensors.numpy.save_file({"rows": ARRAYS["rows"].astype(ml_dtypes.bfloat16)}, path, METADATA)
    assert_arrays_equal(Embeddings.load(path), {"rows": ARRAYS["rows"], "ids": np.full(3, -1)})


def test_npy_stores_rows_but_rejects_positions_and_extras(path: Path) -> None:
    npy_path = path.with_suffix(".npy")
    with pytest.raises(InputError, match=r"without their positions and extras.*prompt\.safetensors"):
        make_embeddings().save(npy_path)
    make_embeddings(positions=None, extras=None).save(npy_path)
    np.testing.assert_array_equal(np.load(npy_path), ARRAYS["rows"], strict=True)
    np.testing.assert_array_equal(Embeddings.load(npy_path.rename(path)), ARRAYS["rows"])


def test_copies_and_pickles_keep_all_arrays() -> None:
    original = make_embeddings()
    pickles = [pickle.loads(pickle.dumps(original, protocol)) for protocol in range(pickle.HIGHEST_PROTOCOL + 1)]
    deep_copies = [Embeddings(original), copy.deepcopy(original), *pickles]
    assert_arrays_equal(copy.copy(original))
    for name in ARRAYS:
        getattr(original, name)[:] = 0
    for deep_copy in deep_copies:
        assert_arrays_equal(deep_copy)


def test_failed_write_keeps_the_old_file(path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    def raise_disk_full(descriptor: int) -> None:
        raise OSError(28, "No space left on device")

    make_embeddings().save(path)
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(StorageError, match="No space left"):
        make_embeddings(extras=None).save(path)
    assert_arrays_equal(Embeddings.load(path))
    assert list(path.parent.iterdir()) == [path]


def test_special_files_are_rejected(path: Path) -> None:
    os.mkfifo(path)
    for special_file in (path, path.parent):
        with pytest.raises(StorageError, match="not a regular file"):
            make_embeddings().save(special_file)
        with pytest.raises(InputError, match="not a regular file"):
            Embeddings.load(special_file)


def test_save_follows_a_symbolic_link(path: Path) -> None:
    link = path.with_name("link")
    link.symlink_to(path)
    make_embeddings().save(link)
    assert link.is_symlink() and path.is_file()


@pytest.mark.parametrize(("name", "error"), [("absent", NotFoundError), ("", InputError), (3, InputTypeError)])
def test_invalid_path_is_rejected(name: Any, error: type[Error]) -> None:
    with pytest.raises(error):
        Embeddings.load(name)


@pytest.mark.parametrize(
    ("tensors", "metadata", "error", "message"),
    [
        (ARRAYS, {}, InputError, "lacks the format"),
        ({"other": ARRAYS["rows"]}, METADATA | {"format_version": "2"}, UnsupportedError, "format '2'.*upgrade"),
        ({"ids": ARRAYS["ids"]}, METADATA, InputError, "store 'rows'"),
        (ARRAYS | {"position_ids": ARRAYS["ids"]}, METADATA, InputError, "position_ids"),
        (ARRAYS | {"ids": ARRAYS["ids"][:2]}, METADATA, InputError, r"prompt\.safetensors, ids .* \(3,\)"),
        (ARRAYS | {"ids": ARRAYS["ids"] - 1}, METADATA, InputError, "ids run from -2"),
        (ARRAYS | {"positions": ARRAYS["positions"] / 1}, METADATA, InputError, "positions are float64"),
        (ARRAYS | {"positions": ARRAYS["positions"] << 24}, METADATA, InputError, "positions run from 0 to"),
        (ARRAYS | {"extras": ARRAYS["extras"][:2]}, METADATA, InputError, r"\(3, layers, 4\)"),
        (ARRAYS | {"extras": ARRAYS["extras"] + np.inf}, METADATA, InputError, "extras hold inf"),
        (ARRAYS | {"rows": ARRAYS["rows"][:0]}, METADATA, InputError, r"shape \(0, 4\)"),
    ],
)
def test_invalid_content_is_rejected(path: Path, tensors: Any, metadata: Any, error: type[Error], message: str) -> None:
    safetensors.numpy.save_file(tensors, path, metadata)
    with pytest.raises(error, match=message):
        Embeddings.load(path)


def test_truncation_and_bit_flips_never_change_the_arrays_silently(path: Path) -> None:
    data = V1_FILE.read_bytes()
    rng = np.random.default_rng(0)
    for offset in range(len(data)):
        assert try_load(path, data[:offset]) is None
        corrupted = bytearray(data)
        corrupted[offset] ^= 1 << int(rng.integers(8))
        embeddings = try_load(path, corrupted)
        if embeddings is not None:
            assert_arrays_equal(embeddings)


@settings(max_examples=150)
@given(
    st.sampled_from(list(ARRAYS)),
    st.sampled_from(["F32", "F16", "BF16", "F8_E5M2", "I32", "I64", "U64", "BOOL", "C64", "F4"]),
    st.lists(st.sampled_from([0, 1, 2, 3, 4, 6, 9, 12, 24, 2**62]), max_size=4),
)
def test_any_header_entry_loads_valid_embeddings_or_raises(
    tmp_path_factory: pytest.TempPathFactory, name: str, dtype: str, shape: list[int]
) -> None:
    data = V1_FILE.read_bytes()
    header_end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:header_end])
    header[name] |= {"dtype": dtype, "shape": shape}
    header_bytes = json.dumps(header).encode()
    path = tmp_path_factory.getbasetemp() / "fuzzed"
    actual = try_load(path, len(header_bytes).to_bytes(8, "little") + header_bytes + data[header_end:])
    if actual is not None:
        assert (actual.rows.dtype, actual.shape, actual.ids.shape) == (np.float32, (3, 4), (3,))


@pytest.mark.filterwarnings("ignore")  # NumPy warns about some unusual headers
def test_corrupted_npy_header_loads_or_raises(path: Path) -> None:
    npy_path = path.with_suffix(".npy")
    np.save(npy_path, ARRAYS["rows"])
    data = npy_path.read_bytes()
    rng = np.random.default_rng(1)
    rejected_count = 0
    for _ in range(500):
        corrupted = bytearray(data)
        corrupted[rng.integers(80)] = rng.choice(list(b"\0\n (),-019:<>OSUVbf'{}\xff"))
        rejected_count += try_load(npy_path, corrupted) is None
    assert rejected_count > 400


def test_npy_version_2_loads_unless_the_header_length_exceeds_the_file_size(tmp_path: Path) -> None:
    path = tmp_path / "rows.npy"
    with path.open("wb") as file:
        np.lib.format.write_array(file, ARRAYS["rows"], version=(2, 0))
    np.testing.assert_array_equal(Embeddings.load(path), ARRAYS["rows"])
    path.write_bytes(b"\x93NUMPY\2\0\xff\xff\xff\xff{}")
    with pytest.raises(InputError, match=r"not a whole \.npy or \.safetensors file"):
        Embeddings.load(path)


def test_npy_with_an_incomplete_dtype_tuple_is_rejected(path: Path) -> None:
    header = b"{'descr': ('<f4',), 'fortran_order': False, 'shape': (1, 1)}\n"
    assert try_load(path, b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header + bytes(4)) is None
