"""The self-tests that a device must pass before it loads a model.

Together they run every variant of every kernel. Each raises DeviceError unless the results match the reference
implementation, and are bit-identical with and without chunking.
"""

from itertools import pairwise

import ml_dtypes
import numpy as np

from edgeinfer import _core
from edgeinfer._core import Format
from edgeinfer.backends.base import Batch, Device, Executor, Indices, reserve_sequence
from edgeinfer.backends.cpu import choose_kernels
from edgeinfer.common.errors import DeviceError
from edgeinfer.ir import reference
from edgeinfer.ir.program import Activate, Attention, DeltaRule, Floats, Input, Linear, Norm, Program, Rope, Weight

_HIDDEN_SIZE, _HEAD_SIZE = 64, 16
_TOKEN_COUNT = 70  # more than one page, and than one row tile
_FLOATS = {Format.float32: np.float32, Format.float16: np.float16, Format.bfloat16: ml_dtypes.bfloat16}


def check_quantized_kernels(device: Device, compute_units: int) -> None:
    """Tests quantized weights and the int16 KV cache. Quantizing the inputs to int8 gives an error of about 0.01."""
    _check_kernels(device, compute_units, [Format.int4, Format.int8], 0.05)


def check_float_kernels(device: Device, compute_units: int) -> None:
    """Tests float weights, the float32 KV cache and the delta rule. The expected error is about 1e-6."""
    _check_kernels(device, compute_units, list(_FLOATS), 1e-4)


def _check_kernels(device: Device, compute_units: int, formats: list[Format], tolerance: float) -> None:
    # Attention is split along the context until its queries fill the device, as the larger query group does.
    if not all(
        _matches_reference(device, group * _HIDDEN_SIZE, formats, tolerance) for group in {1, compute_units // 4 + 1}
    ):
        raise DeviceError(
            f"{device} gave incorrect results in its self-test", hint='update its driver, or use device="cpu"'
        )


def _matches_reference(device: Device, depth: int, formats: list[Format], tolerance: float) -> bool:
    random, is_float = np.random.default_rng(0), formats[0] in _FLOATS
    matrices, floats = {}, {}
    for format in formats:
        weight = Weight(format.name, _HIDDEN_SIZE, depth, None)
        rows = random.standard_normal((_HIDDEN_SIZE, depth), np.float32) * (2 / depth**0.5)
        matrices[weight], floats[weight] = _pack_matrix(rows, format)
    program = _build_program(list(matrices), random, recurrent=is_float)
    inputs = {name: random.standard_normal((_TOKEN_COUNT, op.width), np.float32) for name, op in program.inputs.items()}
    references = reference.run(program, inputs, lambda weight, start, stop: floats[weight][start:stop])

    device_weights = device.upload_weights(list(matrices), "float" if is_float else "int4", lambda: matrices)
    executor = device.create_executor(program, device_weights, _TOKEN_COUNT, "float32" if is_float else "int16")
    block_tables = reserve_sequence(executor, program, _TOKEN_COUNT)
    unchunked, chunked = (
        _run_in_chunks(executor, inputs, block_tables, boundaries)
        for boundaries in ([], [_TOKEN_COUNT - 4, _TOKEN_COUNT - 1])
    )
    return all(
        np.array_equal(actual, repeated)
        and np.all(np.linalg.norm(actual - expected, axis=1) <= tolerance * np.linalg.norm(expected, axis=1))
        for actual, repeated, expected in zip(unchunked, chunked, references.values(), strict=True)
    )


def _pack_matrix(rows: Floats, format: Format) -> tuple[_core.Matrix, Floats]:
    """Returns the packed matrix and its dequantized values."""
    kernels, (n, k) = choose_kernels(), rows.shape
    [matrix] = kernels.allocate([(format, n, k)])
    if format in _FLOATS:
        matrix.set_rows(0, (narrow := rows.astype(_FLOATS[format])).view(np.uint8))
        return matrix, narrow.astype(np.float32)
    matrix.set_rows(0, *kernels.quantize(rows.view(np.uint8), Format.float32, format, np.ones(k, np.float32), None))
    return matrix, kernels.dequantize(matrix, np.arange(n))


def _build_program(weights: list[Weight], random: np.random.Generator, recurrent: bool) -> Program:
    depth = weights[0].k
    x, v = Input("x", depth), Input("v", _HIDDEN_SIZE)
    cos, sin = (Input(name, _HEAD_SIZE // 2) for name in ("cos", "sin"))
    q, k = Norm("q", depth, x, np.ones(depth, np.float32), 1e-6), Rope("k", _HIDDEN_SIZE, v, cos, sin, _HEAD_SIZE)
    attention = Attention("attention", depth, q, k, v, _HEAD_SIZE, 1 / _HEAD_SIZE)
    *others, gate, up = (Linear(weight.name, _HIDDEN_SIZE, attention, weight) for weight in weights)
    gated = Activate("gated", _HIDDEN_SIZE, gate, "sigmoid", up)
    program = Program.from_values([x, v, cos, sin], [q, k, attention, *others, gate, up, gated], [*others, gated])
    if not recurrent:
        return program
    step, write = Input("step", 2), Input("write", 2)
    conv_weights, decay_rates = random.standard_normal((4, _HIDDEN_SIZE), np.float32), np.array([0.1, 1], np.float32)
    rule = DeltaRule("rule", 2 * _HEAD_SIZE, v, step, write, conv_weights, decay_rates, _HEAD_SIZE)
    return Program.from_values(
        [*program.inputs.values(), step, write], [*program.ops, rule], [*program.outputs.values(), rule]
    )


def _run_in_chunks(
    executor: Executor, inputs: dict[str, Floats], block_tables: list[Indices], boundaries: list[int]
) -> list[Floats]:
    results = []
    for start, stop in pairwise([0, *boundaries, _TOKEN_COUNT]):
        chunk = {name: array[start:stop] for name, array in inputs.items()}
        positions = np.arange(start, stop, dtype=np.int32)
        batch = Batch(chunk, np.zeros_like(positions), positions, block_tables, stop - start)
        results.append(executor.run(batch).outputs.values())
    return [np.concatenate(parts) for parts in zip(*results, strict=True)]
