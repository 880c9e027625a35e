"""One rank's share of each save, from snapshot to the commit that all ranks have in common."""

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from msgspec import Struct, structs

from wdcp.codec.encoder import Parent, PartEncoder
from wdcp.codec.quantising import quantise
from wdcp.codec.snapshot import Snapshot
from wdcp.codec.workers import Workers
from wdcp.errors import BaseRequiredError, UnstorableError, UsageError
from wdcp.format.catalog import Catalog, Checkpoint, Settings
from wdcp.format.names import SaveId, part_name
from wdcp.format.part import ChunkRef, Pieces
from wdcp.history import plan
from wdcp.history.changes import Save, with_overrides
from wdcp.history.retention import is_milestone
from wdcp.reader.parts import DamagedPartError, read_part
from wdcp.reader.scrubbing import Scrubber
from wdcp.repository.client import Run
from wdcp.repository.interface import Receipt
from wdcp.training.distributed.coordinator import Coordinator, Exchange

logger = logging.getLogger("wdcp")


class Standing(Struct, frozen=True):
    """What one rank needs to know of the last commit. The default is that it knows nothing."""

    step: int | None = None
    replay: int = 0
    stored_bytes: int = 0
    settings: Settings = Settings()
    # The parts that this rank's next base may point into, with their sizes.
    sources: dict[str, int] = {}


def standing(catalog: Catalog, checkpoint: Checkpoint, ranks: Iterable[int]) -> list[Standing]:
    replay, answers = plan.replay(catalog, checkpoint), []
    for rank in ranks:
        own = structs.replace(checkpoint, parts=checkpoint.parts[rank : rank + 1])
        stored = catalog.parts[own.parts[0]].size + (0 if rank else checkpoint.commit_bytes)
        sources = plan.needed_sizes(catalog, [own])
        answers.append(Standing(checkpoint.step, replay, stored, catalog.settings, sources))
    return answers


@dataclass(frozen=True)
class Turn:
    """A save's place in the order of saves, which is the same on every rank."""

    number: int
    round: Exchange


@dataclass(frozen=True)
class Request:
    step: int
    metrics: dict[str, float]
    # Whatever the tolerance.
    exact: bool = False


@dataclass(frozen=True)
class Draft:
    snapshot: Snapshot
    request: Request
    # At a base, the digests of what other ranks are meant to hold too.
    replicas: dict[str, bytes]
    # Can still call the save off, just before its commit.
    confirm: Callable[[], None] | None


class _Uploaded(Struct):
    step: int
    part: str
    metrics: dict[str, float]
    replicas: dict[str, bytes]
    tolerance: float


class Writer:
    """Only `next_turn` may be called while a `write` is under way."""

    def __init__(
        self,
        run: Run,
        workers: Workers,
        team: Coordinator,
        overrides: Mapping[str, Any],
        tolerance: float,
    ) -> None:
        self.team, self._tolerance = team, tolerance
        self._run, self._workers, self._overrides = run, workers, overrides
        self._turns = itertools.count(1)
        self._after = 0
        self._resumed: Checkpoint | None = None
        self._standing, self._past, self._replicated = Standing(), Parent(), False
        self._scrubber = Scrubber()

    def continue_from(
        self,
        after: int,
        resumed: Checkpoint,
        stands: Standing,
        chunks: dict[Pieces, list[ChunkRef]],
    ) -> None:
        self._after, self._resumed = after, resumed
        self._standing, self._past = stands, Parent(chunks, stands.sources)

    def next_turn(self) -> Turn:
        number = next(self._turns)
        return Turn(number, self.team.round(f"save{number}"))

    def doubt_parent(self) -> None:
        """Make the next save a base."""
        self._past = replace(self._past, parent=None, arrays={})

    @property
    def _settings(self) -> Settings:
        return with_overrides(self._standing.settings, self._overrides)

    def base_is_due(self, step: int) -> bool:
        last, settings = self._standing, self._settings
        return (
            last.step is None
            or not self._past.parent
            or last.replay >= settings.max_replay
            or is_milestone(step, last.step, settings.keep_every)
        )

    def write(self, turn: Turn, draft: Draft) -> tuple[PartEncoder, int]:
        """Make a save durable. Return the part that was sent, and the bytes stored for it."""
        base_is_due, delta = self.base_is_due(draft.request.step), self._past
        # Until this save is known to have committed, the next cannot build on anything.
        self.doubt_parent()
        this_round = turn.round
        if self._tolerance:
            exact = this_round.decide(base_is_due or self._needs_exact(draft.request), _any, bool)
            with this_round.again() as this_round:
                if not exact:
                    snapshot = quantise(
                        draft.snapshot, delta.arrays, self._tolerance, self._workers
                    )
                    draft = replace(draft, snapshot=snapshot)
        # A server with a replica makes the base from a delta.
        as_delta = delta.parent and (self._replicated or not base_is_due)
        pasts = [*([delta] if as_delta else []), self._past, Parent()]
        try:
            return self._save(2 * turn.number, this_round, draft, pasts, base_is_due)
        except BaseRequiredError as error:
            logger.info("Step %d is sent again, in full. %s", draft.request.step, error)
        return self._save(2 * turn.number + 1, this_round.again(), draft, [Parent()], True)

    def _needs_exact(self, request: Request) -> bool:
        metric, _, count = self._settings.keep_best
        # Saving a step again replaces it, and it may have had to be exact.
        again = request.step == self._standing.step
        return request.exact or again or bool(count and metric in request.metrics)

    def _save(
        self,
        serial: int,
        this_round: Exchange,
        draft: Draft,
        pasts: list[Parent],
        base_is_due: bool,
    ) -> tuple[PartEncoder, int]:
        save = SaveId(self._after, self.team.session, serial)
        with this_round:
            part, receipt = self._upload(save, draft, pasts, base_is_due)
            if draft.confirm:
                draft.confirm()
            request, tolerance = draft.request, self._tolerance * draft.snapshot.quantised
            if self._resumed and request.step == self._resumed.step:
                tolerance = self._resumed.tolerance  # Saving it again does not undo its error.
            uploaded = _Uploaded(
                request.step, part.name, request.metrics, draft.replicas, tolerance
            )
            stands = this_round.decide(uploaded, partial(self._commit, save), Standing)
        self._scrubber.note_written(part.size)
        self._standing, self._replicated = stands, receipt.replicated
        chunks = _unplaced(part) if receipt.folded else part.chunks
        self._past = Parent(chunks, stands.sources, part.name, draft.snapshot.bundles)
        return part, stands.stored_bytes

    def _upload(
        self, save: SaveId, draft: Draft, pasts: list[Parent], base_is_due: bool
    ) -> tuple[PartEncoder, Receipt]:
        """Lean on each past in turn, until one holds."""
        names = (part_name(save, self.team.rank, attempt) for attempt in itertools.count())
        for past in pasts[:-1]:
            try:
                return self._send(names, draft.snapshot, past, base_is_due)
            except BaseRequiredError as error:
                logger.info("Step %d is sent again, as a base. %s", draft.request.step, error)
            except DamagedPartError as error:
                logger.warning(
                    "%s Step %d is stored in full, without it.", error, draft.request.step
                )
        return self._send(names, draft.snapshot, pasts[-1], base_is_due)

    def _send(
        self, names: Iterator[str], snapshot: Snapshot, past: Parent, base_is_due: bool
    ) -> tuple[PartEncoder, Receipt]:
        compact = base_is_due and past.parent is not None
        part = self._run.upload(
            lambda: PartEncoder(next(names), snapshot, past, self._workers), compact=compact
        )
        receipt = Receipt(self._run._replicated, compact)
        # A replica has decoded all that the base points at.
        if not (past.parent or receipt.replicated):
            self._scrubber.scrub(part, partial(read_part, self._run), self._workers)
        return part, receipt

    def _commit(self, save: SaveId, uploads: list[_Uploaded]) -> list[Standing]:
        """Run by the leader, once every rank's part is durable."""
        _check_agreement(uploads, self.team.members)
        parts = tuple(one.part for one in uploads)
        metrics = {name: value for one in uploads[::-1] for name, value in one.metrics.items()}
        tolerance = max(one.tolerance for one in uploads)
        resumed = self._resumed.id if self._resumed else 0
        catalog = self._run.commit(
            Save(save, uploads[0].step, parts, resumed, metrics, self._overrides, tolerance)
        )
        for checkpoint in catalog.checkpoints:
            if checkpoint.parts == parts:
                return standing(catalog, checkpoint, range(len(parts)))
        return [Standing()] * len(parts)  # Another writer has dropped it already.


def _any(votes: list[bool]) -> list[bool]:
    """Only one rank may have the metric that a save competes on."""
    return [any(votes)] * len(votes)


def _check_agreement(uploads: list[_Uploaded], members: tuple[int, ...]) -> None:
    first_seen: dict[str, tuple[int, bytes]] = {}
    for rank, upload in zip(members, uploads, strict=True):
        if upload.step != uploads[0].step:
            raise UsageError(
                f"Rank {members[0]} is saving step {uploads[0].step}, and rank {rank} step "
                f"{upload.step}. Call save() or report() at the same steps on every rank."
            )
        for name, digest in upload.replicas.items():
            other, expected = first_seen.setdefault(name, (rank, digest))
            if digest != expected:
                raise UnstorableError(
                    f"{name} should be the same on ranks {other} and {rank}, and is not. Find "
                    "what changes it on one rank alone. If that is meant, save the module "
                    "without its DDP wrapper, and each rank keeps its own."
                )


def _unplaced(part: PartEncoder) -> dict[Pieces, list[ChunkRef]]:
    """The server stored other bytes under this part's name, so no base may point into it."""
    return {
        pieces: [one._replace(part="") if one.part == part.name else one for one in records]
        for pieces, records in part.chunks.items()
    }
