"""Rejects schema keywords that llguidance accepts but would not enforce as the user intends."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from edgeinfer.common.errors import InputError, UnsupportedError
from edgeinfer.common.options import format_value
from edgeinfer.structured.references import SUBSCHEMA_KEYWORDS, iterate_subschemas

CONSTRAINT_KEYWORDS = {*SUBSCHEMA_KEYWORDS, "properties", "patternProperties", "dependentSchemas"} | {
    "$ref", "$dynamicRef", "$recursiveRef", "type", "const", "enum", "not", "if", "then", "else", "format",
    "pattern", "minLength", "maxLength", "multipleOf", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum",
    "minItems", "maxItems", "uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems", "required",
    "minProperties", "maxProperties", "propertyNames", "dependencies", "dependentRequired", "unevaluatedProperties",
}  # fmt: skip
_ANNOTATION_KEYWORDS = {
    "$schema", "$id", "$anchor", "$dynamicAnchor", "$vocabulary", "$comment", "$defs", "definitions", "title",
    "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "contentEncoding",
    "contentMediaType", "contentSchema",
}  # fmt: skip
_KNOWN_KEYWORDS = CONSTRAINT_KEYWORDS | _ANNOTATION_KEYWORDS
_TYPE_NAMES = ("string", "integer", "number", "boolean", "array", "object", "str", "int", "float", "bool", "list")

_MAX_EXACT_INTEGER = 2**53  # llguidance stores numbers as doubles.
MAX_MAGNITUDE = 9_223_372_030_000_000_000  # It stores their integer parts as int64.
_BOUND_KEYWORDS = (("minimum", "exclusiveMinimum", -1), ("maximum", "exclusiveMaximum", 1))


class RoundedBound(NamedTuple):
    """A bound that a double cannot represent exactly, and the inclusive bound that replaces it."""

    keyword: str
    inclusive_keyword: str
    value: int


def check_keywords(schema: Mapping[str, Any], label: str, *, is_strict: bool) -> None:
    """`label` names the schema in error messages. Unless `is_strict`, minProperties need not be enforceable."""
    for subschema in iterate_subschemas(schema):
        _check_is_schema(subschema, label, is_root=subschema is schema)
        _check_constants(subschema, label)
        _check_bounds(subschema, label)
        if is_strict and not can_enforce_min_properties(subschema):
            raise UnsupportedError(
                f"{label} has minProperties {format_value(subschema['minProperties'])}, which the model could satisfy "
                "by repeating a key",
                hint=f"list the keys in required, or lower it to {_count_required(subschema) + 1}",
            )


def can_enforce_min_properties(schema: Mapping[str, Any]) -> bool:
    minimum = schema.get("minProperties")
    has_free_keys = schema.get("additionalProperties") is not False or schema.get("patternProperties")
    return not (has_free_keys and isinstance(minimum, int | float) and minimum > _count_required(schema) + 1)


def round_large_bounds(schema: Mapping[str, Any]) -> Iterator[RoundedBound]:
    """Rounds each bound of magnitude 2^53 or more toward the inside of the range."""
    for inclusive_keyword, exclusive_keyword, sign in _BOUND_KEYWORDS:
        for keyword in (inclusive_keyword, exclusive_keyword):
            value = schema.get(keyword)
            if isinstance(value, int | float) and abs(value) >= _MAX_EXACT_INTEGER:
                is_exclusive = keyword == exclusive_keyword or schema.get(exclusive_keyword) is True  # draft 4
                clamped = int(max(-(2**64), min(sign * value, 2**64)))
                bound = min(clamped - is_exclusive, MAX_MAGNITUDE)
                step = 10 ** max(bound.bit_length() - 53, 0)  # Its multiples are doubles that also print exactly.
                yield RoundedBound(keyword, inclusive_keyword, sign * (bound - bound % step))


def _count_required(schema: Mapping[str, Any]) -> int:
    required = schema.get("required")
    return len(set(map(str, required))) if isinstance(required, list | tuple) else 0


def _check_is_schema(schema: Mapping[str, Any], label: str, is_root: bool) -> None:
    """Unknown keywords are ignored, so an object that only resembles a schema would allow any value."""
    if schema.keys() & CONSTRAINT_KEYWORDS and schema.get("type") != "json_schema":
        return
    for key in ("schema", "json_schema"):
        if isinstance(schema.get(key), Mapping):
            raise InputError(
                f"{label} is wrapped in {format_value(key)}, so nothing would be enforced", hint="pass the inner schema"
            )
    unknown_keys = [key for key in schema if key not in _KNOWN_KEYWORDS and not str(key).startswith("x-")]
    invalid_keys = [key for key in unknown_keys if _is_type_description(schema[key])]
    if not invalid_keys and is_root and not schema.keys() & _ANNOTATION_KEYWORDS:
        invalid_keys = unknown_keys
    if invalid_keys:
        key = format_value(invalid_keys[0])
        raise InputError(
            f"{label} has {key}, which is not a JSON Schema keyword and enforces nothing",
            hint=f"write an object as {{'type': 'object', 'properties': {{{key}: {{'type': ...}}}}}}",
        )


def _is_type_description(value: Any) -> bool:
    return bool(value.keys() & CONSTRAINT_KEYWORDS) if isinstance(value, Mapping) else value in _TYPE_NAMES


def _check_constants(schema: Mapping[str, Any], label: str) -> None:
    pending = [schema.get("const"), schema.get("enum")]
    while pending:
        value = pending.pop()
        if isinstance(value, Mapping | list | tuple):
            pending += value.values() if isinstance(value, Mapping) else value
        elif isinstance(value, int | float) and abs(value) > _MAX_EXACT_INTEGER:
            raise UnsupportedError(
                f"{label} has the constant {format_value(value)}, and numbers beyond 2^53 lose precision",
                hint="make it a string",
            )


def _check_bounds(schema: Mapping[str, Any], label: str) -> None:
    lower = -MAX_MAGNITUDE
    upper = MAX_MAGNITUDE
    for bound in round_large_bounds(schema):
        if bound.inclusive_keyword == "minimum":
            lower = max(lower, bound.value)
        else:
            upper = min(upper, bound.value)
        if lower > upper:
            raise UnsupportedError(
                f"{label} has {bound.keyword} {format_value(schema[bound.keyword])}, so its range is empty once bounds "
                "beyond 2^53 are rounded inward",
                hint="widen the range, or use a string with a pattern",
            )
