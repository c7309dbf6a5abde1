"""Derives delimiters from a chat template, by rendering probe messages and reading the text around the probes."""

import json
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from edgeinfer.structured.call_parser import CDATA_START
from edgeinfer.structured.completion_parser import CompletionParser, CompletionSyntax, ReasoningFormat
from edgeinfer.structured.scanner import FUNCTION_NAME, TAG, WILDCARD, get_first_lexeme, split_lexemes
from edgeinfer.structured.tool_formats import (
    ArgumentEncoding,
    JsonArguments,
    PythonArguments,
    RawStringArguments,
    TagArguments,
    ToolCallFormat,
)

Message = dict[str, Any]
Renderer = Callable[..., str | None]  # returns None if the template raises

QUESTION = {"role": "user", "content": "ProbeQuestion"}
CONTENT = "ProbeContent"
REASONING = "ProbeReasoning"
_STRING_VALUE = "ProbeValue"
_NUMBER_VALUE = 7531
_NAMES = ("probe_first", "probe_second")
_CALL_IDS = ("probeid01", "probeid02")
_STRING_KEY = "probe_key_a"
_NUMBER_KEY = "probe_key_b"
_ARGUMENTS = {_STRING_KEY: _STRING_VALUE, _NUMBER_KEY: _NUMBER_VALUE}
_PARAMETERS = {
    "type": "object",
    "properties": {
        _STRING_KEY: {"type": "string", "description": "A string"},
        _NUMBER_KEY: {"type": "integer", "description": "A number"},
    },
    "required": [],
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A probe", "parameters": _PARAMETERS}}
    for name in _NAMES
]

_OBJECT_ARGUMENTS = re.compile(
    rf"\{{\s*(?P<key_quote>\S*?){_STRING_KEY}(?P=key_quote)\s*:(?P<space>\s*)(?P<quote>\S+?){_STRING_VALUE}(?P=quote)"
    rf"\s*,\s*(?P=key_quote){_NUMBER_KEY}(?P=key_quote)\s*:\s*{_NUMBER_VALUE}\s*\}}"
)
_PYTHON_ARGUMENTS = re.compile(rf"""\({_STRING_KEY} ?= ?["']{_STRING_VALUE}["'], ?{_NUMBER_KEY} ?= ?"?\d+"?\)""")
_TAG_ARGUMENTS = re.compile(f"{_STRING_KEY}(.+?){_STRING_VALUE}(.+?){_NUMBER_KEY}(.+?){_NUMBER_VALUE}", re.DOTALL)
_REASONING_BLOCK = re.compile(rf"(?P<start>(?:{TAG.pattern})\w*)\s*{REASONING}\s*(?P<end>{TAG.pattern})")
_ID_MEMBER = re.compile(rf', ?"id": ?"{WILDCARD}"')
_ID_FIELD = re.compile(rf"(?:{TAG.pattern}){WILDCARD}(?={TAG.pattern})")


class _CallSyntax(NamedTuple):
    """The part of a format that one rendered call determines."""

    name_end: str
    arguments: ArgumentEncoding
    remainder: str  # the text after the arguments


class ContentDelimiters(NamedTuple):
    start: str = ""
    end: str = ""


def make_call_messages(call_count: int = 1, arguments: object = _ARGUMENTS, **fields: str) -> list[Message]:
    """Returns a question, and an assistant message with `fields` and `call_count` calls."""
    calls = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        for call_id, name in zip(_CALL_IDS[:call_count], _NAMES, strict=False)
    ]
    return [QUESTION, {"role": "assistant", "content": "", "tool_calls": calls, **fields}]


def derive_reasoning_format(rendered: str) -> ReasoningFormat | None:
    """Returns the tags around the reasoning probe, if their names show that they are a pair."""
    match = _REASONING_BLOCK.search(rendered)
    if match is None:
        return None
    start_words, end_words = (set(re.findall("[a-z]+", match[group].lower())) for group in ("start", "end"))
    is_pair = start_words & end_words - {"start", "begin", "end", "of"}
    return ReasoningFormat(match["start"], match["end"]) if is_pair else None


class TemplateProbe:
    """Derives the markup of an assistant message. `reasoning` identifies the empty blocks that templates insert."""

    def __init__(self, render: Renderer, reasoning: ReasoningFormat | None) -> None:
        self._render = render
        self._reasoning = reasoning

    def derive_content_delimiters(self) -> ContentDelimiters:
        """Returns the markup around a message's text. Most templates have none."""
        start, end = self._content_context
        if not start.strip():
            return ContentDelimiters()
        turn_end = _find_common_suffix(end, self._render_calls(1).rstrip())
        own_end = end.removesuffix(turn_end).strip() if turn_end else ""
        # After a word, the whitespace is part of the delimiter.
        start = start.lstrip() if start.rstrip()[-1].isalnum() else start.strip()
        return ContentDelimiters(start, own_end or get_first_lexeme(end))

    def derive_call_format(self) -> ToolCallFormat | None:
        """Returns None if the template renders no call, or one that the derived format does not parse back."""
        return self._derive_format_from(self._render_calls(2)) or self._derive_format_from(self._render_calls(1))

    def _derive_format_from(self, text: str) -> ToolCallFormat | None:
        """`text` has one or two calls. The text between two shows which delimiters belong to each call."""
        supports_parallel_calls = _NAMES[1] in text
        call_prefix, _, remainder = text.partition(_NAMES[0])
        first_text, _, second_text = remainder.partition(_NAMES[1])
        first_call = self._derive_call_syntax(first_text.replace(_NAMES[0], FUNCTION_NAME))
        last_call = self._derive_call_syntax(second_text.replace(_NAMES[1], FUNCTION_NAME)) or first_call
        if first_call is None or last_call is None:
            return None

        call_prefix = self._strip_empty_content(call_prefix)
        closing = last_call.remainder.rstrip()
        turn_end = _find_common_suffix(closing, self._content_context[1])
        closing = closing.removesuffix(turn_end).rstrip()
        completion = call_prefix + _NAMES[0] + remainder.rstrip().removesuffix(turn_end)
        call_prefix, between, closing, name_end = map(
            _replace_ids, (call_prefix, first_call.remainder, closing, first_call.name_end)
        )
        call_start = _find_common_suffix(call_prefix, between) if supports_parallel_calls else call_prefix
        between = between.removesuffix(call_start)
        call_end = _find_common_prefix(between, closing) if supports_parallel_calls else closing
        section_start = call_prefix.removesuffix(call_start)
        section_end = closing.removeprefix(call_end)
        id_field = _ID_FIELD.match(name_end)
        call_id = id_field[0] if id_field else ""
        call_format = ToolCallFormat(
            section_start=section_start,
            call_start=call_start,
            call_id=call_id,
            name_end=name_end.removeprefix(call_id),
            arguments=first_call.arguments,
            call_end=call_end,
            separator=between.removeprefix(call_end) if supports_parallel_calls else "",
            section_end=section_end if section_start else "",
            turn_end="" if section_start else section_end,
            supports_parallel_calls=supports_parallel_calls,
        )
        return call_format if _parses_probe(call_format, completion) else None

    def _derive_call_syntax(self, text: str) -> _CallSyntax | None:
        """`text` starts after the function name."""
        arguments: ArgumentEncoding
        if match := _OBJECT_ARGUMENTS.search(text):
            if match["quote"] in ('"', "'"):
                arguments = JsonArguments(is_compact=not match["space"])
            else:
                reordered = self._render_calls(1, dict(reversed(_ARGUMENTS.items())))
                arguments = RawStringArguments(match["quote"], sorts_keys=reordered == self._render_calls(1))
            return _CallSyntax(text[: match.start()], arguments, text[match.end() :])
        if match := _PYTHON_ARGUMENTS.search(text):
            return _CallSyntax(text[: match.start()], PythonArguments(), text[match.end() :])
        match = _TAG_ARGUMENTS.search(text)
        if match is None:
            return None
        before = text[: match.start()]
        after = text[match.end() :]
        string_key_end, between, number_key_end = match.groups()
        key_start = _find_common_suffix(before, between)
        between = between.removesuffix(key_start)
        value_end = _find_common_prefix(between, after)
        key_end = _merge_delimiters(string_key_end, number_key_end)
        if not (key_start.strip() and key_end.strip() and value_end.strip()):
            return None
        uses_cdata = CDATA_START in self._render_calls(1, {_STRING_KEY: f"<{_STRING_VALUE}>"})
        arguments = TagArguments(key_start, key_end, value_end, between.removeprefix(value_end), uses_cdata)
        return _CallSyntax(before.removesuffix(key_start), arguments, after.removeprefix(value_end))

    def _render_calls(self, call_count: int, arguments: dict[str, Any] = _ARGUMENTS) -> str:
        for encoded_arguments in (arguments, json.dumps(arguments)):  # Some templates concatenate a string.
            text = self._render_completion(make_call_messages(call_count, encoded_arguments))
            if _STRING_VALUE in text:
                return text
        return ""

    @cached_property
    def _content_context(self) -> tuple[str, str]:
        """The text before and after the content of an assistant message."""
        text = self._render_completion([QUESTION, {"role": "assistant", "content": CONTENT}])
        before, content, after = text.partition(CONTENT)
        return (self._strip_empty_reasoning(before), after.rstrip()) if content else ("", "")

    def _strip_empty_reasoning(self, text: str) -> str:
        if self._reasoning:
            text = text.rpartition(self._reasoning.end)[2].lstrip().removeprefix(self._reasoning.start)
        return text

    def _strip_empty_content(self, text: str) -> str:
        """Removes the markup of the empty reasoning and content that precede the calls."""
        start, end = self.derive_content_delimiters()
        return self._strip_empty_reasoning(text).lstrip().removeprefix(start + end).lstrip()

    @cached_property
    def _generation_prompt(self) -> str:
        return self._render_after_question([QUESTION], add_generation_prompt=True)

    def _render_completion(self, messages: list[Message]) -> str:
        """Returns the last message as the model would generate it: without the generation prompt."""
        text = self._render_after_question(messages, add_generation_prompt=False)
        prompt = self._generation_prompt
        text = text.removeprefix(_find_common_prefix(text, prompt))
        # The prompt may have an extra system message before its last tag.
        last_lexeme = "".join(split_lexemes(prompt.rstrip())[-1:])
        return text.removeprefix(last_lexeme) if TAG.fullmatch(last_lexeme) else text

    def _render_after_question(self, messages: list[Message], **variables: Any) -> str:
        text = self._render(messages, tools=TOOLS, **variables)
        if text is None:  # Some templates require the field.
            text = self._render([message | {"reasoning_content": ""} for message in messages], tools=TOOLS, **variables)
        return (text or "").rpartition(QUESTION["content"])[2]


def _parses_probe(call_format: ToolCallFormat, completion: str) -> bool:
    if any(_STRING_KEY in delimiter for delimiter in call_format.list_delimiters()):  # as in <KEY>VALUE</KEY>
        return False
    parser = CompletionParser(CompletionSyntax(call_formats=[call_format]), dict.fromkeys(_NAMES, _PARAMETERS))
    items = parser.push(completion, is_last=True).items
    return bool(items) and all(not isinstance(item, str) and _STRING_KEY in item.arguments for item in items)


def _replace_ids(delimiter: str) -> str:
    """Replaces call ids and indexes with WILDCARD. Drops an `id` member, since call ids are generated here."""
    for call_id in _CALL_IDS:
        delimiter = delimiter.replace(call_id, WILDCARD)
    delimiter = "".join(WILDCARD if lexeme.isdigit() else lexeme for lexeme in split_lexemes(delimiter))
    return _ID_MEMBER.sub("", delimiter)


def _merge_delimiters(first: str, second: str) -> str:
    """Returns `first` with WILDCARD where `second` has another word, such as a type name; empty if they differ more."""
    prefix = _find_common_prefix(first, second)
    if prefix == first == second:
        return first
    suffix = _find_common_suffix(first, second)
    return prefix + WILDCARD + suffix if first.removeprefix(prefix).removesuffix(suffix).isalnum() else ""


def _count_common_lexemes(first: Sequence[str], second: Sequence[str]) -> int:
    mismatches = (index for index, (left, right) in enumerate(zip(first, second, strict=False)) if left != right)
    return next(mismatches, min(len(first), len(second)))


def _find_common_prefix(first: str, second: str) -> str:
    lexemes = split_lexemes(first)
    return "".join(lexemes[: _count_common_lexemes(lexemes, split_lexemes(second))])


def _find_common_suffix(first: str, second: str) -> str:
    """A tag directly after a word terminates that word, as in `<|close|>call<|sep|>`, so it starts no suffix."""
    first_lexemes = split_lexemes(first)
    second_lexemes = split_lexemes(second)
    count = _count_common_lexemes(first_lexemes[::-1], second_lexemes[::-1])
    suffix = first_lexemes[len(first_lexemes) - count :]
    follows_word = any(
        len(lexemes) > count + 1 and lexemes[-count - 1].isalpha() and TAG.fullmatch(lexemes[-count - 2])
        for lexemes in (first_lexemes, second_lexemes)
    )
    if len(suffix) > 1 and follows_word and TAG.fullmatch(suffix[0]):
        suffix = suffix[1:]
    return "".join(suffix)
