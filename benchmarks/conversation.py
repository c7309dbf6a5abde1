"""Measures the speedup from prefix caching, speculative decoding and batching, and compares it with llama.cpp.

    python benchmarks/conversation.py MODEL prefix-caching speculation batching [--gguf FILE --llama-bin DIRECTORY]

DIRECTORY contains llama-bench, llama-lookup and llama-batched-bench. Each figure is the median of the rounds.
"""

import argparse
import json
import re
import subprocess
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from compare import Workload, create_llama_cpp_timer

import edgeinfer

NOTICE = """The river path between the old mill and the footbridge will be closed from Monday for about three weeks,
while the bank is strengthened and the drains are replaced. Walkers can follow the signs along Orchard Lane, which adds
ten minutes. Cyclists should use the main road, since the lane is too narrow to share. The allotments stay open, but
the gate by the weir will be locked, so plot holders must come in from the car park. Work starts at eight each morning
and ends by five. We expect some noise on the first two days, when the piles are driven."""
CODE = '''def summarise(orders):
    """Totals by customer, the largest first."""
    totals = {}
    for order in orders:
        if order.cancelled:
            continue
        totals[order.customer] = totals.get(order.customer, 0) + order.price * order.quantity
    ranked = sorted(totals.items(), key=lambda item: item[1], reverse=True)
    return [(customer, round(total, 2)) for customer, total in ranked if total > 0]'''
TASKS = {
    "quote": f"Repeat this notice word for word.\n\n{' '.join(NOTICE.split())}",
    "edit": f"Rename the variable totals to sums in this function. Give only the code.\n\n```python\n{CODE}\n```",
    "prose": "Write a short story about a lighthouse keeper who finds a radio.",
}
GREEDY_OPTIONS = {"temperature": 0, "max_new_tokens": 100}
PREFIX_TOKEN_COUNT = 2000
BATCH_STEP_COUNT = 48


def measure_first_token_seconds(model: edgeinfer.Model, prompt: object) -> float:
    start = time.perf_counter()
    model.generate(prompt, max_new_tokens=1)
    return time.perf_counter() - start


def benchmark_prefix_caching(model: edgeinfer.Model, args: argparse.Namespace) -> None:
    rng = np.random.default_rng(0)
    questions = [model.tokenize(text, chat=False) for text in ("What is this about?", "Who wrote it, and when?")]
    rounds = []
    for _ in range(args.rounds):
        prefix = rng.integers(model.engine.info.vocab_size, size=PREFIX_TOKEN_COUNT).tolist()
        rounds.append([measure_first_token_seconds(model, prefix + question) for question in questions])
    miss_ms, hit_ms = 1e3 * np.median(rounds, axis=0)
    print(f"{PREFIX_TOKEN_COUNT}-token prefix: miss {miss_ms:.0f} ms, hit {hit_ms:.0f} ms ({miss_ms / hit_ms:.0f}x)")


def benchmark_speculation(model: edgeinfer.Model, args: argparse.Namespace) -> None:
    def measure_edgeinfer(prompt: str, speculate: bool) -> float:
        timestamps = [time.perf_counter() for _ in model.stream(prompt, speculate=speculate, **GREEDY_OPTIONS)]
        return (len(timestamps) - 1) / (timestamps[-1] - timestamps[0])

    def measure_llama_lookup(prompt: str) -> float:
        text = model.checkpoint.tokenizer.decode(model.tokenize(prompt), skip_special_tokens=False)
        flags = f"-n {GREEDY_OPTIONS['max_new_tokens']} --temp 0 -t {args.threads} -c 1024 --spec-draft-n-max 8"
        command = [args.llama_bin / "llama-lookup", "-m", args.gguf, "-p", text, *flags.split()]
        output = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
        return float(re.search(r"decoded.*speed: *([\d.]+)", output)[1])

    for name, prompt in TASKS.items():
        timers = {
            "speculative": partial(measure_edgeinfer, prompt, speculate=True),
            "baseline": partial(measure_edgeinfer, prompt, speculate=False),
        }
        if args.gguf:
            llama_cpp_timer = create_llama_cpp_timer(str(args.llama_bin / "llama-bench"), args.gguf, args.threads)
            timers["llama.cpp"] = partial(llama_cpp_timer, Workload(prompt_token_count=1, decode_step_count=32))
            timers["llama-lookup"] = partial(measure_llama_lookup, prompt)
        compare_timers(name, timers, args.rounds)


def benchmark_batching(model: edgeinfer.Model, args: argparse.Namespace) -> None:
    rng = np.random.default_rng(0)

    def measure_edgeinfer(batch_size: int) -> float:
        prompts = rng.integers(model.engine.info.vocab_size, size=(batch_size, 16))
        results = model.generate_batch(prompts, max_new_tokens=BATCH_STEP_COUNT + 1, ignore_eos=True, speculate=False)
        return batch_size * BATCH_STEP_COUNT / max(result.stats.decode_s for result in results)

    def measure_llama_cpp(batch_size: int) -> float:
        flags = f"-npp 16 -ntg {BATCH_STEP_COUNT} -npl {batch_size} -t {args.threads} -c 8192 --output-format jsonl"
        command = [args.llama_bin / "llama-batched-bench", "-m", args.gguf, *flags.split()]
        output = subprocess.check_output(command, stderr=subprocess.DEVNULL, text=True)
        return json.loads(re.search("{.*}", output)[0])["speed_tg"]

    timers = {"batch of 8": partial(measure_edgeinfer, 8), "batch of 1": partial(measure_edgeinfer, 1)}
    if args.gguf:
        timers["llama.cpp batch of 8"] = partial(measure_llama_cpp, 8)
    compare_timers("batching", timers, args.rounds)


def compare_timers(title: str, timers: dict[str, Callable[[], float]], round_count: int) -> None:
    """Prints each timer's median tokens per second over interleaved rounds, and the first one's speedup over it."""
    rates = np.array([[timer() for timer in timers.values()] for _ in range(round_count)])
    medians = np.median(rates, axis=0)
    speedups = np.median(rates[:, :1] / rates, axis=0)
    names = list(timers)
    others = (f"{names[index]} {medians[index]:.1f} ({speedups[index]:.2f}x)" for index in range(1, len(names)))
    print(f"{title}: {names[0]} {medians[0]:.1f} tokens/s,", ", ".join(others), flush=True)


def main() -> None:
    benchmarks = {
        "prefix-caching": benchmark_prefix_caching,
        "speculation": benchmark_speculation,
        "batching": benchmark_batching,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("benchmarks", nargs="+", choices=benchmarks)
    parser.add_argument("--weights", default="int8")
    parser.add_argument("--draft")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--gguf")
    parser.add_argument("--llama-bin", type=Path)
    args = parser.parse_intermixed_args()
    model = edgeinfer.load(args.model, weights=args.weights, threads=args.threads, draft=args.draft)
    model.generate("Hello", max_new_tokens=8, ignore_eos=True)
    for name in args.benchmarks:
        benchmarks[name](model, args)


if __name__ == "__main__":
    main()
