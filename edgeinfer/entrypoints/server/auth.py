"""Origin, host and API key checks."""

from __future__ import annotations

import hmac
import ipaddress
import re
from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from edgeinfer.common.options import format_value
from edgeinfer.entrypoints.server.errors import APIError
from edgeinfer.entrypoints.server.metrics import Metrics
from edgeinfer.entrypoints.server.settings import Settings

_HOST_PATTERN = re.compile(r"(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<name>[\w.-]+?)\.?)(?::\d*)?")
# Containers reach their host by the last two. No public DNS server can resolve any of them.
_LOCAL_HOST_NAMES = ("localhost", "host.docker.internal", "host.containers.internal")


class AuthMiddleware:
    """Rejects a request by its headers, before its body is read. It does not wrap `send`, so tokens bypass it."""

    def __init__(
        self, app: ASGIApp, settings: Settings, metrics: Metrics, create_error_response: Callable[[APIError], Response]
    ) -> None:
        self._app = app
        self._settings = settings
        self._metrics = metrics
        self._create_error_response = create_error_response

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http":
            try:
                self._check_request(Headers(scope=scope), scope["path"])
            except APIError as error:
                self._metrics.requests.labels("guard", error.status).inc()
                app = self._create_error_response(error)
        await app(scope, receive, send)

    def _check_request(self, headers: Headers, path: str) -> None:
        host = headers.get("host", "")
        origin = headers.get("origin")
        # Browsers add Origin to every POST, and a page cannot forge it.
        if origin not in (None, f"http://{host}", *self._settings.allowed_origins):
            raise APIError(
                403,
                f"the origin {format_value(origin)} is not allowed",
                hint="start the server with --allow-origin to allow it",
                code="origin_not_allowed",
            )
        if self._settings.api_key is None:
            _check_host(host)
        elif path != "/health":
            _check_api_key(headers.get("authorization", ""), self._settings.api_key)


def _check_host(host: str) -> None:
    """Prevents DNS rebinding: a page can point its own name at 127.0.0.1, but that name is then in the Host header."""
    if host and not _is_local_name_or_ip_address(host):
        raise APIError(
            403,
            f"the host {format_value(host)} is not localhost",
            hint="use that name, or start the server with --api-key",
            code="host_not_allowed",
        )


def _check_api_key(authorization: str, api_key: str) -> None:
    scheme, _, credentials = authorization.partition(" ")
    if scheme.lower() != "bearer" or not hmac.compare_digest(credentials.strip().encode(), api_key.encode()):
        raise APIError(
            401,
            "the API key is missing or wrong",
            hint="send the header 'Authorization: Bearer KEY'",
            code="invalid_api_key",
        )


def _is_local_name_or_ip_address(host: str) -> bool:
    match = _HOST_PATTERN.fullmatch(host.lower())
    if match is None:
        return False
    name = match["ipv6"] or match["name"]
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name in _LOCAL_HOST_NAMES
    return True
