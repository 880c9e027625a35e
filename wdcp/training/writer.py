"""One writer's saves, from snapshot to commit."""

import itertools
import logging
import secrets
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from wdcp.codec.encoder import PartEncoder, Past
from wdcp.codec.snapshot import Snapshot
from wdcp.codec.workers import Workers
from wdcp.errors import BaseRequiredError
from wdcp.format.catalog import Catalog, Checkpoint
from wdcp.format.names import SaveId, part_name
from wdcp.format.part import Pieces, Stored
from wdcp.history import plan
from wdcp.history.changes import Save, with_overrides
from wdcp.history.retention import is_milestone
from wdcp.replay.reader import DamagedPartError, read_part
from wdcp.replay.recheck import Rechecker
from wdcp.repository.interface import Offer
from wdcp.repository.run import Run

logger = logging.getLogger("wdcp")


class Writer:
    """Not for use by two threads at once."""

    def __init__(self, run: Run, workers: Workers, overrides: Mapping[str, Any]) -> None:
        self._run, self._workers, self._overrides = run, workers, overrides
        self._token, self._serials = secrets.token_hex(8), itertools.count(1)
        self._catalog = Catalog()
        self._after = self._resumed = 0
        self._last: Checkpoint | None = None
        self._past, self._replicated = Past(), False
        self._rechecker = Rechecker()

    def continue_from(
        self, catalog: Catalog, checkpoint: Checkpoint, chunks: dict[Pieces, list[Stored]]
    ) -> None:
        self._after, self._resumed = catalog.moved, checkpoint.id
        self._remember(catalog, checkpoint, Past(chunks))

    def doubt_parent(self) -> None:
        """Make the next save a base."""
        self._past = replace(self._past, parent=None, arrays={})

    def base_is_due(self, step: int) -> bool:
        settings = with_overrides(self._catalog.settings, self._overrides)
        return (
            not (self._last and self._past.parent)
            or plan.replay(self._catalog, self._last) >= settings.max_replay
            or is_milestone(step, self._last.step, settings.keep_every)
        )

    def write(
        self,
        snapshot: Snapshot,
        step: int,
        metrics: Mapping[str, float],
        confirm: Callable[[], None] | None,
    ) -> tuple[PartEncoder, int]:
        """Make a snapshot durable. Return the part that was sent, and the bytes that were stored.

        `confirm` can still call the save off, just before its commit.
        """
        base_is_due, delta = self.base_is_due(step), self._past
        # Until this save is known to have committed, the next cannot build on anything.
        self.doubt_parent()
        # A server with a replica makes the base from a delta.
        as_delta = delta.parent and (self._replicated or not base_is_due)
        write = partial(self._write, snapshot, step, metrics, confirm)
        for past in (delta, self._past) if as_delta else (self._past,):
            try:
                return write(past, fold=base_is_due and past.parent is not None)
            except BaseRequiredError as error:
                logger.info("Step %d is sent again, as a base. %s", step, error)
            except DamagedPartError as error:
                logger.warning("%s Step %d is stored in full, without it.", error, step)
        return write(Past(), fold=False)

    def _write(
        self,
        snapshot: Snapshot,
        step: int,
        metrics: Mapping[str, float],
        confirm: Callable[[], None] | None,
        past: Past,
        *,
        fold: bool,
    ) -> tuple[PartEncoder, int]:
        save, attempts = SaveId(self._after, self._token, next(self._serials)), itertools.count()
        part, receipt = self._run.upload(
            lambda: PartEncoder(part_name(save, 0, next(attempts)), snapshot, past, self._workers),
            Offer(past.parent, snapshot.nbytes, fold),
        )
        # A replica has decoded all that the base points at.
        if not (past.parent or receipt.replicated):
            self._rechecker.recheck(part, partial(read_part, self._run), self._workers)
        if confirm:
            confirm()
        catalog = self._run.commit(
            Save(save, step, (part.name,), self._resumed, metrics, self._overrides)
        )
        self._rechecker.note_written(part.size)
        self._replicated = receipt.replicated
        for checkpoint in catalog.checkpoints:
            if part.name in checkpoint.parts:
                chunks = _unplaced(part) if receipt.folded else part.chunks
                self._remember(catalog, checkpoint, Past(chunks, {}, part.name, snapshot.bundles))
                return part, plan.stored_bytes(catalog, checkpoint)
        return part, part.size  # Another writer has moved the run on, and dropped it already.

    def _remember(self, catalog: Catalog, checkpoint: Checkpoint, past: Past) -> None:
        sources = plan.needed_sizes(catalog, [checkpoint])
        self._catalog, self._last, self._past = catalog, checkpoint, replace(past, sources=sources)


def _unplaced(part: PartEncoder) -> dict[Pieces, list[Stored]]:
    """The server stored other bytes under this part's name, so no base may point into it."""
    return {
        pieces: [one._replace(part="") if one.part == part.name else one for one in records]
        for pieces, records in part.chunks.items()
    }
