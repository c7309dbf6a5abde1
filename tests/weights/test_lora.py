"""Compares adapters with checkpoints into which the test merges them, by PEFT's formulas."""

import json
import shutil

import numpy as np
import pytest
from click.testing import CliRunner

import edgeinfer
from edgeinfer import CheckpointError, InputError, NotFoundError, UnsupportedError
from edgeinfer.entrypoints.cli import main
from edgeinfer.weights import row_chunks
from support import tiny
from support.adapters import DOWN, HEAD, TABLE, Q, compute_logits, make_lora_factors, write_adapter, write_adapter_case
from support.torch_archives import make_archive

Q_FACTORS, Q_PRODUCT = make_lora_factors(Q, (96, 96))
UNTIED_QWEN2 = tiny.QWEN2 | {"tie_word_embeddings": False}
TABLE_SHAPE = (tiny.VOCAB_SIZE, tiny.HIDDEN_SIZE)


def assert_same_logits(base, adapter, merged, weights="float", ids=None):
    actual = compute_logits(base, weights, ids, adapter=adapter)
    np.testing.assert_array_equal(actual, compute_logits(merged, weights, ids))


@pytest.mark.parametrize("weights", ["float", "int8", "int4"])
@pytest.mark.parametrize(
    ("name", "modules"),
    [
        ("llama", [Q, DOWN]),
        ("phi3", ["model.layers.0.self_attn.qkv_proj", "model.layers.1.mlp.gate_up_proj"]),
        ("qwen3.5", ["model.language_model.layers.1.self_attn.q_proj"]),
        ("gemma", [TABLE]),
        ("qwen2", [HEAD]),
    ],
)
def test_adapter_equals_merged_weights(name, modules, weights, tmp_path, monkeypatch):
    monkeypatch.setattr(row_chunks, "_CHUNK_VALUE_COUNT", 1)  # several row chunks per matrix
    assert_same_logits(*write_adapter_case(tmp_path, tiny.CONFIGS[name], dict.fromkeys(modules, 2)), weights)


@pytest.mark.parametrize(
    ("scales", "ranks", "settings"),
    [
        ({Q: 4, DOWN: 4}, {}, {"use_rslora": True}),
        ({Q: 2, DOWN: 0.5}, {DOWN: 16}, {"rank_pattern": {"down_proj": 16}}),
        ({Q: 8, DOWN: 2}, {}, {"alpha_pattern": {"proj": 1, r"^model.layers.0.*q_proj": 32, "q_proj": 2}}),
        ({Q: 8, DOWN: 2}, {}, {"alpha_pattern": {r"^(?!.*vision).*layers\.\d+\..*\.(q|k|v)_proj": 32}}),
    ],
)
def test_scale_follows_rslora_rank_and_alpha_patterns(scales, ranks, settings, tmp_path):
    assert_same_logits(*write_adapter_case(tmp_path, tiny.LLAMA, scales, ranks, **settings))


def test_whole_tensors_replace_base_tensors_and_untie_embeddings(tiny_qwen2, tmp_path):
    tensors = tiny.make_tensors(tiny.QWEN2)
    table = -tensors[f"{TABLE}.weight"]
    bias = tiny.make_random_array("trained", tiny.HIDDEN_SIZE)
    adapter = write_adapter(tmp_path / "adapter", {f"{TABLE}.weight": table, f"{Q}.base_layer.bias": bias})
    tensors |= {f"{HEAD}.weight": tensors[f"{TABLE}.weight"], f"{TABLE}.weight": table, f"{Q}.bias": bias}
    assert_same_logits(tiny_qwen2, adapter, tiny.write_checkpoint(tmp_path / "merged", UNTIED_QWEN2, tensors))


@pytest.mark.parametrize("trained_copy", ["modules_to_save", "modules_to_save.default"])
def test_trained_copy_of_module_overrides_frozen_copy(trained_copy, tiny_llama, tmp_path):
    tensors = tiny.make_tensors(tiny.LLAMA)
    frozen = tensors[f"{HEAD}.weight"]
    copies = {f"{HEAD}.{trained_copy}.weight": -frozen, f"{HEAD}.original_module.weight": frozen}
    merged = tiny.write_checkpoint(tmp_path / "merged", tiny.LLAMA, tensors | {f"{HEAD}.weight": -frozen})
    assert_same_logits(tiny_llama, write_adapter(tmp_path / "adapter", copies), merged)


@pytest.mark.parametrize(
    "template",
    [
        "base_model.model.model.language_model.{layer}.{factor}.weight",
        "model.{layer}.{factor}.default.weight",
        "module._orig_mod.base_model.model.{layer}.{factor}.my_adapter.weight",
    ],
)
def test_pickled_adapter_with_other_name_prefixes(template, tmp_path):
    base, adapter, merged = write_adapter_case(tmp_path, tiny.CONFIGS["qwen2-vl"], {Q: 2})
    tensors = {
        template.format(layer=Q.removeprefix("model."), factor=factor): Q_FACTORS[f"{Q}.{factor}.weight"]
        for factor in ("lora_A", "lora_B")
    }
    (adapter / "adapter_model.safetensors").unlink()
    (adapter / "adapter_model.bin").write_bytes(make_archive(tensors))
    assert_same_logits(base, adapter, merged)


@pytest.mark.parametrize("suffix", ["", ".default.weight"])
def test_dora_rescales_rows_of_linear_layers_and_columns_of_embeddings(suffix, tiny_llama, tmp_path):
    tensors = tiny.make_tensors(tiny.LLAMA)
    adapter_tensors = {}
    for module, norm_axis in ((DOWN, 1), (TABLE, 0)):
        weight = tensors[f"{module}.weight"].astype(np.float64)
        lora_tensors, product = make_lora_factors(module, weight.shape)
        norms = np.linalg.norm(weight + 2 * product, axis=norm_axis, keepdims=True)
        magnitudes = (norms * (1 + tiny.make_random_array(module, *norms.shape) / 4)).astype(np.float32)
        adapter_tensors |= lora_tensors | {f"{module}.lora_magnitude_vector{suffix}": magnitudes.ravel()}
        tensors[f"{module}.weight"] = ((weight + 2 * product) * magnitudes / norms).astype(np.float32)
    adapter = write_adapter(tmp_path / "adapter", adapter_tensors, use_dora=True)
    expected = compute_logits(tiny.write_checkpoint(tmp_path / "merged", tiny.LLAMA, tensors))
    # The weights differ by float32 rounding, and the logits are of order 1.
    np.testing.assert_allclose(compute_logits(tiny_llama, adapter=adapter), expected, atol=2e-5)


def test_lora_bias_is_scaled_and_added(tiny_qwen2, tmp_path):
    tensors = tiny.make_tensors(tiny.QWEN2)
    lora_bias = tiny.make_random_array("lora bias", tiny.HIDDEN_SIZE)
    tensors[f"{Q}.weight"] = tensors[f"{Q}.weight"].astype(np.float32) + 2 * Q_PRODUCT
    tensors[f"{Q}.bias"] = tensors[f"{Q}.bias"].astype(np.float32) + 2 * lora_bias
    adapter = write_adapter(tmp_path / "adapter", Q_FACTORS | {f"{Q}.lora_B.bias": lora_bias}, lora_bias=True)
    assert_same_logits(tiny_qwen2, adapter, tiny.write_checkpoint(tmp_path / "merged", tiny.QWEN2, tensors))


def test_ensure_weight_tying_applies_embedding_update_to_head(tiny_qwen2, tmp_path):
    tensors = tiny.make_tensors(tiny.QWEN2)
    lora_tensors, product = make_lora_factors(TABLE, TABLE_SHAPE)
    tensors[f"{TABLE}.weight"] = tensors[f"{TABLE}.weight"].astype(np.float32) + 2 * product
    adapter = write_adapter(tmp_path / "adapter", lora_tensors, ensure_weight_tying=True)
    assert_same_logits(tiny_qwen2, adapter, tiny.write_checkpoint(tmp_path / "merged", tiny.QWEN2, tensors))


@pytest.mark.parametrize("config", [tiny.QWEN2, tiny.LLAMA], ids=["tied", "untied"])
@pytest.mark.parametrize("indices", [[10, 3], {"embed_tokens": [10, 3]}])
def test_trainable_tokens_replace_rows_of_table_and_of_tied_head(config, indices, tmp_path):
    tensors = tiny.make_tensors(config, np.float32)
    base = tiny.write_checkpoint(tmp_path / "base", config, tensors)
    rows = tiny.make_random_array("trained rows", 2, tiny.HIDDEN_SIZE)
    tensors[f"{TABLE}.weight"][[10, 3]] = rows
    adapter_tensors = {f"{TABLE}.token_adapter.trainable_tokens_delta": rows}
    adapter = write_adapter(tmp_path / "adapter", adapter_tensors, trainable_token_indices=indices)
    assert_same_logits(base, adapter, tiny.write_checkpoint(tmp_path / "merged", config, tensors))


@pytest.mark.parametrize(
    ("name", "vocab_size", "saved_modules"),
    [
        ("llama", 328, ["embed_tokens", "lm_head"]),
        ("llama", 300, ["embed_tokens", "lm_head"]),
        ("phi", 328, ["embed_tokens", "lm_head"]),  # whose head has a bias
        ("qwen3.5", 328, ["embed_tokens", "lm_head"]),  # whose vocab_size is in text_config
        ("qwen2", 328, ["embed_tokens"]),  # which is tied
    ],
)
def test_resized_vocabulary_also_when_packed(name, vocab_size, saved_modules, get_checkpoint_directory, tmp_path):
    config = tiny.CONFIGS[name] | {"vocab_size": vocab_size}
    if "text_config" in config:
        config["text_config"] = config["text_config"] | {"vocab_size": vocab_size}
    tensors = tiny.make_tensors(config)
    saved_tensors = {key: values for key, values in tensors.items() if key.split(".")[-2] in saved_modules}
    adapter = write_adapter(tmp_path / "adapter", saved_tensors)
    merged = tiny.write_checkpoint(tmp_path / "merged", config, tensors)
    ids = [5, vocab_size - 1, 7]
    assert_same_logits(get_checkpoint_directory(name), adapter, merged, ids=ids)
    packed = edgeinfer.pack(get_checkpoint_directory(name), tmp_path / "packed", adapter=adapter, threads=1)
    np.testing.assert_array_equal(compute_logits(packed, "int8", ids), compute_logits(merged, "int8", ids))


def test_untied_head_that_adapter_omits_is_extended_with_its_mean_row(get_checkpoint_directory, tmp_path):
    """PEFT saves only the resized table if LoRA targets the table and not the head."""
    config = tiny.PHI | {"vocab_size": 328}
    tensors = tiny.make_tensors(tiny.PHI)
    tensors[f"{TABLE}.weight"] = tiny.make_tensors(config)[f"{TABLE}.weight"]
    for name in (f"{HEAD}.weight", f"{HEAD}.bias"):
        values = tensors[name].astype(np.float64)
        tensors[name] = np.concatenate([values, [values.mean(axis=0)] * 8]).astype(np.float32)
    adapter = write_adapter(tmp_path / "adapter", {f"{TABLE}.base_layer.weight": tensors[f"{TABLE}.weight"]})
    assert_same_logits(
        get_checkpoint_directory("phi"),
        adapter,
        tiny.write_checkpoint(tmp_path / "merged", config, tensors),
        ids=[5, 327],
    )


def copy_tokenizer(base, adapter, **settings):
    shutil.copy(base / "tokenizer.json", adapter)
    base_settings = json.loads((base / "tokenizer_config.json").read_text())
    (adapter / "tokenizer_config.json").write_text(json.dumps(base_settings | settings))


@pytest.mark.parametrize("base_has_template_file", [False, True])
@pytest.mark.parametrize("adapter_template", ["file", "embedded", None])
def test_adapter_template_takes_precedence_over_base_template(base_has_template_file, adapter_template, tmp_path):
    base, adapter, _ = write_adapter_case(tmp_path, tiny.LLAMA, {Q: 2})
    if base_has_template_file:
        (base / "chat_template.json").write_text('{"chat_template": "base {{ messages[0].content }}"}')
    template = "tuned {{ messages[0].content }}"
    copy_tokenizer(base, adapter, chat_template=template if adapter_template == "embedded" else None)
    if adapter_template == "file":
        (adapter / "chat_template.jinja").write_text(template)
    expected = list(b"tuned Hi") if adapter_template else edgeinfer.load(base, weights="float").tokenize("Hi")
    assert edgeinfer.load(base, weights="float", adapter=adapter).tokenize("Hi") == expected


def test_adapter_tokenizer_and_generation_config_take_precedence_also_when_packed(tmp_path):
    base, adapter, _ = write_adapter_case(tmp_path, tiny.LLAMA, {Q: 2})
    copy_tokenizer(base, adapter, added_tokens_decoder={"259": {"content": "<new>", "special": True}})
    (adapter / "chat_template.jinja").write_text("<new>{{ messages[0].content }}")
    (base / "generation_config.json").write_text('{"top_k": 5, "top_p": 0.5}')
    (adapter / "generation_config.json").write_text('{"top_k": 2}')
    packed = edgeinfer.pack(base, tmp_path / "packed", adapter=adapter, threads=1)
    for model in (edgeinfer.load(base, weights="float", adapter=adapter), edgeinfer.load(packed)):
        assert model.tokenize("Hi") == [259, *b"Hi"]
        assert model.checkpoint.generation_config.as_dict() == {"top_k": 2}


def test_load_cache_has_one_entry_per_adapter(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGEINFER_CACHE", str(tmp_path / "cache"))
    base, adapter, merged = write_adapter_case(tmp_path, tiny.LLAMA, {Q: 2})
    base_logits = compute_logits(base, "int8")
    merged_logits = compute_logits(merged, "int8")
    for _ in range(2):
        np.testing.assert_array_equal(compute_logits(base, "int8", adapter=adapter), merged_logits)
        np.testing.assert_array_equal(compute_logits(base, "int8"), base_logits)
    assert len(list((tmp_path / "cache" / "weights").iterdir())) == 3
    (adapter / "adapter_config.json").write_text('{"lora_alpha": 0}')
    np.testing.assert_array_equal(compute_logits(base, "int8", adapter=adapter), base_logits)


def test_cli_runs_and_packs_with_adapter(tmp_path):
    base, adapter, merged = write_adapter_case(tmp_path, tiny.QWEN2, {Q: 2, TABLE: 2})
    packed = tmp_path / "packed"
    runner = CliRunner()
    assert runner.invoke(main, ["pack", str(base), str(packed), f"--adapter={adapter}"]).exit_code == 0
    np.testing.assert_array_equal(compute_logits(packed, "int8"), compute_logits(merged, "int8"))
    with pytest.raises(InputError, match="is packed"):
        edgeinfer.load(packed, adapter=adapter)

    def get_logprobs(*flags):
        command = ["run", "Hi", "--json", "--temperature=0", "--max-new-tokens=8", "--logprobs=1", *flags]
        return json.loads(runner.invoke(main, command).stdout)["logprobs"]

    adapted_logprobs = get_logprobs(f"--model={base}", f"--adapter={adapter}")
    assert adapted_logprobs == get_logprobs(f"--model={merged}")
    assert adapted_logprobs != get_logprobs(f"--model={base}")


TWO_ADAPTERS = {name.replace(".weight", f".{each}.weight"): Q_FACTORS[name] for name in Q_FACTORS for each in "ab"}
MISMATCHED_EMBEDDINGS = {f"{TABLE}.weight": np.ones((321, 96)), f"{HEAD}.weight": np.ones((322, 96))}
TRAINED_TOKEN = {f"{TABLE}.token_adapter.trainable_tokens_delta": np.ones((1, 96))}


@pytest.mark.parametrize(
    ("tensors", "settings", "error_type", "message"),
    [
        (
            make_lora_factors("model.layers.7.mlp.up_proj", (136, 96))[0],
            {},
            CheckpointError,
            "layers.7.* matches no layer",
        ),
        ({}, {}, CheckpointError, "matches no layer"),
        (make_lora_factors(Q, (96, 64))[0], {}, CheckpointError, r"\(96, 64\), and the model has \(96, 96\)"),
        (dict(list(Q_FACTORS.items())[:1]), {}, CheckpointError, "q_proj lacks a pair"),
        (Q_FACTORS | {f"{Q}.lora_magnitude_vector": np.ones(96)}, {}, CheckpointError, "lora_magnitude_vector"),
        (Q_FACTORS, {"use_dora": True}, CheckpointError, "use_dora"),
        (Q_FACTORS | {f"{Q}.lora_B.bias": np.ones(96)}, {}, CheckpointError, r"q_proj\.bias matches no layer"),
        (TWO_ADAPTERS, {}, CheckpointError, "has both"),
        (MISMATCHED_EMBEDDINGS, {}, CheckpointError, r"vocabulary sizes, \[321, 322\]"),
        (TRAINED_TOKEN, {"trainable_token_indices": [320]}, CheckpointError, "trainable_token_indices"),
        ({name: values.astype(np.int8) for name, values in Q_FACTORS.items()}, {}, UnsupportedError, "is int8"),
        (Q_FACTORS, {"layer_replication": [[0, 1]]}, UnsupportedError, "layer_replication"),
        (Q_FACTORS, {"peft_type": "IA3"}, UnsupportedError, "IA3"),
        (Q_FACTORS, {"init_lora_weights": "pissa"}, UnsupportedError, "pissa"),
        (Q_FACTORS, {"alpha_pattern": {"(": 1}}, CheckpointError, "alpha_pattern"),
    ],
)
def test_invalid_or_unsupported_adapter_is_rejected(tensors, settings, error_type, message, tiny_llama, tmp_path):
    with pytest.raises(error_type, match=message):
        edgeinfer.load(tiny_llama, adapter=write_adapter(tmp_path, tensors, **settings))


def test_model_directory_is_rejected_as_adapter(tiny_llama):
    with pytest.raises(NotFoundError, match=r"has no adapter_model\.safetensors"):
        edgeinfer.load(tiny_llama, adapter=tiny_llama)


BACKTRACKING_PATTERNS = ["(.*)*x", "(?x:(.|.) +x)", ".*" * 30 + "x", "(.|.)" * 30 + "x", ".?" * 60 + "x"]


@pytest.mark.parametrize("pattern", ["(", "a{9999999999}", "(" * 5000, *BACKTRACKING_PATTERNS], ids=range(8))
def test_invalid_or_catastrophically_backtracking_pattern_is_rejected(pattern, tiny_llama, tmp_path):
    adapter = write_adapter(tmp_path, Q_FACTORS, alpha_pattern={pattern: 1})
    with pytest.raises(CheckpointError, match="alpha_pattern"):
        edgeinfer.load(tiny_llama, adapter=adapter)
