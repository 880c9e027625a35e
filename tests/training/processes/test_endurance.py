"""A long run leaks nothing, and very large states can be saved and resumed."""

import gc
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
import pytest

import wdcp
from benchmarks import endurance
from wdcp.codec.snapshot import Snapshot
from wdcp.repository.stores.local import LocalStore


def assert_no_leak(samples, *processes):
    growth = endurance.early_and_late(samples)
    # Pools start their threads on demand, and one may be ending. A leak would add one a save.
    for process in processes:
        for resource in ("threads", "open files"):
            early, late = growth[f"{process} {resource}"]
            assert late <= early + 10, growth


@pytest.mark.slow
def test_threads_and_open_files_level_off_in_trainer_and_server(own_server):
    samples = endurance.long_run(own_server.url("run"), 200, own_server)
    assert_no_leak(samples, "trainer", "server")


@pytest.mark.slow
def test_saves_to_a_slow_store_build_no_backlog(folder, monkeypatch):
    def snapshots():
        gc.collect()
        return sum(type(one) is Snapshot for one in gc.get_objects())

    monkeypatch.setattr(endurance, "SLOW_SYNC_SECONDS", 0.003)
    state, samples, before = {"weights": np.zeros(1000)}, [], snapshots()
    with endurance.slow_syncs(), wdcp.Checkpointer(folder, state) as checkpoints:
        for step in checkpoints.steps(100):
            state["weights"] += 1
            samples.append(endurance.usage("trainer", psutil.Process()))
            assert (checkpoints.durable_step or 0) >= step - 1
        assert snapshots() - before <= 2
    assert_no_leak(samples, "trainer")


@pytest.mark.slow
def test_a_late_save_asks_no_more_of_the_store_than_an_early_one(folder, monkeypatch):
    work = Counter()

    def counted(name, real):
        def call(*arguments, **options):
            result = real(*arguments, **options)
            work[name] += 1
            work[f"{name} returned"] += len(result) if name in ("names", "read") else 0
            return result

        return call

    for name in ("names", "read", "size", "create", "stream", "sync", "delete"):
        monkeypatch.setattr(LocalStore, name, counted(name, getattr(LocalStore, name)))
    state, periods = {"weights": np.random.default_rng(0).random(1000)}, []
    with wdcp.Checkpointer(folder, state, window=4, max_replay=4) as checkpoints:
        for total in (100, 200, 300, 400):
            work.clear()
            for _ in checkpoints.steps(total):
                state["weights"][0] += 1
            periods.append(work.copy())

    early, late = periods[1], periods[3]
    assert early["stream"] == late["stream"] == 100
    assert all(late[what] <= 1.1 * early[what] for what in late), (early, late)


@pytest.mark.extra
def test_fifty_thousand_tensors_go_through_a_server_and_back(server):
    endurance.round_trip(server.url("many"), endurance.many_tensors(), saves=2)


@pytest.mark.extra
@pytest.mark.skipif(psutil.virtual_memory().total < 12 << 30, reason="needs 12 GiB of memory")
def test_a_tensor_over_two_gibibytes_goes_through_a_server_and_back(own_server):
    try:
        endurance.round_trip(own_server.url("huge"), endurance.huge_tensor(), saves=1)
        [part] = Path(own_server.store).glob("huge/parts/*")
        assert part.stat().st_size > 2 << 30
    finally:
        shutil.rmtree(own_server.store)  # pytest keeps its last few temporary folders.
