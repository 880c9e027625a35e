"""A repository wrapper that limits the total size of a run's parts."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress

from wdcp.errors import LimitError
from wdcp.format.names import PARTS, parse_part
from wdcp.repository.interface import HOW_TO_FREE_SPACE, Repository, RepositoryWrapper
from wdcp.repository.stores.base import Store, explaining_errors

# The store is listed again once this server has used this share of the room that was left. Other
# servers fill the run too, so listings become more frequent as it nears its limit.
_ROOM_PER_LISTING = 0.25
# A listing also forgets the parts that retention has deleted, which bounds the memory for them.
_UPLOADS_PER_LISTING = 1000


class QuotaRepository(RepositoryWrapper):
    """A part counts towards the limit from its first byte, whether or not it is committed."""

    def __init__(self, inner: Repository, store: Store, max_bytes: int) -> None:
        super().__init__(inner)
        self._store, self._max_bytes = store, max_bytes
        self._stored: dict[str, int] = {}
        self._arriving: dict[tuple[str, object], int] = {}
        # The total and the number of parts at which the next listing is due.
        self._recount_at_bytes = self._recount_at_parts = 0
        self._lock = threading.Lock()

    def upload(self, part: str, blocks: Iterable[bytes]) -> None:
        key = part, object()  # Two uploads can have the same name.
        with self._lock:
            self._arriving[key] = 0
        try:
            self._inner.upload(part, self._counted(key, blocks))
            with self._lock:
                self._stored[part] = self._arriving.pop(key)
        finally:
            with self._lock:
                self._arriving.pop(key, None)

    def _recount(self) -> None:
        """List the stored parts again, because retention and other servers change them too."""
        sizes = {}
        # A part appears in the store just before its upload ends, and must not count twice.
        arriving = {part for part, _ in self._arriving} - self._stored.keys()
        for name in filter(parse_part, set(self._store.names(PARTS)) - arriving):
            with suppress(FileNotFoundError):
                sizes[name] = self._stored.get(name) or self._store.size(f"{PARTS}/{name}")
        self._stored = sizes
        room = self._max_bytes - self._total()
        self._recount_at_bytes = min(self._total() + int(_ROOM_PER_LISTING * room), self._max_bytes)
        self._recount_at_parts = len(sizes) + _UPLOADS_PER_LISTING

    def _total(self) -> int:
        return sum(self._stored.values()) + sum(self._arriving.values())

    def _counted(self, key: tuple[str, object], blocks: Iterable[bytes]) -> Iterator[bytes]:
        for block in blocks:
            with self._lock, explaining_errors(self._store):
                self._arriving[key] += len(block)
                is_due = self._total() > self._recount_at_bytes
                if is_due or len(self._stored) > self._recount_at_parts:
                    self._recount()
                if self._total() > self._max_bytes:
                    self._inner.close()  # This finishes the deletions that were left for later.
                    self._recount()
                total = self._total()
            if total > self._max_bytes:
                raise LimitError(
                    f"This would take the run past the server's limit of {self._max_bytes:,} "
                    f"bytes. Its saved steps are intact. {HOW_TO_FREE_SPACE} Otherwise, have "
                    "--max-run-size raised."
                )
            yield block
