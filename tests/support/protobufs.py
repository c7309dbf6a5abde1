"""Writes the two Protocol Buffers formats that edgeinfer reads, ONNX and SentencePiece, without their libraries."""

import struct

DATA_TYPES = {"float32": 1, "int8": 3, "float16": 10, "bfloat16": 16}


def encode_varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + encode_varint(value >> 7)


def encode_message(fields):
    """Encodes a message. `fields` maps each field number to a scalar, a nested mapping, or a list of those."""
    out = b""
    for number, values in fields.items():
        for value in values if isinstance(values, list) else [values]:
            if isinstance(value, int):
                out += encode_varint(number << 3) + encode_varint(value)
            elif isinstance(value, float):
                out += encode_varint(number << 3 | 5) + struct.pack("<f", value)
            else:
                data = encode_message(value) if isinstance(value, dict) else value
                data = data.encode() if isinstance(data, str) else data
                out += encode_varint(number << 3 | 2) + encode_varint(len(data)) + data
    return out


def make_string_map(entries):
    return [{1: key, 2: str(value)} for key, value in entries.items()]


class Graph:
    """An ONNX graph in the style of either of PyTorch's exporters. It has only the nodes that use weights."""

    def __init__(self, style="torchscript", wrapper="", location=None):
        self.style = style
        self.wrapper = wrapper  # the prefix of all module paths
        self.location = location  # the name of the external data file, or None for inline data
        self.nodes = []
        self.initializers = []
        self.external = b""

    def add_initializer(self, name, array):
        fields = {1: list(array.shape), 2: DATA_TYPES[array.dtype.name], 8: name}
        if self.location is None:
            fields[9] = array.tobytes()
        else:
            fields[13] = make_string_map(
                {"location": self.location, "offset": len(self.external), "length": array.nbytes}
            )
            self.external += array.tobytes()
        self.initializers.append(fields)
        return name

    def add_node(self, op, module, *inputs, attributes=()):
        output = f"value_{len(self.nodes)}"
        module = self.wrapper + module
        fields = {1: list(inputs), 2: output, 3: f"{op}_{len(self.nodes)}", 4: op, 5: list(attributes)}
        if self.style == "torchscript":
            fields[3] = "/" + module.replace(".", "/").replace("layers/", "layers.") + f"/{op}"
        elif self.style == "dynamo":
            fields[9] = make_string_map({"pkg.torch.onnx.name_scopes": ["", module.rpartition(".")[0], module, "op"]})
        self.nodes.append(fields)
        return output

    def add(self, tensors):
        for name, array in tensors.items():
            module, _, parameter = name.rpartition(".")
            if array.ndim == 1:
                self.add_node(
                    "Add" if parameter == "bias" else "Mul",
                    module,
                    self.add_initializer(self.wrapper + name, array),
                    "x",
                )
            elif "embed" in name:
                self.add_node("Gather", module, self.add_initializer(self.wrapper + name, array), "input_ids")
            else:
                self.add_node("MatMul", module, "x", self.add_initializer(f"onnx::MatMul_{len(self.nodes)}", array.T))
        return self

    def wrap_in_if(self):
        """Moves the nodes into both branches of an If, as merging decoders with and without a KV cache does."""
        branches = [{1: name, 6: {1: self.nodes}} for name in ("then_branch", "else_branch")]
        self.nodes = []
        self.add_node("If", "", "use_cache_branch", attributes=branches)
        return self

    def model(self):
        return encode_message({1: 10, 7: {1: self.nodes, 5: self.initializers}})


def make_sentencepiece_model(user_defined=(), leading_space=True):
    """Ids 0 to 2 are <unk>, <s> and </s>, and byte b is 3 + b. Then come "▁ t h e he ▁t ▁the" and `user_defined`."""
    pieces = [{1: "<unk>", 3: 2}, {1: "<s>", 3: 3}, {1: "</s>", 3: 3}]
    pieces += [{1: f"<0x{byte:02X}>", 3: 6} for byte in range(256)]
    pieces += [{1: piece, 2: -float(rank)} for rank, piece in enumerate(["▁", "t", "h", "e", "he", "▁t", "▁the"])]
    pieces += [{1: piece, 3: 4} for piece in user_defined]
    bpe_with_byte_fallback = {3: 2, 35: 1}
    return encode_message({1: pieces, 2: bpe_with_byte_fallback, 3: {1: "identity", 3: int(leading_space), 4: 0}})
