"""Programs made of arrays, to test the core without a checkpoint."""

import numpy as np

from edgeinfer import _core
from edgeinfer._core import Format
from edgeinfer.backends.base import Batch
from edgeinfer.backends.lowering import lower_op
from edgeinfer.ir.program import Linear

POOL = _core.Pool(3, [])  # more threads than a small machine has cores, and shares of uneven size
GROUP_SCALES = np.array([6, 7, 8, 9, 10, 11, 13, 15, -6, -7, -8, -9, -10, -11, -13, -15])


def hadamard(rows):
    """The rotation of each block of 64, which is its own inverse."""
    signs = (-1.0) ** np.bitwise_count(np.arange(64)[:, None] & np.arange(64))
    return (rows.reshape(len(rows), -1, 64) @ signs / 8).reshape(rows.shape)


def integer_matrix(kernels, format, codes, indices=None):
    """A matrix with these codes and scales of 1, and its integer weights. `indices` choose int4's group scales."""
    n, k = codes.shape
    [matrix] = kernels.allocate([(format, n, k)])
    if format == Format.int4:
        quads = (codes & 15).reshape(n, -1, 2, 4)
        stored, groups = (quads[:, :, 0] | quads[:, :, 1] << 4).reshape(n, -1), indices[:, ::2] | indices[:, 1::2] << 4
        codes = codes * GROUP_SCALES[indices].repeat(32, axis=1)
    else:
        stored, groups = codes, np.empty((n, 0))
    matrix.set_rows(0, stored.astype(np.uint8), np.ones(n, np.float32), groups.astype(np.uint8))
    return matrix, codes


def add_op(program, op_type, width, *fields):
    """Appends an op to a `_core.Program`. `fields` follow the schema; operands are values, weights matrices."""
    return lower_op(program, op_type("", width, *fields), {})


def add_linear(program, x, matrix, addend=None):
    return add_op(program, Linear, matrix.shape[0], x, matrix, None, addend)


def create_matmul_executor(kernels, matrices, max_batch_tokens):
    """Returns an executor that multiplies its input "x" by each of `matrices`."""
    program = _core.Program()
    x = program.add_input("x", matrices[0].shape[1])
    for index, matrix in enumerate(matrices):
        program.add_output(str(index), add_linear(program, x, matrix))
    return _core.CpuExecutor(program, kernels, POOL, max_batch_tokens, "int16")


def multiply(kernels, matrix, rows, *, first_position=1, top=0):
    return run_rows(create_matmul_executor(kernels, [matrix], len(rows)), rows, first_position, top)[0]


def run_rows(executor, rows, first_position=1, top=0):
    """Returns the outputs, in order, of a program that has the single input "x" and no cache."""
    positions = np.arange(len(rows), dtype=np.int32) + first_position
    batch = Batch({"x": rows.astype(np.float32)}, np.zeros_like(positions), positions, [], len(rows), top)
    return list(executor.run(batch).outputs.values())
