"""Random saves, rollbacks, rivals, crashes, pins, trims and readers, against a simple model."""

import itertools
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import wdcp
from tests.helpers import assert_same
from tests.repository.runs import BareWriter, Trainer, decoded, listed, state_at
from wdcp.history import plan
from wdcp.history.changes import Trim
from wdcp.reader.checkpoint import opened
from wdcp.repository.client import Run
from wdcp.repository.interface import Selection
from wdcp.repository.url import open_repository

WRITERS = st.sampled_from([0, 0, 0, 1])
PICKS = st.integers(0, 20)


@dataclass
class Kept:
    step: int
    version: int
    loss: float
    pinned: bool
    # The count of saves at which it expires, if it was abandoned.
    expires_at: int | None = None


class Model:
    def __init__(self, window, every, best):
        self.window, self.every, self.best = window, every, best
        self.kept, self.saves = [], 0

    @property
    def live(self):
        return [one for one in self.kept if one.expires_at is None]

    def save(self, step, version, loss):
        last = self.live[-1] if self.live else Kept(-1, 0, 0, False)
        since = range(max(last.step, 0) + 1, step + 1)
        pinned = bool(self.every) and any(one % self.every == 0 for one in since)
        if last.step == step:
            self.kept.remove(last)
            pinned = last.pinned
        self.kept.append(Kept(step, version, loss, pinned))
        self.saves += 1
        self.drop()

    def drop(self):
        scored = sorted((one.loss, one.step) for one in self.live if one.loss == one.loss)
        wanted = [one.step for one in self.live[-self.window :]]
        wanted += [step for _, step in scored[: self.best]]
        self.kept = [
            one
            for one in self.kept
            if one.pinned
            or (one.expires_at is None and one.step in wanted)
            or (one.expires_at is not None and self.saves < one.expires_at)
        ]


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.stack, self.readers, self.versions = ExitStack(), [], itertools.count(1)
        self.url = self.stack.enter_context(tempfile.TemporaryDirectory())
        self.run = self.stack.enter_context(Run.open(self.url))

    def teardown(self):
        self.stack.close()

    @initialize(
        window=st.integers(1, 3),
        max_replay=st.integers(0, 3),
        every=st.sampled_from([0, 5]),
        best=st.integers(0, 2),
    )
    def start(self, window, max_replay, every, best):
        self.model, self.max_replay = Model(window, every, best), max_replay
        self.window, self.uncommitted = window, set()
        options = {"window": window, "max_replay": max_replay, "keep_older": 0}
        options |= {"keep_every": every, "keep_best": ("loss", "min", best)}
        self.writers = [self.stack.enter_context(Trainer(self.url, **options)) for _ in range(2)]
        # The writers that have seen the last save or rollback.
        self.current = {0, 1}
        self.save(0, [(1, 1.0)])

    @rule(
        who=WRITERS,
        saves=st.lists(
            st.tuples(st.integers(0, 2), st.sampled_from([0.0, 1.0, 2.0, float("nan")])),
            min_size=1,
            max_size=4,
        ),
    )
    def save(self, who, saves):
        writer = self.writers[who]
        for ahead, loss in saves:
            step, version = (writer.durable_step or 0) + ahead, next(self.versions)
            if who not in self.current:
                with pytest.raises(wdcp.ConflictError):
                    writer.store(step, version=version, loss=loss)
                return
            writer.store(step, version=version, loss=loss)
            self.model.window = self.window
            self.model.save(step, version, loss)
            self.current, self.uncommitted = {who}, set()

    @rule(who=WRITERS)
    def resume(self, who):
        newest = self.model.live[-1]
        assert self.writers[who].resume() == newest.step
        assert_same(self.writers[who].state, state_at(newest.step, newest.version))
        self.current.add(who)

    @rule(pick=PICKS, restart=st.booleans())
    def rollback(self, pick, restart):
        live = self.model.live
        wdcp.rollback(self.url, live[pick % len(live)].step)
        for one in live[pick % len(live) + 1 :]:
            one.expires_at = self.model.saves + self.model.window
        self.model.drop()
        self.current, self.uncommitted = set(), set()
        if restart:
            self.resume(0)

    @rule(pick=PICKS, pinned=st.booleans())
    def pin(self, pick, pinned):
        step = self.model.kept[pick % len(self.model.kept)].step
        self.run.pin(step, pinned=pinned)
        same = [one for one in self.model.kept if one.step == step]
        named = [one for one in self.model.live if one.step == step] or same
        for one in named[-1:] if pinned else same:
            one.pinned = pinned
        self.model.drop()

    @rule()
    def crash_before_a_commit(self):
        self.uncommitted.update(BareWriter(open_repository(self.url)).upload(0).parts)

    @rule(window=st.integers(1, 3), abandoned=st.booleans(), uncommitted=st.booleans())
    def trim(self, window, abandoned, uncommitted):
        # The writers' own window applies again at their next save.
        self.model.window = min(window, self.window)
        trim = Trim({"window": self.model.window}, abandoned, uncommitted)
        planned = self.run.sweep(dry_run=True, trim=trim)
        assert sorted(self.run.sweep(trim=trim)) == sorted(planned)
        for one in self.model.kept if abandoned else ():
            one.expires_at = one.expires_at and self.model.saves
        self.model.drop()
        if uncommitted and self.uncommitted:
            self.current, self.uncommitted = set(), set()

    @rule(pick=PICKS)
    def begin_reading(self, pick):
        one, lease = self.model.live[pick % len(self.model.live)], ExitStack()
        contents = self.stack.enter_context(lease).enter_context(
            opened(self.run, Selection(one.step))
        )
        self.readers.append((contents, lease, state_at(one.step, one.version)))

    @precondition(lambda self: self.readers)
    @rule()
    def finish_reading(self):
        contents, lease, expected = self.readers.pop(0)
        with lease:
            assert_same(decoded(contents), expected)

    @rule()
    def sweep_and_restore_everything(self):
        self.run.sweep()
        held = self.run.head().catalog
        for checkpoint, one in zip(held.checkpoints, self.model.kept, strict=True):
            with opened(self.run, Selection(id=checkpoint.id)) as contents:
                assert_same(decoded(contents), state_at(one.step, one.version))
        leased = {part for contents, *_ in self.readers for part in contents.reader.needed}
        assert listed(self.url, "parts") == {*held.parts, *leased, *self.uncommitted}

    @invariant()
    def the_run_holds_what_the_model_does(self):
        held = self.run.head().catalog
        assert [(one.step, one.pinned, one.abandoned) for one in held.checkpoints] == [
            (one.step, one.pinned, one.expires_at is not None) for one in self.model.kept
        ]
        assert max(plan.replay(held, one) for one in held.checkpoints) <= self.max_replay
        leased = {part for contents, *_ in self.readers for part in contents.reader.needed}
        assert listed(self.url, "parts") >= {*held.parts, *leased, *self.uncommitted}


TestAgainstTheModel = pytest.mark.slow(Machine.TestCase)
TestAgainstTheModel.settings = settings(max_examples=20, stateful_step_count=30)
