"""A model's reasoning and tool-call syntax, detected once per tokenizer from its chat template and vocabulary."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from edgeinfer.common.concurrency import cached_property
from edgeinfer.common.errors import Error
from edgeinfer.structured import format_detection, tool_formats
from edgeinfer.structured.completion_parser import ReasoningFormat
from edgeinfer.structured.format_detection import CONTENT, QUESTION, REASONING, TOOLS, Message
from edgeinfer.structured.scanner import TAG, get_first_lexeme
from edgeinfer.structured.tool_formats import ToolCallFormat

if TYPE_CHECKING:
    from edgeinfer.checkpoint import Tokenizer

# For templates that render no reasoning, or whose delimiters are not a pair of tags. The first match applies.
_REASONING_FORMATS = (
    ReasoningFormat("<think>", "</think>"),
    ReasoningFormat("[THINK]", "[/THINK]"),  # Mistral
    ReasoningFormat("<|channel>thought", "<channel|>"),  # Gemma 4
    ReasoningFormat("<|inner_prefix|>", "<|inner_suffix|>"),  # Apertus
    ReasoningFormat("<|open|>think<|sep|>", "<|close|>think<|sep|>"),  # Kimi K3
    ReasoningFormat("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),  # Apriel
    ReasoningFormat("<|channel|>analysis<|message|>", "<|end|><|start|>assistant", True),  # gpt-oss
    ReasoningFormat("to=self<|message|>", "<|eom|><|start|>assistant", True),  # Muse
    ReasoningFormat("<|think|>", "<|end|><|begin|>assistant", True),  # Solar Open
    ReasoningFormat("<|content_thinking|>", "<|end_message|><|message_model|>", True),  # Inkling
)

_CHAT_FORMATS: weakref.WeakKeyDictionary[Tokenizer, ChatFormat] = weakref.WeakKeyDictionary()


def get_chat_format(tokenizer: Tokenizer) -> ChatFormat:
    return _CHAT_FORMATS.get(tokenizer) or _CHAT_FORMATS.setdefault(tokenizer, ChatFormat(weakref.proxy(tokenizer)))


class ChatFormat:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    @cached_property
    def lists_tools(self) -> bool:
        """Whether the template renders tool definitions. True if it rejects the probe, so that its error surfaces."""
        without_tools = self._render([QUESTION])
        return without_tools is None or self._render([QUESTION], tools=TOOLS) not in (None, without_tools)

    @cached_property
    def reasoning_format(self) -> ReasoningFormat | None:
        """Evidence from the template takes precedence over tokens in the vocabulary."""
        fields = {"reasoning_content": REASONING, "reasoning": REASONING}
        message = {"role": "assistant", "content": CONTENT, **fields}
        conversations = ([QUESTION, message], format_detection.make_call_messages(1, **fields))
        rendered = "".join(
            self._render(messages, enable_thinking=True, add_generation_prompt=False) or ""
            for messages in conversations
        )
        derived = format_detection.derive_reasoning_format(rendered)
        if derived:
            return derived
        prompts = "".join(self._render([QUESTION], enable_thinking=flag) or "" for flag in (True, False))
        for candidate in _REASONING_FORMATS:
            if candidate.start in prompts + rendered and (
                not candidate.is_separate_message or candidate.end in rendered
            ):
                return self._include_message_header(candidate, prompts)
        for candidate in _REASONING_FORMATS:
            if not candidate.is_separate_message and (self._has_tokens(candidate) or self._strips_reasoning(candidate)):
                return candidate
        return None

    @cached_property
    def content_delimiters(self) -> format_detection.ContentDelimiters:
        return self._probe.derive_content_delimiters()

    @cached_property
    def call_formats(self) -> tuple[ToolCallFormat, ...]:
        """The formats that the prompt asks for, and that a grammar allows."""
        if not self.lists_tools:
            return tool_formats.BUILTIN_FORMATS
        if self._derived_call_format:
            return (self._derived_call_format,)
        prompt = self._render([QUESTION], tools=TOOLS) or ""
        by_marker = tool_formats.FORMATS_BY_MARKER
        markers = [marker for marker in by_marker if marker in prompt]
        markers += [marker for marker in by_marker if self._tokenizer.get_token_id(marker) is not None]
        return (by_marker[markers[0]] if markers else tool_formats.HERMES,)

    @cached_property
    def parsed_call_formats(self) -> tuple[ToolCallFormat, ...]:
        """`call_formats`, and the other tagged formats that the model may write."""
        derived = [self._derived_call_format] if self._derived_call_format else []
        alternates = tool_formats.list_alternate_formats(self.call_formats[0])
        return tuple(dict.fromkeys([*self.call_formats, *derived, *alternates]))

    @cached_property
    def message_marker_ids(self) -> frozenset[int]:
        """The tokens in the reasoning and content delimiters."""
        reasoning = self.reasoning_format
        delimiters = (reasoning.start, reasoning.end) if reasoning else ()
        return self._find_marker_ids([*delimiters, *self.content_delimiters])

    @cached_property
    def marker_ids(self) -> frozenset[int]:
        """The tokens in any delimiter. They are decoded even if special, so parsers and grammars handle only text."""
        delimiters = [text for call_format in self.parsed_call_formats for text in call_format.list_delimiters()]
        return self.message_marker_ids | self._find_marker_ids(delimiters)

    def find_last_reasoning_delimiter(self, prompt_ids: NDArray[np.int64]) -> str | None:
        """Returns the last reasoning delimiter in the prompt's open message, which starts at its last control token."""
        if self.reasoning_format is None:
            return None
        delimiters = (self.reasoning_format.start, self.reasoning_format.end)
        overlap = max(len(delimiter.encode()) for delimiter in delimiters)
        window = b""
        for token in reversed(prompt_ids.tolist()):
            token_bytes = self._tokenizer.token_bytes(token, skip_special_tokens=token not in self.message_marker_ids)
            if not token_bytes:
                break
            window = token_bytes + window[:overlap]
            found = [delimiter for delimiter in delimiters if delimiter.encode() in window]
            if found:
                return max(found, key=lambda delimiter: window.rfind(delimiter.encode()))
        return None

    def _include_message_header(self, reasoning: ReasoningFormat, prompts: str) -> ReasoningFormat:
        """Adjusts a format for a template whose generation prompt leaves the message header to the model."""
        message_end = get_first_lexeme(reasoning.end)
        header = reasoning.end.removeprefix(message_end)
        if not reasoning.is_separate_message or header in prompts:
            return reasoning
        return ReasoningFormat(header + reasoning.start, message_end, is_separate_message=True)

    def _has_tokens(self, reasoning: ReasoningFormat) -> bool:
        tags = TAG.findall(reasoning.start + reasoning.end)
        return len(tags) >= 2 and all(self._tokenizer.get_token_id(tag) is not None for tag in tags)

    def _strips_reasoning(self, reasoning: ReasoningFormat) -> bool:
        """Returns whether the template removes such a block from an earlier message."""
        earlier = {"role": "assistant", "content": reasoning.start + REASONING + reasoning.end + CONTENT}
        history = self._render([QUESTION, earlier, QUESTION]) or ""
        return CONTENT in history and reasoning.end not in history

    def _find_marker_ids(self, delimiters: Iterable[str]) -> frozenset[int]:
        tokenizer = self._tokenizer
        return frozenset(
            token
            for delimiter in delimiters
            for token in tokenizer.encode(delimiter, add_special_tokens=False)
            if tokenizer.token_bytes(token).decode(errors="replace") in delimiter  # excludes <unk> for a placeholder
        )

    @cached_property
    def _probe(self) -> format_detection.TemplateProbe:
        return format_detection.TemplateProbe(self._render, self.reasoning_format)

    @cached_property
    def _derived_call_format(self) -> ToolCallFormat | None:
        return self._probe.derive_call_format()

    def _render(self, messages: list[Message], **variables: Any) -> str | None:
        try:
            return self._tokenizer.render_chat(messages, **variables)
        except Error:
            return None
