"""Errors with an HTTP status. Each protocol adapter formats them in its own way."""

from __future__ import annotations

import traceback

from edgeinfer.common.errors import (
    ContextLengthError,
    Error,
    InputError,
    InputTypeError,
    OutOfMemoryError,
    UnsupportedError,
)
from edgeinfer.entrypoints.server.logs import logger

_HEADERS_BY_STATUS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


class APIError(Error):
    """An error to report to the client. `param` names the offending field, and `code` identifies the cause."""

    def __init__(
        self, status: int, reason: str, *, hint: str = "", param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(reason, hint=hint)
        self.status = status
        self.param = param
        self.code = code

    @property
    def headers(self) -> dict[str, str]:
        return _HEADERS_BY_STATUS.get(self.status, {})


class ClientDisconnectedError(APIError):
    def __init__(self) -> None:
        super().__init__(499, "the client disconnected")  # Proxies log this status for a disconnect.


class UnsupportedParameterError(APIError):
    def __init__(self, param: str, hint: str = "omit it") -> None:
        super().__init__(400, f"{param} is not supported", hint=hint, param=param, code="unsupported_parameter")


class MissingParameterError(APIError):
    def __init__(self, param: str) -> None:
        reason = f"{param} is missing or empty"
        super().__init__(400, reason, hint="add it", param=param, code="missing_required_parameter")


def to_api_error(error: BaseException) -> APIError:
    """Returns the error to report to the client, and logs it if the server is at fault."""
    if isinstance(error, APIError):
        return error
    if isinstance(error, ContextLengthError):
        return APIError(400, str(error), code="context_length_exceeded")  # Clients trim the history on this code.
    if isinstance(error, InputError | InputTypeError | UnsupportedError):
        return APIError(400, str(error))
    if isinstance(error, Error):
        logger.error("%s", error)
        return APIError(503 if isinstance(error, OutOfMemoryError) else 500, str(error))
    # The exception's message is omitted, since it may quote a prompt.
    type_name = type(error).__name__
    logger.error("unexpected %s\n%s", type_name, "".join(traceback.format_tb(error.__traceback__)).rstrip())
    return APIError(500, f"the server raised an unexpected {type_name}", hint="its log has the traceback")
