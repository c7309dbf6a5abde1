"""Programs and op schemas. An op also identifies its result: a float32 array of shape (token_count, width).

Each dataclass is the only declaration of its op's operands (fields that hold an `Op`), attributes (the other fields),
cache kind and token mixing. `edgeinfer.ir.reference` defines what each op computes. See docs/adding-an-op.md.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from itertools import pairwise
from typing import ClassVar, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from edgeinfer.checkpoint import Tensor

T = TypeVar("T")
Floats = NDArray[np.float32]
Function = Literal["silu", "gelu_tanh", "sigmoid", "gelu", "quick_gelu"]


class CacheKind(Enum):
    FULL = "full"  # KV pages for every position
    WINDOW = "window"  # KV pages, of which only those in the sliding window are read
    RECURRENT = "recurrent"  # one fixed-size state per sequence


@dataclass(frozen=True)
class CacheSpec:
    """Ops with equal specs form a cache group: they share a block pool and a block table."""

    kind: CacheKind
    window: int | None = None  # number of positions that a query attends to, including its own


@dataclass(frozen=True)
class Weight:
    """An unloaded matrix of `n` outputs by `k` inputs, named as in the checkpoint."""

    name: str
    n: int
    k: int
    tensor: Tensor | None = field(compare=False)  # None in a packed model, which stores only the quantized form
    # "keep_int8" and "vocabulary" matrices stay int8 in an int4 model. The vocabulary projection is also centered.
    role: Literal["plain", "keep_int8", "vocabulary"] = field(default="plain", compare=False)


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    label: str  # the module path in the checkpoint
    width: int

    # Names of the operands that are read at tokens other than the output token. An op with any of them mixes tokens.
    context_fields: ClassVar[tuple[str, ...]] = ()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.label})"

    @property
    def cache_spec(self) -> CacheSpec | None:
        """The cache that the op keeps between batches, if any."""
        return None

    @property
    def operands(self) -> list[Op]:
        return [value for value in vars(self).values() if isinstance(value, Op)]

    @property
    def context_operands(self) -> list[Op]:
        return [getattr(self, name) for name in self.context_fields]

    @property
    def tokenwise_operands(self) -> list[Op]:
        """The operands that are read only at the output token."""
        fields = vars(self).items()
        return [value for name, value in fields if isinstance(value, Op) and name not in self.context_fields]


@dataclass(frozen=True, eq=False, repr=False)
class Input(Op):
    """A value that the batch supplies."""


@dataclass(frozen=True, eq=False, repr=False)
class Linear(Op):
    """Computes `x @ weight.T + bias + addend`."""

    x: Op
    weight: Weight
    bias: Floats | None = None
    addend: Op | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Norm(Op):
    """Normalizes each group of `len(gain)` values: RMSNorm, or LayerNorm if `centered`."""

    x: Op
    gain: Floats
    epsilon: float
    bias: Floats | None = None
    centered: bool = False


@dataclass(frozen=True, eq=False, repr=False)
class Rope(Op):
    """Rotates the pairs (i, i + cos.width) of each head, and copies its remaining values."""

    x: Op
    cos: Op
    sin: Op
    head_size: int


@dataclass(frozen=True, eq=False, repr=False)
class Attention(Op):
    """Writes `k` and `v` to the KV cache and attends causally. Consecutive query heads share a KV head."""

    q: Op
    k: Op
    v: Op
    head_size: int
    scale: float
    window: int | None = None  # as in `CacheSpec`
    soft_cap: float | None = None
    # Subtracted from every key. Softmax without a soft cap is invariant to it, and a quantized cache gains precision.
    key_center: Floats | None = None
    # Positive factors that multiply the centered keys and divide the queries. Scores are invariant to them, so only an
    # int8 cache applies them, to gain precision.
    key_smoothing: Floats | None = None

    context_fields = ("k", "v")

    @property
    def cache_spec(self) -> CacheSpec:
        return CacheSpec(CacheKind.WINDOW, self.window) if self.window else CacheSpec(CacheKind.FULL)


@dataclass(frozen=True, eq=False, repr=False)
class SpanAttention(Op):
    """Encoder attention: each token attends to a contiguous range of the batch's tokens, and nothing is cached.

    `spans` is an input with each token's range as (start, stop). Executors clamp it to at least one token.
    """

    q: Op
    k: Op
    v: Op
    spans: Op
    head_size: int
    scale: float

    context_fields = ("k", "v")


@dataclass(frozen=True, eq=False, repr=False)
class DeltaRule(Op):
    """Gated delta rule. Each value head decays its state matrix, updates it to map k to v, and multiplies it by q.

    `x` is the concatenation of q, k and v before their causal convolution. Consecutive value heads share a key head.
    """

    x: Op
    time_step: Op  # per value head; the state decays by exp(-decay_rate * softplus(time_step))
    beta_logit: Op  # per value head; the update is scaled by sigmoid(beta_logit)
    conv_weights: Floats  # (kernel size, x.width), oldest token first
    decay_rates: Floats
    key_size: int

    context_fields = ("x", "time_step", "beta_logit")

    @property
    def cache_spec(self) -> CacheSpec:
        return CacheSpec(CacheKind.RECURRENT)


@dataclass(frozen=True, eq=False, repr=False)
class Activate(Op):
    """Computes `function(x) * factor`."""

    x: Op
    function: Function
    factor: Op | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Add(Op):
    x: Op
    y: Op


@dataclass(frozen=True)
class Program:
    inputs: dict[str, Op]  # by unique name; `Input` ops, or in a part from `split` the results of earlier parts
    ops: list[Op]  # in topological order
    outputs: dict[str, Op]  # by unique name

    @classmethod
    def from_values(cls, inputs: Iterable[Op], ops: Iterable[Op], outputs: Iterable[Op]) -> Program:
        """Returns a program whose inputs and outputs are named by `name_values`."""
        return cls(name_values(inputs), list(ops), name_values(outputs))

    @property
    def weights(self) -> list[Weight]:
        """The distinct weights, in order of first use."""
        attributes = (value for op in self.ops for value in vars(op).values())
        return list(dict.fromkeys(value for value in attributes if isinstance(value, Weight)))

    @cached_property
    def cache_groups(self) -> list[CacheSpec]:
        """The distinct cache specs, in order of first use. `Batch.block_tables` has the same order."""
        return list(dict.fromkeys(op.cache_spec for op in self.ops if op.cache_spec))

    def name_inputs(self, arrays: Iterable[T]) -> dict[str, T]:
        """Returns `arrays`, which are in the order of `inputs`, by input name."""
        return dict(zip(self.inputs, arrays, strict=True))

    def bind_inputs(self, arrays: Mapping[str, T]) -> dict[Op, T]:
        """Returns `arrays`, which are keyed by input name, by input op."""
        if arrays.keys() != self.inputs.keys():
            raise ValueError(f"the input names are {list(arrays)}, expected {list(self.inputs)}")
        return {value: arrays[name] for name, value in self.inputs.items()}

    def split(self, starts: Iterable[int]) -> Iterator[tuple[Program, list[Op]]]:
        """Splits `ops` before each index in `starts`. Yields each part and its inputs that no later part reads."""
        last_read = {value: index for index, op in enumerate(self.ops) for value in op.operands}
        last_read |= dict.fromkeys(self.outputs.values(), len(self.ops))
        for start, stop in pairwise(sorted({0, *starts, len(self.ops)})):
            ops = self.ops[start:stop]
            inputs = list(dict.fromkeys(value for op in ops for value in op.operands if value not in ops))
            outputs = [op for op in ops if last_read.get(op, 0) >= stop]
            yield Program.from_values(inputs, ops, outputs), [value for value in inputs if last_read[value] < stop]


def name_values(values: Iterable[Op]) -> dict[str, Op]:
    """Returns `values` by label, in order. A repeated label gets a suffix: "x", "x#1", "x#2"."""
    named: dict[str, Op] = {}
    for value in values:
        name = value.label
        suffix = 0
        while name in named:
            suffix += 1
            name = f"{value.label}#{suffix}"
        named[name] = value
    return named
