"""A lock, a cached property and a thread pool that survive signals, a fork and the end of the main thread."""

import itertools
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any, Generic, TypeVar

from edgeinfer.common.interrupts import SIGNAL_POLL_SECONDS, defer_signals

T = TypeVar("T")


class FairRLock:
    """A reentrant lock that a thread cannot starve others of by reacquiring it in a loop.

    Signals are deferred while it is held, so long work under it belongs in `allow_signals`.
    Lock order: acquire the more recently created lock first.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._turnstile = threading.Lock()  # held by the next owner while it waits
        self._owner_id: int | None = None
        self._sections: list[AbstractContextManager[None]] = []  # one for each level of recursion
        _locks[next(_lock_indices)] = self

    @property
    def is_owned(self) -> bool:
        """Whether the calling thread holds the lock."""
        return self._owner_id == threading.get_ident()

    def __enter__(self) -> None:
        while True:
            section = defer_signals()
            section.__enter__()
            is_acquired = False
            try:
                is_acquired = self._try_acquire()
            finally:
                if not is_acquired:
                    section.__exit__()  # runs pending signal handlers, so that a long wait can be interrupted
            if is_acquired:
                self._sections.append(section)
                return

    def __exit__(self, *exception: object) -> None:
        section = self._sections.pop()
        if not self._sections:
            self._owner_id = None
            self._lock.release()
        section.__exit__(None, None, None)

    def _try_acquire(self) -> bool:
        if self.is_owned:
            return True
        if not self._turnstile.acquire(timeout=SIGNAL_POLL_SECONDS):
            return False
        try:
            if not self._lock.acquire(timeout=SIGNAL_POLL_SECONDS):
                return False
        finally:
            self._turnstile.release()
        self._owner_id = threading.get_ident()
        return True


class cached_property(Generic[T]):
    """A cached property whose first result is the one that every thread gets.

    That of `functools` lets a later result replace it or, before Python 3.12, holds a lock that a fork leaves held.
    """

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value: T = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return value


class ThreadPool(ThreadPoolExecutor):
    """Also accepts work after the main thread has ended, which the standard pool rejects though other threads run."""

    def submit(self, function: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
        try:
            return super().submit(function, *arguments, **keywords)
        except RuntimeError as error:
            if "cannot schedule new futures" not in str(error):  # the standard library has no type for this
                raise
        self.shutdown()  # runs the queued work first, since a pool of one thread preserves submission order
        future: Future[T] = Future()

        def run_function() -> None:
            try:
                future.set_result(function(*arguments, **keywords))
            except BaseException as error:
                future.set_exception(error)

        thread = threading.Thread(target=run_function)
        thread.start()
        thread.join()
        return future


# A fork acquires every lock first. Otherwise the child would inherit locks held by threads that it does not have.
_locks: weakref.WeakValueDictionary[int, FairRLock] = weakref.WeakValueDictionary()  # in order of creation
_lock_indices = itertools.count()
_fork_state = threading.local()


def _acquire_all_locks() -> None:
    # Unlike iteration, `valuerefs` tolerates another thread creating a lock meanwhile.
    _fork_state.locks = []
    for reference in reversed(_locks.valuerefs()):
        if (lock := reference()) is not None:
            lock.__enter__()
            _fork_state.locks.append(lock)


def _release_all_locks() -> None:
    while _fork_state.locks:
        _fork_state.locks.pop().__exit__()


def _reset_locks_in_child() -> None:
    for lock in _fork_state.locks:
        lock._turnstile = threading.Lock()  # its holder, if any, does not exist in the child
    _release_all_locks()


os.register_at_fork(before=_acquire_all_locks, after_in_parent=_release_all_locks, after_in_child=_reset_locks_in_child)
