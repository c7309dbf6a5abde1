"""A failure affects only its own request, and `/health` reports a server that cannot serve."""

import json
import logging
import threading

import numpy as np
import pytest

import edgeinfer
from edgeinfer.decoding.sampling import Sampler
from edgeinfer.entrypoints.server import engine_loop, health
from support.servers import (
    CHAT_PATH,
    COMPLETIONS_PATH,
    SHORT_CHAT,
    assert_error,
    encode_npy,
    read_response,
    run_server_thread,
)


class Panic(BaseException):
    """Like the exception that a Rust extension raises."""


def raise_panic(*arguments, **options):
    message = "secret"  # Not on the line that the logged traceback shows.
    raise Panic(message)


def fail_sampling_for_seed(monkeypatch, failing_seed, raise_error):
    """Makes the jobs with `failing_seed` fail inside a step, when they sample a token."""
    original_init = Sampler.__init__

    def initialize_sampler(sampler, options, *arguments, **keywords):
        original_init(sampler, options, *arguments, **keywords)
        if options.seed == failing_seed:
            sampler.sample = raise_error

    monkeypatch.setattr(Sampler, "__init__", initialize_sampler)


def raise_numeric_error(*arguments):
    raise edgeinfer.NumericError("the logits are not finite")


@pytest.mark.parametrize("raise_error", [raise_numeric_error, raise_panic])
def test_failing_job_does_not_affect_its_batch(model, client, gate, monkeypatch, caplog, raise_error):
    fail_sampling_for_seed(monkeypatch, 13, raise_error)
    body = {"prompt": [1], "seed": 13}
    failing = [client.start_request(COMPLETIONS_PATH, body | {"stream": stream}) for stream in (False, True)]
    client.wait_for_metric("waiting", 2)
    unaffected = client.start_request(CHAT_PATH, SHORT_CHAT | {"max_tokens": 20})
    client.wait_for_metric("waiting", 3)
    gate.allow_steps()
    assert assert_error(read_response(failing[0]), 500)["type"] == "server_error"
    assert "error" in json.loads(read_response(failing[1]).body.removeprefix("data: "))
    expected = model.generate("Hi", max_new_tokens=20).text
    assert read_response(unaffected).body["choices"][0]["message"]["content"] == expected
    assert client.send_request("/health").status == 200
    assert "secret" not in caplog.text


def test_panic_during_preparation_is_a_500(model, client, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(model, "submit", raise_panic)
        assert "Panic" in assert_error(client.send_request(CHAT_PATH, SHORT_CHAT), 500)["message"]
    assert client.send_request(CHAT_PATH, SHORT_CHAT).status == 200
    assert "secret" not in caplog.text


def test_unexpected_exception_is_a_500_that_logs_no_prompt(model, client, monkeypatch, caplog):
    prompt = "secret"

    def raise_key_error():
        raise KeyError(prompt)

    with monkeypatch.context() as patch, caplog.at_level(logging.INFO):
        patch.setattr(model.scheduler, "step", raise_key_error)
        assert "KeyError" in assert_error(client.send_request(CHAT_PATH, SHORT_CHAT), 500)["message"]
    assert "in raise_key_error" in caplog.text
    assert prompt not in caplog.text
    assert client.send_request(CHAT_PATH, SHORT_CHAT).status == 200


def test_engine_thread_crash_fails_requests_and_health(model, monkeypatch):
    monkeypatch.setattr(engine_loop.EngineLoop, "_take_chunks", raise_panic)
    with run_server_thread(model) as client:
        assert_error(client.send_request(CHAT_PATH, SHORT_CHAT), 500)
        assert assert_error(client.send_request("/health"), 503)["code"] == "engine_crashed"
        assert_error(client.send_request(CHAT_PATH, SHORT_CHAT), 503)


def test_health_is_503_only_while_a_step_exceeds_the_timeout(model, client, monkeypatch):
    original_step = model.scheduler.step
    has_entered = threading.Event()
    may_proceed = threading.Event()
    clock = [0.0]

    def step_when_allowed():
        if model.scheduler.waiting:
            has_entered.set()
            may_proceed.wait()
        return original_step()

    monkeypatch.setattr(engine_loop, "monotonic", lambda: clock[0])
    monkeypatch.setattr(model.scheduler, "step", step_when_allowed)
    try:
        connection = client.start_request(CHAT_PATH, SHORT_CHAT)
        has_entered.wait()
        client.wait_for_metric("waiting", 1)
        clock[0] = 299
        assert client.send_request("/health").status == 200
        clock[0] = 301
        assert assert_error(client.send_request("/health"), 503)["code"] == "engine_hung"
        assert_error(client.send_request(CHAT_PATH, SHORT_CHAT), 503)
    finally:
        may_proceed.set()
    assert read_response(connection).status == 200
    assert client.send_request("/health").status == 200


def test_health_is_503_after_consecutive_failures_and_recovers(client, monkeypatch):
    fail_sampling_for_seed(monkeypatch, 13, raise_numeric_error)
    clock = [0.0]
    monkeypatch.setattr(health, "monotonic", lambda: clock[0])

    def get_health_after(fields):
        client.send_request(CHAT_PATH, SHORT_CHAT | fields)
        return client.send_request("/health").status

    assert get_health_after({}) == 200
    assert [get_health_after({"seed": 13}) for _ in range(3)] == [200, 200, 503]
    assert get_health_after({"temperature": 9}) == 503  # A 400 proves nothing.
    clock[0] += health.RECOVERY_SECONDS  # A load balancer sends no requests meanwhile.
    assert client.send_request("/health").status == 200
    assert get_health_after({"seed": 13}) == 503
    assert get_health_after({}) == 200


def test_errors_that_a_client_causes_leave_the_server_healthy(model, client, monkeypatch):
    fail_sampling_for_seed(monkeypatch, 13, raise_numeric_error)  # As embeddings that overflow would.
    body = {"prompt_embeds": encode_npy(np.asarray(model.embed("Hi"))), "seed": 13}
    for _ in range(health.FAILURE_THRESHOLD):
        assert_error(client.send_request(COMPLETIONS_PATH, body), 500)
        assert_error(client.send_request(COMPLETIONS_PATH, {}), 400)
    assert client.send_request("/health").status == 200
