"""Assembles the ASGI application from the middleware, the protocols' routes, `/health` and `/metrics`."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from edgeinfer.common.options import format_value
from edgeinfer.entrypoints.server.auth import AuthMiddleware
from edgeinfer.entrypoints.server.errors import APIError
from edgeinfer.entrypoints.server.openai.adapters import OpenAIAdapter
from edgeinfer.entrypoints.server.openai.routes import add_openai_routes
from edgeinfer.entrypoints.server.service import Service


def create_app(service: Service) -> FastAPI:
    @asynccontextmanager
    async def run_service(app: FastAPI) -> AsyncIterator[None]:
        service.start_engine_loop()
        yield
        service.close()

    # Formats the errors that arise outside a generation route, which has its own adapter.
    create_error_response = OpenAIAdapter.create_error_response

    app = FastAPI(lifespan=run_service, openapi_url=None, redirect_slashes=False)
    app.add_middleware(
        AuthMiddleware, settings=service.settings, metrics=service.metrics, create_error_response=create_error_response
    )
    origins = service.settings.allowed_origins
    if origins:  # CORS wraps the authentication, since a browser's preflight request carries no API key.
        app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["GET", "POST"], allow_headers=["*"])
    add_openai_routes(app, service)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def get_health() -> dict[str, str]:
        service.check_health()
        return {"status": "ok"}

    @app.get("/metrics")
    async def get_metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(APIError)
    async def handle_api_error(request: Request, error: APIError) -> Response:
        return create_error_response(error)

    @app.exception_handler(HTTPException)
    async def handle_unknown_route(request: Request, error: HTTPException) -> Response:
        reason = f"{request.method} {format_value(request.scope['path'])} is not a route of this server"
        hint = "use POST /v1/chat/completions, POST /v1/completions or GET /v1/models"
        response = create_error_response(APIError(error.status_code, reason, hint=hint, code="unknown_url"))
        response.headers.update(error.headers or {})
        return response

    return app
