"""The decoding state of one request. It never calls the engine: the scheduler passes it logits."""

from __future__ import annotations

from collections.abc import Iterable
from time import monotonic, perf_counter

import numpy as np
from numpy.typing import NDArray

from edgeinfer.common.errors import ContextLengthError, InputError
from edgeinfer.common.options import Options
from edgeinfer.common.results import Chunk, Result
from edgeinfer.decoding.sampling import Sampler
from edgeinfer.decoding.stopping import StopStringMatcher
from edgeinfer.embeddings import NO_ID
from edgeinfer.models.info import ModelInfo
from edgeinfer.structured.output_parser import OutputParser
from edgeinfer.structured.schemas import get_offered_tools

_MAX_UTF8_BYTES = 4


class OutputProcessor:
    """Converts each step's logits to a chunk, until a chunk has a `finish_reason`.

    `prompt_ids` has NO_ID for embeddings without a token id. `start_time` is the `time.monotonic()` of the user's
    call, from which `max_time` counts; the default is the current time.
    """

    def __init__(
        self, prompt_ids: NDArray[np.int64], options: Options, info: ModelInfo, start_time: float | None = None
    ) -> None:
        self.deadline: float | None = None  # on the `time.monotonic` clock
        if options.max_time is not None:
            self.deadline = (monotonic() if start_time is None else start_time) + options.max_time
        free_token_count = info.context_length - len(prompt_ids)
        if free_token_count < 1:
            raise ContextLengthError(
                f"the prompt's {len(prompt_ids)} tokens leave no room for a completion in a context of "
                f"{info.context_length}",
                hint="shorten it or load the model with a larger context",
            )
        self._options = options
        self._stop_token_ids = info.stop_token_ids
        self._parser = _create_parser(prompt_ids, options, info)
        may_mask = self._parser is not None and self._parser.may_constrain
        self.sampler = Sampler(options, info.vocab_size, prompt_ids.tolist(), may_mask, self._stop_token_ids)
        if options.ignore_eos and not (self._parser and self._parser.is_fully_constrained):
            self._stop_token_ids = frozenset()
        self._stop_strings = StopStringMatcher(options.stop)
        self.max_token_count = min(options.max_new_tokens or free_token_count, free_token_count)
        self.new_tokens = 0
        self.sample_s = 0.0

    @property
    def is_expired(self) -> bool:
        """Whether the `max_time` deadline has passed."""
        return self.deadline is not None and monotonic() >= self.deadline

    def resume_text(self, ids: NDArray[np.int64]) -> None:
        """Primes the detokenizer with `ids`, whose text may end inside a character or before a word's space."""
        if self._parser and not self._parser.is_fully_constrained:
            for token_id in ids[-_MAX_UTF8_BYTES:].tolist():
                if token_id != NO_ID:
                    self._parser.detokenizer.push(token_id)

    def step(self, logits: NDArray[np.float32]) -> Chunk:
        """Samples one token and returns its chunk. May overwrite `logits`."""
        parser = self._parser
        start = perf_counter()
        token_id, logprob = self.sampler.sample(
            logits, parser.matcher.mask_logits if parser and parser.matcher else None
        )
        is_grammar_complete = parser is not None and parser.consume_token(token_id)
        self.sample_s += perf_counter() - start
        self.new_tokens += 1

        is_stop_token = token_id in self._stop_token_ids
        chunk = Chunk("", [token_id], None if logprob is None else [logprob])
        if is_stop_token or is_grammar_complete:
            chunk.finish_reason = "stop"
        elif self.new_tokens == self.max_token_count or self.is_expired:
            chunk.finish_reason = "length"
        self._add_text(chunk, None if is_stop_token else token_id)
        return chunk

    def finish_early(self) -> Chunk:
        """Returns a final chunk with the buffered text and no token, for a deadline that passes between steps."""
        chunk = Chunk("", [], None if self._options.logprobs is None else [], finish_reason="length")
        if self.new_tokens:
            self._add_text(chunk, None)
        return chunk

    def get_forced_tokens(self) -> list[int]:
        """Returns the next tokens that the grammar makes certain or nearly certain, for use as draft tokens."""
        return self._parser.matcher.get_forced_tokens() if self._parser and self._parser.matcher else []

    def _add_text(self, chunk: Chunk, token_id: int | None) -> None:
        """Adds text, reasoning and tool calls to `chunk`. Stop strings apply to the text only."""
        parser = self._parser
        if parser is None:
            return
        chunk.reasoning, pieces = parser.parse_token(token_id, chunk.finish_reason)
        for piece in pieces:
            if isinstance(piece, str):
                chunk.text += self._stop_strings.push_text(piece)
                if self._stop_strings.matched:
                    # A stop string truncates grammar-constrained output.
                    chunk.finish_reason = "length" if parser.is_fully_constrained else "stop"
                    break
            else:
                chunk.tool_calls.append(piece)
                if not self._options.parallel_tool_calls:
                    chunk.finish_reason = "stop"
                    break
        if chunk.finish_reason is not None:
            chunk.text += self._stop_strings.buffered_text


def _create_parser(prompt_ids: NDArray[np.int64], options: Options, info: ModelInfo) -> OutputParser | None:
    """Returns None for a model without a tokenizer, whose output is token ids only."""
    tokenizer = info.tokenizer
    if tokenizer is not None:
        return OutputParser(prompt_ids, options, tokenizer, info.vocab_size, info.stop_token_ids)
    if options.stop:
        raise InputError(f"stop strings need a tokenizer, and {info.directory} has none", hint="omit stop")
    if options.schema is not None or get_offered_tools(options):
        raise InputError(f"schema and tools need a tokenizer, and {info.directory} has none", hint="omit them")
    return None


def collect_result(stream: Iterable[Chunk]) -> Result:
    """Reads `stream` to its end and merges its chunks."""
    chunks = list(stream)
    last = chunks[-1]
    assert last.finish_reason is not None and last.stats is not None
    logprobs = None if last.logprobs is None else [logprob for chunk in chunks for logprob in chunk.logprobs or ()]
    return Result(
        text="".join(chunk.text for chunk in chunks),
        tokens=[token_id for chunk in chunks for token_id in chunk.tokens],
        finish_reason=last.finish_reason,
        logprobs=logprobs,
        stats=last.stats,
        reasoning="".join(chunk.reasoning for chunk in chunks),
        tool_calls=[call for chunk in chunks for call in chunk.tool_calls],
    )
