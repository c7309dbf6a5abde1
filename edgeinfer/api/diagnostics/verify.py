"""`verify`: runs a prompt on the executor and on the float reference, and reports where they diverge."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from itertools import accumulate, groupby, pairwise
from typing import Any

import numpy as np

from edgeinfer._core import Format
from edgeinfer.api.diagnostics.metrics import center_logits, compute_kl_divergences, compute_relative_errors
from edgeinfer.api.diagnostics.op_comparator import SCORED_TOKEN_COUNT, OpComparator, OpComparison
from edgeinfer.api.diagnostics.verify_report import Agreement, Fault, Layer, Verification
from edgeinfer.api.diagnostics.weight_checker import WeightChecker
from edgeinfer.api.loading import Source, create_validator, load_model
from edgeinfer.api.model import Model
from edgeinfer.api.shortcuts import split_options
from edgeinfer.backends.base import select_kv_cache_dtype
from edgeinfer.common.errors import NumericError
from edgeinfer.common.interrupts import allow_signals, signal_safe
from edgeinfer.common.options import PROMPT_OPTIONS, Options, validate_options
from edgeinfer.common.progress import create_progress_bar
from edgeinfer.embeddings import Embeddings, Span
from edgeinfer.engine import Engine
from edgeinfer.engine.encoder_runner import ProgramRunner
from edgeinfer.inputs.embedding_checks import describe_defects
from edgeinfer.inputs.placeholders import ImagePlaceholder
from edgeinfer.inputs.prepared import materialize_prompt
from edgeinfer.inputs.prompt import Prompt, encode_parts, validate_prompt
from edgeinfer.ir.program import Floats, Program
from edgeinfer.media.images import RawImage
from edgeinfer.models.registry import has_encoder
from edgeinfer.weights import calibration_image
from edgeinfer.weights.loader import get_host_matrices

_DEFAULT_PROMPT = (
    "A train leaves at 9:40 and the trip takes 95 minutes. When does it arrive? Explain each step briefly."
)
_DECODE_STEP_COUNT = 8
_TILE_PIXELS = 512 * 512
_INT8_ROUNDING_ERROR = 0.008  # relative, for a rotated row whose largest value is about 3.5 standard deviations
# Beyond this drift of a layer, output quality suffers even if every op is correct. Unrelated rows are 1.4 apart.
_DRIFT_LIMITS = {"float": 0.01, "int8": 0.25, "int4": 0.8}


class _NotFiniteError(Exception):
    """Ends verification after the report has recorded the op that produced NaN or infinity."""


@signal_safe
def verify(prompt: Prompt | None = None, model: Model | Source | None = None, **options: Any) -> Verification:
    """Checks a model or a source on `prompt`, or on a short built-in one. Takes the options of `load` and `embed`.

    The image encoder is checked on the prompt's first image or, without a prompt, on a built-in image.
    """
    load_options, options = split_options(model, options, PROMPT_OPTIONS)
    prompt_options = Options(**validate_options(options, PROMPT_OPTIONS))
    validate = None if prompt is None else create_validator(prompt, options, generates=False)
    with nullcontext(model) if isinstance(model, Model) else load_model(model, load_options, validate) as loaded:
        return _verify_model(loaded, prompt, prompt_options)


def _verify_model(model: Model, prompt: Prompt | None, options: Options) -> Verification:
    engine = model.engine
    engine.require_open()
    parts = validate_prompt(_make_default_prompt(model) if prompt is None else prompt, options, engine.info, engine)
    reference = "dequantised" if model.checkpoint.packed else "checkpoint"
    report = Verification(
        engine.device.name, engine.runtime.cpu.kernels.name, engine.precision, reference, sum(map(len, parts))
    )
    images = [part.image for part in parts if isinstance(part, ImagePlaceholder)]
    raw_images = [image for image in images if isinstance(image, RawImage)]
    has_user_embeddings = len(raw_images) < len(images) or any(isinstance(part, Embeddings) for part in parts)
    if prompt is None and has_encoder(model.checkpoint):
        raw_images = [calibration_image.make_calibration_image()]
    with suppress(_NotFiniteError):
        if raw_images:
            _check_image_encoder(model, raw_images[0], report)
        embeddings = materialize_prompt(encode_parts(parts, options, engine.info, engine), engine)
        if has_user_embeddings:
            is_int4 = engine.runner.weights.formats.get(engine.decoder.embedding_table) == Format.int4
            report.remarks = describe_defects(embeddings, engine.info, engine, is_int4=is_int4)
        _check_decoder(model, embeddings, report)
    report.ok = not report.faults
    return report


@contextmanager
def _lock_engine(engine: Engine) -> Iterator[None]:
    """Grants use of the device and its weights, between the steps of other threads that share the model."""
    with engine.runtime.lock, allow_signals():
        engine.require_open()
        yield


def _make_default_prompt(model: Model) -> list[int]:
    info = model.engine.info
    if info.tokenizer is None:
        ids = [index * info.vocab_size // SCORED_TOKEN_COUNT for index in range(SCORED_TOKEN_COUNT)]
    else:
        ids = model.tokenize(_DEFAULT_PROMPT)
    return ids[: info.context_length]


def _check_decoder(model: Model, embeddings: Embeddings, report: Verification) -> None:
    engine = model.engine
    program = engine.decoder.program
    with _lock_engine(engine):
        weights = engine.runner.weights
        matrices = weights.get_host_matrices(model.checkpoint)
        checker = WeightChecker(engine.runtime.cpu.kernels, matrices)
        for table in matrices.keys() - program.weights:  # embedding tables, which no op reads
            checker.check_weight(table)
    report.faults += [Fault(table.name, table.name, reason) for table, reason in checker.faults.items()]

    rope_inputs = engine.decoder.compute_rope_inputs(Span(0, embeddings).get_positions(), len(embeddings))
    inputs = engine.decoder.build_inputs(embeddings.rows, rope_inputs, embeddings.extras)
    comparator = OpComparator(
        engine.device, program, weights.device_weights, inputs, checker, kv_cache_dtype=engine.kv_cache_dtype
    )
    drift_limit = _DRIFT_LIMITS[engine.precision]
    if engine.kv_cache_dtype == "int8":
        drift_limit = max(drift_limit, _DRIFT_LIMITS["int8"])
    _record_comparisons(engine, comparator, drift_limit, report)
    reference_logits = comparator.reference_values[program.outputs["logits"]]
    unfused_logits = comparator.executor_values[program.outputs["logits"]]
    for logits in (reference_logits, unfused_logits):
        engine.decoder.apply_logit_cap(logits)
    _check_logits(engine, embeddings, reference_logits, unfused_logits, report)


def _check_image_encoder(model: Model, image: RawImage, report: Verification) -> None:
    """Uses one small tile, since the reference materializes the full attention matrix of each head."""
    engine = model.engine
    encoder_runner = engine.encoder_runner
    weights, device_weights = encoder_runner.load()
    run_fused = _lock_engine(engine)(ProgramRunner(engine.device, device_weights, weights.precision))
    with _lock_engine(engine):
        checker = WeightChecker(
            engine.runtime.cpu.kernels, get_host_matrices(device_weights) or weights.load(model.checkpoint)
        )
    drift_limit = _DRIFT_LIMITS[weights.precision]
    kv_cache_dtype = select_kv_cache_dtype(weights.precision)

    def run_and_compare(
        program: Program, inputs: Mapping[str, Floats], output_count: int | None = None
    ) -> Mapping[str, Floats]:
        comparator = OpComparator(
            engine.device, program, device_weights, inputs, checker, kv_cache_dtype=kv_cache_dtype
        )
        _record_comparisons(engine, comparator, drift_limit, report)
        first_row = -(output_count or 0)
        reference_outputs = {name: comparator.reference_values[op][first_row:] for name, op in program.outputs.items()}
        try:
            fused_outputs = run_fused(program, inputs, output_count)
        except NumericError:
            report.faults.append(_make_step_fault("vision", "it produces NaN or infinity"))
            raise _NotFiniteError from None
        for name, expected in reference_outputs.items():
            unfused = comparator.executor_values[program.outputs[name]][first_row:]
            error = compute_relative_errors(fused_outputs[name], unfused).max()
            if error > 3 * compute_relative_errors(unfused, expected).max() + 1e-4:
                report.faults.append(_make_step_fault("vision", f"its output has an error of {error:.2g}"))
        return reference_outputs

    vision_model = engine.info.vision_model
    assert vision_model is not None
    tile = vision_model.make_single_tile(image, _TILE_PIXELS)
    expected_features = encoder_runner.encoder.encode(tile, run_and_compare).rows
    actual_features = encoder_runner.encoder.encode(tile, run_fused).rows
    report.image_drift = float(np.median(compute_relative_errors(actual_features, expected_features)))
    if not report.faults and report.image_drift > drift_limit:
        report.faults.append(_make_drift_fault("vision", report.image_drift, drift_limit))


def _iterate_with_lock(engine: Engine, comparator: OpComparator) -> Iterator[OpComparison]:
    """Takes the engine's lock for one op at a time."""
    comparisons = iter(comparator)
    while True:
        with _lock_engine(engine):
            comparison = next(comparisons, None)
        if comparison is None:
            return
        yield comparison


def _record_comparisons(engine: Engine, comparator: OpComparator, drift_limit: float, report: Verification) -> None:
    op_count = len(comparator.program.ops)
    comparisons = list(create_progress_bar(_iterate_with_lock(engine, comparator), "Verifying", op_count, unit=" ops"))
    for comparison in comparisons:
        if comparison.fault:
            report.faults.append(Fault(_get_layer_name(comparison), repr(comparison.op), comparison.fault))
    for name, group in groupby(comparisons, _get_layer_name):
        layer_comparisons = list(group)
        worst = max(layer_comparisons, key=lambda comparison: comparison.error / comparison.limit)
        drift = layer_comparisons[-1].drift
        report.layers.append(Layer(name, drift, repr(worst.op), worst.error, worst.limit))
        if not report.faults and drift > drift_limit:
            report.faults.append(_make_drift_fault(name, drift, drift_limit))
    if not comparator.is_finite:
        raise _NotFiniteError


def _make_drift_fault(layer: str, drift: float, limit: float) -> Fault:
    reason = f"each op is correct, but rounding accumulates to a drift of {drift:.2g}, above the limit of {limit}"
    return Fault(layer, layer, f"{reason}; check the embeddings, or use higher-precision weights")


def _make_step_fault(stage: str, symptom: str) -> Fault:
    reason = f"{symptom}, unlike the same ops run unfused; try EDGEINFER_ISA=generic and threads=1, and report this"
    return Fault(stage, f"the whole {stage} step", reason)


def _get_layer_name(comparison: OpComparison) -> str:
    """Returns the op's label up to its first number, such as model.layers.3."""
    match = re.match(r".*?\.\d+\b", comparison.op.label)
    return match[0] if match else comparison.op.label


def _check_logits(
    engine: Engine, embeddings: Embeddings, reference_logits: Floats, unfused_logits: Floats, report: Verification
) -> None:
    """Checks that op fusion and chunking the prompt into steps change only the rounding of the logits."""
    # Weight quantization to int4 causes five sixths of the error against the reference, and is the same in both runs.
    activation_fraction = 1 / 6 if (engine.precision, report.reference) == ("int4", "checkpoint") else 1
    unfused_error = _compute_logit_error(unfused_logits, reference_logits)
    # If the layers add little to large embeddings, the remaining error is the int8 rounding in the LM head.
    activation_error = max(activation_fraction * unfused_error, min(unfused_error, _INT8_ROUNDING_ERROR))
    limit = min(3 * activation_error, 0.25) + 1e-4

    for stage, run_stage in (("prefill", _run_prefill), ("decode", _run_decode)):
        try:
            logits = run_stage(engine, embeddings)
        except NumericError:
            report.faults.append(_make_step_fault(stage, "it produces NaN or infinity"))
            continue
        expected = reference_logits[-len(logits) :]
        same_top_token = int((logits.argmax(axis=1) == expected.argmax(axis=1)).sum())
        mean_kl = float(compute_kl_divergences(logits, expected).mean())
        report.logits.append(Agreement(stage, len(logits), same_top_token, mean_kl))
        error = _compute_logit_error(logits, unfused_logits[-len(logits) :])
        if error > limit:
            report.faults.append(_make_step_fault(stage, f"its logits have an error of {error:.2g}"))
        elif stage == "decode":
            pruned_logits = _run_decode(engine, embeddings, top_k=1)
            if not np.allclose(pruned_logits.max(axis=1), logits.max(axis=1), rtol=1e-4):
                report.faults.append(_make_step_fault(stage, "its top-k pruning misses the top token"))


def _compute_logit_error(actual: Floats, expected: Floats) -> float:
    return float(compute_relative_errors(center_logits(actual), center_logits(expected)).max())


def _run_prefill(engine: Engine, embeddings: Embeddings) -> Floats:
    return _run_steps(engine, embeddings, [min(len(embeddings), SCORED_TOKEN_COUNT)], 0)


def _run_decode(engine: Engine, embeddings: Embeddings, top_k: int = 0) -> Floats:
    return _run_steps(engine, embeddings, [1] * min(len(embeddings), _DECODE_STEP_COUNT), top_k)


def _run_steps(engine: Engine, embeddings: Embeddings, step_sizes: list[int], top_k: int) -> Floats:
    """Returns the logits of the final tokens, which run in steps of `step_sizes` after all the earlier tokens."""
    first_scored = len(embeddings) - sum(step_sizes)
    base_position = 0
    logits = []
    with engine.open_uncached_sequence(rope_length=len(embeddings)) as sequence:  # the reference had the whole prompt
        for start, stop in pairwise(sorted({0, *accumulate(step_sizes, initial=first_scored)})):
            span = Span(0, embeddings).slice_tokens(start, stop)
            # A sequence takes positions relative to the end of the previously appended embeddings.
            positions = None if embeddings.positions is None else span.get_positions() - np.int32(base_position)
            segment = Embeddings.wrap_unchecked(span.rows.rows, span.rows.ids, positions, span.rows.extras)
            with engine.runtime.lock:
                sequence.append_prompt([segment], is_new_prompt=False)
            output_count = stop - start if start >= first_scored else 0
            logits.append(engine.forward(sequence, output_count, top_k)["logits"])
            base_position = span.end
    return np.concatenate(logits)
