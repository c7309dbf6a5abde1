"""The progress display for prefill and image encoding."""

import io
import sys
import threading

import pytest

from edgeinfer.common import progress
from edgeinfer.common.progress import IMAGE_ENCODING, PREFILL, report_progress, show_progress


class FakeTerminal(io.StringIO):
    def __init__(self):
        super().__init__()
        self.written = threading.Event()

    def isatty(self):
        return True

    def write(self, text):
        length = super().write(text)
        self.written.set()
        return length


def install_terminal(monkeypatch, delay_seconds):
    terminal = FakeTerminal()
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setattr(progress, "TASK_DELAY_SECONDS", delay_seconds)
    return terminal


def is_erased(terminal):
    return not terminal.getvalue().removesuffix("\r").rpartition("\r")[2].strip()


def test_bar_appears_after_the_delay_without_another_report(monkeypatch):
    terminal = install_terminal(monkeypatch, delay_seconds=0.01)
    with show_progress():
        report_progress(IMAGE_ENCODING, 0, 1)
        assert terminal.written.wait(60)
        report_progress(IMAGE_ENCODING, 1, 1)
        assert "Encoding the image" in terminal.getvalue() and is_erased(terminal)


def test_bar_is_erased_after_an_exception(monkeypatch):
    terminal = install_terminal(monkeypatch, delay_seconds=0)
    with pytest.raises(KeyboardInterrupt), show_progress():
        report_progress(PREFILL, 64, 900)
        assert "64/900" in terminal.getvalue() and not is_erased(terminal)
        raise KeyboardInterrupt
    assert is_erased(terminal)


def test_no_output_before_the_delay(monkeypatch):
    terminal = install_terminal(monkeypatch, delay_seconds=3600)
    with show_progress():
        for completed in range(3):
            report_progress(PREFILL, completed, 2)
    assert not terminal.getvalue()


def test_no_output_outside_show_progress(monkeypatch):
    terminal = install_terminal(monkeypatch, delay_seconds=0)
    report_progress(PREFILL, 0, 2)
    assert not terminal.getvalue()


def test_no_output_when_stderr_is_not_a_terminal(monkeypatch, capsys):
    monkeypatch.setattr(progress, "TASK_DELAY_SECONDS", 0)
    with show_progress():
        report_progress(PREFILL, 0, 2)
    assert not capsys.readouterr().err
