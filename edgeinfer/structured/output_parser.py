"""The structure of one completion: the grammar that constrains its tokens, and the parser of its text."""

from __future__ import annotations

import contextlib
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from edgeinfer.checkpoint.tokenizer.detokenizer import IncrementalDetokenizer
from edgeinfer.common.errors import InputError, UnsupportedError
from edgeinfer.common.options import Options, format_value
from edgeinfer.structured import schemas, tool_formats
from edgeinfer.structured.call_constraints import LazyCallGrammar
from edgeinfer.structured.call_grammar import CallGrammar
from edgeinfer.structured.chat_format import get_chat_format
from edgeinfer.structured.completion_parser import CompletionDelta, CompletionParser, CompletionSyntax
from edgeinfer.structured.grammar import GrammarMatcher, GrammarVocabulary, get_vocabulary
from edgeinfer.structured.lark import GrammarBuilder, format_choice, format_optional
from edgeinfer.structured.schemas import Tools

if TYPE_CHECKING:
    from edgeinfer.checkpoint import Tokenizer

_OPTIONAL_WHITESPACE = r"/[ \n]{1,4}/?"


class OutputParser:
    """`matcher` is the grammar that constrains the next token, if any.

    `is_fully_constrained` means that a grammar covers the whole completion. Otherwise one may cover a call that the
    model starts.
    """

    def __init__(
        self,
        prompt_ids: NDArray[np.int64],
        options: Options,
        tokenizer: Tokenizer,
        vocab_size: int,
        stop_ids: frozenset[int],
    ) -> None:
        self._options = options
        self._chat_format = chat_format = get_chat_format(tokenizer)
        self._tools = schemas.get_offered_tools(options)
        self._strict_names = schemas.get_strict_tool_names(options) & self._tools.keys()
        self._requires_call = options.tool_choice not in ("auto", "none")
        self.is_fully_constrained = self._requires_call or options.schema is not None
        self._syntax = self._create_syntax()
        self._prompt_delimiter = chat_format.find_last_reasoning_delimiter(prompt_ids) if options.chat else None

        marker_ids = chat_format.message_marker_ids if options.chat else frozenset()
        if self.is_fully_constrained or self._tools:
            marker_ids = chat_format.marker_ids
        self.detokenizer = IncrementalDetokenizer(
            partial(_get_token_bytes, tokenizer, marker_ids, options.skip_special_tokens)
        )

        self.matcher: GrammarMatcher | None = None
        self._lazy_grammar: LazyCallGrammar | None = None
        if self.is_fully_constrained:
            self.matcher = self._compile_completion_grammar(get_vocabulary(tokenizer, vocab_size, stop_ids))
        elif self._strict_names or (self._tools and not chat_format.lists_tools):
            # A model with the built-in tool prompt is constrained too, but only if that is possible.
            with contextlib.suppress(*(() if self._strict_names else (InputError, UnsupportedError))):
                tools = schemas.prepare_tools(self._tools, self._strict_names)
                vocabulary = get_vocabulary(tokenizer, vocab_size, stop_ids)
                self._lazy_grammar = LazyCallGrammar(
                    vocabulary,
                    chat_format.call_formats,
                    tools,
                    self._strict_names,
                    constrains_name=chat_format.lists_tools,
                )

        reasoning = self._syntax.reasoning
        self._parser = None
        if reasoning or self._syntax.content_start or self._tools:
            self._parser = CompletionParser(
                self._syntax,
                self._tools,
                starts_in_reasoning=reasoning is not None and self._prompt_delimiter == reasoning.start,
                validate_call=self._lazy_grammar.validate_call if self._lazy_grammar else None,
            )

    @property
    def may_constrain(self) -> bool:
        """Whether a grammar may constrain any token of this completion."""
        return self.is_fully_constrained or self._lazy_grammar is not None

    def consume_token(self, token: int) -> bool:
        """Advances the grammar past `token`, and returns whether the completion is finished."""
        if self.matcher is not None and self.matcher.consume_token(token):
            self.matcher = None
            return self.is_fully_constrained
        return self._parser is not None and self._parser.is_stopped

    def parse_token(self, token: int | None, finish_reason: str | None) -> CompletionDelta:
        """Returns the reasoning, text and calls that are certain after `token`, which is None if it adds no text."""
        text = "" if token is None else self.detokenizer.push(token)
        is_last = finish_reason is not None
        if is_last:
            text += self.detokenizer.flush()
        if self._parser is None:
            return CompletionDelta("", [text])
        delta = self._parser.push(text, is_last=is_last, is_truncated=finish_reason == "length")
        if self._lazy_grammar is not None and self.matcher is None:
            self.matcher = self._lazy_grammar.trigger(self._parser.section_index, self._parser.get_pending_section())
        return delta

    def _create_syntax(self) -> CompletionSyntax:
        chat_format = self._chat_format
        reasoning = chat_format.reasoning_format if self._options.chat else None
        content_start, content_end = chat_format.content_delimiters if self._options.chat else ("", "")
        if not self._tools:
            return CompletionSyntax(reasoning, content_start, content_end)
        if self.is_fully_constrained:
            # A value of the schema must stay text, even if it resembles a call in another format.
            return CompletionSyntax(
                reasoning, content_start, content_end, chat_format.call_formats, allows_text_before_calls=False
            )
        return CompletionSyntax(
            reasoning,
            content_start,
            content_end,
            chat_format.parsed_call_formats,
            tool_formats.list_fallback_formats(chat_format.call_formats[0]),
            stops_at_unknown_tool=not chat_format.lists_tools,
        )

    def _compile_completion_grammar(self, vocabulary: GrammarVocabulary) -> GrammarMatcher:
        options = self._options
        builder = GrammarBuilder()
        schema = None if self._requires_call else options.schema
        alternatives = []
        if schema is not None:
            value = builder.add_json(schemas.prepare_schema(schema, "schema"))
            alternatives.append(f"{self._add_optional_delimiter(builder, self._syntax.content_start)} {value}")
        tools = schemas.prepare_tools(self._tools, self._strict_names)
        # Without a stop token, only the grammar can end a number or a sequence of calls.
        can_stop = bool(vocabulary.valid_stop_ids)
        if tools:
            is_parallel = can_stop and options.parallel_tool_calls and options.tool_choice in ("auto", "required")
            # Some models end their last call with the newline that also separates calls.
            trailing_newline = r'"\n"?' if is_parallel else ""
            alternatives.append(f"{self._add_calls(builder, vocabulary, tools, is_parallel)} {trailing_newline}")
        start = f"{self._add_preamble(builder, vocabulary)} {format_choice(alternatives)}"
        if not can_stop:
            start += r' "\n"'
        try:
            return GrammarMatcher(vocabulary, builder.build(start), "tools" if schema is None else "schema")
        except InputError:
            for name, parameters in tools.items():  # Compiles each tool alone, so that the error names the tool.
                builder = GrammarBuilder()
                calls = self._add_calls(builder, vocabulary, {name: parameters}, is_parallel=False)
                GrammarMatcher(vocabulary, builder.build(calls), f"tool {format_value(name)}")
            raise

    def _add_calls(
        self, builder: GrammarBuilder, vocabulary: GrammarVocabulary, tools: Tools, is_parallel: bool
    ) -> str:
        return format_choice(
            CallGrammar(builder, call_format, vocabulary.stop_texts).add_section(tools, is_parallel=is_parallel)
            for call_format in self._chat_format.call_formats
        )

    def _add_preamble(self, builder: GrammarBuilder, vocabulary: GrammarVocabulary) -> str:
        """Returns an expression for what precedes the constrained output: a leading space and free reasoning."""
        reasoning = self._syntax.reasoning
        # A header that ends in a word, such as "assistant", may need a space before the message.
        needs_space = vocabulary.has_leading_space or (reasoning is not None and reasoning.is_separate_message)
        leading_space = '" "?' if needs_space else ""
        if reasoning is None:
            return leading_space
        is_open = self._prompt_delimiter == reasoning.start
        is_closed = self._prompt_delimiter == reasoning.end and not reasoning.is_separate_message
        if not is_open and (is_closed or self._options.enable_thinking is False):
            return leading_space
        body = f"{builder.add_text_through(reasoning.end)} {_OPTIONAL_WHITESPACE}"
        return body if is_open else f"{leading_space} ({builder.add_delimiter(reasoning.start)} {body})?"

    @staticmethod
    def _add_optional_delimiter(builder: GrammarBuilder, delimiter: str) -> str:
        return format_optional(f"{builder.add_delimiter(delimiter)} {_OPTIONAL_WHITESPACE}") if delimiter else ""


def _get_token_bytes(
    tokenizer: Tokenizer, marker_ids: frozenset[int], skip_special_tokens: bool, token: int, is_first: bool
) -> bytes:
    return tokenizer.token_bytes(token, is_first, skip_special_tokens=skip_special_tokens and token not in marker_ids)
