"""The server's Prometheus metrics."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from wdcp.format.catalog import Checkpoint
from wdcp.repository.interface import RunSummary

T = TypeVar("T")

_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 120, 600)
# Without these limits, every old run would remain a time series forever.
_REMEMBERED_SECONDS = 7 * 24 * 3600
_MAX_RUNS = 10_000
_RUN_GAUGES: dict[str, tuple[str, Callable[[RunSummary], float]]] = {
    "step": ("The newest durable step.", lambda run: run.step),
    "step_age_seconds": ("How long ago that step was saved.", lambda run: time.time() - run.time),
    "diverged": ("1 if that step holds NaN or infinity.", lambda run: run.diverged),
    "finished": ("1 if training came to its planned end at that step.", lambda run: run.finished),
}
_STAGED_GAUGES: dict[str, tuple[str, Callable[[Checkpoint | RunSummary], float]]] = {
    "staged_step": ("The newest step that is staged or durable.", lambda newest: newest.step),
    "staged_step_age_seconds": ("How long ago that was saved.", lambda one: time.time() - one.time),
}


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
        self.active_followers = self._gauge("active_followers", "Followers' calls under way.")
        self.pushes = Counter("wdcp_pushes", "Pushes encoded.", ["kind"], registry=self.registry)
        for kind in ("difference", "whole"):
            self.pushes.labels(kind)  # A rate misses the first push unless its series starts at 0.
        self.feed_memory = self._gauge("feed_bytes", "Memory used for followers.")
        self.memory = self._gauge("replica_bytes", "Memory used by the cache and its uploads.")
        self.budget = self._gauge("replica_budget_bytes", "The limit that --memory sets.")

    def _counter(self, name: str, description: str, *labels: str) -> Counter:
        return Counter(f"wdcp_{name}", description, ["rpc", *labels], registry=self.registry)

    def _gauge(self, name: str, description: str) -> Gauge:
        return Gauge(f"wdcp_{name}", description, registry=self.registry)


class NewestSteps(Collector):
    """Reports each run's newest checkpoint, as this server last saw it."""

    def __init__(self) -> None:
        self._runs: dict[str, RunSummary] = {}
        self._lock = threading.Lock()
        # The newest checkpoint of each run that is being staged.
        self.staged: dict[str, Checkpoint] = {}

    def note(self, run: RunSummary, *, replace: bool = True) -> None:
        with self._lock:
            if replace or run.name not in self._runs:
                self._runs[run.name] = run
            if len(self._runs) > _MAX_RUNS:
                del self._runs[min(self._runs, key=lambda name: self._runs[name].time)]

    def collect(self) -> Iterator[GaugeMetricFamily]:
        now = time.time()
        runs = self._runs.copy()
        recent = {name: run for name, run in runs.items() if now - run.time < _REMEMBERED_SECONDS}
        yield from _gauges(_RUN_GAUGES, recent)
        newest: dict[str, Checkpoint | RunSummary] = {**recent, **self.staged}
        yield from _gauges(_STAGED_GAUGES, newest)


def _gauges(
    kinds: Mapping[str, tuple[str, Callable[[T], float]]], runs: Mapping[str, T]
) -> Iterator[GaugeMetricFamily]:
    for name, (description, value) in kinds.items():
        gauge = GaugeMetricFamily(f"wdcp_run_{name}", description, labels=["run"])
        for run, facts in runs.items():
            gauge.add_metric([run], value(facts))
        yield gauge
