"""One writer's saves, from snapshot to commit."""

import itertools
import logging
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from wdcp.codec.chunks import CHUNK_ELEMENTS
from wdcp.codec.encoder import PartEncoder, Past
from wdcp.codec.snapshot import Snapshot
from wdcp.codec.workers import Workers
from wdcp.errors import BaseRequiredError
from wdcp.format.catalog import Catalog, Checkpoint
from wdcp.format.names import SaveId, part_name
from wdcp.format.part import Piece, Pieces, Stored
from wdcp.history import plan
from wdcp.history.changes import Save, with_overrides
from wdcp.history.retention import is_milestone
from wdcp.replay import decoder
from wdcp.replay.decoder import History
from wdcp.replay.reader import DamagedPartError, read_part
from wdcp.repository.run import Run

_RECHECK_BYTES = 32 << 20
_RECHECK_BATCH = 16

logger = logging.getLogger("wdcp")


class Writer:
    """Not for use by two threads at once."""

    def __init__(self, run: Run, workers: Workers, overrides: Mapping[str, Any]) -> None:
        self._run, self._workers, self._overrides = run, workers, overrides
        self._token, self._serials = secrets.token_hex(8), itertools.count(1)
        self._catalog = Catalog()
        self._after = self._resumed = 0
        self._last: Checkpoint | None = None
        self._past = Past()
        self._recheck_from, self._recheck_budget = secrets.randbits(32), 0

    def continue_from(
        self, catalog: Catalog, checkpoint: Checkpoint, chunks: dict[Pieces, list[Stored]]
    ) -> None:
        self._after, self._resumed = catalog.moved, checkpoint.id
        self._remember(catalog, checkpoint, Past(chunks))

    def doubt_parent(self) -> None:
        """Make the next save a base."""
        self._past = replace(self._past, parent=None, arrays={})

    def write(self, snapshot: Snapshot, step: int, metrics: Mapping[str, float]) -> set[Piece]:
        """Make a snapshot durable, and return the pieces that are known to have changed."""
        if self._base_is_due(step):
            self.doubt_parent()
        past = self._past
        # Until this save is known to have committed, the next cannot build on anything.
        self.doubt_parent()
        try:
            return self._write(snapshot, step, metrics, past)
        except BaseRequiredError as error:
            logger.info("Step %d is stored in full. %s", step, error)
        except DamagedPartError as error:
            logger.warning("%s Step %d is stored in full, without it.", error, step)
        return self._write(snapshot, step, metrics, Past())

    def _base_is_due(self, step: int) -> bool:
        settings = with_overrides(self._catalog.settings, self._overrides)
        return (
            self._last is None
            or plan.replay(self._catalog, self._last) >= settings.max_replay
            or is_milestone(step, self._last.step, settings.keep_every)
        )

    def _write(
        self, snapshot: Snapshot, step: int, metrics: Mapping[str, float], past: Past
    ) -> set[Piece]:
        save, attempts = SaveId(self._after, self._token, next(self._serials)), itertools.count()
        part = self._run.upload(
            lambda: PartEncoder(part_name(save, 0, next(attempts)), snapshot, past, self._workers)
        )
        if not past.parent:
            self._recheck(part)
        catalog = self._run.commit(
            Save(save, step, (part.name,), self._resumed, metrics, self._overrides)
        )
        # It is gone already only if another writer has moved the run on.
        for checkpoint in catalog.checkpoints:
            if part.name in checkpoint.parts:
                self._recheck_budget += catalog.parts[part.name].size
                self._remember(
                    catalog, checkpoint, Past(part.chunks, {}, part.name, snapshot.bundles)
                )
        return {
            piece
            for pieces, now in part.chunks.items()
            if any(
                a.digest != b.digest for a, b in zip(past.chunks.get(pieces, ()), now, strict=False)
            )
            for piece in pieces
        }

    def _remember(self, catalog: Catalog, checkpoint: Checkpoint, past: Past) -> None:
        sizes = {
            name: catalog.parts[name].size for name in plan.needed_parts(catalog, [checkpoint])
        }
        self._catalog, self._last, self._past = catalog, checkpoint, replace(past, sources=sizes)

    def _recheck(self, base: PartEncoder) -> None:
        """Decode some of what a base points at, so that one rotten file cannot spoil all to come.

        It takes the chunks in turn, and reads about as much as was written since the last base.
        """
        size = CHUNK_ELEMENTS
        pointed = [
            History(pieces, number * size, min((number + 1) * size, pieces[0].elements), [record])
            for pieces, records in base.chunks.items()
            for number, record in enumerate(records)
            if record.part != base.name
        ]
        budget, self._recheck_budget = max(self._recheck_budget, _RECHECK_BYTES), 0
        due: list[History] = []
        while budget > 0 and len(due) < len(pointed):
            due.append(pointed[(self._recheck_from + len(due)) % len(pointed)])
            budget -= due[-1].records[0].size
        self._recheck_from += len(due)
        for _ in self._workers.map(self._decode, _in_batches(due)):
            pass

    def _decode(self, batch: list[History]) -> None:
        payloads = decoder.fetch(partial(read_part, self._run), (one.records[0] for one in batch))
        for history in batch:
            decoder.decode(history, payloads, history.allocate())


def _in_batches(histories: list[History]) -> Iterator[list[History]]:
    return (histories[at : at + _RECHECK_BATCH] for at in range(0, len(histories), _RECHECK_BATCH))
