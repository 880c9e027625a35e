"""A repository on a store. `docs/architecture.md` explains the order of writes and crashes."""

import logging
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from wdcp.errors import (
    BaseRequiredError,
    DamagedError,
    NotARunError,
    StorageError,
    UnavailableError,
    UsageError,
    VersionError,
)
from wdcp.format import limits, names
from wdcp.format.catalog import Catalog, Lease, PartEntry, read_catalog, seal_catalog
from wdcp.format.names import COMMITS, LEASES, MARKER, PARTS
from wdcp.format.part import read_summary
from wdcp.format.records import seal, unseal
from wdcp.history import changes, garbage
from wdcp.history.changes import Change, Claim, Finish, Forward, Pin, Rollback, Save, Trim
from wdcp.repository import discovery, progress
from wdcp.repository.interface import LEASE_SECONDS, Found, Head, Range
from wdcp.repository.stores.base import NO_SPACE, Store, explaining_errors
from wdcp.repository.url_hints import CHECKPOINT_SUFFIXES

_MARKER_TEXT = b"This is a wdcp run. `wdcp list` shows its checkpoints.\n"
_MAX_RACE_RETRIES = 32
_PARALLEL_REQUESTS = 32

T = TypeVar("T")

logger = logging.getLogger("wdcp")


class StoreBackedRepository:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._marked = False

    def head(self, *, check_all: bool = False) -> Head:
        with explaining_errors(self._store):
            return self._head(check_all)[0]

    def upload(self, part: str, blocks: Iterable[bytes]) -> None:
        with explaining_errors(self._store):
            try:
                self._store.stream(_part_path(part), blocks)
            except FileExistsError:
                raise UsageError(f"The part {part} exists, and parts never change.") from None

    def commit(self, change: Change) -> Catalog:
        with explaining_errors(self._store):
            head = self._commit(change)
        try:
            with explaining_errors(self._store):
                # Delete first, since the marker may need the room.
                self._delete(self._garbage(head, leftovers=isinstance(change, Claim)))
                self._write_marker(head.catalog)
        except StorageError as error:
            logger.warning("Old files were not cleaned up; the next save tries again. %s", error)
        return head.catalog

    def read(self, part: str, ranges: Sequence[Range]) -> bytes:
        with explaining_errors(self._store):
            try:
                data = self._store.read(_part_path(part), ranges)
            except FileNotFoundError:
                raise DamagedError("it is missing") from None
        if len(data) != sum(size for _, size in ranges):
            raise DamagedError("it is cut short")
        return data

    def lease(self, parts: Sequence[str]) -> str | None:
        for part in parts:
            _part_path(part)
        name = names.lease_name(time.time() + LEASE_SECONDS, secrets.token_hex(8))
        try:
            self._store.create(f"{LEASES}/{name}", seal(Lease(tuple(parts))), durable=False)
        except OSError:
            return None
        return name

    def release(self, lease: str) -> None:
        if names.lease_expiry(lease) is None:
            raise UsageError(f"{lease!r} is not the name of a lease.")
        with suppress(OSError):  # It expires anyway.
            self._store.delete(f"{LEASES}/{lease}")

    def sweep(self, *, dry_run: bool, trim: Trim | None = None) -> list[str]:
        with explaining_errors(self._store):
            head, highest = self._head()
            if head.damaged:
                raise DamagedError(
                    f"Nothing was deleted, because {next(iter(head.damaged))} is damaged and may "
                    "have needed any file. Save or roll back first."
                )
            if trim and dry_run:
                head = Head(self._apply_change(head, highest + 1, trim, []))
            paths = self._garbage(head, leftovers=True)
            if dry_run:
                return paths
            self._delete(paths)
            if trim:
                self._delete(freed := self._garbage(self._commit(trim), leftovers=True))
                paths += freed
        return paths

    def search(self) -> Iterator[Found]:
        with explaining_errors(self._store):
            yield from discovery.search(self._store, lambda store: type(self)(store).head())

    def close(self) -> None:
        pass

    def _head(self, check_all: bool = False) -> tuple[Head, int]:
        """Return the head, and the highest commit number in use, readable or not."""
        for _ in range(_MAX_RACE_RETRIES):
            if not (numbers := self._commit_numbers()) and self._is_new():
                return Head(Catalog()), 0
            # If a listed commit is gone, newer commits have replaced it, so list again.
            with suppress(FileNotFoundError):
                if numbers:
                    self._store.sync(COMMITS)
                    return self._read_commits(numbers, check_all), numbers[0]
        raise UnavailableError(f"The newest commit of {self._store.root} keeps vanishing.")

    def _commit_numbers(self) -> list[int]:
        numbers = map(names.commit_number, self._store.names(COMMITS))
        return sorted(filter(None, numbers), reverse=True)

    def _is_new(self) -> bool:
        present = set(self._store.names(""))
        if MARKER in present:
            # The marker is written after the first commit, which may be newer than our listing.
            if self._commit_numbers():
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

    def _read_commits(self, numbers: list[int], check_all: bool) -> Head:
        readable: list[Catalog] = []
        damaged: dict[str, str] = {}
        for number in numbers:
            # A lower number may have been reused by a stalled writer, and was never valid.
            if number <= numbers[0] - garbage.COMMITS_KEPT or (readable and not check_all):
                break
            path = _commit_path(number)
            try:
                catalog = read_catalog(self._read_record(path))
                if catalog.number != number:
                    raise DamagedError("it is another commit's content")
                # Falling back to an empty commit would make a damaged run look new.
                if catalog.timeline or not damaged:
                    readable.append(catalog)
            except DamagedError as error:
                damaged[path] = str(error)
        if not readable:
            path, problem = next(iter(damaged.items()))
            raise DamagedError(
                f"{self._store.root} has no readable commit: {path} is damaged, as {problem}. "
                "Bring that back from a copy, or delete the whole run to start afresh."
            )
        return Head(readable[0], damaged)

    def _commit(self, change: Change | Trim) -> Head:
        entries: list[PartEntry] = []
        for _ in range(_MAX_RACE_RETRIES):
            head, highest = self._head()
            catalog = self._apply_change(head, highest + 1, change, entries)
            if catalog is head.catalog:
                return head
            path, sealed = _commit_path(catalog.number), seal_catalog(catalog)
            with suppress(FileExistsError):
                if isinstance(change, Save | Forward | Finish):  # These free nothing.
                    self._store.create(path, sealed)
                else:
                    self._create_making_room(path, sealed, head)
                # The number may have been free only because garbage collection deleted it. If a
                # higher commit exists, loop to check whether that one includes our change.
                numbers = self._commit_numbers()
                if numbers[:1] == [catalog.number]:
                    return Head(read_catalog(sealed))
                if garbage.is_false_fallback(catalog.number, numbers):
                    self._store.delete(path)
        raise UnavailableError(f"Others keep committing to {self._store.root} first.")

    def _create_making_room(self, path: str, sealed: bytes, head: Head) -> None:
        """Write a commit. If the disk is full, delete garbage, and then the fallback commits."""
        if self._create_if_room(path, sealed):
            return
        self._delete(self._garbage(head, leftovers=True))
        if self._create_if_room(path, sealed):
            return
        # `garbage.is_false_fallback` relies on the oldest being deleted first.
        for number in () if head.damaged else sorted(self._commit_numbers()):
            if number < head.catalog.number:
                self._store.delete(_commit_path(number))
        self._store.create(path, sealed)

    def _create_if_room(self, path: str, data: bytes) -> bool:
        try:
            self._store.create(path, data)
        except OSError as error:
            if error.errno in NO_SPACE:
                return False
            raise
        return True

    def _apply_change(
        self, head: Head, number: int, change: Change | Trim, entries: list[PartEntry]
    ) -> Catalog:
        catalog = head.catalog
        match change:
            case Save():
                changes.check_save(change)
                if not entries and changes.may_commit(change.id, catalog):
                    entries += _map_files(self._describe, change.parts)
                return changes.save(catalog, number, change, entries, time.time())
            case Forward():
                if not entries and catalog.position == change.start:
                    entries += _map_files(self._describe, change.parts)
                return changes.forward(catalog, number, change, entries)
            case Rollback():
                return changes.rollback(catalog, number, change)
            case Pin():
                return changes.pin(catalog, number, change)
            case Finish():
                return changes.finish(catalog, number, change)
            case Claim():
                uncommitted = self._has_uncommitted(head)
                return changes.claim(catalog, number, change, has_uncommitted=uncommitted)
            case Trim():
                uncommitted = change.drop_uncommitted and self._has_uncommitted(head)
                return changes.trim(catalog, number, change, has_uncommitted=uncommitted)

    def _has_uncommitted(self, head: Head) -> bool:
        # The parts of a damaged commit would look uncommitted.
        files = () if head.damaged else self._store.names(PARTS)
        return any(garbage.part_is_uncommitted(file, head.catalog) for file in files)

    def _describe(self, part: str) -> PartEntry:
        """Build a part's catalog entry from the stored file, without trusting its writer."""
        try:
            size = self._store.size(_part_path(part))
            summary, digest = read_summary(part, size, lambda *where: self.read(part, [where]))
        except (FileNotFoundError, DamagedError) as error:
            raise BaseRequiredError(
                f"The part {part} did not arrive whole: {error}. Do all ranks share one store?"
            ) from error
        return PartEntry(size, digest, summary.state_bytes, summary.parent, summary.sources)

    def _write_marker(self, catalog: Catalog) -> None:
        # The run may have been recreated since we last saw its marker.
        known = self._marked and catalog.number > 1
        if catalog.timeline and not known and MARKER not in self._store.names(""):
            with suppress(FileExistsError):
                self._store.create(MARKER, _MARKER_TEXT)
        self._marked = bool(catalog.timeline)

    def _garbage(self, head: Head, *, leftovers: bool) -> list[str]:
        """List the files to delete. `leftovers` adds all unfinished ones that may be abandoned."""
        if head.damaged:
            return []
        catalog, now, store = head.catalog, time.time(), self._store

        def is_leftover(folder: str, file: str) -> bool:
            unfinished = leftovers and garbage.is_unfinished(file)
            return unfinished and not store.is_being_written(f"{folder}/{file}")

        # List leases after committing, so that any reader whose lease we miss sees the commit.
        leases = store.names(LEASES)
        expired = [file for file in leases if garbage.lease_is_garbage(file, now)]
        parts = [
            file
            for file in (*store.names(PARTS), *(store.unfinished(PARTS) if leftovers else ()))
            if garbage.part_is_garbage(file, catalog) or is_leftover(PARTS, file)
        ]
        for file in leases:
            if parts and file not in expired and names.lease_expiry(file):
                parts = self._not_leased(parts, file)
        commits = [
            file
            for file in store.names(COMMITS)
            if garbage.commit_is_garbage(file, catalog) or is_leftover(COMMITS, file)
        ]
        found = {PARTS: parts, COMMITS: commits, LEASES: expired}
        paths = [f"{folder}/{file}" for folder, files in found.items() for file in sorted(files)]
        return [*paths, *filter(garbage.marker_is_garbage, store.names("") if leftovers else ())]

    def _not_leased(self, parts: list[str], lease: str) -> list[str]:
        try:
            held = set(unseal(self._read_record(f"{LEASES}/{lease}"), Lease).parts)
        except (FileNotFoundError, DamagedError, VersionError):
            # Keep everything: a missing lease may have been renewed under a name that we missed.
            return []
        return [part for part in parts if part not in held]

    def _read_record(self, path: str) -> bytes:
        """Read at most a record's maximum size. A longer file then fails its digest check."""
        return self._store.read(path, [(0, limits.MAX_RECORD_BYTES)])

    def _delete(self, paths: Sequence[str]) -> None:
        _map_files(self._store.delete, paths)


def _map_files(request: Callable[[str], T], files: Sequence[str]) -> list[T]:
    """Make a request for each file, in parallel if there are so many that latency adds up."""
    if len(files) <= _PARALLEL_REQUESTS:
        return list(progress.noting(map(request, files)))
    with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
        return list(progress.noting(pool.map(request, files)))


def _commit_path(number: int) -> str:
    return f"{COMMITS}/{names.commit_name(number)}"


def _part_path(part: str) -> str:
    if not names.parse_part(part):
        raise UsageError(f"{part!r} is not the name of a part.")
    return f"{PARTS}/{part}"
