"""Ending a rank that has been told to stop, and cannot finish its step because a peer has died."""

import logging
import os
import secrets
import signal
import threading
from contextlib import suppress

from wdcp.errors import UnavailableError
from wdcp.repository.tasks import Task
from wdcp.training.distributed.coordinator import Coordinator
from wdcp.training.loop.steps import Loop

_BEAT_SECONDS = 1.0
# Together these stay well within the 30 s that torchrun and Kubernetes allow after SIGTERM.
_BEATS_UNTIL_DEAD, _BEATS_UNTIL_EXIT = 10, 3

logger = logging.getLogger("wdcp")


class Watchdog:
    """Sends this rank's heartbeat, and after a signal checks that the other ranks are alive.

    The heartbeat has its own thread, so a long step does not look like a death. Each rank listens
    only to the next one, and tells all the others if that one falls silent.
    """

    def __init__(self, ranks: Coordinator) -> None:
        self._ranks, self._next_rank = ranks, (ranks.rank + 1) % ranks.size
        self._loop: Loop | None = None
        # The loop's signal, and how many beats the next rank has missed since it came.
        self._signal = self._missed = 0
        self._closed = threading.Event()
        # These are two threads because a call to a store whose host has died may never return.
        jobs = (self._exchange_beats, self._watch) if ranks.size > 1 else ()
        self._tasks = [Task(job, "wdcp-watchdog") for job in jobs]

    def watch(self, loop: Loop) -> None:
        self._loop, self._signal, self._missed = loop, 0, 0

    def close(self) -> None:
        self._closed.set()
        for task in self._tasks:
            task.ends_within(_BEAT_SECONDS)

    def _exchange_beats(self) -> None:
        ranks, last_beat = self._ranks, b""
        own_key, next_key = f"beat/{ranks.rank}", f"beat/{self._next_rank}"
        with suppress(UnavailableError):  # Without the store, all further beats are missed.
            while not self._closed.wait(_BEAT_SECONDS):
                ranks.put(own_key, secrets.token_bytes(8))
                if not self._signal:
                    continue
                if ranks.has(next_key) and (beat := ranks.get(next_key)) != last_beat:
                    last_beat, self._missed = beat, 0
                dead_key = f"{ranks.session}/dead"
                if ranks.has(dead_key):
                    ranks.dead_rank = int(ranks.get(dead_key))
                elif ranks.dead_rank is not None:
                    ranks.put(dead_key, str(ranks.dead_rank).encode())

    def _watch(self) -> None:
        ranks = self._ranks
        while ranks.dead_rank is None:
            if self._closed.wait(_BEAT_SECONDS):
                return
            self._signal = self._signal or (self._loop.preemption.poll() if self._loop else 0)
            self._missed += bool(self._signal)
            if self._missed >= _BEATS_UNTIL_DEAD:
                ranks.dead_rank = self._next_rank
        # Our own waits for other ranks now fail. A loop that still runs is stuck in a collective.
        closed = self._closed.wait(_BEATS_UNTIL_EXIT * _BEAT_SECONDS)
        if not closed and self._loop and self._loop.running:
            logger.error(
                "Stopping for %s without a last save, because rank %d has died.",
                *(signal.Signals(self._signal).name, ranks.members[ranks.dead_rank]),
            )
            os._exit(128 + self._signal)
