"""Adapts a conversation to what its chat template supports.

The decision is made on a skeleton of the conversation, in which a unique marker replaces each message's content and
each call's arguments. A template supports the conversation if it renders the skeleton without raising and with every
marker. Such a conversation is left unchanged, so it renders as in transformers. Any other gets as few rewrites as make
its skeleton render.
"""

import logging
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from edgeinfer.checkpoint.tokenizer.template import REASONING_KEYS
from edgeinfer.common.errors import InputError
from edgeinfer.common.options import format_value
from edgeinfer.inputs import rewrites
from edgeinfer.inputs.messages import (
    Message,
    get_function,
    has_content,
    replace_content,
    update_function,
)
from edgeinfer.inputs.rewrites import Rewrite
from edgeinfer.inputs.template_probe import TemplateProbe

_STANDARD_ROLES = ("system", "developer", "user", "assistant", "tool")
_MARKER_PATTERN = re.compile(r"skeleton(\d+)x\d*y")

# In the order of application. Of two rewrites that solve the same problem, the later one is preferred.
_REWRITES: tuple[Rewrite, ...] = (
    partial(rewrites.rename_role, old_role="function", new_role="tool"),  # OpenAI's former name for the role
    rewrites.move_system_messages,
    rewrites.merge_leading_system_messages,
    rewrites.move_later_system_messages,
    rewrites.merge_consecutive_turns,
    rewrites.drop_text_beside_calls,
    rewrites.split_text_from_calls,
    rewrites.split_parallel_calls,
    rewrites.shorten_call_ids,
    rewrites.add_call_ids,
    rewrites.add_result_names,
    rewrites.wrap_calls,
    rewrites.wrap_malformed_arguments,
    rewrites.insert_missing_turns,
    rewrites.fill_null_content,
    rewrites.add_empty_reasoning,
)
# Splitting text from calls can break the alternation of roles, and dropping it loses it, so each is a separate attempt.
_EXCLUDED_REWRITES = (
    (rewrites.drop_text_beside_calls, rewrites.split_text_from_calls),
    (rewrites.drop_text_beside_calls,),
    (rewrites.split_text_from_calls,),
)

_logger = logging.getLogger("edgeinfer")


def normalize_messages(
    messages: list[Message], probe: TemplateProbe, variables: Mapping[str, Any], tool_fallbacks: Sequence[Rewrite]
) -> list[Message]:
    """Returns `messages` in a form that the template renders completely, given `variables`.

    `tool_fallbacks` convert tool calls and results to text. They are tried in order, if no other rewrite suffices.
    If the template raises for every form, the messages are returned as they are, so that rendering reports its error.
    """
    if not probe.knows_developer_role():
        messages = rewrites.rename_role(messages, "developer", "system")
    skeleton = [_make_skeleton(message, index) for index, message in enumerate(messages)]
    selected = _select_rewrites(skeleton, probe, variables, tool_fallbacks)
    if selected is None:
        _report_omitted(messages, _find_omitted(skeleton, probe, variables) or [])
    elif rewrites.drop_text_beside_calls in selected:
        _logger.warning("the chat template cannot render an assistant's text beside its tool calls, so it is omitted")
    return _fill_required_fields(_apply_rewrites(messages, selected or []), probe)


def _select_rewrites(
    skeleton: list[Message], probe: TemplateProbe, variables: Mapping[str, Any], tool_fallbacks: Sequence[Rewrite]
) -> list[Rewrite] | None:
    """Returns a minimal list of rewrites with which the template supports `skeleton`, or None if there is none."""

    def is_sufficient(candidates: Sequence[Rewrite]) -> bool:
        return _find_omitted(_apply_rewrites(skeleton, candidates), probe, variables) == []

    for fallback in [[], *([rewrite] for rewrite in tool_fallbacks)]:
        if is_sufficient(fallback):
            return fallback
        for excluded in _EXCLUDED_REWRITES:
            # One exception hides the next, so start from all rewrites and remove each that is unnecessary.
            selected = [rewrite for rewrite in _REWRITES if rewrite not in excluded]
            if not is_sufficient([*fallback, *selected]):
                continue
            for rewrite in list(selected):
                remaining = [other for other in selected if other is not rewrite]
                if is_sufficient([*fallback, *remaining]):
                    selected = remaining
            return [*fallback, *selected]
    return None


def _apply_rewrites(messages: list[Message], selected: Sequence[Rewrite]) -> list[Message]:
    for rewrite in selected:
        messages = rewrite(messages)
    return messages


def _fill_required_fields(messages: list[Message], probe: TemplateProbe) -> list[Message]:
    """Fixes what no marker can reveal: a field that the template would print blank, or in the wrong form."""
    null_messages = [message for message in messages if not message["content"]]
    if any("tool_calls" not in message or not probe.accepts_null_content() for message in null_messages):
        messages = rewrites.fill_null_content(messages)
    if any("tool_calls" in message for message in messages):
        if probe.requires_call_ids():
            messages = rewrites.add_call_ids(messages)
        if probe.requires_result_name():
            messages = rewrites.add_result_names(messages)
        arguments_type = probe.get_arguments_type()
        if arguments_type != "object":
            messages = rewrites.encode_arguments(messages, only_if_passed_as_text=arguments_type == "either")
    if any(map(rewrites.get_reasoning, messages)) and probe.reads_only_reasoning_key():
        messages = rewrites.add_reasoning_key(messages)
    return messages


def _make_skeleton(message: Message, index: int) -> Message:
    """Reasoning gets no marker, since templates omit that of earlier turns by design."""
    skeleton: Message = {key: "Reasoning" if key in REASONING_KEYS else value for key, value in message.items()}
    if has_content(message["content"]):
        skeleton["content"] = [f"skeleton{index}xy"]
    if "tool_calls" in message:
        skeleton["tool_calls"] = []
        for call_index, call in enumerate(message["tool_calls"]):
            marker = f"skeleton{index}x{call_index}y"
            arguments = get_function(call)["arguments"]
            marked = dict.fromkeys(arguments or ["key"], marker) if isinstance(arguments, Mapping) else marker
            skeleton["tool_calls"].append(update_function(call, arguments=marked))
    return skeleton


def _find_omitted(skeleton: list[Message], probe: TemplateProbe, variables: Mapping[str, Any]) -> list[str] | None:
    """Returns the markers that the template omits, or None if it raises."""
    messages = [
        replace_content(message, "".join(message["content"])) for message in _fill_required_fields(skeleton, probe)
    ]
    texts = [message.get("content", "") for message in messages]
    texts += [str(get_function(call)["arguments"]) for message in messages for call in message.get("tool_calls", ())]
    markers = sorted({match[0] for match in _MARKER_PATTERN.finditer(" ".join(texts))})
    return probe.find_omitted(messages, markers, variables)


def _report_omitted(messages: list[Message], markers: list[str]) -> None:
    """Raises for an unknown role. Otherwise warns, since a template may render only one turn by design."""
    indices = sorted({int(index) for index in _MARKER_PATTERN.findall(" ".join(markers))})
    for index in indices:
        role = messages[index]["role"]
        if role not in _STANDARD_ROLES:
            raise InputError(
                f"the chat template omits messages with the role {format_value(role)}",
                hint="use 'system', 'user', 'assistant' or 'tool'",
            )
    if indices:
        _logger.warning("the chat template omits all or part of the messages at the indices %s", format_value(indices))
