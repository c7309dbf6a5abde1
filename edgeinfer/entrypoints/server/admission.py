"""Admission control: the queue slots and the memory that requests may hold. Only the event loop changes them."""

from __future__ import annotations

from dataclasses import dataclass

from edgeinfer.entrypoints.server import settings as limits
from edgeinfer.entrypoints.server.errors import APIError
from edgeinfer.entrypoints.server.request_group import RequestGroup

# Requests for many completions can fill the queue. Single completions may then exceed it by this fraction.
_OVERFLOW_FRACTION = 1 / 8


@dataclass(slots=True)
class Reservation:
    slot_count: int = 0  # One for each completion, and none until the body has arrived.
    byte_count: int = 0  # For the body, the prompts and the logprobs.

    @property
    def is_uploading(self) -> bool:
        return self.slot_count == 0


class AdmissionController:
    """An unfinished upload holds no queue slot, and is evicted, oldest first, when others need its capacity."""

    def __init__(self, max_slots: int, max_bytes: int) -> None:
        self._max_slots = max_slots
        self._max_bytes = max_bytes
        self._reservations: dict[RequestGroup, Reservation] = {}  # In order of arrival.

    @property
    def groups(self) -> list[RequestGroup]:
        return list(self._reservations)

    @property
    def slot_count(self) -> int:
        return sum(reservation.slot_count for reservation in self._reservations.values())

    @property
    def byte_count(self) -> int:
        return sum(reservation.byte_count for reservation in self._reservations.values())

    @property
    def upload_count(self) -> int:
        return sum(reservation.is_uploading for reservation in self._reservations.values())

    def register_upload(self, group: RequestGroup) -> None:
        """Starts tracking a request. If the queue is full, it is rejected before its body is read."""
        self._check_free_slots(group, 1)
        if self.upload_count >= max(limits.MAX_CONCURRENT_UPLOADS, self._max_slots):
            self._evict_upload(self._find_evictable_uploads(group)[0])
        self._reservations[group] = Reservation()

    def check_slot_limit(self, slot_count: int) -> None:
        """Rejects a request that would not fit even in an empty queue. Any thread may call it."""
        if slot_count > self._max_slots:
            reason = f"the request asks for {slot_count} completions, over the limit of {self._max_slots}"
            raise APIError(400, reason, hint="ask for fewer", param="n")

    def reserve_slots(self, group: RequestGroup, slot_count: int) -> None:
        """Sets the total number of slots that `group` holds, which marks the end of its upload."""
        reservation = self._get_reservation(group)
        self._check_free_slots(group, slot_count)
        reservation.slot_count = slot_count

    def reserve_bytes(self, group: RequestGroup, byte_count: int) -> None:
        """Adds to the memory that `group` holds. The total over all requests never exceeds the budget."""
        reservation = self._get_reservation(group)
        budget_mib = self._max_bytes >> 20
        if reservation.byte_count + byte_count > self._max_bytes:
            reason = f"the prompts and logprobs need over {budget_mib} MiB"
            raise APIError(413, reason, hint="send fewer, or lower max_tokens")
        missing_bytes = self.byte_count + byte_count - self._max_bytes
        victims = []
        if missing_bytes > 0:
            for upload in self._find_evictable_uploads(group):
                held_bytes = self._reservations[upload].byte_count
                if missing_bytes > 0 and held_bytes:
                    victims.append(upload)
                    missing_bytes -= held_bytes
        if missing_bytes > 0:
            raise _create_queue_full_error(f"{budget_mib} MiB of requests")
        for upload in victims:
            self._evict_upload(upload)
        reservation.byte_count += byte_count

    def release_reservation(self, group: RequestGroup) -> None:
        self._reservations.pop(group, None)

    def _get_reservation(self, group: RequestGroup) -> Reservation:
        if group not in self._reservations:  # It was evicted, and its handler has not run since.
            raise _create_eviction_error()
        return self._reservations[group]

    def _check_free_slots(self, group: RequestGroup, slot_count: int) -> None:
        held_slots = [
            reservation.slot_count
            for other, reservation in self._reservations.items()
            if other is not group and not reservation.is_uploading
        ]
        limit = self._max_slots
        if slot_count == 1 and len(held_slots) < self._max_slots:
            limit += int(self._max_slots * _OVERFLOW_FRACTION)
        if sum(held_slots) + slot_count > limit:
            raise _create_queue_full_error(f"{self._max_slots} completions")

    def _find_evictable_uploads(self, group: RequestGroup) -> list[RequestGroup]:
        """Returns them oldest first. An upload evicts only older ones, so a slow one cannot displace a new one."""
        uploads = []
        for other, reservation in self._reservations.items():
            if reservation.is_uploading:
                if other is group:
                    break
                uploads.append(other)
        return uploads

    def _evict_upload(self, group: RequestGroup) -> None:
        self.release_reservation(group)
        group.abort_request(_create_eviction_error())


def _create_queue_full_error(capacity: str) -> APIError:
    return APIError(429, f"the queue is full at {capacity}", hint="try again shortly", code="rate_limit_exceeded")


def _create_eviction_error() -> APIError:
    return APIError(408, "the body was still incomplete when newer requests needed its capacity", hint="send it again")
