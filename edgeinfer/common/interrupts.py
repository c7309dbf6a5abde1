"""Makes exceptions from signal handlers safe: KeyboardInterrupt, or a timeout that a SIGALRM handler raises.

Python runs a handler on the main thread between any two bytecodes. An exception there could leave a lock held or the
KV cache's reference counts inconsistent, or be caught by an `except OSError` and reported as a damaged file. So for
the duration of a public call (`signal_safe`) every handler is wrapped:

- Within `defer_signals`, a handler does not run until the section ends or `allow_signals` begins.
- A handler's exception unwinds the stack as a BaseException, and is raised unchanged when the public call ends.
"""

from __future__ import annotations

import functools
import os
import threading

# The public wrappers convert each handler to an enum, which takes longer than all the rest of this module.
from _signal import SIGINT, getsignal, signal, valid_signals  # type: ignore[import-not-found]
from collections.abc import Callable
from itertools import compress
from types import FrameType
from typing import ParamSpec, TypeVar

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
_Handler = Callable[[int, FrameType | None], object]

SIGNAL_POLL_SECONDS = 0.1  # the longest that a blocked thread should wait before it lets pending handlers run
_SIGNAL_NUMBERS: tuple[int, ...] = tuple(valid_signals())


class _Unwind(BaseException):
    """Propagates in place of a handler's exception, so that no `except Exception` clause intercepts it."""


class _HandlerWrapper:
    """Routes a signal to the active interception. Without one it is transparent, so a leftover wrapper is harmless."""

    def __init__(self, handler: _Handler) -> None:
        self.handler: _Handler = handler.handler if isinstance(handler, _HandlerWrapper) else handler

    def __call__(self, signal_number: int, frame: FrameType | None) -> None:
        if _active is None:
            self.handler(signal_number, frame)
        else:
            _active.receive_signal(signal_number, self.handler, frame)


class _Interception:
    """The main thread's state from the start of its outermost section to the end."""

    def __init__(self) -> None:
        self.thread_id = threading.get_ident()
        self.is_deferring = True
        self.error: BaseException | None = None  # the first exception that a handler raised
        self._pending: dict[int, _Handler] = {}
        self._wrappers: dict[int, _HandlerWrapper] = {}

    def wrap_handlers(self) -> None:
        for signal_number in compress(_SIGNAL_NUMBERS, map(callable, map(getsignal, _SIGNAL_NUMBERS))):
            wrapper = self._wrappers[signal_number] = _HandlerWrapper(getsignal(signal_number))
            signal(signal_number, wrapper)

    def restore_handlers(self) -> None:
        for signal_number, wrapper in self._wrappers.items():
            if getsignal(signal_number) is wrapper:  # a handler may have installed another
                signal(signal_number, wrapper.handler)

    def receive_signal(self, signal_number: int, handler: _Handler, frame: FrameType | None) -> None:
        # A second Ctrl-C is never deferred, so that the user can escape a hang.
        is_forced = signal_number == SIGINT and SIGINT in self._pending
        # After an exception, cleanup code must not be interrupted again, for example by an interval timer.
        if (self.is_deferring or self.error is not None) and not is_forced:
            self._pending[signal_number] = handler
        else:
            self._pending.pop(signal_number, None)
            self._run_handler(signal_number, handler, frame)

    def run_pending_handlers(self) -> None:
        while self._pending and self.error is None:
            self._run_handler(*self._pending.popitem(), None)

    def finish(self) -> None:
        """Runs the remaining handlers, then raises the recorded exception, even if some code swallowed `_Unwind`."""
        try:
            while self._pending:
                signal_number, handler = self._pending.popitem()
                handler(signal_number, None)
        finally:
            error, self.error = self.error, None
        if error is not None:
            context = error.__context__
            try:
                raise error
            finally:
                error.__context__ = context  # which `raise` has just set to the `_Unwind`
                del error  # breaks the reference cycle through the traceback

    def _run_handler(self, signal_number: int, handler: _Handler, frame: FrameType | None) -> None:
        try:
            handler(signal_number, frame)
        except BaseException as error:
            self.error = error
            if isinstance(error, Exception):
                raise _Unwind from None
            raise


_active: _Interception | None = None


def _get_interception() -> _Interception | None:
    """Returns the active interception if the caller is the main thread."""
    interception = _active
    return interception if interception is not None and interception.thread_id == threading.get_ident() else None


def _end_interception(interception: _Interception) -> None:
    global _active
    try:
        interception.restore_handlers()
    finally:
        _active = None
    interception.finish()


class _Section:
    """A `with` block in which signals are deferred or allowed. It has no effect on other threads than the main one."""

    __slots__ = ("_defers", "_interception", "_is_outermost", "_was_deferring")

    def __init__(self, *, defers: bool) -> None:
        self._defers = defers

    def __enter__(self) -> None:
        interception = self._interception = _get_interception()
        self._is_outermost = False
        if interception is not None:
            self._was_deferring = interception.is_deferring
            interception.is_deferring = self._defers
            if not self._defers:
                interception.run_pending_handlers()
        elif self._defers and threading.get_ident() == threading.main_thread().ident:
            self._begin_interception()

    def __exit__(self, *exception: object) -> None:
        interception = self._interception
        if interception is None:
            return
        if self._is_outermost:
            _end_interception(interception)
            return
        interception.is_deferring = self._was_deferring
        if not self._was_deferring:
            interception.run_pending_handlers()

    def _begin_interception(self) -> None:
        global _active
        interception = self._interception = _Interception()
        self._is_outermost = True
        try:
            _active = interception
            interception.wrap_handlers()
        except BaseException:  # from a handler that was not wrapped yet
            _end_interception(interception)
            raise


def defer_signals() -> _Section:
    """Returns a context manager for a critical section, in which no signal handler runs."""
    return _Section(defers=True)


def allow_signals() -> _Section:
    """Returns a context manager for long work inside a critical section that can be abandoned at any point."""
    return _Section(defers=False)


def raise_if_interrupted() -> None:
    """Resumes unwinding if a handler's exception was swallowed, as Python does with one in a finalizer."""
    interception = _get_interception()
    if interception is not None and interception.error is not None:
        raise _Unwind


def signal_safe(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Decorates a public function, so that an exception from a signal handler reaches its caller unchanged."""

    @functools.wraps(function)
    def wrapper(*arguments: _Parameters.args, **keywords: _Parameters.kwargs) -> _Result:
        if _active is not None:
            return function(*arguments, **keywords)
        with defer_signals(), allow_signals():
            return function(*arguments, **keywords)

    return wrapper


def _reset_after_fork() -> None:
    """Ends the interception of a main thread that does not exist in the child."""
    global _active
    if _active is not None and _get_interception() is None:
        _active.restore_handlers()
        _active = None


os.register_at_fork(after_in_child=_reset_after_fork)
