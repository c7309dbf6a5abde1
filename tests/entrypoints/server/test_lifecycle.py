"""`edgeinfer serve`: its flags, its log, and its startup and shutdown."""

import signal
import socket

import numpy as np
import openai
import pytest
from click.testing import CliRunner

import edgeinfer
from edgeinfer.entrypoints.cli import main
from edgeinfer.entrypoints.server import logs
from edgeinfer.entrypoints.server.process import bind_socket
from support import tiny
from support.servers import (
    CHAT_PATH,
    COMPLETIONS_PATH,
    assert_error,
    encode_npy,
    read_response,
    run_server_process,
    run_server_thread,
    wait_until,
)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--host=0.0.0.0", "--api-key"),
        ("--host=", "--api-key"),
        ("--api-key=", "empty"),
        ("--allow-origin=*", "origin"),
        ("--port={port}", "in use"),
        ("--top-p=2", "top_p"),
        ("--step-timeout=0", "--step-timeout"),
        ("--model=./other", "--model"),
    ],
)
def test_invalid_flag_is_rejected_before_the_load(client, monkeypatch, flag, message):
    monkeypatch.delenv("EDGEINFER_API_KEY", raising=False)
    result = CliRunner().invoke(main, ["serve", "--model=./absent", flag.format(port=client.port)])
    (line,) = result.stderr.splitlines()
    assert result.exit_code != 0
    assert message in line


def test_listener_allows_tcp_nodelay_and_enables_keepalive():
    with bind_socket("localhost", 0, has_key=False) as listener:
        assert listener.proto == socket.IPPROTO_TCP  # Otherwise Nagle's algorithm would delay every token.
        assert listener.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)


def test_slow_load_logs_progress_without_a_terminal(monkeypatch, caplog):
    def load_until_progress_is_logged(*arguments, **settings):
        wait_until(lambda: caplog.text.count("loading org/slow") >= 2)
        raise edgeinfer.NotFoundError("the test's load has ended")

    monkeypatch.setattr(logs, "_FIRST_PROGRESS_SECONDS", 0.01)
    monkeypatch.setattr(logs, "_PROGRESS_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr("edgeinfer.api.loading.load", load_until_progress_is_logged)
    assert "load has ended" in CliRunner().invoke(main, ["serve", "--model=org/slow", "--port=0"]).stderr


def test_embeddings_warning_is_logged_for_each_request(model, client, caplog):
    embeddings = np.asarray(model.embed("Hello there"))
    with logs.configure_logging():
        for scale in (1, 1000, 1000):
            body = {"prompt_embeds": encode_npy(embeddings * scale), "max_tokens": 1}
            assert client.send_request(COMPLETIONS_PATH, body).status == 200
    assert caplog.text.count("EmbeddingsWarning: ") == 2


def test_sigterm_during_the_load_exits_cleanly(monkeypatch):
    monkeypatch.setattr("edgeinfer.api.loading.load", lambda *_, **__: signal.raise_signal(signal.SIGTERM))
    previous_handler = signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        assert CliRunner().invoke(main, ["serve", "--model=./absent", "--port=0"]).exit_code == 0
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_IGN
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def test_sigterm_drains_requests_and_the_log_holds_no_prompt(tmp_path):
    directory = tiny.write_checkpoint(tmp_path / "endless", tiny.LLAMA | {"max_position_embeddings": 2**20})
    with run_server_process(directory, "--grace=600", "--api-key=k") as client:
        assert client.sdk.models.list().data[0].id == "endless"
        assert_error(client.send_request(f"{CHAT_PATH}?secret", {"secret": "secret"}, {"Authorization": "Bearer k"}))
        endless_stream = client.create_chat("secret", stream=True, extra_body={"ignore_eos": True})
        short_stream = client.create_chat("secret", stream=True, max_tokens=1500, extra_body={"ignore_eos": True})
        client.process.send_signal(signal.SIGTERM)
        assert list(short_stream)[-1].choices[0].finish_reason == "length"
        log = ""
        while "stopping" not in log:
            log += client.process.stdout.readline()
        client.process.send_signal(signal.SIGTERM)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(endless_stream)
        log += client.process.stdout.read()
        assert client.process.wait() == 0
    assert "1500 new" in log and "secret" not in log and "Traceback" not in log


def test_grace_period_ends_despite_a_stalled_upload(model):
    with run_server_thread(model) as client:
        stalled = client.start_request(CHAT_PATH, b"{", {"Content-Length": "2"})
        client.wait_for_metric("uploads", 1)
    assert assert_error(read_response(stalled), 503)["code"] == "shutting_down"
