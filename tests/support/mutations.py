"""Seeded, mostly structure-preserving mutations of bytes, text, JSON, pickles and safetensors files."""

import ast
import copy
import functools
import json
import math
import pickle
import pickletools
import random
import reprlib
from pathlib import Path

import numpy as np

import edgeinfer

INTEGERS = [0, 1, 2, 3, 7, 8, 63, 64, 65, 255, 256, 4096, -1, -2, 10**30, 10**400]
INTEGERS += [2**bits + step for bits in (16, 24, 31, 32, 48, 63, 64) for step in (-1, 0)]
FLOATS = [0.0, -0.0, 0.5, 1.0, 1.5, -1.5, 1e-30, 5e-324, 1e30, 3e38, 1e308, -1e308, math.inf, -math.inf, math.nan]
STRINGS = ["", " ", "a", "0", "-1", "²", "٣", "9" * 5000, "x" * 5000, "a\nb", "\0", "\x1b[2J", "\ud800", "\udc80", "😀"]
STRINGS += [".", "..", "/", "../a", "a/b", "*", "(", "[", "{", "{{", "\\", "(a*)*b", "a{9999999999}", "(" * 500]
OTHERS = [None, True, False, [], {}, [[]], [{}], [None], {"": None}]
VALUES = INTEGERS, FLOATS, STRINGS, OTHERS
SIZES = {"BOOL": 1, "U8": 1, "I8": 1, "F8_E4M3": 1, "F16": 2, "BF16": 2, "I16": 2, "F32": 4, "I32": 4, "U32": 4}
SIZES |= {"F64": 8, "I64": 8, "U64": 8, "C64": 8}
_CONTAINERS = dict, list, tuple


@functools.cache
def words_in(*patterns):
    """Returns the short string literals in these source files: the keys and values that they parse."""
    paths = sorted(path for pattern in patterns for path in Path(edgeinfer.__file__).parent.glob(pattern))
    nodes = [node for path in paths for node in ast.walk(ast.parse(path.read_bytes()))]
    texts = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    texts += [node.arg for node in nodes if isinstance(node, ast.keyword) and node.arg]
    return sorted({text for text in texts if len(text) < 40 and text.replace("-", "_").isidentifier()})


def split_safetensors(data):
    end = 8 + int.from_bytes(data[:8], "little")
    return json.loads(data[8:end]), data[end:]


def join_safetensors(header, body):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + body


class Mutator(random.Random):
    """The random source for one input. `changes` logs its mutations."""

    def __new__(cls, *arguments, **settings):
        return super().__new__(cls)  # Before Python 3.11 the base class takes one argument at most.

    def __init__(self, seed, index, verbose=False):
        super().__init__(f"{seed} {index}")
        self.index, self.changes, self._verbose = index, [], verbose

    def note(self, action, *values):
        self.changes.append(" ".join([action, *map(reprlib.repr, values)]).encode(errors="replace").decode())
        if self._verbose:
            print(self.changes[-1], flush=True)

    def chance(self, share=0.5):
        return self.random() < share

    def few(self):
        """Usually yields once, because a parser's first error masks later ones."""
        return range(self.choice((1, 1, 1, 2, 2, 4)))

    def value(self, like=None, words=()):
        """Returns a value that often has the type of `like` and is close to it, so that it passes type checks."""
        if self.chance(0.7):
            if isinstance(like, bool):
                return not like
            if isinstance(like, int):
                return self.choice([like + 1, like - 1, like * 2, like // 2, -like, *self.sample(INTEGERS, 5)])
            if isinstance(like, float):
                return self.choice([like * 2, like / 2, -like, *self.sample(FLOATS, 5)])
            if isinstance(like, str):
                return self.choice(words) if words and self.chance() else self.text(like)
        value = self.choice(words if words and self.chance(0.1) else self.choice(VALUES))
        return self.choice([value] * 8 + [[value] * self.choice((1, 2, 3))])

    def tree(self, root, words=()):
        """A copy of nested dicts, lists and tuples with a few changes. New keys are drawn from `words`."""
        for _ in self.few():
            root = self._changed(root, words, "")
        return root

    def _changed(self, node, words, path):
        if not isinstance(node, _CONTAINERS) or self.chance(0.1 if path else 0.01):
            self.note(f"set {path:.200} to", value := self.value(node, words))
            return value
        items = dict(node) if isinstance(node, dict) else list(node)
        keys = list(items) if isinstance(items, dict) else range(len(items))
        key, action = self.choice(keys) if keys else None, self.random() if keys else 0
        if action < 0.2:
            like = items[key] if keys else None
            value = copy.copy(like) if self.chance(0.3) else self.value(like, words)
            if isinstance(items, dict):
                items[key := self.choice(words if words and self.chance(0.9) else STRINGS)] = value
            else:
                items.insert(key or 0, value)
            self.note(f"add to {path:.200}", key, value)
        elif action < 0.3:
            self.note(f"delete from {path:.200}", key)
            del items[key]
        else:
            items[key] = self._changed(items[key], words, f"{path}/{key!a:.60}")
        return tuple(items) if isinstance(node, tuple) else items

    def json(self, data, words=()):
        if self.chance(0.05):
            return self.bytes(data)
        if self.chance(0.02):
            self.note("nest a value")
            depth = self.choice((100, 900, 5000))
            return data.replace(b": ", b": " + b"[" * depth + b"]" * depth + b', "moved": ', 1)
        return json.dumps(self.tree(json.loads(data), words)).encode()

    def text(self, text, pieces=STRINGS):
        start = self.randint(0, len(text))
        stop = self.choice([start, start + 1, self.randint(start, len(text))])
        return text[:start] + self.choice([self.choice(pieces), "", text[start:stop] * 2]) + text[stop:]

    def bytes(self, data, within=None):
        """`within` is the range of the bytes that hold structure."""
        data = bytearray(data)
        for _ in self.few():
            at, size = self.choice(within or range(len(data) or 1)), self.choice((1, 1, 2, 4, 8))
            match action := self.choice(["flip"] * 3 + ["number"] * 3 + ["cut", "insert", "remove", "copy"]):
                case "flip":
                    data[at : at + 1] = bytes(byte ^ 1 << self.randrange(8) for byte in data[at : at + 1])
                case "number":
                    number = self.value(int.from_bytes(data[at : at + size], "little"))
                    data[at : at + size] = ((number if type(number) is int else 0) % 256**size).to_bytes(size, "little")
                case "cut":
                    del data[at:]
                case "insert":
                    data[at:at] = self.randbytes(size)
                case "remove":
                    del data[at : at + size]
                case "copy":
                    source = self.randint(0, len(data))
                    data[at : at + 4 * size] = data[source : source + 4 * size]
            self.note(f"{action} at byte {at}")
        return bytes(data)

    def pickle(self, data):
        """Removes, repeats, swaps and replaces whole instructions."""
        starts = [start for _, _, start in pickletools.genops(data)]
        steps = [data[start:stop] for start, stop in zip(starts, [*starts[1:], len(data)], strict=True)]
        for _ in self.few():
            at = self.randrange(len(steps))
            literal = pickletools.optimize(pickle.dumps(self.value(), 2))[2:-1]
            opcode = self.choice(pickletools.opcodes).code.encode("latin-1")
            repeated = steps[at][:100] * self.choice((2, 999))
            steps[at] = self.choice([b"", literal, literal, opcode, self.choice(steps), repeated])
            self.note(f"set instruction {at} to", steps[at])
        return b"".join(steps)

    def safetensors(self, data):
        header, body = split_safetensors(data)
        if self.chance(0.15):
            return self.bytes(data, range(len(data) - len(body) * self.chance()))
        if self.chance(0.25):
            return join_safetensors(self.tree(header, [*SIZES, "__metadata__"]), body)
        return self.tensors(data)

    def tensors(self, data):
        """A safetensors file that is well formed, but whose tensors have other names, types, shapes or values."""
        header, body = split_safetensors(data)
        out = {"__metadata__": header.pop("__metadata__")} if "__metadata__" in header else {}
        tensors = {name: (e["dtype"], e["shape"], body[slice(*e["data_offsets"])]) for name, e in header.items()}
        for _ in self.few():
            if tensors:
                self._change_tensor(tensors, self.choice(list(tensors)))
        end = 0
        for name, (dtype, shape, values) in tensors.items():
            out[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end := end + len(values)]}
        return join_safetensors(out, b"".join(values for _, _, values in tensors.values()))

    def _change_tensor(self, tensors, name):
        dtype, shape, values = tensors[name]
        match action := self.choice(["value"] * 4 + ["shape"] * 3 + ["type", "type", "name", "remove"]):
            case "remove":
                del tensors[name]
                return self.note(action, name)
            case "name":
                name = self.text(name) if self.chance() else self.choice(list(tensors))
            case "type":
                dtype = self.choice(list(SIZES))
            case "shape":
                near = [max(n + self.choice((-1, 0, 1)), 0) for n in shape]
                odd = [[], [0], [0, 2**62], [2**62, 0], [0, 2**40, 2**40], [1] * 70, [math.prod(shape)]]
                shape = self.choice([near, near, shape[::-1], shape[1:], [1, *shape], [*shape, 1], self.choice(odd)])
            case "value" if values:
                element = self._element(dtype)
                at = self.randrange(len(values) // len(element)) * len(element)
                values = values[:at] + element + values[at + len(element) :] if self.chance(0.8) else element
        size = math.prod(shape) * SIZES[dtype]
        if size < 1 << 22:
            tensors[name] = dtype, shape, np.resize(np.frombuffer(values, np.uint8), size).tobytes()
        return self.note(f"change the {action} of", name, dtype, shape)

    def _element(self, dtype):
        if dtype in ("BF16", "F16", "F32", "F64"):
            with np.errstate(over="ignore"):
                data = np.array(self.choice(FLOATS), {"F16": "<f2", "F64": "<f8"}.get(dtype, "<f4")).tobytes()
            return data[-SIZES[dtype] :]
        return (self.choice(INTEGERS) % 256 ** SIZES[dtype]).to_bytes(SIZES[dtype], "little")
