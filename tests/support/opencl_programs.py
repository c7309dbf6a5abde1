"""Programs that cover every OpenCL kernel. As a script, this is the workload for Oclgrind:

opencl_programs.py GROUP [FILE INDEX]    with work-groups of at most GROUP, and without barrier INDEX of FILE
"""

import os
import sys
from dataclasses import replace

import ml_dtypes
import numpy as np

from edgeinfer._core import Format
from edgeinfer.backends.base import Batch, select_kv_cache_dtype
from edgeinfer.backends.cpu import choose_kernels
from edgeinfer.backends.opencl import device as opencl
from edgeinfer.backends.opencl import kernels as opencl_kernels
from edgeinfer.ir.program import (
    Activate,
    Add,
    Attention,
    DeltaRule,
    Input,
    Linear,
    Norm,
    Program,
    Rope,
    SpanAttention,
    Weight,
)
from support import tiny

os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")  # or PoCL builds each kernel twice

WIDTH = 70
PAGE_GROUP, STATE_GROUP = range(2)  # the cache groups of `build_all_ops_program`'s decoder
FLOATS = {Format.float32: np.float32, Format.float16: np.float16, Format.bfloat16: ml_dtypes.bfloat16}


def open_untested_device(tuning=None):
    """Opens the first device, and skips its self-test."""
    info = opencl._find_devices(opencl._get_library_path())[0]
    tuning = tuning or opencl_kernels.list_tunings(info)[0]
    return opencl.OpenClDevice("opencl", info, tuning, opencl_kernels.open_context(info, tuning))


def make_matrix(weight, format, kernels=None):
    kernels = kernels or choose_kernels()
    [matrix] = kernels.allocate([(format, weight.n, weight.k)])
    rows = tiny.make_random_array(weight.name, weight.n, weight.k) / np.float32(weight.k**0.5)
    if format in FLOATS:
        matrix.set_rows(0, rows.astype(FLOATS[format]).view(np.uint8))
        return matrix
    smoothing_scales = 1 + tiny.make_random_array("equaliser", weight.k) / 4
    center = tiny.make_random_array("centre", weight.k) / 50 if format == Format.int8_planes else None
    matrix.set_input_transform(smoothing_scales, center)
    matrix.set_rows(0, *kernels.quantize(rows.view(np.uint8), Format.float32, format, smoothing_scales, center))
    return matrix


def build_all_ops_program(precision, spans=False, hidden_size=WIDTH):
    """A decoder with every op at odd sizes, or with `spans` an encoder, and its matrices."""
    default_format, sensitive_format, head_format = {
        "float": (Format.bfloat16, Format.float32, Format.float16),
        "int8": (Format.int8, Format.int8, Format.int8_planes),
        "int4": (Format.int4, Format.int8, Format.int8_planes),
    }[precision]
    inputs, ops, matrices = [Input("x", hidden_size), Input("cos", 5), Input("sin", 5)], [], {}
    x, cos, sin = inputs

    def emit(op):
        ops.append(op)
        return op

    def linear(x, width, format=default_format, addend=None):
        weight = Weight(f"w{len(ops)}", width, x.width, None)
        matrices[weight] = make_matrix(weight, format)
        return emit(Linear(weight.name, width, x, weight, tiny.make_random_array(f"b{len(ops)}", width) / 4, addend))

    def norm(x, size, centered=False):
        gain, bias = (
            1 + tiny.make_random_array("gain", size) / 4,
            tiny.make_random_array("bias", size) / 4 if centered else None,
        )
        return emit(Norm("", x.width, x, gain, 1e-5, bias, centered))

    h, kv_width = norm(x, hidden_size), 54 if spans else 18
    q, k, v = linear(h, 54), linear(h, kv_width), linear(h, kv_width, sensitive_format)
    q, k = (emit(Rope("", value.width, norm(value, 18), cos, sin, 18)) for value in (q, k))
    if spans:
        inputs.append(Input("spans", 2))
        attention = emit(SpanAttention("", 54, q, k, v, inputs[-1], 18, 0.2))
    else:
        attention = emit(Attention("", 54, q, k, v, 18, 0.2, 100, 5.0, tiny.make_random_array("key centre", 18)))
    x = linear(attention, hidden_size, addend=x)
    if not spans:
        h = norm(x, hidden_size)
        qkv, step, write = linear(h, 2 * 6 + 2 * 19), linear(h, 2, sensitive_format), linear(h, 2, sensitive_format)
        conv_weights, decay_rates = tiny.make_random_array("taps", 3, qkv.width) / 2, np.float32([0.1, 1])
        x = linear(emit(DeltaRule("", 38, qkv, step, write, conv_weights, decay_rates, 6)), hidden_size, addend=x)
    h = norm(x, hidden_size, centered=True)
    gate, up = linear(h, 67), linear(h, 67)
    hidden = norm(
        emit(Add("", hidden_size, x, linear(emit(Activate("", 67, gate, "silu", up)), hidden_size))), hidden_size
    )
    return Program.from_values(inputs, ops, [linear(hidden, 77, head_format), hidden]), matrices


def make_inputs(rows, seed="rows", hidden_size=WIDTH):
    angles = tiny.make_random_array(f"{seed} angles", rows, 5)
    return [tiny.make_random_array(seed, rows, hidden_size), np.cos(angles), np.sin(angles)]


def upload_matrices(device, matrices, precision="int4"):
    return device.upload_weights(list(matrices), precision, lambda: matrices)


def run_all_kernels(device, precisions):
    """Runs batches of few and many tokens, across a page boundary, and with two sequences."""
    size = 38  # Oclgrind is slow, and the MLP still has several panels and blocks
    for precision in precisions:
        program, matrices = build_all_ops_program(precision, hidden_size=size)
        executor = device.create_executor(
            program, upload_matrices(device, matrices), 32, select_kv_cache_dtype(precision)
        )
        executor.reserve_blocks(PAGE_GROUP, 3)
        executor.reserve_blocks(STATE_GROUP, 2)

        def run_batch(sequence_indices, positions, output_count, program=program, executor=executor):
            inputs = program.name_inputs(make_inputs(len(positions), hidden_size=size))
            tables = [np.int32([[2, 0], [1, 1]]), np.int32([[0], [1]])]
            batch = Batch(inputs, np.int32(sequence_indices), np.int32(positions), tables, output_count)
            assert executor.run(batch).is_finite

        run_batch([0] * 18, range(18), 1)
        executor.copy_block(STATE_GROUP, 0, 0, 63)
        run_batch([0, 1, 0], [63, 0, 64], 3)
    program, matrices = build_all_ops_program(precisions[0], spans=True, hidden_size=size)
    executor = device.create_executor(program, upload_matrices(device, matrices), 5, "int16")
    inputs = [*make_inputs(5, hidden_size=size), np.float32([[0, 3], [0, 3], [0, 3], [3, 5], [np.nan, 9]])]
    positions = np.arange(5, dtype=np.int32)
    assert executor.run(Batch(program.name_inputs(inputs), 0 * positions, positions, [], 5)).is_finite


def remove_barrier(name, index):
    """Removes barrier `index` of file `name` from the kernel source."""
    read_source = opencl_kernels.read_source

    def read_altered_source(kernel):
        before, marker, text = read_source(kernel).partition(f'#line 1 "{name}"')
        pieces = text.split("SYNC();")
        return before + marker + "SYNC();".join(pieces[: index + 1]) + "SYNC();".join(pieces[index + 1 :])

    opencl_kernels.read_source = read_altered_source


if __name__ == "__main__":
    if sys.argv[2:]:
        remove_barrier(sys.argv[2], int(sys.argv[3]))
    best = opencl_kernels.list_tunings(opencl._find_devices(opencl._get_library_path())[0])[-1]
    run_all_kernels(
        open_untested_device(replace(best, group=min(best.group, int(sys.argv[1])))),
        ["int4"] if sys.argv[2:] else ["int4", "float"],
    )
