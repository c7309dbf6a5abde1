"""Parses tool calls in any ToolCallFormat, including the deviations that models commonly make."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from edgeinfer.structured import schemas
from edgeinfer.structured.literals import LiteralParser, parse_literal
from edgeinfer.structured.scanner import ParseError, Parser, Scanner, get_first_lexeme
from edgeinfer.structured.schemas import Schema, Tools
from edgeinfer.structured.tool_formats import (
    HERMES_START_TAG,
    JsonArguments,
    PythonArguments,
    RawStringArguments,
    TagArguments,
    ToolCallFormat,
)

CODE_FENCE = "```"
CDATA_START = "<![CDATA["
_CDATA_END = "]]>"
_NON_WORD = re.compile(r"\W")
_NAME_CHARACTER = re.compile(r"[\w.-]")
_NON_NAME_CHARACTER = re.compile(r"[^\w.-]")
_MAX_KEY_LENGTH = 256

# The keys of a call object, in order of precedence.
_NAME_KEYS = ("name", "tool_name", "function", "tool")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "params", "input")
_METADATA_KEYS = ("type", "id", "tool_call_id")


class FunctionCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


class CallParser:
    """Reads calls to `tools`. A call to any other function is a parse error."""

    def __init__(self, scanner: Scanner, call_format: ToolCallFormat, tools: Tools) -> None:
        self.format = call_format
        self._delimiters = call_format.without_json_syntax
        self._scanner = scanner
        self._tools = tools
        self._names = sorted(tools, key=len, reverse=True)

    def read_section(self, on_calls: Callable[[list[FunctionCall]], None]) -> Parser[None]:
        """Reads one section, or one call if the format has no sections. Passes each call on once it is complete."""
        scanner = self._scanner
        delimiters = self._delimiters
        yield from scanner.expect(delimiters.section_start)
        if self.format.allows_empty_section and (yield from scanner.attempt(self._read_empty_list())):
            return
        yield from self._read_call("", on_calls)
        if delimiters.section_start:
            while (yield from scanner.attempt(self._read_call(delimiters.separator, on_calls))):
                pass
            yield from scanner.attempt(scanner.expect(delimiters.section_end, is_closing=True))
        for trailer in (delimiters.turn_end, delimiters.separator, ";", ","):
            yield from scanner.attempt(scanner.expect(trailer, is_closing=True))

    def _read_empty_list(self) -> Parser[None]:
        yield from self._scanner.expect("[]")
        yield from self._scanner.expect(self._delimiters.section_end, is_closing=True)

    def _read_call(self, separator: str, on_calls: Callable[[list[FunctionCall]], None]) -> Parser[None]:
        scanner = self._scanner
        delimiters = self._delimiters
        yield from scanner.expect(separator + delimiters.call_start)
        name = ""
        if self.format.is_call_object:
            calls = yield from self._read_call_objects()
        else:
            name = yield from self._read_name()
            yield from scanner.attempt(scanner.expect(delimiters.call_id))
            yield from scanner.expect(delimiters.name_end, name=name)
            calls = [FunctionCall(name, (yield from self._read_arguments(name)))]
        yield from scanner.expect(delimiters.call_end, name=name, is_closing=True)
        on_calls(calls)

    def _read_name(self) -> Parser[str]:
        scanner = self._scanner
        yield from scanner.skip_whitespace()
        for name in self._names:
            if (yield from scanner.accept(name)):
                if _NAME_CHARACTER.match((yield from scanner.peek())):
                    break
                return name
        raise ParseError

    def _read_arguments(self, name: str) -> Parser[dict[str, Any]]:
        scanner = self._scanner
        match self.format.arguments:
            case JsonArguments():
                return _convert_arguments((yield from LiteralParser(scanner).read_value()))
            case PythonArguments():
                return (yield from LiteralParser(scanner, allows_inner_quotes=True).read_members("(", "="))
            case RawStringArguments(quote=quote):
                return (yield from LiteralParser(scanner, raw_quote=quote).read_members("{", ":"))
            case TagArguments() as tags:
                return (yield from self._read_tag_arguments(tags, name))

    def _read_call_objects(self) -> Parser[list[FunctionCall]]:
        """Reads a call object or a list of them, optionally in a code fence. Closing tags may enclose several."""
        scanner = self._scanner
        is_fenced = yield from scanner.attempt(read_fence_start(scanner))
        calls: list[FunctionCall] = []

        def read_json_calls() -> Parser[None]:
            if calls:
                for separator in ",;":
                    yield from scanner.attempt(scanner.expect(separator))
            if self.format.is_untagged and not (yield from scanner.look_ahead(self._expect_call_prefix())):
                raise ParseError
            value = yield from LiteralParser(scanner).read_value()
            items = value if value and isinstance(value, list) else [value]
            calls.extend([self._convert_call_object(item) for item in items])

        yield from read_json_calls()
        if is_fenced or self._delimiters.call_end:
            while (yield from scanner.attempt(read_json_calls())):
                pass
        if is_fenced:
            yield from scanner.expect(CODE_FENCE, is_closing=True)
        return calls

    def _expect_call_prefix(self) -> Parser[None]:
        """Rejects other JSON at its first member, so that it streams as text without delay."""
        scanner = self._scanner
        yield from scanner.attempt(scanner.expect("["))
        yield from scanner.expect("{")
        yield from scanner.skip_whitespace()
        quote = yield from scanner.read_character()
        if quote not in "\"'":
            raise ParseError
        for key in (*_NAME_KEYS, *_ARGUMENT_KEYS, *_METADATA_KEYS):
            if (yield from scanner.accept(key + quote)):
                if key == "name":
                    yield from scanner.expect(f":{quote}")
                    yield from self._read_name()
                return
        raise ParseError

    def _convert_call_object(self, value: Any) -> FunctionCall:
        if not isinstance(value, dict):
            raise ParseError
        if isinstance(value.get("function"), dict):  # OpenAI's wrapper
            value = value["function"]
        is_untagged = self.format.is_untagged
        if not is_untagged and len(value) == 1:
            [(key, member)] = value.items()
            if key in self._tools and isinstance(member, dict):  # {"NAME": ARGUMENTS}, as in Apertus
                return FunctionCall(key, member)
        name_keys = [key for key in (*_NAME_KEYS, self.format.name_key) if key in value]
        argument_keys = [key for key in (*_ARGUMENT_KEYS, self.format.arguments_key) if key in value]
        name = value[name_keys[0]] if name_keys else None
        if not isinstance(name, str) or name not in self._tools:
            raise ParseError
        other_members = {key: value[key] for key in value if key not in (*name_keys, *argument_keys, *_METADATA_KEYS)}
        if is_untagged and (other_members or not argument_keys):  # data, or a copy of the tool's definition
            raise ParseError
        if argument_keys:
            return FunctionCall(name, _convert_arguments(value[argument_keys[0]]))
        if not other_members.keys() <= schemas.get_properties(self._tools[name]).keys():
            raise ParseError
        return FunctionCall(name, other_members)  # arguments written beside the name

    def _read_tag_arguments(self, tags: TagArguments, name: str) -> Parser[dict[str, Any]]:
        scanner = self._scanner
        parameters = self._tools[name]
        arguments: dict[str, Any] = {}
        while (yield from scanner.attempt(scanner.expect((tags.separator if arguments else "") + tags.key_start))):
            key = yield from scanner.read_before(get_first_lexeme(tags.key_end))
            if len(key) > _MAX_KEY_LENGTH:
                raise ParseError
            yield from scanner.expect(tags.key_end)
            text = yield from self._read_tag_value(tags, name)
            arguments[key.strip()] = _convert_tag_value(text, parameters, key.strip())
        # Without a closing tag, only the schema shows whether the model stopped before the last argument.
        if (yield from scanner.is_finished()) and not arguments.keys() >= set(schemas.get_required(parameters)):
            raise ParseError
        return arguments

    def _read_tag_value(self, tags: TagArguments, name: str) -> Parser[str]:
        """Reads up to the first `value_end` that another argument or the end of the call follows."""
        scanner = self._scanner
        leading_padding = tags.key_end[len(tags.key_end.rstrip()) :]
        trailing_padding = tags.value_end.removesuffix(tags.value_end.lstrip())
        yield from scanner.accept(leading_padding)
        start = scanner.position
        is_cdata = tags.uses_cdata and (yield from scanner.attempt(self._read_cdata()))
        while True:
            if not (yield from scanner.attempt(scanner.read_before(get_first_lexeme(tags.value_end)))):
                yield from self._read_unclosed_value(start)
                end = scanner.position
                break
            end = scanner.position
            if (yield from scanner.attempt(self._expect_value_end(tags, name))):
                break
            yield from scanner.read_character()
        text = scanner.buffer[start:end].removesuffix(trailing_padding)
        return text.removeprefix(CDATA_START).removesuffix(_CDATA_END) if is_cdata else text

    def _read_cdata(self) -> Parser[None]:
        if not (yield from self._scanner.accept(CDATA_START)):
            raise ParseError
        yield from self._scanner.read_before(_CDATA_END)

    def _read_unclosed_value(self, start: int) -> Parser[None]:
        """Reads a last value that `call_end` closes, because the model omitted `value_end`."""
        terminator = get_first_lexeme(self._delimiters.call_end)
        if not terminator or self._scanner.position != start:
            raise ParseError
        yield from self._scanner.read_before(terminator)

    def _expect_value_end(self, tags: TagArguments, name: str) -> Parser[None]:
        scanner = self._scanner
        yield from scanner.expect(tags.value_end)
        if (yield from scanner.look_ahead(scanner.expect(tags.separator + tags.key_start))):
            return
        if not (yield from scanner.look_ahead(scanner.expect(self._delimiters.call_end, name=name, is_closing=True))):
            raise ParseError


def read_fence_start(scanner: Scanner) -> Parser[None]:
    """Consumes the opening of a Markdown code block, with its language name."""
    yield from scanner.expect(CODE_FENCE)
    yield from scanner.read_until(_NON_WORD)


def read_unknown_call_start(scanner: Scanner, tools: Tools) -> Parser[None]:
    """Consumes `{"name": NAME, "arguments"`, where NAME is not in `tools`, after any opening tag and bracket."""
    for prefix in (HERMES_START_TAG, "["):
        yield from scanner.attempt(scanner.expect(prefix))
    yield from scanner.expect('{"name": "')
    if (yield from scanner.read_until(_NON_NAME_CHARACTER)) in tools:
        raise ParseError
    yield from scanner.expect('", "')
    key = yield from scanner.read_until(_NON_WORD)
    if key not in ("arguments", "parameters"):
        raise ParseError


def _convert_arguments(value: Any) -> dict[str, Any]:
    """Accepts an object, an object encoded as a string, and null or an empty string for no arguments."""
    if value is None or value == "":
        return {}
    arguments = parse_literal(value) if isinstance(value, str) else value
    if not isinstance(arguments, dict):
        raise ParseError
    return arguments


def _convert_tag_value(text: str, parameters: Schema, key: str) -> Any:
    """Strings are unquoted between tags, so only the schema distinguishes 12 from "12"."""
    if schemas.get_plain_string_choices(schemas.get_properties(parameters).get(key)) is not None:
        return text
    try:
        value = parse_literal(text)
    except ParseError:
        return text
    if isinstance(value, str) and not text.lstrip().startswith('"'):  # Single quotes are part of the text.
        return text
    types = schemas.get_parameter_types(parameters, key)
    return text if "string" in types and schemas.get_json_type(value) not in types else value
