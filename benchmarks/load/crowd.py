"""Many trainers and a few readers at once, on a server whose memory is too small for them all."""

import http.client
import logging
import multiprocessing
import random
import threading
import time
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from prometheus_client.parser import text_string_to_metric_families

import wdcp
from benchmarks.memory import memory
from benchmarks.servers import Server
from wdcp.analysis.verify import verify
from wdcp.codec.workers import Workers
from wdcp.format.names import MARKER
from wdcp.repository.client import Run

_TRAINERS_PER_PROCESS = 8


@dataclass(frozen=True)
class Load:
    trainers: int
    steps: int
    state_bytes: int
    readers: int = 4

    @property
    def budget(self) -> int:
        return self.trainers * self.state_bytes * 3 // 4


@dataclass(frozen=True)
class Outcome:
    seconds: float
    loads: int
    verified: int
    errors: Counter[str]
    resent: int
    at_rest: int
    most_reserved: int
    peak: int


def measure(store: Path, load: Load) -> Outcome:
    flags = "--memory", str(load.budget), "--metrics", "127.0.0.1:0"
    store.mkdir()
    with (store / ".log").open("w") as log, Server(store, *flags, log=log) as server:
        # Load the kernels first, so that they count towards the server's fixed memory.
        _train(Load(1, 6, min(load.state_bytes, 100_000)), server.url("first"))
        at_rest, started = memory("VmRSS", server.process.pid), time.perf_counter()
        urls = [server.url(f"load/{number}") for number in range(load.trainers)]
        finals, loads, most_reserved = _all_at_once(server, load, urls)
        seconds = time.perf_counter() - started
        verified = sum(_is_intact(url, finals[url]) for url in urls)
        errors = Counter[str]()
        for call in _samples(server, "wdcp_calls_total"):
            errors[call.labels["outcome"]] += int(call.value)
        del errors["ok"]
        resent = errors.pop("BaseRequiredError", 0)
        peak = memory("VmHWM", server.process.pid)
    return Outcome(seconds, loads, verified, errors, resent, at_rest, most_reserved, peak)


def _all_at_once(server: Server, load: Load, urls: list[str]) -> tuple[dict[str, str], int, int]:
    """Return each run's last digest, the number of loads, and the most of --memory seen in use."""
    count = -(-load.trainers // _TRAINERS_PER_PROCESS)
    done, most_reserved = threading.Event(), 0
    with (
        ProcessPoolExecutor(count, multiprocessing.get_context("spawn")) as processes,
        ThreadPoolExecutor(load.readers) as threads,
    ):
        training = [processes.submit(_train_all, load, urls[at::count]) for at in range(count)]
        reading = [threads.submit(_read, server, done) for _ in range(load.readers)]
        try:
            while wait(training, 0.1).not_done:
                [reserved] = _samples(server, "wdcp_replica_bytes")
                most_reserved = max(most_reserved, int(reserved.value))
        finally:
            done.set()
    finals = {url: final for one in training for url, final in one.result().items()}
    return finals, sum(one.result() for one in reading), most_reserved


def _train_all(load: Load, urls: list[str]) -> dict[str, str]:
    # These trainers do little but save, and each would warn that saving slows it.
    logging.getLogger("wdcp").setLevel(logging.ERROR)
    with ThreadPoolExecutor(len(urls)) as threads:
        return dict(zip(urls, threads.map(partial(_train, load), urls), strict=True))


def _train(load: Load, url: str) -> str:
    """Run gradient descent with momentum on a noisy quadratic. Each save includes its digest."""
    noise, size = np.random.default_rng(list(url.encode())), load.state_bytes // 8
    weights, momentum = noise.random(size, np.float32), np.zeros(size, np.float32)
    state: dict[str, Any] = {"weights": weights, "momentum": momentum, "digest": ""}
    with wdcp.Checkpointer(url, state, window=4, max_replay=4) as checkpoints:
        for _ in checkpoints.steps(load.steps):
            momentum *= 0.9
            momentum += weights - noise.random(size, np.float32)
            weights -= 1e-4 * momentum
            state["digest"] = _digest(state)
    return _digest(state)


def _read(server: Server, done: threading.Event) -> int:
    """Load the newest step of one run after another, checking every bit."""
    loads = 0
    while not done.wait(0.01):
        if markers := list(Path(server.store).glob(f"load/*/{MARKER}")):
            url = server.url(f"load/{random.choice(markers).parent.name}")
            state = wdcp.load(url)
            if _digest(state) != state["digest"]:
                raise AssertionError(f"{url} came back with other bits.")
            loads += 1
    return loads


def _is_intact(url: str, final: str) -> bool:
    with Run.open(url) as run, Workers() as workers:
        return not verify(run, workers).damaged and _digest(wdcp.load(url)) == final


def _digest(state: Mapping[str, Any]) -> str:
    return "".join(xxhash.xxh3_64_hexdigest(state[name].data) for name in ("weights", "momentum"))


def _samples(server: Server, name: str) -> list[Any]:
    connection = http.client.HTTPConnection(server.metrics_address)
    try:
        connection.request("GET", f"/metrics?name[]={name}")
        families = text_string_to_metric_families(connection.getresponse().read().decode())
        return [sample for family in families for sample in family.samples]
    finally:
        connection.close()
