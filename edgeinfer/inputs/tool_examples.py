"""Makes up plausible arguments for a tool's example call. The schema is not validated yet, so it may be malformed."""

from collections.abc import Mapping
from itertools import count
from typing import Any

_MAX_DEPTH = 6
_MAX_VALUE_COUNT = 64  # references can make a small schema expand exponentially
# Two sets of values. A small model copies a placeholder such as "<name>", or a value that is the only one it has seen.
_PROPER_NOUNS = ("Aurora", "Juniper", "Harbor")
COMMON_NOUNS = ("paper lantern", "old harbor", "stone bridge")
_STRINGS_BY_FORMAT = {
    "date": ("2021-03-14", "2019-11-02"),
    "date-time": ("2021-03-14T09:30:00Z", "2019-11-02T17:45:00Z"),
    "email": ("aurora@example.com", "juniper@example.org"),
    "time": ("09:30:00Z", "17:45:00Z"),
    "uri": ("https://example.com", "https://example.org/news"),
}


def make_example_arguments(parameters: Mapping[str, Any], *, alternate: bool = False) -> dict[str, Any]:
    """Returns a value for each required parameter, or for each parameter if none is required.

    With `alternate`, the values differ from the default ones wherever the schema allows.
    """
    arguments = _ExampleBuilder(parameters, alternate).make_value({"type": "object", **parameters}, depth=0)
    return arguments if isinstance(arguments, dict) else {}


class _ExampleBuilder:
    def __init__(self, root_schema: Mapping[str, Any], alternate: bool) -> None:
        self._alternate = alternate
        self._root_schema = root_schema
        self._scalar_indices = count()
        self._value_count = 0

    def make_value(self, schema: object, depth: int) -> Any:
        self._value_count += 1
        if depth > _MAX_DEPTH or self._value_count > _MAX_VALUE_COUNT:
            return None
        fields = schema if isinstance(schema, Mapping) else {}
        match fields:
            case {"const": value}:
                return value
            case {"enum": list(values)} | {"examples": list(values)} if values:
                return values[int(self._alternate) % len(values)]
            case {"properties": Mapping() as properties}:
                return self._make_object(properties, fields.get("required"), depth)
            case {"$ref": str(reference)}:
                return self.make_value(self._resolve_reference(reference), depth + 1)
            case {"anyOf": list(branches)} | {"oneOf": list(branches)} | {"allOf": list(branches)} if branches:
                branch = next((branch for branch in branches if branch != {"type": "null"}), branches[0])
                return self.make_value(branch, depth + 1)
            case {"type": list(type_names)}:
                type_name = next((name for name in type_names if name != "null"), "null")
                return self.make_value({**fields, "type": type_name}, depth + 1)
            case {"type": "object"}:
                return {}
            case {"type": "array"}:
                return [self.make_value(fields.get("items"), depth + 1)]
        return self._make_scalar(fields)

    def _make_object(self, properties: Mapping[str, Any], required: object, depth: int) -> dict[str, Any]:
        keys = [key for key in properties if key in required] if isinstance(required, list | tuple) else []
        return {key: self.make_value(properties[key], depth + 1) for key in keys or properties}

    def _make_scalar(self, schema: Mapping[str, Any]) -> Any:
        """Each scalar of a call differs, so that the example shows which value belongs to which parameter."""
        index = next(self._scalar_indices)
        match schema.get("type"):
            case "null":
                return None
            case "boolean":
                return not self._alternate
            case "integer":
                return _clamp_to_bounds((18 if self._alternate else 7) + index, schema)
            case "number":
                return _clamp_to_bounds((5.5 if self._alternate else 4.5) + index, schema)
        nouns = COMMON_NOUNS if self._alternate else _PROPER_NOUNS
        formatted = _STRINGS_BY_FORMAT.get(str(schema.get("format")))
        return formatted[self._alternate] if formatted else nouns[index % len(nouns)]

    def _resolve_reference(self, reference: str) -> object:
        target: object = self._root_schema
        for key in reference.split("/")[1:]:
            target = target.get(key) if isinstance(target, Mapping) else None
        return target


def _clamp_to_bounds(value: float, schema: Mapping[str, Any]) -> float:
    minimum, maximum = schema.get("minimum"), schema.get("maximum")
    if isinstance(minimum, int | float):
        value = max(value, minimum)
    if isinstance(maximum, int | float):
        value = min(value, maximum)
    return value
