"""The protocol adapters of OpenAI's two generation routes."""

from __future__ import annotations

from edgeinfer.entrypoints.server import sse
from edgeinfer.entrypoints.server.errors import APIError
from edgeinfer.entrypoints.server.openai.requests import ChatRequest, CompletionRequest
from edgeinfer.entrypoints.server.openai.responses import ChatResponseBuilder, CompletionResponseBuilder
from edgeinfer.entrypoints.server.protocol import (
    APIRequest,
    JsonObject,
    ProtocolAdapter,
    ResponseBuilder,
    ResponseContext,
)


class OpenAIAdapter(ProtocolAdapter):
    """The framing and the error format that all of OpenAI's routes share."""

    STREAM_MEDIA_TYPE = sse.MEDIA_TYPE

    @classmethod
    def format_error(cls, error: APIError) -> JsonObject:
        if error.status >= 500:
            error_type = "server_error"
        elif error.status == 429:
            error_type = "rate_limit_error"
        else:
            error_type = "invalid_request_error"
        return {"error": {"message": str(error), "type": error_type, "param": error.param, "code": error.code}}

    def format_stream_error(self, error: APIError) -> bytes:
        return sse.format_event(self.format_error(error))


class ChatAdapter(OpenAIAdapter):
    def parse_request(self, body: JsonObject, max_images: int) -> APIRequest:
        return ChatRequest.validate_body(body).to_api_request(max_images)

    def create_response_builder(self, context: ResponseContext) -> ResponseBuilder:
        return ChatResponseBuilder(context)


class CompletionAdapter(OpenAIAdapter):
    def parse_request(self, body: JsonObject, max_images: int) -> APIRequest:
        return CompletionRequest.validate_body(body).to_api_request()

    def create_response_builder(self, context: ResponseContext) -> ResponseBuilder:
        return CompletionResponseBuilder(context)
