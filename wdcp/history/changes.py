"""The changes that a commit can make to a run: a save, a rollback, a pin and the like.

Each function returns the same catalog object if it already includes the change. This makes a retry
harmless, and is how the repository confirms that a commit took effect.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import msgspec
from msgspec import structs

from wdcp.errors import BaseRequiredError, ConflictError, MissingStepError, UsageError
from wdcp.format import limits
from wdcp.format.catalog import Catalog, Checkpoint, PartEntry, Position, Settings
from wdcp.format.names import PartName, SaveId, parse_part
from wdcp.history import plan
from wdcp.history.retention import is_milestone, retain


@dataclass(frozen=True)
class Save:
    id: SaveId
    step: int
    # One uploaded part for each rank, in rank order.
    parts: tuple[str, ...]
    # The id of the checkpoint that the writer resumed from. Any later ones were damaged.
    resumed: int
    metrics: Mapping[str, float]
    settings: Mapping[str, Any]
    tolerance: float = 0.0
    # As in `Checkpoint` and `Catalog`.
    non_finite: tuple[str, ...] | None = None
    finished: bool = False


@dataclass(frozen=True)
class Rollback:
    id: SaveId
    step: int


@dataclass(frozen=True)
class Pin:
    step: int
    pinned: bool


@dataclass(frozen=True)
class Finish:
    """Marks the run as finished at a step that was saved before that was known."""

    step: int


@dataclass(frozen=True)
class Claim:
    """Makes room for a writer's first save. The fields are as in `Save`."""

    id: SaveId
    resumed: int
    settings: Mapping[str, Any]


@dataclass(frozen=True)
class Trim:
    """Makes a run keep less, without a save. The default changes nothing."""

    settings: Mapping[str, Any] = field(default_factory=dict)
    drop_abandoned: bool = False
    # Fence out every writer if one has parts that it could still commit.
    drop_uncommitted: bool = False


@dataclass(frozen=True)
class Forward:
    """Adds checkpoints that were first committed to a staging folder. They keep their ids."""

    # Where the run must stand, and where it stands afterwards.
    start: Position
    end: Position
    checkpoints: tuple[Checkpoint, ...] = ()
    # The uploaded parts that the run does not list yet, each after those that it needs.
    parts: tuple[PartName, ...] = ()
    settings: dict[str, Any] = field(default_factory=dict)
    finished: bool = False


Change = Save | Rollback | Pin | Finish | Claim | Forward


def may_commit(save: SaveId, catalog: Catalog) -> bool:
    """The fencing check: no other writer has taken the run over since this one resumed."""
    if catalog.last_writer and catalog.last_writer.writer == save.writer:
        return save.serial > catalog.last_writer.serial
    return save.after == catalog.epoch


def has_committed(save: Save, catalog: Catalog) -> bool:
    return catalog.last_writer == save.id or any(part in catalog.parts for part in save.parts)


def with_overrides(settings: Settings, overrides: Mapping[str, Any]) -> Settings:
    try:
        return msgspec.convert({**structs.asdict(settings), **overrides}, Settings)
    except msgspec.ValidationError as error:
        problem, _, where = str(error).partition(" - at `$.")
        name = where.partition("[")[0].rstrip("`")
        hint = ' Give it as in ("val_loss", "min", 3).' if name == "keep_best" else ""
        raise UsageError(f"{name}={overrides.get(name)!r} is wrong: {problem}.{hint}") from None


def check_save(save: Save) -> None:
    expected = [(save.id, rank) for rank in range(len(save.parts))]
    if not save.parts or [parse_part(part) for part in save.parts] != expected:
        raise UsageError("A save needs one part of its own for each rank, in rank order.")
    if not 0 <= save.step <= limits.MAX_STEP or len(save.metrics) > limits.MAX_METRICS:
        raise UsageError(f"A save needs a step from 0 up and at most {limits.MAX_METRICS} metrics.")
    if not 0 <= save.tolerance <= limits.MAX_TOLERANCE:
        raise UsageError(f"A save needs a tolerance from 0 to {limits.MAX_TOLERANCE}.")
    names = save.non_finite or ()
    if len(names) > limits.MAX_NON_FINITE or any(len(n) > limits.MAX_NAME_LENGTH for n in names):
        raise UsageError(f"A save names at most {limits.MAX_NON_FINITE} non-finite tensors.")


def save(
    catalog: Catalog, number: int, change: Save, entries: Sequence[PartEntry], time: float
) -> Catalog:
    if has_committed(change, catalog):
        return catalog
    catalog = _take_over(catalog, change)
    previous = catalog.newest
    if previous and change.step < previous.step:
        raise UsageError(going_back(change.step, previous.step))
    replaced = previous if previous and previous.step == change.step else None
    previous_step = previous.step if previous else None
    milestone = is_milestone(change.step, previous_step, catalog.settings.keep_every)
    _check_lineage(catalog, previous, entries, 0 if milestone else catalog.settings.max_replay)

    pinned = milestone or bool(replaced and replaced.pinned)
    added = Checkpoint(
        number + catalog.lead,
        change.step,
        time,
        change.parts,
        dict(change.metrics),
        pinned=pinned,
        tolerance=change.tolerance,
        non_finite=change.non_finite,
    )
    checkpoints = (*_aged(_without(catalog.checkpoints, replaced)), added)
    parts = catalog.parts | dict(zip(change.parts, entries, strict=True))
    # Saving the last step again, say with its final score, is not training on.
    finished = change.finished or bool(replaced and catalog.finished)
    catalog = structs.replace(catalog, checkpoints=checkpoints, parts=parts, finished=finished)
    return _new_epoch(catalog, number, change.id, replaced.parts if replaced else ())


def forward(
    catalog: Catalog, number: int, change: Forward, entries: Sequence[PartEntry]
) -> Catalog:
    if catalog.position == change.end:
        return catalog
    if catalog.position != change.start:
        raise conflict()
    _check_forward(catalog, change)
    _check_forwarded_lineage(catalog, change.parts, entries)
    added, previous = list(change.checkpoints), catalog.newest
    replaced = previous if added and previous and previous.step == added[0].step else None
    if replaced:
        added[0] = structs.replace(added[0], pinned=added[0].pinned or replaced.pinned)
    kept = _without(catalog.checkpoints, replaced)
    forwarded = structs.replace(
        catalog,
        number=number,
        lead=max(catalog.lead, change.end.epoch - number),
        epoch=change.end.epoch,
        last_writer=change.end.last_writer,
        settings=with_overrides(catalog.settings, change.settings),
        checkpoints=(*_aged(kept, change.end.epoch - catalog.epoch), *added),
        parts=catalog.parts | dict(zip(change.parts, entries, strict=True)),
        finished=change.finished if added else catalog.finished,
    )
    if any(plan.replay(forwarded, ckpt) > forwarded.settings.max_replay for ckpt in added):
        raise BaseRequiredError("A checkpoint would need too many deltas to restore.")
    return retain(forwarded, (*change.parts, *(replaced.parts if replaced else ())))


def _check_forwarded_lineage(
    catalog: Catalog, parts: Sequence[str], entries: Sequence[PartEntry]
) -> None:
    """Check that each part needs only the run's own parts, and those forwarded before it."""
    earlier, parents, sources = set[str](), set[str](), set[str]()
    for part, entry in zip(parts, entries, strict=True):
        if entry.parent and entry.parent not in earlier:
            parents.add(entry.parent)
        sources |= set(entry.sources) - earlier
        earlier.add(part)
    # A part that is kept only for its reused chunks cannot be a parent.
    for checkpoint in reversed(catalog.checkpoints):
        if not (parents := parents - plan.chained_parts(catalog, [checkpoint])):
            break
    if parents or sources.difference(catalog.parts):
        raise BaseRequiredError("A part needs one that the run does not hold.")


def _check_forward(catalog: Catalog, change: Forward) -> None:
    added, listed = change.checkpoints, [part for ckpt in change.checkpoints for part in ckpt.parts]
    ids = [catalog.epoch, *(ckpt.id for ckpt in added), change.end.epoch + 1]
    steps = [newest.step - 1] if (newest := catalog.newest) else []
    steps += [ckpt.step for ckpt in added]
    if not (
        all(a < b for order in (ids, steps) for a, b in pairwise(order))
        and change.end.epoch <= limits.MAX_EPOCH
        and not any(ckpt.abandoned for ckpt in added)
        and len({*listed}) == len(listed)
        and len({*change.parts}.difference(catalog.parts)) == len(change.parts)
        and {*listed} <= {*change.parts}
        and (added or not change.parts)
    ):
        raise UsageError("Forwarded checkpoints must follow the run's own, each with new parts.")


def rollback(catalog: Catalog, number: int, change: Rollback) -> Catalog:
    if catalog.rollback == change.id:
        return catalog
    target = plan.find(catalog, change.step)
    if target.abandoned:
        raise MissingStepError(
            f"Step {change.step} was abandoned by an earlier rollback, and cannot become the "
            "newest again. It can still be restored, or loaded to start a new run."
        )
    catalog = structs.replace(
        _abandon_after(catalog, target.id), rollback=change.id, finished=False
    )
    return _new_epoch(catalog, number, change.id)


def pin(catalog: Catalog, number: int, change: Pin) -> Catalog:
    if change.pinned:
        found = plan.find(catalog, change.step)
        targets = set() if found.pinned else {found.id}
    else:
        # Unpinning can delete the step, so a retry that finds it gone has succeeded.
        targets = {
            ckpt.id for ckpt in catalog.checkpoints if ckpt.step == change.step and ckpt.pinned
        }
    if not targets:
        return catalog
    checkpoints = tuple(
        structs.replace(ckpt, pinned=change.pinned) if ckpt.id in targets else ckpt
        for ckpt in catalog.checkpoints
    )
    return retain(structs.replace(catalog, number=number, checkpoints=checkpoints))


def finish(catalog: Catalog, number: int, change: Finish) -> Catalog:
    if catalog.finished or [ckpt.step for ckpt in catalog.timeline[-1:]] != [change.step]:
        return catalog
    return structs.replace(catalog, number=number, finished=True)


def claim(catalog: Catalog, number: int, change: Claim, *, has_uncommitted: bool) -> Catalog:
    """Take the run over as the writer's first save would, but only if that frees some parts."""
    if _is_last_writer(change.id, catalog):
        return catalog
    claimed = _new_epoch(_take_over(catalog, change), number, change.id)
    if not catalog.timeline:
        claimed = structs.replace(claimed, settings=catalog.settings)
    elif not claimed.timeline:
        return catalog  # The checkpoint that the writer resumed from has expired.
    return claimed if has_uncommitted or len(claimed.parts) < len(catalog.parts) else catalog


def trim(catalog: Catalog, number: int, change: Trim, *, has_uncommitted: bool) -> Catalog:
    settings = with_overrides(catalog.settings, change.settings)
    checkpoints = tuple(
        structs.replace(ckpt, saves_until_expiry=0)
        if change.drop_abandoned and ckpt.saves_until_expiry
        else ckpt
        for ckpt in catalog.checkpoints
    )
    trimmed = catalog
    if catalog.timeline and (settings, checkpoints) != (catalog.settings, catalog.checkpoints):
        trimmed = structs.replace(
            catalog, number=number, settings=settings, checkpoints=checkpoints
        )
        trimmed = retain(trimmed)
    if change.drop_uncommitted and has_uncommitted:
        return _new_epoch(trimmed, number, None)
    return trimmed


def conflict() -> ConflictError:
    return ConflictError(
        "Another writer has saved to this run, begun to, or rolled it back, since this one "
        "resumed. Call resume() to go on from there, or give each job its own run."
    )


def going_back(step: int, newest: int) -> str:
    return (
        f"Cannot save step {step}, since the run is at step {newest}. Count on from the step "
        "that resume() returned, or go back with `wdcp rollback` first."
    )


def _is_last_writer(save: SaveId, catalog: Catalog) -> bool:
    return catalog.last_writer is not None and catalog.last_writer.writer == save.writer


def _take_over(catalog: Catalog, change: Save | Claim) -> Catalog:
    """Check the fence, apply the writer's settings, and abandon what its resume passed over."""
    if not may_commit(change.id, catalog):
        raise conflict()
    catalog = structs.replace(catalog, settings=with_overrides(catalog.settings, change.settings))
    if _is_last_writer(change.id, catalog):
        return catalog
    return _abandon_after(catalog, change.resumed)


def _new_epoch(
    catalog: Catalog, number: int, writer: SaveId | None, suspects: Iterable[str] | None = None
) -> Catalog:
    epoch = number + catalog.lead
    catalog = structs.replace(catalog, number=number, epoch=epoch, last_writer=writer)
    return retain(catalog, suspects)


def _without(checkpoints: Sequence[Checkpoint], one: Checkpoint | None) -> Sequence[Checkpoint]:
    return [ckpt for ckpt in checkpoints if ckpt is not one] if one else checkpoints


def _aged(checkpoints: Iterable[Checkpoint], saves: int = 1) -> list[Checkpoint]:
    """Bring the abandoned checkpoints so many saves nearer to their expiry."""
    return [
        structs.replace(ckpt, saves_until_expiry=max(ckpt.saves_until_expiry - saves, 0))
        if ckpt.saves_until_expiry
        else ckpt
        for ckpt in checkpoints
    ]


def _abandon_after(catalog: Catalog, checkpoint_id: int) -> Catalog:
    checkpoints = tuple(
        structs.replace(ckpt, saves_until_expiry=catalog.settings.window)
        if ckpt.id > checkpoint_id and not ckpt.abandoned
        else ckpt
        for ckpt in catalog.checkpoints
    )
    return structs.replace(catalog, checkpoints=checkpoints)


def _check_lineage(
    catalog: Catalog, previous: Checkpoint | None, entries: Sequence[PartEntry], max_replay: int
) -> None:
    parents = set(previous.parts if previous else ())
    available = plan.needed_parts(catalog, [previous] if previous else [])
    for entry in entries:
        if not available.issuperset(entry.sources):
            raise BaseRequiredError("A part points into one that the run may no longer hold.")
        if entry.parent and entry.parent not in parents:
            raise BaseRequiredError("A delta does not follow the run's newest checkpoint.")
        if entry.parent and len(plan.chain(catalog, entry.parent)) > max_replay:
            raise BaseRequiredError(f"This save may need at most {max_replay} deltas to restore.")
