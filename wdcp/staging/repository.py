"""A repository that commits saves to a fast folder, and forwards them to the store behind it.

The staged run continues the store's: it has the same part names, and its checkpoints keep their
ids when they are forwarded. `docs/architecture.md` explains why that is safe.
"""

import logging
import secrets
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from wdcp import errors
from wdcp.codec.workers import Workers
from wdcp.errors import BaseRequiredError, StorageError, UnavailableError, UsageError
from wdcp.format.catalog import Catalog, Checkpoint, Position
from wdcp.format.names import SaveId, parse_part
from wdcp.history import changes
from wdcp.history.changes import Change, Claim, Forward, Pin, Rollback, Save, Trim
from wdcp.repository import progress
from wdcp.repository.client import Run
from wdcp.repository.interface import Durable, Found, Head, Range
from wdcp.repository.tasks import Flag, Task
from wdcp.staging import shipment
from wdcp.staging.folder import Folder, FolderError
from wdcp.staging.forwarder import HURRY, Forwarder
from wdcp.staging.shipment import STAGED_SETTINGS, holds, is_reached
from wdcp.staging.uploads import POLL_SECONDS, Uploader, rank_of, upload_for_leader

logger = logging.getLogger("wdcp")


class StagedRepository:
    """Stages the run of `store` under `root`. Of a job's ranks, only the leader commits."""

    def __init__(self, root: str, store: Run, workers: Workers, *, is_leader: bool = True) -> None:
        # The caller retries its own calls. Only the background work goes through `store`.
        self._store, self._inner, self._workers = store, store.repository, workers
        self._folder, self._is_leader = Folder(root, store.identity), is_leader
        self._forwarder: Forwarder | None = None
        # The newest staged checkpoint, while this process is forwarding.
        self.newest: Checkpoint | None = None
        # The ranks whose parts this process stages.
        self._ranks = {0} if is_leader else set()
        # The writer that has had to go on without the folder.
        self._unstaged_writer = ""
        # The store's catalog as last seen, and the epoch of the last head if that was staged.
        self._stored, self._staged_epoch = Catalog(), -1
        # The digests of the parts in the last head, and of those in the folder that are intact.
        self._digests: dict[str, bytes] = {}
        self._intact: dict[str, bytes | None] = {}
        self._commit_lock, self._check_lock, self._closed = (
            threading.Lock(),
            threading.Lock(),
            Flag(),
        )

    @property
    def durable(self) -> Durable:
        forwarder = self._forwarder
        status = forwarder.status if forwarder else self._is_helping and self._folder.status()
        if status and status.stored.epoch >= self._stored.epoch:
            return status.durable
        return Durable.of(self._stored)

    @property
    def stored(self) -> Catalog:
        """The store's catalog, as this process last saw it."""
        forwarder = self._forwarder
        return forwarder.stored if forwarder else self._stored

    @property
    def is_forwarding(self) -> bool:
        forwarder = self._forwarder
        return bool(forwarder and not forwarder.is_idle)

    @property
    def _is_helping(self) -> bool:
        return not self._is_leader and bool(self._ranks)

    def head(self, *, check_all: bool = False) -> Head:
        """Return the store's head, with any staged checkpoints that continue it."""
        head, staged = self._read_both(check_all)
        self._staged_epoch = staged.epoch if staged and staged.epoch > head.catalog.epoch else -1
        if staged:
            head = Head(shipment.combined(staged, head.catalog))
        self._digests = {part: entry.digest for part, entry in head.catalog.parts.items()}
        return head

    def upload(self, part: str, blocks: Iterable[bytes]) -> None:
        parsed, status = parse_part(part), self._folder.status()
        if not (parsed and status and parsed[0].writer == status.writer != self._unstaged_writer):
            return self._inner.upload(part, blocks)
        if not self._is_leader and parsed[1] not in self._ranks:
            uploader = Uploader(self._folder, self._store, self._workers)
            help_leader = partial(
                upload_for_leader, self._folder, uploader, parsed[1], self._closed
            )
            Task(help_leader, "wdcp-forwarder")
        self._ranks.add(rank_of(part))
        try:
            self._folder.upload(part, blocks)
        except FolderError as error:
            self._stop_staging(status.writer, error)
            # The blocks are used up, so the caller has to encode the part again.
            raise UnavailableError(f"{self._folder.path} failed: {error}.") from error

    def commit(self, change: Change) -> Catalog:
        with self._commit_lock:
            if not isinstance(change, Claim | Save):
                self.drain()
            elif change.id.writer != self._unstaged_writer:
                try:
                    if (
                        catalog := self._claim(change)
                        if type(change) is Claim
                        else self._save(change)
                    ):
                        return catalog
                except FolderError as error:
                    self._stop_staging(change.id.writer, error)
            if isinstance(change, Claim | Save) and change.id.writer == self._unstaged_writer:
                self._hand_over(change)
            self._stored = self._inner.commit(change)
            return self._stored

    def flush(self, save: SaveId) -> None:
        """Wait until a committed save is in the store. Raise `BaseRequiredError` if it is lost."""
        if holds(self._stored, save):
            return
        if self._is_leader:
            self.forward_leftovers()
            self.drain()
        else:
            self._wait_for_leader(save)
        forwarder = self._forwarder
        self._stored = forwarder.stored if forwarder else self._inner.head().catalog
        if not holds(self._stored, save):
            raise BaseRequiredError(f"{self._folder.path} lost it before it reached the store.")

    def drain(self) -> None:
        """Wait until all that can be forwarded has been. Raise if the store has refused it."""
        if not (forwarder := self._forwarder):
            return
        forwarder.hurry()
        seen = None
        while forwarder.is_running and not forwarder.is_idle:
            seen = self._pause(seen, forwarder.status.progress)
        if forwarder.error and not isinstance(forwarder.error, FolderError):
            raise forwarder.error

    def forward_leftovers(self) -> None:
        """Start to forward what an earlier process staged, unless forwarding is under way."""
        with self._commit_lock:
            self._take_over_leftovers()

    def read(self, part: str, ranges: Sequence[Range]) -> bytes:
        with suppress(FolderError):
            if self._has_good_copy(part):
                return self._folder.read(part, ranges)
        return self._inner.read(part, ranges)

    def lease(self, parts: Sequence[str]) -> str | None:
        return self._inner.lease(parts)

    def release(self, lease: str) -> None:
        self._inner.release(lease)

    def sweep(self, *, dry_run: bool, trim: Trim | None = None) -> list[str]:
        return self._inner.sweep(dry_run=dry_run, trim=trim)

    def search(self) -> Iterator[Found]:
        return self._inner.search()

    def finish(self, writer: str | None = None) -> None:
        """Remove the staged run if the store has all of it, and no other writer is using it."""
        with self._commit_lock:
            forwarder, status = self._forwarder, self._folder.status()
            if not (forwarder and status and status.writer == forwarder.status.writer):
                return
            with suppress(FolderError):
                is_done = not shipment.pending(self._folder.catalog(), forwarder.stored)
                if is_done and (writer is None or status.writer in (writer, "")):
                    self._end_forwarding()
                    self._folder.remove()

    def close(self) -> None:
        self._closed.is_set = True
        self._store.retrier.cancel()
        if not self._commit_lock.locked():  # A commit that hangs must not hold up the exit.
            self.finish()
        self._end_forwarding()
        self._folder.run.close()
        self._store.close()

    def _read_both(self, check_all: bool = False) -> tuple[Head, Catalog | None]:
        """Return the store's head, and the staged catalog if that continues it."""
        # A forwarder may move the store on, and drop a note, while the head is on its way.
        followed, head = self._folder.followed(), self._inner.head(check_all=check_all)
        self._stored = head.catalog
        if head.damaged or not self._folder.follows(head.catalog.position, followed):
            return head, None
        try:
            staged = self._folder.catalog()
        except FolderError as error:
            logger.warning("The staged steps in %s cannot be used: %s", self._folder.path, error)
            return head, None
        return head, staged if staged.epoch >= head.catalog.epoch else None

    def _claim(self, change: Claim) -> Catalog:
        head, staged = self._read_both()
        if staged and not (self._forwarder and self._forwarder.error):
            self._forwarder = self._forwarder or self._new_forwarder(head.catalog)
            catalog = self._folder.commit(_for_folder(change))
        else:
            if not staged and change.id.after == self._staged_epoch:
                raise changes.conflict()  # It resumed from steps that the store has overruled.
            catalog = self._start_afresh(change, staged)
        forwarder = self._forwarder
        assert forwarder
        if [one.id for one in catalog.timeline[-1:]] not in ([change.resumed], []):
            # The resume met damage. Only the checkpoints up to the one it chose are forwarded.
            for resumed in (one for one in catalog.timeline if one.id == change.resumed):
                self._folder.commit(Rollback(SaveId(0, secrets.token_hex(8), 0), resumed.step))
            raise FolderError("the newest checkpoint is damaged")
        forwarder.serve(change.id.writer, change.settings)
        return catalog

    def _start_afresh(self, change: Claim, staged: Catalog | None) -> Catalog:
        self._end_forwarding()
        if staged:  # Forwarding had failed, and gets another try.
            self._forwarder = self._new_forwarder(self._stored)
            return self._folder.commit(_for_folder(change))
        try:
            stored = self._stored = self._inner.commit(change)
            self._inner.commit(Forward(stored.position, stored.position))
        except UsageError as error:
            raise FolderError("the server is too old to take staged steps") from error
        self._folder.start_from(seed := shipment.seed(stored))
        self._forwarder = self._new_forwarder(stored)
        return seed

    def _save(self, change: Save) -> Catalog | None:
        """Commit a save to the folder. Return None if its writer never used that."""
        status = self._folder.status()
        if status and status.writer == change.id.writer:
            self._take_over_leftovers()  # A server may have restarted since the last save.
        if not (forwarder := self._forwarder):
            return None
        if forwarder.error:
            raise forwarder.error
        if not status:
            raise FolderError("it is gone")
        if not all(map(self._folder.has, change.parts)):
            staged = self._folder.catalog()
            if not (changes.may_commit(change.id, staged) or changes.has_committed(change, staged)):
                raise changes.conflict()
            raise FolderError("not every rank could write to it")
        catalog = self._folder.commit(_for_folder(change))
        forwarder.note_commit()
        self.newest = catalog.timeline[-1]
        for checkpoint in catalog.timeline[:-1]:
            if checkpoint.pinned and checkpoint.id <= forwarder.stored.epoch:
                self._folder.commit(Pin(checkpoint.step, pinned=False))
        self._digests = {part: entry.digest for part, entry in catalog.parts.items()}
        return catalog

    def _take_over_leftovers(self) -> None:
        if not self._forwarder and (status := self._folder.status()):
            head, staged = self._read_both()
            if staged:
                self._forwarder = self._new_forwarder(head.catalog)
                self._forwarder.serve(status.writer, {})
                self.newest = next(reversed(staged.timeline), None)

    def _new_forwarder(self, stored: Catalog) -> Forwarder:
        return Forwarder(self._folder, self._store, self._workers, stored, self._ranks)

    def _end_forwarding(self) -> None:
        if forwarder := self._forwarder:
            forwarder.stop()
            self._forwarder = self.newest = None
            self._stored = max(self._stored, forwarder.stored, key=lambda one: one.number)

    def _stop_staging(self, writer: str, error: FolderError) -> None:
        if writer != self._unstaged_writer:
            logger.warning(
                "Cannot stage in %s: %s. Saves now go straight to %s, and may be slower.",
                *(self._folder.path, error, self._store.name),
            )
        self._unstaged_writer = writer

    def _hand_over(self, change: Claim | Save) -> None:
        """Forward what can be forwarded, and let this writer go on without the folder."""
        if not (forwarder := self._forwarder):
            return
        forwarder.serve("", change.settings)  # The other ranks now upload to the store too.
        self.drain()
        stored, after = forwarder.stored, change.id.after
        if not changes.may_commit(change.id, stored) and stored.epoch < after:
            # The writer resumed from a step that will never reach the store.
            forwarder.stored = self._inner.commit(Forward(stored.position, Position(after, None)))
        uploader = Uploader(self._folder, self._store, self._workers)
        for part in filter(self._folder.has, change.parts if isinstance(change, Save) else ()):
            with suppress(FolderError):  # The commit then asks for the save to be sent again.
                uploader.upload(part)
        self._end_forwarding()
        self._folder.remove()
        if forwarder.has_compacted and isinstance(change, Save):
            raise BaseRequiredError("The store's chunks are not where the staged ones were.")

    def _wait_for_leader(self, save: SaveId) -> None:
        self._folder.note(HURRY)
        seen = None
        while (status := self._folder.status()) and not is_reached(status.stored, save):
            if status.error:
                kind, message = status.error
                if kind == FolderError.__name__:
                    return
                raise getattr(errors, kind, StorageError)(message)
            seen = self._pause(seen, status.progress)

    def _pause(self, seen: int | None, count: int) -> int:
        """Wait a moment. The caller's timeout is restarted if the forwarder's count has grown."""
        if count != seen:
            progress.note()
        if self._closed.is_set:
            raise StorageError("The wait for the store was cancelled.")
        time.sleep(POLL_SECONDS / 5)
        return count

    def _has_good_copy(self, part: str) -> bool:
        """Check a staged part once, so that the store's copy is read in place of a damaged one."""
        if not self._folder.has(part):
            return False
        with self._check_lock:
            if part not in self._intact:
                self._intact = {p: d for p, d in self._intact.items() if p in self._digests}
                self._intact[part] = None
                for _ in progress.noting(self._folder.checked_blocks(part)):
                    pass
                self._intact[part] = self._folder.summary(part)[1]
            digest = self._intact[part]
        return digest is not None and self._digests.get(part, digest) == digest


def _for_folder(change: Claim | Save) -> Claim | Save:
    return replace(change, settings={**change.settings, **STAGED_SETTINGS})
