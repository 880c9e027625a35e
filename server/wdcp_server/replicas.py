"""Sharing `--memory` among replicas and the uploads on their way to them."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from wdcp.replay.recheck import Rechecker
from wdcp_server.replica import Replica

# Two live runs that do not both fit must not keep evicting each other.
_IDLE_SECONDS = 300

# A run and a rank.
Key = tuple[str, int]


@dataclass
class Slot:
    replica: Replica = field(default_factory=Replica)
    rechecker: Rechecker = field(default_factory=Rechecker)
    state_bytes: int = 0
    upload_bytes: int = 0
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
            with self._lock:
                self.reserved -= slot.upload_bytes
                slot.upload_bytes, slot.busy, slot.used = 0, False, time.monotonic()
                if not slot.replica.name:
                    self._drop(key)

    def reserve(self, slot: Slot, *, state_bytes: int = 0, upload_bytes: int = 0) -> bool:
        """Grow a slot's state to at least `state_bytes`, and its upload by `upload_bytes`."""
        with self._lock:
            growth = max(state_bytes - slot.state_bytes, 0)
            idle_since = time.monotonic() - _IDLE_SECONDS
            while self.reserved + growth + upload_bytes > self._memory:
                idle = [
                    key
                    for key, one in self._slots.items()
                    if not one.busy and one.used < idle_since
                ]
                if not idle:
                    return False
                self._drop(min(idle, key=lambda key: self._slots[key].used))
            self.reserved += growth + upload_bytes
            slot.state_bytes += growth
            slot.upload_bytes += upload_bytes
            return True

    def _drop(self, key: Key) -> None:
        self.reserved -= self._slots.pop(key).state_bytes
