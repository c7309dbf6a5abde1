"""Converts programs for the C++ executors. Everything here is derived from the op schemas."""

from collections.abc import Mapping
from typing import Any

from edgeinfer import _core
from edgeinfer.backends.base import Matrices
from edgeinfer.ir.program import Op, Program, Weight


def has_native_kernel(op: Op) -> bool:
    """Returns whether the C++ executors can run `op`. Each compiles only if it handles every type in OP_TYPES."""
    return type(op).__name__ in _core.OP_TYPES


def lower(program: Program, matrices: Matrices) -> _core.Program:
    native = _core.Program()
    lowered: dict[Op | Weight, Any] = {weight: matrices[weight] for weight in program.weights}
    for name, value in program.inputs.items():
        lowered[value] = native.add_input(name, value.width)
    for op in program.ops:
        lowered[op] = lower_op(native, op, lowered)
    for name, value in program.outputs.items():
        native.add_output(name, lowered[value])
    return native


def lower_op(native: _core.Program, op: Op, lowered: Mapping[Op | Weight, Any]) -> int:
    """Appends `op` to `native` and returns its value index. `lowered` maps operands to indices, weights to matrices."""
    fields = {name: lowered[value] if isinstance(value, Op | Weight) else value for name, value in vars(op).items()}
    del fields["label"], fields["width"]
    spec = op.cache_spec
    cache = None if spec is None else (spec.kind.value, spec.window or 0)
    return native.add_op(type(op).__name__, op.width, fields, op.context_fields, cache)
