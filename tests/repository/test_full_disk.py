"""The ways out of a full disk: gc, tighter settings, and cleaning up after crashes."""

import errno
import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import wdcp
from benchmarks.servers import Server
from tests.cli.helpers import printed
from tests.helpers import ROOT, catalog, files, steps, verified
from tests.repository.runs import (
    BareWriter,
    Intercepted,
    Trainer,
    assert_restores,
    intercept,
    listed,
    resumed,
    train,
)
from wdcp.format.catalog import Catalog
from wdcp.format.names import commit_name
from wdcp.format.records import unseal
from wdcp.history.changes import Trim
from wdcp.repository.client import Run
from wdcp.repository.grpc import wire
from wdcp.repository.grpc.stubs import checkpoints_pb2 as pb
from wdcp.repository.store_backed import StoreBackedRepository
from wdcp.repository.stores import open_store
from wdcp.repository.stores.local import LocalStore
from wdcp.repository.url import open_repository

TIGHT = ("--window", 1, "--keep-older", 0)


def gc(url, *flags):
    return json.loads(printed("gc", url, "--json", *flags))


def crash(place, *, finished):
    """Leave what a writer leaves if it dies during its upload, or before its commit."""
    with closing(open_repository(place.url)) as repository:
        path = Path(place.files, "parts", *BareWriter(repository).upload(9).parts)
    if not finished:
        path = path.rename(f"{path}.{'0' * 16}.tmp")
    return f"parts/{path.name}"


def fail_first_save(url, **options):
    """Make a first save that fails as its upload begins."""

    def die(*_, **__):
        raise wdcp.StorageError("injected")

    with pytest.MonkeyPatch.context() as patch, Trainer(url, **options) as trainer:
        patch.setattr(Run, "upload", die)
        step = trainer.resume()
        with pytest.raises(wdcp.StorageError, match="injected"):
            trainer.store(step + 1)


def test_gc_tightens_retention_under_a_running_trainer_as_its_dry_run_says(on_disk):
    with Trainer(on_disk.url, max_replay=1) as trainer:
        trainer.store(1, 2, 3, 4, 5, 6)
        before = files(on_disk.files)
        planned = gc(on_disk.url, *TIGHT, "--dry-run")
        assert files(on_disk.files) == before
        assert gc(on_disk.url, *TIGHT) == planned | {"dry_run": False}
        assert before.keys() - files(on_disk.files).keys() == set(planned["files"])
        assert (planned["dropped"], steps(on_disk.url)) == ([1, 2, 3, 4, 5], [6])
        assert printed("gc", on_disk.url, *TIGHT) == "Nothing to delete.\n"
        trainer.store(7, 8)
    assert steps(on_disk.url) == [8]
    assert_restores(on_disk.url, 8)


def test_gc_drops_abandoned_steps_unless_they_are_pinned(on_disk):
    train(on_disk.url, [1, 2, 3, 4], max_replay=0, keep_every=3)
    wdcp.rollback(on_disk.url, 1)
    assert "Dropped steps 2, 4." in printed("gc", on_disk.url, "--drop-abandoned")
    assert [one.step for one in catalog(on_disk.url).checkpoints] == [1, 3]
    assert len(listed(on_disk.files, "parts")) == 2


def test_gc_keeps_the_last_finite_step(on_disk):
    with closing(open_repository(on_disk.url)) as repository:
        writer = BareWriter(repository)
        for step, names in enumerate([(), (), ("w",), ("w",)], 1):
            repository.commit(replace(writer.upload(step), non_finite=names))
    gc(on_disk.url, *TIGHT)
    assert steps(on_disk.url) == [2, 4]


def test_a_server_that_ignores_a_trim_is_noticed():
    replies = [pb.SweepReply(path="parts/a")]
    assert wire.paths_from_replies(replies, None) == ["parts/a"]
    with pytest.raises(wdcp.VersionError, match="too old"):
        wire.paths_from_replies(replies, Trim({"window": 1}))


def test_tighter_settings_apply_before_the_first_upload(on_disk):
    train(on_disk.url, [1, 2, 3], max_replay=0)
    assert resumed(on_disk.url, window=1, keep_older=0) == (3, 0)
    fail_first_save(on_disk.url, window=5)
    assert catalog(on_disk.url).number == 3

    fail_first_save(on_disk.url, window=1, keep_older=0)
    assert steps(on_disk.url) == [3]
    assert listed(on_disk.files, "parts") == set(catalog(on_disk.url).parts)


def test_tighter_settings_apply_even_if_the_very_first_save_was_refused(folder, monkeypatch):
    train(folder, [1, 2, 3], max_replay=0)
    state, upload, held = {}, Run.upload, []
    monkeypatch.setattr(
        Run, "upload", lambda *a, **k: held.append(steps(folder)) or upload(*a, **k)
    )
    with wdcp.Checkpointer(folder, state, window=1, keep_older=0) as checkpoints:
        checkpoints.resume()
        state["bad"] = object()
        with pytest.raises(wdcp.UnstorableError):
            checkpoints.save(4)
        del state["bad"]
        checkpoints.save(4)

    assert held[0] == [3]


def test_tighter_settings_keep_the_step_that_a_resume_fell_back_to(folder):
    train(folder, [1, 2, 3, 4], max_replay=0)
    (folder / "parts" / catalog(folder).timeline[-1].parts[0]).write_bytes(b"rot")
    fail_first_save(folder, window=1, keep_older=0)
    assert steps(folder) == [3]


def test_a_writer_that_is_fenced_out_changes_nothing(on_disk):
    train(on_disk.url, [1, 2], max_replay=0)
    with Trainer(on_disk.url, window=1, keep_older=0) as late:
        late.resume()
        train(on_disk.url, [3])
        crash(on_disk, finished=False)
        before = files(on_disk.files)
        with pytest.raises(wdcp.ConflictError):
            late.store(3)
    assert files(on_disk.files) == before


@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize("saved", [(), (1,)])
def test_each_life_deletes_what_the_last_one_left_before_it_uploads(on_disk, saved, finished):
    train(on_disk.url, saved)
    for _ in range(2):
        left = crash(on_disk, finished=finished)
        fail_first_save(on_disk.url)
        assert left not in files(on_disk.files)
    assert catalog(on_disk.url).number == len(saved) + 2 * finished
    train(on_disk.url, [2])
    assert_restores(on_disk.url, *saved, 2)
    assert "wdcp-run" in files(on_disk.files)


@pytest.mark.parametrize("saved", [(), (1,)])
def test_gc_deletes_what_crashes_left_and_fences_before_it_deletes_a_finished_part(on_disk, saved):
    train(on_disk.url, saved)
    temporary = crash(on_disk, finished=False)
    with closing(open_repository(on_disk.url)) as repository:
        save = BareWriter(repository).upload(2)
        finished = [f"parts/{save.parts[0]}"]
        result = gc(on_disk.url)
        assert (result["files"], result["uncommitted"]) == ([temporary], finished)
        assert f"`wdcp gc {on_disk.url} --drop-uncommitted`" in printed("gc", on_disk.url)
        assert gc(on_disk.url, "--drop-uncommitted")["files"] == finished
        with pytest.raises(wdcp.ConflictError):
            repository.commit(save)
    assert listed(on_disk.files, "parts") == set(catalog(on_disk.url).parts)


def test_gc_spares_a_file_that_is_being_written(folder):
    def blocks():
        yield b"half"
        assert len(listed(folder, "parts")) == 1
        assert open_repository(folder).sweep(dry_run=False) == []
        yield b"done"

    open_repository(folder).upload(f"0-{'0' * 16}-1-r0-a0.part", blocks())
    assert list(files(folder).values()) == [b"halfdone"]


def test_a_trainer_whose_temporary_file_is_deleted_sends_it_again(folder, monkeypatch):
    def link_after_gc(*paths):
        monkeypatch.undo()
        # As on a file system without locks, where gc cannot tell that the file is in use.
        with mock.patch.object(LocalStore, "is_being_written", return_value=False):
            deleted.extend(open_repository(folder).sweep(dry_run=False))
        os.link(*paths)

    deleted = []
    monkeypatch.setattr(LocalStore, "check_mount", lambda _: None)  # It links a file too.
    monkeypatch.setattr(os, "link", link_after_gc)
    train(folder, [1])
    assert len(deleted) == 1
    assert_restores(folder, 1)


def test_a_run_whose_only_commit_is_empty_is_new(on_disk):
    crash(on_disk, finished=True)
    gc(on_disk.url, "--drop-uncommitted")
    with pytest.raises(wdcp.VersionError):  # As a reader of format 1 alone sees it.
        unseal(files(on_disk.files)[f"commits/{commit_name(1)}"], Catalog)
    with pytest.raises(wdcp.NotARunError, match="nothing has been saved"):
        wdcp.load(on_disk.url)
    with Trainer(on_disk.url) as trainer:
        trainer.store(1)
    assert not verified(on_disk.url).damaged

    Path(on_disk.files, "commits", commit_name(2)).write_bytes(b"rot")
    with pytest.raises(wdcp.DamagedError, match="no readable commit"):
        resumed(on_disk.url)


def test_a_copy_can_start_a_run_whose_only_commit_is_empty(on_disk, tmp_path):
    train(tmp_path / "source", [1])
    crash(on_disk, finished=True)
    gc(on_disk.url, "--drop-uncommitted")
    crash(on_disk, finished=True)
    printed("copy", tmp_path / "source", on_disk.url)
    assert_restores(on_disk.url, 1)
    assert len(listed(on_disk.files, "parts")) == 1


def fill_disk(monkeypatch, folder, code=errno.ENOSPC):
    """Refuse any file that would take the run past the number of files that it has now."""
    most = len(files(folder))

    def hook(name, path, proceed):
        if name in ("create", "stream") and len(files(folder)) >= most:
            raise OSError(code, os.strerror(code))
        return proceed()

    intercept(monkeypatch, hook)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT])
@pytest.mark.parametrize(
    ("command", "left"),
    [(("gc", "--window", 1), [2, 4]), (("unpin", 2), [3, 4]), (("rollback", 3), [2, 3])],
)
def test_commands_work_with_no_byte_free(folder, monkeypatch, no_retries, code, command, left):
    train(folder, [1, 2, 3, 4], window=2, keep_older=0, keep_every=2)
    fill_disk(monkeypatch, folder, code)
    printed(command[0], folder, *command[1:])
    assert steps(folder) == left
    assert not verified(folder).damaged


def test_the_mark_of_a_finished_run_neither_waits_for_room_nor_makes_it(
    folder, monkeypatch, caplog
):
    with wdcp.Checkpointer(folder, {}) as checkpoints:
        checkpoints.start_loop()
        checkpoints.step_done()
        checkpoints.step_done()
        checkpoints.wait()
        monkeypatch.setattr(os, "link", link := mock.Mock(side_effect=OSError(errno.ENOSPC, "")))
        checkpoints.end_loop()

    link.assert_called_once()
    assert not catalog(folder).finished
    assert (len(listed(folder, "commits")), caplog.messages) == (2, [])


def test_garbage_is_deleted_before_any_fallback_commit(on_disk, monkeypatch, no_retries):
    train(on_disk.url, [1, 2])
    crash(on_disk, finished=False)
    fill_disk(monkeypatch, on_disk.files)
    wdcp.rollback(on_disk.files, 1)
    assert len(listed(on_disk.files, "commits")) == 3


def test_a_full_disk_deletes_nothing_while_the_newest_commit_is_damaged(
    folder, monkeypatch, no_retries
):
    train(folder, [1, 2, 3])
    (folder / "commits" / commit_name(3)).write_bytes(b"rot")
    fill_disk(monkeypatch, folder)
    before = files(folder)
    with pytest.raises(wdcp.UnavailableError, match="is full"):
        wdcp.rollback(folder, 1)
    assert files(folder) == before


def test_a_paused_writer_does_not_leave_its_commit_as_a_fallback(folder, monkeypatch):
    def pause(name, path, proceed):
        if name == "create":
            train(folder, [2])  # A claim, and then a save.
            fill_disk(monkeypatch, folder)
            wdcp.rollback(folder, 2)
            assert path not in files(folder)
        return proceed()

    train(folder, [1])
    with pytest.raises(wdcp.ConflictError):
        BareWriter(StoreBackedRepository(Intercepted(open_store(str(folder)), pause))).save(9)
    assert listed(folder, "commits") == {commit_name(3), commit_name(4)}


def save_noise(url, steps, **options):
    state = {"noise": np.zeros(100_000, np.uint8)}
    with wdcp.Checkpointer(url, state, max_replay=0, timeout=3, **options) as checkpoints:
        checkpoints.resume()
        for step in steps:
            state["noise"] = np.random.default_rng(step).integers(256, size=100_000, dtype=np.uint8)
            checkpoints.save(step)


def fill_and_follow_the_advice(url, fill_the_rest=lambda: None):
    with pytest.raises(wdcp.StorageError, match=f"`wdcp gc {url} --window") as caught:
        save_noise(url, range(1, 100))
    fill_the_rest()
    printed(*re.search("`wdcp (gc [^`]* --window[^`]*)`", str(caught.value))[1].split())
    assert len(steps(url)) == 2
    save_noise(url, [100, 101])
    assert steps(url) == [100, 101]


@pytest.mark.slow
def test_the_advice_for_a_full_quota_works(tmp_path):
    with Server(tmp_path, "--max-run-size=450kB") as server:
        fill_and_follow_the_advice(server.url("advised"))
        with pytest.raises(wdcp.LimitError):
            save_noise(server.url("tightened"), range(1, 100))
        save_noise(server.url("tightened"), [100], window=2, keep_older=0)


def on_a_real_full_disk(root):
    def fill_the_rest():
        with suppress(OSError), open(f"{root}/filler", "ab", buffering=0) as filler:
            while True:
                filler.write(bytes(4096))
        assert not os.statvfs(root).f_bavail

    with Server(root) as server:
        for url in (f"{root}/run", server.url("run")):
            fill_and_follow_the_advice(url, fill_the_rest)
            for command in (("pin", 100), ("unpin", 100), ("rollback", 100)):
                fill_the_rest()
                printed(command[0], url, command[1])
            assert not verified(url).damaged
            shutil.rmtree(f"{root}/run")
            os.remove(f"{root}/filler")


@pytest.mark.extra
@pytest.mark.slow
def test_the_way_out_works_on_a_real_full_disk(tmp_path):
    mounted = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=600k x "$0" && "$@"', tmp_path]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"]).returncode:
        pytest.skip("this system does not let a user mount a private file system")
    script = f"import {__name__} as tests; tests.on_a_real_full_disk({str(tmp_path)!r})"
    subprocess.run([*mounted, sys.executable, "-c", script], check=True, cwd=ROOT)
