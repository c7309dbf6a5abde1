"""The server's log on stderr: its configuration, Python warnings, and progress while the model loads."""

from __future__ import annotations

import logging
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic
from typing import Any

logger = logging.getLogger("edgeinfer.server")

_FIRST_PROGRESS_SECONDS = 0.5  # A load that fails sooner prints only its error.
_PROGRESS_INTERVAL_SECONDS = 5.0
_ERASE_LINE = "\r\x1b[K"


@contextmanager
def configure_logging() -> Iterator[None]:
    """Logs to stderr with timestamps. Within the block, warnings such as `EmbeddingsWarning` go to the log too."""
    logging.basicConfig(format="%(asctime)s %(message)s")
    logger.setLevel(logging.INFO)
    with warnings.catch_warnings():
        warnings.showwarning = _log_warning
        yield


@contextmanager
def log_load_progress(model_name: str) -> Iterator[None]:
    """Logs a line periodically while the block runs, since progress bars appear only on a terminal."""
    has_finished = threading.Event()
    start_time = monotonic()

    def log_until_finished() -> None:
        timeout = _FIRST_PROGRESS_SECONDS
        while not has_finished.wait(timeout):
            if sys.stderr is not None and sys.stderr.isatty():
                sys.stderr.write(_ERASE_LINE)  # A progress bar may be on this line. It is redrawn on the next.
            logger.info("loading %s (%.0f s so far)", model_name, monotonic() - start_time)
            timeout = _PROGRESS_INTERVAL_SECONDS

    thread = threading.Thread(target=log_until_finished, name="edgeinfer-load-progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        has_finished.set()
        thread.join()


def _log_warning(message: Warning | str, category: type[Warning], *details: Any, **keyword_details: Any) -> None:
    logger.warning("%s: %s", category.__name__, message)
