"""Each storage call of a few saves fails in turn."""

import errno
import itertools
import os
import shutil
from contextlib import suppress

import pytest

import wdcp
from tests.helpers import catalog, files, steps, verified
from tests.repository.runs import BareWriter, Trainer, assert_restores, intercept, resumed, train
from wdcp.history.changes import Trim
from wdcp.repository.client import Run
from wdcp.repository.url import open_repository

OPTIONS = {"window": 1, "max_replay": 1, "keep_older": 0}
# A base, a delta, a base that points into the first, and one that frees a commit.
STEPS = (1, 2, 3, 4)
KINDS = {"error": errno.EIO, "full disk": errno.ENOSPC, "lost reply": errno.ECONNRESET}


@pytest.fixture(autouse=True)
def quick_fsync(monkeypatch):
    """Skip the wait for the disk. No power is cut here, and an fsync can still be made to fail."""
    monkeypatch.setattr(os, "fsync", lambda _: None)


class Fault:
    """Fails one call, by its number."""

    def __init__(self, kind, at):
        self.fired, self._kind, self._at, self._calls = None, kind, at, itertools.count()

    def __call__(self, name, path, proceed):
        writes = name in ("create", "stream", "fsync", "link", "mkdir")
        if (self._kind == "full disk" and not writes) or next(self._calls) != self._at:
            return proceed()
        self.fired = name
        if self._kind == "lost reply":
            proceed()
        raise OSError(KINDS[self._kind], os.strerror(KINDS[self._kind]))


def in_the_store(patch, fault):
    intercept(patch, fault)


def in_the_system(patch, fault):
    def failing(name, call):
        return lambda *given, **options: fault(name, given[0], lambda: call(*given, **options))

    for name in ("fsync", "link", "unlink"):
        patch.setattr(os, name, failing(name, getattr(os, name)))


def each_fault(tmp_path, kind, inject, script):
    """Run a script with a fault at each call in turn, and yield what each run leaves."""
    for at in itertools.count():
        folder, fault = tmp_path / str(at), Fault(kind, at)
        with pytest.MonkeyPatch.context() as patch:
            inject(patch, fault)
            result = script(folder)
        if not fault.fired:
            return
        yield folder, fault.fired, result


def assert_training_goes_on_and_leaves_no_garbage(folder):
    train(folder, [9], **OPTIONS)
    held = catalog(folder)
    needed = {"wdcp-run", *(f"parts/{part}" for part in held.parts)}
    commits = {f"commits/{number:012}.commit" for number in range(held.number - 2, held.number + 1)}
    assert {path for path in files(folder) if not path.startswith("wdcp-run.")} == needed | commits
    assert_restores(folder, 9)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_a_passing_failure_of_any_call_costs_no_save(tmp_path, kind):
    def script(folder):
        with Trainer(folder, **OPTIONS) as trainer:
            trainer.store(*STEPS)

    fired = set()
    for folder, call, _ in each_fault(tmp_path, kind, in_the_store, script):
        fired.add(call)
        assert (steps(folder), catalog(folder).number) == ([4], 4)
        assert_restores(folder, 4)
    assert fired >= {"create", "stream"}
    assert kind == "full disk" or fired >= {"names", "read", "size", "delete_many"}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("inject", [in_the_store, in_the_system])
@pytest.mark.slow
def test_a_lasting_failure_of_any_call_is_told_and_spoils_nothing(
    tmp_path, no_retries, kind, inject
):
    def script(folder):
        with Trainer(folder, **OPTIONS) as trainer:
            for step in STEPS:
                before = trainer.durable_step
                try:
                    trainer.store(step)
                except wdcp.UnavailableError as error:
                    problems.append(str(error))
                    assert trainer.durable_step == before
                    assert resumed(folder)[0] in (before or 0, step)
            return trainer.durable_step

    problems = []
    for folder, _, durable in each_fault(tmp_path, kind, inject, script):
        assert 3 <= durable <= resumed(folder)[0]
        assert not verified(folder).damaged
        assert_training_goes_on_and_leaves_no_garbage(folder)
    assert len(problems) >= 2 * len(STEPS)
    assert all(os.strerror(KINDS[kind]) in problem for problem in problems)
    assert all(("is full" in problem) == (kind == "full disk") for problem in problems)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("change", ["trim", "claim", "claim of a new run"])
@pytest.mark.slow
def test_a_failure_of_any_call_while_making_room_spoils_nothing(tmp_path, no_retries, kind, change):
    def script(folder):
        shutil.copytree(tmp_path / "before", folder)
        with suppress(wdcp.UnavailableError), Run.open(folder) as run:
            if change == "trim":
                run.sweep(trim=Trim({"window": 1, "keep_older": 0}, drop_uncommitted=True))
            else:
                train(folder, [3], **OPTIONS)

    saved = () if change == "claim of a new run" else (1, 2)
    train(tmp_path / "before", saved, max_replay=0)
    BareWriter(open_repository(tmp_path / "before")).upload(3)
    fired = set()
    for folder, call, _ in each_fault(tmp_path, kind, in_the_store, script):
        fired.add(call)
        assert resumed(folder)[0] in (len(saved), 3)
        shutil.rmtree(folder / "leases", ignore_errors=True)  # One that was not released expires.
        train(folder, [9], **OPTIONS)
        assert set(os.listdir(folder / "parts")) == set(catalog(folder).parts)
    assert "create" in fired


def test_a_passing_failure_of_any_read_is_not_damage(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("wdcp.reader.parts._SMALL_BYTES", 0)  # A small read takes no lease.
    train(tmp_path / "run", STEPS, **OPTIONS)
    runs = each_fault(tmp_path, "error", in_the_store, lambda _: resumed(tmp_path / "run"))
    outcomes = {(call, result) for _, call, result in runs}

    assert outcomes == {(call, (4, 0)) for call in ("names", "sync", "read", "create", "delete")}
    assert "damaged" not in caplog.text


@pytest.mark.parametrize("failing", ["names", "read"])
def test_a_store_that_cannot_be_read_is_neither_new_nor_damaged(
    folder, monkeypatch, no_retries, failing
):
    def hook(name, path, proceed):
        if name == failing and (name == "names" or path.startswith("parts/")):
            raise OSError(errno.EIO, "injected")
        return proceed()

    train(folder, [1, 2])
    intercept(monkeypatch, hook)
    for read in (resumed, wdcp.load, verified):
        with pytest.raises(wdcp.UnavailableError, match="injected"):
            read(folder)
