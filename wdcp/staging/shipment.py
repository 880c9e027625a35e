"""Decides which staged checkpoints to forward to the store next, and in what form."""

from collections.abc import Collection, Sequence, Set
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from msgspec import structs

from wdcp.format.catalog import Catalog, Checkpoint, Position
from wdcp.format.names import SaveId, parse_part, part_name
from wdcp.history import changes, garbage, plan
from wdcp.history.changes import Forward
from wdcp.history.retention import retain

# Older bases are kept at the store only, so that the folder stays small.
STAGED_SETTINGS = {"keep_older": 0}
# A compacted part is named as an attempt that no writer makes. It must not share the name of the
# staged part, because later bases point at offsets in that, which compaction does not keep.
_COMPACTED_ATTEMPT = 1_000_000
# Compaction takes time and memory, and later deltas cannot follow it, so it must save this much.
_WORTH_COMPACTING = 0.8
# How much longer a wait may take in order to store the whole window, and not only its end.
_SPARE_SECONDS = 2.0
# Even a link that is behind takes the steps that it can carry in this time.
_QUICK_SECONDS = 0.5


class LocalParts(NamedTuple):
    """The parts that are in the staging folder, and those of them that need no other part."""

    present: Set[str]
    standalone: Set[str]


@dataclass
class Shipment:
    checkpoints: list[Checkpoint] = field(default_factory=list)
    # The parts to upload, each after those that it needs, with an estimate of its size.
    parts: dict[str, int] = field(default_factory=dict)
    # Those of the parts that are made by compaction, each with the staged part that it replaces.
    compacted: dict[str, str] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return sum(self.parts.values())


def save_of(checkpoint: Checkpoint) -> SaveId:
    parsed = parse_part(checkpoint.parts[0])
    assert parsed
    return parsed[0]


def is_reached(position: Position, save: SaveId) -> bool:
    """Return whether this position is that of a save, or of a later one by its writer."""
    last = position.last_writer
    return last is not None and last.writer == save.writer and last.serial >= save.serial


def holds(stored: Catalog, save: SaveId) -> bool:
    return is_reached(stored.position, save) or save in map(save_of, stored.timeline[::-1])


def pending(staged: Catalog, stored: Catalog) -> list[Checkpoint]:
    """Return the staged checkpoints that are newer than anything in the store."""
    return [checkpoint for checkpoint in staged.timeline if checkpoint.id > stored.epoch]


def next_shipment(
    staged: Catalog, stored: Catalog, bytes_per_second: float, local: LocalParts, *, urgent: bool
) -> Shipment:
    """Choose what to forward over a link of this speed.

    If `urgent`, the shipment ends with the newest checkpoint.
    """
    if not (waiting := pending(staged, stored)):
        return Shipment()
    needed = _never_skipped(staged, waiting)
    ship = partial(_shipment, staged, stored, local.standalone)
    least = ship(needed)
    if urgent and {*plan.needed_parts(staged, waiting[-1:])} <= local.present:
        compacted = ship(needed, compact_last=True)
        least = compacted if compacted.nbytes < _WORTH_COMPACTING * least.nbytes else least
    elif not urgent and (bases := [one for one in waiting if not plan.replay(staged, one)]):
        least = ship([*(c for c in needed if c.id < bases[-1].id), bases[-1]])

    if urgent:
        spare_bytes = bytes_per_second * _SPARE_SECONDS
        choices = ship(waiting), ship(needed)
        return next((one for one in choices if one.nbytes - least.nbytes <= spare_bytes), least)
    # Once the window has moved past the store, older steps would expire there almost at once.
    most = ship(waiting if len(waiting) < staged.settings.window else needed)
    is_quick = most.nbytes - least.nbytes <= bytes_per_second * _QUICK_SECONDS
    return most if is_quick or _keeps_up(staged, bytes_per_second) else least


def as_change(
    shipment: Shipment, staged: Catalog, stored: Catalog, settings: dict[str, Any]
) -> Forward:
    last = shipment.checkpoints[-1]
    return Forward(
        stored.position,
        Position(last.id, save_of(last)),
        tuple(shipment.checkpoints),
        tuple(shipment.parts),
        # The chains were made to this bound, perhaps by an earlier writer.
        settings | {"max_replay": staged.settings.max_replay},
        finished=staged.finished and last.id == staged.timeline[-1].id,
    )


def combined(staged: Catalog, stored: Catalog) -> Catalog:
    """Return the store's catalog as it would be with all the staged checkpoints."""
    catalog = stored
    if waiting := pending(staged, stored):
        steps = {checkpoint.step for checkpoint in waiting}
        earlier = [one for one in stored.checkpoints if one.abandoned or one.step not in steps]
        # Either catalog may keep a part only for its chunks, and so omit what that part needs.
        needed, chained = plan.needed_parts(staged, waiting), plan.chained_parts(staged, waiting)
        taken = chained | (needed - stored.parts.keys())
        catalog = structs.replace(
            stored,
            settings=structs.replace(staged.settings, keep_older=stored.settings.keep_older),
            checkpoints=(*earlier, *waiting),
            parts=stored.parts | {p: entry for p, entry in staged.parts.items() if p in taken},
            finished=staged.finished,
        )
    return structs.replace(catalog, epoch=staged.epoch, last_writer=staged.last_writer)


def seed(stored: Catalog) -> Catalog:
    """Return the catalog that a staged run starts from. It lists the store's newest checkpoint."""
    newest = tuple(structs.replace(one, pinned=False) for one in stored.timeline[-1:])
    settings = changes.with_overrides(stored.settings, STAGED_SETTINGS)
    return retain(structs.replace(stored, checkpoints=newest, settings=settings))


def _keeps_up(staged: Catalog, bytes_per_second: float) -> bool:
    """Return whether the link carries saves as fast as the window's have been made."""
    first, *later = staged.timeline[-max(staged.settings.window, 2) :]
    nbytes = sum(staged.parts[part].size for one in later for part in one.parts)
    return not later or nbytes <= bytes_per_second * (later[-1].time - first.time)


def _never_skipped(staged: Catalog, waiting: Sequence[Checkpoint]) -> list[Checkpoint]:
    """Select the newest, and what a run keeps beyond its window: milestones, the best and so on."""
    settings = structs.replace(staged.settings, window=1)
    kept = {one.id for one in retain(structs.replace(staged, settings=settings)).timeline}
    return [one for one in waiting if one.id in kept]


def _shipment(
    staged: Catalog,
    stored: Catalog,
    standalone: Set[str],
    targets: Sequence[Checkpoint],
    *,
    compact_last: bool = False,
) -> Shipment:
    """List the parts that the store needs for these checkpoints, and all that they bring along."""
    shipment, chained = Shipment(), plan.chained_parts(staged, staged.checkpoints)
    stored_chains = plan.chained_parts(stored, stored.checkpoints)

    def can_go_as_it_is(part: str) -> bool:
        parent = staged.parts[part].parent
        has_parent = parent not in stored.parts or parent in stored_chains
        # If the store has dropped a part, it may be deleting it at this moment.
        is_dropped = garbage.part_is_garbage(part, stored)
        is_replaced = part in shipment.compacted.values()
        # The catalog omits what a part needs if that part is kept only for its chunks.
        is_known = part in chained or part in standalone
        return is_known and has_parent and not is_dropped and not is_replaced

    for target in targets:
        held = {*stored.parts, *shipment.parts}
        missing = _missing(staged, held, target.parts)
        if all(map(can_go_as_it_is, missing)) and not (compact_last and target is targets[-1]):
            shipment.parts |= {part: staged.parts[part].size for part in missing}
            continue
        for part, name in zip(target.parts, _compacted(target).parts, strict=True):
            base = plan.chain(staged, part)[0]
            inlined = [base, *(one for one in staged.parts[base].sources if one not in held)]
            shipment.parts[name] = sum(staged.parts[one].size for one in inlined)
            shipment.compacted[name] = part
    for checkpoint in pending(staged, stored):
        if checkpoint.parts[0] in shipment.compacted.values():
            shipment.checkpoints.append(_compacted(checkpoint))
        elif shipment.parts.keys() >= {*checkpoint.parts}:
            shipment.checkpoints.append(checkpoint)
    return shipment


def _compacted(checkpoint: Checkpoint) -> Checkpoint:
    save, ranks = save_of(checkpoint), range(len(checkpoint.parts))
    parts = tuple(part_name(save, rank, _COMPACTED_ATTEMPT) for rank in ranks)
    return structs.replace(checkpoint, parts=parts)


def _missing(staged: Catalog, held: Collection[str], parts: Sequence[str]) -> list[str]:
    """List these parts and those that they need, but for any that are held, oldest first."""
    found, queue = set(), list(parts)
    while queue:
        if (part := queue.pop()) not in held and part not in found:
            found.add(part)
            queue += filter(None, (staged.parts[part].parent, *staged.parts[part].sources))
    return [part for part in staged.parts if part in found]
