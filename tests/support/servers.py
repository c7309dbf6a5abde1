"""Runs real servers on free loopback ports, in a thread or in a process, and sends requests to them."""

import base64
import io
import json
import re
import socket
import subprocess
import sys
import threading
import time
import warnings
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from http.client import HTTPConnection, HTTPMessage
from typing import Any, NamedTuple

import numpy as np
import openai
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from edgeinfer.entrypoints.server.process import Server, bind_socket
from edgeinfer.entrypoints.server.settings import Settings

TIMEOUT_SECONDS = 120  # Only a hang reaches it.
CHAT_PATH = "/v1/chat/completions"
COMPLETIONS_PATH = "/v1/completions"
SHORT_CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
# A logit_bias toward the lowercase letters, which keeps a random model's output readable.
LETTER_BIAS = {str(token): 100 for token in range(97, 123)}


class HTTPResponse(NamedTuple):
    status: int
    body: Any  # Parsed if it is JSON, and otherwise text.
    headers: HTTPMessage


@dataclass
class ServerClient:
    port: int
    process: subprocess.Popen | None = None

    @cached_property
    def sdk(self):
        base_url = f"http://127.0.0.1:{self.port}/v1"
        return openai.OpenAI(base_url=base_url, api_key="k", max_retries=0, timeout=TIMEOUT_SECONDS)

    def create_chat(self, content, **fields):
        """Calls the official client. `content` is a list of messages, or the content of one user message."""
        messages = content if isinstance(content, list) and "role" in content[0] else [make_user_message(content)]
        return self.sdk.chat.completions.create(**{"model": "default", "messages": messages, **fields})

    def create_completion(self, prompt, **fields):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # OpenAI has no model left for this route.
            return self.sdk.completions.create(model="default", prompt=prompt, **fields)

    def start_request(self, path, body=None, headers=None, method=None):
        """Sends a request and returns its connection, for `read_response`."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT_SECONDS)
        data = json.dumps(body) if isinstance(body, dict) else body
        headers = {"Content-Type": "application/json", **(headers or {})}
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
        return connection

    def send_request(self, *arguments, **keywords):
        return read_response(self.start_request(*arguments, **keywords))

    def get_metric(self, name, **labels):
        """Returns the sum of the samples of `edgeinfer_<name>` that have these labels."""
        families = text_string_to_metric_families(self.send_request("/metrics").body)
        samples = [sample for family in families for sample in family.samples if sample.name == f"edgeinfer_{name}"]
        assert samples or name == "requests_total", name  # A labeled counter has no sample before its first use.
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def wait_for_metric(self, name, expected, **labels):
        wait_until(lambda: self.get_metric(name, **labels) == expected)


def read_response(connection):
    response = connection.getresponse()
    text = response.read().decode()
    connection.close()
    is_json = text and "json" in response.headers["content-type"]
    return HTTPResponse(response.status, json.loads(text) if is_json else text, response.headers)


def assert_error(response, status=400):
    """Checks the status and OpenAI's error format, and returns the error object."""
    assert response.status == status, response.body
    error = response.body["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert len(error["message"].splitlines()) == 1
    assert len(error["message"]) < 400
    return error


def parse_events(text):
    """Returns the JSON events of a stream that ended with [DONE]."""
    *events, done, remainder = text.split("\n\n")
    assert (done, remainder) == ("data: [DONE]", "")
    return [json.loads(event.removeprefix("data: ")) for event in events]


def make_user_message(content):
    return {"role": "user", "content": content}


def make_image_part(image, **fields):
    file = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(file, "PNG")
    url = f"data:image/png;base64,{encode_base64(file.getvalue())}"
    return {"type": "image_url", "image_url": {"url": url, **fields}}


def encode_base64(data):
    return base64.b64encode(data).decode()


def encode_npy(array, **options):
    file = io.BytesIO()
    np.save(file, array, **options)
    return encode_base64(file.getvalue())


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def run_server_thread(model, model_names=("org/tiny",), **settings):
    with bind_socket("127.0.0.1", 0, has_key=False) as listener:
        server = Server(model, Settings(model_names, grace=0, **settings))
        client = ServerClient(listener.getsockname()[1])
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            wait_until(lambda: server.started or not thread.is_alive())
            assert server.started
            yield client
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def run_server_process(directory, *flags):
    """Runs `edgeinfer serve`. Its log is on `client.process.stdout`."""
    command = [sys.executable, "-m", "edgeinfer", "serve", f"--model={directory}", "--port=0", "--threads=1", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            log = ""
            while not (match := re.search(r"serving .* at http://127.0.0.1:(\d+)/v1", log)):
                line = process.stdout.readline()
                assert line, log
                log += line
            yield ServerClient(int(match[1]), process)
        finally:
            process.kill()


class StepGate:
    """Skips a model's scheduler steps until the test allows them, so that the test controls the order of events."""

    def __init__(self, model, monkeypatch):
        self._original_step = model.scheduler.step
        self._step_limit = 0
        self._step_count = 0
        monkeypatch.setattr(model.scheduler, "step", self._step_if_allowed)

    def allow_steps(self, count=10**9):
        self._step_limit = self._step_count + count

    def run_steps(self, count):
        self.allow_steps(count)
        wait_until(lambda: self._step_count == self._step_limit)

    def _step_if_allowed(self):
        if self._step_count == self._step_limit:
            return False
        made_progress = self._original_step()
        self._step_count += 1
        return made_progress
