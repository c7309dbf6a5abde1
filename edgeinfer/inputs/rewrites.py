"""Rewrites of a conversation that keep its meaning. `normalization` applies those that a chat template needs.

Each function returns new messages and leaves its argument unchanged. None moves a user's or tool's text into a message
of a trusted role.
"""

import hashlib
import json
import re
from collections.abc import Callable, Mapping
from itertools import groupby, takewhile
from typing import Any

from edgeinfer.checkpoint.tokenizer.template import REASONING_KEYS
from edgeinfer.inputs.messages import (
    SYSTEM_ROLES,
    JsonArguments,
    Message,
    get_function,
    has_content,
    join_content,
    update_function,
)

Rewrite = Callable[[list[Message]], list[Message]]

_MESSAGE_SEPARATOR = "\n\n"
_SHORT_ID = re.compile("[A-Za-z0-9]{9}")  # the only ids that Mistral's templates accept
_ACKNOWLEDGMENT = "OK."


def map_calls(messages: list[Message], convert: Callable[[dict[str, Any]], dict[str, Any]]) -> list[Message]:
    return [
        {**message, "tool_calls": [convert(call) for call in message["tool_calls"]]}
        if "tool_calls" in message
        else message
        for message in messages
    ]


def rename_role(messages: list[Message], old_role: str, new_role: str) -> list[Message]:
    return [{**message, "role": new_role} if message["role"] == old_role else message for message in messages]


def merge_leading_system_messages(messages: list[Message]) -> list[Message]:
    count = count_leading_system_messages(messages)
    return [_merge_messages(messages[:count]), *messages[count:]] if count > 1 else messages


def move_later_system_messages(messages: list[Message]) -> list[Message]:
    """Leaves each at its position, so that it applies from that turn on and the earlier turns stay cached."""
    count = count_leading_system_messages(messages)
    return [*messages[:count], *move_system_messages(messages[count:])]


def move_system_messages(messages: list[Message]) -> list[Message]:
    """Moves the content of system messages into the adjacent user message, or into a new one."""
    rewritten: list[Message] = []
    for _, group in groupby(messages, lambda message: message["role"] in ("user", *SYSTEM_ROLES)):
        run = list(group)
        if any(message["role"] in SYSTEM_ROLES for message in run):
            run = [{**_merge_messages(run), "role": "user"}]
        rewritten += run
    return rewritten


def merge_consecutive_turns(messages: list[Message]) -> list[Message]:
    runs: list[list[Message]] = []
    for message in messages:
        previous = runs[-1][-1] if runs else {}
        has_same_role = message["role"] == previous.get("role") and message["role"] in ("user", "assistant")
        # Templates write a message's text before its calls, so text after a call stays a turn of its own.
        if has_same_role and ("tool_calls" in message or "tool_calls" not in previous):
            runs[-1].append(message)
        else:
            runs.append([message])
    return [_merge_messages(run) for run in runs]


def insert_missing_turns(messages: list[Message]) -> list[Message]:
    """Starts the conversation with a user turn, and ends each tool exchange with an assistant turn."""
    count = count_leading_system_messages(messages)
    rewritten = messages[:count]
    if count == len(messages) or messages[count]["role"] == "assistant":
        rewritten.append({"role": "user", "content": [""]})
    for message in messages[count:]:
        previous = rewritten[-1] if rewritten else {}
        if message["role"] == "user" and (previous.get("role") == "tool" or "tool_calls" in previous):
            rewritten.append({"role": "assistant", "content": [_ACKNOWLEDGMENT]})
        rewritten.append(message)
    return rewritten


def split_text_from_calls(messages: list[Message]) -> list[Message]:
    """Makes the text beside tool calls a turn of its own, for templates that render only the calls."""
    rewritten: list[Message] = []
    for message in messages:
        if "tool_calls" in message and has_content(message["content"]):
            rewritten += [{"role": message["role"], "content": message["content"]}, {**message, "content": []}]
        else:
            rewritten.append(message)
    return rewritten


def drop_text_beside_calls(messages: list[Message]) -> list[Message]:
    return [{**message, "content": []} if "tool_calls" in message else message for message in messages]


def split_parallel_calls(messages: list[Message]) -> list[Message]:
    """Gives each tool call its own turn, followed by its result."""
    linked = add_call_ids(messages)
    rewritten: list[Message] = []
    index = 0
    while index < len(messages):
        if len(messages[index].get("tool_calls", ())) < 2:
            rewritten.append(messages[index])
            index += 1
            continue
        turn = linked[index]
        results = list(takewhile(lambda message: message["role"] == "tool", linked[index + 1 :]))
        index += 1 + len(results)
        for call in turn["tool_calls"]:
            rewritten.append({**turn, "tool_calls": [call]})
            rewritten += [result for result in results if _has_id(result, call)]
            results = [result for result in results if not _has_id(result, call)]
            turn = {"role": turn["role"], "content": []}
        rewritten += results
    return rewritten


def add_call_ids(messages: list[Message]) -> list[Message]:
    """Gives an id to each call and result without one. The ids are deterministic, so the prefix cache still matches."""
    rewritten: list[Message] = []
    pending_calls: list[dict[str, Any]] = []
    for index, message in enumerate(messages):
        if "tool_calls" in message:
            calls = [
                {**call, "id": _get_id(call, "id") or _make_short_id(f"{index}.{call_index}")}
                for call_index, call in enumerate(message["tool_calls"])
            ]
            pending_calls = [*pending_calls, *calls] if rewritten and "tool_calls" in rewritten[-1] else list(calls)
            message = {**message, "tool_calls": calls}
        if message["role"] == "tool":
            call_id = _pop_call_id(pending_calls, message)
            message = {**message, "tool_call_id": call_id or _get_id(message, "tool_call_id") or _make_short_id(index)}
        rewritten.append(message)
    return rewritten


def shorten_call_ids(messages: list[Message]) -> list[Message]:
    shortened = map_calls(add_call_ids(messages), lambda call: {**call, "id": _make_short_id(call["id"])})
    return [
        {**message, "tool_call_id": _make_short_id(message["tool_call_id"])} if message["role"] == "tool" else message
        for message in shortened
    ]


def add_result_names(messages: list[Message]) -> list[Message]:
    """Gives each tool result without a name that of the function that was called."""
    rewritten: list[Message] = []
    names_by_id: dict[str, object] = {}
    for message, linked in zip(messages, add_call_ids(messages), strict=True):
        for call in linked.get("tool_calls", ()):
            names_by_id[call["id"]] = get_function(call).get("name")
        if message["role"] == "tool" and not _get_id(message, "name") and linked["tool_call_id"] in names_by_id:
            message = {**message, "name": names_by_id[linked["tool_call_id"]]}
        rewritten.append(message)
    return rewritten


def wrap_calls(messages: list[Message]) -> list[Message]:
    """Converts each call to OpenAI's form, with a "type" and a "function"."""

    def wrap_call(call: dict[str, Any]) -> dict[str, Any]:
        if get_function(call) is not call:
            return {"type": "function", **call}
        function = {key: call[key] for key in ("name", "arguments") if key in call}
        return {**call, "type": "function", "function": function}

    return map_calls(messages, wrap_call)


def wrap_malformed_arguments(messages: list[Message]) -> list[Message]:
    """Makes arguments that are no JSON object the value of one, for templates that iterate over them."""

    def wrap_arguments(call: dict[str, Any]) -> dict[str, Any]:
        arguments = get_function(call)["arguments"]
        return call if isinstance(arguments, Mapping) else update_function(call, arguments={"arguments": arguments})

    return map_calls(messages, wrap_arguments)


def encode_arguments(messages: list[Message], *, only_if_passed_as_text: bool) -> list[Message]:
    """Converts each call's arguments to JSON text."""

    def encode_call(call: dict[str, Any]) -> dict[str, Any]:
        arguments = get_function(call)["arguments"]
        if isinstance(arguments, JsonArguments):
            return update_function(call, arguments=arguments.text)
        if only_if_passed_as_text or isinstance(arguments, str):
            return call
        return update_function(call, arguments=dump_json(arguments))

    return map_calls(messages, encode_call)


def fill_null_content(messages: list[Message]) -> list[Message]:
    return [message if message["content"] else {**message, "content": [""]} for message in messages]


def add_empty_reasoning(messages: list[Message]) -> list[Message]:
    return [
        {**message, "reasoning_content": ""}
        if message["role"] == "assistant" and not message.keys() & REASONING_KEYS
        else message
        for message in messages
    ]


def add_reasoning_key(messages: list[Message]) -> list[Message]:
    """Copies each message's reasoning to the key "reasoning"."""
    return [
        {"reasoning": get_reasoning(message), **message} if get_reasoning(message) else message for message in messages
    ]


def get_reasoning(message: Message) -> str:
    return next((message[key] for key in REASONING_KEYS if isinstance(message.get(key), str)), "")


def dump_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=repr, skipkeys=True)


def count_leading_system_messages(messages: list[Message]) -> int:
    return len(list(takewhile(lambda message: message["role"] in SYSTEM_ROLES, messages)))


def _merge_messages(messages: list[Message]) -> Message:
    if len(messages) == 1:
        return messages[0]
    merged = {key: value for key, value in messages[0].items() if key not in REASONING_KEYS}
    merged["content"] = join_content((message["content"] for message in messages), _MESSAGE_SEPARATOR)
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    if calls:
        merged["tool_calls"] = calls
    reasoning = _MESSAGE_SEPARATOR.join(filter(None, map(get_reasoning, messages)))
    if reasoning:
        merged["reasoning_content"] = reasoning
    return merged


def _get_id(fields: Mapping[str, Any], key: str) -> str:
    value = fields.get(key)
    return str(value) if isinstance(value, str | int) else ""


def _has_id(result: Message, call: Mapping[str, Any]) -> bool:
    return bool(result["tool_call_id"] == call["id"])


def _pop_call_id(pending_calls: list[dict[str, Any]], result: Message) -> str | None:
    """Removes the call that `result` belongs to, matched by id, else by name, else by order, and returns its id."""
    result_id = _get_id(result, "tool_call_id")
    name = _get_id(result, "name")
    by_id = (index for index, call in enumerate(pending_calls) if call["id"] == result_id)
    by_name = (index for index, call in enumerate(pending_calls) if _get_id(get_function(call), "name") == name)
    index = next(by_id, None)
    if index is None:
        index = next(by_name, 0)
    return pending_calls.pop(index)["id"] if pending_calls else None


def _make_short_id(seed: str | int) -> str:
    if isinstance(seed, str) and _SHORT_ID.fullmatch(seed):
        return seed
    return hashlib.sha256(str(seed).encode(errors="replace")).hexdigest()[:9]
