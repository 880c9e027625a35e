"""The order of fsyncs, against a disk that forgets whatever was not synced."""

import errno
import fcntl
import itertools
import os
from contextlib import ExitStack

import pytest

import wdcp
from tests.helpers import verified
from tests.repository.runs import BareWriter, Trainer, listed, resumed
from wdcp.history.changes import Trim
from wdcp.repository.client import Run
from wdcp.repository.url import open_repository


class Disk:
    """Notes, after every change, each set of files that a power cut might leave.

    A file holds what it held when last synced. Each folder, whatever the others do, holds either
    the entries that it had when last synced or those that it has now.
    """

    def __init__(self, root, held_open, forgets, fails):
        self.images, self.durable, self.faults = {}, 0, 0
        self._root, self._held_open, self._forgets, self._fails = root, held_open, forgets, fails
        self._synced, self._seen = {}, set()

    def fsync(self, descriptor):
        inode = os.fstat(descriptor).st_ino
        for path in (self._root, *self._root.rglob("*")):
            if self._inode(path) != inode:
                continue
            what = path.name if path.is_dir() else f"a file in {path.parent.name}"
            if what == self._fails and not self.faults:
                self.faults += 1
                raise OSError(errno.EIO, "injected")
            if what != self._forgets:
                self._synced[inode] = self._entries(path) if path.is_dir() else path.read_bytes()

    def note(self):
        for image in self._outcomes(self._root):
            self.images[image] = self.durable

    def _inode(self, path):
        # An open file's number is not reused.
        if (inode := path.stat().st_ino) not in self._seen:
            self._seen.add(inode)
            self._held_open.callback(os.close, os.open(path, os.O_RDONLY))
        return inode

    def _entries(self, folder):
        return frozenset((path, self._inode(path), path.is_dir()) for path in folder.iterdir())

    def _outcomes(self, folder):
        for entries in {self._synced.get(self._inode(folder), frozenset()), self._entries(folder)}:
            choices = [
                set(self._outcomes(path))
                if is_folder
                else [frozenset([(path.relative_to(self._root), self._synced.get(inode, b""))])]
                for path, inode, is_folder in entries
                if path.suffix != ".tmp"
            ]
            yield from (frozenset().union(*one) for one in itertools.product(*choices))


def save_steps(run, disk, steps=range(1, 6), window=1, max_replay=1):
    with Trainer(run, window=window, max_replay=max_replay, keep_older=0) as trainer:
        trainer.resume()
        for step in steps:
            trainer.store(step)
            disk.durable = trainer.durable_step
            disk.note()


def claim_and_trim_on_a_full_disk(run, disk):
    def link_if_room(temporary, target):
        if len(listed(run, "commits")) > 2:
            raise OSError(errno.ENOSPC, "injected")
        link(temporary, target)

    BareWriter(open_repository(run)).upload(1)
    save_steps(run, disk, [1, 2, 3], window=3, max_replay=0)
    link = os.link
    with pytest.MonkeyPatch.context() as patch, Run.open(run) as opened:
        patch.setattr(os, "link", link_if_room)
        opened.sweep(trim=Trim({"window": 2}))
    assert len(listed(run, "commits")) == 2
    save_steps(run, disk, [4, 5])


def power_cuts(tmp_path, forgets=None, fails=None, script=save_steps):
    root = tmp_path / "disk"
    root.mkdir()
    with pytest.MonkeyPatch.context() as patch, ExitStack() as held_open:
        disk = Disk(root, held_open, forgets, fails)

        def noted(call):
            return lambda *given: (call(*given), disk.note())[0]

        patch.delattr(fcntl, "F_FULLFSYNC", raising=False)
        patch.setattr(os, "fsync", noted(disk.fsync))
        patch.setattr(os, "link", noted(os.link))
        patch.setattr(os, "unlink", noted(os.unlink))
        script(root / "runs/run", disk)
    assert disk.faults == bool(fails)
    return disk.images


def losses(tmp_path, images):
    for number, (image, durable) in enumerate(images.items()):
        for path, content in image:
            (tmp_path / str(number) / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / str(number) / path).write_bytes(content)
        run = tmp_path / str(number) / "runs/run"
        try:
            step, _ = resumed(run)
            if step < durable or (step and verified(run).damaged):
                yield f"step {durable} was durable, and {run} is damaged or at step {step}"
        except wdcp.DamagedError as error:
            yield str(error)


@pytest.mark.parametrize("fails", [None, "commits", "parts", "runs"])
def test_a_power_cut_at_any_point_loses_no_durable_step(tmp_path, fails):
    images = power_cuts(tmp_path, fails=fails)
    assert set(images.values()) == {0, 1, 2, 3, 4, 5}
    assert list(losses(tmp_path, images)) == []


def test_a_power_cut_while_making_room_loses_no_durable_step(tmp_path):
    images = power_cuts(tmp_path, script=claim_and_trim_on_a_full_disk)
    assert set(images.values()) == {0, 1, 2, 3, 4, 5}
    assert list(losses(tmp_path, images)) == []


@pytest.mark.parametrize(
    "forgets", ["a file in parts", "a file in commits", "parts", "commits", "run", "runs", "disk"]
)
def test_the_check_notices_any_fsync_that_is_left_out(tmp_path, forgets):
    assert any(losses(tmp_path, power_cuts(tmp_path, forgets=forgets)))
