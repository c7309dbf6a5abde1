"""Typed access to the settings in a checkpoint's JSON files."""

import json
import reprlib
import sys
from collections.abc import Callable, Mapping
from enum import Enum
from pathlib import Path
from typing import Any, Final, TypeVar, cast

from edgeinfer.checkpoint.files import make_damaged_file_error, read_bytes
from edgeinfer.common.errors import CheckpointError, UnsupportedError

T = TypeVar("T")


class Required(Enum):
    """The sentinel for the `default` of a setting that must be present."""

    REQUIRED = "required"


REQUIRED: Final = Required.REQUIRED


class Config:
    """A read-only view of a JSON object, in which null counts as absent. `origin` names the object in errors."""

    def __init__(self, values: Mapping[str, Any], origin: str) -> None:
        self._values_with_nulls = dict(values)
        self._values = {key: value for key, value in values.items() if value is not None}
        self.origin = origin

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def keys(self) -> list[str]:
        return list(self._values)

    def as_dict(self) -> dict[str, Any]:
        return dict(self._values)

    def to_json(self) -> str:
        """Keeps the nulls, which `with_defaults` distinguishes from absent keys."""
        return json.dumps(self._values_with_nulls, indent=1)

    def get(self, key: str, default: Any = None) -> Any:
        """Returns the value without validating it."""
        return self._values.get(key, default)

    def get_size(self, key: str, default: int | Required = REQUIRED, *, limit: int = 2**24) -> int:
        """Returns a positive integer. `limit` rejects an implausible value before memory is allocated for it."""

        def is_valid(value: Any) -> bool:
            # A script that scales a length writes it as a float, such as 131072.0.
            return type(value) in (int, float) and 0 < value <= limit and value == int(value)

        return int(self._get_validated(key, default, f"an integer from 1 to {limit}", is_valid))

    def get_number(self, key: str, default: float | Required = REQUIRED) -> float:
        def is_finite(value: Any) -> bool:
            return type(value) in (int, float) and abs(value) <= sys.float_info.max

        return float(self._get_validated(key, default, "a finite number", is_finite))

    def get_flag(self, key: str, default: bool | Required = REQUIRED) -> bool:
        return self._get_validated(key, default, "true or false", lambda value: isinstance(value, bool))

    def get_string(self, key: str, default: str | Required = REQUIRED) -> str:
        return self._get_validated(key, default, "a string", lambda value: isinstance(value, str))

    def get_section(self, key: str) -> "Config":
        """Returns a nested object, or an empty `Config` if it is absent."""
        values: Mapping[str, Any] = self._get_validated(key, {}, "an object", lambda value: isinstance(value, Mapping))
        return Config(values, f"{self.origin}: {key}")

    def with_defaults(self, **defaults: Any) -> "Config":
        """Returns a copy with values for the keys that the file omits. An explicit null still disables its setting."""
        return Config(defaults | self._values_with_nulls, self.origin)

    def with_overrides(self, **overrides: Any) -> "Config":
        return Config(self._values_with_nulls | overrides, self.origin)

    def require_values(self, **supported_values: Any) -> None:
        """Raises `UnsupportedError` if one of these settings is present with a different value."""
        for key, value in supported_values.items():
            if self.get(key, value) != value:
                raise UnsupportedError(
                    f"{self.origin}: {key} is {reprlib.repr(self.get(key))}, which is not supported",
                    hint=f"use a model in which it is {json.dumps(value)}",
                )

    def make_invalid_error(self, key: str, expected: str) -> CheckpointError:
        """Returns the error for a setting whose value does not match the description `expected`."""
        actual = reprlib.repr(self._values[key]) if key in self else "missing"
        return CheckpointError(f"{self.origin}: {key} is {actual}", hint=f"it must be {expected}")

    def _get_validated(self, key: str, default: T | Required, expected: str, is_valid: Callable[[Any], bool]) -> T:
        if key not in self and not isinstance(default, Required):
            return default
        if not is_valid(self.get(key)):
            raise self.make_invalid_error(key, expected)
        return cast(T, self._values[key])


def parse_object(data: str | bytes | bytearray, path: Path) -> dict[str, Any]:
    """Returns the JSON object in `data`. `path` names its origin in errors."""
    try:
        values = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise make_damaged_file_error(
            path, f"invalid JSON: {error}", "correct it if it was edited, or download it again"
        ) from error
    if not isinstance(values, dict):
        raise make_damaged_file_error(path, "it holds no JSON object")
    return values


def read_config(path: Path, *, optional: bool = False) -> Config:
    """Returns the settings in a JSON file, or an empty `Config` if it is `optional` and absent."""
    values = {} if optional and not path.exists() else parse_object(read_bytes(path), path)
    return Config(values, str(path))
