"""`edgeinfer.verify`: passes correct models, and locates injected faults."""

import json
import tracemalloc

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import example, given, settings
from hypothesis import strategies as st

import edgeinfer
from edgeinfer import _core
from edgeinfer.entrypoints.cli import main
from edgeinfer.ir import reference
from edgeinfer.weights import PRECISIONS
from support import tiny
from support.equivalent_models import QWEN2, write_as_qwen
from support.fault_injection import first_fault, miscompile

IDS = tiny.make_prompt_ids(45)


@pytest.fixture(scope="module", params=PRECISIONS)
def model(request, tiny_llama):
    with edgeinfer.load(tiny_llama, weights=request.param) as loaded:
        yield loaded


def corrupt_row(model, name, row):
    """Replaces one row of a loaded matrix with noise of the same magnitude."""
    matrices = model.engine.runner.weights.get_host_matrices(model.checkpoint)
    ((weight, matrix),) = (item for item in matrices.items() if item[0].name == name)
    noise = tiny.make_random_array("fault", 1, weight.k) * weight.tensor.read(row, row + 1).astype(np.float32).std()
    if model.engine.precision == "float":
        matrix.set_rows(row, noise.astype(weight.tensor.dtype).view(np.uint8))
    else:
        source = _core.Format.float32
        smoothing_scales = np.array(matrix.smoothing_scales, np.float32)
        parts = model.engine.runtime.cpu.kernels.quantize(
            noise.view(np.uint8), source, matrix.format, smoothing_scales, None
        )
        matrix.set_rows(row, *parts)


@pytest.mark.parametrize("weights", PRECISIONS)
@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_correct_models_pass(name, weights, tmp_path):
    report = edgeinfer.verify(IDS, tiny.write_checkpoint(tmp_path, tiny.CONFIGS[name]), weights=weights)
    assert (report.ok, report.faults, report.remarks, report.reference) == (True, [], [], "checkpoint")


def test_length_dependent_rope_passes(tmp_path):
    directory = write_as_qwen(tmp_path, tiny.make_tensors(QWEN2), seq_length=16)
    assert edgeinfer.verify(IDS, directory, weights="float").faults == []


def test_every_kernel_set_passes(tiny_qwen2, selected_isa, kernels):
    report = edgeinfer.verify(model=tiny_qwen2, weights="int4")
    assert report.ok and report.kernels == kernels.name


@settings(max_examples=15)
@given(rows=st.sampled_from([1, 2, 8, 9, 33, 300]), exponent=st.integers(-3, 3), outlier=st.sampled_from([1, 1000]))
@example(rows=33, exponent=2, outlier=1)
def test_embeddings_of_any_length_and_scale_pass(model, rows, exponent, outlier):
    embeddings = tiny.make_random_array("rows", rows, tiny.HIDDEN_SIZE) * 10.0**exponent
    embeddings[rows // 2 :, 5] *= outlier
    report = edgeinfer.verify(embeddings, model)
    assert report.faults == []
    assert [(agreement.stage, agreement.rows) for agreement in report.logits] == [
        ("prefill", min(rows, 32)),
        ("decode", min(rows, 8)),
    ]


def test_reported_metrics_match_the_forward_pass(model):
    decoder = model.engine.decoder
    rows = model.embed(IDS).rows
    expected = reference.run(decoder.program, decoder.build_prompt_inputs(rows))
    expected_logits, hidden = expected["logits"], expected["hidden_states"]
    actual = model.forward(IDS)
    p, q = (np.exp(logits[-32:], dtype=np.float64) for logits in (expected_logits, actual.logits))
    p, q = (weights / weights.sum(axis=1, keepdims=True) for weights in (p, q))
    report = edgeinfer.verify(IDS, model)
    assert report.logits[0].same_top_token == (p.argmax(axis=1) == q.argmax(axis=1)).sum()
    assert report.logits[0].mean_kl == pytest.approx((p * np.log(p / q)).sum(axis=1).mean(), rel=0.01, abs=1e-10)
    drifts = {layer.name: layer.drift for layer in report.layers}
    assert list(drifts) == ["model.layers.0", "model.layers.1", "model.norm", "lm_head"]
    drift = np.median(np.linalg.norm(actual.hidden - hidden, axis=1) / np.linalg.norm(hidden, axis=1))
    assert drifts["model.norm"] == pytest.approx(drift, rel=0.1)


@pytest.mark.parametrize("weights", PRECISIONS)
@pytest.mark.parametrize("label", ["model.layers.0.self_attn.v_proj", "model.layers.1.mlp.down_proj", "lm_head"])
def test_a_corrupted_weight_row_is_detected(label, weights, tiny_llama):
    with edgeinfer.load(tiny_llama, weights=weights) as model:
        corrupt_row(model, f"{label}.weight", 17)
        report = edgeinfer.verify(IDS, model)
    assert first_fault(report).op == f"Linear({label})" and len(report.faults) == 1
    assert weights == "float" or report.faults[0].reason.startswith("row 17 of")


def test_a_corrupted_embedding_table_row_is_detected(tiny_llama):
    with edgeinfer.load(tiny_llama, weights="int4") as model:
        corrupt_row(model, "model.embed_tokens.weight", 300)
        assert first_fault(edgeinfer.verify(IDS, model)).reason.startswith("row 300 of model.embed_tokens.weight")


@pytest.mark.parametrize("weights", PRECISIONS)
@pytest.mark.parametrize(
    ("label", "change"),
    [
        ("model.layers.1.input_layernorm", lambda op: {"gain": op.gain * np.float32(1.001)}),
        ("model.layers.0.self_attn", lambda op: {"scale": op.scale * 1.1}),
        ("model.layers.1.self_attn", lambda op: {"soft_cap": 2.0}),
        ("model.layers.1.self_attn.k_proj.rope", lambda op: {"cos": op.sin, "sin": op.cos}),
        ("model.layers.0.self_attn.q_proj", lambda op: {"bias": None}),
        ("model.layers.1.mlp.gate_proj.silu", lambda op: {"function": "gelu_tanh"}),
    ],
)
def test_only_the_miscompiled_op_is_reported(label, change, weights, tiny_qwen2, monkeypatch):
    miscompile(monkeypatch, label, change)
    report = edgeinfer.verify(IDS, tiny_qwen2, weights=weights)
    fault = first_fault(report)
    assert fault.op.endswith(f"({label})") and fault.layer == label[: len("model.layers.0")]
    assert len(report.faults) == 1


@pytest.mark.parametrize(
    ("stage", "is_faulty"),
    [
        ("prefill", lambda rows, top: rows == 32),
        ("decode", lambda rows, top: rows == 1),
        ("decode", lambda rows, top: top > 0),
    ],
)
def test_a_fault_in_fused_steps_only_is_detected(stage, is_faulty, model, monkeypatch):
    execute_batch = model.engine.runner.execute_batch

    def execute_faulty_batch(batch, top_k):
        output = execute_batch(batch, top_k)
        if is_faulty(batch[0].token_count, top_k):
            output.outputs["logits"] *= -2
        return output

    monkeypatch.setattr(model.engine.runner, "execute_batch", execute_faulty_batch)
    report = edgeinfer.verify(IDS, model)
    assert first_fault(report).layer == stage and len(report.faults) == 1


def test_accumulated_rounding_reports_the_first_layer_over_the_drift_limit(tmp_path):
    config = tiny.LLAMA | {"num_hidden_layers": 6}
    factors = {"q_proj": 64, "o_proj": 16}  # attention is so peaked that rounding selects another key
    tensors = {name: values * factors.get(name.split(".")[-2], 1) for name, values in tiny.make_tensors(config).items()}
    report = edgeinfer.verify(IDS, tiny.write_checkpoint(tmp_path, config, tensors), weights="int4")
    fault = first_fault(report)
    drifted_layers = [layer.name for layer in report.layers if layer.drift > 0.8]
    assert fault.layer == drifted_layers[0] != "model.layers.0" and "accumulates" in fault.reason


def test_a_packed_model_is_checked_against_its_own_weights(tiny_qwen2, tmp_path, monkeypatch):
    directory = edgeinfer.pack(tiny_qwen2, tmp_path / "packed", weights="int4")
    report = edgeinfer.verify(IDS, directory)
    assert report.ok and report.reference == "dequantised" and "dequantized" in str(report)
    assert report.layers[-1].drift < edgeinfer.verify(IDS, tiny_qwen2, weights="int4").layers[-1].drift / 4
    miscompile(monkeypatch, "model.layers.1.mlp.down_proj", lambda op: {"bias": np.full(op.width, 0.2, np.float32)})
    assert first_fault(edgeinfer.verify(IDS, directory)).op == "Linear(model.layers.1.mlp.down_proj)"


def test_the_first_op_to_produce_nan_is_reported(tmp_path):
    tensors = tiny.make_tensors(tiny.LLAMA)
    tensors["model.layers.1.mlp.up_proj.weight"][3, 4] = np.nan
    with edgeinfer.load(tiny.write_checkpoint(tmp_path, tiny.LLAMA, tensors), weights="float") as model:
        with pytest.raises(edgeinfer.NumericError):
            model.forward(IDS)
        fault = first_fault(edgeinfer.verify(IDS, model))
    assert fault.op == "Linear(model.layers.1.mlp.up_proj)" and "as the float reference does" in fault.reason


def test_an_overflow_is_reported_at_every_precision(tmp_path, model):
    tensors = tiny.make_tensors(tiny.LLAMA)
    tensors["model.layers.1.post_attention_layernorm.weight"] *= 1e25
    directory = tiny.write_checkpoint(tmp_path, tiny.LLAMA, tensors)
    fault = first_fault(edgeinfer.verify(IDS, directory, weights=model.engine.precision))
    assert fault.op == "Activate(model.layers.1.mlp.gate_proj.silu)" and "NaN or infinity" in fault.reason


def replace_rows(rows, index, values):
    rows = rows.copy()
    rows[index] = values
    return rows


@pytest.mark.parametrize(
    ("transform", "remark"),
    [
        (lambda rows: rows.astype(np.float16), None),
        (
            lambda rows: replace_rows(
                rows, slice(4, 40), 60 * rows.std() * tiny.make_random_array("image", 36, tiny.HIDDEN_SIZE)
            ),
            None,
        ),
        (lambda rows: rows * 8, "rows are this model's token embeddings times 8; they were scaled twice"),
        (lambda rows: rows / 4, "times 0.25; they were scaled down"),
        (
            lambda rows: rows.std() * tiny.make_random_array("another model", *rows.shape),
            "no row is a token of this model",
        ),
        (lambda rows: rows * 0, "the embeddings are all zeros"),
        (
            lambda rows: replace_rows(rows, slice(40, None), 0),
            "5 of 45 embedding rows, starting at row 40, are all zeros",
        ),
        (lambda rows: replace_rows(rows, slice(None), rows[3]), "every row is the same"),
        (lambda rows: replace_rows(rows, 7, 3e38), "1 of 45 embedding rows, starting at row 7, reach an RMS of 3e+38"),
        (lambda rows: rows.T.reshape(rows.shape), "transposed"),
        (lambda rows: np.resize(rows, (tiny.HIDDEN_SIZE, tiny.HIDDEN_SIZE)).T, "transposed"),
    ],
)
def test_embedding_defects_are_reported_as_remarks(transform, remark, model):
    report = edgeinfer.verify(transform(model.embed(IDS).rows), model)
    assert len(report.remarks) == (remark is not None)
    assert remark is None or (remark in report.remarks[0] and report.remarks[0] in str(report))


def test_embeddings_from_a_fine_tuned_model_are_reported(tiny_qwen2):
    with edgeinfer.load(tiny_qwen2, weights="int4") as model:  # tied, so its table has 8 bits
        rows = edgeinfer.embed(IDS, tiny_qwen2).rows
        assert edgeinfer.verify(rows, model).remarks == []
        rows[3:] += (
            rows.std() / 10 * tiny.make_random_array("tuning", *rows[3:].shape)
        )  # fine-tuning leaves some tokens unchanged
        (remark,) = edgeinfer.verify(rows, model).remarks
    assert "another model" in remark


def test_embeddings_of_the_wrong_shape_are_rejected(model):
    with pytest.raises(edgeinfer.InputError, match="transposed"):
        edgeinfer.verify(model.embed(IDS).rows.T, model)
    with pytest.raises(edgeinfer.InputError, match="width of 96"):
        edgeinfer.verify(np.ones((5, 97)), model)


def test_peak_memory_is_independent_of_the_layer_count(tmp_path):
    def measure_peak_bytes(layers):
        with edgeinfer.load(
            tiny.write_checkpoint(tmp_path / str(layers), tiny.LLAMA | {"num_hidden_layers": layers})
        ) as model:
            tracemalloc.start()
            edgeinfer.verify(tiny.make_prompt_ids(200), model)
            try:
                return tracemalloc.get_traced_memory()[1]
            finally:
                tracemalloc.stop()

    assert measure_peak_bytes(12) < 1.2 * measure_peak_bytes(2)


def test_the_command_prints_the_report_and_sets_the_exit_code(tmp_path, monkeypatch):
    directory = tiny.write_checkpoint(tmp_path / "model", tiny.LLAMA, tokenizer=False)
    command = ["verify", f"--model={directory}", "--weights=int4"]
    passed = CliRunner().invoke(main, command)
    assert passed.exit_code == 0 and passed.stdout == f"{edgeinfer.verify(model=directory, weights='int4')}\n"

    np.save(tmp_path / "rows.npy", tiny.make_random_array("rows", 1, 7, tiny.HIDDEN_SIZE))
    miscompile(monkeypatch, "model.norm", lambda op: {"gain": -op.gain})
    failed = CliRunner().invoke(main, [*command, f"--embeds={tmp_path / 'rows.npy'}", "--json"])
    report = json.loads(failed.stdout)
    assert (failed.exit_code, report["ok"], report["rows"], report["faults"][0]["layer"]) == (1, False, 7, "model.norm")
