"""Limits on the size and duration of uploads. Unfinished uploads never keep other requests out."""

import select
import socket
from contextlib import ExitStack, closing

import openai
import pytest

from edgeinfer.entrypoints.server import process, service
from edgeinfer.entrypoints.server import settings as limits
from support.servers import (
    CHAT_PATH,
    COMPLETIONS_PATH,
    SHORT_CHAT,
    TIMEOUT_SECONDS,
    assert_error,
    read_response,
    run_server_thread,
)


def start_stalled_upload(client, sent_bytes=1):
    """Sends all but the last byte of a body."""
    connection = client.start_request(CHAT_PATH, b" " * sent_bytes, {"Content-Length": str(sent_bytes + 1)})
    return closing(connection)


def test_oversized_body_gets_a_413(client):
    assert_error(client.send_request(CHAT_PATH, b"", {"Content-Length": str(10**12)}), 413)  # Before any is sent.
    assert_error(client.send_request(CHAT_PATH, iter([b" " * 2**20] * 5)), 413)  # Chunked, with no length.
    assert_error(client.send_request(CHAT_PATH, b"[" + b"[]," * 2**20), 413)
    with pytest.raises(openai.APIStatusError) as caught:
        client.create_chat("x" * (5 << 20))
    assert caught.value.status_code == 413


def test_stalled_upload_times_out(client, monkeypatch):
    monkeypatch.setattr(limits, "UPLOAD_IDLE_TIMEOUT_SECONDS", 0.01)
    with start_stalled_upload(client) as connection:
        response = read_response(connection)
    assert_error(response, 408)
    assert response.headers["connection"] == "close"
    client.wait_for_metric("uploads", 0)


@pytest.mark.parametrize(
    ("limit_name", "part_size"),
    [("UPLOAD_IDLE_TIMEOUT_SECONDS", 1), ("UPLOAD_TIMEOUT_SECONDS", 4096)],
    ids=["below the minimum rate", "past the deadline"],
)
def test_slow_upload_times_out(client, monkeypatch, limit_name, part_size):
    monkeypatch.setattr(limits, limit_name, 0.2)
    connection = client.start_request(CHAT_PATH, b"{", {"Content-Length": str(4 << 20)})
    for _ in range(500):
        if select.select([connection.sock], [], [], 0.02)[0]:
            break
        connection.send(b" " * part_size)
    else:
        pytest.fail("the upload did not time out")
    assert_error(read_response(connection), 408)


def test_stalled_uploads_take_no_queue_slots(client):
    with ExitStack() as stack:
        for _ in range(16):  # Four times max_queue.
            stack.enter_context(start_stalled_upload(client))
        client.wait_for_metric("uploads", 16)
        assert client.get_metric("queue_places") == 0
        assert client.send_request(CHAT_PATH, SHORT_CHAT | {"n": 4}).status == 200
    client.wait_for_metric("uploads", 0)


def test_oldest_upload_is_evicted_at_the_upload_limit(client, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CONCURRENT_UPLOADS", 5)
    with ExitStack() as stack:
        connections = []
        for count in range(1, 6):
            connections.append(stack.enter_context(start_stalled_upload(client)))
            client.wait_for_metric("uploads", count)
        assert client.send_request(CHAT_PATH, SHORT_CHAT).status == 200
        assert client.get_metric("uploads") == 4
        assert_error(read_response(connections[0]), 408)
    client.wait_for_metric("uploads", 0)


def test_oldest_upload_is_evicted_when_its_memory_is_needed(model, monkeypatch):
    monkeypatch.setattr(service, "get_available_memory", lambda: 0)  # The budget is then two bodies.
    sent_bytes = 2**20 - 1
    with run_server_thread(model, max_body_mib=1) as client, start_stalled_upload(client, sent_bytes) as oldest:
        client.wait_for_metric("reserved_bytes", sent_bytes)
        with start_stalled_upload(client, sent_bytes):
            client.wait_for_metric("reserved_bytes", 2 * sent_bytes)
            assert client.send_request(CHAT_PATH, SHORT_CHAT).status == 200
            assert client.get_metric("uploads") == 1
            assert_error(read_response(oldest), 408)


def test_idle_connections_are_closed_but_a_slow_response_is_not(client, gate, monkeypatch):
    slow = client.start_request(COMPLETIONS_PATH, {"prompt": [1], "max_tokens": 1})
    reused = client.start_request("/health")
    reused.getresponse().read()
    client.wait_for_metric("waiting", 1)
    silent, partial = (socket.create_connection(("127.0.0.1", client.port), TIMEOUT_SECONDS) for _ in range(2))
    for connection in (partial, reused.sock):
        connection.sendall(b"GET /health HTTP/1.1\r\nHo")
    monkeypatch.setattr(process, "_KEEP_ALIVE_SECONDS", 0.2)
    for connection in (silent, partial, reused.sock):
        with connection:
            assert connection.recv(1) == b""
    gate.allow_steps()
    assert read_response(slow).status == 200
