"""Pydantic models of the objects inside a request: messages, tools and response formats."""

from __future__ import annotations

from collections.abc import Collection
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from edgeinfer.common.options import format_value, suggest_name
from edgeinfer.entrypoints.server.errors import APIError, MissingParameterError, UnsupportedParameterError
from edgeinfer.entrypoints.server.payloads import parse_embeddings, parse_image_url

_T = TypeVar("_T")
FailFastList = Annotated[list[_T], Field(fail_fast=True)]
# Templates write names and ids outside a message's content, where a control token would not be escaped.
_Identifier = Annotated[str, Field(max_length=256, pattern=r"^[^<>\[\]]*$")]


class StrictModel(BaseModel):
    """Rejects unknown fields and values of the wrong type."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    IGNORED_FIELDS: ClassVar[Collection[str]] = ()  # Clients send them, and they do not affect the output.

    @model_validator(mode="before")
    @classmethod
    def _normalize_fields(cls, data: Any) -> Any:
        """Treats null as absent, and a float such as 2.0 as an integer, as JSON does."""
        if not isinstance(data, dict):
            return data
        return {
            name: int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value
            for name, value in data.items()
            if value is not None and name not in cls.IGNORED_FIELDS
        }


class _HistoryModel(StrictModel):
    """Clients send earlier messages back with fields of their own, which are dropped before the chat template."""

    model_config = ConfigDict(extra="ignore")


class ImageURL(StrictModel):
    IGNORED_FIELDS = ("format", "mime_type")

    url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"


class ContentPart(_HistoryModel):
    type: Literal["text", "refusal", "image_url", "embeddings", "prompt_embeds"]
    text: str | None = None
    refusal: str | None = None
    image_url: ImageURL | None = None
    embeddings: str | None = None
    data: str | None = None  # For the type "prompt_embeds", which is vLLM's name for an embeddings part.

    @field_validator("image_url", mode="before")
    @classmethod
    def _wrap_url(cls, value: Any) -> Any:
        return {"url": value} if isinstance(value, str) else value

    def to_engine_part(self, path: str) -> dict[str, Any]:
        """`path` locates the part in the request, for error messages."""
        field_name = "data" if self.type == "prompt_embeds" else self.type
        value = getattr(self, field_name)
        param = f"{path}.{field_name}"
        if value is None:
            raise MissingParameterError(param)
        if self.type == "image_url":
            return {"type": "image", "image": parse_image_url(value.url, f"{param}.url")}
        if self.type in ("text", "refusal"):
            return {"type": "text", "text": value}
        return {"type": "embeddings", "embeddings": parse_embeddings(value, param)}


class _ToolCall(_HistoryModel):
    class Function(_HistoryModel):
        name: str
        arguments: str | dict[str, Any] = ""

    id: _Identifier | None = None
    type: Literal["function"] = "function"
    function: Function


class Message(_HistoryModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: FailFastList[ContentPart] | None = None
    name: _Identifier | None = None
    tool_call_id: _Identifier | None = None
    tool_calls: FailFastList[_ToolCall] | None = None
    reasoning_content: str | None = None
    reasoning: Any = None  # vLLM's name for reasoning_content. Some clients put an object here, which is dropped.
    refusal: str | None = None
    audio: Any = None
    function_call: Any = None

    @field_validator("content", mode="before")
    @classmethod
    def _wrap_text(cls, value: Any) -> Any:
        return [{"type": "text", "text": value}] if isinstance(value, str) else value

    @field_validator("reasoning")
    @classmethod
    def _keep_only_text(cls, value: Any) -> str | None:
        return value if isinstance(value, str) else None

    def to_engine_message(self, path: str) -> dict[str, Any]:
        """`path` locates the message in the request. The engine normalizes roles and reasoning for the template."""
        for name in ("audio", "function_call"):
            if getattr(self, name) is not None:
                raise UnsupportedParameterError(f"{path}.{name}")
        copied_fields = {"role", "name", "tool_call_id"}
        if self.role == "assistant":
            copied_fields |= {"tool_calls", "reasoning_content", "reasoning"}
        fields = self.model_dump(include=copied_fields, exclude_none=True)
        message = {name: value for name, value in fields.items() if value}
        if self.content is not None:
            parts = [part.to_engine_part(f"{path}.content[{index}]") for index, part in enumerate(self.content)]
            is_plain_text = len(parts) == 1 and parts[0]["type"] == "text"
            message["content"] = parts[0]["text"] if is_plain_text else parts
        elif self.role != "assistant":
            raise MissingParameterError(f"{path}.content")
        elif not self.tool_calls:
            message["content"] = self.refusal or ""
        return message


class Tool(StrictModel):
    IGNORED_FIELDS = ("cache_control",)

    class Function(StrictModel):
        IGNORED_FIELDS = ("type", "cache_control")

        name: Annotated[str, Field(pattern=r"^[\w.-]{1,128}$")]
        description: str | None = None
        parameters: dict[str, Any] | None = None
        strict: bool | None = None

    type: Literal["function"]
    function: Function


class ResponseFormat(StrictModel):
    class JsonSchema(StrictModel):
        name: str | None = None
        description: str | None = None
        strict: bool | None = None  # Unused, since every schema is enforced.
        definition: Annotated[dict[str, Any] | None, Field(alias="schema")] = None

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def get_schema(self) -> dict[str, Any] | None:
        """Returns the value of the `schema` option."""
        if self.type != "json_schema":
            if self.json_schema is not None:
                raise UnsupportedParameterError("response_format.json_schema", "use it with the type 'json_schema'")
            return None if self.type == "text" else {"type": "object"}
        if self.json_schema is None:
            raise MissingParameterError("response_format.json_schema")
        return {"type": "object"} if self.json_schema.definition is None else self.json_schema.definition


def convert_validation_error(error: ValidationError, field_names: Collection[str]) -> APIError:
    """Returns a 400 for the first invalid field."""
    details = error.errors(include_url=False)[0]
    location = details["loc"]
    if location[0] == "prompt":
        location = location[:1]  # Pydantic appends the name of the union member that it tried.
    param = "".join(f"[{key}]" if isinstance(key, int) else f".{key:.64}" for key in location)[1:]
    if details["type"] == "missing":
        return MissingParameterError(param)
    if details["type"] == "extra_forbidden":
        hint = suggest_name(param, field_names) or "omit it"
        return APIError(400, f"{param!r} is not a known parameter", hint=hint, param=param, code="unknown_parameter")
    message = details["msg"]
    hint = "it should be an object" if details["type"] == "model_type" else message[0].lower() + message[1:]
    return APIError(400, f"{param} is {format_value(details['input'])}", hint=hint, param=param, code="invalid_value")
