"""Static analysis of the integer loops in an aarch64 wheel: python benchmarks/neon_loops.py WHEEL

llvm-mca models a core's pipelines but no cache, so the cells are upper bounds, not measurements. The exit status is
1 if a loop spills registers, or if the dot-product kernels miss their targets.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass

# LLVM's cortex-a76 is a Cortex-A57 model. Neoverse N1 is the A76's server variant, and has its own model.
CORES = {"neon": "cortex-a72", "neon_dot": "neoverse-n1", "neon_i8mm": "neoverse-n2"}
MULTIPLY_ADDS = {"smull": 8, "smull2": 8, "smlal": 8, "smlal2": 8, "sdot": 16, "smmla": 32}  # per instruction
WEIGHT_BYTES = {8: 1.0, 4: 33 / 64}  # with the group scales
GEMM_TARGET = 0.9 * 2 * MULTIPLY_ADDS["sdot"]  # multiply-adds per cycle
GEMV_TARGET = 6  # bytes per cycle: twice the RK3588's memory bandwidth per core
ITERATIONS = 200

Instruction = tuple[int, str]  # address, text


@dataclass(frozen=True)
class Loop:
    kernels: str
    bits: int
    rows: int
    body: tuple[str, ...]

    @property
    def multiply_add_count(self) -> int:
        count = sum(MULTIPLY_ADDS.get(line.split()[0], 0) for line in self.body if ".8b" in line or ".16b" in line)
        padded_rows = self.rows + self.rows % 2 if any(line.startswith("smmla") for line in self.body) else self.rows
        return count * self.rows // padded_rows

    @property
    def spill_count(self) -> int:
        return sum("[sp" in line or "[x29" in line for line in self.body)

    def estimate_cycles(self, core: str) -> float:
        options = ["-mtriple=aarch64", f"-mcpu={core}", f"-iterations={ITERATIONS}"]
        report = run_llvm_tool("mca", *options, text="\n".join(["top:", *self.body]))
        return int(re.findall(r"Total Cycles:\s+(\d+)", report)[0]) / ITERATIONS


def run_llvm_tool(tool: str, *arguments: str, text: str | None = None) -> str:
    program = shutil.which(f"llvm-{tool}-19") or shutil.which(f"llvm-{tool}")
    if not program:
        sys.exit(f"llvm-{tool} is missing; install it with: apt install llvm-19")
    return subprocess.run([program, *arguments], input=text, stdout=subprocess.PIPE, text=True, check=True).stdout


def disassemble_functions(module: str) -> Iterator[tuple[str, list[Instruction]]]:
    listing = run_llvm_tool(
        "objdump", "--disassemble", "--demangle", "--no-show-raw-insn", "--mattr=+dotprod,+i8mm", module
    )
    for name, code in re.findall(r"^\w+ <(.*)>:\n((?:.+\n)+)", listing, re.MULTILINE):
        lines = re.findall(r"^ *(\w+):\s+(.*?)(?: +(?:<|//).*)?$", code, re.MULTILINE)
        yield name, [(int(address, 16), text) for address, text in lines]


def find_loops(code: list[Instruction]) -> Iterator[tuple[str, ...]]:
    """Yields the body of each loop that consists of a single basic block."""
    block_start = code[0][0]
    for end, text in code:
        if branch := re.fullmatch(r"((?:b|b\.\w+|[ct]bn?z)\s.*)0x(\w+)", text):
            start = int(branch[2], 16)
            if block_start <= start < end:
                yield (*(line for address, line in code if start <= address < end), branch[1] + "top")
            block_start = end + 1


def find_tile_loops(module: str) -> Iterator[Loop]:
    for name, code in disassemble_functions(module):
        if tile := re.search(r"::(neon\w*)::multiply_tile_i([48])<(\d+), \d+>\(.*\)$", name):
            candidates = [Loop(tile[1], int(tile[2]), int(tile[3]), body) for body in find_loops(code)]
            yield max(candidates, key=lambda loop: loop.multiply_add_count)


def print_report(module: str) -> list[str]:
    """Prints a table of the tiles' throughput, and returns a message for each failed check."""
    # The largest tile has two instantiations that differ in prefetching. The table shows the longer loop.
    ordered = sorted(find_tile_loops(module), key=lambda loop: (loop.kernels, -loop.bits, loop.rows, len(loop.body)))
    tiles = {(loop.kernels, loop.bits, loop.rows): loop for loop in ordered}
    failures = [f"{loop.kernels} int{loop.bits} spills at {loop.rows} rows" for loop in ordered if loop.spill_count]
    throughputs = {}
    print("| Kernels | Core | Weights | Rows | Cycles | Multiply-adds a cycle | Weight bytes a cycle | Spills |")
    print("| --- " * 8 + "|")
    for (kernels, bits, rows), loop in tiles.items():
        cycles = loop.estimate_cycles(CORES[kernels])
        throughput = throughputs[kernels, bits, rows] = loop.multiply_add_count / cycles
        cells = f"{cycles:.1f} | {throughput:.1f} | {throughput / rows * WEIGHT_BYTES[bits]:.1f} | {loop.spill_count}"
        print(f"| `{kernels}` | {CORES[kernels]} | int{bits} | {rows} | {cells} |")

    if ("neon_dot", 8, 1) not in throughputs:
        return ["no NEON kernels were found; pass an aarch64 wheel from wheels/build"]
    gemm = throughputs[max(key for key in throughputs if key[:2] == ("neon_dot", 8))]
    print(f"\nThe dot-product GEMM reaches {gemm / (2 * MULTIPLY_ADDS['sdot']):.1%} of two SDOT a cycle.")
    if gemm < GEMM_TARGET:
        failures.append("the GEMM misses its target")
    for bits, size in WEIGHT_BYTES.items():
        if throughputs["neon_dot", bits, 1] * size < GEMV_TARGET:
            failures.append(f"the int{bits} GEMV misses its target")
    return failures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("wheel")
    with zipfile.ZipFile(parser.parse_args().wheel) as wheel, tempfile.TemporaryDirectory() as directory:
        (core,) = (name for name in wheel.namelist() if re.fullmatch(r"edgeinfer/_core\..*\.so", name))
        failures = print_report(wheel.extract(core, directory))
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
