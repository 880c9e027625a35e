"""Buckets that are mounted as folders, imitated by injecting the errors that they give."""

import errno
import os
import stat
from collections import Counter

import numpy as np
import pytest

import wdcp
from tests.helpers import verified
from tests.repository.runs import assert_restores, train
from wdcp.repository.stores import local
from wdcp.repository.stores.base import explaining_errors
from wdcp.repository.stores.local import LocalStore

USE_THE_URL = "injected.*give the bucket's URL instead, such as s3://"


def refuse(monkeypatch, **codes):
    """Make each named function of `os` fail with its code. Return the count of such failures."""
    fired = Counter()
    for name, code in codes.items():

        def fail(*_, name=name, code=code):
            fired[name] += 1
            raise OSError(code, "injected")

        monkeypatch.setattr(os, name, fail)
    return fired


@pytest.fixture
def mountpoint(monkeypatch):
    return refuse(monkeypatch, link=errno.EPERM, rename=errno.ENOSYS)


def test_gcsfuse_works_with_one_warning(folder, monkeypatch, caplog):
    fired, fsync = refuse(monkeypatch, link=errno.ENOSYS), os.fsync

    def sync_only_files(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            fired["fsync"] += 1
            raise OSError(errno.ENOSYS, "injected")
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", sync_only_files)
    LocalStore(str(folder)).check_mount()
    train(folder, [1, 2])
    train(folder, [3])
    assert_restores(folder, 1, 2, 3)
    assert not verified(folder).damaged
    assert set(fired) == {"link", "fsync"}
    assert len(caplog.records) == caplog.text.count("no hard links") == 1


def test_the_check_refuses_mountpoint_and_leaves_nothing(tmp_path, mountpoint, caplog):
    store = LocalStore(str(tmp_path / "runs/new"))
    with pytest.raises(wdcp.StorageError, match=USE_THE_URL), explaining_errors(store):
        store.check_mount()
    assert mountpoint == {"link": 1, "rename": 1}
    assert not list(tmp_path.iterdir())
    assert not caplog.text


@pytest.mark.parametrize("code", [errno.EROFS, errno.EACCES, errno.ENOSPC])
def test_the_check_passes_a_folder_that_is_only_read_only_or_full(tmp_path, monkeypatch, code):
    fired = refuse(monkeypatch, link=code)
    LocalStore(str(tmp_path)).check_mount()
    assert fired
    assert not list(tmp_path.iterdir())


def test_a_write_that_mountpoint_breaks_off_is_not_an_outage(folder, mountpoint, monkeypatch):
    def write_after_sync(*_):
        mountpoint["write"] += 1
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(local, "_write_behind", write_after_sync)
    store = LocalStore(str(folder))
    with pytest.raises(wdcp.StorageError, match=USE_THE_URL) as caught, explaining_errors(store):
        store.stream("parts/a", [b"data"])
    assert not isinstance(caught.value, wdcp.UnavailableError)
    assert mountpoint == {"write": 1, "link": 1, "rename": 1}


def test_a_run_can_be_read_through_mountpoint(folder, request):
    train(folder, [1, 2])
    fired = request.getfixturevalue("mountpoint")
    assert_restores(folder, 1, 2)
    with pytest.raises(wdcp.StorageError, match=USE_THE_URL):
        train(folder, [3])
    assert set(fired) == {"link", "rename"}


@pytest.mark.parametrize("is_new", [True, False])
def test_mountpoint_is_refused_before_the_first_step(folder, request, is_new):
    state = {"weights": np.zeros(4)}
    if not is_new:
        with wdcp.Checkpointer(folder, state) as checkpoints:
            checkpoints.save(1)
    fired = request.getfixturevalue("mountpoint")
    with (
        wdcp.Checkpointer(folder, state) as checkpoints,
        pytest.raises(wdcp.StorageError, match=USE_THE_URL),
    ):
        checkpoints.resume() if is_new else next(iter(checkpoints.steps(5)))
    assert fired["rename"]
