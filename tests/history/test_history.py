"""The rules for commits, retention and garbage, tested without any store."""

import itertools
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from wdcp.errors import MissingStepError, UsageError
from wdcp.format.catalog import Catalog, PartEntry
from wdcp.format.names import SaveId, part_name
from wdcp.history import changes, garbage, plan
from wdcp.history.changes import Pin, Rollback, Save
from wdcp.history.retention import is_milestone

A, B = "a" * 16, "b" * 16
NAN, INF = math.nan, math.inf


class Simulated:
    def __init__(self, **settings):
        self.catalog, self._settings = Catalog(), {"keep_older": 0, **settings}
        self._serials = itertools.count(1)

    def save(self, *steps, sources=(), **metrics):
        for step in steps:
            held, serial = self.catalog, next(self._serials)
            last, parent = held.timeline[-1] if held.timeline else None, None
            if (
                last
                and plan.replay(held, last) < held.settings.max_replay
                and not is_milestone(step, last.step, held.settings.keep_every)
            ):
                parent = last.parts[0]
            save = SaveId(held.epoch, A, serial)
            parts = (part_name(save, 0, 0),)
            change = Save(save, step, parts, last.id if last else 0, metrics, self._settings)
            entry = PartEntry(1, bytes(16), 1, parent, sources)
            self.catalog = changes.save(held, held.number + 1, change, [entry], 0.0)
        return self

    def rollback(self, step):
        change = Rollback(SaveId(0, f"{next(self._serials):016x}", 0), step)
        self.catalog = changes.rollback(self.catalog, self.catalog.number + 1, change)

    def pin(self, step, pinned=True):
        self.catalog = changes.pin(self.catalog, self.catalog.number + 1, Pin(step, pinned))

    @property
    def steps(self):
        return [ckpt.step for ckpt in self.catalog.timeline]

    @property
    def abandoned(self):
        return [ckpt.step for ckpt in self.catalog.checkpoints if ckpt.abandoned]


@pytest.mark.parametrize(
    ("settings", "saved", "kept", "parts"),
    [
        ({"window": 3, "max_replay": 0}, range(1, 11), [8, 9, 10], 3),
        ({"window": 3, "max_replay": 3}, range(1, 11), [8, 9, 10], 6),
        ({"window": 1, "max_replay": 3}, range(1, 10), [9], 1),
        ({"window": 9, "max_replay": 0}, [0, 5, 70], [0, 5, 70], 3),
        ({"window": 2, "max_replay": 0}, [1, 2, 2, 2], [1, 2], 2),
        ({"window": 1, "max_replay": 3, "keep_older": 9}, range(1, 11), [1, 5, 9, 10], 4),
        ({"window": 1, "keep_every": 4}, range(11), [4, 8, 10], 4),
        ({"window": 1, "keep_every": 10}, range(3, 27, 3), [12, 21, 24], 3),
        ({"window": 1, "keep_every": 10, "max_replay": 0}, [20, 21], [20, 21], 2),
        ({"window": 1, "keep_every": 10, "max_replay": 0}, [25, 26], [26], 1),
        ({"window": 1, "keep_every": 2, "max_replay": 0}, [1, 2, 2, 3], [2, 3], 2),
    ],
)
def test_the_settings_decide_which_steps_and_how_many_parts_stay(settings, saved, kept, parts):
    run = Simulated(**settings).save(*saved)
    assert (run.steps, len(run.catalog.parts)) == (kept, parts)


def test_older_bases_lie_ever_further_apart_at_every_age_of_a_long_run():
    run = Simulated(window=4, max_replay=4, keep_older=6)
    for step in range(1, 5001):
        run.save(step)
        if step >= 200:
            ages = [step - value for value in reversed(run.steps[:-3])]
            assert len(ages) == 7
            assert ages[-1] >= step / 6
            # Evenly spaced ones would leave a first gap of hundreds of times its age.
            assert max(older / newer for newer, older in itertools.pairwise(ages)) < 10


@pytest.mark.parametrize(
    ("rule", "losses", "kept"),
    [
        (("loss", "min", 1), [1, 2, 3, 4], [0, 3]),
        (("loss", "max", 2), [5, 9, 7, 1], [1, 2, 3]),
        (("loss", "min", 1), [2, 1, 1, 3], [1, 3]),
        (("loss", "max", 1), [1, 2, 2, 0], [1, 3]),
        (("loss", "min", 1), [NAN, 2, NAN, 3], [1, 3]),
        (("loss", "max", 2), [NAN, 2, NAN, NAN], [1, 3]),
        (("loss", "min", 1), [INF, -INF, 0, 0], [1, 3]),
        (("loss", "min", 0), [1, 2, 3, 4], [3]),
        (("other", "min", 2), [1, 2, 3, 4], [3]),
    ],
)
def test_the_best_stay_and_nan_is_never_among_them(rule, losses, kept):
    run = Simulated(window=1, keep_best=rule)
    for step, loss in enumerate(losses):
        run.save(step, loss=float(loss))
    assert run.steps == kept


def test_abandoned_steps_stay_until_the_window_has_moved_on():
    run = Simulated(window=3).save(1, 2, 3)
    run.rollback(1)
    assert (run.steps, run.abandoned) == ([1], [2, 3])
    assert plan.find(run.catalog).step == 1
    run.save(2, 3)
    assert (run.steps, run.abandoned) == ([1, 2, 3], [2, 3])
    assert not plan.find(run.catalog, 3).abandoned
    assert run.save(4).abandoned == []


def test_an_abandoned_step_is_neither_the_best_nor_the_newest_again():
    run = Simulated(window=2, keep_best=("loss", "min", 1)).save(1, loss=2.0).save(2, loss=1.0)
    run.rollback(1)
    with pytest.raises(MissingStepError, match="abandoned"):
        run.rollback(2)
    run.save(5, 6, 7, loss=3.0)
    assert (run.steps, run.abandoned) == ([1, 6, 7], [])


def test_only_unpin_releases_a_milestone_even_an_abandoned_one():
    run = Simulated(window=2, keep_every=10).save(9, 10)
    run.rollback(9)
    run.save(10, 11, 12, 13)
    assert (run.steps, run.abandoned) == ([10, 12, 13], [10])
    run.pin(10, pinned=False)
    assert (run.steps, run.abandoned) == ([12, 13], [])


def test_a_part_that_is_only_pointed_into_does_not_keep_its_own_chain():
    run = Simulated(window=1, max_replay=1).save(1, 2)
    delta = run.catalog.timeline[-1].parts[0]
    run.save(3, sources=(delta,))
    assert set(run.catalog.parts) == {delta, *run.catalog.timeline[-1].parts}


@given(
    settings=st.fixed_dictionaries(
        {
            "window": st.integers(1, 3),
            "max_replay": st.integers(0, 3),
            "keep_older": st.integers(0, 2),
        }
    ),
    # How far each save goes ahead, which stored part it reuses, and what follows it.
    saves=st.lists(
        st.tuples(st.integers(0, 2), st.integers(0, 8), st.sampled_from("---pr")),
        min_size=10,
        max_size=30,
    ),
)
def test_a_save_leaves_exactly_the_parts_that_the_checkpoints_need(settings, saves):
    run = Simulated(**settings).save(1)
    for ahead, source, then in saves:
        before, newest = run.catalog, run.catalog.newest
        available = plan.needed_parts(before, [newest])
        sources = [part for part in before.parts if part in available][source : source + 1]
        held = run.save(newest.step + ahead, sources=tuple(sources)).catalog

        chained = plan.chained_parts(held, held.checkpoints)
        assert held.parts.keys() == plan.needed_parts(held, held.checkpoints)
        for name, entry in held.parts.items():
            if name in chained:
                assert entry == before.parts.get(name, entry)
            else:
                assert (entry.parent, entry.sources) == (None, ())
        if then == "p":
            run.pin(run.steps[-1])
        elif then == "r":
            run.rollback(run.steps[source % len(run.steps)])


def test_a_step_cannot_go_back_without_a_rollback():
    with pytest.raises(UsageError, match="wdcp rollback"):
        Simulated().save(5, 4)


HELD = Catalog(9, 8, SaveId(2, A, 5), parts={f"2-{A}-5-r0-a1.part": PartEntry(1, bytes(16), 1)})


@pytest.mark.parametrize(
    ("file", "goes"),
    [
        pytest.param(f"2-{A}-5-r0-a1.part", False, id="needed"),
        pytest.param(f"2-{A}-5-r0-a0.part", True, id="an earlier attempt"),
        pytest.param(f"2-{A}-5-r0-a1.part.{B}.tmp", True, id="its temporary name"),
        pytest.param(f"2-{A}-4-r0-a0.part", True, id="dropped"),
        pytest.param(f"2-{A}-6-r0-a0.part", False, id="the next save"),
        pytest.param(f"2-{A}-6-r0-a0.part.{B}.tmp", False, id="the next save in flight"),
        pytest.param(f"8-{B}-1-r0-a0.part", False, id="a writer that has just resumed"),
        pytest.param(f"11-{B}-1-r0-a0.part", False, id="a writer ahead of this catalog"),
        pytest.param(f"7-{B}-1-r0-a0.part", True, id="a writer that has lost"),
        pytest.param(f"2-{A}-4-r0-a0.part.bak", False, id="someone's copy"),
        pytest.param("model.part", False, id="foreign"),
    ],
)
def test_a_part_is_garbage_only_once_it_can_never_be_committed(file, goes):
    assert garbage.part_is_garbage(file, HELD) == goes


@pytest.mark.parametrize(
    ("file", "goes"),
    [
        ("000000000006.commit", True),
        ("000000000007.commit", False),
        ("000000000010.commit", False),
        (f"000000000009.commit.{A}.tmp", True),
        (f"000000000010.commit.{A}.tmp", False),
        ("6.commit", False),
    ],
)
def test_the_newest_three_commits_stay(file, goes):
    assert garbage.commit_is_garbage(file, HELD) == goes


@pytest.mark.parametrize(
    ("file", "goes"),
    [
        (f"99-{A}.lease", True),
        (f"99-{A}.lease.{B}.tmp", True),
        (f"101-{A}.lease", False),
        ("99.lease", False),
    ],
)
def test_a_lease_goes_once_it_has_expired(file, goes):
    assert garbage.lease_is_garbage(file, now=100) == goes
