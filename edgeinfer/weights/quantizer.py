"""Quantizes a model during one forward pass over a built-in text, one group of matrices at a time.

Each group's smoothing scales come from its activations in that pass, so the user supplies no calibration data.
"""

from collections.abc import Callable, Mapping, Sequence
from importlib import resources
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgeinfer.backends.base import Matrices, run_once
from edgeinfer.backends.cpu import CpuDevice
from edgeinfer.checkpoint import Tokenizer
from edgeinfer.common.errors import Error
from edgeinfer.ir.program import Floats, Linear, Op, Program, Weight
from edgeinfer.models.builder import require_finite
from edgeinfer.weights.row_chunks import QUANTIZED_FORMATS, Workers, get_chunk_starts, get_float_format

# The pass costs as much as a prompt of this length. More tokens gain nothing at int8, and a few percent at int4.
CALIBRATION_TOKEN_COUNTS = {"int8": 160, "int4": 512}
# Most neurons are rarely active, so a short text underestimates some. As a prior, each column is assumed to have seen
# this many more tokens of the median magnitude.
_PRIOR_TOKEN_COUNT = 32

# Receives a quantized matrix's tensors as they are produced: the weight, the tensor's suffix, and its next rows.
Sink = Callable[[Weight, str, NDArray[Any]], None]


def make_calibration_ids(tokenizer: Tokenizer | None, vocab_size: int, count: int) -> list[int]:
    """Returns the calibration text's ids: as a chat if possible, else as plain text, else fixed pseudo-random ids."""
    ids = []
    if tokenizer is not None:
        text = resources.files(__package__).joinpath("calibration.txt").read_text("utf-8")
        turns = [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(text.split("\n---\n"))]
        try:
            ids = tokenizer.encode(tokenizer.render_chat(turns), add_special_tokens=False)
        except Error:  # no chat template, or one that rejects this conversation
            ids = tokenizer.encode(text, add_special_tokens=True)
    usable = [token for token in ids if token < vocab_size]
    return (usable or [index * 7919 % vocab_size for index in range(1, count + 1)])[:count]


class Quantizer:
    def __init__(self, cpu: CpuDevice, workers: Workers, matrices: Matrices, sink: Sink) -> None:
        self._cpu = cpu
        self._workers = workers
        self._matrices = matrices
        self._sink = sink

    def calibrate(self, program: Program, inputs: Mapping[str, Floats], *, finish: bool = False) -> dict[str, Floats]:
        """Fills the program's quantized matrices, running each part of it as soon as its matrices are ready.

        With `finish`, the last part runs too and the outputs are returned by name.
        """
        values = program.bind_inputs(inputs)
        groups: dict[Op, list[Weight]] = {}  # by the input that they share
        split_indices = []
        for index, op in enumerate(program.ops):
            if isinstance(op, Linear) and self._matrices[op.weight].format in QUANTIZED_FORMATS:
                if op.x not in groups:
                    split_indices.append(index)
                groups.setdefault(op.x, []).append(op.weight)
        for part, dead in program.split(split_indices):
            first = part.ops[0]
            if isinstance(first, Linear) and first.x in groups:
                self.quantize(groups.pop(first.x), _compute_input_norms(values[first.x]))
                if not groups and not finish:
                    return {}
            part_inputs = {name: values[value] for name, value in part.inputs.items()}
            outputs = run_once(self._cpu, part, self._matrices, part_inputs, "int16")
            values.update({value: outputs[name] for name, value in part.outputs.items()})
            for value in dead:
                del values[value]
        return {name: values[op] for name, op in program.outputs.items()}

    def quantize(self, weights: Sequence[Weight], input_norms: Floats | None = None) -> None:
        """Quantizes matrices that share an input. `input_norms` is the norm of each input column, if known."""
        kernels = self._cpu.kernels
        workers = self._workers
        chunks = [(weight, start) for weight in weights for start in get_chunk_starts(weight)]

        def measure(chunk: tuple[Weight, int]) -> Floats:
            moments = kernels.measure_columns(workers.read(*chunk), get_float_format(chunk[0]))
            require_finite(moments, chunk[0].name)
            return moments

        sums, squares = sum(workers.map_ordered(measure, chunks), np.zeros((2, weights[0].k)))
        center = None
        if weights[0].role == "vocabulary":
            center = (sums / weights[0].n).astype(np.float32)
            squares = np.maximum(squares - sums * center, 0)
        smoothing_scales = _compute_smoothing_scales(np.sqrt(squares), input_norms)
        for weight in weights:
            self._matrices[weight].set_input_transform(smoothing_scales, center)
            self._sink(weight, "equaliser", smoothing_scales)
            if center is not None:
                self._sink(weight, "centre", center)

        def convert(chunk: tuple[Weight, int]) -> tuple[NDArray[Any], ...]:
            weight, start = chunk
            matrix = self._matrices[weight]
            parts = kernels.quantize(
                workers.read(*chunk), get_float_format(weight), matrix.format, smoothing_scales, center
            )
            matrix.set_rows(start, *parts)
            return parts

        for (weight, _), parts in zip(chunks, workers.map_ordered(convert, chunks), strict=True):
            for name, part in zip(("codes", "scales", "groups"), parts, strict=True):
                self._sink(weight, name, part)


def _compute_input_norms(x: Floats) -> Floats:
    squares = np.einsum("ij,ij->j", x, x)
    norms: Floats = np.sqrt(squares + np.median(squares) * (_PRIOR_TOKEN_COUNT / len(x)))
    return norms


def _compute_smoothing_scales(column_norms: NDArray[Any], input_norms: Floats | None) -> Floats:
    """Returns the input scales that minimize the combined rounding error of weights and activations.

    Their signs are fixed and pseudo-random: the rotation would concentrate a run of similar values in one coefficient.
    """
    signs = 1 - 2 * (np.arange(len(column_norms), dtype=np.int64) ** 2 * 2654435761 >> 19 & 1)
    factors = (
        1 if input_norms is None else np.sqrt(_normalize_by_median(column_norms) / _normalize_by_median(input_norms))
    )
    smoothing_scales: Floats = (factors * signs).astype(np.float32)
    return smoothing_scales


def _normalize_by_median(norms: NDArray[Any]) -> NDArray[Any]:
    """Returns `norms` divided by their median. The lower bound stops a near-zero column from dominating."""
    typical = np.median(norms)
    if not (typical > 0 and np.isfinite(norms).all()):
        return np.ones(len(norms))
    relative: NDArray[Any] = np.maximum(norms / typical, 0.1)
    return relative
