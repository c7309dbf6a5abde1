"""Compares layouts that transformers lacks with equivalent verified models, and tests unsupported settings."""

import math

import numpy as np
import pytest

import edgeinfer
from edgeinfer import CheckpointError, UnsupportedError
from edgeinfer.backends.cpu import CpuDevice
from support import tiny
from support.equivalent_models import (
    CHATGLM,
    EQUIVALENT_MODELS,
    OLD_PHI,
    QWEN,
    QWEN2,
    write_as_qwen,
)

IDS = tiny.make_prompt_ids(70)


def compute_logits(directory, weights="float", prompt=IDS):
    with edgeinfer.load(directory, weights=weights) as model:
        return model.forward(prompt).logits


def assert_close(actual, expected):
    assert np.linalg.norm(actual - expected) / np.linalg.norm(expected) < 1e-5


@pytest.mark.parametrize("name", EQUIVALENT_MODELS)
def test_another_layout_gives_the_same_logits_and_packs(name, tmp_path, caplog):
    config, write_equivalent = EQUIVALENT_MODELS[name]
    equivalent = write_equivalent(tmp_path / "equivalent", tiny.make_tensors(config))
    assert_close(compute_logits(equivalent), compute_logits(tiny.write_checkpoint(tmp_path / "checked", config)))
    assert not caplog.text
    packed = edgeinfer.pack(equivalent, tmp_path / "packed", weights="int4")
    np.testing.assert_array_equal(compute_logits(packed, "int4"), compute_logits(equivalent, "int4"))


class TestPastTheTrainedLength:
    @pytest.mark.parametrize(("rows", "alpha"), [(16, 1), (17, 3), (32, 3), (33, 7), (300, 63)])
    def test_qwen_takes_its_base_from_the_prompt_and_keeps_it(self, rows, alpha, tmp_path):
        directory = write_as_qwen(tmp_path / "qwen", tiny.make_tensors(QWEN2), seq_length=16, use_logn_attn=False)
        fixed = tiny.write_checkpoint(tmp_path / "fixed", QWEN2 | {"rope_theta": 1e6 * alpha ** (24 / 22)})
        embeddings = tiny.make_random_array("rows", rows + 20, tiny.HIDDEN_SIZE)
        with edgeinfer.load(directory, weights="float") as model, model.session() as session:
            actual = [session.forward(part).logits for part in np.split(embeddings, range(rows, rows + 20))]
        assert_close(np.concatenate(actual), compute_logits(fixed, prompt=embeddings))

    def test_qwen_scales_late_queries(self, tmp_path):
        """With one layer, a token's logits depend only on its own query."""
        config = QWEN2 | {"num_hidden_layers": 1}
        tensors = tiny.make_tensors(config, np.float32)
        actual = compute_logits(
            write_as_qwen(tmp_path / "qwen", tensors, num_hidden_layers=1, seq_length=16, use_dynamic_ntk=False)
        )
        assert_close(actual[:16], compute_logits(tiny.write_checkpoint(tmp_path / "plain", config, tensors))[:16])
        scaled = {name: values * (math.log(70, 16) if "q_proj" in name else 1) for name, values in tensors.items()}
        assert_close(actual[69], compute_logits(tiny.write_checkpoint(tmp_path / "scaled", config, scaled))[69])

    @pytest.mark.parametrize("name", ["phi3-long", "gemma3", "qwen3.5"])
    def test_logits_are_bit_identical_across_step_sizes(self, name, tmp_path, monkeypatch):
        with edgeinfer.load(tiny.write_checkpoint(tmp_path, tiny.CONFIGS[name])) as model:
            expected = model.forward(IDS).logits
        monkeypatch.setattr(CpuDevice, "max_batch_tokens", 9)
        with edgeinfer.load(tmp_path) as model:
            np.testing.assert_array_equal(model.forward(IDS).logits, expected)

    def test_longrope_recomputes_when_a_sequence_exceeds_the_original_length(self, tmp_path):
        rows = tiny.make_random_array("rows", 40, tiny.HIDDEN_SIZE)
        with edgeinfer.load(tiny.write_checkpoint(tmp_path, tiny.CONFIGS["phi3-long"])) as model:
            with model.session() as session:
                actual = [session.forward(part).logits[-1] for part in np.split(rows, range(30, 40))]
            np.testing.assert_array_equal(actual, [model.forward(rows[:end]).logits[-1] for end in range(30, 41)])


def test_tied_lm_head_is_deduplicated_only_if_identical(tmp_path):
    tensors = tiny.make_tensors(tiny.QWEN2)
    table = tensors["model.embed_tokens.weight"]
    heads = {"absent": {}, "copy": {"lm_head.weight": table}, "other": {"lm_head.weight": -table}}
    directories = {
        name: tiny.write_checkpoint(tmp_path / name, tiny.QWEN2, tensors | head) for name, head in heads.items()
    }
    size = {
        name: edgeinfer.load(directory, weights="int4").engine.runner.weights.nbytes
        for name, directory in directories.items()
    }
    assert size["absent"] == size["copy"] < size["other"]
    packed = edgeinfer.pack(directories["copy"], tmp_path / "packed")
    np.testing.assert_array_equal(compute_logits(packed, "int8"), compute_logits(directories["absent"], "int8"))
    np.testing.assert_array_equal(compute_logits(directories["other"]), -compute_logits(directories["absent"]))


@pytest.mark.parametrize("name", ["gemma2", "phi"])
def test_top_k_pruning_works_with_a_soft_cap_and_a_bias(name, tmp_path):
    rows = tiny.make_random_array("rows", 3, tiny.HIDDEN_SIZE)
    with edgeinfer.load(tiny.write_checkpoint(tmp_path, tiny.CONFIGS[name] | {"vocab_size": 4096})) as model:
        with model.engine.open_uncached_sequence(len(rows)) as sequence:
            sequence.append_prompt([edgeinfer.Embeddings(rows)])
            short = model.engine.forward(sequence, output_count=1, top_k=2)["logits"][0]
        exact = model.forward(rows).logits[-1]
    assert (short != exact).any()
    np.testing.assert_array_equal(np.sort(short)[-2:], np.sort(exact)[-2:])


@pytest.mark.parametrize(
    ("config", "change", "error"),
    [
        (QWEN, {"rotary_pct": 0.5}, UnsupportedError),
        (QWEN, {"use_cache_quantization": True}, UnsupportedError),
        (QWEN, {"seq_length": 1}, CheckpointError),
        (CHATGLM, {"rmsnorm": False}, UnsupportedError),
        (CHATGLM, {"multi_query_attention": False}, UnsupportedError),
        (CHATGLM, {"apply_residual_connection_post_layernorm": True}, UnsupportedError),
        (CHATGLM, {"pre_seq_len": 128}, UnsupportedError),
        (CHATGLM, {"quantization_bit": 4}, UnsupportedError),
        (CHATGLM, {"rope_ratio": 16}, UnsupportedError),
        (CHATGLM, {"ffn_hidden_size": 10**9}, CheckpointError),
        (OLD_PHI, {"n_layer": 10**6}, CheckpointError),
        (tiny.PHI, {"qk_layernorm": True}, UnsupportedError),
        (tiny.PHI, {"hidden_act": "relu"}, UnsupportedError),
        (tiny.PHI, {"partial_rotary_factor": 1e308}, CheckpointError),
        (tiny.PHI3, {"rope_scaling": tiny.LONGROPE | {"long_factor": [1]}}, CheckpointError),
        (tiny.PHI3, {"rope_scaling": tiny.LONGROPE | {"long_mscale": 1.2}}, UnsupportedError),
        (tiny.GEMMA, {"hidden_activation": "relu"}, UnsupportedError),
        (tiny.GEMMA2, {"final_logit_softcapping": -1}, CheckpointError),
        (tiny.GEMMA2, {"layer_types": ["full_attention"]}, CheckpointError),
        (tiny.GEMMA3, {"use_bidirectional_attention": True}, UnsupportedError),
        (tiny.GEMMA3, {"attn_logit_softcapping": 50}, UnsupportedError),
        (tiny.QWEN3, {"rms_norm_eps": -1}, CheckpointError),
        (tiny.QWEN3_5, {"attn_output_gate": False}, UnsupportedError),
        (tiny.QWEN3_5, {"layer_types": ["sliding_attention"] * 2}, CheckpointError),
        (tiny.QWEN3_5, {"linear_num_key_heads": 3}, CheckpointError),
        (tiny.QWEN3_5, {"linear_conv_kernel_dim": 10**6}, CheckpointError),
    ],
)
def test_unsupported_setting_is_named_in_the_error(config, change, error, tmp_path):
    directory = tiny.write_checkpoint(tmp_path, config | change, {"unused": np.zeros(1)}, tokenizer=False)
    with pytest.raises(error, match=next(iter(change))):
        edgeinfer.load(directory)
