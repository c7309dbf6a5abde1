"""Breaks down a step's time by kind of op: python benchmarks/step_profile.py MODEL WEIGHTS prefill:512 decode:2048"""

import sys
import time

import numpy as np
from compare import Workload
from shapes import get_stage_seconds

import edgeinfer

ROUND_COUNT = 5


def read_clocks(model: edgeinfer.Model) -> np.ndarray:
    """Returns the wall clock, followed by the executor's cumulative seconds in each kind of stage."""
    return np.array([time.perf_counter(), *get_stage_seconds(model.engine.runner.executor)])


def measure_step(model: edgeinfer.Model, workload: Workload) -> np.ndarray:
    """Returns the differences of `read_clocks` over the prefill, or over the mean decode step."""
    options = {"temperature": 0, "ignore_eos": True, "speculate": False, "cache_prompt": False}
    token_ids = np.arange(workload.prompt_token_count)
    start = read_clocks(model)
    stream = model.stream(token_ids, max_new_tokens=workload.decode_step_count + 1, **options)
    next(stream)
    first_token = read_clocks(model)
    list(stream)
    if workload.decode_step_count:
        return (read_clocks(model) - first_token) / workload.decode_step_count
    return first_token - start


def main(source: str, weights: str, *workloads: str) -> None:
    model = edgeinfer.load(source, weights=weights, device="cpu")
    print("| Workload | ms | Tokenwise ops | Matmuls | Attention | Python and sampling |")
    for workload in map(Workload.parse, workloads):
        rounds = [measure_step(model, workload) for _ in range(ROUND_COUNT)]
        total_seconds, *stage_seconds = min(rounds, key=lambda seconds: seconds[0])
        python_seconds = total_seconds - sum(stage_seconds)
        shares = " | ".join(f"{seconds / total_seconds:.1%}" for seconds in (*stage_seconds, python_seconds))
        print(f"| {workload} | {total_seconds * 1e3:.1f} | {shares} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
