"""Measures microseconds to sample one token from a vocabulary of 152,000: python benchmarks/sampling.py"""

import statistics
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgeinfer.common.options import Options
from edgeinfer.decoding.sampling import Sampler

VOCAB_SIZE = 152_000
PROMPT_TOKEN_COUNT = 512
STEP_COUNT = 300
PENALTIES = {"repetition_penalty": 1.1, "presence_penalty": 0.1, "frequency_penalty": 0.1}
SETTINGS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "top-k 50, top-p, penalties": {"top_k": 50, "top_p": 0.9, **PENALTIES},
    "top-k 1000": {"top_k": 1000},
    "temperature": {},
    "min-p": {"min_p": 0.05},
    "top-p": {"top_p": 0.9},
    "greedy, 5 logprobs": {"temperature": 0, "logprobs": 5},
}


def make_logit_distributions(rng: np.random.Generator) -> dict[str, NDArray[np.float32]]:
    normal = rng.standard_normal(VOCAB_SIZE, np.float32)
    peaked = 2 * normal
    peaked[rng.choice(VOCAB_SIZE, 20)] = np.linspace(12, 20, 20)
    return {"peaked": peaked, "broad": 3 * normal, "flat": normal / np.float32(10)}


def measure_microseconds(settings: dict[str, Any], logits: NDArray[np.float32], rng: np.random.Generator) -> float:
    sampler = Sampler(Options(**settings), VOCAB_SIZE, rng.integers(VOCAB_SIZE, size=PROMPT_TOKEN_COUNT).tolist())
    seconds = []
    for shift in rng.integers(VOCAB_SIZE, size=STEP_COUNT):
        rolled = np.roll(logits, shift)  # a new order each step, so that branch predictors cannot learn it
        start = time.perf_counter()
        sampler.sample(rolled)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds) * 1e6


def main() -> None:
    rng = np.random.default_rng(0)
    distributions = make_logit_distributions(rng)
    print(f"{'':28}" + "".join(f"{name:>8}" for name in distributions))
    for name, settings in SETTINGS.items():
        timings = [measure_microseconds(settings, logits, rng) for logits in distributions.values()]
        print(f"{name:28}" + "".join(f"{microseconds:8.0f}" for microseconds in timings))


if __name__ == "__main__":
    main()
