"""Compares edgeinfer's throughput with llama.cpp's and OpenVINO GenAI's, in interleaved rounds.

    python benchmarks/compare.py MODEL --weights int8 --gguf Q8_0.gguf --openvino DIR prefill:512 decode:1

`prefill:N` times a prompt of N random tokens up to its first generated token. `decode:N` times 64 tokens after such a
prompt. The output is a Markdown table of median tokens per second and of the median speedup within a round.
`--record PROCESSOR` also appends each row to results.jsonl. docs/performance.md says how to convert for the peers.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from publish_results import RESULTS_PATH, Measurement, format_engine_cell

import edgeinfer

DECODE_STEP_COUNT = 64


@dataclass(frozen=True)
class Workload:
    prompt_token_count: int
    decode_step_count: int  # 0 for prefill

    @staticmethod
    def parse(text: str) -> "Workload":
        phase, token_count = text.split(":")
        if phase not in ("prefill", "decode"):
            raise argparse.ArgumentTypeError(f"the phase is {phase!r}, expected prefill or decode")
        return Workload(int(token_count), DECODE_STEP_COUNT if phase == "decode" else 0)

    def __str__(self) -> str:
        return f"{'decode at' if self.decode_step_count else 'prefill'} {self.prompt_token_count}"


Timer = Callable[[Workload], float]  # returns tokens per second


def create_edgeinfer_timer(source: str, weights: str, thread_count: int) -> Timer:
    model = edgeinfer.load(source, weights=weights, threads=thread_count)
    rng = np.random.default_rng(0)

    def measure_throughput(workload: Workload) -> float:
        token_ids = rng.integers(model.engine.info.vocab_size, size=workload.prompt_token_count)
        start = time.perf_counter()
        stream = model.stream(
            token_ids, max_new_tokens=workload.decode_step_count + 1, temperature=0, ignore_eos=True, speculate=False
        )
        timestamps = [time.perf_counter() for _ in stream]
        if workload.decode_step_count:
            return workload.decode_step_count / (timestamps[-1] - timestamps[0])
        return workload.prompt_token_count / (timestamps[0] - start)

    return measure_throughput


def create_llama_cpp_timer(executable: str, gguf_path: str, thread_count: int) -> Timer:
    def measure_throughput(workload: Workload) -> float:
        if workload.decode_step_count:
            # At long contexts llama.cpp can be faster without flash attention, so the better of the two counts.
            flags = f"-p 0 -n {workload.decode_step_count} -d {workload.prompt_token_count} -fa 0,1"
        else:
            flags = f"-p {workload.prompt_token_count} -n 0"
        command = [executable, "-m", gguf_path, *f"{flags} -t {thread_count} -r 1 -o json".split()]
        runs = json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))
        return max(run["avg_ts"] for run in runs)

    return measure_throughput


def create_openvino_timer(python: str, model_directory: str, thread_count: int) -> Timer:
    command = [python, str(Path(__file__).with_name("openvino_worker.py")), model_directory, str(thread_count)]
    worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def measure_throughput(workload: Workload) -> float:
        print(workload.prompt_token_count, workload.decode_step_count, file=worker.stdin, flush=True)
        return float(worker.stdout.readline())

    return measure_throughput


def run_rounds(timers: dict[str, Timer], workload: Workload, round_count: int) -> dict[str, np.ndarray]:
    """Returns each engine's throughput per round. Interleaving exposes all engines to the same system load."""
    for engine, timer in timers.items():
        if engine != "llama.cpp":  # llama-bench does its own warm-up
            timer(workload)
    rounds = np.array([[timer(workload) for timer in timers.values()] for _ in range(round_count)])
    return dict(zip(timers, rounds.T, strict=True))


def get_commit() -> str:
    command = ["git", "-C", str(Path(__file__).parent), "rev-parse", "--short=7", "HEAD"]
    return subprocess.check_output(command, text=True).strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("workloads", nargs="+", type=Workload.parse)
    parser.add_argument("--weights", default="int8")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--gguf", help="the same model for llama.cpp")
    parser.add_argument("--llama-bench", default="llama-bench")
    parser.add_argument("--openvino", help="the same model for OpenVINO")
    parser.add_argument("--openvino-python", default=sys.executable, help="a Python that has openvino-genai")
    parser.add_argument("--record", metavar="PROCESSOR", help="append the results under this processor name")
    parser.add_argument("--label", help="the model's name in the results; by default its base name without -Instruct")
    parser.add_argument("--results", type=Path, default=RESULTS_PATH, help="the file that --record appends to")
    args = parser.parse_intermixed_args()
    commit = get_commit() if args.record else ""

    timers = {"edgeinfer": create_edgeinfer_timer(args.model, args.weights, args.threads)}
    if args.gguf:
        timers["llama.cpp"] = create_llama_cpp_timer(args.llama_bench, args.gguf, args.threads)
    if args.openvino:
        timers["OpenVINO"] = create_openvino_timer(args.openvino_python, args.openvino, args.threads)
    print("| Weights | Workload |", " | ".join(timers), "|")
    for workload in args.workloads:
        rates = run_rounds(timers, workload, args.rounds)
        peers = [engine for engine in rates if engine != "edgeinfer"]
        measurement = Measurement(
            processor=args.record,
            threads=args.threads,
            model=args.label or Path(args.model).name.removesuffix("-Instruct"),
            weights=args.weights,
            workload=str(workload),
            commit=commit,
            method=f"medians of {args.rounds} interleaved rounds",
            tokens_per_second={engine: round(statistics.median(rates[engine]), 1) for engine in rates},
            speedups={peer: round(statistics.median(rates["edgeinfer"] / rates[peer]), 2) for peer in peers},
        )
        cells = [format_engine_cell(measurement, engine) for engine in timers]
        print("|", " | ".join([args.weights, str(workload), *cells]), "|", flush=True)
        if args.record:
            with args.results.open("a") as file:
                print(json.dumps(asdict(measurement)), file=file)


if __name__ == "__main__":
    main()
