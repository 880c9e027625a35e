"""Reading a run that is still training."""

import errno
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import wdcp
from tests.helpers import assert_same, verified
from tests.repository.runs import Trainer, decoded, intercept, listed, resumed, state_at
from wdcp.reader.checkpoint import opened
from wdcp.repository.client import Run
from wdcp.repository.interface import Selection

OPTIONS = {"window": 2, "max_replay": 1, "keep_older": 0}


@pytest.mark.slow
def test_a_reader_never_fails_while_the_trainer_saves_every_step(anywhere):
    done, seen = threading.Event(), set()

    def save_every_step(trainer):
        for step in itertools.count(2):
            if done.is_set():
                return
            trainer.store(step)

    with Trainer(anywhere.url, **OPTIONS) as trainer, ThreadPoolExecutor(1) as pool:
        trainer.store(1)
        training = pool.submit(save_every_step, trainer)
        try:
            while len(seen) < 10 and not training.done():
                loaded = wdcp.load(anywhere.url)
                assert_same(loaded, state_at(*loaded["label"]))
                assert resumed(anywhere.url) >= loaded["label"]
                assert not verified(anywhere.url).damaged
                seen.add(loaded["label"])
        finally:
            done.set()
        training.result()
    assert not listed(anywhere.files, "leases")


class Overtaking:
    """Makes the trainer save past its whole window just before one of the reader's store calls."""

    def __init__(self, trainer, at, *, can_lease):
        self.fired, self._trainer, self._at, self._can_lease = False, trainer, at, can_lease
        self._calls = itertools.count()

    def __call__(self, name, path, proceed):
        if next(self._calls) == self._at:
            self.fired, step = True, self._trainer.durable_step
            self._trainer.store(*range(step + 1, step + 5))
        if name == "create" and not self._can_lease:
            raise OSError(errno.EROFS, "Read-only file system")
        return proceed()


def overtaken_at_each_call(folder, read, *, can_lease):
    outcomes = []
    with Trainer(folder, **OPTIONS) as trainer:
        trainer.store(1, 2, 3, 4)
        for at in itertools.count():
            hook = Overtaking(trainer, at, can_lease=can_lease)
            with pytest.MonkeyPatch.context() as patch:
                intercept(patch, hook)
                try:
                    outcomes.append(read(folder))
                except wdcp.ExpiredError:
                    outcomes.append("expired")
            if not hook.fired:
                break
    assert len(outcomes) > 4
    return set(outcomes)


def load(folder):
    loaded = wdcp.load(folder)
    assert_same(loaded, state_at(*loaded["label"]))
    return "right"


def resume(folder):
    return resumed(folder) and "right"


def verify(folder):
    return "damaged" if verified(folder).damaged else "right"


@pytest.fixture
def nothing_is_small(monkeypatch):
    """Read even these tiny runs under a lease and in ranges, as large ones are."""
    monkeypatch.setattr("wdcp.reader.parts._SMALL_BYTES", 0)


@pytest.mark.parametrize("read", [load, resume])
def test_a_small_read_that_is_overtaken_without_a_lease_starts_again(folder, read, caplog):
    assert overtaken_at_each_call(folder, read, can_lease=True) == {"right"}
    assert "damaged" not in caplog.text


@pytest.mark.usefixtures("nothing_is_small")
@pytest.mark.parametrize("read", [load, resume, verify])
def test_a_reader_with_a_lease_can_be_overtaken_at_any_call(folder, read):
    assert overtaken_at_each_call(folder, read, can_lease=True) == {"right"}


@pytest.mark.usefixtures("nothing_is_small")
@pytest.mark.parametrize(
    ("read", "outcomes"), [(load, {"right", "expired"}), (resume, {"right"}), (verify, {"right"})]
)
def test_a_checkpoint_dropped_under_a_reader_with_no_lease_is_expired_and_not_damaged(
    folder, caplog, read, outcomes
):
    assert overtaken_at_each_call(folder, read, can_lease=False) == outcomes
    assert "damaged" not in caplog.text


@pytest.mark.parametrize("renewal_fails", [False, True])
def test_a_long_read_stays_under_a_lease(folder, monkeypatch, renewal_fails):
    leases = []

    def hook(name, path, proceed):
        if name == "create":
            leases.append(path)
            if renewal_fails and len(leases) > 1:
                raise OSError(errno.EIO, "injected")
        return proceed()

    monkeypatch.setattr("wdcp.reader.leases.LEASE_SECONDS", 0)  # Renewal is always due.
    with Trainer(folder, **OPTIONS) as trainer:
        trainer.store(1, 2, 3, 4)
        intercept(monkeypatch, hook)
        with Run.open(folder) as run, opened(run, Selection()) as reader:
            trainer.store(5, 6, 7, 8)
            assert_same(decoded(reader), state_at(4))
            assert len(leases) > 1
            assert len(listed(folder, "leases")) == 1
    assert not listed(folder, "leases")
