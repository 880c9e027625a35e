"""From a snapshot to a commit: each rank uploads its part, and the leader commits them all."""

import itertools
import logging
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from msgspec import structs

from wdcp.codec.encoder import Parent, PartEncoder
from wdcp.codec.planning import Planner
from wdcp.codec.quantising import quantise
from wdcp.codec.snapshot import Snapshot
from wdcp.codec.workers import Workers
from wdcp.errors import BaseRequiredError, ConflictError, StorageError, UsageError
from wdcp.format.catalog import Catalog, Checkpoint, Settings
from wdcp.format.limits import MAX_NON_FINITE
from wdcp.format.names import SaveId, part_name
from wdcp.format.part import ChunkRef, Pieces
from wdcp.history import plan
from wdcp.history.changes import Claim, Finish, Save, with_overrides
from wdcp.history.retention import is_milestone
from wdcp.reader.parts import DamagedPartError, read_part
from wdcp.reader.scrubbing import Scrubber
from wdcp.repository.client import Run
from wdcp.repository.interface import Durable
from wdcp.staging.shipment import save_of
from wdcp.training.distributed.coordinator import Coordinator, Exchange
from wdcp.training.distributed.sharding import Evidence, check_layout
from wdcp.training.save.durability import Durability
from wdcp.training.save.snapshots import DeferredCopy

# What each rank sends to the leader: a save that names only its own part, and its layout.
_Proposal = tuple[Save, Evidence]
# What the leader answers: the rank's next parent, the run's settings, the bytes stored, and,
# if saves are staged, what has reached the store.
_Answer = tuple[Parent, Settings, int, Durable | None]

logger = logging.getLogger("wdcp")


@dataclass(frozen=True)
class SaveJob:
    """One save, as the training thread hands it to the background."""

    step: int
    metrics: dict[str, float]
    # The save must be lossless, even if the run has a tolerance.
    exact: bool
    # Training has come to its planned end.
    finished: bool
    is_base: bool
    snapshot: Snapshot
    # At a base, what this rank holds of the tensors that it shares with others.
    layout: Evidence
    deferred: DeferredCopy | None
    exchange: Exchange


class Writer:
    """Writes one rank's saves, from a resume or the start of a run until the next resume.

    `overrides` are the run's settings that the user gave. The leader calls `on_commit` with the
    catalog after each save.
    """

    def __init__(
        self,
        run: Run,
        workers: Workers,
        coordinator: Coordinator,
        overrides: Mapping[str, Any],
        tolerance: float,
        on_commit: Callable[[Catalog], None] = lambda _: None,
    ) -> None:
        self.coordinator, self._run, self._workers = coordinator, run, workers
        self._overrides, self._tolerance = overrides, tolerance
        self._scrubber, self._on_commit = Scrubber(), on_commit
        self._planner, self.durability = Planner(), Durability(run)
        self.continue_from(Catalog(), None)

    def continue_from(self, catalog: Catalog, resumed: Checkpoint | None) -> None:
        """Follow this checkpoint. Commits fail if someone else has saved since `catalog`."""
        self._epoch, self._resumed, self._has_claimed = catalog.epoch, resumed, False
        self._settings = with_overrides(catalog.settings, self._overrides)
        self._diverged = bool(resumed and resumed.non_finite)
        if resumed:
            self.durability.note(save_of(resumed), self._run.durable)

    def base_is_due(self, step: int, parent: Parent) -> bool:
        return (
            not parent.part
            or parent.depth >= self._settings.max_replay
            or is_milestone(step, parent.step, self._settings.keep_every)
        )

    def write(self, job: SaveJob, parent: Parent) -> tuple[Parent, PartEncoder, int]:
        """Commit a save. Return the next parent, the part, and the bytes stored for it."""
        with self.durability.giving_up_on_conflict():
            if self.coordinator.is_leader and not self._has_claimed:
                self._claim(self.coordinator.session)
            if job.exchange.number == 1:
                # No rank starts its first upload until the leader has made room.
                job.exchange.gather(True, bool)
                job.exchange.broadcast(True, bool)
            job, tolerance = self._apply_tolerance(job, parent)
            return self._store(job, parent, tolerance)

    def write_all_ranks(
        self,
        step: int,
        snapshots: Iterable[Snapshot],
        metrics: Mapping[str, float],
        non_finite: tuple[str, ...] | None = None,
    ) -> Catalog:
        """Start a run from one process, with a snapshot for each rank, as an import or copy does.

        The snapshots are stored as they are, and marked with this writer's tolerance.
        """
        self.continue_from(check_empty(self._run, "Name a new run."), None)
        save = SaveId(self._epoch, secrets.token_hex(8), serial=1)
        self._claim(save.writer)

        def upload(rank: int, snapshot: Snapshot) -> str:
            return self._send(_part_names(save, rank), snapshot, Parent()).name

        # Unlike a loop's variable, `map` lets go of each snapshot before the next one is made.
        parts = tuple(map(upload, itertools.count(), snapshots))
        return self._run.commit(
            Save(save, step, parts, 0, metrics, self._overrides, self._tolerance, non_finite)
        )

    def mark_finished(self, step: int) -> None:
        """Record that training ended at a step that is already durable."""
        if self.coordinator.is_leader:
            # Only alerts read the mark, so it is not worth waiting or failing for.
            with suppress(UsageError, StorageError):
                self._run.commit(Finish(step), retry_for=0)

    def _claim(self, writer: str) -> None:
        """Delete what crashed writers left behind, and what this writer's settings do not keep."""
        resumed = self._resumed.id if self._resumed else 0
        with suppress(UsageError):  # An older server does not know this change.
            self._run.commit(Claim(SaveId(self._epoch, writer, 0), resumed, self._overrides))
        self._has_claimed = True

    def _apply_tolerance(self, job: SaveJob, parent: Parent) -> tuple[SaveJob, float]:
        """Quantise the snapshot if it may be approximate. Return the tolerance to record for it."""
        if self._tolerance:
            metric, _, keep = self._settings.keep_best
            competes = bool(keep and metric in job.metrics)
            # Saving a step again replaces it, and the first save may have had to be exact.
            exact = job.exact or job.is_base or competes or job.step == parent.step
            # The ranks vote, because only one of them may have the metric.
            if not job.exchange.broadcast(any(job.exchange.gather(exact, bool)), bool):
                snapshot = quantise(job.snapshot, parent.arrays, self._tolerance, self._workers)
                job = replace(job, snapshot=snapshot)
        if self._resumed and job.step == self._resumed.step:
            return job, self._resumed.tolerance  # Saving it again does not undo its error.
        return job, self._tolerance if job.snapshot.quantised else 0.0

    def _store(
        self, job: SaveJob, parent: Parent, tolerance: float
    ) -> tuple[Parent, PartEncoder, int]:
        try:
            return self._upload_and_commit(job, parent, tolerance, serial=2 * job.exchange.number)
        except BaseRequiredError as error:
            # The leader's commit was refused, and so every rank gets here.
            logger.info("Step %d is sent again, in full. %s", job.step, error)
        return self._upload_and_commit(job, Parent(), tolerance, serial=2 * job.exchange.number + 1)

    def _store_again(self, job: SaveJob, tolerance: float) -> None:
        """Store a save that staging has lost. Its snapshot is intact until the next save."""
        job = replace(job, is_base=True, deferred=None, exchange=self.coordinator.exchange("save"))
        self._store(job, Parent(), tolerance)

    def _upload_and_commit(
        self, job: SaveJob, parent: Parent, tolerance: float, serial: int
    ) -> tuple[Parent, PartEncoder, int]:
        save_id = SaveId(self._epoch, self.coordinator.session, serial)
        resumed = self._resumed.id if self._resumed else 0
        with job.exchange as exchange:
            part = self._upload(save_id, job, parent)
            if job.deferred:
                job.deferred.check()
            save = Save(save_id, job.step, (part.name,), resumed, job.metrics, {}, tolerance)
            save = replace(save, non_finite=_non_finite_names(part), finished=job.finished)
            proposals = exchange.gather((save, job.layout), _Proposal)
            answers = self._commit(proposals) if self.coordinator.is_leader else []
            committed, self._settings, stored_bytes, durable = exchange.scatter(answers, _Answer)
        self.durability.note(save_id, durable, partial(self._store_again, job, tolerance))
        self._scrubber.note_written(part.size)
        compacted = job.is_base and part.parent_name
        chunks = _without_locations(part) if compacted else part.chunks
        next_parent = replace(committed, chunks=chunks, part=part.name, arrays=job.snapshot.bundles)
        if committed.depth:
            next_parent = replace(next_parent, replayed=part.parent.replayed)
        return next_parent, part, stored_bytes

    def _upload(self, save: SaveId, job: SaveJob, parent: Parent) -> PartEncoder:
        """Try a delta, then a base that reuses stored chunks, then a full base.

        Where a base is due, the delta is offered for the repository to compact into one.
        """
        send = partial(self._send, _part_names(save, self.coordinator.rank), job.snapshot)
        if parent.part:
            try:
                return send(parent, compact=job.is_base)
            except BaseRequiredError as error:
                level = logging.DEBUG if job.is_base else logging.INFO
                logger.log(level, "Step %d is sent again, as a base. %s", job.step, error)
        if parent.chunks:
            try:
                part = send(parent.without_values())
                read = partial(read_part, self._run)
                self._scrubber.scrub(part, read, self._workers, self._run.is_remote)
                return part
            except (BaseRequiredError, DamagedPartError) as error:
                logger.warning("%s Step %d is stored in full, without it.", error, job.step)
        return send(Parent())

    def _send(
        self, names: Iterator[str], snapshot: Snapshot, parent: Parent, *, compact: bool = False
    ) -> PartEncoder:
        return self._run.upload(
            lambda: PartEncoder(next(names), snapshot, parent, self._workers, self._planner),
            compact=compact,
        )

    def _commit(self, proposals: list[_Proposal]) -> list[_Answer]:
        """Commit all ranks' parts as one checkpoint. Only the leader runs this."""
        saves, members = [save for save, _ in proposals], self.coordinator.members
        merged = replace(_merge(saves, members), settings=self._overrides)
        check_layout([layout for _, layout in proposals], members)
        catalog = self._run.commit(merged)
        self._on_commit(catalog)
        for checkpoint in reversed(catalog.checkpoints):
            if checkpoint.parts == merged.parts:
                self._warn_on_divergence(catalog, checkpoint, merged)
                sizes = [catalog.parts[part].size for part in checkpoint.parts]
                sizes[0] += checkpoint.commit_bytes
                parents = parents_at(catalog, checkpoint, range(len(saves)))
                pairs, durable = zip(parents, sizes, strict=True), self._run.durable
                return [(parent, catalog.settings, size, durable) for parent, size in pairs]
        # Another writer has dropped the checkpoint already, and the next commit will say so.
        return [(Parent(), self._settings, 0, None)] * len(saves)

    def _warn_on_divergence(self, catalog: Catalog, checkpoint: Checkpoint, save: Save) -> None:
        """Warn at the first of a series of non-finite saves."""
        if save.non_finite and not self._diverged:
            # An older server does not record the names.
            checkpoint = structs.replace(checkpoint, non_finite=save.non_finite)
            logger.warning("%s", plan.describe_divergence(catalog, checkpoint, self._run.name))
        self._diverged = bool(save.non_finite)


def check_empty(run: Run, hint: str) -> Catalog:
    """Raise if the run has checkpoints, which a writer that has not resumed must not add to."""
    catalog = run.head().catalog
    if timeline := catalog.timeline:
        raise ConflictError(
            f"{run.name} already holds checkpoints, up to step {timeline[-1].step}, and was left "
            f"as it is. {hint}"
        )
    return catalog


def parents_at(catalog: Catalog, checkpoint: Checkpoint, ranks: Iterable[int]) -> list[Parent]:
    """Return what the catalog says of a checkpoint as the parent of these ranks' next save."""
    depth, parents = plan.replay(catalog, checkpoint), []
    for rank in ranks:
        own = structs.replace(checkpoint, parts=checkpoint.parts[rank : rank + 1])
        sources = plan.needed_sizes(catalog, [own])
        parents.append(Parent(sources=sources, step=checkpoint.step, depth=depth))
    return parents


def _part_names(save: SaveId, rank: int) -> Iterator[str]:
    """Each attempt at an upload has its own name, because one that was given up may yet arrive."""
    return (part_name(save, rank, attempt) for attempt in itertools.count())


def _non_finite_names(part: PartEncoder) -> tuple[str, ...]:
    """Return the first names, in the state's order, with weights before optimizer state."""
    bundles = part.snapshot.bundles if part.non_finite else {}
    found = [(at, piece) for pieces in bundles for at, piece in enumerate(pieces)]
    found.sort(key=lambda pair: pair[0])
    return tuple(piece.name for _, piece in found if piece in part.non_finite)[:MAX_NON_FINITE]


def _merge(saves: list[Save], members: tuple[int, ...]) -> Save:
    """Combine the ranks' saves into one. Where ranks give the same metric, the lowest wins."""
    for rank, save in zip(members, saves, strict=True):
        if save.step != saves[0].step:
            raise UsageError(
                f"Rank {members[0]} is saving step {saves[0].step}, and rank {rank} step "
                f"{save.step}. Call save() or report() at the same steps on every rank."
            )
    non_finite = dict.fromkeys(name for save in saves for name in save.non_finite or ())
    return replace(
        saves[0],
        parts=tuple(save.parts[0] for save in saves),
        metrics={name: value for save in saves[::-1] for name, value in save.metrics.items()},
        tolerance=max(save.tolerance for save in saves),
        non_finite=tuple(non_finite)[:MAX_NON_FINITE],
    )


def _without_locations(part: PartEncoder) -> dict[Pieces, list[ChunkRef]]:
    """Keep later bases from pointing into a compacted part, whose stored layout is not known."""
    return {
        pieces: [ref._replace(part="") if ref.part == part.name else ref for ref in refs]
        for pieces, refs in part.chunks.items()
    }
