"""Recovers the checkpoint names of an export's weights.

Exporters transpose matrices, drop their names and deduplicate equal tensors, so each weight is named after the module
that uses it.
"""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from edgeinfer.checkpoint.onnx.graph import Initializer, Node
from edgeinfer.common.errors import UnsupportedError

_QUANTIZED_OP = re.compile("Quantize|Integer|NBits|Bnb4|^Q[A-Z]")
_EMBEDDING_TABLE = re.compile(
    r"(?P<prefix>.*\.|)(?:model|transformer)\.(?:\w+\.)?(?:embed_tokens|wte|word_embeddings)\.weight"
)
_PARAMETER_SUFFIX = re.compile(r"\.(weight|bias)(?:_[^.]*)?$")  # merging two graphs appends a suffix
_LAYER_INDEX = re.compile(r"\.(\d+)\.")
# TorchScript omits the parent of a module that is called from outside that parent.
_FULL_NAMES = {"output_layer.weight": "transformer.output_layer.weight"}


def make_export_error(path: Path, reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"{path} {reason}",
        hint="load the checkpoint that it was exported from, "
        "or a float export of the whole model by optimum or torch.onnx.export",
    )


def is_parameter(initializer: Initializer) -> bool:
    """Returns whether it is a tensor of the checkpoint, rather than a constant folded from one."""
    return bool(_PARAMETER_SUFFIX.search(initializer.name))


def recover_weight_names(nodes: Iterable[Node], path: Path, layer_count: int) -> dict[str, Initializer]:
    """Returns the weights of a decoder with `layer_count` layers. Matrices are oriented as (outputs, inputs)."""
    weights: dict[str, Initializer] = {}
    for node in nodes:
        if _QUANTIZED_OP.search(node.op_type):
            raise make_export_error(path, f"is quantized, as its {node.op_type!r} nodes show")
        for parameter_name, initializer in _iterate_parameters(node):
            if node.module:
                weights.setdefault(f"{node.module}.{parameter_name}", initializer)
            elif node.op_type in ("MatMul", "Gemm"):
                raise make_export_error(path, f"does not record which layer its matrix {initializer.name!r} belongs to")
    table_match = next(filter(None, map(_EMBEDDING_TABLE.fullmatch, weights)), None)
    if table_match is None:
        raise make_export_error(path, "is only part of a decoder, without an embedding table that can be identified")
    # The prefix before the model's own names comes from a wrapper module of the export script.
    weights = {name.removeprefix(table_match["prefix"]): initializer for name, initializer in weights.items()}
    layer_indices = {match[1] for match in filter(None, map(_LAYER_INDEX.search, weights))}
    if len(layer_indices) < layer_count:
        raise make_export_error(
            path, f"holds {len(layer_indices)} of the {layer_count} layers that config.json describes"
        )
    return {_FULL_NAMES.get(name, name): initializer for name, initializer in weights.items()}


def _iterate_parameters(node: Node) -> Iterator[tuple[str, Initializer]]:
    """Yields the initializers of `node` that are its module's "weight" or "bias"."""
    for input_index, initializer in node.initializers.items():
        suffix_match = _PARAMETER_SUFFIX.search(initializer.name)
        match node.op_type, input_index, len(initializer.shape):
            case "MatMul" | "Gemm", 1, 2:
                yield "weight", initializer.transpose()
            case "Gather", 0, 2 if suffix_match:
                yield "weight", initializer
            case "Gemm" | "LayerNormalization", 2, 1:
                yield "bias", initializer
            case "Add", _, 1 if suffix_match:
                yield suffix_match[1], initializer  # not always a bias: Gemma's norms add 1 to their weight
            case "Mul" | "LayerNormalization" | "RMSNormalization", _, 1 if initializer.shape[0] > 1:
                yield "weight", initializer
