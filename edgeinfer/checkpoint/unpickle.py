"""Parses a pickle without executing code.

Python's unpickler is unsafe for untrusted files even with restricted imports: a few bytes can make it allocate
gigabytes, or hash nested tuples indefinitely. Here each opcode takes constant time and memory.
"""

import pickletools
from collections.abc import Callable
from io import BytesIO
from typing import Any

_CONSTANT_OPCODES = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_LITERAL_OPCODES = {
    *("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT"),
    *("SHORT_BINUNICODE", "BINUNICODE", "SHORT_BINSTRING", "BINSTRING", "SHORT_BINBYTES", "BINBYTES"),
}
_TUPLE_SIZES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


def unpickle(stream: BytesIO, find_global: Callable[[str], object], load_persistent: Callable[[Any], object]) -> Any:
    """Returns the next object in `stream`. `find_global` resolves a dotted name, and only its results are called.

    Dictionaries keep only string keys. A malformed pickle raises ValueError, TypeError or LookupError.
    """
    stack: list[Any] = []
    outer_stacks: list[list[Any]] = []  # the stack below each open mark
    memo: dict[int, Any] = {}
    argument: Any
    for opcode, argument, _ in pickletools.genops(stream):
        marked_items: list[Any] = []
        if pickletools.markobject in opcode.stack_before:
            marked_items = stack
            stack = outer_stacks.pop()
        match opcode.name:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case name if name in _LITERAL_OPCODES:
                stack.append(argument)
            case name if name in _CONSTANT_OPCODES:
                stack.append(_CONSTANT_OPCODES[name])
            case name if name in _TUPLE_SIZES:
                stack.append(tuple(_pop_items(stack, _TUPLE_SIZES[name])))
            case "MARK":
                outer_stacks.append(stack)
                stack = []
            case "TUPLE":
                stack.append(tuple(marked_items))
            case "EMPTY_LIST":
                stack.append([])
            case "EMPTY_DICT":
                stack.append({})
            case "APPEND" | "APPENDS":
                items = _pop_items(stack, 1) if opcode.name == "APPEND" else marked_items
                list.extend(stack[-1], items)
            case "SETITEM" | "SETITEMS":
                items = _pop_items(stack, 2) if opcode.name == "SETITEM" else marked_items
                pairs = zip(items[::2], items[1::2], strict=True)
                dict.update(stack[-1], {key: value for key, value in pairs if isinstance(key, str)})
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "GLOBAL" | "INST":
                stack.append(find_global(argument.replace(" ", ".")))
            case "STACK_GLOBAL":
                stack.append(find_global(".".join(_pop_items(stack, 2))))
            case "BINPERSID":
                stack.append(load_persistent(stack.pop()))
            case "REDUCE":
                function, arguments = _pop_items(stack, 2)
                stack.append(function(*arguments))
            case "BUILD":
                stack.pop()  # attributes, such as a state dict's `_metadata`, hold no weights
            case name:
                raise ValueError(f"the pickle opcode {name} is not one that torch.save writes")
    return stack.pop()


def _pop_items(stack: list[Any], count: int) -> list[Any]:
    return [stack.pop() for _ in range(count)][::-1]
