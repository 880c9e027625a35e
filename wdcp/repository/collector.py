"""Garbage collection: finds the files that a run no longer needs, and deletes them."""

import logging
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from wdcp.errors import DamagedError, VersionError, WdcpError
from wdcp.format import names
from wdcp.format.catalog import Catalog, Lease
from wdcp.format.names import COMMITS, LEASES, PARTS
from wdcp.format.records import unseal
from wdcp.history import garbage
from wdcp.repository.commit_log import CommitLog, read_record
from wdcp.repository.interface import Head
from wdcp.repository.stores.base import Store, explaining_errors
from wdcp.repository.tasks import Flag, Task

# A background collection waits this long, so that one batch holds the garbage of several saves.
BATCH_SECONDS = 2.0
_FINISH_SECONDS = 5.0
# Listing the parts takes time in proportion to their number. For each so many checkpoints in a run,
# one collection after a listing therefore considers only the parts that it knows of.
_CHECKPOINTS_PER_SKIPPED_LISTING = 64

logger = logging.getLogger("wdcp")


class GarbageCollector:
    """Deletes a run's garbage, at once or in the background. Many threads can use it at once."""

    def __init__(self, store: Store, log: CommitLog) -> None:
        self._store, self._log = store, log
        self._lock = threading.Lock()
        # The files in `parts/` as last listed, with those that were committed or deleted since.
        self._known = set[str]()
        self._listings_to_skip = 0
        self._task: Task[None] | None = None
        self._is_due, self._hurry = False, Flag()

    def find(self, head: Head, *, leftovers: bool) -> list[str]:
        """List the files to delete. `leftovers` adds all unfinished ones that may be abandoned."""
        unfinished = self._store.unfinished(PARTS) if leftovers else []
        return self._select(head, [*self._store.names(PARTS), *unfinished], leftovers=leftovers)

    def sweep(self, head: Head, *, leftovers: bool) -> list[str]:
        """Delete the files that `find` lists, and return their paths."""
        self._delete(paths := self.find(head, leftovers=leftovers))
        return paths

    def note_committed(self, parts: Iterable[str]) -> None:
        with self._lock:
            self._known.update(parts)

    def collect(self, head: Head) -> None:
        """Delete what saves have dropped. In a large run, this seldom lists the parts."""
        paths = self._select(head, self._unneeded_parts(head.catalog), leftovers=False)
        self._delete(paths)
        with self._lock:
            self._known.difference_update(path.removeprefix(f"{PARTS}/") for path in paths)

    def collect_later(self) -> None:
        """Have a background thread collect soon. The thread ends when no more is due."""
        with self._lock:
            self._is_due = True
            if not self._task or self._task.done():
                self._hurry = Flag()
                self._task = Task(self._collect_while_due, "wdcp-collect")

    def finish(self) -> None:
        """Start any collection that is due, and wait a few seconds for it."""
        with self._lock:
            task, self._hurry.is_set = self._task, True
        if task:
            task.ends_within(_FINISH_SECONDS)

    def _collect_while_due(self) -> None:
        while True:
            self._hurry.wait(BATCH_SECONDS)
            self._is_due = False
            with warning_on_failure(self._store):
                # The run may even have been deleted and started again, so the head is read anew.
                self.collect(self._log.head()[0])
            with self._lock:
                if not self._is_due:
                    self._task = None
                    return

    def _unneeded_parts(self, catalog: Catalog) -> set[str]:
        """Return the files in `parts/` that the catalog does not list, as far as they are known."""
        listed = []
        if self._listings_to_skip > 0:
            self._listings_to_skip -= 1
        else:
            # A set keeps the catalog's own strings, which are then compared much faster.
            listed = [*catalog.parts, *self._store.names(PARTS)]
            self._listings_to_skip = len(catalog.checkpoints) // _CHECKPOINTS_PER_SKIPPED_LISTING
        with self._lock:
            self._known.update(listed)
            return self._known.difference(catalog.parts)

    def _select(self, head: Head, part_files: Iterable[str], *, leftovers: bool) -> list[str]:
        """Return the paths of the garbage among these parts, and of all other garbage."""
        if head.damaged:
            return []
        catalog, now, store = head.catalog, time.time(), self._store

        def is_leftover(folder: str, file: str) -> bool:
            unfinished = leftovers and garbage.is_unfinished(file)
            return unfinished and not store.is_being_written(f"{folder}/{file}")

        parts = [
            file
            for file in part_files
            if garbage.part_is_garbage(file, catalog) or is_leftover(PARTS, file)
        ]
        # List leases after the commit, so that any reader whose lease we miss sees the commit.
        leases = store.names(LEASES) if parts or leftovers else []
        expired = [file for file in leases if garbage.lease_is_garbage(file, now)]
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
            held = set(unseal(read_record(self._store, f"{LEASES}/{lease}"), Lease).parts)
        except (FileNotFoundError, DamagedError, VersionError):
            # Keep everything: a missing lease may have been renewed under a name that we missed.
            return []
        return [part for part in parts if part not in held]

    def _delete(self, paths: list[str]) -> None:
        if paths:
            self._store.delete_many(paths)


@contextmanager
def warning_on_failure(store: Store) -> Iterator[None]:
    """Log a failure to clean up after a commit. The commit itself has succeeded."""
    try:
        with explaining_errors(store):
            yield
    except WdcpError as error:
        logger.warning("Old files were not cleaned up; the next save tries again. %s", error)
