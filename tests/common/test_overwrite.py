"""Every writer of a user-named file overwrites only its own format, and creates the file with mode 0600."""

import os
import shutil
import stat

import numpy as np
import pytest
import safetensors.numpy
from click.testing import CliRunner
from PIL import Image

import edgeinfer
from edgeinfer.common.filesystem import FileFormat, open_atomic
from edgeinfer.entrypoints.cli import conversation, main

EMBEDDINGS = edgeinfer.Embeddings(np.ones((3, 8)))
# The key is also the output file's suffix.
WRITERS = {
    "safetensors": lambda path, model: EMBEDDINGS.save(path),
    "npy": lambda path, model: EMBEDDINGS.save(path),
    "session": lambda path, model: model.session().save(path),
    "json": lambda path, model: conversation.save_messages(path, []),
}
NO_FORMAT = FileFormat("a test file", lambda path: False)


@pytest.fixture(scope="module")
def model(tiny_llama):
    with edgeinfer.load(tiny_llama, weights="float", threads=1) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def sample_files(tmp_path_factory, tiny_llama, model):
    """The content of one file from each writer, and of files that no writer may overwrite, by name."""
    directory = tmp_path_factory.mktemp("samples")
    for suffix, write_file in WRITERS.items():
        write_file(directory / f"output.{suffix}", model)
    shutil.copy(tiny_llama / "model.safetensors", directory)
    shutil.copy(tiny_llama / "config.json", directory)
    Image.new("RGB", (8, 8)).save(directory / "photo.png")
    np.save(directory / "pixels.npy", np.zeros((8, 8, 3), np.uint8))
    np.save(directory / "float_pixels.npy", np.zeros((8, 8, 3), np.float32))
    np.save(directory / "grayscale.npy", np.zeros((8, 8), np.uint8))
    np.save(directory / "audio.npy", np.zeros(8, np.float32))
    np.save(directory / "objects.npy", np.array([[{}]]))
    manifest = np.frombuffer(b'{"format": "other"}', np.uint8)
    safetensors.numpy.save_file({"manifest": manifest, "rows": EMBEDDINGS.rows}, directory / "similar.safetensors")
    (directory / "notes.txt").write_text("\n")
    (directory / "lfs_pointer").write_text("version https://git-lfs.github.com/spec/v1\n")
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("suffix", WRITERS)
def test_file_of_another_format_is_not_overwritten(suffix, sample_files, model, tmp_path):
    path = tmp_path / f"output.{suffix}"
    for name in sorted(sample_files.keys() - {path.name}):
        path.write_bytes(sample_files[name])
        with pytest.raises(edgeinfer.StorageError, match="exists and is not"):
            WRITERS[suffix](path, model)
        assert path.read_bytes() == sample_files[name], name
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("suffix", WRITERS)
def test_absent_empty_or_same_format_file_is_written_with_mode_0600(suffix, sample_files, model, tmp_path):
    path = tmp_path / f"output.{suffix}"
    expected = sample_files[path.name]
    WRITERS[suffix](path, model)
    assert get_mode(path) == 0o600
    for old_content in (b"", expected):
        path.write_bytes(old_content)
        path.chmod(0o644)
        WRITERS[suffix](path, model)
        assert (path.stat().st_size, get_mode(path)) == (len(expected), 0o600)


@pytest.mark.parametrize("suffix", ["safetensors", "session"])
def test_truncated_file_of_the_same_format_is_overwritten(suffix, sample_files, model, tmp_path):
    path = tmp_path / f"output.{suffix}"
    path.write_bytes(sample_files[path.name][:-2])
    WRITERS[suffix](path, model)
    assert path.stat().st_size == len(sample_files[path.name])


@pytest.mark.parametrize("suffix", WRITERS)
def test_hub_cache_blob_is_never_overwritten(suffix, sample_files, model, tmp_path):
    blob = tmp_path / "models--owner--name/blobs/0123"
    blob.parent.mkdir(parents=True)
    link = tmp_path / f"output.{suffix}"
    link.symlink_to(blob)
    for content in (b"", sample_files[link.name], sample_files["model.safetensors"]):
        blob.write_bytes(content)
        with pytest.raises(edgeinfer.StorageError, match="Hugging Face cache"):
            WRITERS[suffix](link, model)
        assert link.is_symlink() and blob.read_bytes() == content


def test_temporary_file_is_private_before_the_first_write(tmp_path):
    previous_umask = os.umask(0)
    try:
        with open_atomic(tmp_path / "output", NO_FORMAT) as file:
            assert stat.S_IMODE(os.fstat(file.fileno()).st_mode) == 0o600
    finally:
        os.umask(previous_umask)


def test_file_created_during_the_write_is_not_overwritten(tmp_path):
    path = tmp_path / "output"
    with pytest.raises(edgeinfer.StorageError, match="exists and is not"), open_atomic(path, NO_FORMAT):
        path.write_text("notes")
    assert path.read_text() == "notes"


def test_signal_handler_timeout_is_not_reported_as_a_storage_error(tmp_path):
    with pytest.raises(TimeoutError), open_atomic(tmp_path / "output", NO_FORMAT):
        raise TimeoutError
    assert not list(tmp_path.iterdir())


def test_embed_command_rejects_the_output_path_before_loading_the_model(sample_files, tmp_path):
    photo = tmp_path / "photo.png"
    photo.write_bytes(sample_files[photo.name])
    result = CliRunner().invoke(main, ["embed", "Hi", f"--model={tmp_path}", f"--image={photo}", f"--out={photo}"])
    assert result.exit_code == 1 and "exists and is not a safetensors file of embeddings" in result.stderr
    assert photo.read_bytes() == sample_files[photo.name]
