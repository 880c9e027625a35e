"""A repository on a store. `docs/architecture.md` explains the order of writes and crashes."""

import secrets
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial

from wdcp.errors import (
    BaseRequiredError,
    ConflictError,
    DamagedError,
    UnavailableError,
    UsageError,
)
from wdcp.format import names
from wdcp.format.catalog import Catalog, Lease, PartEntry
from wdcp.format.names import LEASES, PARTS
from wdcp.format.part import read_summary
from wdcp.format.records import seal
from wdcp.history import changes, garbage
from wdcp.history.changes import Change, Claim, Finish, Forward, Pin, Rollback, Save, Trim
from wdcp.repository import discovery, progress
from wdcp.repository.collector import GarbageCollector, warning_on_failure
from wdcp.repository.commit_log import MAX_RACE_RETRIES, CommitLog
from wdcp.repository.interface import LEASE_SECONDS, Found, Head, Range
from wdcp.repository.stores.base import NO_SPACE, Store, explaining_errors

_PARALLEL_REQUESTS = 32
# This much of the end of an upload holds its summary, unless it has very many sources.
_TAIL_BYTES = 2048
# Only the leader commits, so the other ranks' memory of their uploads needs a limit.
_MAX_TAILS = 256

# Returns the catalog entries of the parts that a change adds.
_Describe = Callable[[], list[PartEntry]]


class StoreBackedRepository:
    """Many threads can use it at once.

    In a folder requests are cheap, so a save reads all that it needs and deletes what it frees. On
    a remote store, a save relies on what this object has seen, and leaves deletion for later.
    """

    def __init__(self, store: Store) -> None:
        self._store, self._remote = store, "://" in store.root
        self._log = CommitLog(store, remote=self._remote)
        self._collector = GarbageCollector(store, self._log)
        # The size and last bytes of each part that was uploaded here, and is not committed yet.
        self._tails = OrderedDict[str, tuple[int, bytes]]()

    def head(self, *, check_all: bool = False) -> Head:
        with explaining_errors(self._store):
            return self._log.head(check_all=check_all)[0]

    def upload(self, part: str, blocks: Iterable[bytes]) -> None:
        size, tail = 0, b""

        def noting_the_tail() -> Iterator[bytes]:
            nonlocal size, tail
            for block in blocks:
                size, tail = size + len(block), (tail + block[-_TAIL_BYTES:])[-_TAIL_BYTES:]
                yield block

        with explaining_errors(self._store):
            try:
                self._store.stream(_part_path(part), noting_the_tail())
            except FileExistsError:
                raise UsageError(f"The part {part} exists, and parts never change.") from None
        if self._remote:
            self._tails[part] = size, tail
            if len(self._tails) > _MAX_TAILS:
                self._tails.popitem(last=False)

    def commit(self, change: Change) -> Catalog:
        with explaining_errors(self._store):
            head = self._commit(change)
        with warning_on_failure(self._store):
            # Delete first, since the marker may need the room.
            if isinstance(change, Save | Forward):
                self._collector.note_committed(change.parts)
                if self._remote:
                    self._collector.collect_later()
                else:
                    self._collector.collect(head)
            else:
                self._collector.sweep(head, leftovers=isinstance(change, Claim))
            self._log.write_marker(head.catalog)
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
            head, highest = self._log.head()
            if head.damaged:
                raise DamagedError(
                    f"Nothing was deleted, because {next(iter(head.damaged))} is damaged and may "
                    "have needed any file. Save or roll back first."
                )
            if dry_run:
                head = Head(self._apply(trim, head, highest + 1, list)) if trim else head
                return self._collector.find(head, leftovers=True)
            paths = self._collector.sweep(head, leftovers=True)
            if trim:
                paths += self._collector.sweep(self._commit(trim), leftovers=True)
        return paths

    def search(self) -> Iterator[Found]:
        with explaining_errors(self._store):
            yield from discovery.search(self._store, lambda store: type(self)(store).head())

    def close(self) -> None:
        """Finish the deletions that saves have left for later. The repository stays usable."""
        self._collector.finish()

    def _commit(self, change: Change | Trim) -> Head:
        parts = change.parts if isinstance(change, Save | Forward) else ()
        describe = cache(partial(self._describe_all, parts))
        if parts and (committed := self._commit_on_presumed_head(change, describe)):
            return Head(committed)
        for _ in range(MAX_RACE_RETRIES):
            head, highest = self._log.head()
            catalog = self._apply(change, head, highest + 1, describe)
            if catalog is head.catalog:
                return head
            if isinstance(change, Save | Forward | Finish):  # These free nothing.
                committed = self._log.append(catalog)
            else:
                committed = self._append_making_room(catalog, head)
            if committed:
                return Head(committed)
        raise UnavailableError(f"Others keep committing to {self._store.root} first.")

    def _commit_on_presumed_head(
        self, change: Change | Trim, describe: _Describe
    ) -> Catalog | None:
        """Try to commit without reading the head. Only success counts, as the head may be stale."""
        if presumed := self._log.presumed_head():
            with suppress(BaseRequiredError, ConflictError, UsageError):
                catalog = self._apply(change, Head(presumed), presumed.number + 1, describe)
                if catalog is not presumed:
                    return self._log.append(catalog)
        return None

    def _append_making_room(self, catalog: Catalog, head: Head) -> Catalog | None:
        """Write a commit. If the disk is full, delete garbage, and then the fallback commits."""
        for make_room in (
            partial(self._collector.sweep, leftovers=True),
            self._log.delete_fallbacks,
        ):
            try:
                return self._log.append(catalog)
            except OSError as error:
                if error.errno not in NO_SPACE:
                    raise
            make_room(head)
        return self._log.append(catalog)

    def _apply(
        self, change: Change | Trim, head: Head, number: int, describe: _Describe
    ) -> Catalog:
        catalog = head.catalog
        match change:
            case Save():
                changes.check_save(change)
                entries = describe() if changes.may_commit(change.id, catalog) else []
                return changes.save(catalog, number, change, entries, time.time())
            case Forward():
                entries = describe() if catalog.position == change.start else []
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

    def _describe_all(self, parts: Sequence[str]) -> list[PartEntry]:
        # Threads pay only for several remote reads, or for very many local ones.
        to_read = sum(part not in self._tails for part in parts)
        if to_read <= (1 if self._remote else _PARALLEL_REQUESTS):
            return list(progress.noting(map(self._describe, parts)))
        with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
            return list(progress.noting(pool.map(self._describe, parts)))

    def _describe(self, part: str) -> PartEntry:
        """Build a part's catalog entry from the stored bytes, without trusting its writer."""

        def read(offset: int, length: int) -> bytes:
            start = offset - (size - len(tail))
            return tail[start:][:length] if start >= 0 else self.read(part, [(offset, length)])

        try:
            uploaded = self._tails.pop(part, None)
            size, tail = uploaded or (self._store.size(_part_path(part)), b"")
            summary, digest = read_summary(part, size, read)
        except (FileNotFoundError, DamagedError) as error:
            raise BaseRequiredError(
                f"The part {part} did not arrive whole: {error}. Do all ranks share one store?"
            ) from error
        return PartEntry(size, digest, summary.state_bytes, summary.parent, summary.sources)


def _part_path(part: str) -> str:
    if not names.parse_part(part):
        raise UsageError(f"{part!r} is not the name of a part.")
    return f"{PARTS}/{part}"
