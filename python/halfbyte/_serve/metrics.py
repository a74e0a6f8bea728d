"""What /metrics shows."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from halfbyte._model import Model

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)

# By the members of `Model.stats`.
_GAUGES = {
    "running": "Sequences that have their pages",
    "waiting": "Sequences that wait for pages or a place in the batch",
    "pages": "Pages of the cache",
    "held_pages": "Pages that sequences hold",
    "idle_pages": "Pages of prefixes that no sequence holds",
}
_COUNTERS = {
    "steps": "Steps of the model",
    "prompt_tokens": "Tokens of prompts",
    "cached_tokens": "Tokens of prompts that were not read again",
    "generated_tokens": "Generated tokens",
    "preemptions": "Times that a sequence gave up its pages",
}


class Metrics(Collector):
    def __init__(self, model: Model) -> None:
        self._model = model
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "halfbyte_requests", "Requests to generate", ["path", "status"], registry=registry
        )
        self.queue = Gauge(
            "halfbyte_queued_choices", "Choices that are running or waiting", registry=registry
        )
        self.first_token = Histogram(
            "halfbyte_first_token_seconds", "Until the first token", buckets=_SECONDS, registry=registry
        )
        self.duration = Histogram(
            "halfbyte_request_seconds", "Until an answer is whole", buckets=_SECONDS, registry=registry
        )

    def collect(self) -> Iterator[Metric]:
        stats = self._model.stats()
        for name, meaning in _GAUGES.items():
            yield GaugeMetricFamily(f"halfbyte_{name}", meaning, getattr(stats, name))
        for name, meaning in _COUNTERS.items():
            yield CounterMetricFamily(f"halfbyte_{name}", meaning, getattr(stats, name))
        yield GaugeMetricFamily("halfbyte_memory_bytes", "Weights, cache and buffers", self._model.nbytes)
