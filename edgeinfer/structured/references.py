"""Traversal of a JSON schema, and its local `$ref` pointers."""

from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

# Keywords whose value maps names to schemas, and keywords whose value is a schema or a list of schemas.
SCHEMA_MAP_KEYWORDS = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
SUBSCHEMA_KEYWORDS = {"allOf", "anyOf", "oneOf", "items", "prefixItems", "additionalItems", "additionalProperties"}


def resolve_reference(root: Any, reference: object) -> Any:
    """Returns the value at the JSON pointer `reference`, or None if there is none."""
    value = root
    for key in unquote(str(reference)).split("/")[1:]:
        if isinstance(value, list | tuple):
            value = {str(index): item for index, item in enumerate(value)}
        value = value.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(value, Mapping) else None
    return value


def dereference(root: Any, schema: Any) -> Any:
    """Follows `$ref` from `schema` to a schema without one. Returns None for a cycle or a missing target."""
    visited = set()
    while isinstance(schema, Mapping) and "$ref" in schema:
        if id(schema) in visited:
            return None
        visited.add(id(schema))
        schema = resolve_reference(root, schema["$ref"])
    return schema


def iterate_subschemas(root: Mapping[str, Any]) -> Iterator[Any]:
    """Yields `root` and each schema in it once. Constants that look like schemas are skipped."""
    pending: list[Any] = [root]
    visited = set()
    while pending:
        schema = pending.pop()
        if isinstance(schema, list | tuple):
            pending += schema
        elif isinstance(schema, Mapping) and id(schema) not in visited:
            visited.add(id(schema))
            yield schema
            for keyword, value in schema.items():
                if keyword in SCHEMA_MAP_KEYWORDS and isinstance(value, Mapping):
                    pending += value.values()
                elif keyword in SUBSCHEMA_KEYWORDS:
                    pending.append(value)
                elif keyword == "$ref":
                    pending.append(resolve_reference(root, value))


def rebase_references(schema: Any, pointer: str) -> Any:
    """Returns a copy of `schema` whose references stay valid when it is embedded at `pointer` in another schema."""
    if isinstance(schema, list | tuple):
        return [rebase_references(item, pointer) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    rebased = {}
    for key, value in schema.items():
        if key == "$ref" and str(value)[:2] in ("#", "#/"):
            rebased[key] = pointer + value[1:]
        elif not (key in ("$id", "$schema") and isinstance(value, str)):
            rebased[key] = rebase_references(value, pointer)
    return rebased
