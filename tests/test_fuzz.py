"""The first inputs of each target of fuzz.py."""

import subprocess
import sys

import pytest

import fuzz
from support.fuzz_targets import TARGETS
from support.mutations import Mutator

LOADS_A_MODEL = ("adapter", "config", "generation-config", "packed", "session", "tokenizer", "vision")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", TARGETS)
def test_mutated_input_gives_a_result_or_an_error(name, tmp_path):
    target = TARGETS[name](tmp_path)
    outcomes = {fuzz.run_input(target, Mutator(0, index)) for index in range(30 if name in LOADS_A_MODEL else 150)}
    assert outcomes == ({True} if name == "tool-calls" else {True, False})  # both outcomes must be covered


def test_the_harness_reports_exceptions_crashes_and_hangs(tmp_path):
    script = tmp_path / "planted.py"
    script.write_text(
        f"""
import ctypes, sys
sys.path[:0] = {sys.path}
import fuzz

def planted(m):
    if m.index == 1:
        bytearray(2 * fuzz.MEMORY_LIMIT_BYTES)
    if m.index == 2:
        ctypes.string_at(0)
    while m.index == 3:
        pass

fuzz.TARGETS["planted"], fuzz.CPU_TIMEOUT_SECONDS = lambda directory: planted, 0.2
if __name__ == "__main__":
    sys.exit(fuzz.main())
"""
    )
    done = subprocess.run([sys.executable, script, "planted", "--seconds", "0.1"], capture_output=True, text=True)
    for index, cause in enumerate(["MemoryError", "killed by SIGSEGV", "timed out"], 1):
        assert f"planted --seed 0 --input {index}\n    {cause}" in done.stdout
    assert (done.returncode, done.stdout.splitlines()[-1].split(": ")[-1]) == (1, "1 results, 0 rejections, 3 faults")
