"""`edgeinfer.pack`, and loading of intact and corrupt packed directories."""

import errno
import json
import os
import resource
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner
from safetensors.numpy import load_file

import edgeinfer
from edgeinfer.checkpoint.packed import MANIFEST, TENSORS, WEIGHTS, PackedWriter
from edgeinfer.entrypoints.cli import main
from support import tiny

IDS = tiny.make_prompt_ids(20)
SMALLEST = tiny.QWEN2 | {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 4}


def logits(source, prompt=IDS, **settings):
    with edgeinfer.load(source, **settings) as model:
        return model.forward(prompt).logits


def read_contents(directory):
    return {str(path.relative_to(directory)): path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def get_error_message(kind, call, *arguments, **settings):
    with pytest.raises(kind) as caught:
        call(*arguments, **settings)
    (line,) = str(caught.value).splitlines()
    return line


@pytest.fixture
def packed(tiny_qwen2, tmp_path):
    return edgeinfer.pack(tiny_qwen2, tmp_path / "packed")


@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_a_packed_model_gives_exactly_the_logits_of_its_source(name, weights, tmp_path):
    source = tiny.write_checkpoint(tmp_path / "source", tiny.CONFIGS[name])
    expected = [logits(source, prompt, weights=weights) for prompt in (IDS, "Hi")]
    directory = edgeinfer.pack(source, tmp_path / "a" / "b", weights=weights)
    shutil.rmtree(source)
    np.testing.assert_array_equal(logits(directory), expected[0])
    np.testing.assert_array_equal(logits(directory, "Hi", weights=weights), expected[1])


def test_the_directory_holds_what_the_model_needs_and_no_more(tmp_path):
    tensors = tiny.make_tensors(tiny.LLAMA, np.float16) | {"unused.weight": np.ones(9, np.float16)}
    source = tiny.write_checkpoint(tmp_path / "source", tiny.LLAMA, tensors)
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates" / "rag.jinja").write_text("{{ messages }}")
    (source / "notes.txt").write_text("mine")
    before = read_contents(source)
    for weights, table in (("int8", {"model.embed_tokens.weight"}), ("int4", set())):
        directory = edgeinfer.pack(source, tmp_path / weights, weights=weights)
        copied = {name: data for name, data in read_contents(directory).items() if name not in (MANIFEST, TENSORS)}
        assert copied == {name: data for name, data in before.items() if name not in ("notes.txt", "model.safetensors")}
        exact = {name: values for name, values in load_file(directory / TENSORS).items() if ":" not in name}
        assert exact.keys() == {name for name in tensors if "norm" in name} | table
        assert all(values.tobytes() == tensors[name].tobytes() for name, values in exact.items())
    assert read_contents(source) == before


def test_packing_is_repeatable_on_any_number_of_threads(tiny_llama, tmp_path):
    one, two = (edgeinfer.pack(tiny_llama, tmp_path / str(n), weights="int4", threads=n) for n in (1, 2))
    assert read_contents(one) == read_contents(two)


def test_the_command(tiny_llama, tmp_path):
    arguments = ["pack", str(tiny_llama), str(tmp_path / "out"), "--weights=int4", "--json"]
    result = CliRunner().invoke(main, arguments)
    size = sum(map(len, read_contents(tmp_path / "out").values()))
    assert json.loads(result.stdout) == {"folder": str(tmp_path / "out"), "bytes": size}
    np.testing.assert_array_equal(logits(tmp_path / "out"), logits(tiny_llama, weights="int4"))
    again = CliRunner().invoke(main, arguments)
    assert again.exit_code == 1 and "exists already" in again.stderr


def test_no_existing_file_is_overwritten(tmp_path, packed):
    source = tiny.write_checkpoint(tmp_path / "source", tiny.LLAMA)
    (tmp_path / "link").symlink_to(source)
    (tmp_path / "loop").symlink_to("loop")
    before = read_contents(tmp_path)
    for out in (source, source / "config.json", source / "x" / "..", tmp_path / "link", tmp_path / "loop", packed):
        assert "exists already" in get_error_message(edgeinfer.StorageError, edgeinfer.pack, source, out)
    assert "Not a directory" in get_error_message(
        edgeinfer.StorageError, edgeinfer.pack, source, source / "config.json" / "x"
    )
    assert read_contents(tmp_path) == before


def test_an_empty_directory_is_filled_unless_it_is_the_current_directory(tiny_llama, tmp_path, monkeypatch):
    (out := tmp_path / "out").mkdir()
    monkeypatch.chdir(out)
    assert "current directory" in get_error_message(edgeinfer.StorageError, edgeinfer.pack, tiny_llama, ".")
    monkeypatch.chdir(tmp_path)
    np.testing.assert_array_equal(logits(edgeinfer.pack(tiny_llama, "out")), logits(tiny_llama))


def test_files_that_appear_during_packing_are_kept(tiny_llama, tmp_path, monkeypatch):
    finish = PackedWriter.finish

    def finish_second(writer, **settings):
        (tmp_path / "out").mkdir()
        (tmp_path / "out" / "config.json").write_text("mine")
        finish(writer, **settings)

    monkeypatch.setattr(PackedWriter, "finish", finish_second)
    assert "not empty" in get_error_message(edgeinfer.StorageError, edgeinfer.pack, tiny_llama, tmp_path / "out")
    assert read_contents(tmp_path) == {"out": False, "out/config.json": b"mine"}


def test_bad_requests_are_rejected_and_leave_nothing(tiny_llama, packed, tmp_path):
    out = tmp_path / "new" / "directories" / "out"
    assert "'float'" in get_error_message(edgeinfer.InputError, edgeinfer.pack, tiny_llama, out, weights="float")
    assert "wieghts" in get_error_message(edgeinfer.InputTypeError, edgeinfer.pack, tiny_llama, out, wieghts="int4")
    assert "NoneType" in get_error_message(edgeinfer.InputTypeError, edgeinfer.pack, tiny_llama, None)
    assert "names no output directory" in get_error_message(edgeinfer.InputError, edgeinfer.pack, tiny_llama, "")
    assert "does not exist" in get_error_message(edgeinfer.NotFoundError, edgeinfer.pack, tmp_path / "absent", out)
    assert "packed already" in get_error_message(edgeinfer.InputError, edgeinfer.pack, packed, out)
    assert "packed at int8" in get_error_message(edgeinfer.InputError, edgeinfer.load, packed, weights="int4")
    assert list(tmp_path.iterdir()) == [packed]


def test_a_disk_that_is_too_small_is_rejected_before_the_work(tiny_llama, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=100_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    monkeypatch.delattr(PackedWriter, "append")
    assert "make room" in get_error_message(edgeinfer.StorageError, edgeinfer.pack, tiny_llama, tmp_path / "out")
    assert not read_contents(tmp_path)


def test_a_write_that_fails_midway_leaves_nothing(tiny_llama, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, limits[1]))
    try:
        line = get_error_message(edgeinfer.StorageError, edgeinfer.pack, tiny_llama, tmp_path / "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.strerror(errno.EFBIG) in line and not read_contents(tmp_path)


def test_a_kill_leaves_no_model_and_the_next_pack_cleans_up(tiny_llama, tmp_path):
    script = """
import os, signal, sys, edgeinfer
from edgeinfer.checkpoint.packed import PackedWriter
PackedWriter.finish = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
edgeinfer.pack(*sys.argv[1:])
"""
    assert subprocess.run([sys.executable, "-c", script, tiny_llama, tmp_path / "out"]).returncode == -signal.SIGKILL
    (remains,) = tmp_path.iterdir()
    assert remains.name.startswith(".") and MANIFEST in get_error_message(
        edgeinfer.NotFoundError, edgeinfer.load, remains
    )
    assert [edgeinfer.pack(tiny_llama, tmp_path / "out")] == list(tmp_path.iterdir())


def list_corruption_offsets(name, data):
    """Every seventh byte of what is parsed, and the first, middle and last of each tensor."""
    if name != TENSORS:
        return range(0, len(data), 7)
    start = 8 + int.from_bytes(data[:8], "little")
    spans = [entry["data_offsets"] for entry in json.loads(data[8:start]).values()]
    return [*range(0, start, 7), *(start + at for first, end in spans for at in (first, (first + end) // 2, end - 1))]


@pytest.mark.parametrize("weights", WEIGHTS)
def test_a_flipped_bit_anywhere_is_rejected(weights, tmp_path):
    source = tiny.write_checkpoint(tmp_path / "source", SMALLEST, tokenizer=False)
    directory = edgeinfer.pack(source, tmp_path / "packed", weights=weights)
    random = np.random.default_rng(0)
    for name, data in read_contents(directory).items():
        with (directory / name).open("r+b") as file:
            for at in list_corruption_offsets(name, data):
                os.pwrite(file.fileno(), bytes([data[at] ^ 1 << random.integers(8)]), at)
                get_error_message(
                    (edgeinfer.CheckpointError, edgeinfer.UnsupportedError), edgeinfer.load, directory, threads=1
                )
                os.pwrite(file.fileno(), data[at : at + 1], at)
    np.testing.assert_array_equal(logits(directory, [1, 2]), logits(source, [1, 2], weights=weights))


def test_a_truncated_extended_missing_or_added_file_is_named(packed):
    for name, data in read_contents(packed).items():
        for damage in (b"", data[: len(data) // 2], data[:-1], data + b" "):
            (packed / name).write_bytes(damage)
            assert name in get_error_message(edgeinfer.CheckpointError, edgeinfer.load, packed)
        (packed / name).unlink()
        assert name in get_error_message(edgeinfer.NotFoundError, edgeinfer.load, packed)
        (packed / name).write_bytes(data)
    (packed / "generation_config.json").write_text("{}")
    assert "generation_config.json was added" in get_error_message(edgeinfer.CheckpointError, edgeinfer.load, packed)


def test_tensors_from_another_packing_are_rejected(packed, tmp_path):
    other = tiny.write_checkpoint(
        tmp_path / "other", tiny.QWEN2, {k: -v for k, v in tiny.make_tensors(tiny.QWEN2).items()}
    )
    shutil.copy(edgeinfer.pack(other, tmp_path / "other-packed") / TENSORS, packed)
    assert "changed after packing" in get_error_message(edgeinfer.CheckpointError, edgeinfer.load, packed)


def test_a_newer_format_asks_for_an_upgrade(packed):
    (packed / MANIFEST).write_text('{"format_version": 3}')
    assert "format 3" in get_error_message(edgeinfer.UnsupportedError, edgeinfer.load, packed)


@pytest.mark.parametrize(("part", "value"), [("equaliser", np.nan), ("scales", np.inf), ("centre", -np.inf)])
def test_a_part_that_is_not_finite_is_rejected_whatever_its_checksum(part, value, tiny_llama, tmp_path, monkeypatch):
    append, name = PackedWriter.append, f"lm_head.weight:{part}"
    monkeypatch.setattr(
        PackedWriter, "append", lambda self, key, rows: append(self, key, rows + value if key == name else rows)
    )
    directory = edgeinfer.pack(tiny_llama, tmp_path / "out")
    assert f"{name} is damaged" in get_error_message(edgeinfer.CheckpointError, edgeinfer.load, directory)
