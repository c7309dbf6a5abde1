"""Projects RK3588's time to first token from counts: python benchmarks/rknpu_projection.py [COUNTS.csv]

Each row of the file describes one prompt: what the NPU's library submitted to the driver, and the CPU's work in modeled
Cortex-A76 cycles. docs/rknpu.md explains how the counts are obtained, and the method's error. The script prints that
page's table. On a board, measure with `edgeinfer report` instead.
"""

import argparse
import csv
from dataclasses import dataclass
from pathlib import Path

NPU_CORE_COUNT = 3
CPU_CYCLES_PER_SECOND = 4 * 2.25e9
# Measured by owners of RK3588 boards.
CORE_OPERATIONS_PER_SECOND = 1391e9
DRAM_BYTES_PER_SECOND = 27e9
CPU_BYTES_PER_SECOND = 25e9
RUN_SECONDS = 33e-6
CPU_SLOWDOWN = 137 / 108  # llama.cpp's modeled prefill rate, divided by its rate on a board
# Assumed, because nobody has published them.
SYNC_BYTES_PER_SECOND = 10e9
WAKE_SECONDS = 50e-6
STAGES_PER_LAYER = 4


@dataclass(frozen=True)
class Counts:
    model: str
    tokens: int
    layers: int
    steps: int
    runs: int
    weight_bytes: int  # streamed, not stored
    input_bytes: int
    output_bytes: int
    sync_bytes: int
    busiest_core_multiply_adds: int
    epilogue_cycles: int  # reading and scaling the NPU's sums, which can overlap its work
    other_cycles: int
    lm_head_bytes: int  # what greedy decoding reads of the LM head
    rkllm_ms: int  # RKLLM 1.3.0's published time at w8a8, or 0


@dataclass(frozen=True)
class Projection:
    """Times are in seconds."""

    matmuls: float
    calls: float
    epilogue: float
    other_cpu: float
    overlapped: float

    @property
    def serial(self) -> float:
        return self.matmuls + self.calls + self.epilogue + self.other_cpu


def read_counts(path: Path) -> list[Counts]:
    with path.open(newline="") as file:
        rows = list(csv.DictReader(file))
    return [Counts(row.pop("model"), **{name: int(value) for name, value in row.items()}) for row in rows]


def project_time(counts: Counts) -> Projection:
    npu_bytes = counts.weight_bytes + counts.input_bytes + counts.output_bytes
    arithmetic = 2 * counts.busiest_core_multiply_adds / CORE_OPERATIONS_PER_SECOND
    matmuls = max(arithmetic, npu_bytes / DRAM_BYTES_PER_SECOND)
    # Each core's thread makes its own calls. A stage wakes those threads, and they wake the executor.
    calls = (counts.runs * RUN_SECONDS + counts.sync_bytes / SYNC_BYTES_PER_SECOND) / NPU_CORE_COUNT
    calls += 2 * WAKE_SECONDS * STAGES_PER_LAYER * counts.layers * counts.steps
    seconds_per_cycle = CPU_SLOWDOWN / CPU_CYCLES_PER_SECOND
    epilogue = max(counts.epilogue_cycles * seconds_per_cycle, counts.output_bytes / CPU_BYTES_PER_SECOND)
    other_cpu = counts.other_cycles * seconds_per_cycle + counts.lm_head_bytes / CPU_BYTES_PER_SECOND
    # At best the epilogue is hidden, except that its reads of the sums compete with the NPU for the DRAM.
    concurrent = max(arithmetic, epilogue, (npu_bytes + counts.output_bytes) / DRAM_BYTES_PER_SECOND)
    return Projection(matmuls, calls, epilogue, other_cpu, overlapped=concurrent + calls + other_cpu)


def format_row(counts: Counts) -> str:
    time = project_time(counts)
    parts = (time.matmuls, time.calls, time.epilogue, time.other_cpu, time.serial, time.overlapped)
    cells = [counts.model, f"{counts.tokens:,}", *(f"{1e3 * seconds:,.0f}" for seconds in parts)]
    if counts.rkllm_ms:
        ratios = (1e3 * seconds / counts.rkllm_ms for seconds in (time.overlapped, time.serial))
        cells += [f"{counts.rkllm_ms:,}", " to ".join(f"{ratio:.2f}" for ratio in ratios)]
    else:
        cells += ["", ""]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("counts", nargs="?", type=Path, default=Path(__file__).with_name("rknpu_counts.csv"))
    args = parser.parse_args()
    print("| Model | Tokens | Matmuls | Calls | Epilogue | Other CPU | Serial | Overlapped | RKLLM | Ratio |")
    print("| --- " * 10 + "|")
    for counts in read_counts(args.counts):
        print(format_row(counts))


if __name__ == "__main__":
    main()
