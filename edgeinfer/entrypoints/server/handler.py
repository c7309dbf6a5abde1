"""Handles one generation request, from its upload to the end of its response."""

from __future__ import annotations

import asyncio
from functools import partial
from time import monotonic

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from edgeinfer.common.errors import NumericError, OutOfMemoryError
from edgeinfer.entrypoints.server import settings as limits
from edgeinfer.entrypoints.server.errors import APIError, ClientDisconnectedError, to_api_error
from edgeinfer.entrypoints.server.logs import logger
from edgeinfer.entrypoints.server.protocol import APIRequest, ProtocolAdapter, ResponseBuilder, Usage
from edgeinfer.entrypoints.server.request_group import ChoiceChunk, RequestGroup
from edgeinfer.entrypoints.server.service import Service
from edgeinfer.entrypoints.server.upload import check_body_headers, receive_body

_STREAM_HEADERS = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]  # The second is for nginx.


class RequestHandler(Response):
    """An ASGI application, so that each token is sent without passing through the framework's layers."""

    def __init__(self, service: Service, adapter: ProtocolAdapter) -> None:
        super().__init__()
        self._service = service
        self._adapter = adapter
        self._group = RequestGroup()
        self._arrival_time = monotonic()
        self._background_tasks: list[asyncio.Task[None]] = []
        self._request: APIRequest | None = None
        self._builder: ResponseBuilder | None = None
        self._usage = Usage()
        self._finished_choice_count = 0
        self._has_started_stream = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._serve_request(scope, receive, send)
        except Exception as error:
            api_error = self._service.redact_paths(to_api_error(error))
            # Recorded before the error is sent, since the client may never read it.
            self._record_failure(scope["path"], error, api_error.status)
            if self._has_started_stream:
                await send({"type": "http.response.body", "body": self._adapter.format_stream_error(api_error)})
            else:
                await self._adapter.create_error_response(api_error)(scope, receive, send)
            error.__traceback__ = None  # A reference cycle would retain the prompts until a garbage collection.
        else:
            self._record_success(scope["path"])

    async def _serve_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Background tasks report through the output queue, so that it is the only thing to wait for.
        self._background_tasks.append(asyncio.create_task(self._start_request(Headers(scope=scope), receive)))
        try:
            await self._send_response(scope, receive, partial(_send_with_timeout, send))
        finally:
            while self._background_tasks:
                self._background_tasks.pop().cancel()
            self._service.release_request(self._group)

    async def _start_request(self, headers: Headers, receive: Receive) -> None:
        service = self._service
        group = self._group
        try:
            check_body_headers(headers, service.settings.max_body_mib)
            service.admission.register_upload(group)
            reserve_bytes = partial(service.admission.reserve_bytes, group)
            body = await receive_body(receive, service.settings.max_body_mib, reserve_bytes)
            self._background_tasks.append(asyncio.create_task(self._watch_for_disconnect(receive)))
            self._request = await service.parse_request(body, self._adapter, group)
            context = await service.submit_request(self._request, group)
            self._builder = self._adapter.create_response_builder(context)
            group.output_queue.put_nowait([])  # Sends a stream's headers before its first token.
        except Exception as error:
            group.abort_request(error)

    async def _watch_for_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._group.abort_request(ClientDisconnectedError())

    async def _send_response(self, scope: Scope, receive: Receive, send: Send) -> None:
        while True:
            output = await self._group.output_queue.get()
            if isinstance(output, BaseException):
                raise output
            assert self._request is not None and self._builder is not None
            if self._request.stream and not self._has_started_stream:
                self._has_started_stream = True
                headers = [(b"content-type", self._adapter.STREAM_MEDIA_TYPE.encode()), *_STREAM_HEADERS]
                await send({"type": "http.response.start", "status": 200, "headers": headers})
            self._count_tokens(output, self._request.choices_per_prompt)
            events = b"".join([self._builder.add_chunk(choice_index, chunk) for choice_index, chunk in output])
            if self._finished_choice_count == self._request.choice_count:
                break
            if events:
                await send({"type": "http.response.body", "body": events, "more_body": True})
            self._service.engine_loop.acknowledge_chunks(self._group, len(output))
        body = events + self._builder.finish_response(self._usage)
        if self._request.stream:
            await send({"type": "http.response.body", "body": body})
        else:
            await Response(body, media_type="application/json")(scope, receive, send)

    def _count_tokens(self, output: list[ChoiceChunk], choices_per_prompt: int) -> None:
        metrics = self._service.metrics
        token_count = sum(len(chunk.tokens) for _, chunk in output)
        if token_count and not self._usage.new_tokens:
            metrics.first_token_latency.observe(monotonic() - self._arrival_time)
        metrics.new_tokens.inc(token_count)
        self._usage.new_tokens += token_count
        for choice_index, chunk in output:
            if chunk.stats is not None:
                self._finished_choice_count += 1
                if choice_index % choices_per_prompt == 0:
                    self._usage.prompt_tokens += chunk.stats.prompt_tokens
                    self._usage.cached_tokens += chunk.stats.cached_tokens

    def _record_success(self, route: str) -> None:
        metrics = self._service.metrics
        usage = self._usage
        seconds = monotonic() - self._arrival_time
        self._service.failures.record_success()
        metrics.requests.labels(route, 200).inc()
        metrics.prompt_tokens.inc(usage.prompt_tokens)
        metrics.cached_tokens.inc(usage.cached_tokens)
        metrics.request_latency.observe(seconds)
        counts = f"{usage.prompt_tokens} prompt tokens ({usage.cached_tokens} cached), {usage.new_tokens} new"
        logger.info("%s 200 in %.2f s, %s", route, seconds, counts)

    def _record_failure(self, route: str, error: Exception, status: int) -> None:
        if self._is_server_fault(error, status):
            self._service.failures.record_failure()
        self._service.metrics.requests.labels(route, status).inc()
        logger.info("%s %d in %.2f s", route, status, monotonic() - self._arrival_time)

    def _is_server_fault(self, error: Exception, status: int) -> bool:
        """Excludes what a client's embeddings or images can cause, so that it cannot make the server unhealthy."""
        if isinstance(error, NumericError | OutOfMemoryError):
            return self._request is None or not (self._request.has_embeddings or self._request.has_images)
        return status == 500


async def _send_with_timeout(send: Send, message: Message) -> None:
    try:
        await asyncio.wait_for(send(message), limits.SEND_TIMEOUT_SECONDS)
    except asyncio.TimeoutError:
        reason = f"the client read none of the response for {limits.SEND_TIMEOUT_SECONDS:g} s"
        raise APIError(408, reason, hint="send the request again") from None
