"""Lists the nodes of an ONNX graph with the initializers that each one uses."""

import re
from collections import ChainMap
from collections.abc import Iterator
from typing import NamedTuple

from edgeinfer.checkpoint.onnx.protobuf import Message

_MAX_SUBGRAPH_DEPTH = 8  # a merged export has one If at the top, with a decoder in each branch

# The field numbers of onnx.proto.
_MODEL_GRAPH = 7
_GRAPH_NODE, _GRAPH_INITIALIZER = 1, 5
_NODE_INPUT, _NODE_OUTPUT, _NODE_NAME, _NODE_OP_TYPE, _NODE_ATTRIBUTE, _NODE_METADATA = 1, 2, 3, 4, 5, 9
_ATTRIBUTE_NAME, _ATTRIBUTE_INT, _ATTRIBUTE_TENSOR, _ATTRIBUTE_GRAPH, _ATTRIBUTE_INTS = 1, 3, 5, 6, 8
_TENSOR_DIMS, _TENSOR_DATA_TYPE, _TENSOR_FLOAT_DATA, _TENSOR_NAME, _TENSOR_RAW_DATA = 1, 2, 4, 8, 9
_TENSOR_EXTERNAL_DATA = 13
_ENTRY_KEY, _ENTRY_VALUE = 1, 2


class Initializer(NamedTuple):
    """A TensorProto, from the graph's initializers or from a Constant node."""

    name: str
    shape: tuple[int, ...]
    data_type: int
    inline_spans: list[range]
    external_data: dict[str, str]
    is_transposed: bool = False  # by the nodes between it and its consumer

    def transpose(self) -> "Initializer":
        return self._replace(is_transposed=not self.is_transposed)


class Node(NamedTuple):
    op_type: str
    module: str  # the dotted path of the PyTorch module that produced the node, or "" if the exporter recorded none
    initializers: dict[int, Initializer]  # by input index


def iterate_nodes(model: Message) -> Iterator[Node]:
    """Yields the nodes that compute something, with Identity, Cast, Transpose and Constant nodes folded."""
    for graph in model.read_messages(_MODEL_GRAPH):
        yield from _iterate_graph(graph, ChainMap())


def _iterate_graph(graph: Message, outer_scope: ChainMap[str, Initializer]) -> Iterator[Node]:
    initializers = map(_parse_initializer, graph.read_messages(_GRAPH_INITIALIZER))
    scope = outer_scope.new_child({initializer.name: initializer for initializer in initializers})
    for node in graph.read_messages(_GRAPH_NODE):
        op_type = node.read_string(_NODE_OP_TYPE)
        output = node.read_string(_NODE_OUTPUT)
        inputs = {index: scope[name] for index, name in enumerate(node.read_strings(_NODE_INPUT)) if name in scope}
        attributes = {entry.read_string(_ATTRIBUTE_NAME): entry for entry in node.read_messages(_NODE_ATTRIBUTE)}
        if op_type in ("Identity", "Cast") and 0 in inputs:  # exporters deduplicate equal weights with Identity
            scope[output] = inputs[0]
        elif op_type == "Transpose" and 0 in inputs:
            permutation = attributes["perm"].read_integers(_ATTRIBUTE_INTS) if "perm" in attributes else [1, 0]
            if len(inputs[0].shape) == 2 and permutation == [1, 0]:
                scope[output] = inputs[0].transpose()
        elif op_type == "Constant" and "value" in attributes:
            for tensor in attributes["value"].read_messages(_ATTRIBUTE_TENSOR):
                scope[output] = _parse_initializer(tensor)._replace(name=output)
        elif op_type == "If" and len(scope.maps) < _MAX_SUBGRAPH_DEPTH:
            for attribute in attributes.values():
                for branch in attribute.read_messages(_ATTRIBUTE_GRAPH):
                    yield from _iterate_graph(branch, scope)
        else:
            may_transpose = op_type == "Gemm" and 1 in inputs and "transB" in attributes
            if may_transpose and attributes["transB"].read_integer(_ATTRIBUTE_INT):
                inputs[1] = inputs[1].transpose()
            yield Node(op_type, _read_module_path(node) if inputs else "", inputs)


def _parse_initializer(tensor: Message) -> Initializer:
    return Initializer(
        tensor.read_string(_TENSOR_NAME),
        tuple(tensor.read_integers(_TENSOR_DIMS)),
        tensor.read_integer(_TENSOR_DATA_TYPE),
        tensor.get_spans(_TENSOR_RAW_DATA) or tensor.get_spans(_TENSOR_FLOAT_DATA),  # packed floats equal raw bytes
        _read_string_map(tensor, _TENSOR_EXTERNAL_DATA),
    )


def _read_module_path(node: Message) -> str:
    # torch.export records a list of the enclosing modules, followed by the node's name.
    name_scopes = _read_string_map(node, _NODE_METADATA).get("pkg.torch.onnx.name_scopes", "")
    modules = re.findall("'([^']*)'", name_scopes)[:-1]
    if modules:
        return str(modules[-1])
    # TorchScript uses node names such as /model/layers.0/mlp/up_proj/MatMul.
    return node.read_string(_NODE_NAME).rpartition("/")[0].strip("/").replace("/", ".")


def _read_string_map(message: Message, field_number: int) -> dict[str, str]:
    entries = message.read_messages(field_number)
    return {entry.read_string(_ENTRY_KEY): entry.read_string(_ENTRY_VALUE) for entry in entries}
