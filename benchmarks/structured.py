"""Measures milliseconds per token with and without a schema: python benchmarks/structured.py [MODEL] [THREADS]"""

import statistics
import sys
import time

import edgeinfer

ROUND_COUNT = 3
PROMPT = "Invent a person. Give their name, age, city, hobbies and a short biography as JSON."
STRING = {"type": "string"}
PROPERTIES = {
    "name": STRING,
    "age": {"type": "integer"},
    "city": STRING,
    "hobbies": {"type": "array", "items": STRING},
    "biography": STRING,
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": list(PROPERTIES), "additionalProperties": False}
CONFIGURATIONS = {
    "unconstrained": {"speculate": False},
    "schema": {"speculate": False, "schema": SCHEMA},
    "schema with speculative decoding": {"schema": SCHEMA},
}


def main(source: str | None = None, threads: str | None = None) -> None:
    with edgeinfer.load(source, threads=int(threads) if threads else None) as model:
        for label in ("first schema, including the vocabulary index", "subsequent schema"):
            start = time.perf_counter()
            stream = model.stream(PROMPT, schema=SCHEMA)
            print(f"{label}: {1e3 * (time.perf_counter() - start):.0f} ms to compile")
            stream.close()
        runs: dict[str, list[edgeinfer.Stats]] = {name: [] for name in CONFIGURATIONS}
        for _ in range(ROUND_COUNT):  # Interleaved, so that changes in system load affect all configurations equally.
            for name, options in CONFIGURATIONS.items():
                runs[name].append(model.generate(PROMPT, max_new_tokens=48, temperature=0, **options).stats)
    for name, stats in runs.items():
        token_seconds = statistics.median((run.decode_s + run.sample_s) / (run.new_tokens - 1) for run in stats)
        sampling_seconds = statistics.median(run.sample_s / run.new_tokens for run in stats)
        print(f"{name}: {1e3 * token_seconds:.2f} ms per token, of which {1e3 * sampling_seconds:.3f} ms is sampling")


if __name__ == "__main__":
    main(*sys.argv[1:])
