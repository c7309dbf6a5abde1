"""Prepares a prompt that is appended to a session's existing conversation."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from edgeinfer.checkpoint import Tokenizer
from edgeinfer.common.errors import InputError
from edgeinfer.common.options import Options, format_value
from edgeinfer.embeddings import NO_ID
from edgeinfer.inputs.prepared import InputEncoder, PreparedPrompt
from edgeinfer.inputs.prompt import Prompt, has_messages, parse_prompt, prepare_prompt, tokenize_prompt
from edgeinfer.models.info import ModelInfo
from edgeinfer.structured.schemas import get_offered_tools

_MAX_TURN_END_TOKENS = 3  # a template writes the stop token within this many tokens after an assistant message


def prepare_continuation(
    prompt: Prompt, history_ids: list[int], options: Options, info: ModelInfo, encoder: InputEncoder
) -> PreparedPrompt:
    """Returns the tokens that follow `history_ids`, which end in a completion. Ids and embeddings pass unchanged."""
    tokenizer = info.tokenizer
    if tokenizer is None or not (isinstance(prompt, str) or has_messages(prompt)):
        return prepare_prompt(prompt, options, info, encoder)
    parse_prompt(prompt, options.attention_mask)  # so that errors give the index among the caller's own messages
    if options.chat and tokenizer.has_template:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return _prepare_messages(messages, history_ids, options, info, encoder)
    if isinstance(prompt, str):
        prompt = tokenizer.encode(prompt, add_special_tokens=False)
        if not prompt:
            raise InputError("the prompt is empty, as its text gives no tokens", hint="pass at least one token")
    return prepare_prompt(prompt, options, info, encoder)


def _prepare_messages(
    messages: Any, history_ids: list[int], options: Options, info: ModelInfo, encoder: InputEncoder
) -> PreparedPrompt:
    """A template renders only whole conversations, so this renders after a dummy turn and then removes that turn."""
    dummy_ids = _tokenize_dummy_turn(messages, options, info)
    prepared = prepare_prompt(_prepend_dummy_turn("1", messages), options, info, encoder, history_ids)
    start = len(dummy_ids)
    if not start or prepared.ids[:start].tolist() != dummy_ids:
        raise InputError(
            "the chat template rewrites earlier turns for these messages, so they cannot be appended",
            hint="pass the whole conversation to generate, which reuses its cache",
        )
    tokenizer = info.tokenizer
    if tokenizer is not None and options.tools and NO_ID not in history_ids:
        _require_tools_in_history(options, tokenizer, dummy_ids, [*history_ids, *prepared.ids[start:].tolist()])
    # Do not repeat a stop token that the model has already generated.
    last_id = history_ids[-1]
    turn_end_ids = prepared.ids[start : start + _MAX_TURN_END_TOKENS].tolist()
    if last_id in turn_end_ids and last_id in info.stop_token_ids:
        start += turn_end_ids.index(last_id) + 1
    return prepared.drop_prefix(start)


def _prepend_dummy_turn(completion: str, messages: Any) -> list[Any]:
    return [{"role": "user", "content": "."}, {"role": "assistant", "content": completion}, *messages]


def _tokenize_dummy_turn(messages: Any, options: Options, info: ModelInfo) -> list[int]:
    """Returns the tokens up to the end of the dummy completion, found by rendering two different completions."""
    # Some templates render an assistant message differently when only tool results follow it.
    only_tool_results = all(message["role"] == "tool" for message in messages)
    probe = [{**(messages[0] if only_tool_results else {"role": "user"}), "content": "."}]
    options = replace(options, continue_final_message=False)
    first_ids = tokenize_prompt(_prepend_dummy_turn("1", probe), options, info)
    second_ids = tokenize_prompt(_prepend_dummy_turn("2", probe), options, info)
    for suffix_length, (first, second) in enumerate(zip(first_ids[::-1], second_ids[::-1], strict=False)):
        if first != second:
            return first_ids[: len(first_ids) - suffix_length]
    return []


def _require_tools_in_history(
    options: Options, tokenizer: Tokenizer, removed_ids: list[int], session_ids: list[int]
) -> None:
    """Most templates list the tools at the start of a conversation, which is removed with the dummy turn."""
    removed_text, session_text = (
        tokenizer.decode((token_id for token_id in ids if token_id != NO_ID), skip_special_tokens=False)
        for ids in (removed_ids, session_ids)
    )
    for name in get_offered_tools(options):
        if name in removed_text and name not in session_text:
            raise InputError(
                f"the session began without the tool {format_value(name)}, and tools are listed only at the start",
                hint="pass it from the first call on, or pass the whole conversation to generate",
            )
