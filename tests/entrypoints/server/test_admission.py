"""The limits on queue slots and memory, and fairness among requests."""

import threading

import numpy as np
import openai
import pytest

from edgeinfer.entrypoints.server import service
from support.servers import (
    CHAT_PATH,
    COMPLETIONS_PATH,
    SHORT_CHAT,
    StepGate,
    assert_error,
    encode_npy,
    read_response,
    run_server_thread,
    wait_until,
)


def test_full_queue_returns_429_immediately_and_recovers(client, gate):
    connections = [client.start_request(CHAT_PATH, SHORT_CHAT | {"n": 2}), client.start_request(CHAT_PATH, SHORT_CHAT)]
    client.wait_for_metric("waiting", 3)
    assert_error(client.send_request(CHAT_PATH, SHORT_CHAT | {"n": 2}), 429)
    connections.append(client.start_request(CHAT_PATH, SHORT_CHAT))
    client.wait_for_metric("waiting", 4)
    with pytest.raises(openai.RateLimitError) as caught:
        client.create_chat("Hi")
    assert caught.value.response.headers["retry-after"] == "1" and client.send_request("/health").status == 200
    gate.allow_steps()
    assert [read_response(connection).status for connection in connections] + [
        client.send_request(CHAT_PATH, SHORT_CHAT).status
    ] == [200] * 4


def test_request_that_fills_the_queue_does_not_lock_out_single_completions(model, monkeypatch):
    gate = StepGate(model, monkeypatch)
    with run_server_thread(model, max_queue=16) as client:
        connections = [client.start_request(CHAT_PATH, SHORT_CHAT | {"n": 16})]
        client.wait_for_metric("waiting", 16)
        assert_error(client.send_request(CHAT_PATH, SHORT_CHAT | {"n": 2}), 429)
        connections += [client.start_request(CHAT_PATH, SHORT_CHAT) for _ in range(2)]  # An eighth of max_queue.
        client.wait_for_metric("waiting", 18)
        assert_error(client.send_request(CHAT_PATH, SHORT_CHAT), 429)
        gate.allow_steps()
        assert [read_response(connection).status for connection in connections] == [200] * 3


def test_small_request_is_prepared_between_the_jobs_of_large_ones(model, monkeypatch):
    original_submit = model.submit
    permits = threading.Semaphore(0)
    submitted_prompts = []

    def submit_with_permit(prompt, **options):
        submitted_prompts.append(prompt)
        if prompt != "small":
            permits.acquire()
        return original_submit(prompt, **options)

    monkeypatch.setattr(model, "submit", submit_with_permit)
    with run_server_thread(model) as client:
        bodies = [{"prompt": "choices", "n": 32}, {"prompt": ["batch"] * 32}, {"prompt": "small"}]
        try:
            connections = [client.start_request(COMPLETIONS_PATH, body | {"max_tokens": 1}) for body in bodies[:2]]
            wait_until(lambda: len(submitted_prompts) == 2)  # Each blocks one of the two threads.
            small = client.start_request(COMPLETIONS_PATH, bodies[2])
            client.wait_for_metric("queue_places", 65)
            permits.release(4)
            assert read_response(small).status == 200
        finally:
            permits.release(64)
        assert [read_response(connection).status for connection in connections] == [200, 200]


def test_large_bodies_do_not_occupy_the_threads_of_small_ones(client, monkeypatch):
    original_parse = service.parse_json_object
    may_proceed = threading.Event()

    def parse_large_body_when_allowed(body):
        if len(body) > 2**19:
            may_proceed.wait()
        return original_parse(body)

    monkeypatch.setattr(service, "parse_json_object", parse_large_body_when_allowed)
    try:
        large_body = SHORT_CHAT | {"metadata": "x" * 2**19}
        connections = [client.start_request(CHAT_PATH, large_body) for _ in range(3)]
        client.wait_for_metric("queue_places", 3)
        assert client.send_request(CHAT_PATH, SHORT_CHAT).status == 200
    finally:
        may_proceed.set()
    assert [read_response(connection).status for connection in connections] == [200] * 3


def test_reservations_never_exceed_the_memory_budget(model, monkeypatch):
    monkeypatch.setattr(service, "get_available_memory", lambda: 0)  # The budget is then two bodies, or 2 MiB.
    # The logprobs of 100 tokens take 1 MiB.
    body = {"prompt": [1], "logprobs": 20, "ignore_eos": True, "max_tokens": 100}
    echo_body = {"prompt": ["x" * 150] * 2, "echo": True, "logprobs": 20, "max_tokens": 0}
    with run_server_thread(model, max_body_mib=1) as client:
        assert_error(client.send_request(COMPLETIONS_PATH, echo_body), 413)
        for fields in ({"max_tokens": 300}, {"n": 2}):  # In each, only the last job crosses the limit.
            assert "max_tokens" in assert_error(client.send_request(COMPLETIONS_PATH, body | fields), 413)["message"]
        wait_until(lambda: client.get_metric("waiting") + client.get_metric("running") == 0)
        gate = StepGate(model, monkeypatch)
        connection = client.start_request(COMPLETIONS_PATH, body)
        wait_until(lambda: client.get_metric("reserved_bytes") > 2**20)
        assert_error(client.send_request(COMPLETIONS_PATH, body), 429)
        assert client.get_metric("reserved_bytes") <= 2 * 2**20
        gate.allow_steps()
        assert read_response(connection).status == 200
        assert client.send_request(COMPLETIONS_PATH, body).status == 200


def test_embeddings_count_once_for_each_choice(model, monkeypatch):
    monkeypatch.setattr(service, "get_available_memory", lambda: 0)
    body = {"prompt_embeds": encode_npy(np.asarray(model.embed("abcde" * 100, chat=False))), "max_tokens": 1}
    with run_server_thread(model, max_body_mib=1) as client:
        assert client.send_request(COMPLETIONS_PATH, body).status == 200
        assert_error(client.send_request(COMPLETIONS_PATH, body | {"n": 11}), 413)  # 11 x 500 x 96 x 4 > 2 MiB.


def test_small_request_finishes_while_64_choices_of_another_are_running(model, monkeypatch):
    gate = StepGate(model, monkeypatch)
    with run_server_thread(model) as client:
        large_request = client.start_request(CHAT_PATH, SHORT_CHAT | {"n": 64, "max_tokens": 400, "ignore_eos": True})
        client.wait_for_metric("waiting", 64)
        gate.run_steps(2)
        assert client.get_metric("running") == 64
        small_request = client.start_request(CHAT_PATH, SHORT_CHAT | {"max_tokens": 1})
        client.wait_for_metric("waiting", 1)
        gate.run_steps(1)
        assert read_response(small_request).status == 200
        large_request.close()
        gate.allow_steps()
