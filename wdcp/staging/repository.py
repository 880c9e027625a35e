"""A repository that commits saves to a fast folder, and forwards them to the store behind it.

The staged run continues the store's: it has the same part names, and its checkpoints keep their
ids when they are forwarded. `docs/architecture.md` explains why that is safe.
"""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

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
from wdcp.repository.retry import TryAgainError
from wdcp.repository.tasks import Flag, Task
from wdcp.staging import shipment
from wdcp.staging.folder import Folder, FolderError, Status
from wdcp.staging.forwarder import HURRY, Forwarder
from wdcp.staging.shipment import STAGED_SETTINGS, holds, is_reached
from wdcp.staging.uploads import POLL_SECONDS, Uploader, rank_of, upload_for_leader

_FRESH_SECONDS = 0.5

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
        # The last writer for which the folder failed, and the last that has finished leaving it.
        self._unstaged_writer = self._handed_over_writer = ""
        # The store's catalog as last seen, and the folder's status just before that was read.
        self._stored = Catalog()
        self._status_at_head: Status | None = None
        # If the last head was ahead of the store: the store's position then, and the folder's.
        self._lead: tuple[Position, Position] | None = None
        self._commit_lock, self._closed = threading.Lock(), Flag()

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
        is_ahead = staged and staged.epoch > head.catalog.epoch
        self._lead = (head.catalog.position, staged.position) if staged and is_ahead else None
        return Head(shipment.combined(staged, head.catalog)) if staged else head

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
            raise TryAgainError(f"{self._folder.path} failed: {error}.") from error

    def commit(self, change: Change) -> Catalog:
        with self._commit_lock:
            if not isinstance(change, Claim | Save):
                self.drain()  # Any other change is made in the store, after the staged saves.
            elif staged := self._try_to_stage(change):
                return staged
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
            hurry = partial(self._folder.note, HURRY)
            self._wait(hurry, self._folder.status, lambda status: is_reached(status.stored, save))
        forwarder = self._forwarder
        self._stored = forwarder.stored if forwarder else self._inner.head().catalog
        if not holds(self._stored, save):
            raise BaseRequiredError(
                f"Either {self._folder.path} has lost it, or another writer has taken the run over."
            )

    def drain(self) -> None:
        """Wait until all that can be forwarded has been. Raise if the store has refused it."""
        if forwarder := self._forwarder:
            self._wait(forwarder.hurry, lambda: forwarder.status, lambda _: forwarder.is_idle)

    def forward_leftovers(self) -> None:
        """Start to forward what an earlier process staged, unless forwarding is under way."""
        with self._commit_lock:
            self._take_over_leftovers()

    def read(self, part: str, ranges: Sequence[Range]) -> bytes:
        with suppress(FolderError):
            if self._folder.has_intact(part):
                return self._folder.read(part, ranges)
        return self._inner.read(part, ranges)

    def is_remote(self, part: str) -> bool:
        return bool(self._folder.status()) and not self._folder.has(part)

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
        with self._commit_lock, suppress(FolderError):
            status = self._folder.status()
            if not (self._is_leader and status) or (writer and status.writer not in (writer, "")):
                return
            if self._is_spent(status):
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
        followed, status = self._folder.followed(), self._folder.status()
        head = self._inner.head(check_all=check_all)
        self._stored, self._status_at_head = head.catalog, None if head.damaged else status
        if head.damaged or not self._folder.follows(head.catalog.position, followed):
            return head, None
        try:
            staged = self._folder.catalog()
        except FolderError as error:
            logger.warning("The staged steps in %s cannot be used: %s", self._folder.path, error)
            return head, None
        return head, staged if staged.epoch >= head.catalog.epoch else None

    def _try_to_stage(self, change: Claim | Save) -> Catalog | None:
        """Commit to the folder. Return None if the change must go to the store instead."""
        writer = change.id.writer
        if writer != self._unstaged_writer:
            try:
                return self._claim(change) if isinstance(change, Claim) else self._save(change)
            except FolderError as error:
                self._stop_staging(writer, error)
        if writer != self._handed_over_writer:
            self._hand_over(change)
            self._handed_over_writer = writer
        return None

    def _claim(self, change: Claim) -> Catalog:
        """Begin to stage a new writer's saves."""
        _, staged = self._read_both()
        catalog = self._folder.commit(_for_folder(change)) if staged else self._start_afresh(change)
        self._end_forwarding()
        if catalog.timeline and catalog.timeline[-1].id > change.resumed:
            # The resume met damage. Only the checkpoints up to the one it chose are forwarded.
            for resumed in (one for one in catalog.timeline if one.id == change.resumed):
                self._folder.commit(Rollback(SaveId(0, secrets.token_hex(8), 0), resumed.step))
            raise FolderError("the newest checkpoint is damaged")
        self._start_forwarding(change.id.writer, change.settings)
        return catalog

    def _start_afresh(self, change: Claim) -> Catalog:
        """Claim the run in the store, and replace the folder by a run that continues from there."""
        stored, lead = self._stored, self._lead
        if lead and change.id.after == lead[1].epoch:
            # The writer resumed from the folder, which has since been lost or overruled.
            forwarded = [self._forwarder.stored.position] if self._forwarder else []
            if stored.position not in (*lead, *forwarded, Position(change.id.after, None)):
                raise changes.conflict()
            self._skip_lost_steps(change, stored)
        stored = self._stored = self._inner.commit(change)
        try:
            self._inner.commit(Forward(stored.position, stored.position))
        except UsageError as error:
            raise FolderError("the server is too old to take staged steps") from error
        self._end_forwarding()
        self._folder.start_from(seed := shipment.seed(stored))
        return seed

    def _save(self, change: Save) -> Catalog | None:
        """Commit a save to the folder. Return None if its writer is not using that."""
        status = self._folder.status()
        is_staged = status is not None and status.writer == change.id.writer
        if is_staged:
            self._take_over_leftovers()  # A server may have restarted since the last save.
        if not (forwarder := self._forwarder):
            if is_staged and changes.may_commit(change.id, self._stored):
                raise FolderError("its steps cannot be used")
            return None
        if (error := forwarder.error) and not isinstance(error, UnavailableError):
            raise error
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
        # Milestones that have reached the store can leave the folder.
        for checkpoint in catalog.timeline[:-1]:
            if checkpoint.pinned and checkpoint.id <= forwarder.stored.epoch:
                self._folder.commit(Pin(checkpoint.step, pinned=False))
        return catalog

    def _stop_staging(self, writer: str, error: FolderError) -> None:
        if writer != self._unstaged_writer:
            logger.warning(
                "Cannot stage in %s: %s. Saves now go straight to %s, and may be slower.",
                *(self._folder.path, error, self._store.name),
            )
        self._unstaged_writer = writer

    def _hand_over(self, change: Claim | Save) -> None:
        """Forward what can be forwarded, and let this writer go on without the folder."""
        self._take_over_leftovers()
        if forwarder := self._forwarder:
            forwarder.serve("", {})  # The other ranks now upload to the store too.
            self.drain()
            self._skip_lost_steps(change, forwarder.stored)
        uploader = Uploader(self._folder, self._store, self._workers)
        for part in filter(self._folder.has, change.parts if isinstance(change, Save) else ()):
            with suppress(FolderError):  # The commit then asks for the save to be sent again.
                uploader.upload(part)
        self._end_forwarding()
        self._folder.remove()

    def _skip_lost_steps(self, change: Claim | Save, stored: Catalog) -> None:
        """Let a writer past the store's fence, if it resumed from a step that never got there."""
        if not changes.may_commit(change.id, stored) and stored.epoch < change.id.after:
            self._inner.commit(Forward(stored.position, Position(change.id.after, None)))

    def _take_over_leftovers(self) -> None:
        if not self._forwarder and (status := self._folder.status()):
            _, staged = self._read_both()
            if staged:
                self._start_forwarding(status.writer, {})
                self.newest = next(reversed(staged.timeline), None)

    def _start_forwarding(self, writer: str, settings: Mapping[str, Any]) -> None:
        forwarder = Forwarder(self._folder, self._store, self._workers, self._stored, self._ranks)
        forwarder.serve(writer, settings)
        self._forwarder = forwarder

    def _end_forwarding(self) -> None:
        if forwarder := self._forwarder:
            forwarder.stop()
            self._forwarder = self.newest = None
            self._stored = max(self._stored, forwarder.stored, key=lambda one: one.number)

    def _is_spent(self, status: Status) -> bool:
        """Return whether the folder has nothing more for the store, and no later writer has it."""
        if forwarder := self._forwarder:
            return status.writer == forwarder.status.writer and (
                isinstance(forwarder.error, errors.ConflictError)
                or not shipment.pending(self._folder.catalog(), forwarder.stored)
            )
        position = self._stored.position
        return status == self._status_at_head and (
            not self._folder.follows(position) or self._folder.catalog().position == position
        )

    def _wait(
        self,
        hurry: Callable[[], None],
        read_status: Callable[[], Status | None],
        is_done: Callable[[Status], bool],
    ) -> None:
        """Wait for the forwarder, and raise if it fails, unless it is the folder that has."""
        first = seen = read_status()
        began = time.monotonic()
        hurry()
        while first and seen and (status := read_status()):
            is_outage = status.error and status.error[0] == UnavailableError.__name__
            if (
                is_outage
                and status.failures > first.failures
                and time.monotonic() < began + _FRESH_SECONDS
            ):
                first = status  # That attempt began long before this wait, which gets its own.
                hurry()
            if status.error:
                name, message = status.error
                if name == FolderError.__name__:
                    return
                kind = getattr(errors, name, StorageError)
                # An earlier failure of the store may not happen again.
                if status.failures > first.failures or not issubclass(kind, StorageError):
                    raise kind(message)
            if is_done(status):
                return
            if status.progress != seen.progress:
                progress.note()  # This restarts the caller's timeout.
            if self._closed.wait(POLL_SECONDS / 5):
                raise StorageError("The wait for the store was cancelled.")
            seen = status


def _for_folder(change: Claim | Save) -> Claim | Save:
    return replace(change, settings={**change.settings, **STAGED_SETTINGS})
