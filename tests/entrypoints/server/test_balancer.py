"""examples/haproxy.cfg, in front of two real servers."""

import os
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

import edgeinfer
from support import REPOSITORY_ROOT, tiny
from support.servers import ServerClient, find_free_port, run_server_process, run_server_thread, wait_until

HAPROXY = shutil.which("haproxy", path=f"{os.environ.get('PATH', '')}:/usr/sbin")
CONFIG_PATH = REPOSITORY_ROOT / "examples/haproxy.cfg"


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.mark.skipif(HAPROXY is None, reason="needs HAProxy: apt-get install haproxy")
def test_haproxy_balances_streams_and_survives_a_dead_server(tmp_path):
    directory = tiny.write_checkpoint(tmp_path, tiny.LLAMA | {"max_position_embeddings": 2**20})
    with (
        edgeinfer.load(directory, threads=1) as model,
        run_server_process(directory) as first,
        run_server_thread(model) as second,
    ):
        expected = [model.generate(f"Question {index}", max_new_tokens=8).text for index in range(16)]
        frontend = ServerClient(find_free_port())
        clients = {"FRONT": frontend, "BOARD1": first, "BOARD2": second}
        environment = {name: f"127.0.0.1:{client.port}" for name, client in clients.items()}

        def get_completions():
            with ThreadPoolExecutor(4) as pool:
                responses = pool.map(lambda index: frontend.create_chat(f"Question {index}", max_tokens=8), range(16))
                return [response.choices[0].message.content for response in responses]

        with subprocess.Popen([HAPROXY, "-db", "-f", CONFIG_PATH], env=environment) as balancer:
            try:
                wait_until(lambda: is_listening(frontend.port) or balancer.poll() is not None)
                # These streams never end, so a balancer that buffered one would never forward a token.
                streams = [frontend.create_chat("Hi", stream=True, extra_body={"ignore_eos": True}) for _ in range(2)]
                assert all(next(stream).choices for stream in streams)
                assert first.get_metric("running") == second.get_metric("running") == 1
                for stream in streams:
                    stream.close()
                wait_until(lambda: first.get_metric("running") == second.get_metric("running") == 0)

                # A disconnect is also forwarded for an unstreamed response, of which nothing has been sent yet.
                connection = frontend.start_request(
                    "/v1/completions", {"prompt": "Hi", "ignore_eos": True, "max_tokens": 2**20}
                )
                wait_until(lambda: first.get_metric("running") + second.get_metric("running") == 1)
                connection.close()
                wait_until(lambda: first.get_metric("running") + second.get_metric("running") == 0)

                assert get_completions() == expected
                assert first.get_metric("requests_total", status="200") and second.get_metric(
                    "requests_total", status="200"
                )
                first.process.kill()
                assert get_completions() == expected  # Before any health check has failed.
            finally:
                balancer.kill()
