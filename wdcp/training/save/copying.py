"""Copying live tensors into their buffers: at once, or while training goes on."""

import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from wdcp.errors import UsageError
from wdcp.training.adapters.base import Adapter, Buffer, Copier, Source


class Copy(NamedTuple):
    source: Source
    buffer: Buffer


def copy_now(copies: Sequence[Copy]) -> None:
    adapters = {source.adapter for source, _ in copies}
    _copy(copies, {adapter: adapter.copying() for adapter in adapters})


def _copy(copies: Sequence[Copy], copiers: Mapping[Adapter, Copier]) -> None:
    with ExitStack() as stack:
        copy = {adapter: stack.enter_context(copier) for adapter, copier in copiers.items()}
        for source, buffer in copies:
            copy[source.adapter](source.value, buffer)


class LateCopy:
    """Made in the training thread and run in another, before the next optimizer step."""

    def __init__(self, copies: Sequence[Copy]) -> None:
        self._copies = copies
        self._versions = [source.adapter.version(source.origin) for source, _ in copies]
        self._copiers = {
            adapter: adapter.copying_later(
                [one.value for one, _ in copies if one.adapter is adapter]
            )
            for adapter in {source.adapter for source, _ in copies}
        }
        self._done, self._lock = threading.Event(), threading.Lock()
        self._changed: list[str] | None = None

    def run(self) -> None:
        try:
            _copy(self._copies, self._copiers)
        finally:
            self._done.set()

    def abandon(self) -> None:
        """Nobody is to wait for this copy, nor to trust it."""
        with self._lock:
            self._changed = [source.piece.name for source, _ in self._copies]
        self._done.set()

    def before_step(self) -> float:
        """Wait until the tensors may change, and return how many seconds that took."""
        started = time.perf_counter()
        try:
            self._done.wait()
        except BaseException:
            self.abandon()
            raise
        self._find_changes()
        return time.perf_counter() - started

    def confirm(self) -> None:
        """Call this as late as possible, because a change is counted only once it is complete."""
        if changed := self._find_changes():
            raise UsageError(
                f"{changed[0]} was changed between save() and the next optimizer.step(), while "
                "overlap=True was still reading it. Call wait() before such a change."
            )

    def _find_changes(self) -> list[str]:
        with self._lock:
            if self._changed is None:
                self._changed = [
                    source.piece.name
                    for (source, _), version in zip(self._copies, self._versions, strict=True)
                    if source.adapter.version(source.origin) != version
                ]
            return self._changed
