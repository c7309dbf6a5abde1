"""The routes under `/v1`."""

from __future__ import annotations

from fastapi import FastAPI, Response

from edgeinfer.entrypoints.server.handler import RequestHandler
from edgeinfer.entrypoints.server.openai.adapters import ChatAdapter, CompletionAdapter
from edgeinfer.entrypoints.server.protocol import JsonObject
from edgeinfer.entrypoints.server.service import Service


def add_openai_routes(app: FastAPI, service: Service) -> None:
    def format_model(name: str) -> JsonObject:
        return {
            "id": name,
            "object": "model",
            "created": service.start_timestamp,
            "owned_by": "edgeinfer",
            "max_model_len": service.context_length,
        }

    @app.post("/v1/chat/completions")
    async def create_chat_completion() -> Response:
        return RequestHandler(service, ChatAdapter())

    @app.post("/v1/completions")
    async def create_completion() -> Response:
        return RequestHandler(service, CompletionAdapter())

    @app.get("/v1/models")
    async def list_models() -> JsonObject:
        return {"object": "list", "data": [format_model(name) for name in service.model_names]}

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str) -> JsonObject:
        return format_model(service.resolve_model_name(name))
