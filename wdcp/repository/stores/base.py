import errno
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

from wdcp.errors import StorageError, UnavailableError
from wdcp.repository.interface import Range

_LASTING = {errno.EROFS, errno.ENAMETOOLONG, errno.ENOTDIR, errno.EISDIR, errno.ELOOP}


class Store(Protocol):
    """Files under one root. Failures are `OSError`s; a file is never changed once it exists."""

    root: str

    def names(self, folder: str) -> list[str]:
        """What a folder holds, which is nothing if it does not exist."""

    def entries(self, folder: str) -> Iterator[tuple[str, bool]]:
        """The same, no sooner than they are asked for, and whether each is a folder."""

    def within(self, folder: str) -> "Store": ...

    def read(self, path: str, ranges: Sequence[Range]) -> bytes:
        """These ranges of a file, joined; fewer bytes if the file is shorter."""

    def size(self, path: str) -> int: ...

    def create(self, path: str, data: bytes, *, durable: bool = True) -> None:
        """Write a small file whole or not at all. Of racing writers all but one get
        `FileExistsError`."""

    def stream(self, path: str, blocks: Iterable[bytes]) -> None:
        """Write a large file durably, whole or not at all, under a name that is not in use."""

    def settle(self, folder: str) -> None:
        """Make what a folder holds durable, in case a writer died just before doing so."""

    def delete(self, path: str) -> None:
        """Delete a file if it exists."""

    def unfinished(self, folder: str) -> list[str]:
        """Broken-off uploads that take up room though `names` does not show them."""


def explain(error: OSError, root: str) -> StorageError:
    cause = error.strerror or str(error) or type(error).__name__
    if isinstance(error, PermissionError) or error.errno in _LASTING:
        return StorageError(f"Cannot use {root}: {cause}. Check the location and its permissions.")
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return UnavailableError(f"{root} is full: {cause}. Free some room; saved steps are intact.")
    return UnavailableError(f"{root} failed: {cause}.")
