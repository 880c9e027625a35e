"""Divides the `--memory` budget among cached states and the uploads that will update them."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from wdcp.reader.decoded_state import DecodedState
from wdcp.reader.scrubbing import Scrubber

# Only entries idle this long are evicted, or two active runs could keep evicting each other.
_IDLE_SECONDS = 300

# A run's root and a rank.
Key = tuple[str, int]


@dataclass
class CacheEntry:
    state: DecodedState = field(default_factory=DecodedState)
    scrubber: Scrubber = field(default_factory=Scrubber)
    index_memory: int = 0
    reserved: int = 0
    busy: bool = False
    last_used: float = 0.0

    def clear(self) -> None:
        self.state, self.index_memory = DecodedState(), 0


class CachePool:
    def __init__(self, budget: int) -> None:
        self._budget, self.reserved = budget, 0
        self._entries: dict[Key, CacheEntry] = {}
        self._lock = threading.RLock()

    def find(self, key: Key) -> DecodedState | None:
        entry = self._entries.get(key)
        return entry.state if entry else None

    @contextmanager
    def acquire(self, key: Key) -> Iterator[CacheEntry | None]:
        """Yield the entry for one upload to use, or None if another upload is using it."""
        with self._lock:
            entry = self._entries.setdefault(key, CacheEntry())
            was_busy, entry.busy = entry.busy, True
        if was_busy:
            yield None
            return
        try:
            yield entry
        finally:
            with self._lock:
                self.shrink(entry)
                entry.busy, entry.last_used = False, time.monotonic()
                if not entry.state.name:
                    self._evict(key)

    def can_reserve(self, size: int) -> bool:
        with self._lock:
            excess = self.reserved + size - self._budget
            return excess <= 0 or excess <= sum(self._entries[key].reserved for key in self._idle())

    def make_room(self, size: int) -> bool:
        """Return whether `size` bytes are free, after evicting idle entries if that is enough."""
        with self._lock:
            if not self.can_reserve(size):
                return False
            while self.reserved + size > self._budget:
                self._evict(min(self._idle(), key=lambda key: self._entries[key].last_used))
            return True

    def reserve(self, entry: CacheEntry, size: int) -> bool:
        """Reserve more memory for an entry, if room can be made."""
        with self._lock:
            if not self.make_room(size):
                return False
            self.reserved += size
            entry.reserved += size
            return True

    def shrink(self, entry: CacheEntry) -> None:
        """Release all of an entry's reservation except what its state occupies."""
        with self._lock:
            kept = entry.state.state_bytes + entry.index_memory
            self.reserved -= entry.reserved - kept
            entry.reserved = kept

    def _idle(self) -> list[Key]:
        since = time.monotonic() - _IDLE_SECONDS
        return [key for key, one in self._entries.items() if not one.busy and one.last_used < since]

    def _evict(self, key: Key) -> None:
        self.reserved -= self._entries.pop(key).reserved
