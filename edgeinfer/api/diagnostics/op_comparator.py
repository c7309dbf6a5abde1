"""Runs a program one op at a time on the executor and on the float reference, and compares the results.

Each op is tested on the reference's inputs and with the executor's own weights, so that neither earlier ops nor weight
quantization add to its error. Its error limit is measured: the reference runs again on inputs that are perturbed as
much as the executor may round them, and the limit is a small multiple of the change in its output.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from edgeinfer.api.diagnostics.metrics import center_logits, compute_relative_errors
from edgeinfer.api.diagnostics.rounding import estimate_attention_input_error, estimate_matmul_input_error
from edgeinfer.api.diagnostics.weight_checker import WeightChecker
from edgeinfer.backends.base import Device, DeviceWeights, KVCacheDtype, run_once
from edgeinfer.inputs.embedding_checks import compute_rms
from edgeinfer.ir import reference
from edgeinfer.ir.program import Attention, Floats, Linear, Op, Program, SpanAttention

# Logits are computed for only this many final tokens, since those of a whole prompt could be larger than the model.
SCORED_TOKEN_COUNT = 32

# The rounding error of an op's inputs, relative to their RMS.
_FLOAT_NOISE = 2**-20
# An integer KV cache's step is 1 / 4095 or 1 / 127 of a head's largest value (docs/formats.md), so its error has this
# order of magnitude.
_KV_CACHE_NOISE = {"float32": _FLOAT_NOISE, "int16": 2**-11, "int8": 2**-8}
# An op's error limit is this multiple of the perturbation's effect.
_TOLERANCE_FACTOR = 10
_QUANTIZED_TOLERANCE_FACTOR = 5  # such an op rounds only its input, so the perturbation predicts its error closely

Activations = dict[Op, Floats]


@dataclass(frozen=True)
class OpComparison:
    op: Op
    error: float  # the relative error of this op alone, in its worst row
    limit: float
    drift: float  # the executor's accumulated relative error after this op, in the median row
    fault: str | None


class OpComparator:
    """Iterates over a program's ops. It keeps the live activations of both the reference and the executor."""

    def __init__(
        self,
        device: Device,
        program: Program,
        device_weights: DeviceWeights,
        inputs: Mapping[str, Floats],
        weight_checker: WeightChecker,
        *,
        kv_cache_dtype: KVCacheDtype,
    ) -> None:
        self.program = program
        self._device = device
        self._device_weights = device_weights
        self._weight_checker = weight_checker
        self._kv_cache_dtype = kv_cache_dtype
        self._random = np.random.default_rng(0)
        self.reference_values: Activations = program.bind_inputs(inputs)
        self.executor_values = dict(self.reference_values)
        self.is_finite = True

    def __iter__(self) -> Iterator[OpComparison]:
        """Stops early, with a fault, at the first output that is not finite."""
        for subprogram, dead_values in self.program.split(range(len(self.program.ops))):
            (op,) = subprogram.ops
            if _is_lm_head(op):  # no later op mixes tokens
                for values in (self.reference_values, self.executor_values):
                    values.update({value: rows[-SCORED_TOKEN_COUNT:] for value, rows in values.items()})
            with np.errstate(all="ignore"):
                comparison = self._compare_op(op, Program(subprogram.inputs, [op], {"output": op}))
            yield comparison
            if not self.is_finite:
                return
            for value in dead_values:
                del self.reference_values[value]
                del self.executor_values[value]

    def _compare_op(self, op: Op, single_op_program: Program) -> OpComparison:
        checker = self._weight_checker
        inputs = {value: self.reference_values[value] for value in single_op_program.inputs.values()}
        actual = self._run_on_executor(single_op_program, self.reference_values)
        accumulated = self._run_on_executor(single_op_program, self.executor_values)
        expected, perturbed = self._evaluate_reference(op, inputs)
        exact = expected
        if isinstance(op, Linear) and checker.has_unquantized_weight(op.weight):
            exact = reference.evaluate(op, inputs)
        self.reference_values[op] = exact
        self.executor_values[op] = accumulated
        self.is_finite = all(np.isfinite(rows).all() for rows in (exact, actual, accumulated))

        margin = (
            _QUANTIZED_TOLERANCE_FACTOR
            if isinstance(op, Linear) and checker.is_quantized(op.weight)
            else _TOLERANCE_FACTOR
        )
        error, limit = _compute_error_and_limit(margin, actual, expected, perturbed)
        if _is_lm_head(op) and error <= limit:
            error, limit = _compute_error_and_limit(margin, *map(center_logits, (actual, expected, perturbed)))
        fault = None
        if isinstance(op, Linear) and op.weight in checker.faults:
            fault = checker.faults[op.weight]
        elif not self.is_finite:
            fault = _describe_overflow(inputs, exact)
        elif error > limit:
            fault = (
                f"its error on the reference's inputs is {error:.2g}, and rounding explains at most {limit:.2g}; "
                "try EDGEINFER_ISA=generic, and report this"
            )
        drift = float(np.median(compute_relative_errors(accumulated, exact)))
        return OpComparison(op, error, limit, drift, fault)

    def _run_on_executor(self, program: Program, values: Activations) -> Floats:
        inputs = {name: values[value] for name, value in program.inputs.items()}
        return run_once(self._device, program, self._device_weights, inputs, self._kv_cache_dtype)["output"]

    def _evaluate_reference(self, op: Op, inputs: Activations) -> list[Floats]:
        """Returns the reference's outputs for `inputs` and for perturbed inputs, using the executor's weights."""
        read_rows = self._weight_checker.read_rows
        perturbed = {value: self._perturb_input(op, value, rows) for value, rows in inputs.items()}
        if not isinstance(op, Linear):
            return [reference.evaluate(op, values, read_rows) for values in (inputs, perturbed)]
        # One batch, so that the weights are read once.
        batched = {value: np.concatenate([inputs[value], perturbed[value]]) for value in inputs}
        return np.split(reference.evaluate(op, batched, read_rows), 2)

    def _perturb_input(self, op: Op, operand: Op, rows: Floats) -> Floats:
        if isinstance(op, SpanAttention) and operand is op.spans:
            return rows
        checker = self._weight_checker
        relative_noise = _KV_CACHE_NOISE[self._kv_cache_dtype] if isinstance(op, Attention) else _FLOAT_NOISE
        deviations = (relative_noise * compute_rms(rows)).astype(np.float32)[:, None]
        if isinstance(op, Linear) and operand is op.x and checker.is_quantized(op.weight):
            deviations = deviations + estimate_matmul_input_error(rows, checker.get_smoothing_scales(op.weight))
        elif isinstance(op, SpanAttention) and self._kv_cache_dtype != "float32":
            deviations = deviations + estimate_attention_input_error(op, operand, rows)
        return rows + deviations * self._random.standard_normal(rows.shape, np.float32)


def _is_lm_head(op: Op) -> bool:
    return isinstance(op, Linear) and op.weight.role == "vocabulary"


def _compute_error_and_limit(margin: float, actual: Floats, expected: Floats, perturbed: Floats) -> tuple[float, float]:
    """Returns the relative error of the worst row, and its limit."""
    error = float(compute_relative_errors(actual, expected).max())
    perturbation_effect = float(compute_relative_errors(perturbed, expected).max())
    return error, max(margin * perturbation_effect, _TOLERANCE_FACTOR * _FLOAT_NOISE)


def _describe_overflow(inputs: Activations, reference_output: Floats) -> str:
    max_magnitude = max(float(np.abs(rows).max()) for rows in inputs.values())
    symptom = f"it produces NaN or infinity on inputs of up to {max_magnitude:.3g}"
    if np.isfinite(reference_output).all():
        return f'{symptom}, and the float reference does not; check the embeddings\' scale, or use weights="float"'
    return f"{symptom}, as the float reference does; check the embeddings' scale, or download the checkpoint again"
