"""Limits on how many runs a token creates and how many leases it holds.

The counts are kept in memory, so each server has its own, and they begin again at a restart.
"""

import threading
import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from wdcp.errors import LimitError
from wdcp.format.names import FOLDERS, lease_expiry
from wdcp.repository.interface import Repository
from wdcp.repository.stores.base import Store, explaining_errors
from wdcp_server.logs import logger

# How long one upload may search for a deleted run. The next search goes on where it stopped.
_SEARCH_SECONDS = 2


class RunLimit:
    """A run counts against the token that first uploaded to it, until the run is deleted."""

    def __init__(self, root: Store, most: int) -> None:
        self._root, self._most = root, most
        self._created: dict[str, OrderedDict[str, None]] = defaultdict(OrderedDict)
        # Remembering the runs that were admitted spares each later upload a listing.
        self._admitted: set[str] = set()
        self._uploading: list[str] = []
        self._lock = threading.Lock()

    @contextmanager
    def uploading(self, token: str, run: str) -> Iterator[None]:
        """Admit an upload, unless it would create one run too many."""
        self._uploading.append(run)
        try:
            if self._most and run not in self._admitted:
                if not self._exists(run):
                    self._count(token, run)
                self._admitted.add(run)
            yield
        finally:
            self._uploading.remove(run)

    def _count(self, token: str, run: str) -> None:
        deadline, created = time.monotonic() + _SEARCH_SECONDS, self._created[token]
        for _ in range(self._most + 1):
            with self._lock:
                if run in created or len(created) < self._most:
                    created[run] = None
                    return
                other = next(iter(created))
                created.move_to_end(other)
            # A run whose first upload is still arriving may not be in the store yet.
            if other not in self._uploading and not self._exists(other):
                with self._lock:
                    created.pop(other, None)
                    self._admitted.discard(other)
            elif time.monotonic() > deadline:
                break
        raise LimitError(
            f"This token has created {self._most:,} runs, which is the server's limit. Those runs "
            "can still be saved to. Have one deleted from the store, or have --max-runs raised."
        )

    def _exists(self, run: str) -> bool:
        store = self._root.within(run)
        with explaining_errors(store):
            return any(name in FOLDERS for name in store.names(""))


class LeaseLimit:
    """A lease counts against the token that took it, until its file is deleted."""

    def __init__(self, repository_of: Callable[[str], Repository], most: int) -> None:
        self._repository_of, self._most = repository_of, most
        # The run and name of each token's leases, oldest first.
        self._held: dict[str, OrderedDict[tuple[str, str], None]] = defaultdict(OrderedDict)
        self._taking: list[str] = []
        self._lock = threading.Lock()

    def lease(self, token: str, run: str, parts: Sequence[str]) -> str | None:
        """Take a lease. Past the limit, return None as a read-only store does, so reads go on."""
        if not self._most:
            return self._repository_of(run).lease(parts)
        self._delete_oldest_if_expired(token)
        with self._lock:
            if len(self._held[token]) + self._taking.count(token) >= self._most:
                logger.warning(
                    "A reader of %r goes without a lease, because its token holds %d. Give the "
                    "readers several tokens, or raise --max-leases.",
                    *(run, self._most),
                )
                return None
            self._taking.append(token)
        name = None
        try:
            name = self._repository_of(run).lease(parts)
            return name
        finally:
            with self._lock:
                self._taking.remove(token)
                if name:
                    self._held[token][run, name] = None

    def release(self, token: str, run: str, name: str) -> None:
        self._repository_of(run).release(name)
        with self._lock:
            self._held[token].pop((run, name), None)

    def _delete_oldest_if_expired(self, token: str) -> None:
        """Make room for one lease. In a run that nobody saves to, nothing else deletes them."""
        with self._lock:
            oldest = next(iter(self._held[token]), None)
            if not oldest or (lease_expiry(oldest[1]) or 0) > time.time():
                return
            del self._held[token][oldest]
        run, name = oldest
        self._repository_of(run).release(name)
