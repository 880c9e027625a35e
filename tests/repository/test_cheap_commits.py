"""What a commit saves by remembering, and that it stays safe when its memory is stale."""

import errno
import math
import os
import threading
import uuid
from collections import Counter
from contextlib import closing

import fsspec
import pytest

from benchmarks.slow_link import SlowLink
from tests.helpers import catalog, files, steps
from tests.repository.runs import BareWriter, Intercepted, Trainer, assert_restores, listed
from wdcp.errors import BaseRequiredError, ConflictError, UnavailableError
from wdcp.format.catalog import Checkpoint, Position
from wdcp.format.names import SaveId, commit_name
from wdcp.history.changes import Forward, Pin, Rollback
from wdcp.repository import collector, commit_log
from wdcp.repository.store_backed import StoreBackedRepository
from wdcp.repository.stores import open_store
from wdcp.repository.url import open_repository

BARE = {"window": 1, "keep_older": 0}


@pytest.fixture(autouse=True)
def no_clock(monkeypatch):
    """Let a commit stay recent, and garbage wait for `close`, however slow the machine is."""
    monkeypatch.setattr(commit_log, "RECENT_SECONDS", math.inf)
    monkeypatch.setattr(collector, "BATCH_SECONDS", math.inf)
    monkeypatch.setattr(collector, "_FINISH_SECONDS", 60)


@pytest.fixture
def remote():
    """A run on a store that is treated as remote."""
    return f"memory://{uuid.uuid4().hex}"


class Watched(StoreBackedRepository):
    """Records its store calls by name and folder. `hook` can stand in for any of them."""

    def __init__(self, url):
        self.calls, self.hook = [], lambda name, path, proceed: proceed()
        super().__init__(Intercepted(open_store(str(url)), self._record))

    def _record(self, name, path, proceed):
        self.calls.append(f"{name} {path.partition('/')[0]}" if isinstance(path, str) else name)
        return self.hook(name, path, proceed)


@pytest.fixture
def watched(remote):
    with closing(Watched(remote)) as repository:
        yield repository


def started(repository, **settings):
    """Return a writer that has saved steps 1 and 2, and so makes no more first-time requests."""
    writer = BareWriter(repository, **settings)
    writer.save(1)
    writer.save(2)
    repository.calls.clear()
    return writer


def delete_run(url):
    filesystem, prefix = fsspec.url_to_fs(url)
    filesystem.rm(prefix, recursive=True)


def test_a_save_to_s3_takes_three_requests_and_a_batch_of_garbage_five_more(bucket):
    url = f"{bucket}/{uuid.uuid4().hex}"
    with SlowLink(os.environ["AWS_ENDPOINT_URL"], rate=1e9, round_trip=0) as link:
        options = {"endpoint_url": f"http://{link.address}"}
        with Trainer(url, storage_options=options, window=2, keep_older=0) as trainer:
            trainer.store(1, 2)
            link.requests.clear()
            trainer.store(*range(3, 21))
            during = Counter(link.requests)
        assert link.requests - during == {"LIST": 4, "POST": 1}

    # The one base among them also reads the stored chunks that it reuses.
    assert during.pop("GET", 0) <= 4
    assert during == {"PUT": 2 * 18, "LIST": 18}
    assert listed(url, "parts") == set(catalog(url).parts)
    assert len(listed(url, "commits")) == 3
    assert_restores(url, 19, 20)


def test_a_remote_save_writes_twice_and_lists_once_and_returns_what_a_reader_sees(remote, watched):
    committed = watched.commit(started(watched).upload(3))
    assert watched.calls == ["stream parts", "create commits", "names commits"]
    assert committed == catalog(remote)


def test_a_forward_is_as_cheap_as_a_save(remote, watched):
    writer, before = started(watched), catalog(remote)
    first = writer.upload(3, parent=before.newest.parts[0])
    second = writer.upload(4, parent=first.parts[0])
    added = tuple(Checkpoint(one.step, one.step, 0.0, one.parts) for one in (first, second))
    watched.calls.clear()
    change = Forward(before.position, Position(4, second.id), added, first.parts + second.parts)

    assert watched.commit(change) == catalog(remote)
    assert watched.calls == ["create commits", "names commits"]
    assert steps(remote) == [1, 2, 3, 4]


def test_a_summary_that_is_longer_than_the_remembered_tail_is_read(watched, monkeypatch):
    monkeypatch.setattr("wdcp.repository.store_backed._TAIL_BYTES", 8)
    started(watched).save(3)
    assert "read parts" in watched.calls


def test_a_recent_head_is_only_listed_again(remote, watched, monkeypatch):
    with closing(open_repository(remote)) as other:
        writer = BareWriter(other)
        writer.save(1)
        assert watched.head() == watched.head()
        assert Counter(watched.calls)["read commits"] == 1
        writer.save(2)
    assert watched.head().catalog.newest.step == 2

    monkeypatch.setattr(commit_log, "RECENT_SECONDS", 0)
    watched.calls.clear()
    watched.head()
    assert watched.calls == ["names commits", "read commits"]


@pytest.mark.parametrize("pins", [1, 5], ids=["its number is taken", "its number is free again"])
def test_a_save_on_a_stale_head_keeps_what_others_have_committed(remote, watched, pins):
    writer = started(watched)
    for count in range(1, pins + 1):
        open_repository(remote).commit(Pin(1, bool(count % 2)))
    assert (commit_name(3) in listed(remote, "commits")) == (pins == 1)
    writer.save(3)
    assert [one.pinned for one in catalog(remote).timeline] == [True, False, False]


def test_a_stale_head_neither_admits_a_fenced_writer_nor_refuses_a_rightful_one(remote, watched):
    fenced = started(watched)
    with closing(open_repository(remote)) as other:
        other.commit(Rollback(SaveId(0, "c" * 16, 0), 1))
        rightful = BareWriter(other).upload(2)
        watched.commit(rightful)
        other.commit(Rollback(SaveId(0, "d" * 16, 0), 1))
    with pytest.raises(ConflictError):
        fenced.save(3)
    assert steps(remote) == [1]


def test_a_save_whose_reply_was_lost_is_committed_once(remote, watched):
    def lose_the_reply(name, path, proceed):
        watched.hook = working
        proceed()
        raise OSError(errno.ECONNRESET, "injected")

    save = started(watched).upload(3)
    working, watched.hook = watched.hook, lose_the_reply
    with pytest.raises(UnavailableError, match="injected"):
        watched.commit(save)
    assert watched.commit(save).number == 3
    assert steps(remote) == [1, 2, 3]


def test_no_head_is_presumed_on_a_store_that_ignores_conditional_writes(remote, watched):
    def overwrite(name, path, proceed):
        if name == "create":
            open_store(remote).delete(path)
        return proceed()

    watched.hook = overwrite
    writer = started(watched)
    open_repository(remote).commit(Pin(1, True))
    writer.save(3)
    assert [one.pinned for one in catalog(remote).timeline] == [True, False, False]


def test_a_writer_whose_run_was_deleted_leaves_no_commit(remote, watched):
    writer = started(watched)
    parent = catalog(remote).newest.parts[0]
    delete_run(remote)
    with pytest.raises(BaseRequiredError):
        writer.save(3, parent=parent)
    assert "create commits" in watched.calls
    assert listed(remote, "commits") == set()


def test_late_deletion_spares_a_run_that_was_deleted_and_started_again(remote, watched):
    writer = started(watched, **BARE)
    for step in range(3, 7):
        writer.save(step)
    delete_run(remote)
    with closing(open_repository(remote)) as other:
        BareWriter(other).save(1)
    before = files(remote)
    watched.close()
    assert files(remote) == before


def test_late_deletion_is_one_batch_and_spares_what_is_leased(remote, watched):
    writer = started(watched, **BARE)
    leased = writer.save(3)
    open_repository(remote).lease([leased])
    newest = writer.save(4)
    assert len(listed(remote, "parts")) == 4
    watched.close()
    assert listed(remote, "parts") == {leased, newest}
    assert watched.calls.count("delete_many") == 1


def test_garbage_goes_without_a_close_and_a_hung_deletion_holds_up_nothing(
    remote, watched, monkeypatch
):
    def hang(name, path, proceed):
        if name == "delete_many":
            deleting.set()
            go_on.wait()
        return proceed()

    monkeypatch.setattr(collector, "BATCH_SECONDS", 0)
    deleting, go_on, watched.hook = threading.Event(), threading.Event(), hang
    writer = started(watched, **BARE)
    try:
        assert deleting.wait(60)
        newest = writer.save(3)
        with monkeypatch.context() as patch:
            patch.setattr(collector, "_FINISH_SECONDS", 0.01)
            watched.close()
    finally:
        go_on.set()
    watched.close()
    assert listed(remote, "parts") == {newest}


def test_a_failed_deletion_is_logged_and_tried_again(remote, watched, caplog):
    def fail(name, path, proceed):
        if name == "delete_many" and not caplog.text:
            raise OSError(errno.EIO, "injected")
        return proceed()

    watched.hook = fail
    writer = started(watched, **BARE)
    watched.close()
    assert "not cleaned up" in caplog.text
    newest = writer.save(3)
    watched.close()
    assert listed(remote, "parts") == {newest}


def test_a_save_in_a_large_run_seldom_lists_and_parses_nothing(folder, monkeypatch):
    monkeypatch.setattr(collector, "_CHECKPOINTS_PER_SKIPPED_LISTING", 1)
    monkeypatch.setattr(commit_log, "read_catalog", None)
    repository = Watched(folder)
    writer = started(repository, window=3, keep_older=0)
    stray = writer.upload(3).parts[0]
    for step in range(3, 11):
        held = repository.commit(writer.upload(step))
        assert listed(folder, "parts") - {stray} == set(held.parts)

    assert repository.calls.count("names parts") == 2
    assert stray not in listed(folder, "parts")
