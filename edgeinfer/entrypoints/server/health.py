"""Tracks consecutive request failures for `/health`."""

from __future__ import annotations

from time import monotonic

from edgeinfer.entrypoints.server.errors import APIError

FAILURE_THRESHOLD = 3
RECOVERY_SECONDS = 30.0


class FailureTracker:
    """A circuit breaker over failures that are the server's fault.

    A success resets it. A load balancer sends no requests to an unhealthy server, so it also reports healthy
    `RECOVERY_SECONDS` after the last failure; one more failure then trips it again.
    """

    def __init__(self) -> None:
        self._failure_count = 0
        self._last_failure_time = 0.0

    def record_success(self) -> None:
        self._failure_count = 0

    def record_failure(self) -> None:
        self._failure_count += 1
        self._last_failure_time = monotonic()

    def check_healthy(self) -> None:
        if self._failure_count >= FAILURE_THRESHOLD and monotonic() - self._last_failure_time < RECOVERY_SECONDS:
            reason = f"the last {self._failure_count} requests failed with a server error"
            raise APIError(503, reason, hint="see the server's log", code="requests_failing")
