"""A store in a local folder. It avoids fsspec, whose writes are neither atomic nor synced."""

import errno
import fcntl
import logging
import os
import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import BinaryIO

from wdcp.format.names import MARKER, unfinished_name
from wdcp.repository import progress
from wdcp.repository.interface import Range
from wdcp.repository.stores.base import UNSUPPORTED, Store

_NO_HARD_LINKS = {errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP}
_NO_FOLDER_SYNC = {errno.EINVAL, errno.EROFS, errno.EACCES, errno.EOPNOTSUPP, errno.ENOSYS}
_WRITE_BEHIND_BYTES = 4 << 20
_FIRST_READ_BYTES, _FIRST_SYNC_BYTES = 1 << 20, 16 << 20

logger = logging.getLogger("wdcp")


class LocalStore(Store):
    def __init__(self, root: str) -> None:
        self.root = root
        self._durable_folders: set[str] = set()
        self._reads = progress.Pacer(_FIRST_READ_BYTES)
        self._syncs = progress.Pacer(_FIRST_SYNC_BYTES)

    def names(self, folder: str) -> list[str]:
        try:
            return os.listdir(self._path(folder))
        except FileNotFoundError:
            return []

    def entries(self, folder: str) -> Iterator[tuple[str, bool]]:
        with suppress(FileNotFoundError), os.scandir(self._path(folder)) as entries:
            for entry in entries:
                # Follow only links to runs. Others could form a cycle, or lead to a whole disk.
                to_a_run = entry.is_symlink() and os.path.exists(os.path.join(entry, MARKER))
                yield entry.name, to_a_run or entry.is_dir(follow_symlinks=False)

    def within(self, folder: str) -> "LocalStore":
        return LocalStore(self._path(folder))

    def read(self, path: str, ranges: Sequence[Range]) -> bytes:
        with open(self._path(path), "rb") as file:
            end, blocks = os.fstat(file.fileno()).st_size, []
            present = ((offset, min(size, end - offset)) for offset, size in ranges if offset < end)
            for group in progress.group_ranges(present, lambda: self._reads.size):
                start = time.monotonic()
                for offset, size in group:
                    file.seek(offset)
                    blocks.append(file.read(size))
                self._reads.record(sum(size for _, size in group), time.monotonic() - start)
        return b"".join(blocks)

    def size(self, path: str) -> int:
        return os.path.getsize(self._path(path))

    def create(self, path: str, data: bytes, *, durable: bool = True) -> None:
        self._write(self._path(path), [data], durable)

    def stream(self, path: str, blocks: Iterable[bytes]) -> None:
        try:
            self._write(self._path(path), blocks, durable=True)
        except OSError as error:
            # Mountpoint for S3 rejects a write after a sync, with an error that hides the cause.
            if error.errno in (errno.EIO, errno.EPERM):
                self.check_mount()
            raise

    def check_mount(self) -> None:
        """Raise if the file system can neither link nor rename a file, and so cannot be saved to.

        This creates no folder. It ignores other failures, such as a full or read-only disk.
        """
        folder = self.root
        while not os.path.isdir(folder) and folder != os.path.dirname(folder):
            folder = os.path.dirname(folder)
        # If we die here, a run ignores files with these names, and garbage collection deletes them.
        marker = os.path.join(folder, MARKER)
        source, target = (unfinished_name(marker, secrets.token_hex(8)) for _ in range(2))
        try:
            open(source, "xb").close()
            self._publish(source, target)
        except OSError as error:
            if error.errno in UNSUPPORTED:
                raise
        finally:
            for file in (source, target):
                with suppress(OSError):
                    os.unlink(file)

    def sync(self, folder: str) -> None:
        _sync_folder(self._path(folder))

    def delete(self, path: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self._path(path))

    def is_being_written(self, path: str) -> bool:
        try:
            with open(self._path(path), "rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def _path(self, path: str) -> str:
        return os.path.join(self.root, path) if path else self.root

    def _write(self, target: str, blocks: Iterable[bytes], durable: bool) -> None:
        folder = os.path.dirname(target)
        self._make_folder(folder, durable)
        temporary = unfinished_name(target, secrets.token_hex(8))
        try:
            with open(temporary, "xb") as file:
                with suppress(OSError):  # The lock only saves us from having to write it again.
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _write_behind(file, blocks, self._syncs)
                file.flush()
                if durable:
                    _sync(file.fileno())
                self._publish(temporary, target)
        finally:
            with suppress(OSError):
                os.unlink(temporary)
        if durable:
            _sync_folder(folder)

    def _make_folder(self, folder: str, durable: bool) -> None:
        if not os.path.isdir(folder):
            self._durable_folders.discard(folder)
            os.makedirs(folder, exist_ok=True)
        if durable and folder not in self._durable_folders:
            # Any ancestor may be new, or left unsynced by a process that died.
            child = folder
            while (parent := os.path.dirname(child)) != child:
                _sync_folder(parent)
                child = parent
            self._durable_folders.add(folder)

    def _publish(self, temporary: str, target: str) -> None:
        # Unlike a rename, a link fails if the name is taken.
        try:
            os.link(temporary, target)
        except OSError as error:
            if os.path.exists(target):
                # On NFS a link can be made, and still fail because its reply was lost.
                with suppress(FileNotFoundError):
                    if os.path.samefile(temporary, target):
                        return
                raise FileExistsError(errno.EEXIST, "The file exists", target) from error
            if error.errno not in _NO_HARD_LINKS:
                raise
            os.rename(temporary, target)
            _warn_of_no_links(self.root)


@cache
def _warn_of_no_links(root: str) -> None:
    logger.warning(
        "%s has no hard links, so two writers that commit at the same instant may not be "
        "noticed. Make sure that only one job saves there.",
        root,
    )


def _write_behind(file: BinaryIO, blocks: Iterable[bytes], syncs: progress.Pacer) -> None:
    """Write blocks, and start flushing them early so that the final sync has little to do."""
    begun = written = synced = 0
    since = time.monotonic()
    for block in blocks:
        written += file.write(block)
        progress.note()
        # A slow mount accepts writes into memory, and would then be silent for one long sync.
        if written - synced >= syncs.size:
            os.fsync(file.fileno())
            syncs.record(written - synced, time.monotonic() - since)
            synced, since = written, time.monotonic()
        if written - begun >= _WRITE_BEHIND_BYTES and hasattr(os, "posix_fadvise"):
            with suppress(OSError):
                os.posix_fadvise(file.fileno(), begun, written - begun, os.POSIX_FADV_DONTNEED)
            begun = written


def _sync(descriptor: int) -> None:
    # On macOS, fsync leaves the data in the drive's cache.
    if full_sync := getattr(fcntl, "F_FULLFSYNC", None):
        with suppress(OSError):
            fcntl.fcntl(descriptor, full_sync)
            return
    os.fsync(descriptor)


def _sync_folder(folder: str) -> None:
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            _sync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _NO_FOLDER_SYNC:
            raise
