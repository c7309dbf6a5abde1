"""Blocks shared by the architectures, other than attention."""

from dataclasses import dataclass, replace

from edgeinfer.checkpoint import Config
from edgeinfer.common.errors import UnsupportedError
from edgeinfer.ir.program import Activate, Function, Linear, Norm, Op
from edgeinfer.models.builder import MAX_LAYERS, MAX_WIDTH, Builder, Decoder
from edgeinfer.models.views import get_stacked_rows

_ACTIVATIONS: dict[str, Function] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "quick_gelu": "quick_gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def input_embeddings(b: Builder, config: Config, key: str = "hidden_size") -> Op:
    return b.input("embeddings", config.get_size(key, limit=MAX_WIDTH))


def list_layers(config: Config, prefix: str, key: str = "num_hidden_layers") -> list[str]:
    return [f"{prefix}.{index}" for index in range(config.get_size(key, limit=MAX_LAYERS))]


def read_layer_indices(config: Config, key: str, default: list[int]) -> list[int]:
    numbers: list[int] = config.get(key, default)
    if not isinstance(numbers, list) or not all(type(item) is int and 0 <= item < MAX_LAYERS for item in numbers):
        raise config.make_invalid_error(key, "a list of layer indices")
    return numbers


def read_epsilon(config: Config, key: str, default: float) -> float:
    epsilon = config.get_number(key, default)
    if not 0 <= epsilon < 1:
        raise config.make_invalid_error(key, "a small positive number")
    return epsilon


@dataclass(frozen=True)
class RmsNorm:
    b: Builder
    epsilon: float
    offset: float = 0  # added to the stored gain

    def __call__(self, x: Op, name: str, size: int | None = None) -> Op:
        """Normalizes the whole hidden state, or each head of `size` values."""
        gain = self.b.vector(f"{name}.weight", size or x.width) + self.offset
        return self.b.emit(Norm(name, x.width, x, gain, self.epsilon))


@dataclass(frozen=True)
class LayerNorm:
    b: Builder
    epsilon: float

    def __call__(self, x: Op, name: str) -> Op:
        gain, bias = (self.b.vector(f"{name}.{kind}", x.width) for kind in ("weight", "bias"))
        return self.b.emit(Norm(name, x.width, x, gain, self.epsilon, bias, centered=True))


def read_activation(config: Config, key: str = "hidden_act", default: str = "silu") -> Function:
    name = config.get_string(key, default)
    if name not in _ACTIVATIONS:
        raise UnsupportedError(
            f"{config.origin}: {key} {name!r} is not supported", hint=f"use a model with {', '.join(_ACTIVATIONS)}"
        )
    return _ACTIVATIONS[name]


def activate(b: Builder, x: Op, function: Function, factor: Op | None = None) -> Op:
    return b.emit(Activate(f"{x.label}.{function}", x.width, x, function, factor))


def gated_mlp(
    b: Builder, x: Op, name: str, config: Config, function: Function, *, residual: Op | None, bias: bool = False
) -> Op:
    intermediate_size = config.get_size("intermediate_size", limit=MAX_WIDTH)
    gate, up = (b.linear(x, f"{name}.{item}_proj", intermediate_size, bias=bias) for item in ("gate", "up"))
    return b.linear(activate(b, gate, function, up), f"{name}.down_proj", x.width, bias=bias, addend=residual)


def project_fused_gate(
    b: Builder, x: Op, name: str, intermediate_size: int, function: Function, *, bias: bool = False
) -> Op:
    """Returns a gated MLP's activation, where the gate and up projections are stored as one matrix."""
    gate, up = b.fused(x, name, get_stacked_rows(gate=intermediate_size, up=intermediate_size), bias=bias)
    return activate(b, gate, function, up)


def finish_decoder(
    b: Builder, hidden: Op, config: Config, table: str, head: str, *, bias: bool = False, size: int | None = None
) -> Decoder:
    """Ends the program with the vocabulary projection. A tied checkpoint may store either matrix, or both."""
    size = size or config.get_size("vocab_size")
    tied = config.get_flag("tie_word_embeddings", False)
    table_name = f"{table}.weight"
    head_name = f"{head}.weight"
    if tied and not b.has(head_name):
        head_name = table_name
    elif tied and not b.has(table_name):
        table_name = head_name
    rows, projection = (b.matrix(name, size, hidden.width) for name in (table_name, head_name))
    if tied and head_name != table_name and b.is_copy(projection, rows):
        projection = rows
    biases = b.vector(f"{head}.bias", size) if bias else None
    logits = b.emit(Linear(head, size, hidden, replace(projection, role="vocabulary"), biases))
    return b.decoder(logits, hidden, rows, config)


def read_text_config(config: Config, *, tied: bool = False) -> Config:
    """Returns the language model's section of a multimodal config. Either level may set `tie_word_embeddings`."""
    if "text_config" not in config:
        return config
    return config.get_section("text_config").with_defaults(
        tie_word_embeddings=config.get_flag("tie_word_embeddings", tied)
    )
