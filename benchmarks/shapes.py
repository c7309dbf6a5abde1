"""Times the CPU executor alone, on full-size programs with random weights.

python benchmarks/shapes.py qwen2-vl siglip:4096      encoders at that token count, relative to peak int8 throughput
python benchmarks/shapes.py 360M 1.7B --weights int4  decoders: steps of several tokens, relative to a step of one
"""

import argparse
import time
from dataclasses import dataclass, replace

import numpy as np

from edgeinfer import _core
from edgeinfer.backends.base import Batch
from edgeinfer.backends.cpu import CpuDevice
from edgeinfer.ir import program as ir

RNG = np.random.default_rng(0)
CONTEXT_LENGTH = 300
INPUT_NAMES = ("x", "cos", "sin", "full_spans", "window_spans")


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    head_size: int
    intermediate_size: int
    activation: str
    rope: bool = True
    window: int = 0  # the attention window in seven of every eight layers
    kv_width: int = 0  # only decoders have this and vocab_size
    vocab_size: int = 0

    @property
    def is_gated(self) -> bool:
        return self.activation == "silu"

    def get_matrix_shapes(self) -> list[tuple[int, int]]:
        width, kv = self.width, self.kv_width or self.width
        attention = [(width, width), (kv, width), (kv, width), (width, width)]
        return (
            attention + [(self.intermediate_size, width)] * (1 + self.is_gated) + [(width, self.intermediate_size)]
        ) * self.layers


SHAPES = {
    "qwen2-vl": Shape(32, 1280, 80, 5120, "quick_gelu"),
    "qwen2.5-vl": Shape(32, 1280, 80, 3420, "silu", window=64),
    "siglip": Shape(27, 1152, 72, 4304, "gelu_tanh", rope=False),
    "smolvlm": Shape(12, 768, 64, 3072, "gelu_tanh", rope=False),
    "360M": Shape(32, 960, 64, 2560, "silu", kv_width=320, vocab_size=49152),
    "1.7B": Shape(24, 2048, 64, 8192, "silu", kv_width=2048, vocab_size=49152),
}


def make_random_array(*shape: int) -> np.ndarray:
    return RNG.standard_normal(shape, np.float32)


def make_random_matrices(cpu: CpuDevice, shapes: list[tuple[_core.Format, int, int]]) -> list[_core.Matrix]:
    matrices = cpu.kernels.allocate(shapes)
    for matrix, (target, n, k) in zip(matrices, shapes, strict=True):
        weights = (make_random_array(64, k) / k**0.5).view(np.uint8)
        panel = cpu.kernels.quantize(weights, _core.Format.float32, target, np.ones(k, np.float32), None)
        for first in range(0, n, 64):
            panel = np.roll(panel[0], 1), *panel[1:]  # identical panels would tie in top-k pruning
            matrix.set_rows(first, *(part[: n - first] for part in panel))
    return matrices


def create_executor(cpu: CpuDevice, shape: Shape, weights: str, max_token_count: int) -> _core.CpuExecutor:
    """The program's inputs are the embeddings, RoPE's cos and sin, and the spans of full and windowed attention."""
    shapes = [(_core.Format[weights], n, k) for n, k in shape.get_matrix_shapes()]
    shapes += [(_core.Format.int8_planes, shape.vocab_size, shape.width)] if shape.vocab_size else []
    unused_matrices, size = iter(make_random_matrices(cpu, shapes)), shape.head_size
    input_ops = list(map(ir.Input, INPUT_NAMES, (shape.width, size // 2, size // 2, 2, 2)))
    x, cos, sin, full_spans, window_spans = input_ops
    ops, matrices = [], {}

    def emit(op_type: type[ir.Op], width: int, *fields: object) -> ir.Op:
        ops.append(op_type(str(len(ops)), width, *fields))
        return ops[-1]

    def linear(value: ir.Op, addend: ir.Op | None = None) -> ir.Op:
        matrix = next(unused_matrices)
        weight = ir.Weight(str(len(ops)), *matrix.shape, None)
        matrices[weight] = matrix
        return emit(
            ir.Linear, weight.n, value, weight, None if shape.vocab_size else make_random_array(weight.n) / 9, addend
        )

    def norm(value: ir.Op) -> ir.Op:
        return emit(ir.Norm, shape.width, value, np.ones(shape.width, np.float32), 1e-6, None, not shape.is_gated)

    for layer in range(shape.layers):
        normed = norm(x)
        q, k, v = linear(normed), linear(normed), linear(normed)
        if shape.rope:
            q, k = (emit(ir.Rope, value.width, value, cos, sin, size) for value in (q, k))
        if shape.vocab_size:
            attended = emit(ir.Attention, q.width, q, k, v, size, size**-0.5)
        else:
            spans = window_spans if shape.window and layer % 8 < 7 else full_spans
            attended = emit(ir.SpanAttention, q.width, q, k, v, spans, size, size**-0.5)
        x = linear(attended, addend=x)
        normed = norm(x)
        hidden, factor = linear(normed), linear(normed) if shape.is_gated else None
        x = linear(emit(ir.Activate, shape.intermediate_size, hidden, shape.activation, factor), addend=x)
    output = linear(norm(x)) if shape.vocab_size else x
    return cpu.create_executor(ir.Program.from_values(input_ops, ops, [output]), matrices, max_token_count, "int16")


def make_inputs(shape: Shape, token_count: int) -> dict[str, np.ndarray]:
    angles, window = make_random_array(token_count, shape.head_size // 2), shape.window or token_count
    starts = np.arange(token_count) // window * window
    spans = [np.tile([0, token_count], (token_count, 1)), np.stack([starts, starts + window], 1)]
    arrays = [
        make_random_array(token_count, shape.width),
        np.cos(angles),
        np.sin(angles),
        *(each.astype(np.float32) for each in spans),
    ]
    return dict(zip(INPUT_NAMES, arrays, strict=True))


def get_stage_seconds(executor: _core.CpuExecutor) -> list[float]:
    totals = executor.get_profile().seconds
    return [totals[kind] for kind in ("tokenwise", "matmul", "mixing")]


def time_step(executor: _core.CpuExecutor, *step: object) -> np.ndarray:
    """Returns the seconds in total, in tokenwise ops, in matmuls and in attention."""
    before = np.array([time.perf_counter(), *get_stage_seconds(executor)])
    assert executor.run(Batch(*step)).is_finite
    return np.array([time.perf_counter(), *get_stage_seconds(executor)]) - before


def summarize_trials(trials: list[np.ndarray]) -> tuple[float, str]:
    median = np.median(trials, axis=0)
    return median[0], "{:.1f} ms (tokenwise {:.1f}, matmul {:.1f}, attention {:.1f})".format(*median * 1e3)


def benchmark_encoder(cpu: CpuDevice, name: str, shape: Shape, token_count: int, weights: str, trials: int) -> None:
    executor, positions = create_executor(cpu, shape, weights, token_count), np.arange(token_count, dtype=np.int32)
    step = make_inputs(shape, token_count), 0 * positions, positions, [], token_count
    # Interleaved, so that both see the same system load.
    rounds = [(time_step(executor, *step), _core.measure_roofline(cpu.kernels, cpu.pool)[1]) for _ in range(trials)]
    peak_macs = np.median([times[0] * ceiling for times, ceiling in rounds])
    matmul_macs = token_count * sum(n * k for n, k in shape.get_matrix_shapes())
    keys = sum(shape.window if shape.window and layer % 8 < 7 else token_count for layer in range(shape.layers))
    print(
        f"{name}, {token_count} tokens: {summarize_trials([times for times, _ in rounds])[1]}; "
        f"{matmul_macs / peak_macs:.0%} of the ceiling, "
        f"or {(matmul_macs + 2 * token_count * keys * shape.width) / peak_macs:.0%} counting attention's matmuls"
    )


def benchmark_decoder(cpu: CpuDevice, name: str, shape: Shape, counts: list[int], weights: str, trials: int) -> None:
    executor, page_count = (
        create_executor(cpu, shape, weights, max(counts)),
        -(-(CONTEXT_LENGTH + max(counts)) // _core.PAGE_SIZE),
    )
    block_table = np.arange(max(counts) * page_count, dtype=np.int32).reshape(-1, page_count)
    executor.reserve_blocks(0, block_table.size)
    for page in range(block_table.size):  # untouched memory maps to one zero page, which is always in the CPU cache
        executor.write_block(0, page, np.full(executor.get_block_bytes(0), 0x3A, np.uint8), 0)
    steps = {}
    for token_count in counts:
        count, step_inputs = np.arange(token_count, dtype=np.int32), make_inputs(shape, token_count)
        steps[token_count, "one sequence"] = (
            step_inputs,
            0 * count,
            CONTEXT_LENGTH + count,
            [block_table],
            token_count,
            1,
        )
        if token_count > 1:
            steps[token_count, "one token per sequence"] = (
                step_inputs,
                count,
                CONTEXT_LENGTH + 0 * count,
                [block_table],
                token_count,
                1,
            )
    rounds = [{key: time_step(executor, *step) for key, step in steps.items()} for _ in range(trials)]
    results = {key: summarize_trials([each[key] for each in rounds]) for key in steps}
    for (token_count, kind), (total, times) in results.items():
        print(
            f"{name} {weights}, {token_count} tokens, {kind}: {times}; "
            f"{token_count * results[1, 'one sequence'][0] / total:.1f}x"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shapes", nargs="+", help=f"NAME or NAME:TOKENS,TOKENS; names are {', '.join(SHAPES)}")
    parser.add_argument("--weights", choices=["int8", "int4"], default="int8")
    parser.add_argument("--layers", type=int, help="a smaller layer count, for a quick run")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--trials", type=int, default=5, help="the median is reported")
    args = parser.parse_args()
    cpu = CpuDevice(args.threads)
    for name, _, count_list in (each.partition(":") for each in args.shapes):
        shape = replace(SHAPES[name], layers=args.layers or SHAPES[name].layers)
        counts = [int(count) for count in count_list.split(",") if count]
        if shape.vocab_size:
            benchmark_decoder(cpu, name, shape, sorted({1, *(counts or [2, 4, 8, 16, 32])}), args.weights, args.trials)
            continue
        for token_count in counts or [1024]:
            benchmark_encoder(cpu, name, shape, token_count, args.weights, args.trials)


if __name__ == "__main__":
    main()
