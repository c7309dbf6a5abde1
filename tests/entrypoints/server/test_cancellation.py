"""A client that disconnects or stops reading stops using the engine."""

import asyncio
import gc
import threading
import weakref

import numpy as np
import pytest

import edgeinfer
from edgeinfer.entrypoints.server import settings as limits
from edgeinfer.entrypoints.server.openai.responses import CompletionResponseBuilder
from edgeinfer.entrypoints.server.worker_pool import WorkerPool
from support import tiny
from support.servers import (
    CHAT_PATH,
    COMPLETIONS_PATH,
    SHORT_CHAT,
    parse_events,
    read_response,
    run_server_thread,
    wait_until,
)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("step_count", [0, 1, 8], ids=["waiting", "prefill", "decode"])
def test_disconnect_frees_the_job_by_the_next_step(model, client, gate, stream, step_count):
    disconnect_count = client.get_metric("requests_total", status="499")
    body = {"prompt": f"{stream}{step_count}".ljust(400), "stream": stream, "ignore_eos": True, "max_tokens": 99}
    disconnecting = client.start_request(COMPLETIONS_PATH, body)
    client.wait_for_metric("waiting", 1)
    remaining = client.start_request(CHAT_PATH, SHORT_CHAT | {"max_tokens": 200, "ignore_eos": True})
    client.wait_for_metric("waiting", 2)
    gate.run_steps(step_count)
    disconnecting.close()
    client.wait_for_metric("requests_total", disconnect_count + 1, status="499")
    gate.run_steps(1)
    assert [client.get_metric(name) for name in ("running", "waiting", "queue_places")] == [1, 0, 1]
    gate.allow_steps()
    expected = model.generate("Hi", max_new_tokens=200, ignore_eos=True).text
    assert read_response(remaining).body["choices"][0]["message"]["content"] == expected
    assert client.send_request(CHAT_PATH, SHORT_CHAT).status == 200


def test_disconnect_during_preparation_cancels_the_job_and_submits_no_more(model, client, gate, monkeypatch):
    original_submit = model.submit
    has_entered = threading.Event()
    may_proceed = threading.Event()
    jobs = []

    def submit_when_allowed(*arguments, **options):
        has_entered.set()
        may_proceed.wait()
        jobs.append(original_submit(*arguments, **options))
        return jobs[-1]

    monkeypatch.setattr(model, "submit", submit_when_allowed)
    connection = client.start_request(CHAT_PATH, SHORT_CHAT | {"max_tokens": 400, "ignore_eos": True, "n": 3})
    has_entered.wait()
    connection.close()
    client.wait_for_metric("queue_places", 0)
    may_proceed.set()
    wait_until(lambda: jobs)
    gate.allow_steps()
    wait_until(lambda: model.scheduler.step() is False and jobs[0].error)
    assert len(jobs) == 1


def test_cancelled_task_releases_its_arguments_while_the_pool_is_busy():
    async def run_scenario():
        pool = WorkerPool(1, "test")
        may_proceed = threading.Event()
        prompt = np.zeros(1)
        prompt_reference = weakref.ref(prompt)
        tasks = [asyncio.create_task(pool.run_task(may_proceed.wait)), asyncio.create_task(pool.run_task(len, prompt))]
        await asyncio.sleep(0)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        del prompt, task, tasks
        await asyncio.sleep(0)
        gc.collect()
        was_released = prompt_reference() is None
        may_proceed.set()
        assert await pool.run_task(len, "ab") == 2
        pool.close()
        return was_released

    assert asyncio.run(run_scenario())


def test_unread_stream_pauses_and_resumes_when_it_is_read(tmp_path):
    directory = tiny.write_checkpoint(tmp_path, tiny.LLAMA | {"max_position_embeddings": 2048})
    options = {"ignore_eos": True, "speculate": False}
    # With logprobs an event takes 1.5 kB, so the whole stream is several times what the sockets buffer.
    body = SHORT_CHAT | options | {"stream": True, "max_tokens": 1200, "logprobs": True, "top_logprobs": 20}
    with edgeinfer.load(directory, threads=1) as model, run_server_thread(model) as client:
        expected = model.generate("Hi", max_new_tokens=1200, **options).text
        unread = client.start_request(CHAT_PATH, body)
        wait_until(lambda: client.get_metric("new_tokens_total") > 0)
        # Without backpressure, the unread stream would finish in the same steps as this longer request.
        assert client.send_request(CHAT_PATH, SHORT_CHAT | options | {"max_tokens": 1250}).status == 200
        assert client.get_metric("running") + client.get_metric("waiting") == 1
        events = parse_events(read_response(unread).body)
    assert "".join(event["choices"][0]["delta"].get("content", "") for event in events) == expected


def test_unread_stream_is_dropped_after_the_send_timeout(client, gate, monkeypatch):
    monkeypatch.setattr(limits, "SEND_TIMEOUT_SECONDS", 0.05)
    # Each event is larger than the sockets' buffers.
    monkeypatch.setattr(CompletionResponseBuilder, "add_chunk", lambda *_: b":" * 2**24 + b"\n\n")
    timeout_count = client.get_metric("requests_total", status="408")
    first_token_count = client.get_metric("first_token_seconds_count")
    body = {"prompt": [1], "ignore_eos": True, "stream": True, "max_tokens": 2}
    unread = client.start_request(COMPLETIONS_PATH, body)
    client.wait_for_metric("waiting", 1)
    gate.run_steps(1)
    client.wait_for_metric("first_token_seconds_count", first_token_count + 1)
    gate.allow_steps()
    client.wait_for_metric("requests_total", timeout_count + 1, status="408")
    assert client.get_metric("queue_places") == 0
    assert "read none of the response" in read_response(unread).body[-200:]
