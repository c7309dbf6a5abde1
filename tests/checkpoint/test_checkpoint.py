import json
import os
import re

import numpy as np
import pytest
from safetensors.numpy import save_file

from edgeinfer.checkpoint import open_checkpoint
from edgeinfer.common.errors import CheckpointError, InputError, InputTypeError, NotFoundError, UnsupportedError
from support.tiny_tokenizers import write_tokenizer

INDEX = "model.safetensors.index.json"
SHARDS = {"a": "model-1.safetensors", "b": "model-2.safetensors"}


@pytest.fixture
def directory(tmp_path):
    directory = tmp_path / "Qwen1.5-1.8B [模型]"
    directory.mkdir()
    (directory / "config.json").write_text('{"hidden_size": 8}', encoding="utf-8-sig")
    (directory / INDEX).write_text(json.dumps({"weight_map": SHARDS}))
    for value, (name, shard) in enumerate(SHARDS.items()):
        save_file({name: np.full(2, value, np.float32)}, directory / shard)
    return write_tokenizer(directory)


def read_tensors(checkpoint):
    return {name: tensor.read().tolist() for name, tensor in checkpoint.tensors.items()}


@pytest.mark.parametrize("suffix", ["", "/", "/config.json", f"/{INDEX}", "/model-2.safetensors"])
def test_opens_by_directory_config_index_or_shard(directory, suffix, monkeypatch):
    monkeypatch.setenv("HOME", str(directory.parent))
    checkpoint = open_checkpoint(f"~/{directory.name}{suffix}")
    assert read_tensors(checkpoint) == {"a": [0, 0], "b": [1, 1]}
    assert (checkpoint.directory, checkpoint.config.get_size("hidden_size")) == (directory, 8)
    assert checkpoint.weight_files == [directory / shard for shard in SHARDS.values()]
    assert list(checkpoint.read_metadata_files()) == ["config.json", "tokenizer.json", "tokenizer_config.json"]
    assert checkpoint.generation_config.get("eos_token_id") is None
    assert checkpoint.tokenizer.eos_id == 1


def test_symlinked_files_open_after_working_directory_changes(directory, tmp_path, monkeypatch):
    for index, path in enumerate(list(directory.iterdir())):
        path.symlink_to(path.rename(tmp_path / f"blob{index}"))
    monkeypatch.chdir(directory)
    checkpoint = open_checkpoint("config.json")
    monkeypatch.chdir(tmp_path)
    assert read_tensors(checkpoint) == {"a": [0, 0], "b": [1, 1]} and checkpoint.tokenizer.eos_id == 1


def test_single_weight_file_among_unrelated_files_without_tokenizer(directory):
    for name in (INDEX, SHARDS["a"], "tokenizer.json"):
        (directory / name).unlink()
    for name in ("._model-2.safetensors", "training_args.bin", "model.gguf"):
        (directory / name).touch()
    (directory / "generation_config.json").write_text('{"top_k": 20}')
    checkpoint = open_checkpoint(directory)
    assert (read_tensors(checkpoint), checkpoint.tokenizer) == ({"b": [1, 1]}, None)
    assert checkpoint.generation_config.get_size("top_k") == 20


def test_index_selects_among_duplicate_tensors(directory):
    for value, shard in enumerate(SHARDS.values()):
        save_file({name: np.full(2, value, np.float32) for name in SHARDS}, directory / shard)
    assert read_tensors(open_checkpoint(directory)) == {"a": [0, 0], "b": [1, 1]}


def test_close_releases_descriptor_and_is_idempotent(directory):
    checkpoint = open_checkpoint(directory)
    descriptor = checkpoint.tensors["a"].file.get_descriptor()
    checkpoint.close()
    checkpoint.close()
    with pytest.raises(OSError, match="Bad file descriptor"):
        os.fstat(descriptor)
    with pytest.raises(CheckpointError, match="closed"):
        checkpoint.tensors["a"].read()


def test_fingerprint_reflects_files_at_open_time(directory):
    first = open_checkpoint(directory)
    fingerprints = [first.get_fingerprint()]
    assert open_checkpoint(directory / INDEX).get_fingerprint() == fingerprints[0]
    for change in (
        lambda: (directory / "config.json").write_text('{"hidden_size": 9}'),
        lambda: write_tokenizer(directory, eos_token="<s>"),
        lambda: os.utime(directory / SHARDS["b"], (1, 1)),
    ):
        change()
        fingerprints.append(open_checkpoint(directory).get_fingerprint())
    assert len(set(fingerprints)) == 4 and first.get_fingerprint() == fingerprints[0]


@pytest.mark.parametrize("name", ["config.json", SHARDS["b"]])
def test_missing_file_is_named(directory, name):
    (directory / name).unlink()
    with pytest.raises(NotFoundError, match=f"{name} is missing"):
        open_checkpoint(directory)


def test_unnumbered_shards_require_index(directory):
    (directory / INDEX).unlink()
    with pytest.raises(CheckpointError, match=f"no {INDEX}"):
        open_checkpoint(directory)


def number_shards(directory, template="model-0000{}-of-00002.safetensors"):
    """Renames the shards as transformers numbers them, which makes the index stale."""
    return [(directory / shard).rename(directory / template.format(n)) for n, shard in enumerate(SHARDS.values(), 1)]


@pytest.mark.parametrize("index_state", ["names absent shards", "swaps shards", "absent"])
def test_complete_set_of_numbered_shards_opens_despite_stale_index(directory, index_state):
    first, second = number_shards(directory)
    if index_state == "absent":
        (directory / INDEX).unlink()
    elif index_state == "swaps shards":
        (directory / INDEX).write_text(json.dumps({"weight_map": {"a": second.name, "b": first.name}}))
    for source in (directory, second):
        assert read_tensors(open_checkpoint(source)) == {"a": [0, 0], "b": [1, 1]}


def test_incomplete_set_of_numbered_shards_is_rejected(directory):
    number_shards(directory, "model-0000{}-of-00003.safetensors")
    with pytest.raises(NotFoundError, match=f"{SHARDS['a']} is missing"):
        open_checkpoint(directory)


def test_incomplete_download_does_not_fall_back_to_older_shards(directory):
    number_shards(directory)
    save_file({"a": np.ones(2)}, directory / SHARDS["a"])
    with pytest.raises(NotFoundError, match=f"{SHARDS['b']} is missing"):
        open_checkpoint(directory)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", INDEX, SHARDS["b"]])
@pytest.mark.parametrize(
    ("create_file", "message"),
    [
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "is a Git LFS pointer"),
        (lambda path: path.symlink_to(path), "cannot be read"),
        (lambda path: path.symlink_to("nowhere"), "is missing"),
        (os.mkfifo, "is not a regular file"),
    ],
)
def test_lfs_pointer_bad_symlink_or_fifo_is_rejected(directory, name, create_file, message):
    (directory / name).unlink()
    create_file(directory / name)
    with pytest.raises((CheckpointError, NotFoundError), match=f"{name} {message}"):
        open_checkpoint(directory)


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ("{", "invalid JSON"),
        ("[" * 10**5, "invalid JSON"),
        ('{"weight_map": []}', "no weight_map"),
        ('{"weight_map": {"a": 1}}', "not the name of a weight file"),
        ('{"weight_map": {"a": "../model-1.safetensors"}}', "outside its directory"),
        ('{"weight_map": {"a": "/model-1.safetensors"}}', "outside its directory"),
        ('{"weight_map": {"b": "model-1.safetensors"}}', "lacks 'b'"),
    ],
    ids=range(7),
)
def test_damaged_index_is_rejected(directory, index, message):
    (directory / INDEX).write_text(index)
    with pytest.raises(CheckpointError, match=message) as error_info:
        open_checkpoint(directory)
    assert INDEX in str(error_info.value)


@pytest.mark.parametrize(
    ("name", "format_name"),
    [("m.gguf", "GGUF"), ("m.rkllm", "RKLLM")],
)
def test_unsupported_format_is_named(tmp_path, name, format_name):
    (tmp_path / name).touch()
    for source in (tmp_path, tmp_path / name):
        with pytest.raises(UnsupportedError, match=f"{name} is an? {format_name}.*safetensors"):
            open_checkpoint(source)


@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_quantization_method_is_named(directory, method):
    (directory / "config.json").write_text(json.dumps({"quantization_config": {"quant_method": method}}))
    save_file({"a": np.zeros(1), "q_proj.qweight": np.zeros((16, 128), np.int32)}, directory / SHARDS["a"])
    with pytest.raises(UnsupportedError, match=f"{method.upper()}.*not supported; load the original"):
        open_checkpoint(directory)


@pytest.mark.parametrize(
    ("settings", "tensors", "is_stale"),
    [
        ({"quant_method": "bitsandbytes"}, {}, True),
        ({"load_in_8bit": True}, {}, True),
        ({"quant_method": "gptq"}, {"position_ids": np.arange(2)}, True),
        ({"quant_method": "bitsandbytes"}, {"q.weight": np.zeros(2, np.uint8)}, False),
        ({"quant_method": "bitsandbytes"}, {"q.weight": np.zeros(2), "q.weight.absmax": np.zeros(1)}, False),
        ({"quant_method": "fp8"}, {"q.weight_scale_inv": np.zeros(1)}, False),
        ({"quant_method": "bitnet"}, {}, False),
    ],
)
def test_quantization_config_is_ignored_only_if_tensors_show_it_is_stale(directory, settings, tensors, is_stale):
    (directory / "config.json").write_text(json.dumps({"text_config": {"quantization_config": settings}}))
    save_file({"a": np.zeros(1), **tensors}, directory / SHARDS["a"])
    if is_stale:
        assert "a" in open_checkpoint(directory).tensors
    else:
        with pytest.raises(UnsupportedError, match="quantization_config"):
            open_checkpoint(directory)


def test_gptq_or_awq_is_detected_by_tensor_names(directory):
    save_file({"a": np.zeros(1), "q_proj.qweight": np.zeros((16, 128), np.int32)}, directory / SHARDS["a"])
    with pytest.raises(UnsupportedError, match=r"GPTQ or AWQ, as 'q_proj\.qweight' shows.*load the original"):
        open_checkpoint(directory)


def test_generation_config_falls_back_to_model_config(directory):
    config_values = {"do_sample": True, "top_k": None, "eos_token_id": [1, 106]}
    (directory / "config.json").write_text(json.dumps(config_values | {"text_config": {"top_k": 5, "eos_token_id": 1}}))
    settings = open_checkpoint(directory).generation_config
    assert [settings.get(key) for key in config_values] == [True, 5, None]
    (directory / "generation_config.json").write_text('{"top_k": 7}')
    assert open_checkpoint(directory).generation_config.as_dict() == {"top_k": 7}


@pytest.mark.parametrize("source", ["Qwen2", "./a/b", "a/b/c", "~nobody-here/b", "a/b.gguf", "a/config.json", "a b/c"])
def test_nonexistent_path_is_named(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(NotFoundError, match=re.escape(f"{tmp_path / source}' does not exist")):
        open_checkpoint(source)


def test_source_that_is_not_a_checkpoint_is_rejected(directory):
    for source, error_type in [("", InputError), (directory / "tokenizer.json", InputError), (7, InputTypeError)]:
        with pytest.raises(error_type):
            open_checkpoint(source)
    with pytest.raises(NotFoundError, match="no weight file"):
        open_checkpoint(directory.parent)
