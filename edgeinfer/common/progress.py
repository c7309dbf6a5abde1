"""Progress bars on stderr. They appear only on a terminal, and only after a delay."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from tqdm import tqdm

LOAD_DELAY_SECONDS = 0.5
TASK_DELAY_SECONDS = 1.0
_REFRESH_INTERVAL_SECONDS = 0.25


class ProgressTask(NamedTuple):
    """A stage of a request that reports its progress."""

    description: str
    unit: str


PREFILL = ProgressTask("Processing the prompt", " tokens")
IMAGE_ENCODING = ProgressTask("Encoding the image", " tiles")


class _ProgressBar(tqdm):  # type: ignore[type-arg]
    # The default lock of tqdm is a multiprocessing semaphore, for which Python 3.14 starts a resource tracker process.
    _lock = threading.RLock()


def create_progress_bar(*arguments: Any, delay: float = LOAD_DELAY_SECONDS, **settings: Any) -> tqdm[Any]:
    """Creates a bar that is erased when it closes. The arguments are those of `tqdm`."""
    settings |= {"delay": delay, "leave": False, "disable": None}
    return _ProgressBar(*arguments, **settings)


class _ProgressDisplay:
    """Shows one bar, for the task that reported last. It is thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._task: ProgressTask | None = None
        self._bar: tqdm[Any] | None = None

    def update(self, task: ProgressTask, completed: int, total: int) -> None:
        with self._lock:
            if task != self._task or completed >= total:
                self.clear()
            if completed >= total:
                return
            if self._bar is None:
                self._task = task
                self._bar = create_progress_bar(
                    desc=task.description,
                    unit=task.unit,
                    initial=completed,
                    total=total,
                    delay=TASK_DELAY_SECONDS,
                    miniters=0,
                    smoothing=0,
                )
            self._bar.total = total
            self._bar.update(completed - self._bar.n)

    def refresh_until(self, stopped: threading.Event) -> None:
        """Redraws the bar periodically, since one step or tile may run for many seconds without a report."""
        while not stopped.wait(_REFRESH_INTERVAL_SECONDS):
            with self._lock:
                if self._bar is not None:
                    self._bar.update(0)

    def clear(self) -> None:
        with self._lock:
            if self._bar is not None:
                self._bar.close()
            self._bar = None


_display: _ProgressDisplay | None = None


def report_progress(task: ProgressTask, completed: int, total: int) -> None:
    """Reports that `completed` of `total` units are done. It does nothing outside a `show_progress` block.

    Call it before the first unit, which starts the delay, and after the last, which erases the bar.
    """
    if _display is not None:
        _display.update(task, completed, total)


@contextmanager
def show_progress() -> Iterator[None]:
    """Displays the `report_progress` calls of all threads, if stderr is a terminal. It suits one request at a time."""
    global _display
    if sys.stderr is None or not sys.stderr.isatty():
        yield
        return
    display = _ProgressDisplay()
    stopped = threading.Event()
    try:
        _display = display
        threading.Thread(target=display.refresh_until, args=(stopped,), name="edgeinfer-progress", daemon=True).start()
        yield
    finally:
        _display = None
        stopped.set()
        display.clear()
