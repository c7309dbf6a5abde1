"""Changes to a weight file while its model is loaded."""

import os

import numpy as np
import pytest

import edgeinfer
from edgeinfer import CheckpointError
from edgeinfer.checkpoint import checksums
from edgeinfer.checkpoint.files import CHECKSUM_BLOCK_BYTES, OpenFile
from support import tiny

IDS = tiny.make_prompt_ids(20)
DATA = np.random.default_rng(0).bytes(3 * CHECKSUM_BLOCK_BYTES + 100)
HARMLESS_CHANGES = {
    "touch": lambda path: os.utime(path),
    "chmod": lambda path: path.chmod(0o400),
    "hard link": lambda path: os.link(path, path.with_name("backup")),
    "identical rewrite": lambda path: path.write_bytes(path.read_bytes()),
}


def write_old_file(path, data):
    path.write_bytes(data)
    os.utime(path, (1, 1))
    return path


def open_with_checksums(path):
    file = OpenFile(path)
    file.block_checksums = checksums.load_or_compute_checksums(file)
    return file


def restore_mtime(path, previous_status):
    """Repeats until the ctime differs, since the kernel's clock may advance only every few milliseconds."""
    while True:
        os.utime(path, ns=(previous_status.st_atime_ns, previous_status.st_mtime_ns))
        if path.stat().st_ctime_ns != previous_status.st_ctime_ns:
            return


@pytest.mark.parametrize("change", HARMLESS_CHANGES.values(), ids=HARMLESS_CHANGES)
@pytest.mark.parametrize("is_packed", [False, True])
def test_requests_succeed_after_change_that_keeps_contents(change, is_packed, tiny_llama, tmp_path):
    directory = tmp_path / "model"
    directory = (
        edgeinfer.pack(tiny_llama, directory, threads=1) if is_packed else tiny.write_checkpoint(directory, tiny.LLAMA)
    )
    [path] = directory.glob("*.safetensors")
    os.utime(path, (1, 1))
    with edgeinfer.load(directory, threads=1) as model, edgeinfer.load(tiny_llama, threads=1) as reference_model:
        change(path)
        np.testing.assert_array_equal(model.forward(IDS).logits, reference_model.forward(IDS).logits)


@pytest.mark.parametrize("restores_mtime", [False, True])
def test_requests_fail_after_weights_are_rewritten_in_place(restores_mtime, tmp_path):
    path = tiny.write_checkpoint(tmp_path, tiny.LLAMA) / "model.safetensors"
    os.utime(path, (1, 1))
    status = path.stat()
    with edgeinfer.load(tmp_path, threads=1) as model:
        path.write_bytes(bytes(status.st_size))
        if restores_mtime:
            restore_mtime(path, status)
        with pytest.raises(CheckpointError, match="has changed since it was opened"):
            model.forward(IDS)


def test_only_reads_of_modified_block_fail(tmp_path):
    file = open_with_checksums(write_old_file(tmp_path / "file", DATA))
    with file.path.open("r+b") as stream:
        stream.write(bytes([DATA[0] ^ 1]))
    for offset in (CHECKSUM_BLOCK_BYTES, 2 * CHECKSUM_BLOCK_BYTES - 7, len(DATA) - 1):
        assert file.read(offset, len(DATA) - offset) == DATA[offset:]
    runs = bytearray(6)
    file.read_runs(memoryview(runs), range(40_000, 100_000, 20_000))
    assert runs == DATA[40_000:40_002] + DATA[60_000:60_002] + DATA[80_000:80_002]
    with pytest.raises(CheckpointError, match="has changed"):
        file.read(CHECKSUM_BLOCK_BYTES - 1, 2)


def test_cached_checksums_are_used_unless_stale_or_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGEINFER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(checksums, "_MIN_CACHED_FILE_BYTES", 0)
    path = write_old_file(tmp_path / "file", DATA)
    expected = open_with_checksums(path).block_checksums
    with monkeypatch.context() as patch:
        patch.delattr(checksums, "_compute_checksums")
        assert open_with_checksums(path).block_checksums == expected

    [entry] = (tmp_path / "cache" / "checksums").iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert open_with_checksums(path).block_checksums == expected

    path.write_bytes(DATA[::-1])
    file = open_with_checksums(path)
    os.utime(path, (2, 2))
    assert file.read(0, len(DATA)) == DATA[::-1]

    monkeypatch.setenv("EDGEINFER_CACHE", os.devnull)
    assert open_with_checksums(path).block_checksums == file.block_checksums
