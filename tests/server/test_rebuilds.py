"""Rebuilding the cache from the store, and how little else a server asks of its store."""

import threading
from contextlib import contextmanager

import numpy as np
import pytest

import wdcp
from tests.helpers import assert_same, catalog, replays, verified
from tests.repository.runs import Intercepted
from tests.repository.test_failure_detection import serving
from tests.server.calls import PART, Watched, until
from tests.server.test_cache import drift, drifting, load_counting_decodes
from tests.server.test_limits import with_quota
from wdcp.errors import LimitError
from wdcp.repository.client import Run
from wdcp.repository.store_backed import StoreBackedRepository
from wdcp.repository.stores import open_store
from wdcp_server.cache.pool import CachePool


def drift_until_cached(checkpoints, state, url):
    def is_cached_after_a_save():
        drift(checkpoints, state, catalog(url).timeline[-1].step + 1)
        checkpoints.wait()
        restored, decodes = load_counting_decodes(url)
        assert_same(restored, state)
        return checkpoints._run.repository.can_compact and decodes == 0

    until(is_cached_after_a_save)


@contextmanager
def restarted(server, state):
    """Yield a trainer whose server has restarted since it saved a base and three deltas."""
    with wdcp.Checkpointer(server.url("run"), state, max_replay=200) as checkpoints:
        drift(checkpoints, state, 4)
        checkpoints.wait()
        server.kill()
        server.start()
        yield checkpoints


@pytest.mark.slow
def test_a_restarted_server_rebuilds_its_cache_without_a_base(tmp_path):
    state = drifting() | {"frozen": np.random.default_rng(1).random(200_000)}
    with Watched(tmp_path) as server, restarted(server, state) as checkpoints:
        drift_until_cached(checkpoints, state, server.url("run"))
        assert server.metric("replica_bytes") < 1.1 * checkpoints.stats.state_bytes

    assert 0 not in list(replays(tmp_path / "run").values())[1:]
    assert not verified(tmp_path / "run").damaged


@pytest.mark.slow
def test_a_state_beyond_the_budget_is_not_rebuilt(tmp_path):
    state = drifting()
    with Watched(tmp_path, "--memory=500kB") as server, restarted(server, state) as checkpoints:
        drift(checkpoints, state, 9)
        assert server.metric("replica_bytes") == 0
    assert_same(wdcp.load(tmp_path / "run"), state)


@pytest.fixture
def uncached(tmp_path, monkeypatch):
    """Yield a trainer, its state and its URL. The server has lost the cache of its saves."""
    pools, make = [], CachePool.__init__
    monkeypatch.setattr(
        CachePool, "__init__", lambda *given: pools.append(given[0]) or make(*given)
    )
    state = drifting()
    with serving(tmp_path) as url, wdcp.Checkpointer(url, state, max_replay=200) as checkpoints:
        drift(checkpoints, state, 3)
        checkpoints.wait()
        with pools[0].acquire((open_store(str(tmp_path)).within("run").root, 0)) as entry:
            assert entry.state.name
            entry.clear()
        yield checkpoints, state, url


def test_saves_go_on_while_a_rebuild_waits_for_the_store(uncached, monkeypatch):
    checkpoints, state, url = uncached
    read, waiting, proceed = StoreBackedRepository.read, threading.Event(), threading.Event()

    def held_for_the_rebuild(*arguments):
        if threading.current_thread().name.startswith("wdcp-rebuild"):
            waiting.set()
            proceed.wait()
        return read(*arguments)

    monkeypatch.setattr(StoreBackedRepository, "read", held_for_the_rebuild)
    try:
        drift(checkpoints, state, 4)
        until(waiting.is_set)
        drift(checkpoints, state, 8)
        checkpoints.wait()
    finally:
        proceed.set()

    drift_until_cached(checkpoints, state, url)


def test_a_rebuild_that_meets_damage_is_not_repeated_at_every_save(uncached, tmp_path, caplog):
    checkpoints, state, url = uncached
    with (tmp_path / "run/parts" / catalog(url).timeline[0].parts[0]).open("r+b") as base:
        base.seek(1000)
        base.write(b"rotten")

    drift(checkpoints, state, 4)
    until(lambda: "Could not rebuild" in caplog.text)
    drift(checkpoints, state, 10)
    checkpoints.wait()

    assert caplog.text.count("Could not rebuild") == 1
    assert catalog(url).timeline[-1].step == 10


def test_compactions_and_cached_reads_do_not_read_the_head(tmp_path, monkeypatch):
    state, head, heads = drifting(), StoreBackedRepository.head, []
    monkeypatch.setattr("wdcp_server.service._LEASE_CATALOG_SECONDS", 3600)
    with serving(tmp_path) as url, Run.open(url) as run:
        with wdcp.Checkpointer(url, state, max_replay=1) as checkpoints:
            drift(checkpoints, state, 2)
            monkeypatch.setattr(
                StoreBackedRepository, "head", lambda *a, **k: heads.append(1) or head(*a, **k)
            )
            for step in range(3, 8):
                state["weights"] += 1
                checkpoints.save(step).result()
        held = run.head().catalog
        [part] = held.timeline[-1].parts

        assert checkpoints.stats.sent_bytes < 1.5 * checkpoints.stats.state_bytes
        assert run.lease([part])
        assert run.read_decoded(part, held.parts[part].digest, [(0, 0)])
        assert len(heads) == 1


def test_a_lease_covers_parts_that_were_committed_elsewhere(tmp_path):
    with serving(tmp_path) as url, Run.open(url) as run:
        assert not run.head().catalog.parts
        with wdcp.Checkpointer(tmp_path / "run", drifting()) as checkpoints:
            checkpoints.save(1)
        assert run.lease(list(catalog(tmp_path / "run").parts))


def test_the_quota_lists_a_run_rarely_until_it_is_nearly_full(tmp_path):
    calls = []
    store = Intercepted(open_store(str(tmp_path)), lambda name, _, go: calls.append(name) or go())
    run, other_server = with_quota(store, 10_000), with_quota(open_store(str(tmp_path)), 10_000)
    for rank in range(20):
        run.upload(PART.replace("-r0", f"-r{rank}"), [bytes(100)])
    assert calls.count("names") == 1

    other_server.upload(PART.replace("-r0", "-r99"), [bytes(6000)])
    with pytest.raises(LimitError):
        run.upload(PART.replace("-r0", "-r98"), [bytes(2001)])
