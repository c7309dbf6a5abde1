"""The result types. `dataclasses.asdict` makes a `Result` or `Chunk` JSON-serializable."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

FinishReason = Literal["stop", "length"]


@dataclass(slots=True)
class Alternative:
    token: int
    logprob: float


@dataclass(slots=True)
class Logprob:
    """A generated token and its likeliest alternatives. The log-probabilities are the model's own, before any option.

    `model.checkpoint.tokenizer.token_bytes(token)` returns a token's bytes, which may be an incomplete UTF-8 character.
    Decode them with `errors="replace"` to get its text.
    """

    token: int
    logprob: float
    alternatives: list[Alternative]


@dataclass(slots=True)
class ToolCall:
    """A call of one of the `tools`. The message with its result must have `id` as its `tool_call_id`."""

    id: str = field(compare=False)  # random
    name: str
    arguments: dict[str, Any]


class Stats(dict[str, Any]):
    """The token counts and timings of one generation, accessible by key or by attribute."""

    prompt_tokens: int
    cached_tokens: int
    new_tokens: int
    guessed_tokens: int
    accepted_tokens: int
    vision_s: float
    prefill_s: float
    decode_s: float
    sample_s: float
    peak_rss_bytes: int
    devices: dict[str, str]

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"stats has no {name!r}; it has {', '.join(self)}")
        return self[name]


@dataclass(slots=True)
class Chunk:
    """An increment of a stream. `text` may be empty; only the last chunk has a `finish_reason` and `stats`.

    A tool call arrives complete, in one chunk. The last chunk has no token if `max_time` expired between steps.
    """

    text: str
    tokens: list[int]
    logprobs: list[Logprob] | None = None
    finish_reason: FinishReason | None = None
    stats: Stats | None = None
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)

    def __str__(self) -> str:
        return self.text


@dataclass(slots=True)
class Result:
    """A full completion. The stop token or stop string that ended it is in `tokens` but not in `text`.

    `text` also excludes `reasoning` and `tool_calls`.
    """

    text: str
    tokens: list[int]
    finish_reason: FinishReason
    logprobs: list[Logprob] | None
    stats: Stats
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)

    def __str__(self) -> str:
        return self.text


class Output(NamedTuple):
    """`logits` is (tokens, vocab_size). `hidden` is (tokens, hidden_size), after the final norm."""

    logits: NDArray[np.float32]
    hidden: NDArray[np.float32]
