"""The source that follows a run by reading its parts, and replaying each new delta."""

import logging
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from msgspec import structs

from wdcp.codec.workers import Workers
from wdcp.errors import DamagedError, MismatchError, MissingStepError, NotARunError
from wdcp.format import patterns, tree
from wdcp.format.catalog import Catalog, Checkpoint
from wdcp.format.part import Piece
from wdcp.history import plan
from wdcp.history.info import checkpoint_info
from wdcp.reader import casting
from wdcp.reader.checkpoint import CheckpointReader
from wdcp.reader.following.source import Request, Status, Update, cursor_of
from wdcp.reader.parts import reading
from wdcp.reader.replica import Replica, Reserve
from wdcp.repository.client import Run
from wdcp.repository.interface import Head

# How many checkpoints in a row may expire while they are being read, before a poll gives up.
_ATTEMPTS = 3
# A file that seems damaged may only be late, as on a network mount, or may be repaired.
_DAMAGE_RETRY_SECONDS = 30.0

logger = logging.getLogger("wdcp")


class Replay:
    """A source that never waits for news. Only one thread may use it at a time.

    Damage is an error for the first checkpoint, and for the last of a finished run. In between it
    is a warning, because the next base will not depend on it.
    """

    def __init__(
        self,
        run: Run,
        request: Request,
        workers: Workers,
        *,
        prefer_cache: bool = False,
        reserve: Reserve = lambda _: None,
    ) -> None:
        self._run, self._request, self._prefer_cache = run, request, prefer_cache
        self._replica = Replica(workers, reserve)
        # The parts of the last checkpoint that was damaged, and when to try its descendants again.
        self._damaged, self._retry_at = set[str](), 0.0
        self._last_warning = ""

    def poll(self, cursor: str) -> Update | Status:
        for attempt in range(_ATTEMPTS):
            head = None
            try:
                head = self._run.head()
                # A lease would cost more requests than one delta does, and hold up retention.
                with suppress(MissingStepError, NotARunError):  # The checkpoint was deleted.
                    return self._poll(head, cursor, lease=attempt > 0 or not cursor)
            except DamagedError as error:
                if not cursor or (head and head.catalog.finished):
                    raise
                self._warn(
                    f"{error} The follower of {self._run.name} waits for a checkpoint that can be "
                    "read."
                )
                return Status.CURRENT
        self._warn(
            f"The checkpoints of {self._run.name} expire before the follower has read them. Widen "
            "the run's window, or let the follower write to the run, so that it can take a lease."
        )
        return Status.CURRENT

    def close(self) -> None:
        """Do nothing, since the run and the workers are the caller's."""

    def _poll(self, head: Head, cursor: str, *, lease: bool) -> Update | Status:
        catalog = head.catalog
        if head.damaged:  # The commit before it would look like a rollback.
            raise DamagedError(
                f"{next(iter(head.damaged))} is damaged, so the newest step is unknown."
            )
        if not (newest := catalog.newest):
            return Status.EMPTY
        if cursor_of(newest) == cursor:
            return Status.FINISHED if catalog.finished else Status.CURRENT
        if cursor and not catalog.finished and self._needs_damaged(catalog, newest):
            return Status.CURRENT
        try:
            return self._read(head, newest, lease=lease)
        except DamagedError:
            self._damaged = set(newest.parts)
            self._retry_at = time.monotonic() + _DAMAGE_RETRY_SECONDS
            raise

    def _needs_damaged(self, catalog: Catalog, checkpoint: Checkpoint) -> bool:
        chained = plan.chained_parts(catalog, [checkpoint])
        return time.monotonic() < self._retry_at and not self._damaged.isdisjoint(chained)

    def _read(self, head: Head, wanted: Checkpoint, *, lease: bool) -> Update:
        def find(head: Head) -> list[Checkpoint]:
            return [plan.find_id(head.catalog, wanted.id)]

        with reading(self._run, find, head=head, lease=lease) as parts:
            parts.prefers_cache, (checkpoint,) = self._prefer_cache, parts.checkpoints
            reader = CheckpointReader(parts, checkpoint, self._request.rank)
            state = _select(reader.state, self._request.only, checkpoint.step)
            arrays = self._replica.advance(reader, _tensors(reader, state, self._request.dtype))
        self._last_warning = ""
        record = checkpoint_info(parts.catalog, checkpoint)
        return Update(record, cursor_of(checkpoint), state, arrays)

    def _warn(self, message: str) -> None:
        if message != self._last_warning:
            logger.warning("%s", message)
        self._last_warning = message


def _select(entries: Mapping[str, tree.Node], only: Sequence[str], step: int) -> tree.Node:
    """Return a dict node of what the patterns match. Each of them must match something."""
    root = patterns.as_node(entries)
    found = set[tree.Path]()
    for pattern in only:
        # A packed container is sent whole, and the follower selects within it.
        if not (paths := [*patterns.find(root, [pattern]), *patterns.find_packed(root, [pattern])]):
            raise MismatchError(
                f"Step {step} has no entry {pattern!r}, and nothing that matches it. It holds "
                f"{', '.join(map(repr, entries))}."
            )
        found.update(paths)
    return patterns.without(root, patterns.others(root, found)) if only else root


def _tensors(reader: CheckpointReader, state: tree.Node, dtype: str | None) -> list[Piece]:
    """List the whole tensors within a node, each with the dtype that the follower gets."""
    tensors = [reader.tensor(name) for name in dict.fromkeys(n for _, n in tree.tensors(state))]
    if not dtype:
        return tensors
    # A selection may hold a quantized tensor's scale without what shows that it is one.
    kept = set[str]().union(
        *(casting.quantized_parts(reader.state[n]) for n in tree.entries(state))
    )
    return [
        structs.replace(one, dtype=dtype)
        if casting.is_castable(one) and one.name not in kept
        else one
        for one in tensors
    ]
