"""Validates chat messages and converts them to one internal representation. No model is needed."""

import dataclasses
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from edgeinfer.checkpoint.tokenizer.template import REASONING_KEYS
from edgeinfer.common.errors import InputError, InputTypeError, prefix_errors
from edgeinfer.common.options import format_value
from edgeinfer.common.results import ToolCall
from edgeinfer.embeddings import Embeddings
from edgeinfer.media.images import EncodedImage, RawImage, parse_image_part

Part = str | Embeddings | RawImage | EncodedImage
# "content" is a list of `Part`, empty if it was null. "tool_calls", if present, is a non-empty list of dicts.
Message = dict[str, Any]

SYSTEM_ROLES = ("system", "developer")


class PartList(list[Part]):
    """Content that the caller passed as a list of parts. String content is parsed to a plain list of one string."""


class JsonArguments(dict[str, Any]):
    """Tool call arguments that the caller passed as JSON text, as OpenAI's API does."""

    text: str


def parse_messages(messages: Sequence[object]) -> list[Message]:
    return [_parse_message(message, f"message {index}") for index, message in enumerate(messages)]


def get_function(call: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the name and arguments of a tool call, which may lack OpenAI's "function" wrapper."""
    function = call.get("function")
    return function if isinstance(function, Mapping) else call


def update_function(call: Mapping[str, Any], **fields: Any) -> dict[str, Any]:
    """Returns a copy of a tool call in which the function has `fields`."""
    function = get_function(call)
    return {**call, **fields} if function is call else {**call, "function": {**function, **fields}}


def join_content(contents: Iterable[Sequence[Part]], separator: str = "") -> list[Part]:
    """Concatenates the non-empty contents. Adjacent strings become one part, since some models separate parts."""
    joined: list[Part] = [""]
    for index, content in enumerate(filter(has_content, contents)):
        for part in [separator, *content] if index else content:
            if isinstance(part, str) and isinstance(joined[-1], str):
                joined[-1] += part
            else:
                joined.append(part)
    return [part for part in joined if has_content([part])] or [""]


def replace_content(message: Message, content: object) -> dict[str, Any]:
    """Returns the message as the template receives it, with `content`. Null content is an absent key."""
    fields = {**message, "content": content}
    if not message["content"]:
        del fields["content"]
    return fields


def has_content(content: Sequence[Part]) -> bool:
    return any(not isinstance(part, str) or part for part in content)


def _convert_to_dict(value: Any) -> object:
    """Converts a dataclass or a Pydantic model, such as a message of the openai library. Other values pass through."""
    if isinstance(value, type):
        return value
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value.model_dump() if hasattr(value, "model_dump") else value


def _parse_message(message: object, location: str) -> Message:
    message = _convert_to_dict(message)
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InputTypeError(
            f"{location} is {format_value(message)}", hint="pass a dict with a 'role' string and a 'content'"
        )
    # OpenAI clients send null for an absent field, while templates test whether the field is defined.
    parsed = {key: value for key, value in message.items() if value is not None}

    # An empty reasoning field must not hide a filled one with another name.
    if any(isinstance(parsed.get(key), str) and parsed[key] for key in REASONING_KEYS):
        for key in REASONING_KEYS:
            if isinstance(parsed.get(key), str) and not parsed[key]:
                del parsed[key]

    calls = parsed.pop("tool_calls", ())
    if not isinstance(calls, list | tuple):
        raise InputTypeError(f"the tool_calls of {location} are {format_value(calls)}", hint="pass a list of calls")
    if calls:
        parsed["tool_calls"] = [_parse_call(call, location) for call in calls]

    content = parsed.get("content")
    is_null_turn = "content" in message and message["role"] in ("assistant", "tool")
    if isinstance(content, str):
        parsed["content"] = [content]
    elif isinstance(content, list | tuple):
        parts = PartList(_parse_part(part, f"part {index} of {location}") for index, part in enumerate(content))
        parsed["content"] = parts or [""]
    elif content is None and (calls or is_null_turn or parsed.keys() & REASONING_KEYS):
        parsed["content"] = []
    else:
        raise InputTypeError(
            f"the content of {location} is {format_value(content)}", hint="pass a string or a list of parts"
        )
    return parsed


def _parse_part(part: object, location: str) -> Part:
    match _convert_to_dict(part):
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "embeddings", "embeddings": values}:
            return Embeddings(values)
        case {"type": "image" | "image_url", **fields}:
            with prefix_errors(location):
                return parse_image_part(fields)
    raise InputError(
        f"{location} is {format_value(part)}",
        hint="pass {'type': 'text', 'text': string}, "
        "{'type': 'image', 'image': path} or {'type': 'embeddings', 'embeddings': array}",
    )


def _parse_call(call: object, location: str) -> dict[str, Any]:
    if isinstance(call, ToolCall):
        return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
    call = _convert_to_dict(call)
    if not isinstance(call, Mapping):
        raise InputTypeError(
            f"{location} has the tool call {format_value(call)}",
            hint="pass a dict with a name and arguments",
        )
    fields = {key: _convert_to_dict(value) for key, value in call.items() if value is not None}
    function = get_function(fields)
    arguments = function.get("arguments", function.get("parameters"))  # the second is Llama's name for them
    if isinstance(arguments, str) and function is not fields:
        # The openai library orders the arguments before the name, and some templates print the function as JSON.
        fields["function"] = {key: value for key, value in function.items() if key != "arguments"}
    return update_function(fields, arguments=_parse_arguments(arguments))


def _parse_arguments(arguments: object) -> object:
    """Decodes JSON text, since templates expect the object. Null and blank text mean no arguments."""
    if not isinstance(arguments, str):
        return {} if arguments is None else arguments
    try:
        value = json.loads(arguments) if arguments.strip() else None
    except (ValueError, RecursionError):  # the text may be a model's malformed output
        return arguments
    if not isinstance(value, dict | None):
        return value
    decoded = JsonArguments(value or {})
    decoded.text = arguments if value else "{}"
    return decoded
