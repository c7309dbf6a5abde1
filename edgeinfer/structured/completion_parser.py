"""Splits a streamed completion into reasoning, text and tool calls."""

import re
import secrets
import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from edgeinfer.common.results import ToolCall
from edgeinfer.structured.call_parser import (
    CODE_FENCE,
    CallParser,
    FunctionCall,
    read_fence_start,
    read_unknown_call_start,
)
from edgeinfer.structured.scanner import ParseError, Parser, Scanner
from edgeinfer.structured.schemas import Tools
from edgeinfer.structured.tool_formats import ToolCallFormat

UNKNOWN_TOOL_TEXT = "I have no tool for that request."
# A model that repeats a malformed call would otherwise cost quadratic time. Beyond this, the rest is text.
_MAX_LONG_BACKTRACKS = 32
_CALL_ID_LENGTH = 9  # Mistral's templates accept only nine alphanumeric characters.


class ReasoningFormat(NamedTuple):
    start: str
    end: str
    is_separate_message: bool = False  # `end` is also the header of every assistant message


@dataclass(frozen=True)
class CompletionSyntax:
    """The markup to recognize in one completion."""

    reasoning: ReasoningFormat | None = None
    content_start: str = ""
    content_end: str = ""
    call_formats: Sequence[ToolCallFormat] = ()
    fallback_formats: Sequence[ToolCallFormat] = ()  # recognized only if the calls end the completion
    allows_text_before_calls: bool = True
    stops_at_unknown_tool: bool = False  # replaces a call to an unknown tool with UNKNOWN_TOOL_TEXT


class CompletionDelta(NamedTuple):
    reasoning: str
    items: list[str | ToolCall]  # in the order generated


class CompletionParser:
    """Holds back only what may still become markup. Anything that fails to parse as a call is returned as text.

    Only a reasoning block at the start counts; `starts_in_reasoning` means that the prompt opened it. Whitespace
    around its delimiters and after calls is dropped. A call stays text unless `validate_call` accepts it.
    """

    def __init__(
        self,
        syntax: CompletionSyntax,
        tools: Tools,
        *,
        starts_in_reasoning: bool = False,
        validate_call: Callable[[FunctionCall, int], bool] | None = None,
    ) -> None:
        self._syntax = syntax
        self._tools = tools
        self._validate_call = validate_call
        self._has_calls = False
        self.is_stopped = False  # the rest of the completion is ignored, so generation should end
        self._scanner = scanner = Scanner()
        self._call_parsers = [CallParser(scanner, call_format, tools) for call_format in syntax.call_formats]
        self._fallback_parsers = [CallParser(scanner, call_format, tools) for call_format in syntax.fallback_formats]
        self._reasoning: list[str] = []
        self._items: list[str | ToolCall] = []
        self._section_start: int | None = None
        self.section_index = 0  # increases wherever a call section may start

        formats = [*syntax.call_formats, *syntax.fallback_formats]
        call_prefixes = [call_format.call_prefix for call_format in formats if not call_format.is_untagged]
        self._call_initials = {call_prefix[0] for call_prefix in call_prefixes}
        self._parser = self._read_completion(starts_in_reasoning)

    def push(self, text: str, *, is_last: bool = False, is_truncated: bool = False) -> CompletionDelta:
        """Returns the output that is certain after `text`. `is_truncated` means that a limit ended the completion."""
        self._scanner.buffer += text
        self._scanner.is_closed = is_last
        self._scanner.is_truncated = is_truncated
        next(self._parser, None)
        delta = CompletionDelta("".join(self._reasoning), self._items)
        self._reasoning = []
        self._items = []
        return delta

    def get_pending_section(self) -> str:
        """Returns the text of a possible call section, from its start until its first call is complete."""
        return "" if self._section_start is None else self._scanner.buffer[self._section_start :]

    def _read_completion(self, starts_in_reasoning: bool) -> Parser[None]:
        scanner = self._scanner
        reasoning = self._syntax.reasoning
        leading_whitespace = yield from scanner.skip_whitespace()
        if reasoning and ((yield from scanner.accept(reasoning.start)) or starts_in_reasoning):
            yield from self._read_reasoning(reasoning.end)
            yield from scanner.skip_whitespace()
            leading_whitespace = ""
        if self._syntax.content_start and (yield from scanner.accept(self._syntax.content_start)):
            yield from scanner.skip_whitespace()
            leading_whitespace = ""
        yield from self._read_content(leading_whitespace)

    def _read_reasoning(self, end: str) -> Parser[None]:
        scanner = self._scanner
        boundary = _compile_character_class({end[0], *self._call_initials}, r"\s")
        yield from scanner.skip_whitespace()
        while True:
            scanner.discard_consumed()
            whitespace = yield from scanner.skip_whitespace()
            character = yield from scanner.peek()
            if not character or (yield from scanner.accept(end)):
                return
            # Models sometimes end the completion with a call, without closing the reasoning block.
            if character in self._call_initials and (yield from scanner.attempt(self._read_final_calls(False))):
                return
            self._reasoning.append(whitespace + self._read_available(boundary))

    def _read_content(self, leading_whitespace: str) -> Parser[None]:
        scanner = self._scanner
        content_end = self._syntax.content_end
        boundary = _compile_character_class({*content_end[:1], *self._call_initials})
        has_text = False
        while character := (yield from scanner.peek()):
            scanner.discard_consumed()
            if content_end and (yield from scanner.accept(content_end)):
                continue
            if not has_text and (yield from self._attempt_unknown_call()):
                return
            may_call = not has_text or (self._syntax.allows_text_before_calls and character in self._call_initials)
            if may_call and (yield from self._attempt_calls(allows_untagged=not has_text)):
                yield from scanner.skip_whitespace()
            else:
                self._items.append(leading_whitespace + self._read_available(boundary))
                has_text = True
            leading_whitespace = ""
        if leading_whitespace:
            self._items.append(leading_whitespace)

    def _read_available(self, boundary: re.Pattern[str]) -> str:
        """Consumes one character, and then the buffered text before the next match of `boundary`."""
        scanner = self._scanner
        start = scanner.position
        match = boundary.search(scanner.buffer, start + 1)
        scanner.position = match.start() if match else len(scanner.buffer)
        return scanner.buffer[start : scanner.position]

    def _attempt_calls(self, allows_untagged: bool) -> Parser[bool]:
        self.section_index += 1
        self._section_start = self._scanner.position
        is_matched = yield from self._attempt_section(self._call_parsers, allows_untagged, self._emit_calls)
        self._section_start = None
        if is_matched or not self._fallback_parsers:
            return is_matched
        return (yield from self._scanner.attempt(self._read_final_calls(allows_untagged)))

    def _attempt_unknown_call(self) -> Parser[bool]:
        """Small models invent a tool if none fits. Forcing an offered name instead would run the wrong tool."""
        if self._syntax.stops_at_unknown_tool:
            self.is_stopped = yield from self._scanner.attempt(read_unknown_call_start(self._scanner, self._tools))
        if self.is_stopped and not self._has_calls:
            self._items.append(UNKNOWN_TOOL_TEXT)
        return self.is_stopped

    def _attempt_section(
        self, parsers: list[CallParser], allows_untagged: bool, on_calls: Callable[[list[FunctionCall]], None]
    ) -> Parser[bool]:
        if self._scanner.long_backtrack_count > _MAX_LONG_BACKTRACKS:
            return False
        for parser in parsers:
            if parser.format.is_untagged and not allows_untagged:
                continue
            if (yield from self._scanner.attempt(parser.read_section(on_calls))):
                return True
        return False

    def _read_final_calls(self, allows_untagged: bool) -> Parser[None]:
        """Reads calls in any format, optionally in a code fence, provided that nothing follows them."""
        scanner = self._scanner
        parsers = [*self._call_parsers, *self._fallback_parsers]
        calls: list[FunctionCall] = []
        is_fenced = allows_untagged and (yield from scanner.attempt(read_fence_start(scanner)))
        while (yield from self._attempt_section(parsers, allows_untagged, calls.extend)):
            if is_fenced and (yield from scanner.attempt(scanner.expect(CODE_FENCE, is_closing=True))):
                is_fenced = False
        if not calls or not (yield from scanner.is_finished()):
            raise ParseError
        self._emit_calls(calls)

    def _emit_calls(self, calls: list[FunctionCall]) -> None:
        if self._validate_call and not all(self._validate_call(call, self.section_index) for call in calls):
            raise ParseError
        self._has_calls = True
        self._section_start = None
        self._items += [ToolCall(_generate_call_id(), name, arguments) for name, arguments in calls]


def _compile_character_class(characters: set[str], escaped_class: str = "") -> re.Pattern[str]:
    members = re.escape("".join(sorted(characters))) + escaped_class
    return re.compile(f"[{members}]" if members else "(?!)")


def _generate_call_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_CALL_ID_LENGTH))
