"""Decides which tokens each step computes: continuous batching with chunked prefill, fair among request groups."""

from __future__ import annotations

from collections.abc import Hashable
from operator import itemgetter

from edgeinfer.common.errors import OutOfMemoryError
from edgeinfer.engine.kv_cache import KVCacheManager
from edgeinfer.engine.model_runner import ScheduledSequence
from edgeinfer.engine.request import DecoderRequest, RequestStatus

MAX_BATCH_SIZE = 64

ScheduledBatch = dict[DecoderRequest, ScheduledSequence]


class Scheduler:
    """Callers hold the runtime's lock.

    A request's rank is the number of earlier runnable requests in its group. Lower ranks come first, both for a
    slot in the batch and for memory, so one client's 64 choices cannot keep another client's request out.
    """

    def __init__(self, kv_cache: KVCacheManager, max_batch_tokens: int) -> None:
        self._kv_cache = kv_cache
        self._max_batch_tokens = max_batch_tokens
        self.requests: list[DecoderRequest] = []  # in order of arrival
        self._ranks: dict[DecoderRequest, int] = {}  # of this step's runnable requests, in order of priority

    def remove_finished(self) -> None:
        self.requests = [request for request in self.requests if not request.is_finished]
        self._ranks = {}

    def select_requests(self) -> list[DecoderRequest]:
        """Returns the requests that may run in this step, in order of priority."""
        group_sizes: dict[Hashable, int] = {}
        ranks = {}
        for request in self.requests:
            if not (request.is_finished or request.is_paused):
                rank = ranks[request] = group_sizes.get(request.group, 0)
                group_sizes[request.group] = rank + 1
        self._ranks = dict(sorted(ranks.items(), key=itemgetter(1))) if len(group_sizes) > 1 else ranks
        return list(self._ranks)[:MAX_BATCH_SIZE]

    def schedule_batch(self, requests: list[DecoderRequest]) -> ScheduledBatch:
        """Allocates cache slots for the step. Decoding requests come first, and prompts share the remaining tokens."""
        batch: ScheduledBatch = {}
        decode_requests = [request for request in requests if request.status is RequestStatus.DECODE]
        for request in decode_requests:
            if request.status is RequestStatus.DECODE and self._allocate_slots(request, batch):
                batch[request] = self._choose_tokens(request, self._max_batch_tokens // len(decode_requests))
        if len(decode_requests) < len(requests):
            token_budget = self._max_batch_tokens - sum(scheduled.token_count for scheduled in batch.values())
            if batch:  # a smaller step shortens the pause in the running completions
                token_budget = min(token_budget, self._max_batch_tokens // 2)
            self._schedule_prefills([each for each in requests if each not in decode_requests], token_budget, batch)
        return batch

    def _schedule_prefills(self, requests: list[DecoderRequest], token_budget: int, batch: ScheduledBatch) -> None:
        """The oldest group gets at least half of the budget, so none starves. The others go shortest first."""
        groups: dict[Hashable, list[DecoderRequest]] = {}
        for request in requests:
            groups.setdefault(request.group, []).append(request)
        oldest_group, *other_groups = groups.values()
        other_groups.sort(key=_count_pending_tokens)
        reserved_count = min(token_budget // 2, sum(map(_count_pending_tokens, other_groups)))
        remaining_count = self._schedule_group(oldest_group, token_budget - reserved_count, batch) + reserved_count
        for group in other_groups:
            remaining_count = self._schedule_group(group, remaining_count, batch)
        if other_groups:  # they may have left some of their share, for example after a cache hit
            self._schedule_group(oldest_group, remaining_count, batch)

    def _schedule_group(self, requests: list[DecoderRequest], token_budget: int, batch: ScheduledBatch) -> int:
        """Schedules a group's prompts in order of arrival, or enlarges their chunks. Returns the unused budget."""
        for request in requests:
            if token_budget < 1:
                break
            if request.is_finished:
                continue
            if request in batch:
                token_budget += batch[request].token_count
            elif request.status is RequestStatus.WAITING and not self._match_prefix(request, batch):
                continue
            elif not self._allocate_slots(request, batch):
                if request.is_finished:
                    continue
                break  # later prompts must not take the memory that it is waiting for
            request.status = RequestStatus.PREFILL
            batch[request] = self._choose_tokens(request, token_budget)
            token_budget -= batch[request].token_count
        return token_budget

    def _match_prefix(self, request: DecoderRequest, batch: ScheduledBatch) -> bool:
        """Returns False if the request has finished, or should wait to reuse tokens that `batch` is computing."""
        try:
            request.match_prefix()
            return not request.is_finished and not any(
                self._kv_cache.will_share_tokens(leader.sequence.cache_state, request.sequence.cache_state)
                for leader in batch
                if leader.status is RequestStatus.PREFILL
            )
        except Exception as error:
            request.finish(error)
            return False

    def _choose_tokens(self, request: DecoderRequest, max_token_count: int) -> ScheduledSequence:
        sequence = request.sequence
        token_count = sequence.pending_token_count
        if token_count > 1 and not sequence.draft_token_count:
            token_count = self._kv_cache.choose_chunk_size(sequence.cache_state, max_token_count)
        output_count = sequence.computed_token_count + token_count - request.first_output_position
        return ScheduledSequence(sequence, token_count, min(max(output_count, 0), token_count))

    def _allocate_slots(self, request: DecoderRequest, batch: ScheduledBatch) -> bool:
        """Returns False if the request has to wait for memory, or has failed.

        When memory is short, its draft tokens are dropped first, and then other requests are preempted.
        """
        sequence = request.sequence
        while True:
            try:
                self._kv_cache.allocate_slots(sequence.cache_state)
                return True
            except OutOfMemoryError as error:
                if sequence.draft_token_count:
                    sequence.discard_draft_tokens()
                    continue
                holders = [each for each in self.requests if each is not request and _holds_blocks(each)]
                victim = self._choose_victim(request, holders)
                if victim is None:
                    if not holders:
                        request.finish(error)
                    return False
                victim.preempt()
                batch.pop(victim, None)
            except Exception as error:
                request.finish(error)
                return False

    def _choose_victim(self, request: DecoderRequest, holders: list[DecoderRequest]) -> DecoderRequest | None:
        """Returns the request to preempt for `request`, if any.

        The running request of highest priority may preempt any other, so there is always progress. One that is not
        running may preempt only a higher rank: among equals, it waits for them to finish.
        """
        for holder in reversed(holders):
            if holder.status is RequestStatus.WAITING or holder not in self._ranks:  # or paused
                return holder
        for other, rank in reversed(self._ranks.items()):
            if other is request or (request.status is RequestStatus.WAITING and rank <= self._ranks[request]):
                break
            if other in holders:
                return other
        return None


def _count_pending_tokens(requests: list[DecoderRequest]) -> int:
    return sum(request.pending_token_count for request in requests)


def _holds_blocks(request: DecoderRequest) -> bool:
    return not request.is_finished and request.sequence.cache_state.has_blocks
