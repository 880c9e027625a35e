"""Uploads staged parts to the store. Each rank uploads its own, when the leader asks for them."""

import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial

from wdcp.codec.workers import Workers
from wdcp.errors import DamagedError, UsageError, WdcpError
from wdcp.format.names import parse_part
from wdcp.format.part import read_index
from wdcp.reader.decoded_state import DecodedState
from wdcp.reader.parts import OpenPart
from wdcp.repository.client import Run
from wdcp.repository.interface import Range
from wdcp.repository.tasks import Flag, Task
from wdcp.staging.folder import Folder, FolderError, Status

POLL_SECONDS = 0.05
_AT_ONCE = 4
# The leader uploads the parts of a rank that has shown no sign of life for this long.
_SILENT_SECONDS = 3.0


def rank_of(part: str) -> int:
    return (parse_part(part) or (None, -1))[1]


def sent_note(part: str) -> str:
    return f"sent-{part}"


class _UnwantedError(WdcpError):
    """Ends an upload that the leader no longer wants, so that it leaves the link to others."""


class Uploader:
    """Runs a few uploads at a time. Call `advance` often, to start more and to hear of failures."""

    def __init__(self, folder: Folder, store: Run, workers: Workers) -> None:
        self._folder, self._store, self._workers = folder, store, workers
        self._running: dict[str, Task[None]] = {}
        self._unwanted: set[str] = set()
        self.sent: set[str] = set()

    def advance(self, parts: Iterable[str], status: Status) -> None:
        """Upload more of these wanted parts, and wait a moment for that."""
        self._unwanted = self._running.keys() - status.wanted
        for part in parts:
            # Compaction holds a rank's whole state in memory, so it runs alone.
            if part in status.compacted:
                room, upload = 1, partial(self._compact, part, status)
            else:
                room, upload = _AT_ONCE, partial(self.upload, part)
            if part not in self.sent and part not in self._running and len(self._running) < room:
                self._running[part] = Task(upload, "wdcp-forward")
        if not self._running:
            time.sleep(POLL_SECONDS)
        for at, (part, task) in enumerate(list(self._running.items())):
            if task.ends_within(0 if at else POLL_SECONDS):
                del self._running[part]
                # A part that is no longer wanted may have left the folder, which is no failure.
                if part in status.wanted and not isinstance(task.exception(), _UnwantedError):
                    task.result()
                    self.sent.add(part)

    def upload(self, part: str) -> None:
        self._send(part, partial(self._folder.checked_blocks, part))

    def _compact(self, part: str, status: Status) -> None:
        """Decode the staged part that `part` replaces, and upload its state as a base."""
        state = self._decoded(status.compacted[part])
        state.name = part
        self._send(part, partial(state.as_base, status.sources, self._workers))

    def _send(self, part: str, make_blocks: Callable[[], Iterable[bytes]]) -> None:
        def while_wanted() -> Iterator[bytes]:
            for block in make_blocks():
                if part in self._unwanted:
                    raise _UnwantedError(part)
                yield block

        # If the part exists, an earlier attempt or an earlier life has uploaded it.
        with suppress(UsageError):
            self._store.upload_again(part, while_wanted)

    def _decoded(self, part: str) -> DecodedState:
        chain = [self._folder.summary(part)]
        while parent := chain[0][0].parent:
            chain.insert(0, self._folder.summary(parent))
        state = DecodedState()
        try:
            for summary, digest in chain:
                index = read_index(summary, partial(self._read_range, summary.name))
                state.apply(OpenPart(summary, index), digest, self._read, self._workers)
        except DamagedError as error:
            raise FolderError(str(error)) from error
        return state

    def _read(self, part: str, ranges: Sequence[Range]) -> bytes:
        return (self._folder if self._folder.has_intact(part) else self._store).read(part, ranges)

    def _read_range(self, part: str, offset: int, size: int) -> bytes:
        return self._folder.read(part, [(offset, size)])


def upload_for_leader(folder: Folder, uploader: Uploader, rank: int, stop: Flag) -> None:
    """Upload this rank's parts as they are wanted. After a failure, the leader takes over."""
    with suppress(WdcpError):
        while not stop.is_set:
            status = folder.status()
            own = [part for part in status.wanted if rank_of(part) == rank] if status else []
            uploader.sent &= {*own}
            if not status or uploader.sent >= {*own}:
                stop.wait(2 * POLL_SECONDS)
                continue
            folder.note(f"alive-{rank}", secrets.token_bytes(8))
            before = set(uploader.sent)
            uploader.advance(own, status)
            for part in uploader.sent - before:
                folder.note(sent_note(part))


class Watch:
    """Tells the leader which ranks are uploading their own parts."""

    def __init__(self, folder: Folder) -> None:
        self._folder, self._started = folder, time.monotonic()
        self._seen: dict[int, tuple[bytes | None, float]] = {}

    def is_alive(self, rank: int) -> bool:
        sign, now = self._folder.read_note(f"alive-{rank}"), time.monotonic()
        last, since = self._seen.setdefault(rank, (sign, self._started))
        if sign != last:
            self._seen[rank] = sign, (since := now)
        return now - since < _SILENT_SECONDS
