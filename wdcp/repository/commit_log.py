"""A run's numbered commits: reading the newest, and adding the next one exactly once."""

import time
from contextlib import suppress
from typing import NamedTuple

from wdcp.errors import DamagedError, NotARunError, UnavailableError
from wdcp.format import limits, names
from wdcp.format.catalog import Catalog, read_catalog, seal_catalog, with_commit_bytes
from wdcp.format.names import COMMITS, MARKER, PARTS
from wdcp.history import garbage
from wdcp.repository.interface import Head
from wdcp.repository.stores.base import Store
from wdcp.repository.url_hints import CHECKPOINT_SUFFIXES

MAX_RACE_RETRIES = 32
# A number names the same commit for as long as its run exists. A run can be deleted and started
# again, though, so a commit that was last seen longer ago than this is read again.
RECENT_SECONDS = 2.0
_MARKER_TEXT = b"This is a wdcp run. `wdcp list` shows its checkpoints.\n"


class _Seen(NamedTuple):
    """A durable commit, and the `time.monotonic` at which it was read or written."""

    sealed: bytes
    catalog: Catalog
    time: float


class CommitLog:
    """Remembers the newest commit that it has seen. Many threads can use it at once.

    If the store is `remote`, that memory also saves requests.
    """

    def __init__(self, store: Store, *, remote: bool) -> None:
        self._store, self._remote = store, remote
        self._seen: _Seen | None = None
        self._marked = False
        self._refuses_overwrites: bool | None = None

    def head(self, *, check_all: bool = False) -> tuple[Head, int]:
        """Return the head, and the highest commit number in use, readable or not."""
        for _ in range(MAX_RACE_RETRIES):
            if not (numbers := self._numbers()) and self._is_new():
                self._seen = None
                return Head(Catalog()), 0
            if not check_all and (recent := self._recent()) and numbers[:1] == [recent.number]:
                return Head(recent), recent.number
            # If a listed commit is gone, newer commits have replaced it, so list again.
            with suppress(FileNotFoundError):
                if numbers:
                    return self._read_head(numbers, check_all), numbers[0]
        raise UnavailableError(f"The newest commit of {self._store.root} keeps vanishing.")

    def presumed_head(self) -> Catalog | None:
        """Return a catalog that is probably the newest. If it is not, `append` will fail."""
        if not (recent := self._recent()) or not recent.newest:
            return None
        if self._refuses_overwrites is None:
            # A store that ignores the condition would let `append` replace another's commit.
            self._refuses_overwrites = not self._create_if_absent(MARKER, _MARKER_TEXT)
        return recent if self._refuses_overwrites else None

    def append(self, catalog: Catalog) -> Catalog | None:
        """Write a commit. Return its catalog as a reader sees it, or None if it is not the newest.

        After None, the caller must read the head, which may or may not include its change.
        """
        path, sealed = _path(catalog.number), seal_catalog(catalog)
        if self._create_if_absent(path, sealed):
            # The number may have been free only because garbage collection deleted it.
            started, numbers = time.monotonic(), self._numbers()
            if garbage.is_false_fallback(catalog.number, numbers) or self._is_orphan(
                catalog, numbers
            ):
                self._store.delete(path)
            elif numbers[:1] == [catalog.number]:
                catalog = with_commit_bytes(catalog, len(sealed))
                self._seen = _Seen(sealed, catalog, started)
                return catalog
        self._seen = None
        return None

    def delete_fallbacks(self, head: Head) -> None:
        """Delete the commits before the head, unless a newer one is damaged."""
        # `garbage.is_false_fallback` relies on the oldest being deleted first.
        for number in () if head.damaged else reversed(self._numbers()):
            if number < head.catalog.number:
                self._store.delete(_path(number))

    def write_marker(self, catalog: Catalog) -> None:
        # The run may have been recreated since we last saw its marker.
        if self._marked and catalog.number > 1:
            return
        if catalog.newest and MARKER not in self._store.names(""):
            self._create_if_absent(MARKER, _MARKER_TEXT)
        self._marked = catalog.newest is not None

    def _recent(self) -> Catalog | None:
        seen = self._seen
        if self._remote and seen and time.monotonic() - seen.time < RECENT_SECONDS:
            return seen.catalog
        return None

    def _is_orphan(self, catalog: Catalog, numbers: list[int]) -> bool:
        """Whether a commit that was just written follows a head whose run had been deleted."""
        if not self._remote or catalog.number == 1 or catalog.number - 1 in numbers:
            return False
        is_newest = numbers[:1] == [catalog.number]
        return is_newest and not catalog.parts.keys() <= set(self._store.names(PARTS))

    def _create_if_absent(self, path: str, data: bytes) -> bool:
        try:
            self._store.create(path, data)
        except FileExistsError:
            return False
        return True

    def _numbers(self) -> list[int]:
        """List the commits' numbers, highest first."""
        numbers = map(names.commit_number, self._store.names(COMMITS))
        return sorted(filter(None, numbers), reverse=True)

    def _is_new(self) -> bool:
        present = set(self._store.names(""))
        if MARKER in present:
            # The marker is written after the first commit, which may be newer than our listing.
            if self._numbers():
                return False
            raise DamagedError(
                f"{self._store.root} was a run, but its {COMMITS}/ folder is empty or gone. "
                "Bring that back, or delete the whole run to start afresh."
            )
        foreign = present - {*names.FOLDERS, "lost+found"}
        if foreign := {name for name in foreign if not name.startswith((".", MARKER))}:
            weights = [name for name in foreign if name.endswith(CHECKPOINT_SUFFIXES)]
            importing = " `wdcp import SOURCE URL` makes one from another tool's checkpoint."
            raise NotARunError(
                f"{self._store.root} is not a wdcp run: it holds other things, such as "
                f"{min(weights or foreign)!r}. Name one run's own folder; a new run needs an "
                f"empty one.{importing if weights else ''}"
            )
        return True

    def _read_head(self, numbers: list[int], check_all: bool) -> Head:
        seen = self._seen
        readable: list[_Seen] = []
        damaged: dict[str, str] = {}
        for number in numbers:
            # A lower number may have been reused by a stalled writer, and was never valid.
            if number <= numbers[0] - garbage.COMMITS_KEPT or (readable and not check_all):
                break
            try:
                commit = self._read(number, seen)
                # Falling back to an empty commit would make a damaged run look new.
                if not damaged or commit.catalog.newest:
                    readable.append(commit)
            except DamagedError as error:
                damaged[_path(number)] = str(error)
        if not readable:
            path, problem = next(iter(damaged.items()))
            raise DamagedError(
                f"{self._store.root} has no readable commit: {path} is damaged, as {problem}. "
                "Bring that back from a copy, or delete the whole run to start afresh."
            )
        if self._seen is seen:  # Otherwise another thread has just seen a newer commit.
            self._seen = None if damaged else readable[0]
        return Head(readable[0].catalog, damaged)

    def _read(self, number: int, seen: _Seen | None) -> _Seen:
        started, sealed = time.monotonic(), read_record(self._store, _path(number))
        if seen and seen.sealed == sealed:
            catalog = seen.catalog
        else:
            self._store.sync(COMMITS)
            catalog = read_catalog(sealed)
        if catalog.number != number:
            raise DamagedError("it is another commit's content")
        return _Seen(sealed, catalog, started)


def read_record(store: Store, path: str) -> bytes:
    """Read at most a record's maximum size. A longer file then fails its digest check."""
    return store.read(path, [(0, limits.MAX_RECORD_BYTES)])


def _path(number: int) -> str:
    return f"{COMMITS}/{names.commit_name(number)}"
