"""Sharing `--memory` among replicas and the uploads on their way to them."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from wdcp.reader.scrubbing import Scrubber
from wdcp_server.replica import Replica

# Two live runs that do not both fit must not keep evicting each other.
_IDLE_SECONDS = 300

# A run and a rank.
Key = tuple[str, int]


@dataclass
class Slot:
    replica: Replica = field(default_factory=Replica)
    scrubber: Scrubber = field(default_factory=Scrubber)
    reserved: int = 0
    busy: bool = False
    used: float = 0.0


class Replicas:
    def __init__(self, memory: int) -> None:
        self._memory, self.reserved = memory, 0
        self._slots: dict[Key, Slot] = {}
        self._lock = threading.Lock()

    def find(self, key: Key) -> Replica | None:
        slot = self._slots.get(key)
        return slot.replica if slot else None

    @contextmanager
    def taking(self, key: Key) -> Iterator[Slot | None]:
        """Yield the slot for one upload to use, or None if another upload is using it."""
        with self._lock:
            slot = self._slots.setdefault(key, Slot())
            taken, slot.busy = slot.busy, True
        if taken:
            yield None
            return
        try:
            yield slot
        finally:
            self.settle(slot)
            with self._lock:
                slot.busy, slot.used = False, time.monotonic()
                if not slot.replica.name:
                    self._drop(key)

    def could_reserve(self, size: int) -> bool:
        with self._lock:
            return self._could_reserve(size)

    def reserve(self, slot: Slot, size: int) -> bool:
        """Give a slot more room, taking it from idle replicas if that is enough."""
        with self._lock:
            if not self._could_reserve(size):
                return False
            while self.reserved + size > self._memory:
                self._drop(min(self._idle(), key=lambda key: self._slots[key].used))
            self.reserved += size
            slot.reserved += size
            return True

    def settle(self, slot: Slot) -> None:
        """Take back all of a slot's room but what its replica fills."""
        with self._lock:
            kept = slot.replica.state_bytes + slot.replica.index_memory
            self.reserved -= slot.reserved - kept
            slot.reserved = kept

    def _could_reserve(self, size: int) -> bool:
        lacking = self.reserved + size - self._memory
        return lacking <= 0 or lacking <= sum(self._slots[key].reserved for key in self._idle())

    def _idle(self) -> list[Key]:
        since = time.monotonic() - _IDLE_SECONDS
        return [key for key, one in self._slots.items() if not one.busy and one.used < since]

    def _drop(self, key: Key) -> None:
        self.reserved -= self._slots.pop(key).reserved
