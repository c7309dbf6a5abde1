"""Calibration, and the background writes during quantization."""

import subprocess
import sys
import threading

import numpy as np
import pytest

from edgeinfer._core import Format
from edgeinfer.backends.cpu import CpuDevice
from edgeinfer.checkpoint.tensor import Tensor
from edgeinfer.ir.program import Input, Linear, Program, Weight
from edgeinfer.weights import row_chunks
from edgeinfer.weights.quantizer import Quantizer
from support import tiny


class Ones(Tensor):
    def __init__(self, *shape):
        super().__init__("ones", shape, np.dtype(np.float32), None, 0)

    def read(self, start, stop, out):
        return np.ones(self.shape, self.dtype)[start:stop]


def compute_smoothing_scales(inputs):
    """Returns the magnitude of each smoothing scale, for a matrix with identical columns."""
    cpu, k = CpuDevice(1), inputs.shape[1]
    weight, x = Weight("ones", 64, k, Ones(64, k)), Input("x", k)
    y = Linear("y", 64, x, weight)
    [matrix] = cpu.kernels.allocate([(Format.int8, 64, k)])
    with row_chunks.Workers(1) as workers:
        Quantizer(cpu, workers, {weight: matrix}, lambda *part: None).calibrate(
            Program.from_values([x], [y], [y]), {x.label: inputs}
        )
    return np.abs(matrix.smoothing_scales)


@pytest.mark.parametrize("rows", [32, 160, 512])
def test_calibration_prior_affects_small_columns_more_than_large_ones(rows):
    inputs = np.sign(tiny.make_random_array("inputs", rows, 64))
    inputs[:, :2] *= [0, 1e4]
    quiet, loud, *usual = compute_smoothing_scales(inputs)
    fraction = rows / (rows + 32)  # the weight of the calibration text against the prior
    assert (quiet, loud) == pytest.approx(((1 - fraction) ** -0.25, 0.01 * fraction**-0.25), rel=1e-4)
    assert usual == pytest.approx([1] * 62)


def test_slow_disk_receives_rows_in_order_and_applies_backpressure(monkeypatch):
    monkeypatch.setattr(row_chunks, "_BACKLOG_BYTES", 24)
    written, ready = [], threading.Semaphore(0)

    def append(name, rows):
        assert ready.acquire(timeout=60)
        written.append(int(rows[0]))

    with row_chunks.append_in_background(append) as write:
        for index in range(50):
            if index >= 3:  # the first three are queued while the disk is blocked
                ready.release()
            write("codes", np.array([index], np.int64))
            assert len(written) == max(0, index - 2)
        ready.release(3)
    assert written == list(range(50))


@pytest.mark.parametrize("failing", [0, 4])
def test_a_failed_write_is_reported_even_if_it_is_the_last(failing):
    def append(name, rows):
        if rows[0] == failing:
            raise OSError("full")

    with pytest.raises(OSError, match="full"), row_chunks.append_in_background(append) as write:
        for index in range(5):
            write("codes", np.array([index]))


def test_an_interruption_drops_the_backlog(monkeypatch):
    written, stopping, shutdown = [], threading.Event(), row_chunks.ThreadPool.shutdown

    def stop(self, **options):
        shutdown(self, wait=False, **options)
        stopping.set()
        shutdown(self)

    monkeypatch.setattr(row_chunks.ThreadPool, "shutdown", stop)
    with (
        pytest.raises(KeyboardInterrupt),
        row_chunks.append_in_background(lambda name, rows: written.append(stopping.wait(60))) as write,
    ):
        for _ in range(5):
            write("codes", np.zeros(1))
        raise KeyboardInterrupt
    assert written in ([], [True])


def test_rows_keep_their_order_when_the_main_thread_ends_amid_a_backlog():
    code = """
import threading, time, numpy as np
from concurrent.futures import thread as pools
from edgeinfer.weights import row_chunks

def append(name, rows):
    while not pools._shutdown:
        time.sleep(0.001)
    time.sleep(0.05 * (rows[0] < 3))  # so that a later row could overtake
    print(rows[0])

def load():
    with row_chunks.append_in_background(append) as write, row_chunks.Workers(1) as workers:
        for index in range(6):
            if index == 3:
                begun.set()
            while index == 3 and not pools._shutdown:
                time.sleep(0.001)
            write("codes", workers.submit(np.array, [index]).result())

begun = threading.Event()
threading.Thread(target=load).start()
begun.wait()
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert (done.stderr, done.stdout.split()) == ("", list("012345"))
