"""The server's Prometheus metrics."""

import threading
import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 120, 600)
# Without these limits, every old run would remain a time series forever.
_REMEMBERED_SECONDS = 7 * 24 * 3600
_MAX_RUNS = 10_000


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.runs = NewestSteps()
        self.registry.register(self.runs)
        ProcessCollector(registry=self.registry)
        self.calls = self._counter("calls", "Calls that have ended.", "outcome")
        self.received = self._counter("received_bytes", "Bytes of requests.")
        self.sent = self._counter("sent_bytes", "Bytes of replies.")
        self.seconds = Histogram(
            "wdcp_call_seconds", "Call duration.", ["rpc"], registry=self.registry, buckets=_BUCKETS
        )
        self.active_calls = self._gauge("active_calls", "Calls under way.")
        self.active_uploads = self._gauge("active_uploads", "Uploads under way.")
        self.memory = self._gauge("replica_bytes", "Memory used by the cache and its uploads.")
        self.budget = self._gauge("replica_budget_bytes", "The limit that --memory sets.")

    def _counter(self, name: str, description: str, *labels: str) -> Counter:
        return Counter(f"wdcp_{name}", description, ["rpc", *labels], registry=self.registry)

    def _gauge(self, name: str, description: str) -> Gauge:
        return Gauge(f"wdcp_{name}", description, registry=self.registry)


class NewestSteps(Collector):
    def __init__(self) -> None:
        self._runs: dict[str, tuple[int, float]] = {}
        self._lock = threading.Lock()

    def note(self, run: str, step: int, saved: float, *, replace: bool = True) -> None:
        with self._lock:
            if replace or run not in self._runs:
                self._runs[run] = step, saved
            if len(self._runs) > _MAX_RUNS:
                del self._runs[min(self._runs, key=lambda name: self._runs[name][1])]

    def collect(self) -> Iterator[GaugeMetricFamily]:
        steps = GaugeMetricFamily("wdcp_run_step", "The newest durable step.", labels=["run"])
        ages = GaugeMetricFamily(
            "wdcp_run_step_age_seconds", "How long ago that step was saved.", labels=["run"]
        )
        now = time.time()
        for run, (step, saved) in self._runs.copy().items():
            if now - saved < _REMEMBERED_SECONDS:
                steps.add_metric([run], step)
                ages.add_metric([run], now - saved)
        yield from (steps, ages)
