"""Builds small programs and batches, and runs them on any back end."""

from functools import cache
from importlib.util import find_spec

import numpy as np
import pytest

from edgeinfer import _core, backends
from edgeinfer.backends.base import Batch, run_once
from edgeinfer.backends.cpu import CpuDevice
from edgeinfer.backends.interpreter import Interpreter
from edgeinfer.backends.opencl import device as opencl
from edgeinfer.common.errors import DeviceError
from edgeinfer.ir import reference
from edgeinfer.ir.arrays import Arrays
from edgeinfer.ir.program import CacheKind, Program
from support import opencl_programs

DEVICE_NAMES = [*(f"cpu:{kernels.name}" for kernels in _core.kernel_sets()), "opencl", "numpy", "torch:cpu"]


class NumpyDevice:
    """The interpreter on NumPy, with the part of the `Device` interface that the tests use."""

    name = "numpy"

    def __init__(self):
        self.xp = Arrays()
        self.xp.recurrent_rows = 32  # as in PyTorch

    def supports(self, op):
        return reference.supports(op)

    def upload_weights(self, weights, precision, load):
        if load is None:
            return {weight: reference.stored_rows(weight, 0, weight.n).T.__rmatmul__ for weight in weights}
        kernels, matrices = _core.kernel_sets()[-1], load()
        return {weight: kernels.dequantize(matrices[weight], range(weight.n)).T.__rmatmul__ for weight in weights}

    def create_executor(self, program, weights, max_batch_tokens, kv_cache_dtype):
        return Interpreter(self.name, self.xp, program, weights, max_batch_tokens)


@cache
def open_device(name):
    """Returns the device for one of DEVICE_NAMES, or skips the test if it is not installed."""
    if name == "numpy":
        return NumpyDevice()
    if name == "opencl":
        try:
            opencl._find_devices(opencl._get_library_path())
        except DeviceError as error:
            pytest.skip(str(error))
        return opencl_programs.open_untested_device()
    if name == "torch:cpu":
        if not find_spec("torch"):
            pytest.skip("PyTorch is not installed")
        return backends.select_device(name, CpuDevice(1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EDGEINFER_ISA", name.removeprefix("cpu:"))
        return CpuDevice(2)


def build_program(op):
    """Returns a program of `op` alone, whose inputs are its distinct operands."""
    return Program.from_values(dict.fromkeys(op.operands), [op], [op])


def run_program(device, program, weights, inputs, kv_cache_dtype, output_count=None):
    """Calls `run_once` with inputs and outputs as lists in program order."""
    return list(run_once(device, program, weights, program.name_inputs(inputs), kv_cache_dtype, output_count).values())


def run_reference(program, inputs):
    """Calls `reference.run` with inputs and outputs as lists in program order."""
    return list(reference.run(program, program.name_inputs(inputs)).values())


def reserve_cache(executor, program, page_count, state_count=0):
    for group, spec in enumerate(program.cache_groups):
        executor.reserve_blocks(group, state_count if spec.kind is CacheKind.RECURRENT else page_count)


def build_batch(program, inputs, sequence_indices, positions, output_count, pages=None, states=None):
    """Returns a batch in which all paged groups use the block table `pages`. `inputs` is a list or a dict."""
    tables = [
        np.int32(states).reshape(-1, 1) if spec.kind is CacheKind.RECURRENT else np.int32(pages)
        for spec in program.cache_groups
    ]
    named_inputs = inputs if isinstance(inputs, dict) else program.name_inputs(inputs)
    return Batch(named_inputs, np.int32(sequence_indices), np.int32(positions), tables, output_count)


def get_first_output(result):
    return next(iter(result.outputs.values()))
