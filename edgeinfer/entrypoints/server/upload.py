"""Receives a request body, within limits on its size and duration."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from time import monotonic

from starlette.datastructures import Headers
from starlette.types import Receive

from edgeinfer.entrypoints.server import settings as limits
from edgeinfer.entrypoints.server.errors import APIError, ClientDisconnectedError


def check_body_headers(headers: Headers, max_body_mib: int) -> None:
    _check_body_size(int(headers.get("content-length", 0)), max_body_mib)
    # An HTML form can send JSON only as text/plain, and old browsers add no Origin header to a form.
    media_type = headers.get("content-type", "").partition(";")[0]
    if media_type.strip().lower() == "text/plain":
        raise APIError(415, "the body's type is text/plain", hint="send the header 'Content-Type: application/json'")


async def receive_body(receive: Receive, max_body_mib: int, reserve_bytes: Callable[[int], None]) -> bytearray:
    """Returns the whole body. `reserve_bytes` is called with the size of each part before that part is kept."""
    start_time = monotonic()
    body = bytearray()
    while True:
        timeout = _compute_receive_timeout(monotonic() - start_time, len(body))
        try:
            message = await asyncio.wait_for(receive(), timeout)
        except asyncio.TimeoutError:
            raise APIError(408, "the body stalled or arrived too slowly", hint="send it again") from None
        if message["type"] == "http.disconnect":
            raise ClientDisconnectedError
        part = message.get("body", b"")
        _check_body_size(len(body) + len(part), max_body_mib)
        reserve_bytes(len(part))
        body += part
        if not message.get("more_body", False):
            return body


def _compute_receive_timeout(elapsed_seconds: float, received_bytes: int) -> float:
    """Returns the idle timeout less the time by which the upload trails the minimum rate, capped by the deadline."""
    lag_seconds = max(elapsed_seconds - received_bytes / limits.MIN_UPLOAD_BYTES_PER_SECOND, 0)
    return min(limits.UPLOAD_IDLE_TIMEOUT_SECONDS - lag_seconds, limits.UPLOAD_TIMEOUT_SECONDS - elapsed_seconds)


def _check_body_size(byte_count: int, max_body_mib: int) -> None:
    if byte_count > max_body_mib << 20:
        reason = f"the body is over the limit of {max_body_mib} MiB"
        raise APIError(413, reason, hint="send less", code="request_too_large")
