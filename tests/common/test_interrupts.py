"""Deferring signals, and delivering their handlers' exceptions unchanged."""

import contextlib
import signal
import threading

import pytest

from edgeinfer.common.concurrency import FairRLock
from edgeinfer.common.interrupts import allow_signals, defer_signals, signal_safe


@pytest.fixture
def handler_errors():
    """The exceptions that the handler of SIGUSR1 has raised."""
    errors = []

    def raise_timeout(signal_number, frame):
        errors.append(TimeoutError())
        raise errors[-1]

    previous_handler = signal.signal(signal.SIGUSR1, raise_timeout)
    yield errors
    assert signal.signal(signal.SIGUSR1, previous_handler) is raise_timeout


def test_handler_runs_when_the_critical_section_ends(handler_errors):
    with pytest.raises(TimeoutError), defer_signals():
        with defer_signals():
            signal.raise_signal(signal.SIGUSR1)
        assert not handler_errors


def test_handler_runs_when_signals_are_allowed(handler_errors):
    with pytest.raises(TimeoutError), defer_signals():
        signal.raise_signal(signal.SIGUSR1)
        with allow_signals():
            pytest.fail("the pending handler did not run")


@pytest.mark.parametrize("caught_type", [OSError, BaseException])
@pytest.mark.parametrize("is_relabeled", [False, True])
def test_error_is_neither_swallowed_nor_relabeled(handler_errors, caught_type, is_relabeled):
    @signal_safe
    def read_file():
        try:
            signal.raise_signal(signal.SIGUSR1)
        except caught_type as error:
            if is_relabeled:
                raise ValueError("the file is damaged") from error

    with pytest.raises(TimeoutError) as raised:
        read_file()
    assert raised.value is handler_errors[0]
    assert raised.value.__context__ is None


def test_cleanup_is_not_interrupted_by_a_second_signal(handler_errors):
    error_counts = []

    @signal_safe
    def run_with_cleanup():
        try:
            signal.raise_signal(signal.SIGUSR1)
        finally:
            signal.raise_signal(signal.SIGUSR1)
            error_counts.append(len(handler_errors))

    with pytest.raises(TimeoutError):
        run_with_cleanup()
    assert (error_counts, len(handler_errors)) == ([1], 2)


def test_second_ctrl_c_is_not_deferred():
    signal_count = 0
    with pytest.raises(KeyboardInterrupt), defer_signals():
        while True:
            signal_count += 1
            signal.raise_signal(signal.SIGINT)
    assert signal_count == 2


def test_handler_that_installs_another_keeps_it():
    previous_handler = signal.signal(signal.SIGUSR1, lambda number, frame: signal.signal(number, signal.SIG_IGN))
    signal_safe(signal.raise_signal)(signal.SIGUSR1)
    assert signal.signal(signal.SIGUSR1, previous_handler) == signal.SIG_IGN


def test_waiting_for_a_lock_can_be_interrupted(handler_errors):
    lock = FairRLock()
    is_locked, may_release = threading.Event(), threading.Event()

    def hold_lock():
        with lock:
            is_locked.set()
            may_release.wait(60)

    holder = threading.Thread(target=hold_lock)
    holder.start()
    is_locked.wait()
    with contextlib.suppress(TimeoutError):
        threading.Timer(0.02, signal.raise_signal, [signal.SIGUSR1]).start()
        with lock:
            pytest.fail("the wait was not interrupted")
    may_release.set()
    holder.join()
    with lock:
        assert len(handler_errors) == 1
