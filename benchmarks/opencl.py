"""Per-token costs on an OpenCL device: launches, waits, bytes across the bus, and time by kernel.

    python benchmarks/opencl.py MODEL [--weights int4] [--device opencl:1] [--prompts 128 2048] [--beside-cpu]

Steps are timed at the executor, without sampling. Decode's share of the bandwidth counts the weights' bytes alone.
"""

import argparse
from statistics import median
from time import perf_counter

import numpy as np

import edgeinfer
from edgeinfer._core import Matrix
from edgeinfer.backends.base import Batch, reserve_sequence, select_kv_cache_dtype


def make_workloads(engine, executor, prompt, new):
    """Returns two functions: one runs prefill, and one the decode steps after it."""
    decoder, random = engine.decoder, np.random.default_rng(0)
    block_tables = reserve_sequence(executor, decoder.program, prompt + new)
    positions = np.arange(prompt + new, dtype=np.int32)
    inputs = decoder.build_prompt_inputs(engine.embed(random.integers(engine.info.vocab_size, size=len(positions))))
    chunk_size = engine.device.max_batch_tokens

    def run(start, stop):
        for first in range(start, stop, chunk_size):
            tokens = slice(first, min(stop, first + chunk_size))
            chunk = {name: array[tokens] for name, array in inputs.items()}
            batch = Batch(chunk, 0 * positions[tokens], positions[tokens], block_tables, int(tokens.stop == stop), 1)
            assert executor.run(batch).is_finite

    return lambda: run(0, prompt), lambda: [run(position, position + 1) for position in range(prompt, prompt + new)]


def measure_throughput(engine, executor, prompt, args):
    prefill, decode = make_workloads(engine, executor, prompt, args.new)
    rounds = []
    for _ in range(args.rounds):
        start, _, middle, _, end = perf_counter(), prefill(), perf_counter(), decode(), perf_counter()
        rounds.append((prompt / (middle - start), args.new / (end - middle)))
    return [median(values) for values in zip(*rounds, strict=True)]


def format_profile(executor, workload, tokens):
    before, _, after = executor.get_profile(), workload(), executor.get_profile()
    names = ("launch_count", "wait_count", "uploaded_bytes", "downloaded_bytes")
    counts = (f"{(getattr(after, name) - getattr(before, name)) / tokens:,.4g} {name}" for name in names)
    times = (f"{name} {(s - before.seconds.get(name, 0)) / tokens * 1e6:,.1f}" for name, s in after.seconds.items())
    return f"  per token: {', '.join(counts)}\n  microseconds: {', '.join(times)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--weights", default="int8")
    parser.add_argument("--device", default="opencl")
    parser.add_argument("--prompts", type=int, nargs="+", default=[128])
    parser.add_argument("--new", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--beside-cpu", action="store_true", help="time the native executor too")
    args = parser.parse_args()

    engine = edgeinfer.load(args.model, weights=args.weights, device=args.device).engine
    weights, executor = engine.runner.weights, engine.runner.executor
    device, program = engine.device, engine.decoder.program
    timed = device.create_executor(
        program, weights.device_weights, device.max_batch_tokens, select_kv_cache_dtype(args.weights), timed=True
    )
    native = args.beside_cpu and edgeinfer.load(args.model, weights=args.weights, device="cpu").engine
    nbytes = sum(Matrix.bytes(weights.formats[weight], weight.n, weight.k) for weight in program.weights)
    bandwidth = device.context.measure_bandwidth()
    print(f"{args.model} at {args.weights} on {device}, {device.tuning}; a copy moves {bandwidth / 1e9:,.0f} GB/s")
    for prompt in args.prompts:
        prefill, decode = measure_throughput(engine, executor, prompt, args)
        workload = make_workloads(engine, timed, prompt, args.new)
        print(f"prefill of {prompt}: {prefill:,.1f} tokens/s\n{format_profile(timed, workload[0], prompt)}")
        print(f"decode: {decode:,.1f} tokens/s, {decode * nbytes / bandwidth:.0%} of that bandwidth")
        print(format_profile(timed, workload[1], args.new))
        if native:
            cpu_prefill, cpu_decode = measure_throughput(native, native.runner.executor, prompt, args)
            print(f"of the native executor: prefill {prefill / cpu_prefill:.2f}, decode {decode / cpu_decode:.2f}")


if __name__ == "__main__":
    main()
