"""Times every feature through Python, the command line and the server, at a typical size and at ten times that.

    python benchmarks/features.py [FEATURE...]

`outside` is the fraction of the wall time outside executor steps. `ratio` is the wall time divided by the cost of as
many prefill tokens, decode tokens, images and process starts in the baseline cases, which always run and have ratio 1.
A case is flagged if its ratio exceeds 1.25 and the excess is over 20 ms. Each case runs once, so confirm by repeating.
"""

import argparse
import base64
import io
import json
import mmap
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import numpy as np

import edgeinfer
from edgeinfer.backends.cpu import CpuDevice
from edgeinfer.entrypoints.cli import conversation
from edgeinfer.entrypoints.cli import main as command_line

TEXT_MODEL, VISION_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
WORDS = ("red", "house", "river", "under", "seven", "walk", "stone", "light", "over", "green", "the", "and")
CLOCK_VARIABLE = "FEATURES_CLOCK"  # names the file in which all processes accumulate step seconds
RNG = random.Random(0)

Work = Counter[str]  # by unit: prefill tokens, decode tokens, images and process starts
Call = Callable[[], Work]


def instrument_executors() -> "memoryview[float]":
    with Path(os.environ[CLOCK_VARIABLE]).open("r+b") as file:
        seconds = memoryview(mmap.mmap(file.fileno(), 0)).cast("d")
    create = CpuDevice.create_executor

    class TimedExecutor:
        def __init__(self, *arguments: Any) -> None:
            self._executor = create(*arguments)

        def __getattr__(self, name: str) -> Any:
            return getattr(self._executor, name)

        def run(self, *step: Any, **settings: Any) -> Any:
            start = time.perf_counter()
            outputs = self._executor.run(*step, **settings)
            seconds[0] += time.perf_counter() - start
            return outputs

    CpuDevice.create_executor = lambda *arguments: TimedExecutor(*arguments)
    return seconds


def make_text(count: int) -> str:
    """Returns `count` random one-token words, which miss the prefix cache."""
    return " ".join(RNG.choices(WORDS, k=count))


def make_jpeg(pixels: int) -> bytes:
    from PIL import Image

    side = int(pixels**0.5)
    file = io.BytesIO()
    Image.frombytes("RGB", (64, 64), RNG.randbytes(3 * 64 * 64)).resize((side, side)).save(file, "JPEG")
    return file.getvalue()


def encode_npy(array: np.ndarray) -> bytes:
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


@dataclass
class Request:
    text: str = field(default_factory=partial(make_text, 4))
    history: list[dict[str, Any]] = field(default_factory=list)
    images: list[bytes] = field(default_factory=list)
    embeddings: np.ndarray | None = None
    batch: list[str] = field(default_factory=list)
    overrides: dict[str, Any] = field(default_factory=dict)

    @property
    def source(self) -> str:
        return VISION_MODEL if self.images else TEXT_MODEL

    @property
    def options(self) -> dict[str, Any]:
        defaults = {"max_new_tokens": 1, "ignore_eos": True, "speculate": False}
        return defaults | ({"split_images": False} if self.images else {}) | self.overrides

    @property
    def messages(self) -> list[dict[str, Any]]:
        urls = (f"data:image/jpeg;base64,{base64.b64encode(image).decode()}" for image in self.images)
        parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
        return [*self.history, {"role": "user", "content": [*parts, {"type": "text", "text": self.text}]}]


def make_generation_request(size: int, **options: Any) -> Request:
    return Request(overrides={"max_new_tokens": 32 * size, **options})


def make_digits_schema(count: int) -> dict[str, Any]:
    items = {"type": "integer", "minimum": 0, "maximum": 9}
    return {"type": "array", "items": items, "minItems": count, "maxItems": count}


def make_tools(count: int) -> list[dict[str, Any]]:
    parameters = {"type": "object", "properties": {"numbers": make_digits_schema(3)}, "required": ["numbers"]}
    functions = ({"name": f"tool_{n}", "description": make_text(20), "parameters": parameters} for n in range(count))
    return [{"type": "function", "function": function} for function in functions]


# Each takes the size, 1 or 10.
FEATURES: dict[str, Callable[[int], Request]] = {
    "prompt": lambda size: Request(make_text(256 * size)),
    "output": make_generation_request,
    "images": lambda size: Request(images=[make_jpeg(512 * 512) for _ in range(size)]),
    "start-up": lambda size: Request(),
    "embeddings": lambda size: Request(
        embeddings=np.random.default_rng(size).normal(0, 0.1, (256 * size, 576)).astype("f4")
    ),
    "messages": lambda size: Request(
        history=[{"role": role, "content": make_text(3)} for role in ("user", "assistant") * 16 * size]
    ),
    "sampling": lambda size: make_generation_request(
        size, temperature=1, top_k=0, top_p=0.9, repetition_penalty=1.1, seed=0
    ),
    "speculation": lambda size: make_generation_request(size, speculate=True),
    "logprobs": lambda size: make_generation_request(size, logprobs=2 * size),
    "stop": lambda size: make_generation_request(size, stop=[f" {make_text(9)}!" for _ in range(3 * size)]),
    "schema": lambda size: make_generation_request(size, schema=make_digits_schema(10 * size)),
    "tools": lambda size: Request(
        overrides={"tools": make_tools(2 * size), "tool_choice": "required", "max_new_tokens": 32}
    ),
    "batch": lambda size: Request(batch=[make_text(16) for _ in range(4 * size)], overrides={"max_new_tokens": 32}),
    "photo": lambda size: Request(images=[make_jpeg(2_400_000 * size)]),
}
# The case that determines each unit's cost, after subtracting the units above it.
BASELINE_CASES = {
    "prefill": ("prompt", "python"),
    "decode": ("output", "python"),
    "images": ("images", "python"),
    "starts": ("start-up", "command"),
}


def count_work(*stats: dict[str, Any]) -> Work:
    """The first generated token counts as part of the prefill."""
    prefill_token_count = sum(each["prompt_tokens"] - each["cached_tokens"] for each in stats)
    return Counter(prefill=prefill_token_count, decode=sum(each["new_tokens"] - 1 for each in stats))


class Frontends:
    """Each of `python`, `command` and `server` returns the call to time for a request, or None if it is unsupported."""

    def __init__(self, stack: ExitStack, directory: Path) -> None:
        self._directory = directory
        self._models = {
            source: stack.enter_context(edgeinfer.load(source, device="cpu")) for source in (TEXT_MODEL, VISION_MODEL)
        }
        self._ports = {source: stack.enter_context(self._run_server(source)) for source in (TEXT_MODEL, VISION_MODEL)}
        for frontend in (
            self.python,
            self.server,
        ):  # warm-up: load the encoder, and build the grammar's vocabulary index
            for name in ("images", "schema"):
                frontend(FEATURES[name](1))()

    def python(self, request: Request) -> Call:
        model, options = self._models[request.source], request.options
        if request.batch:
            return lambda: count_work(
                *(each.stats for each in model.generate_batch(request.batch, chat=False, **options))
            )
        prompt = request.messages if request.embeddings is None else request.embeddings
        return lambda: count_work(model.generate(prompt, **options).stats)

    def command(self, request: Request) -> Call | None:
        if request.batch:
            return None
        flags = [f"--model={request.source}", "--device=cpu"]
        for name, value in request.options.items():
            name = name.replace("_", "-")
            if isinstance(value, bool):
                flags.append(f"--{name}" if value else f"--no-{name}")
            else:
                values = value if name == "stop" else [value]
                flags += [f"--{name}={each if isinstance(each, str) else json.dumps(each)}" for each in values]
        flags += [f"--image={self._write_file(f'{n}.jpg', image)}" for n, image in enumerate(request.images)]
        if request.embeddings is not None:
            flags.append(f"--embeds={self._write_file('rows.npy', encode_npy(request.embeddings))}")

        def run(*arguments: str) -> str:
            command = [sys.executable, __file__, *arguments]
            process = subprocess.run(command, input=request.text, text=True, capture_output=True)
            if process.returncode:
                sys.exit(process.stderr)
            return process.stdout

        if not request.history:
            return lambda: count_work(json.loads(run("run", "--json", *flags))["stats"]) + Counter(starts=1)
        saved = self._directory / "chat.json"
        conversation.save_messages(saved, request.history)
        prefill_token_count = len(self._models[request.source].tokenize(request.messages))
        return lambda: (run("chat", f"--resume={saved}", *flags), Counter(prefill=prefill_token_count, starts=1))[1]

    def server(self, request: Request) -> Call:
        """Streams the response, as most clients do."""
        fields = request.options | {"stream": True, "stream_options": {"include_usage": True}}
        fields["max_tokens"] = fields.pop("max_new_tokens")
        if schema := fields.pop("schema", None):
            fields["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
        if "logprobs" in fields:
            fields |= {"logprobs": True, "top_logprobs": fields["logprobs"]}
        if request.embeddings is not None:
            fields["prompt_embeds"] = base64.b64encode(encode_npy(request.embeddings)).decode()
        else:
            fields |= {"prompt": request.batch} if request.batch else {"messages": request.messages}
        route, body = "/v1/chat/completions" if "messages" in fields else "/v1/completions", json.dumps(fields)

        def call() -> Work:
            connection = HTTPConnection("127.0.0.1", self._ports[request.source])
            connection.request("POST", route, body, {"Content-Type": "application/json"})
            if not (events := connection.getresponse().read()).endswith(b"[DONE]\n\n"):
                sys.exit(events[-1000:].decode())
            connection.close()
            usage = json.loads(events.rsplit(b"\ndata: ", 2)[-2])["usage"]
            prefill_token_count = usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
            return Counter(prefill=prefill_token_count, decode=usage["completion_tokens"] - max(len(request.batch), 1))

        return call

    def sessions(self, size: int) -> Iterator[tuple[str, Call]]:
        """Each case counts the session's tokens as prefill, so its ratio is relative to recomputing them."""
        model = self._models[TEXT_MODEL]
        path = self._directory / "session"
        prefill_token_count = 256 * size
        with model.session() as session:
            session.generate(make_text(prefill_token_count), max_new_tokens=1)
            yield "session saved", lambda: (session.save(path), Counter(prefill=prefill_token_count))[1]
        yield (
            "session opened",
            lambda: (model.session(path).generate(max_new_tokens=1), Counter(prefill=prefill_token_count))[1],
        )

    def _write_file(self, name: str, data: bytes) -> Path:
        path = self._directory / name
        path.write_bytes(data)
        return path

    @contextmanager
    def _run_server(self, source: str) -> Iterator[int]:
        command = [sys.executable, __file__, "serve", f"--model={source}", "--device=cpu", "--port=0"]
        log = self._directory / f"{Path(source).name}.log"
        with log.open("w") as file, subprocess.Popen(command, stderr=file) as process:
            try:
                while not (match := re.search(r"at http://127.0.0.1:(\d+)/v1", log.read_text())):
                    if process.poll() is not None:
                        sys.exit(log.read_text())
                    time.sleep(0.05)
                yield int(match[1])
            finally:
                process.kill()


def iterate_cases(frontends: Frontends, selected: list[str], size: int) -> Iterator[tuple[str, str, Call, int]]:
    """Yields each case's feature, frontend, call and image count."""
    for name, create in FEATURES.items():
        for frontend in ("command",) if name == "start-up" else ("python", "command", "server"):
            if name in selected or (name, frontend) in BASELINE_CASES.values():
                request = create(size)
                if call := getattr(frontends, frontend)(request):
                    yield name, frontend, call, len(request.images)
    if "sessions" in selected:
        yield from ((name, "python", call, 0) for name, call in frontends.sessions(size))


def print_timings(size: int, timings: dict[tuple[str, str], tuple[float, float, Work]]) -> None:
    costs: dict[str, float] = {}

    def estimate_seconds(work: Work) -> float:
        return sum(work[unit] * cost for unit, cost in costs.items())

    for unit, case in BASELINE_CASES.items():
        wall_seconds, _, work = timings[case]
        costs[unit] = (wall_seconds - estimate_seconds(work)) / work[unit]
    for (name, frontend), (wall_seconds, step_seconds, work) in timings.items():
        ratio = wall_seconds / estimate_seconds(work)
        mark = " <--" if ratio > 1.25 and wall_seconds - estimate_seconds(work) > 0.02 else ""
        counts = f"{work['prefill']:8}{work['decode']:7}{work['images']:7}"
        print(
            f"{size:4} {name:15}{frontend:8}{counts}{wall_seconds:9.3f}"
            f"{1 - step_seconds / wall_seconds:8.0%}{ratio:7.2f}{mark}",
            flush=True,
        )


def main() -> None:
    names = [*FEATURES, "sessions"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("features", nargs="*", default=names, help=f"any of {', '.join(names)}; by default all")
    parser.add_argument("--sizes", type=int, nargs="+", default=[1, 10], choices=range(1, 11), metavar="SIZE")
    arguments = parser.parse_args()
    if unknown := set(arguments.features) - set(names):
        parser.error(f"there is no feature {unknown.pop()}")
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (directory / "clock").write_bytes(bytes(8))
        os.environ[CLOCK_VARIABLE] = str(directory / "clock")
        step_seconds = instrument_executors()
        frontends = Frontends(stack, directory)
        print(f"size {'feature':15}{'through':8} prefill decode images  seconds outside  ratio")
        for size in arguments.sizes:
            timings = {}
            for name, frontend, call, images in iterate_cases(frontends, arguments.features, size):
                step_seconds[0] = 0
                start = time.perf_counter()
                work = call() + Counter(images=images)
                timings[name, frontend] = time.perf_counter() - start, step_seconds[0], work
            print_timings(size, timings)


if __name__ == "__main__":
    if CLOCK_VARIABLE in os.environ:  # a child process: the `edgeinfer` command with instrumented executors
        instrument_executors()
        command_line()
    main()
