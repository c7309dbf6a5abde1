"""The graph builder that architectures emit ops with. It resolves tensor names and validates their shapes."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from edgeinfer.checkpoint import Checkpoint, Config, Tensor
from edgeinfer.common.errors import CheckpointError, UnsupportedError
from edgeinfer.ir.program import Floats, Input, Linear, Op, Program, Rope, Weight
from edgeinfer.models.rope import Rotary
from edgeinfer.models.views import Indices, Selection

OpT = TypeVar("OpT", bound=Op)

MAX_LAYERS = 1024
MAX_WIDTH = 1 << 17  # the largest matmul depth whose int32 accumulator cannot overflow
MAX_HEAD_SIZE = 512
MAX_QUERY_GROUP = 96
MAX_TAPS = 16
_FLOAT_TYPES = ("bfloat16", "float16", "float32", "float64")
_MAX_FLOAT = float(np.finfo(np.float32).max)
_COMPARED_ROWS = 256  # per read


@dataclass(frozen=True)
class Decoder:
    """A language model: a program from embeddings and rotary tables to logits and the final hidden state."""

    program: Program
    embedding_table: Weight
    rotaries: list[Rotary]
    config: Config
    trained_context_length: int
    part_separator: str = ""  # between the parts of a message
    embedding_scale: float = 1.0  # multiplies the embedding table's rows, but not user embeddings
    logit_cap: float | None = None
    extras_count: int = 0  # the number of "extras.N" inputs: one for each layer of `Embeddings.extras`

    def compute_rope_inputs(self, positions: NDArray[np.int32], prompt_length: int) -> dict[str, Floats]:
        """Returns the RoPE tables by input name. `positions` has shape (n,), or (n, 3) for M-RoPE.

        Some scaling rules depend on `prompt_length`.
        """
        if positions.ndim == 2 and not self.has_mrope:
            positions = positions[:, 0]
        inputs = {}
        for index, rotary in enumerate(self.rotaries):
            inputs[f"cos.{index}"], inputs[f"sin.{index}"] = rotary.compute_tables(positions, prompt_length)
        return inputs

    def build_inputs(
        self, embeddings: Floats, rope_inputs: Mapping[str, Floats], extras: Floats | None = None
    ) -> dict[str, Floats]:
        """Returns the program's inputs by name. `extras` has shape (n, layers, hidden size), or is None for zeros."""
        inputs = {"embeddings": embeddings, **rope_inputs}
        if self.extras_count:
            layers = (
                [np.zeros_like(embeddings)] * self.extras_count if extras is None else extras.transpose(1, 0, 2).copy()
            )
            inputs.update({f"extras.{index}": layer for index, layer in enumerate(layers)})
        return inputs

    def build_prompt_inputs(self, embeddings: Floats) -> dict[str, Floats]:
        """Returns the program's inputs for a whole text prompt that starts at position 0."""
        positions = np.arange(len(embeddings), dtype=np.int32)
        return self.build_inputs(embeddings, self.compute_rope_inputs(positions, len(embeddings)))

    @property
    def has_mrope(self) -> bool:
        """Whether positions have three axes (M-RoPE)."""
        return any(rotary.axes is not None for rotary in self.rotaries)

    def apply_logit_cap(self, logits: Floats) -> None:
        """Applies the final soft cap in place.

        The cap is monotonic, so it can run after the program, which must end in the projection for top-k pruning.
        """
        if self.logit_cap:
            logits /= self.logit_cap
            np.tanh(logits, out=logits)
            logits *= self.logit_cap


class Builder:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._packed = checkpoint.packed.matrices if checkpoint.packed else {}
        self._inputs: list[Op] = []
        self._ops: list[Op] = []
        self._rope_inputs: dict[Rotary, tuple[Op, Op]] = {}
        self._unused = set() if checkpoint.packed else set(checkpoint.tensors)
        self.missing: dict[str, tuple[int, ...]] = {}  # the expected shape of each missing tensor

    def input(self, label: str, width: int) -> Op:
        self._inputs.append(Input(label, width))
        return self._inputs[-1]

    def emit(self, op: OpT) -> OpT:
        for name, value in vars(op).items():
            if isinstance(value, float) and not abs(value) <= _MAX_FLOAT:
                raise CheckpointError(
                    f"{self._checkpoint.directory}: config.json gives {op.label} a {name} of {value:g}, "
                    "which is beyond float32",
                    hint="correct it",
                )
        self._ops.append(op)
        return op

    def rope(self, x: Op, rotary: Rotary, head_size: int) -> Op:
        if rotary not in self._rope_inputs:
            pairs = len(rotary.frequencies)
            index = len(self._rope_inputs)
            self._rope_inputs[rotary] = self.input(f"cos.{index}", pairs), self.input(f"sin.{index}", pairs)
        return self.emit(Rope(f"{x.label}.rope", x.width, x, *self._rope_inputs[rotary], head_size))

    def program(self, **outputs: Op) -> Program:
        """Returns the ops emitted so far as a program with these named outputs, and starts a new program."""
        program = Program({op.label: op for op in self._inputs}, self._ops, outputs)
        self._inputs = []
        self._ops = []
        return program

    def decoder(self, logits: Op, hidden: Op, table: Weight, config: Config) -> Decoder:
        context = config.get_size("max_position_embeddings")
        program = self.program(logits=logits, hidden_states=hidden)
        return Decoder(program, table, list(self._rope_inputs), config, context)

    def linear(
        self, x: Op, name: str, width: int, *, bias: bool = False, addend: Op | None = None, keep_int8: bool = False
    ) -> Op:
        weight = replace(self.matrix(f"{name}.weight", width, x.width), role="keep_int8" if keep_int8 else "plain")
        return self.emit(Linear(name, width, x, weight, self.vector(f"{name}.bias", width) if bias else None, addend))

    def fused(
        self, x: Op, name: str, parts: Mapping[str, Indices], *, bias: bool = False, keep_int8: str | None = None
    ) -> list[Op]:
        """Emits one linear op per part of a fused matrix. `parts` must partition the matrix's row indices."""
        height = sum(map(len, parts.values()))
        biases = self.vector(f"{name}.bias", height) if bias else None
        ops = []
        for part, rows in parts.items():
            weight = self.part(f"{name}.weight", (height, x.width), part, rows)
            weight = replace(weight, role="keep_int8" if part == keep_int8 else "plain")
            ops.append(Linear(f"{name}[{part}]", weight.n, x, weight, None if biases is None else biases[rows]))
        return [self.emit(op) for op in ops]

    def has(self, name: str) -> bool:
        return name in self._checkpoint.tensors or name in self._packed

    def matrix(self, name: str, n: int, k: int) -> Weight:
        if name in self._packed and name not in self._checkpoint.tensors:
            self._require_shape(name, self._packed[name], (n, k))
            return Weight(name, n, k, None)
        return Weight(name, n, k, self._tensor(name, (n, k)))

    def part(self, source: str, shape: tuple[int, int], part: str, rows: Indices) -> Weight:
        """Returns the given `rows` of a stored matrix as a weight."""
        name = f"{source}[{part}]"
        return self.derived(source, shape, len(rows), shape[1], lambda tensor: Selection(name, tensor, rows), name)

    def derived(
        self, source: str, shape: tuple[int, ...], n: int, k: int, view: Callable[[Tensor], Tensor], name: str = ""
    ) -> Weight:
        """Returns a weight that is a `view` of the tensor `source`. `name` defaults to `source`."""
        name = name or source
        if name in self._packed:
            return self.matrix(name, n, k)
        tensor = self._tensor(source, shape)
        return Weight(name, n, k, tensor and view(tensor))

    def is_copy(self, weight: Weight, other: Weight) -> bool:
        """Returns whether two matrices are bit-identical. Reads all rows, since fine-tuning may change only one."""
        if weight.tensor is None or other.tensor is None or self._checkpoint.adapted_names & {weight.name, other.name}:
            return False
        return weight.tensor.dtype == other.tensor.dtype and all(
            weight.tensor.read(start, start + _COMPARED_ROWS).tobytes()
            == other.tensor.read(start, start + _COMPARED_ROWS).tobytes()
            for start in range(0, weight.n, _COMPARED_ROWS)
        )

    def vector(self, name: str, *shape: int) -> Floats:
        """Reads a small tensor immediately, as float32."""
        tensor = self._tensor(name, shape)
        values = np.zeros(shape, np.float32) if tensor is None else tensor.read().astype(np.float32)
        require_finite(values, name)
        return values

    def ignore_tensors(self, *prefixes: str) -> None:
        """Suppresses the unused-tensor warning for names that start with one of `prefixes`."""
        self._unused = {name for name in self._unused if not name.startswith(prefixes)}

    def require_tensors(self) -> None:
        if self.missing:
            raise CheckpointError(
                f"{self._checkpoint.directory} lacks {_format_names(self.missing)}",
                hint="download it again, or check that config.json belongs to it",
            )

    def validate_tensors(self) -> None:
        self.require_tensors()
        if unused := sorted(name for name in self._unused if not name.endswith("inv_freq")):
            logging.getLogger("edgeinfer").warning(
                "%s: ignoring %s", self._checkpoint.directory, _format_names(unused, 2)
            )

    def _tensor(self, name: str, shape: tuple[int, ...]) -> Tensor | None:
        tensor = self._checkpoint.tensors.get(name)
        if tensor is None:
            self.missing[name] = shape
            return None
        require_float(tensor)
        self._require_shape(name, tensor.shape, shape)
        self._unused.discard(name)
        return tensor

    def _require_shape(self, name: str, found: tuple[int, ...], expected: tuple[int, ...]) -> None:
        if found != expected:
            raise CheckpointError(
                f"{self._checkpoint.directory}: {name} has shape {found}, but config.json implies {expected}",
                hint="check that both belong to one model",
            )


def require_float(tensor: Tensor) -> None:
    if tensor.dtype.name not in _FLOAT_TYPES:
        raise UnsupportedError(
            f"{tensor.path}: {tensor.name} is {tensor.dtype}", hint="use a bf16, fp16 or fp32 checkpoint"
        )


def require_finite(values: NDArray[Any], name: str) -> None:
    if not np.isfinite(values).all():
        raise CheckpointError(
            f"the tensor {name} holds NaN, infinite or out-of-range values", hint="download or export it again"
        )


def _format_names(names: Collection[str], max_count: int = 8) -> str:
    listed = ", ".join(list(names)[:max_count])
    return listed if len(names) <= max_count else f"{listed} and {len(names) - max_count} more tensors"
