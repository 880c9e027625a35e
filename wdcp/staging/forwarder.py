"""The leader's background thread, which brings the store up to date with the staging folder."""

import time
from collections.abc import Mapping, Set
from contextlib import suppress
from typing import Any

from msgspec import structs

from wdcp.codec.workers import Workers
from wdcp.errors import BaseRequiredError, ConflictError, UnavailableError, WdcpError
from wdcp.format.catalog import Catalog
from wdcp.history import plan
from wdcp.reader.leases import ReadLease
from wdcp.repository.client import Run
from wdcp.repository.interface import Durable
from wdcp.repository.tasks import Flag, Task
from wdcp.staging import shipment as shipments
from wdcp.staging.folder import Folder, FolderError, Status
from wdcp.staging.shipment import Shipment
from wdcp.staging.uploads import POLL_SECONDS, Uploader, Watch, rank_of, sent_note

# A lost machine costs more time than this to replace, so more commits would gain little.
INTERVAL_SECONDS = 5.0
# How much longer `wait()` may take in order to store the whole window, and not only its end.
_SPARE_URGENT_SECONDS = 2.0
# A rank leaves this note to say that it is waiting.
HURRY = "hurry"


class Forwarder:
    """Forwards staged checkpoints until it is stopped, or `error` ends it.

    `stored` is the store's catalog. `own_ranks` are the ranks whose parts this process uploads.
    """

    def __init__(
        self, folder: Folder, store: Run, workers: Workers, stored: Catalog, own_ranks: Set[int]
    ) -> None:
        self.stored = stored
        self.error: WdcpError | None = None
        # Whether any part in the store is laid out differently from its staged copy.
        self.has_compacted = False
        self._folder, self._store, self._own_ranks = folder, store, own_ranks
        self._uploader, self._settings = Uploader(folder, store, workers), dict[str, Any]()
        self._status = Status(folder.identity, "", stored.position, Durable.of(stored))
        self._bytes_per_second, self._may_compact = 0.0, True
        # These count the commits to the folder: all, those forwarded, and those that are awaited.
        self._staged, self._forwarded, self._awaited = 1, 0, 0
        self._stop = Flag()
        self._thread: Task[None] | None = None

    @property
    def status(self) -> Status:
        return self._status

    @property
    def is_running(self) -> bool:
        return self._thread is not None and not self._stop.is_set

    @property
    def is_idle(self) -> bool:
        """Whether there is nothing more that it can forward."""
        return bool(self.error) or self._forwarded == self._staged

    def serve(self, writer: str, settings: Mapping[str, Any]) -> None:
        """Stage this writer's saves from now on, and forward them with its settings."""
        self._settings = dict(settings)
        self._publish(writer=writer)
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
        due = 0.0
        try:
            with suppress(WdcpError):  # An earlier life may have died in the middle of an upload.
                self._store.sweep()
            while not self._stop.wait(POLL_SECONDS / 2):
                if self.is_idle:
                    continue
                if self._folder.read_note(HURRY) is not None:
                    self._folder.forget(HURRY)
                    self.hurry()
                if self._is_urgent or time.monotonic() >= due:
                    began = time.monotonic()
                    # The store's client warns of an outage. Saves go on, and so does this.
                    with suppress(UnavailableError):
                        due = began + INTERVAL_SECONDS * self._forward()
        except Exception as error:
            self.error = error if isinstance(error, WdcpError) else FolderError(repr(error))
            if not self._stop.is_set:
                self._publish(wanted={}, error=(type(self.error).__name__, str(self.error)))

    @property
    def _is_urgent(self) -> bool:
        return self._awaited > self._forwarded

    def _forward(self) -> bool:
        """Make one commit to the store. Return False if it should be tried again at once."""
        commits, urgent, staged = self._staged, self._is_urgent, self._folder.catalog()
        spare = self._bytes_per_second * (_SPARE_URGENT_SECONDS if urgent else INTERVAL_SECONDS)
        local = self._folder.parts() if self._may_compact else ()
        shipment = shipments.next_shipment(staged, self.stored, spare, urgent=urgent, local=local)
        is_empty = not shipment.checkpoints
        if not (
            is_empty or (self._upload(shipment, staged, urgent) and self._commit(shipment, staged))
        ):
            return False
        if not shipments.pending(staged, self.stored):
            self._forwarded = commits
        return not is_empty

    def _upload(self, shipment: Shipment, staged: Catalog, urgent: bool) -> bool:
        """See to it that a shipment's parts are in the store. Return False if it is out of date."""
        needed = plan.needed_parts(staged, shipment.checkpoints)
        lease = ReadLease(Run(self._folder.run, str(self._folder.path), timeout=5), sorted(needed))
        try:
            with self._folder.failing_as_folder():
                lease.keep_alive()
            if not needed <= self._folder.catalog().parts.keys():
                return False
            self._uploader.sent &= shipment.parts.keys()
            self.has_compacted |= bool(shipment.compacted)
            wanted = {part: part in shipment.compacted for part in shipment.parts}
            self._publish(wanted=wanted, sources=self._reusable(staged))
            began, watch = time.monotonic(), Watch(self._folder)
            nbytes = sum(shipment.parts[part] for part in self._unsent())
            while unsent := self._unsent():
                if self._stop.is_set or (self._is_urgent and not urgent):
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

    def _reusable(self, staged: Catalog) -> dict[str, int]:
        """Return the stored parts that a compacted part may point into, with their sizes."""
        stored = self.stored.parts
        return {
            part: entry.size
            for part, entry in staged.parts.items()
            if part in stored and stored[part].digest == entry.digest
        }

    def _commit(self, shipment: Shipment, staged: Catalog) -> bool:
        change = shipments.as_change(shipment, staged, self.stored, self._settings)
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
            # A part that was uploaded as a delta cannot be replaced by its compacted form.
            if not (shipment.compacted and self._may_compact):
                raise FolderError(f"the store cannot take its checkpoints. {error}") from error
            self._may_compact = False
            return False
        self._folder.has_followed(self.stored.position)
        self._publish(
            stored=self.stored.position,
            durable=Durable.of(self.stored, since=time.time()),
            wanted={},
        )
        for note in self._folder.notes():
            if note.startswith(sent_note("")):
                self._folder.forget(note)
        self._may_compact = True
        return is_stored

    def _publish(self, **changes: Any) -> None:
        self._status = structs.replace(self._status, **changes)
        self._folder.publish(self._status)
