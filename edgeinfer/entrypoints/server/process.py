"""The listening socket, and the server's startup and shutdown."""

from __future__ import annotations

import asyncio
import ipaddress
import socket
from contextlib import suppress
from time import monotonic
from types import FrameType
from typing import TYPE_CHECKING

import uvicorn

from edgeinfer.common.errors import InputError
from edgeinfer.entrypoints.server.app import create_app
from edgeinfer.entrypoints.server.logs import logger
from edgeinfer.entrypoints.server.service import Service
from edgeinfer.entrypoints.server.settings import SEND_TIMEOUT_SECONDS, Settings

if TYPE_CHECKING:
    from edgeinfer.api.model import Model

_ERROR_DELIVERY_SECONDS = 2  # At shutdown, for clients to read that their requests were aborted.
# Longer than clients and proxies keep an idle connection, so that none sends a request into one that is closing.
_KEEP_ALIVE_SECONDS = 75
_MAX_UNSENT_SOCKET_BYTES = 16 * 2**10


def bind_socket(host: str, port: int, has_key: bool) -> socket.socket:
    """Returns a socket that is bound but not listening.

    A bad address is thus reported before the model is loaded, and connections are refused during the load.
    """
    try:
        candidates = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    except (OSError, UnicodeError) as error:
        raise InputError(f"the host {host!r} is unknown ({error})", hint="give an address of this machine") from None
    family, socket_type, protocol, _, address = min(candidates, key=lambda candidate: candidate[0])  # Prefers IPv4.
    if not has_key and not ipaddress.ip_address(address[0]).is_loopback:
        raise InputError(f"other machines can reach the host {host!r}", hint="add --api-key, or set EDGEINFER_API_KEY")
    # asyncio disables Nagle's algorithm only if the protocol is given.
    listener = socket.socket(family, socket_type, protocol)
    try:
        _set_socket_options(listener)
        listener.bind(address)
    except OSError as error:
        listener.close()
        raise InputError(f"cannot listen on {host}:{port} ({error.strerror})", hint="change --host or --port") from None
    return listener


def _set_socket_options(listener: socket.socket) -> None:
    """Accepted connections inherit these options."""
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    # A client that loses power or its network closes no connection, so only keepalive probes detect it.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    probe_interval_seconds = int(SEND_TIMEOUT_SECONDS / 4)
    tcp_options = {
        "TCP_KEEPIDLE": probe_interval_seconds,
        "TCP_KEEPINTVL": probe_interval_seconds,
        "TCP_USER_TIMEOUT": int(SEND_TIMEOUT_SECONDS * 1000),
        # By default the kernel buffers megabytes of an unread stream before backpressure reaches the engine.
        "TCP_NOTSENT_LOWAT": _MAX_UNSENT_SOCKET_BYTES,
    }
    for name, value in tcp_options.items():
        with suppress(AttributeError, OSError):  # Not every kernel has every option.
            listener.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


class Server(uvicorn.Server):
    """On SIGTERM or SIGINT it stops listening, and aborts requests after `settings.grace` or on a second signal."""

    def __init__(self, model: Model, settings: Settings) -> None:
        self.service = Service(model, settings)
        config = uvicorn.Config(
            create_app(self.service),
            log_config=None,
            access_log=False,  # It would log query strings.
            lifespan="on",
            ws="none",
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        super().__init__(config)
        self._should_skip_grace = False
        self._idle_start_times: dict[tuple[object, object], float] = {}  # By connection and its latest request.

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            host, port = listener.getsockname()[:2]
            host = f"[{host}]" if ":" in host else host
            logger.info("serving %s at http://%s:%d/v1", self.service.model_names[0], host, port)

    async def on_tick(self, counter: int) -> bool:
        self._close_idle_connections()
        return await super().on_tick(counter)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's handler, this does not raise the signal again, so a clean shutdown exits with status 0."""
        self._should_skip_grace = self.should_exit
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        logger.info("stopping, with %d requests in progress", len(self.service.admission.groups))
        abort_task = asyncio.create_task(self._abort_after_grace_period())
        await super().shutdown(sockets)
        abort_task.cancel()

    def _close_idle_connections(self) -> None:
        """Uvicorn's own timeout starts only after a response, and ends at the next byte received."""
        now = monotonic()
        previous_start_times = self._idle_start_times
        self._idle_start_times = {}
        for connection in list(self.server_state.connections):
            request = getattr(connection, "cycle", None)
            if request is None or request.response_complete:
                start_time = previous_start_times.get((connection, request), now)
                self._idle_start_times[connection, request] = start_time
                if now - start_time > _KEEP_ALIVE_SECONDS:
                    connection.transport.close()

    async def _abort_after_grace_period(self) -> None:
        deadline = monotonic() + self.service.settings.grace
        while monotonic() < deadline and not self._should_skip_grace:
            await asyncio.sleep(0.05)
        self.service.abort_all_requests()
        await asyncio.sleep(_ERROR_DELIVERY_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
