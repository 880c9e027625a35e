"""The store interface: immutable files under one root."""

import errno
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from wdcp.errors import NotARunError, StorageError, UnavailableError
from wdcp.repository import progress
from wdcp.repository.interface import HOW_TO_FREE_SPACE, Range

NO_SPACE = {errno.ENOSPC, errno.EDQUOT}
_PERMANENT = {errno.EROFS, errno.ENAMETOOLONG, errno.ENOTDIR, errno.EISDIR, errno.ELOOP}
UNSUPPORTED = {errno.ENOSYS, errno.EOPNOTSUPP, errno.EXDEV, errno.EINVAL, errno.EFBIG}


class Store(Protocol):
    """Files under one root. Failures are `OSError`s, and a file never changes once it exists."""

    root: str

    def entries(self, folder: str) -> Iterator[tuple[str, bool]]:
        """Lazily yield each name in a folder, and whether it is a folder too."""

    def names(self, folder: str) -> list[str]:
        """List a folder. A folder that does not exist is empty."""
        return [name for name, _ in self.entries(folder)]

    def within(self, folder: str) -> "Store": ...

    def read(self, path: str, ranges: Sequence[Range]) -> bytes:
        """Return these ranges of a file, concatenated, or fewer bytes if the file is too short."""

    def size(self, path: str) -> int: ...

    def create(self, path: str, data: bytes, *, durable: bool = True) -> None:
        """Write a small file atomically. If writers race, all but one get `FileExistsError`."""

    def stream(self, path: str, blocks: Iterable[bytes]) -> None:
        """Write a large file atomically and durably, under a name that is not in use.

        A file that already has the name is never changed or deleted. This then raises
        `FileExistsError`, or may succeed if that file has the same bytes.
        """

    def sync(self, folder: str) -> None:
        """Make a folder's entries durable, in case a writer died just before it did that."""
        return  # In an object store they already are.

    def delete(self, path: str) -> None:
        """Delete a file if it exists."""

    def delete_many(self, paths: Sequence[str]) -> None:
        """Delete those of the files that exist, in any order and in as few requests as possible."""
        for path in progress.noting(paths):
            self.delete(path)

    def is_being_written(self, path: str) -> bool:
        """Whether a live process is known to be writing this temporary file."""
        return False

    def unfinished(self, folder: str) -> list[str]:
        """List interrupted uploads that use space but do not appear in `names`."""
        return []


@contextmanager
def explaining_errors(store: Store) -> Iterator[None]:
    """Turn the `OSError`s of a run's store into wdcp's own errors."""
    try:
        yield
    except NotADirectoryError as error:
        raise NotARunError(
            f"{store.root} is a file, or lies inside one, and a run is a folder. "
            "Give the folder that was passed to Checkpointer, or make a run from another "
            "tool's file with `wdcp import FILE URL`."
        ) from error
    except OSError as error:
        raise explain(error, store.root) from error


def explain(error: OSError, root: str) -> StorageError:
    cause = error.strerror or str(error) or type(error).__name__
    if isinstance(error, PermissionError) or error.errno in _PERMANENT:
        return StorageError(f"Cannot use {root}: {cause}. Check the location and its permissions.")
    if error.errno in UNSUPPORTED:
        return StorageError(
            f"Cannot use {root}: {cause}. The store must be able to create large files, and a "
            "folder to link or rename them. For a mounted bucket, give the bucket's URL instead, "
            "such as s3://BUCKET/RUN."
        )
    if error.errno in NO_SPACE:
        return UnavailableError(
            f"{root} is full: {cause}. Saved steps are intact. {HOW_TO_FREE_SPACE}"
        )
    return UnavailableError(f"{root} failed: {cause}.")
