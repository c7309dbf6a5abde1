"""The grammar of tool calls in a ToolCallFormat, with arguments constrained to each tool's schema."""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from edgeinfer.common.errors import UnsupportedError
from edgeinfer.common.options import format_value
from edgeinfer.structured import schemas
from edgeinfer.structured.keywords import CONSTRAINT_KEYWORDS
from edgeinfer.structured.lark import GrammarBuilder, format_choice, format_literal, format_optional
from edgeinfer.structured.references import rebase_references, resolve_reference
from edgeinfer.structured.scanner import FUNCTION_NAME, get_first_lexeme
from edgeinfer.structured.schemas import Schema, Tools
from edgeinfer.structured.tool_formats import (
    JsonArguments,
    PythonArguments,
    RawStringArguments,
    TagArguments,
    ToolCallFormat,
)

_MAX_NATIVE_DEPTH = 6  # Deeper values, including those of recursive schemas, are written as JSON.
_PYTHON_STRING = r"""/'([^'\\\x00-\x1f]|\\['"\\nrt])*'/"""
_PYTHON_CONSTANTS = {"boolean": '"True" | "False"', "null": '"None"'}
_UNQUOTED_KEY_EXCLUDES = ":=,(){}[]<>\"'\n"


class CallGrammar:
    """`stop_texts` are the stop tokens as text. The grammar ends before one, since generation ends there."""

    def __init__(self, builder: GrammarBuilder, call_format: ToolCallFormat, stop_texts: Iterable[str]) -> None:
        self._builder = builder
        self._format = call_format
        self._stop_texts = [text for text in stop_texts if text]

    def add_section(self, tools: Tools, *, is_parallel: bool) -> str:
        """Returns an expression for one call to any of `tools`, or for one or more if `is_parallel`."""
        builder = self._builder
        call_format = self._format
        functions = format_choice(self._add_function(name, parameters) for name, parameters in tools.items())
        calls = builder.add_rule(f"{builder.add_delimiter(call_format.call_start)} {functions}")
        if is_parallel and call_format.supports_parallel_calls:
            calls = f"{calls} ({builder.add_delimiter(call_format.separator)} {calls})*"
        start = builder.add_delimiter(call_format.section_start)
        return builder.add_rule(f"{start} {calls} {self._add_closing(call_format.section_end)}")

    def _add_closing(self, delimiter: str) -> str:
        for stop_text in self._stop_texts:
            delimiter = delimiter.partition(stop_text)[0]
        return self._builder.add_delimiter(delimiter)

    def _add_function(self, name: str, parameters: Schema) -> str:
        builder = self._builder
        call_format = self._format
        parts = [
            format_literal(name),
            format_optional(builder.add_delimiter(call_format.call_id)),
            builder.add_delimiter(call_format.name_end.replace(FUNCTION_NAME, name)),
            self._add_arguments(name, parameters),
            self._add_closing(call_format.call_end.replace(FUNCTION_NAME, name)),
        ]
        return " ".join(parts)

    def _add_arguments(self, name: str, parameters: Schema) -> str:
        encoding = self._format.arguments
        if isinstance(encoding, JsonArguments):
            return self._builder.add_json(schemas.close_parameters(parameters), is_compact=encoding.is_compact)
        excluded = (
            [get_first_lexeme(encoding.key_end)] if isinstance(encoding, TagArguments) else _UNQUOTED_KEY_EXCLUDES
        )
        if not _has_plain_keys(parameters, excluded):
            raise UnsupportedError(
                f"the parameters of tool {format_value(name)} cannot be enforced in this model's tool-call format",
                hint=f"list them under properties, with none of {' '.join(''.join(excluded).split())} in a name",
            )
        if isinstance(encoding, TagArguments):
            return self._add_members(
                parameters, encoding.separator, lambda key, schema: self._add_tag(encoding, key, schema, parameters)
            )
        if isinstance(encoding, RawStringArguments):
            return self._add_raw_object(encoding, parameters, parameters, depth=0)
        members = self._add_members(
            parameters, ", ", lambda key, schema: f'{format_literal(key)} "=" {self._add_value(schema, parameters)}'
        )
        return f'"(" {members} ")"'

    def _add_members(
        self, schema: Schema, separator: str, add_member: Callable[[str, Any], str], *, sorts_keys: bool = False
    ) -> str:
        """Returns an expression for the properties of `schema` in order, of which optional ones may be omitted."""
        builder = self._builder
        properties = schemas.get_properties(schema)
        required = schemas.get_required(schema)
        keys = list(dict.fromkeys([*properties, *required]))
        if sorts_keys:
            keys.sort(key=str.lower)  # as Jinja's dictsort
        # The expressions for the keys from the current one on, if no member precedes them and if one does.
        without_predecessor = ""
        with_predecessor = ""
        for key in reversed(keys):
            if properties.get(key) is False and key not in required:
                continue
            member = builder.add_rule(add_member(key, properties.get(key, {})))
            first = f"{member} {with_predecessor}"
            following = f"{builder.add_delimiter(separator)} {member}"
            if key not in required:
                first = f"{first} | {without_predecessor}" if without_predecessor else format_optional(first)
                following = format_optional(following)
            without_predecessor = builder.add_rule(first)
            with_predecessor = builder.add_rule(f"{following} {with_predecessor}")
        return without_predecessor

    def _add_tag(self, tags: TagArguments, key: str, schema: Any, root: Schema) -> str:
        builder = self._builder
        choices = schemas.get_plain_string_choices(schema)
        if choices == []:
            value = builder.add_text_through(tags.value_end.lstrip())
        elif choices:
            value = format_choice(format_literal(choice + tags.value_end) for choice in choices)
        else:
            value = f"{self._add_json_value(schema, root)} {builder.add_delimiter(tags.value_end)}"
        key_start = builder.add_delimiter(tags.key_start)
        return f"{key_start} {format_literal(key)} {builder.add_delimiter(tags.key_end)} {value}"

    def _add_raw_object(self, encoding: RawStringArguments, schema: Schema, root: Schema, depth: int) -> str:
        def add_member(key: str, member: Any) -> str:
            return f'{format_literal(key)} ":" {self._add_value(member, root, depth)}'

        return f'"{{" {self._add_members(schema, ",", add_member, sorts_keys=encoding.sorts_keys)} "}}"'

    def _add_value(self, schema: Any, root: Schema, depth: int = 0) -> str:
        """Returns an expression for a value in a Python call or with raw strings. Their parser also accepts JSON."""
        native = self._add_native_value(schema, root, depth + 1) if depth < _MAX_NATIVE_DEPTH else None
        return self._builder.add_rule(native or self._add_json_value(schema, root))

    def _add_native_value(self, schema: Any, root: Schema, depth: int) -> str | None:
        """Returns None if `schema` has constraints that only llguidance's JSON grammar enforces."""
        if not isinstance(schema, Mapping):
            return None
        encoding = self._format.arguments
        is_python = isinstance(encoding, PythonArguments)
        constraints = schema.keys() & CONSTRAINT_KEYWORDS
        json_type = schema.get("type")
        choices = schemas.get_plain_string_choices(schema)
        if choices is not None:
            return self._add_string(choices, schema, root)
        if constraints == {"$ref"}:
            target = resolve_reference(root, schema["$ref"])
            return None if target is None else self._add_value(target, root, depth)
        if constraints == {"anyOf"} and isinstance(schema["anyOf"], list) and any(schema["anyOf"]):
            return " | ".join(self._add_value(item, root, depth) for item in schema["anyOf"] if item is not False)
        if constraints == {"type"} and str(json_type) in _PYTHON_CONSTANTS:
            return f"{_PYTHON_CONSTANTS[str(json_type)]} | {self._add_json_value(schema, root)}"
        if json_type == "array" and constraints == {"type", "items"} and isinstance(schema["items"], Mapping):
            item = self._add_value(schema["items"], root, depth)
            separator = '"," " "' if is_python else '","'
            return f'"[" ({item} ({separator} {item})*)? "]"'
        is_record = json_type == "object" and constraints <= {"type", "properties", "required", "additionalProperties"}
        if isinstance(encoding, RawStringArguments) and is_record:
            is_closed = schemas.close_parameters(schema).get("additionalProperties") is False
            if is_closed and _has_plain_keys(schema, _UNQUOTED_KEY_EXCLUDES):
                return self._add_raw_object(encoding, schema, root, depth)
        return None

    def _add_string(self, choices: list[str], schema: Schema, root: Schema) -> str:
        """`choices` is empty if any string is allowed."""
        builder = self._builder
        encoding = self._format.arguments
        if isinstance(encoding, RawStringArguments):
            quoted = [format_literal(choice + encoding.quote) for choice in choices]
            content = format_choice(quoted) if choices else builder.add_text_through(encoding.quote)
            return f"{builder.add_delimiter(encoding.quote)} {content}"
        single_quoted = [format_literal(repr(choice)) for choice in choices] or [_PYTHON_STRING]
        return format_choice([*single_quoted, self._add_json_value(schema, root)])

    def _add_json_value(self, schema: Any, root: Schema) -> str:
        standalone = {"allOf": [schema]}
        if '"$ref"' in json.dumps(schema):
            pointer = "#/$defs/root"
            standalone = rebase_references(standalone, pointer) | {"$defs": {"root": rebase_references(root, pointer)}}
        return self._builder.add_json(standalone, is_compact=isinstance(self._format.arguments, RawStringArguments))


def _has_plain_keys(schema: Schema, excluded: Iterable[str]) -> bool:
    """Returns whether `schema` lists its properties directly, with no text from `excluded` in their names."""
    properties = schema.get("properties", {})
    if not isinstance(properties, Mapping) or schemas.has_combinator(schema):
        return False
    return not any(text in key for key in (*properties, *schemas.get_required(schema)) for text in excluded)
