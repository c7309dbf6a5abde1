"""Checkpoints as training tools save them: with other tensor names, or as an adapter in place of a model."""

import json

import numpy as np
import pytest

import edgeinfer
from edgeinfer import CheckpointError, NotFoundError
from edgeinfer.weights.resolver import resolve_checkpoint
from support import tiny, tiny_vision
from support.adapters import HEAD, TABLE, Q, compute_logits, make_lora_factors, write_adapter_case

RENAMINGS = {
    "AutoModel": lambda name: name.removeprefix("model."),
    "Lightning": lambda name: f"model.{name}",
    "DDP and torch.compile": lambda name: f"module._orig_mod.{name}",
    "compiled layers": lambda name: name.replace(".mlp.", "._checkpoint_wrapped_module.mlp._orig_mod."),
    "PeftModel": lambda name: "base_model.model." + name.replace("_proj.", "_proj.base_layer."),
    "multimodal wrapper": lambda name: f"language_model.{name}",
}


def rename_all(tensors, rename):
    return {rename(name): values for name, values in tensors.items()}


@pytest.mark.parametrize("rename", RENAMINGS.values(), ids=RENAMINGS)
@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3.5", "gemma3-multimodal"])
def test_renamed_tensors_give_same_logits(name, rename, get_checkpoint_directory, tmp_path, caplog):
    config = tiny.CONFIGS[name]
    renamed = tiny.write_checkpoint(tmp_path, config, rename_all(tiny.make_tensors(config), rename), tokenizer=False)
    np.testing.assert_array_equal(compute_logits(renamed), compute_logits(get_checkpoint_directory(name)))
    assert not caplog.records


def test_renamed_optional_head_of_tied_model_is_used(tmp_path):
    tensors = tiny.make_tensors(tiny.QWEN2)
    tensors[f"{HEAD}.weight"] = -tensors[f"{TABLE}.weight"]
    original = tiny.write_checkpoint(tmp_path / "original", tiny.QWEN2, tensors)
    renamed = tiny.write_checkpoint(tmp_path / "renamed", tiny.QWEN2, rename_all(tensors, RENAMINGS["Lightning"]))
    np.testing.assert_array_equal(compute_logits(renamed), compute_logits(original))


def test_renamed_image_encoder_loads_and_packs(tmp_path):
    name = "smolvlm"
    tensors = tiny_vision.make_tensors(tiny_vision.CONFIGS[name][0])
    original = tiny_vision.write_checkpoint(tmp_path / "original", name)
    renamed = tiny_vision.write_checkpoint(tmp_path / "renamed", name, rename_all(tensors, lambda key: f"model.{key}"))
    packed = edgeinfer.pack(renamed, tmp_path / "packed", threads=1)
    messages = tiny_vision.make_messages(tiny_vision.IMAGES[2])
    np.testing.assert_array_equal(compute_logits(packed, "int8", messages), compute_logits(original, "int8", messages))


def test_names_that_load_as_stored_are_unchanged(tmp_path):
    """Saved sessions identify their model by its tensor names, including those of unused tensors."""
    config = tiny.CONFIGS["qwen3.5"]
    tensors = tiny.make_tensors(config) | {"value_head.module.weight": np.zeros(1)}
    assert resolve_checkpoint(tiny.write_checkpoint(tmp_path, config, tensors)).tensors.keys() == tensors.keys()


def test_ambiguous_names_are_reported_as_missing(tmp_path):
    tensors = tiny.make_tensors(tiny.LLAMA)
    norm = tensors.pop("model.norm.weight")
    tiny.write_checkpoint(tmp_path, tiny.LLAMA, tensors | {"norm.weight": norm, "transformer.norm.weight": -norm})
    with pytest.raises(CheckpointError, match=r"lacks model\.norm\.weight"):
        edgeinfer.load(tmp_path)


def test_peft_model_state_dict_is_merged_only_with_its_adapter_config(tmp_path):
    _, adapter, merged = write_adapter_case(tmp_path, tiny.LLAMA, {Q: 2})
    tensors = rename_all(tiny.make_tensors(tiny.LLAMA), RENAMINGS["PeftModel"])
    tensors |= rename_all(make_lora_factors(Q, (96, 96))[0], lambda name: f"base_model.model.{name[:-6]}default.weight")
    directory = tiny.write_checkpoint(tmp_path / "state_dict", tiny.LLAMA, tensors)
    with pytest.raises(CheckpointError, match=r"unmerged adapter tensors.*no adapter_config\.json"):
        edgeinfer.load(directory)
    (adapter / "adapter_config.json").rename(directory / "adapter_config.json")
    np.testing.assert_array_equal(compute_logits(directory), compute_logits(merged))


@pytest.mark.parametrize("file_name", ["", "adapter_config.json", "adapter_model.safetensors"])
@pytest.mark.parametrize("base_name", ["{root}/base", "./base", "../base"])
def test_adapter_as_model_loads_its_base_model(file_name, base_name, tmp_path):
    base_name = base_name.format(root=tmp_path)
    _, adapter, merged = write_adapter_case(tmp_path, tiny.LLAMA, {Q: 2}, base_model_name_or_path=base_name)
    (adapter / "training_args.bin").touch()
    (adapter / "config.json").write_text(json.dumps(tiny.LLAMA))  # as some trainers add
    np.testing.assert_array_equal(compute_logits(adapter / file_name), compute_logits(merged))


@pytest.mark.parametrize(("base_name", "error_type"), [(None, CheckpointError), ("/absent/base", NotFoundError)])
def test_adapter_as_model_without_usable_base_explains_adapter_option(base_name, error_type, tmp_path):
    adapter = write_adapter_case(tmp_path, tiny.LLAMA, {Q: 2}, base_model_name_or_path=base_name).adapter
    with pytest.raises(error_type, match=r"is an adapter.*--adapter"):
        edgeinfer.load(adapter)


def test_merged_model_ignores_leftover_adapter_files(tmp_path):
    base, adapter, merged = write_adapter_case(tmp_path, tiny.LLAMA, {Q: 2})
    for path in list(adapter.iterdir()):
        path.rename(merged / path.name)
    np.testing.assert_array_equal(compute_logits(merged), compute_logits(base, adapter=merged))
