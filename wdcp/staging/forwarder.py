"""The leader's background thread, which brings the store up to date with the staging folder."""

import logging
import time
from collections.abc import Mapping, Set
from contextlib import suppress
from typing import Any

from msgspec import structs

from wdcp.codec.workers import Workers
from wdcp.errors import BaseRequiredError, ConflictError, StorageError, UnavailableError, WdcpError
from wdcp.format.catalog import Catalog
from wdcp.history import plan
from wdcp.reader.leases import ReadLease
from wdcp.repository.client import Run
from wdcp.repository.interface import Durable
from wdcp.repository.tasks import Flag, Task
from wdcp.staging import shipment as shipments
from wdcp.staging.folder import Folder, FolderError, Status
from wdcp.staging.shipment import LocalParts, Shipment
from wdcp.staging.uploads import POLL_SECONDS, Uploader, Watch, rank_of, sent_note

# A lost machine costs more time than this to replace, so more commits would gain little.
INTERVAL_SECONDS = 5.0
# A rank leaves this note to say that it is waiting.
HURRY = "hurry"

logger = logging.getLogger("wdcp")


class Forwarder:
    """Forwards staged checkpoints until it is stopped, or the folder or a rival's save ends it.

    `stored` is the store's catalog. `own_ranks` are the ranks whose parts this process uploads.
    """

    def __init__(
        self, folder: Folder, store: Run, workers: Workers, stored: Catalog, own_ranks: Set[int]
    ) -> None:
        self.stored = stored
        # Why the last attempt failed, if it did. After a `StorageError` there is another attempt.
        self.error: WdcpError | None = None
        self._folder, self._store, self._own_ranks = folder, store, own_ranks
        self._uploader = Uploader(folder, store, workers)
        self._status = Status(folder.identity, "", stored.position, Durable.of(stored))
        self._bytes_per_second = 0.0
        # These count the commits to the folder: all, those forwarded, and those that are awaited.
        self._staged, self._forwarded, self._awaited = 1, 0, 0
        self._stop = Flag()
        self._thread: Task[None] | None = None

    @property
    def status(self) -> Status:
        return self._status

    @property
    def is_idle(self) -> bool:
        """Whether there is nothing more that it can forward."""
        return self._stop.is_set or self._forwarded == self._staged

    def serve(self, writer: str, settings: Mapping[str, Any]) -> None:
        """Stage this writer's saves from now on. Its settings are added to earlier writers'."""
        earlier = self._folder.status() or self._status
        settings = {**earlier.settings, **settings}
        self._status = structs.replace(self._status, writer=writer, settings=settings)
        self._folder.publish(self._status)
        self._thread = self._thread or Task(self._run, "wdcp-forwarder")

    def note_commit(self) -> None:
        self._staged += 1

    def hurry(self) -> None:
        """Forward the newest checkpoint at once."""
        self._awaited = self._staged

    def stop(self) -> None:
        """End the thread. A commit that it has begun may still arrive."""
        self._stop.is_set = True

    def _run(self) -> None:
        with suppress(WdcpError):  # An earlier life may have died in the middle of an upload.
            self._store.sweep()
        due = 0.0
        while not self._stop.wait(POLL_SECONDS / 2):
            if self.is_idle:
                continue
            if self._folder.read_note(HURRY) is not None:
                self._folder.forget(HURRY)
                self.hurry()
            if self._is_urgent or time.monotonic() >= due:
                began = time.monotonic()
                try:
                    due = began + INTERVAL_SECONDS * self._forward()
                except Exception as error:
                    due = began + INTERVAL_SECONDS
                    self._fail(error if isinstance(error, WdcpError) else FolderError(repr(error)))

    def _fail(self, error: WdcpError) -> None:
        """Tell those who wait. Only a failure of the store is worth another attempt."""
        # The store's client warns of an outage itself.
        is_refusal = isinstance(error, StorageError) and not isinstance(error, UnavailableError)
        if is_refusal and not (self.error or self._stop.is_set):
            logger.warning("Steps are only staged until the store takes them again. %s", error)
        self.error, self._awaited = error, 0
        described = type(error).__name__, str(error)
        self._publish(wanted=(), failures=self._status.failures + 1, error=described)
        if not isinstance(error, StorageError):
            self.stop()

    @property
    def _is_urgent(self) -> bool:
        return self._awaited > self._forwarded

    def _forward(self) -> bool:
        """Make one commit to the store. Return False if it should be tried again at once."""
        commits, urgent, staged = self._staged, self._is_urgent, self._folder.catalog()
        speed, local = self._bytes_per_second, self._local_parts(staged)
        shipment = shipments.next_shipment(staged, self.stored, speed, local, urgent=urgent)
        if shipment.checkpoints and not (
            self._upload(shipment, staged, urgent) and self._commit(shipment, staged)
        ):
            return False
        if not shipments.pending(staged, self.stored):
            self._forwarded = commits
        return bool(shipment.checkpoints)

    def _local_parts(self, staged: Catalog) -> LocalParts:
        present, standalone = self._folder.parts(), set()
        reused = {source for entry in staged.parts.values() for source in entry.sources}
        for part in (reused & present) - self.stored.parts.keys():
            with suppress(FolderError):  # A later save may have dropped it.
                summary, _ = self._folder.summary(part)
                if not (summary.parent or summary.sources):
                    standalone.add(part)
        return LocalParts(present, standalone)

    def _upload(self, shipment: Shipment, staged: Catalog, urgent: bool) -> bool:
        """See to it that a shipment's parts are in the store. Return False if it is out of date."""
        ids = {checkpoint.id for checkpoint in shipment.checkpoints}
        needed = plan.needed_parts(staged, [one for one in staged.timeline if one.id in ids])
        lease = ReadLease(Run(self._folder.run, str(self._folder.path), timeout=5), sorted(needed))
        try:
            with self._folder.failing_as_folder():
                lease.keep_alive()
            if not needed <= self._folder.catalog().parts.keys():
                return False
            self._uploader.sent &= shipment.parts.keys()
            sources = {part: self.stored.parts[part].size for part in needed & {*self.stored.parts}}
            self._publish(wanted=(*shipment.parts,), compacted=shipment.compacted, sources=sources)
            began, watch = time.monotonic(), Watch(self._folder)
            nbytes = sum(shipment.parts[part] for part in self._unsent())
            while unsent := self._unsent():
                # A wait may call for another shipment, but only the link's speed can tell.
                is_overtaken = self._is_urgent and not urgent and self._bytes_per_second > 0
                if self._stop.is_set or is_overtaken:
                    return False
                others = {*map(rank_of, unsent)} - self._own_ranks
                busy = {rank for rank in others if watch.is_alive(rank)}
                self._uploader.advance([p for p in unsent if rank_of(p) not in busy], self._status)
                if busy or time.monotonic() - self._store.retrier.last_progress < 1:
                    self._publish(progress=self._status.progress + 1)
                with self._folder.failing_as_folder():
                    lease.keep_alive()
            if nbytes and not shipment.compacted:
                self._bytes_per_second = nbytes / (time.monotonic() - began)
            return True
        finally:
            lease.release()

    def _unsent(self) -> list[str]:
        notes, sent = set(self._folder.notes()), self._uploader.sent
        return [p for p in self._status.wanted if p not in sent and sent_note(p) not in notes]

    def _commit(self, shipment: Shipment, staged: Catalog) -> bool:
        if self._stop.is_set:  # The folder may hold another writer's run by now.
            return False
        change = shipments.as_change(shipment, staged, self.stored, self._status.settings)
        # Noted first, so that the staged run stays valid wherever this process dies.
        self._folder.may_follow(change.end)
        try:
            self.stored, is_stored = self._store.commit(change), True
        except ConflictError:
            # The last commit of an earlier life may have arrived late.
            stored = self._store.head().catalog
            if stored.position == change.start or not self._folder.follows(stored.position):
                raise
            self.stored, is_stored = stored, False
        except BaseRequiredError as error:
            raise FolderError(f"the store cannot take its checkpoints. {error}") from error
        self._folder.has_followed(self.stored.position)
        self.error, durable = None, Durable.of(self.stored, since=time.time())
        self._publish(stored=self.stored.position, durable=durable, wanted=(), error=None)
        for note in self._folder.notes():
            if note.startswith(sent_note("")):
                self._folder.forget(note)
        return is_stored

    def _publish(self, **changes: Any) -> None:
        """Update the status, and tell the other ranks unless a later writer has the folder."""
        self._status, shown = structs.replace(self._status, **changes), self._folder.status()
        if not self._stop.is_set and (not shown or shown.writer == self._status.writer):
            self._folder.publish(self._status)
