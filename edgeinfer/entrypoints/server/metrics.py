"""The Prometheus metrics that `/metrics` exports."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

if TYPE_CHECKING:
    from edgeinfer.api.model import Model
    from edgeinfer.entrypoints.server.admission import AdmissionController

_LATENCY_BUCKETS_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)


class Metrics:
    def __init__(self, model: Model, admission: AdmissionController) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.requests = self._add_counter("requests", "Requests by status; 499 is a disconnect.", "route", "status")
        self.prompt_tokens = self._add_counter("prompt_tokens", "Prompt tokens of finished requests.")
        self.cached_tokens = self._add_counter("cached_tokens", "Prompt tokens that came from the prefix cache.")
        self.new_tokens = self._add_counter("new_tokens", "Generated tokens.")
        self.first_token_latency = self._add_histogram("first_token_seconds", "Time from arrival to the first token.")
        self.request_latency = self._add_histogram("request_seconds", "Time from arrival to the last token.")
        self._add_gauge("running", "Completions in the batch.", lambda: model.scheduler.running)
        self._add_gauge("waiting", "Completions waiting to join the batch.", lambda: model.scheduler.waiting)
        self._add_gauge("queue_places", "Queue slots in use, of --max-queue.", lambda: admission.slot_count)
        self._add_gauge("uploads", "Requests whose body is still being received.", lambda: admission.upload_count)
        self._add_gauge("reserved_bytes", "Memory reserved for requests.", lambda: admission.byte_count)
        self._add_gauge("kv_cache_bytes", "KV cache that completions hold.", lambda: model.engine.kv_cache.used_bytes)

    def _add_counter(self, name: str, description: str, *labels: str) -> Counter:
        return Counter(f"edgeinfer_{name}", description, labels, registry=self.registry)

    def _add_histogram(self, name: str, description: str) -> Histogram:
        return Histogram(f"edgeinfer_{name}", description, buckets=_LATENCY_BUCKETS_SECONDS, registry=self.registry)

    def _add_gauge(self, name: str, description: str, get_value: Callable[[], float]) -> None:
        Gauge(f"edgeinfer_{name}", description, registry=self.registry).set_function(get_value)
