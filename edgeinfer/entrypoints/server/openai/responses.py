"""Formats chunks as OpenAI's responses, streamed or whole."""

from __future__ import annotations

import secrets
import time
from abc import abstractmethod
from typing import ClassVar, NamedTuple

from pydantic_core import to_json

from edgeinfer.common.results import Alternative, Chunk, Logprob
from edgeinfer.entrypoints.server import sse
from edgeinfer.entrypoints.server.protocol import JsonObject, PromptDetails, ResponseBuilder, ResponseContext, Usage

_MIN_LOGPROB = -9999.0  # OpenAI's substitute for -inf, which JSON lacks.
_DONE_EVENT = b"data: [DONE]\n\n"


class _OpenAIResponseBuilder(ResponseBuilder):
    """Formats every chunk as stream deltas. An unstreamed response merges the deltas of each choice at the end."""

    ID_PREFIX: ClassVar[str]
    RESPONSE_OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, context: ResponseContext) -> None:
        request = context.request
        self._request = request
        self._tokenizer = context.tokenizer
        self._stop_token_ids = () if request.options.get("ignore_eos") else context.stop_token_ids
        self._has_logprobs = "logprobs" in request.options
        self._include_usage = request.response_options.get("include_usage", False)
        self._common_fields = {
            "id": f"{self.ID_PREFIX}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": context.model_name,
        }
        self._deltas_by_choice: list[list[JsonObject]] = [[] for _ in range(request.choice_count)]
        self._started_choices: set[int] = set()

    def add_chunk(self, choice_index: int, chunk: Chunk) -> bytes:
        deltas = self._format_deltas(choice_index, chunk, is_first=choice_index not in self._started_choices)
        self._started_choices.add(choice_index)
        if not self._request.stream:
            self._deltas_by_choice[choice_index] += deltas
            return b""
        return b"".join(self._format_event([delta], usage=None) for delta in deltas)

    def finish_response(self, usage: Usage) -> bytes:
        usage_fields = {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.new_tokens,
            "total_tokens": usage.prompt_tokens + usage.new_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }
        if self._request.stream:
            return (self._format_event([], usage_fields) if self._include_usage else b"") + _DONE_EVENT
        choices = [self._merge_deltas(deltas) for deltas in self._deltas_by_choice]
        body = {**self._common_fields, "object": self.RESPONSE_OBJECT, "choices": choices, "usage": usage_fields}
        return to_json(body)

    @abstractmethod
    def _format_deltas(self, choice_index: int, chunk: Chunk, is_first: bool) -> list[JsonObject]:
        """Returns the chunk as `choices` entries of a stream, one for each event."""

    @abstractmethod
    def _merge_deltas(self, deltas: list[JsonObject]) -> JsonObject:
        """Returns all deltas of one choice as the `choices` entry of a whole response."""

    def _format_event(self, choices: list[JsonObject], usage: JsonObject | None) -> bytes:
        data = {**self._common_fields, "object": self.CHUNK_OBJECT, "choices": choices}
        if self._include_usage:
            data["usage"] = usage
        return sse.format_event(data)

    def _get_logprobs(self, chunk: Chunk) -> list[Logprob]:
        """Omits the stop token, which is not part of the completion."""
        logprobs = chunk.logprobs or []
        if chunk.finish_reason == "stop" and logprobs and logprobs[-1].token in self._stop_token_ids:
            return logprobs[:-1]
        return logprobs

    def _get_token_bytes(self, token: int) -> bytes:
        return self._tokenizer.token_bytes(token) if self._tokenizer else b""


class ChatResponseBuilder(_OpenAIResponseBuilder):
    ID_PREFIX = "chatcmpl"
    RESPONSE_OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(self, context: ResponseContext) -> None:
        super().__init__(context)
        self._tool_call_counts = [0] * context.request.choice_count

    def _format_deltas(self, choice_index: int, chunk: Chunk, is_first: bool) -> list[JsonObject]:
        empty_entry = {"index": choice_index, "delta": {}, "logprobs": None, "finish_reason": None}
        entries: list[JsonObject] = []
        if is_first:
            entries.append(empty_entry | {"delta": {"role": "assistant", "content": ""}})
        delta = self._format_message_delta(choice_index, chunk)
        logprobs = self._get_logprobs(chunk)
        if delta or logprobs:
            content = [
                {**self._format_token(logprob), "top_logprobs": list(map(self._format_token, logprob.alternatives))}
                for logprob in logprobs
            ]
            entries.append({**empty_entry, "delta": delta, "logprobs": self._wrap_logprobs(content)})
        if chunk.finish_reason:
            called_tools = chunk.finish_reason == "stop" and self._tool_call_counts[choice_index] > 0
            entries.append(empty_entry | {"finish_reason": "tool_calls" if called_tools else chunk.finish_reason})
        return entries

    def _format_message_delta(self, choice_index: int, chunk: Chunk) -> JsonObject:
        delta: JsonObject = {}
        if chunk.text:
            delta["content"] = chunk.text
        if chunk.reasoning:
            delta["reasoning_content"] = chunk.reasoning
        for call in chunk.tool_calls:
            function = {"name": call.name, "arguments": to_json(call.arguments).decode()}
            call_index = self._tool_call_counts[choice_index]
            entry = {"index": call_index, "id": call.id, "type": "function", "function": function}
            delta.setdefault("tool_calls", []).append(entry)
            self._tool_call_counts[choice_index] += 1
        return delta

    def _merge_deltas(self, deltas: list[JsonObject]) -> JsonObject:
        message_deltas = [entry["delta"] for entry in deltas]
        text = "".join(delta.get("content", "") for delta in message_deltas)
        reasoning = "".join(delta.get("reasoning_content", "") for delta in message_deltas)
        tool_calls = [call for delta in message_deltas for call in delta.get("tool_calls", ())]
        message: JsonObject = {"role": "assistant", "content": text, "refusal": None}
        if reasoning:
            message["reasoning_content"] = reasoning
        if tool_calls:
            message["tool_calls"] = [{key: call[key] for key in ("id", "type", "function")} for call in tool_calls]
            message["content"] = text or None
        logprobs = [token for entry in deltas if entry["logprobs"] for token in entry["logprobs"]["content"]]
        return {
            "index": deltas[-1]["index"],
            "message": message,
            "logprobs": self._wrap_logprobs(logprobs),
            "finish_reason": deltas[-1]["finish_reason"],
        }

    def _wrap_logprobs(self, content: list[JsonObject]) -> JsonObject | None:
        return {"content": content, "refusal": None} if self._has_logprobs else None

    def _format_token(self, candidate: Logprob | Alternative) -> JsonObject:
        token_bytes = self._get_token_bytes(candidate.token)
        return {
            "token": token_bytes.decode(errors="backslashreplace"),
            "logprob": max(candidate.logprob, _MIN_LOGPROB),
            "bytes": list(token_bytes),
        }


class _LogprobEntry(NamedTuple):
    """One token's element in each of the parallel lists of a text completion's `logprobs`, named after that list."""

    tokens: str
    token_logprobs: float | None
    top_logprobs: dict[str, float] | None
    text_offset: int


class CompletionResponseBuilder(_OpenAIResponseBuilder):
    ID_PREFIX = "cmpl"
    RESPONSE_OBJECT = "text_completion"
    CHUNK_OBJECT = "text_completion"

    def __init__(self, context: ResponseContext) -> None:
        super().__init__(context)
        self._prompts = context.prompts
        self._text_offsets = [0] * context.request.choice_count

    def _format_deltas(self, choice_index: int, chunk: Chunk, is_first: bool) -> list[JsonObject]:
        text = chunk.text
        entries = []
        if is_first:
            prompt = self._prompts[choice_index // self._request.choices_per_prompt]
            if chunk.tokens and "schema" not in self._request.options:
                text = self._get_stripped_spaces(chunk.tokens[0]) + text
            if self._request.response_options.get("echo"):
                text = prompt.text + text
                if self._has_logprobs:
                    entries = self._format_prompt_logprobs(choice_index, prompt)
            self._text_offsets[choice_index] = len(prompt.text)
        entries += [self._format_logprob(choice_index, logprob) for logprob in self._get_logprobs(chunk)]
        if not (text or entries or chunk.finish_reason):
            return []
        logprobs = None
        if self._has_logprobs:
            logprobs = {name: [getattr(entry, name) for entry in entries] for name in _LogprobEntry._fields}
        return [{"index": choice_index, "text": text, "logprobs": logprobs, "finish_reason": chunk.finish_reason}]

    def _merge_deltas(self, deltas: list[JsonObject]) -> JsonObject:
        choice = deltas[-1] | {"text": "".join(delta["text"] for delta in deltas)}
        if self._has_logprobs:
            choice["logprobs"] = {
                name: [item for delta in deltas for item in delta["logprobs"][name]] for name in _LogprobEntry._fields
            }
        return choice

    def _get_stripped_spaces(self, first_token: int) -> str:
        """SentencePiece strips the leading space of a text, but a completion continues its prompt and needs it."""
        if self._tokenizer is None:
            return ""
        full_length = len(self._tokenizer.token_bytes(first_token))
        stripped_length = len(self._tokenizer.token_bytes(first_token, True))
        return " " * (full_length - stripped_length)

    def _format_prompt_logprobs(self, choice_index: int, prompt: PromptDetails) -> list[_LogprobEntry]:
        first_entry = self._format_logprob(choice_index, Logprob(prompt.token_ids[0], 0.0, []))
        entries = [self._format_logprob(choice_index, logprob) for logprob in prompt.logprobs]
        # Tokens that the tokenizer prepended, such as BOS, are not in the echoed text.
        prepended_length = self._text_offsets[choice_index] - len(prompt.text)
        entries = [entry._replace(text_offset=max(entry.text_offset - prepended_length, 0)) for entry in entries]
        return [_LogprobEntry(first_entry.tokens, None, None, 0), *entries]

    def _format_logprob(self, choice_index: int, logprob: Logprob) -> _LogprobEntry:
        """Also advances the choice's text offset past the token."""
        candidates: list[Logprob | Alternative] = [*logprob.alternatives, logprob]
        top_logprobs: dict[str, float] = {}
        for candidate in candidates:  # Of two tokens with the same text, the more likely one is kept.
            top_logprobs.setdefault(self._format_token(candidate.token), max(candidate.logprob, _MIN_LOGPROB))
        text_offset = self._text_offsets[choice_index]
        # Every UTF-8 byte but a continuation byte starts a character.
        self._text_offsets[choice_index] += sum(byte & 0xC0 != 0x80 for byte in self._get_token_bytes(logprob.token))
        token_text = self._format_token(logprob.token)
        return _LogprobEntry(token_text, max(logprob.logprob, _MIN_LOGPROB), top_logprobs, text_offset)

    def _format_token(self, token: int) -> str:
        token_bytes = self._get_token_bytes(token)
        try:
            return token_bytes.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token_bytes)
