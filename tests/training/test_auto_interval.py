"""How `every="auto"` follows a store whose speed changes."""

from unittest import mock

import pytest

import wdcp
from tests.helpers import steps
from wdcp.training.save.writer import Writer
from wdcp.training.stats import StatsRecorder


def simulate(store_seconds, total):
    """Return the gaps between saves and the loop's wait, for steps that take one second."""
    clock, part = mock.Mock(now=0.0), mock.Mock(state_bytes=1, size=1)
    stats = StatsRecorder(lambda: clock.now)
    gaps, in_flight, done_at = [], None, 0.0
    while sum(gaps) < total:
        gaps.append(gap := stats.interval(0.05))
        for _ in range(gap):
            clock.now += 1
            stats.end_step()
        waited = max(done_at - clock.now, 0)
        clock.now += waited
        if in_flight:
            stats.record_stored(part, 1, *in_flight, None)
        stats.record_stall(waited=waited, copied=0)
        in_flight = store_seconds(len(gaps), gap), gap
        done_at = clock.now + in_flight[0]
    return gaps, clock.now - sum(gaps)


@pytest.mark.parametrize("apart", [0.5, 1.8])
def test_auto_returns_to_every_step_after_one_slow_save(apart):
    gaps, _ = simulate(lambda save, gap: 60 if save == 20 else 0.5 if gap == 1 else apart, 400)

    assert max(gaps) > 1
    assert set(gaps[-200:]) == {1}


@pytest.mark.parametrize("seconds", [1.5, 4, 30])
def test_trials_on_a_store_that_stays_slow_cost_little(seconds):
    gaps, waited = simulate(lambda *_: seconds, 20_000)

    assert 1 in gaps[20:]
    assert waited / sum(gaps) < 1.25 * 0.05


def test_a_real_loop_saves_every_step_again(folder, monkeypatch):
    clock, write = mock.Mock(now=0.0), Writer.write
    delays = [0] * 5 + [9]

    def slow_once(*arguments):
        clock.now += delays.pop(0) if delays else 0
        return write(*arguments)

    monkeypatch.setattr(Writer, "write", slow_once)
    with wdcp.Checkpointer(folder, {}, window=100) as checkpoints:
        checkpoints._stats.clock = lambda: clock.now
        for _ in checkpoints.steps(60, "auto"):
            checkpoints.wait()
            checkpoints._stats.start_step()
            clock.now += 1

    assert len(steps(folder)) < 50
    assert steps(folder)[-10:] == list(range(51, 61))
