"""Accounts for what followers use of `--memory`. The cache comes first, because saves need it."""

import threading
from dataclasses import dataclass
from weakref import WeakSet

from wdcp.errors import LimitError
from wdcp.repository.interface import Push
from wdcp_server.cache.pool import CachePool


@dataclass(eq=False)
class Reservation:
    nbytes: int = 0


class SpareMemory:
    """Counts each reservation and push until it is freed, which a stalled call may put off."""

    def __init__(self, cache: CachePool) -> None:
        self._cache, self._lock = cache, threading.RLock()
        self._counted = WeakSet[Reservation | Push]()

    @property
    def nbytes(self) -> int:
        with self._lock:
            return sum(one.nbytes for one in self._counted)

    def resize(self, reservation: Reservation, nbytes: int) -> None:
        """Change a reservation's size. Raise `LimitError` if there is no room for that."""
        with self._lock:
            growth = nbytes - reservation.nbytes
            if growth > 0 and not self._cache.make_room(self.nbytes + growth):
                raise LimitError("The server's --memory has no room for the tensors to push.")
            reservation.nbytes = nbytes
            self._counted.add(reservation)

    def count(self, push: Push) -> None:
        with self._lock:
            self._counted.add(push)

    def is_overdrawn(self) -> bool:
        """Return whether the cache has grown into this memory, and has nothing idle to evict."""
        return not self._cache.make_room(self.nbytes)
