"""One workload for each kind of request to a vision model, and a leak check that repeats them.

usage: python -m support.workloads DIRECTORY GENERATIONS LOADS
"""

import gc
import json
import os
import sys
from pathlib import Path

import numpy as np

import edgeinfer
from edgeinfer.common.hardware import release_freed_memory
from edgeinfer.engine import encoder_runner

GREEDY = {"temperature": 0, "max_new_tokens": 6}


def make_ids(seed):
    return np.random.default_rng(seed).integers(256, size=70).tolist()


def text(model, seed):
    return model.generate(f"Count to {seed}", **GREEDY).tokens


def batch(model, seed):
    return [result.tokens for result in model.generate_batch([make_ids(seed), make_ids(seed + 1)], **GREEDY)]


def dropped_stream(model, seed):
    return next(model.stream(make_ids(seed), **GREEDY)).tokens


def dropped_session(model, seed):
    session = model.session()
    session.forward(make_ids(seed))
    return session.generate(make_ids(seed + 1), **GREEDY).tokens


def schema(model, seed):
    return model.generate("Hi", schema={"enum": [f"number {seed}", True]}, **GREEDY).tokens


def image(model, seed):
    pixels = np.random.default_rng(seed).integers(256, size=(30, 40, 3), dtype=np.uint8)
    return model.generate([{"role": "user", "content": [{"type": "image", "image": pixels}]}], **GREEDY).tokens


KINDS = (text, batch, dropped_stream, dropped_session, schema, image)


def measure_resources():
    gc.collect()
    release_freed_memory()
    return {
        "kib": int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") >> 10,
        "objects": len(gc.get_objects()),
        "threads": len(list(Path("/proc/self/task").iterdir())),
        "descriptors": len(list(Path("/proc/self/fd").iterdir())),
    }


def measure_growth(work, count):
    """Returns the growth in resources over `count` calls, after a warm-up that fills the bounded caches."""
    for seed in range(count, count + max(count // 2, len(KINDS))):
        work(seed)
    before = measure_resources()
    for seed in range(count):
        work(seed)
    return {name: value - before[name] for name, value in measure_resources().items()}


def measure(directory, generations, loads):
    def load_and_use(seed):
        model = edgeinfer.load(directory, prefix_cache=1, weights=("int8", "int4", "float")[seed % 3])
        for kind in (dropped_session, schema, image):
            kind(model, seed)
        if seed % 2:
            model.close()
            closed.append(model)  # which must hold no thread or descriptor
            del closed[:-1]

    closed = []
    encoder_runner.ENCODER_CACHE_BYTES = 0
    with edgeinfer.load(directory, prefix_cache=1) as model:
        generating = measure_growth(lambda seed: KINDS[seed % len(KINDS)](model, seed), generations)
    return {"generations": generating, "loads": measure_growth(load_and_use, loads)}


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))))
