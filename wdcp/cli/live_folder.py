"""A folder of safetensors that is updated while other programs load from it.

Files are written in a hidden subfolder, and then renamed into place. The one that a loader opens
first goes last, so that rename is the commit point. Each update's shards have names of their own,
so a loader that has read an index cannot get the shards of another step.
"""

import fcntl
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path

from wdcp.cli.atomic import explaining_write_errors, sync
from wdcp.errors import UsageError
from wdcp.interchange.formats.weights import shard_of_each

_INDEX = "model.safetensors.index.json"
_OPENED_FIRST = ("model.safetensors", _INDEX, "adapter_model.safetensors")
_SHARDS = "model-*-of-*.safetensors"
_HIDDEN = ".wdcp-follow"


@contextmanager
def live_folder(path: Path, force: bool, configs: Collection[str]) -> Iterator["LiveFolder"]:
    """Lock a folder against other followers, and check that updating it will lose nothing."""
    if os.path.lexists(path) and not path.is_dir():
        raise UsageError(f"{path} is a file. Name a folder to write.")
    with explaining_write_errors(path):
        path.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDONLY)
    try:
        if _is_locked(descriptor):
            raise UsageError(f"Another `wdcp follow` is writing {path}. Name another folder.")
        folder = LiveFolder(path, force, configs)
        with explaining_write_errors(path):
            folder.claim()
        yield folder
    finally:
        os.close(descriptor)


class LiveFolder:
    """Replaces or deletes only the files that it has listed as its own, in this run or before."""

    def __init__(self, path: Path, force: bool, configs: Collection[str]) -> None:
        self._path, self._force, self._configs = path, force, configs
        self._scratch, self._list = path / _HIDDEN / "new", path / _HIDDEN / "files"

    def claim(self) -> set[str]:
        """Return the present files that an update replaces. Raise if one of them is the user's."""
        listed = self._list.read_text().splitlines() if self._list.exists() else []
        present = set(os.listdir(self._path))
        replaced = {name for name in present if _is_weights(name) or name in self._configs}
        if (others := replaced.difference(listed)) and not self._force:
            raise UsageError(
                f"{self._path} holds {min(others)}, which would be replaced. Pass --force to "
                "allow that, or name another folder."
            )
        return replaced | present.intersection(listed)

    @contextmanager
    def update(self) -> Iterator[Path]:
        """Yield an empty folder to write to, and publish its files if the block succeeds."""
        with explaining_write_errors(self._path):
            shutil.rmtree(self._scratch, ignore_errors=True)  # A kill may have left it.
            self._scratch.mkdir(parents=True)
            try:
                yield self._scratch
                self._publish()
            finally:
                shutil.rmtree(self._scratch, ignore_errors=True)

    def _publish(self) -> None:
        old, new = self.claim(), set(os.listdir(self._scratch))
        # A loader may still be reading the shards that are current now, so they stay for a while.
        stale = {name for name in old - new - self._current_shards() if _is_weights(name)}
        self._write_list(old | new)
        for names in (new.difference(_OPENED_FIRST), new.intersection(_OPENED_FIRST)):
            for name in names:
                sync(self._scratch / name)
                (self._scratch / name).replace(self._path / name)
            sync(self._path)
        for name in sorted(stale, key=lambda name: name not in _OPENED_FIRST):
            (self._path / name).unlink(missing_ok=True)

    def _current_shards(self) -> set[str]:
        with suppress(FileNotFoundError, UsageError):
            return set(shard_of_each(self._path / _INDEX).values())
        return set()

    def _write_list(self, names: Collection[str]) -> None:
        temporary = self._scratch / self._list.name
        temporary.write_text("".join(f"{name}\n" for name in sorted(names)))
        sync(temporary)
        temporary.replace(self._list)
        sync(self._list.parent)


def _is_weights(name: str) -> bool:
    return name in _OPENED_FIRST or fnmatchcase(name, _SHARDS)


def _is_locked(descriptor: int) -> bool:
    """Take the folder's lock, or return True if another process has it."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # Some network file systems have no locks.
        return isinstance(error, BlockingIOError)
    return False
