"""The boundary between wire protocols and the service.

A `ProtocolAdapter` parses a body into an `APIRequest`, and formats chunks and errors, framing included. The
service, the handler and the engine loop use only the types in this module.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from starlette.responses import JSONResponse

from edgeinfer.common.results import Chunk, Logprob
from edgeinfer.entrypoints.server.errors import APIError

if TYPE_CHECKING:
    from edgeinfer.checkpoint import Tokenizer

JsonObject = dict[str, Any]


@dataclass(frozen=True, slots=True)
class PromptInput:
    content: Any  # Text, token ids, messages or embeddings, as `Model.submit` takes them.
    options: dict[str, Any] = field(default_factory=dict)  # Those of this prompt alone, such as attention_mask.


@dataclass(frozen=True, slots=True)
class APIRequest:
    """A protocol-neutral request. Choice `index` completes prompt `index // choices_per_prompt`."""

    prompts: list[PromptInput]
    options: dict[str, Any] = field(default_factory=dict)  # With max_new_tokens=0, nothing is generated.
    fallback_options: dict[str, Any] = field(default_factory=dict)  # Used if the operator set no default either.
    model_name: str = ""
    choices_per_prompt: int = 1
    stream: bool = False
    reasoning_effort: str | None = None
    cache_identity: JsonObject = field(default_factory=dict)  # Requests share a cache only if this is equal.
    cache_prompt: bool = True
    has_images: bool = False
    has_embeddings: bool = False
    return_prompt_tokens: bool = False  # Fills in `PromptDetails.token_ids` and the text of a prompt of ids.
    return_prompt_logprobs: bool = False  # Fills in `PromptDetails.logprobs` too.
    response_options: JsonObject = field(default_factory=dict)  # Read only by the adapter's own response builder.

    @property
    def choice_count(self) -> int:
        return len(self.prompts) * self.choices_per_prompt


@dataclass(slots=True)
class PromptDetails:
    """A prompt as the response may quote it. `logprobs` omits the first token, which nothing predicts."""

    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class ResponseContext:
    """What a response builder needs besides the chunks."""

    request: APIRequest
    model_name: str
    tokenizer: Tokenizer | None
    stop_token_ids: Collection[int]
    prompts: list[PromptDetails]


@dataclass(slots=True)
class Usage:
    """The token counts of a request. A prompt counts once, however many choices it has."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    new_tokens: int = 0


class ResponseBuilder(ABC):
    """Formats the response to one request."""

    @abstractmethod
    def add_chunk(self, choice_index: int, chunk: Chunk) -> bytes:
        """Returns the chunk's framed events for a streamed response. Otherwise keeps it and returns no bytes."""

    @abstractmethod
    def finish_response(self, usage: Usage) -> bytes:
        """Returns the final events of a streamed response, or else the whole JSON body."""


class ProtocolAdapter(ABC):
    """The wire format of one generation route."""

    STREAM_MEDIA_TYPE: ClassVar[str]

    @abstractmethod
    def parse_request(self, body: JsonObject, max_images: int) -> APIRequest:
        """Validates the body, or raises `APIError`. It runs on a worker thread."""

    @abstractmethod
    def create_response_builder(self, context: ResponseContext) -> ResponseBuilder: ...

    @classmethod
    @abstractmethod
    def format_error(cls, error: APIError) -> JsonObject:
        """Returns the body of an error response."""

    @abstractmethod
    def format_stream_error(self, error: APIError) -> bytes:
        """Returns the framed event that ends a stream which has already started."""

    @classmethod
    def create_error_response(cls, error: APIError) -> JSONResponse:
        return JSONResponse(cls.format_error(error), error.status, error.headers)
