"""Finds out which conversations a chat template supports, by rendering small ones and inspecting the text."""

from __future__ import annotations

import functools
import hashlib
import json
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeVar, cast

from edgeinfer.checkpoint import Tokenizer
from edgeinfer.common.errors import InputError
from edgeinfer.common.options import format_value

_Method = TypeVar("_Method", bound=Callable[..., Any])
_RawMessage = dict[str, Any]

_MAX_CACHED_RESULTS = 1024
_MARKER = "probemarker"
# Printing a list escapes the newline, so finding these verbatim shows that the template read each part's text.
_PART_TEXTS = ("first\nprobe", "second\nprobe")
_CALL_ID = "probe0001"
_FUNCTION_NAME = "probe_function"
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}, "required": []}
_TOOLS = [{"type": "function", "function": {"name": _FUNCTION_NAME, "description": "Runs", "parameters": _PARAMETERS}}]
_USER = {"role": "user", "content": "Question"}
_ASSISTANT = {"role": "assistant", "content": "Reply"}
_RESULT = {"role": "tool", "tool_call_id": _CALL_ID, "name": _FUNCTION_NAME, "content": "Result"}


def _make_call_message(arguments: object, call_id: str | None = _CALL_ID) -> _RawMessage:
    call = {"type": "function", "function": {"name": _FUNCTION_NAME, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [{**call, "id": call_id} if call_id else call]}


_CALL = _make_call_message({"key": "value"})


class _Position(NamedTuple):
    """A conversation, and the index of the message whose content is probed."""

    messages: list[_RawMessage]
    message_index: int


# Templates often have separate code for a role's first, later and tool-calling messages.
_SYSTEM = {"role": "system"}
_POSITIONS = {
    "user": [_Position([_USER], 0)],
    "system": [_Position([_SYSTEM, _USER], 0), _Position([_USER, _ASSISTANT, _SYSTEM, _USER], 2)],
    "assistant": [_Position([_USER, _ASSISTANT, _USER], 1), _Position([_USER, _CALL, _RESULT], 1)],
    "tool": [_Position([_USER, _CALL, _RESULT], 2), _Position([_USER, _ASSISTANT, _RESULT], 2)],
}
_POSITIONS["developer"] = _POSITIONS["system"]

_PROBES: weakref.WeakKeyDictionary[Tokenizer, dict[bool, TemplateProbe]] = weakref.WeakKeyDictionary()


def get_template_probe(tokenizer: Tokenizer, *, with_tools: bool) -> TemplateProbe:
    """Returns the probe that lives as long as `tokenizer`. A checkpoint may have a separate template for tools."""
    probes = _PROBES.setdefault(tokenizer, {})
    return probes.setdefault(with_tools, TemplateProbe(weakref.proxy(tokenizer), with_tools))


def _cache_result(method: _Method) -> _Method:
    """Caches per instance. `functools.cache` would keep every probe alive."""

    @functools.wraps(method)
    def get_result(probe: TemplateProbe, *arguments: Any) -> Any:
        return probe.get_cached((method.__name__, *arguments), lambda: method(probe, *arguments))

    return cast(_Method, get_result)


class TemplateProbe:
    def __init__(self, tokenizer: Tokenizer, with_tools: bool) -> None:
        self._tokenizer = tokenizer
        self._tools = _TOOLS if with_tools else None
        self._results: dict[object, Any] = {}

    def get_cached(self, key: object, compute: Callable[[], Any]) -> Any:
        try:
            return self._results[key]
        except KeyError:
            if len(self._results) >= _MAX_CACHED_RESULTS:
                self._results.clear()
        return self._results.setdefault(key, compute())

    def find_omitted(
        self, messages: Sequence[_RawMessage], markers: Sequence[str], variables: Mapping[str, Any]
    ) -> list[str] | None:
        """Returns the `markers` that are absent from the rendered `messages`, or None if the template raises."""

        def compute() -> list[str] | None:
            text = self._render(messages, variables)
            return None if text is None else [marker for marker in markers if marker not in text]

        try:
            key = json.dumps([messages, variables], default=format_value)
        except (TypeError, ValueError, RecursionError):  # a message has an extra field that is not JSON
            return compute()
        omitted: list[str] | None = self.get_cached(hashlib.sha256(key.encode()).digest(), compute)
        return omitted

    def accepts_parts(self, role: str, text_part_count: int = 1) -> bool:
        """Whether the template renders the text of each part in a message of `role`, wherever it renders a string."""
        return self._accepts_parts(role if role in _POSITIONS else "user", text_part_count > 1)

    @_cache_result
    def _accepts_parts(self, role: str, several_parts: bool) -> bool:
        texts = _PART_TEXTS if several_parts else _PART_TEXTS[:1]
        parts = [{"type": "text", "text": text} for text in texts]
        accepted = False
        for position in _POSITIONS[role]:
            with_parts = self._render_at(position, role, parts)
            if all(text in with_parts for text in texts):
                accepted = True
            elif _MARKER in self._render_at(position, role, _MARKER):
                return False
        return accepted

    @_cache_result
    def knows_developer_role(self) -> bool:
        """Whether the template renders the role, other than by printing whichever role it is given."""
        position = _POSITIONS["system"][0]
        text = self._render_at(position, "developer", _MARKER)
        with_unknown_role = self._render_at(position, "proberole", _MARKER)
        return _MARKER in text and text.lower() != with_unknown_role.lower().replace("proberole", "developer")

    @_cache_result
    def reads_only_reasoning_key(self) -> bool:
        """Whether the template reads "reasoning", and neither of the keys that transformers fills from it."""
        with_aliases, with_reasoning = (
            self._render([_USER, {**_ASSISTANT, key: _MARKER}]) or "" for key in ("reasoning_content", "reasoning")
        )
        return _MARKER in with_reasoning and _MARKER not in with_aliases

    @_cache_result
    def get_arguments_type(self) -> Literal["object", "text", "either"]:
        """Returns the form in which the template takes a call's arguments.

        "either" means that it prints them unconverted, which gives valid JSON only for JSON text.
        """
        arguments = {"key": _MARKER}
        with_object, with_text = (
            self._render([_USER, _make_call_message(value), _RESULT]) or ""
            for value in (arguments, json.dumps(arguments))
        )
        if json.dumps(arguments) not in with_text:
            return "object"
        if _MARKER not in with_object:
            return "text"
        return "either" if repr(arguments) in with_object else "object"

    @_cache_result
    def accepts_null_content(self) -> bool:
        """Whether a message with tool calls may lack content, without an exception or a printed null."""
        without_content = {key: value for key, value in _CALL.items() if key != "content"}
        text = self._render([_USER, without_content, _RESULT])
        with_empty_string = self._render([_USER, _CALL, _RESULT]) or ""
        return text is not None and all(text.count(null) <= with_empty_string.count(null) for null in ("None", "null"))

    @_cache_result
    def requires_call_ids(self) -> bool:
        result = {key: value for key, value in _RESULT.items() if key != "tool_call_id"}
        without_ids = [_USER, _make_call_message({"key": "value"}, call_id=None), result]
        return self._leaves_blank([_USER, _CALL, _RESULT], without_ids, _CALL_ID)

    @_cache_result
    def requires_result_name(self) -> bool:
        result = {key: value for key, value in _RESULT.items() if key != "name"}
        return self._leaves_blank([_USER, _CALL, {**result, "name": _MARKER}], [_USER, _CALL, result], _MARKER)

    def _leaves_blank(self, complete: list[_RawMessage], incomplete: list[_RawMessage], value: str) -> bool:
        """Whether the template prints `value` for `complete`, and a blank or a null in its place for `incomplete`."""
        text = self._render(complete) or ""
        blanks = [text.replace(value, blank) for blank in ("", "None")] + [text.replace(f'"{value}"', "null")]
        return value in text and self._render(incomplete) in blanks

    def _render_at(self, position: _Position, role: str, content: object) -> str:
        messages = list(position.messages)
        messages[position.message_index] = {**messages[position.message_index], "role": role, "content": content}
        return self._render(messages) or ""

    def _render(self, messages: Sequence[_RawMessage], variables: Mapping[str, Any] | None = None) -> str | None:
        try:
            return self._tokenizer.render_chat(messages, **(variables or {"tools": self._tools}))
        except InputError:
            return None
