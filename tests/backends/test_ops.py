"""Every op on every executor, against the reference."""

from dataclasses import dataclass

import numpy as np
import pytest

from edgeinfer import _core
from edgeinfer.backends.base import require_support, run_once
from edgeinfer.backends.cpu import choose_kernels
from edgeinfer.backends.lowering import lower
from edgeinfer.common.errors import UnsupportedError
from edgeinfer.ir import program as ir
from edgeinfer.ir import reference
from support import tiny
from support.executors import DEVICE_NAMES, build_program, open_device
from support.opencl_programs import make_matrix

TOKEN_COUNT = 70  # more than one page
WIDTH = 36
HEAD_SIZE = 18
FLOAT_TOLERANCE = 2e-5  # float32 sums in another order
INT8_TOLERANCE = 2e-2  # the native executors round a quantized matmul's input to int8

X, Y, Z = (ir.Input(name, WIDTH) for name in "xyz")
VECTOR = tiny.make_random_array("vector", WIDTH)
FIXED_INPUTS = {"spans": np.float32([[0, 30], [30, TOKEN_COUNT]]).repeat([30, TOKEN_COUNT - 30], axis=0)}

# Each case sets every optional field of its op, so that a field that an executor ignores fails the test.
CASES = {
    type(op): op
    for op in [
        ir.Linear("op", WIDTH, X, ir.Weight("weight", WIDTH, WIDTH, None), VECTOR, Y),
        ir.Norm("op", WIDTH, X, VECTOR[:HEAD_SIZE], 0.1, VECTOR[HEAD_SIZE:], centered=True),
        ir.Rope("op", WIDTH, X, ir.Input("cos", 5), ir.Input("sin", 5), HEAD_SIZE),
        ir.Attention(
            "op", WIDTH, X, Y, Z, HEAD_SIZE, 0.3, window=9, soft_cap=2.0, key_center=VECTOR, key_smoothing=1 + VECTOR**2
        ),
        ir.SpanAttention("op", WIDTH, X, Y, Z, ir.Input("spans", 2), HEAD_SIZE, 0.3),
        ir.DeltaRule(
            "op",
            20,
            X,
            ir.Input("time_step", 2),
            ir.Input("beta_logit", 2),
            conv_weights=tiny.make_random_array("conv_weights", 3, WIDTH),
            decay_rates=np.float32([0.1, 1]),
            key_size=8,
        ),
        ir.Activate("op", WIDTH, X, "gelu_tanh", Y),
        ir.Add("op", WIDTH, X, Y),
    ]
}
OP_TYPES = [cls for cls in vars(ir).values() if isinstance(cls, type) and cls in ir.Op.__subclasses__()]
OP_TYPES.remove(ir.Input)


@dataclass(frozen=True, eq=False, repr=False)
class Unimplemented(ir.Op):
    x: ir.Op


@pytest.mark.parametrize("op_type", OP_TYPES, ids=lambda op_type: op_type.__name__)
@pytest.mark.parametrize("device_name", DEVICE_NAMES)
def test_op_matches_reference(device_name, op_type):
    assert op_type in CASES, f"add a case for {op_type.__name__} to CASES"
    device, op = open_device(device_name), CASES[op_type]
    assert device.supports(op)
    program = build_program(op)
    inputs = {
        name: FIXED_INPUTS.get(name, tiny.make_random_array(name, TOKEN_COUNT, value.width))
        for name, value in program.inputs.items()
    }
    kernels = getattr(device, "kernels", None) or choose_kernels()
    matrices = {weight: make_matrix(weight, _core.Format.int8, kernels) for weight in program.weights}
    weights = device.upload_weights(program.weights, "int8", lambda: matrices)
    expected = reference.run(program, inputs, lambda weight, *span: kernels.dequantize(matrices[weight], range(*span)))

    actual = run_once(device, program, weights, inputs, "float32")["op"]
    errors = np.linalg.norm(actual - expected["op"], axis=1) / np.linalg.norm(expected["op"], axis=1)
    assert errors.max() < (INT8_TOLERANCE if matrices else FLOAT_TOLERANCE)


@pytest.mark.parametrize("device_name", DEVICE_NAMES)
def test_op_without_kernel_is_unsupported(device_name):
    device = open_device(device_name)
    program = build_program(Unimplemented("layers.3.custom", WIDTH, X))
    with pytest.raises(UnsupportedError, match=rf"'{device.name}' .* Unimplemented op at layers\.3\.custom"):
        require_support(device, program)


def test_lowering_rejects_field_that_native_struct_lacks():
    @dataclass(frozen=True, eq=False, repr=False)
    class Add(ir.Add):
        alpha: float = 2.0

    with pytest.raises(ValueError, match="fields that its C"):
        lower(build_program(Add("op", WIDTH, X, Y)), {})


def test_repeated_labels_get_unique_names():
    values = [ir.Input(label, 1) for label in ("x", "x", "x#1", "y")]
    assert ir.name_values(values) == dict(zip(["x", "x#1", "x#1#1", "y"], values, strict=True))
