"""Fuzzes edgeinfer's own parsers. Every outcome must be a valid result or an `edgeinfer.Error` of one line.

    python tests/fuzz.py TARGET... --seconds 600 [--seed S]     # or `all`; the seconds are each target's CPU time
    python tests/fuzz.py TARGET --seed S --input N              # replays one input, and keeps its files

Inputs run in a child process under limits on memory and time, so that a crash or a hang is reported as a fault.
"""

import argparse
import faulthandler
import logging
import multiprocessing
import os
import resource
import shutil
import signal
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import edgeinfer
from support.fuzz_targets import TARGETS
from support.mutations import Mutator

MEMORY_LIMIT_BYTES = 1 << 30  # of address space, beyond what a target has once it is prepared
CPU_TIMEOUT_SECONDS, WALL_TIMEOUT_SECONDS = 5, 120  # for each input
MAX_MESSAGE_LENGTH = 12_030  # 1,203 characters, each of which may be escaped
ACCEPTED_INDEX, REJECTED_INDEX, FAULT_INDEX = range(3)


def run_input(target, mutator):
    """Returns whether the input was accepted. Any exception from this function is a fault."""
    try:
        target(mutator)
    except edgeinfer.Error as error:
        message = str(error)
        assert message.isprintable(), f"an error message is not one printable line: {message!a:.400}"
        assert len(message) <= MAX_MESSAGE_LENGTH, f"an error message has {len(message)} characters: {message:.400}"
        return False
    return True


def run_campaign(name, seed, seconds, directory):
    """Runs inputs for `seconds` of CPU time, prints the first of each kind of fault, and returns the fault count."""
    context = multiprocessing.get_context("fork")
    counts, cpu_seconds = context.RawArray("q", 3), context.RawValue("d")
    while cpu_seconds.value < seconds:
        shutil.rmtree(directory, ignore_errors=True)
        counts_before = sum(counts), cpu_seconds.value
        child = context.Process(target=_run_inputs, args=(name, seed, seconds, directory, counts, cpu_seconds))
        child.start()
        child.join()
        if child.exitcode > 0 or (child.exitcode and counts_before == (sum(counts), cpu_seconds.value)):
            sys.exit(f"{name} failed in its setup, with exit code {child.exitcode}")
        if child.exitcode:
            cause = signal.Signals(-child.exitcode)
            hung = cause in (signal.SIGPROF, signal.SIGALRM)
            _report_fault(name, seed, sum(counts), "timed out" if hung else f"killed by {cause.name}")
            counts[FAULT_INDEX] += 1
            cpu_seconds.value += CPU_TIMEOUT_SECONDS * hung
    print(
        f"{name}: {sum(counts)} inputs in {cpu_seconds.value:.0f} CPU seconds, seed {seed}: "
        f"{counts[ACCEPTED_INDEX]} results, {counts[REJECTED_INDEX]} rejections, {counts[FAULT_INDEX]} faults",
        flush=True,
    )
    return counts[FAULT_INDEX]


def _run_inputs(name, seed, seconds, directory, counts, cpu_seconds):
    target, seen = _prepare_target(name, directory), set()
    cpu_seconds.value += sys.float_info.epsilon * seconds  # tells the parent that setup succeeded
    while cpu_seconds.value < seconds:
        start, mutator = time.process_time(), Mutator(seed, sum(counts))
        _start_timers()
        try:
            counts[ACCEPTED_INDEX if run_input(target, mutator) else REJECTED_INDEX] += 1
        except BaseException as fault:  # A panic in a Rust library is no Exception.
            if isinstance(fault, KeyboardInterrupt):
                raise
            frame = traceback.extract_tb(fault.__traceback__)[-1]
            if (kind := (type(fault), frame.filename, frame.lineno)) not in seen:
                seen.add(kind)
                summary = f"{type(fault).__name__} at {frame.filename}:{frame.lineno}: {str(fault)!a:.500}"
                _report_fault(name, seed, sum(counts), summary, *mutator.changes)
            counts[FAULT_INDEX] += 1
        cpu_seconds.value += time.process_time() - start


def _prepare_target(name, directory):
    os.environ["EDGEINFER_CACHE"] = os.devnull
    logging.disable()
    warnings.simplefilter("ignore")
    directory.mkdir(exist_ok=True)
    target = TARGETS[name](directory)
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + MEMORY_LIMIT_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable()
    for signal_number in (signal.SIGPROF, signal.SIGALRM):
        faulthandler.register(signal_number, chain=True)  # prints the stack, and then dies of the signal
    return target


def _start_timers():
    signal.setitimer(signal.ITIMER_PROF, CPU_TIMEOUT_SECONDS)
    signal.alarm(WALL_TIMEOUT_SECONDS)


def _report_fault(name, seed, index, *lines):
    print(f"FAULT: python tests/fuzz.py {name} --seed {seed} --input {index}", *lines, sep="\n    ", flush=True)


def replay_input(name, seed, index):
    directory, mutator = Path(tempfile.mkdtemp(prefix=f"fuzz-{name}-")), Mutator(seed, index, verbose=True)
    print(f"The files are in {directory}", flush=True)
    target = _prepare_target(name, directory)
    _start_timers()
    print("Accepted" if run_input(target, mutator) else "Rejected")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("targets", nargs="+", choices=[*TARGETS, "all"], metavar="TARGET", help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--input", type=int)
    args = parser.parse_args()
    names = list(TARGETS) if "all" in args.targets else args.targets
    if args.input is not None:
        return replay_input(names[0], args.seed, args.input)
    with tempfile.TemporaryDirectory() as scratch:
        return int(sum(run_campaign(name, args.seed, args.seconds, Path(scratch, name)) for name in names) > 0)


if __name__ == "__main__":
    sys.exit(main())
