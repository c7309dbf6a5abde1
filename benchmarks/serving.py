"""Measures the overhead and the batching gain of `edgeinfer serve`, on a server that it starts on loopback.

    python benchmarks/serving.py speed    one client against the Python API, and eight clients against one
    python benchmarks/serving.py soak     64 clients for five minutes, a third of which disconnect midway

The clients are plain sockets in one thread, since they share the server's cores. It exits 1 if a target is missed.
"""

import argparse
import asyncio
import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import edgeinfer

TOPICS = ("lighthouses", "bread", "glaciers", "chess", "bees", "tides", "violins", "maps", "rust", "comets", "tea")
TEMPLATES = ("Write an essay about {}.", "Explain {} to a child.", "List ten facts about {}.", "Tell a story of {}.")
PROMPTS = [template.format(topic) for template in TEMPLATES for topic in TOPICS]
TIMEOUT_SECONDS = 120
MIN_SINGLE_CLIENT_RATIO = 0.95  # Of the Python API's speed.
MAX_MEMORY_GROWTH = 0.03  # Of the resident memory, from the second quarter of the soak test to the last.


class Scenario(NamedTuple):
    completion_count: int
    run: Callable[[], object]


@contextmanager
def run_server(model_source: str, load_options: dict[str, Any]) -> Iterator[int]:
    """Yields the server's port. Afterwards the server must shut down cleanly."""
    flags = [f"--{name}={value}" for name, value in load_options.items()]
    command = [sys.executable, "-m", "edgeinfer", "serve", f"--model={model_source}", "--port=0", *flags]
    with tempfile.NamedTemporaryFile() as log_file, subprocess.Popen(command, stderr=log_file) as process:
        try:
            log_path = Path(log_file.name)
            while not (match := re.search(r"at http://127.0.0.1:(\d+)/v1", log_path.read_text())):
                if process.poll() is not None:
                    sys.exit(log_path.read_text())
                time.sleep(0.2)
            yield int(match[1])
            process.terminate()
            exit_status = process.wait(TIMEOUT_SECONDS)
            log = log_path.read_text()
            if exit_status or "unexpected" in log or "Traceback" in log:
                sys.exit(log[-4000:])
        finally:
            process.kill()


def get_metric(port: int, name: str) -> float:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}/metrics") as response:
        lines = response.read().decode().splitlines()
    return float(next(line for line in lines if line.startswith(f"{name} ")).split()[1])


async def stream_chat(port: int, prompt: str, max_tokens: int, max_events: int | None = None, **fields: Any) -> str:
    """Returns the text of a streamed greedy completion. With `max_events`, disconnects after that many events."""
    request = {"messages": [{"role": "user", "content": prompt}], "max_tokens": max_tokens, "temperature": 0}
    body = json.dumps(request | {"stream": True} | fields)
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        # An HTTP/1.0 response has no chunked encoding to parse.
        head = f"POST /v1/chat/completions HTTP/1.0\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
        writer.write(f"{head}\r\n\r\n{body}".encode())
        status_line = await reader.readline()
        if b" 200 " not in status_line:
            raise RuntimeError(status_line + await reader.read())
        deltas: list[str] = []
        while len(deltas) != max_events:
            line = await reader.readline()
            if line == b"data: [DONE]\n":
                break
            if not line or line.startswith(b'data: {"error"'):
                raise RuntimeError(f"the stream ended early: {line!r}")
            if line.startswith(b"data: "):
                event = json.loads(line.removeprefix(b"data: "))
                deltas.append(event["choices"][0]["delta"].get("content", ""))
        return "".join(deltas)
    finally:
        writer.close()


def measure_speed(model: edgeinfer.Model, port: int, arguments: argparse.Namespace) -> bool:
    """Measures tokens per second from request to last token. Speculation is off: repeated prompts would favor it."""
    token_count = arguments.tokens or 128
    options = {"ignore_eos": True, "speculate": False}

    async def run_clients(client_count: int) -> None:
        await asyncio.gather(*(stream_chat(port, prompt, token_count, **options) for prompt in PROMPTS[:client_count]))

    scenarios = {
        "Python": Scenario(1, lambda: model.generate(PROMPTS[0], max_new_tokens=token_count, temperature=0, **options)),
        "one client": Scenario(1, lambda: asyncio.run(run_clients(1))),
        "eight clients": Scenario(8, lambda: asyncio.run(run_clients(8))),
    }
    rates: dict[str, list[float]] = {name: [] for name in scenarios}
    # The scenarios are interleaved, so that drift in the machine's speed cancels out. Round 0 is a warm-up.
    for round_index in range(1 + arguments.rounds):
        for name, scenario in scenarios.items():
            start_time = time.perf_counter()
            scenario.run()
            if round_index:
                rates[name].append(scenario.completion_count * token_count / (time.perf_counter() - start_time))
    for name, values in rates.items():
        print(f"{name:14}{statistics.median(values):8.1f} tokens/s  ({min(values):.1f} to {max(values):.1f})")
    passed = True
    comparisons = (("one client", "Python", MIN_SINGLE_CLIENT_RATIO), ("eight clients", "one client", arguments.gain))
    for name, baseline, target in comparisons:
        ratio = statistics.median(rate / base for rate, base in zip(rates[name], rates[baseline], strict=True))
        print(f"{name} / {baseline}: {ratio:.3f}, with a target of {target}")
        passed &= ratio >= target
    return passed


def run_soak_test(model: edgeinfer.Model, port: int, arguments: argparse.Namespace) -> bool:
    """Every completion, finished or not, must match a single greedy run without speculation."""
    token_count = arguments.tokens or 48
    # Some prompts span several steps and pages, and share a prefix with others.
    prompts = [f"{'Be exact and brief. ' * (index % 4) ** 3}{text}" for index, text in enumerate(PROMPTS)]
    prompts = prompts[: arguments.prompts]
    expected = {
        prompt: model.generate(prompt, max_new_tokens=token_count, temperature=0, speculate=False).text
        for prompt in prompts
    }
    model.close()
    outcomes: Counter[str] = Counter()
    resident_mib: list[float] = []

    async def run_client(client_index: int, deadline: float) -> None:
        generator = random.Random(client_index)
        while time.monotonic() < deadline:
            prompt = generator.choice(prompts)
            max_events = generator.randrange(token_count // 2) if client_index % 3 == 0 else None
            try:
                text = await asyncio.wait_for(stream_chat(port, prompt, token_count, max_events), TIMEOUT_SECONDS)
            except (asyncio.TimeoutError, OSError, RuntimeError) as error:
                print(f"client {client_index}: {error!r}", file=sys.stderr)
                outcomes["hung" if isinstance(error, asyncio.TimeoutError) else "failed"] += 1
                continue
            if max_events is None:
                outcomes["finished" if text == expected[prompt] else "wrong"] += 1
            else:
                outcomes["disconnected" if expected[prompt].startswith(text) else "wrong"] += 1

    async def run_clients_and_sample_memory() -> None:
        deadline = time.monotonic() + arguments.seconds
        clients = asyncio.gather(*(run_client(index, deadline) for index in range(arguments.clients)))
        while time.monotonic() < deadline:
            await asyncio.sleep(arguments.seconds / 40)
            resident_mib.append(await asyncio.to_thread(get_metric, port, "process_resident_memory_bytes") / 2**20)
        await clients

    asyncio.run(run_clients_and_sample_memory())
    time.sleep(2)
    gauges = ("running", "waiting", "queue_places", "uploads", "reserved_bytes")
    leaks = [name for name in gauges if get_metric(port, f"edgeinfer_{name}")]
    sample_count = len(resident_mib)
    peaks = [max(resident_mib[index * sample_count // 4 : (index + 1) * sample_count // 4]) for index in range(4)]
    print(", ".join(f"{outcomes[name]} {name}" for name in ("finished", "disconnected", "wrong", "failed", "hung")))
    print(f"gauges not back at zero: {', '.join(leaks) or 'none'}")
    print(f"peak resident MiB by quarter: {', '.join(f'{peak:.0f}' for peak in peaks)}")
    error_count = outcomes["wrong"] + outcomes["failed"] + outcomes["hung"] + len(leaks)
    return outcomes["finished"] > 0 and error_count == 0 and peaks[3] <= peaks[1] * (1 + MAX_MEMORY_GROWTH)


def main() -> None:
    benchmarks = {"speed": measure_speed, "soak": run_soak_test}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--weights", default="int8")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--tokens", type=int, help="tokens per completion; by default 128 for speed and 48 for soak")
    parser.add_argument("--rounds", type=int, default=5, help="for speed")
    parser.add_argument("--gain", type=float, default=4, help="target speedup of eight clients; 2.5 suits AVX2")
    parser.add_argument("--seconds", type=float, default=300, help="for soak")
    parser.add_argument("--clients", type=int, default=64, help="for soak")
    parser.add_argument("--prompts", type=int, default=len(PROMPTS), help="for soak: the number of distinct prompts")
    arguments = parser.parse_args()
    load_options = {name: getattr(arguments, name) for name in ("weights", "threads") if getattr(arguments, name)}
    with edgeinfer.load(arguments.model, **load_options) as model, run_server(arguments.model, load_options) as port:
        passed = benchmarks[arguments.benchmark](model, port, arguments)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
