"""A stored run that may not outgrow a size."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress

from wdcp.errors import LimitError
from wdcp.format.names import PARTS, parse_part
from wdcp.repository.interface import Offer, Receipt
from wdcp.repository.store_backed import StoreBackedRepository
from wdcp.repository.stores.base import Store


class LimitedRepository(StoreBackedRepository):
    """Parts count from their first byte, committed or not. A limit of 0 is none."""

    def __init__(self, store: Store, most_bytes: int) -> None:
        super().__init__(store)
        self._most_bytes = most_bytes
        self._stored: dict[str, int] = {}
        self._arriving: dict[tuple[str, object], int] = {}
        self._lock = threading.Lock()

    def upload(self, part: str, blocks: Iterable[bytes], offer: Offer | None = None) -> Receipt:
        if not self._most_bytes:
            return super().upload(part, blocks, offer)
        this = part, object()
        with self._lock, self._explained():
            self._recount()
            self._arriving[this] = 0
        try:
            receipt = super().upload(part, self._counted(this, blocks), offer)
            with self._lock:
                self._stored[part] = self._arriving.pop(this)
            return receipt
        finally:
            with self._lock:
                self._arriving.pop(this, None)

    def _recount(self) -> None:
        """Retention and other servers change the store too. A part's size never changes."""
        sizes = {}
        # A part shows in the store a moment before its upload ends, and must not count twice.
        arriving = {part for part, _ in self._arriving} - self._stored.keys()
        for name in filter(parse_part, set(self._store.names(PARTS)) - arriving):
            with suppress(FileNotFoundError):
                sizes[name] = self._stored.get(name) or self._store.size(f"{PARTS}/{name}")
        self._stored = sizes

    def _counted(self, this: tuple[str, object], blocks: Iterable[bytes]) -> Iterator[bytes]:
        for block in blocks:
            with self._lock:
                self._arriving[this] += len(block)
                total = sum(self._stored.values()) + sum(self._arriving.values())
            if total > self._most_bytes:
                raise LimitError(
                    f"This would take the run past the server's limit of {self._most_bytes:,} "
                    "bytes. Its saved steps are intact. Unpin some, `wdcp rollback` to the newest "
                    "to drop saves that never finished, `wdcp copy` it to a new run and keep "
                    "fewer there, or have --max-run-size raised."
                )
            yield block
