"""The parts of agreeing that need no processes."""

import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

import wdcp
from benchmarks.ranks import measure
from tests.helpers import steps
from wdcp.format.part import Box
from wdcp.reader.resharding import Runs
from wdcp.repository.retry import Retrier
from wdcp.training.distributed.coordinator import Coordinator
from wdcp.training.distributed.schedule import after_step, first_schedule


@pytest.mark.parametrize("seed", range(50))
def test_ranks_in_any_order_save_and_stop_at_the_same_steps(seed):
    rng, schedule = random.Random(seed), first_schedule(0)
    done, saved, running = [0] * 4, [[] for _ in range(4)], {0, 1, 2, 3}
    signalled, signal_at = rng.randrange(4), rng.randrange(1, 60)
    while running:
        rank = rng.choice(sorted(running))
        # A save waits for the one before it, which needs every rank.
        if len(saved[rank]) - min(map(len, saved)) >= 2:
            continue
        step = done[rank] = done[rank] + 1
        schedule = after_step(
            schedule,
            step=step,
            stop=False,
            signal=15 * (rank == signalled and step >= signal_at),
            interval=None if rank else rng.choice([None, 0, 0, 1, 2, 5]),
        )
        if step in (*schedule.saves, schedule.stop_at):
            saved[rank].append(step)
        if step == schedule.stop_at:
            running.remove(rank)

    assert done == [schedule.stop_at] * 4
    assert saved == [saved[0]] * 4


def test_a_restarted_job_ignores_old_keys_and_exchanges_leave_nothing():
    store = dist.HashStore()
    for key in ("hello/1", "hello/2", "welcome/stale"):
        store.set(key, "stale")

    def work(rank):
        coordinator = Coordinator(range(3), rank, store)
        coordinator.join(Retrier("test", 60))
        answers = []
        for _ in range(15):
            exchange = coordinator.exchange("test")
            for _round in range(2):
                ranks = exchange.gather(rank, int)
                answers.append(exchange.scatter([sum(ranks) + one for one in ranks], int))
        return coordinator.session, answers

    with ThreadPoolExecutor(3) as pool:
        sessions, answers = zip(*pool.map(work, range(3)), strict=True)

    assert len(set(sessions)) == 1
    assert "stale" not in sessions
    assert list(answers) == [[3] * 30, [4] * 30, [5] * 30]
    assert store.num_keys() == 3


@given(st.data(), st.lists(st.integers(1, 5), max_size=4))
def test_runs_copy_exactly_the_overlap_of_two_boxes(data, shape):
    def box():
        edges = [sorted(data.draw(st.tuples(*[st.integers(0, side)] * 2))) for side in shape]
        where = (*(slice(*pair) for pair in edges), ...)
        return Box(tuple(a for a, _ in edges), tuple(b - a for a, b in edges)), where

    (source, held), (target, wanted) = box(), box()
    whole, visible = np.arange(1, np.prod(shape) + 1).reshape(shape), np.zeros(shape)
    visible[held] = whole[held]
    flat, found, size = (
        whole[held].ravel(),
        np.zeros(target.shape).ravel(),
        data.draw(st.integers(1, 9)),
    )
    for start in range(0, flat.size, size):
        for first, at, count in Runs(source, target).within(start, min(start + size, flat.size)):
            found[at : at + count] = flat[start + first :][:count]

    assert found.tolist() == visible[wanted].ravel().tolist()


def test_store_requests_grow_linearly_with_the_ranks(tmp_path):
    few, many = (measure(ranks, tmp_path / str(ranks), saves=3) for ranks in (10, 40))

    for stage, (_, requests) in many.items():
        assert 0 < requests <= 4 * few[stage][1]
    assert many["plan one rank"][1] == few["plan one rank"][1]


PREEMPTED = """
import os, signal, sys, wdcp
with wdcp.Checkpointer(sys.argv[1], {}) as checkpoints:
    loops = [checkpoints.steps(100, every=6)]
    for step in loops[0] if "keeps" in sys.argv[2] else loops.pop():
        if step == 6:
            os.kill(os.getpid(), signal.SIGTERM)
            if "raises" in sys.argv[2]:
                raise ZeroDivisionError
            if "breaks" in sys.argv[2]:
                break
print("trained to the end")
"""


@pytest.mark.parametrize(
    ("loop", "status", "saved"),
    [
        ("goes on", 143, [6, 7]),
        ("raises", 1, [6]),
        ("breaks", 143, [6]),
        ("breaks, and keeps the iterator", 143, [6]),
    ],
)
@pytest.mark.slow
def test_sigterm_ends_a_single_process_as_interrupted(folder, loop, status, saved):
    result = subprocess.run([sys.executable, "-c", PREEMPTED, folder, loop], capture_output=True)

    assert (result.returncode, result.stdout) == (status, b"")
    assert steps(folder) == saved


def test_leaving_the_loop_on_a_signal_does_not_hide_a_failed_save(folder):
    def script():
        with wdcp.Checkpointer(folder, {}) as checkpoints:
            for step in checkpoints.steps(signals=[signal.SIGUSR2]):
                if step == 1:
                    checkpoints.wait()
                    wdcp.rollback(folder, 1)
                if step == 2:
                    signal.raise_signal(signal.SIGUSR2)
                    break

    with pytest.raises(wdcp.ConflictError, match="Step 2 was not saved"):
        script()
    assert signal.getsignal(signal.SIGUSR2) == signal.SIG_DFL
