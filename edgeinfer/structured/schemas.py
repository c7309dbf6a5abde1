"""Tool definitions and JSON schemas: validation, size limits and queries."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from edgeinfer.common.errors import InputError, UnsupportedError
from edgeinfer.common.options import Options, format_value, suggest_name
from edgeinfer.structured import keywords, schema_rewrites
from edgeinfer.structured.references import resolve_reference

MAX_BYTES = 128 * 1024
MAX_DEPTH = 64
MAX_REFERENCE_DEPTH = 1000  # bounds the recursion of llguidance's compiler
MAX_PROPERTIES = 400

Schema = Mapping[str, Any]
Tools = dict[str, Schema]  # the parameter schema of each function, by name

_COMBINATORS = ("$ref", "allOf", "anyOf", "oneOf")
# Keys under which other APIs, or mistakes, put a function's parameter schema.
_MISPLACED_SCHEMA_KEYS = (
    "input_schema", "inputSchema", "args_schema", "schema", "arguments", "params", "properties", "parameters",
)  # fmt: skip
_JSON_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}


def get_function(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the function definition of a tool, which may lack OpenAI's {"type": "function"} wrapper."""
    function = tool.get("function")
    return function if isinstance(function, Mapping) else tool


def get_offered_tools(options: Options) -> Tools:
    """Validates `options.tools`, and returns those that `options.tool_choice` allows the model to call."""
    tools: Tools = {}
    for tool in options.tools:
        function = get_function(tool)
        name = function.get("name")
        parameters = function.get("parameters")
        if not (name and isinstance(name, str) and name.isprintable() and isinstance(parameters, Mapping | None)):
            raise InputError(
                f"tools contains the invalid definition {format_value(tool)}",
                hint="give each function a name, and a schema as its parameters",
            )
        misplaced_keys = [key for key in _MISPLACED_SCHEMA_KEYS if function.get(key) or tool.get(key)]
        if not parameters and misplaced_keys:
            raise InputError(
                f"tool {format_value(name)} has {format_value(misplaced_keys[0])} where it is ignored, so it would "
                "take no arguments",
                hint="give the schema as 'parameters', beside the name",
            )
        if name in tools:
            raise InputError(f"tools has two functions named {format_value(name)}", hint="rename one")
        tools[name] = parameters or {"properties": {}}
    match options.tool_choice:
        case "none":
            return {}
        case "required" if not tools:
            raise InputError("tool_choice is 'required', but there are no tools", hint="pass tools, or omit it")
        case {"function": {"name": name}}:
            if name not in tools:
                hint = suggest_name(name, [*tools, "auto", "none", "required"]) or "add it to tools"
                raise InputError(f"tool_choice names {format_value(name)}, which is not in tools", hint=hint)
            return {name: tools[name]}
    return tools


def get_strict_tool_names(options: Options) -> set[str]:
    return {function["name"] for function in map(get_function, options.tools) if function.get("strict") is True}


def prepare_schema(schema: Schema, label: str, *, is_strict: bool = True) -> Schema:
    """Validates `schema` and returns it rewritten for llguidance. `label` names it in error messages.

    Unless `is_strict`, constraints that cannot be enforced are dropped instead of rejected.
    """
    _check_limits(schema, label)
    keywords.check_keywords(schema, label, is_strict=is_strict)
    narrowed = schema_rewrites.narrow_schema(schema)
    return narrowed if is_strict else schema_rewrites.relax_schema(narrowed)


def prepare_tools(tools: Tools, strict_names: set[str]) -> Tools:
    prepared = {
        name: prepare_schema(parameters, f"tool {format_value(name)}", is_strict=name in strict_names)
        for name, parameters in tools.items()
    }
    _check_size(tools, "tools")
    return prepared


def _check_limits(schema: Schema, label: str) -> None:
    """Rejects schemas that would exhaust the compiler's time or stack, or need a download."""
    _check_size(schema, label)
    reference_depths: dict[str, int] = {}  # the deepest use of each target; a chain passes through each at most once
    has_inner_id = False
    for depth, objects in enumerate(_iterate_levels(schema), 1):
        if depth > MAX_DEPTH:
            raise InputError(f"{label} nests deeper than the limit of {MAX_DEPTH} levels", hint="flatten it with $defs")
        for item in objects:
            if isinstance(item.get("$ref"), str):
                reference_depths[item["$ref"]] = depth
            for names in (item.get("properties"), item.get("required")):
                if isinstance(names, Mapping | list | tuple) and len(names) > MAX_PROPERTIES:
                    raise InputError(
                        f"{label} has an object of {len(names)} properties, over the limit of {MAX_PROPERTIES}",
                        hint="split it",
                    )
            has_inner_id |= depth > 1 and isinstance(item.get("$id"), str)
    for reference in reference_depths:
        if not reference.startswith("#"):
            raise UnsupportedError(
                f"{label} has the remote $ref {format_value(reference)}, which is never fetched",
                hint="copy its target into $defs",
            )
    if has_inner_id and reference_depths:  # One reference could then have several targets.
        raise UnsupportedError(f"{label} has both $ref and an inner $id", hint="remove the $id")
    total_depth = sum(reference_depths.values())
    if total_depth > MAX_REFERENCE_DEPTH:
        raise InputError(
            f"the references of {label} could nest {total_depth} levels deep, over the limit of {MAX_REFERENCE_DEPTH}",
            hint="use fewer definitions",
        )


def _check_size(value: Mapping[str, Any], label: str) -> None:
    size = len(json.dumps(value))
    if size > MAX_BYTES:
        raise InputError(f"{label} is {size} bytes of JSON, over the limit of {MAX_BYTES}", hint="shorten it")


def _iterate_levels(value: Any) -> Iterator[list[Schema]]:
    """Yields the objects at each nesting level of a JSON value. Arrays count as levels."""
    level = [value]
    while containers := [item for item in level if isinstance(item, Mapping | list | tuple)]:
        yield [item for item in containers if isinstance(item, Mapping)]
        level = [child for item in containers for child in (item.values() if isinstance(item, Mapping) else item)]


def get_properties(schema: Schema) -> Schema:
    properties = schema.get("properties")
    return properties if isinstance(properties, Mapping) else {}


def get_required(schema: Schema) -> list[str]:
    required = schema.get("required")
    return list(map(str, required)) if isinstance(required, list | tuple) else []


def has_combinator(schema: Schema) -> bool:
    return any(keyword in schema for keyword in _COMBINATORS)


def close_parameters(parameters: Schema) -> Schema:
    """Returns the schema of an object with only the listed properties, unless `parameters` allows others."""
    properties = parameters.get("properties")
    is_complete = isinstance(properties, Mapping) and all(key in properties for key in get_required(parameters))
    defaults = {"additionalProperties": False} if is_complete and not has_combinator(parameters) else {}
    return {**defaults, **parameters, "type": "object"}


def get_plain_string_choices(schema: Any) -> list[str] | None:
    """Returns the `enum` of a string schema, an empty list if it allows any string, and None for any other schema."""
    if not isinstance(schema, Mapping) or schema.get("type") != "string" or has_combinator(schema):
        return None
    if schema.keys() & {"const", "format", "maxLength", "minLength", "pattern"}:
        return None
    if "enum" not in schema:
        return []
    choices = schema["enum"]
    is_valid = isinstance(choices, list) and choices and all(isinstance(choice, str) for choice in choices)
    return choices if is_valid else None


def get_json_type(value: Any) -> str:
    return _JSON_TYPES.get(type(value), "null")


def get_parameter_types(parameters: Schema, key: str) -> set[str]:
    """Returns the JSON types that a parameter's schema names, with integer as number. The schema may be invalid."""
    types: set[str] = set()
    pending = [get_properties(parameters).get(key)]
    visited = set()
    while pending:
        schema = pending.pop()
        if not isinstance(schema, Mapping) or id(schema) in visited:
            continue
        visited.add(id(schema))
        for keyword, value in schema.items():
            items = value if isinstance(value, list | tuple) and keyword != "const" else [value]
            if keyword == "type":
                types.update("number" if item == "integer" else str(item) for item in items)
            elif keyword in ("enum", "const"):
                types.update(map(get_json_type, items))
            elif keyword == "$ref":
                pending.append(resolve_reference(parameters, value))
            elif keyword in _COMBINATORS:
                pending += items
    return types
