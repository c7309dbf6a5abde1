"""One memory budget for the weights, KV caches and input embeddings of all models in a runtime."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from edgeinfer.common.hardware import guard_allocation

# Querying free memory takes as long as scheduling a short prompt, so small allocations reuse the previous result.
_MAX_CREDIT_BYTES = 32 << 20
_CREDIT_FRACTION = 16


class MemoryBudget:
    """Sums its accounts. Allocations are limited by the device's free memory, and by `limit_bytes` if that is set."""

    def __init__(self, limit_bytes: int | None = None) -> None:
        self.limit_bytes = limit_bytes
        self._accounts: list[weakref.ref[MemoryAccount]] = []  # weak, so that a dropped model stops counting

    @property
    def used_bytes(self) -> int:
        accounts = [reference() for reference in self._accounts]
        return sum(account.used_bytes for account in accounts if account is not None)

    def open_account(self, get_free_bytes: Callable[[], int]) -> MemoryAccount:
        """Returns an account for one model. `get_free_bytes` queries the device that holds its memory."""
        account = MemoryAccount(self, get_free_bytes)
        self._accounts = [*(reference for reference in self._accounts if reference()), weakref.ref(account)]
        return account


class MemoryAccount:
    """The memory that one model holds. The caller holds the runtime's lock."""

    def __init__(self, budget: MemoryBudget, get_free_bytes: Callable[[], int]) -> None:
        self._budget = budget
        self._get_free_bytes = get_free_bytes
        self._credit_bytes = 0
        self.used_bytes = 0

    @contextmanager
    def allocate(self, byte_count: int, subject: str, hint: str) -> Iterator[None]:
        """Guards an allocation on the device, and charges it if the block succeeds. Raises OutOfMemoryError."""
        credit_bytes, self._credit_bytes = self._credit_bytes, 0  # a failure forfeits the credit
        uses_credit = byte_count <= credit_bytes
        free_bytes = credit_bytes if uses_credit else self._get_free_bytes()
        with guard_allocation(subject, byte_count, hint, free_bytes), self.charge(byte_count, subject, hint):
            yield
        free_bytes -= byte_count
        self._credit_bytes = free_bytes if uses_credit else min(free_bytes // _CREDIT_FRACTION, _MAX_CREDIT_BYTES)

    @contextmanager
    def charge(self, byte_count: int, subject: str, hint: str) -> Iterator[None]:
        """Like `allocate`, for memory that exists already or has its own check: only the budget's limit applies."""
        limit_bytes = self._budget.limit_bytes
        remaining_bytes = byte_count if limit_bytes is None else max(limit_bytes - self._budget.used_bytes, 0)
        if byte_count > remaining_bytes:
            with guard_allocation(subject, byte_count, hint, remaining_bytes):
                pass
        yield
        self.used_bytes += byte_count

    def release(self, byte_count: int) -> None:
        self.used_bytes = max(self.used_bytes - byte_count, 0)  # a closed model's sequences release theirs late
