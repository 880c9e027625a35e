"""Finds checkpoints in a catalog, and works out which parts a restore must read."""

import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from wdcp.errors import MissingStepError
from wdcp.format import limits
from wdcp.format.catalog import Catalog, Checkpoint
from wdcp.format.names import parse_part


@dataclass(frozen=True)
class Link:
    """One save's parts in a chain. `checkpoint` is None if it expired but later deltas need it."""

    checkpoint: Checkpoint | None
    parts: tuple[str, ...]
    nbytes: int
    is_delta: bool


def find(catalog: Catalog, step: int | None = None) -> Checkpoint:
    """Find the newest checkpoint, or the one at `step`, preferring one that is not abandoned."""
    timeline = catalog.timeline
    if step is None and timeline:
        return timeline[-1]
    for checkpoint in (*timeline, *reversed(catalog.checkpoints)):
        if checkpoint.step == step:
            return checkpoint
    if step is None or not timeline:
        raise MissingStepError("The run holds no checkpoint yet.")
    why = "has not been saved" if step > timeline[-1].step else "has expired, or was never saved"
    raise MissingStepError(
        f"Step {step} {why}. The run holds {describe_steps([ckpt.step for ckpt in timeline])}; "
        "`wdcp list` shows them."
    )


def find_exact(catalog: Catalog, step: int | None = None) -> Checkpoint:
    """Find the newest exact checkpoint, or the one at `step`, which must be exact."""
    found, exact = find(catalog, step), [ckpt for ckpt in catalog.timeline if ckpt.exact]
    if found.exact:
        return found
    if step is None and exact:
        return exact[-1]
    others = describe_steps([ckpt.step for ckpt in exact]) if exact else "no step"
    raise MissingStepError(f"Step {found.step} is approximate. The run holds {others} exactly.")


def find_id(catalog: Catalog, checkpoint_id: int) -> Checkpoint:
    for checkpoint in catalog.checkpoints:
        if checkpoint.id == checkpoint_id:
            return checkpoint
    raise MissingStepError(
        f"No checkpoint has the id {checkpoint_id}. `wdcp list --all` shows those that remain."
    )


def chain(catalog: Catalog, part: str) -> list[str]:
    """List the parts that restoring `part` reads: the base first, then each delta in order."""
    names = [part]
    while parent := catalog.parts[names[-1]].parent:
        names.append(parent)
    return names[::-1]


def replay(catalog: Catalog, checkpoint: Checkpoint) -> int:
    """Count the deltas that restoring this checkpoint applies."""
    return max(len(chain(catalog, part)) for part in checkpoint.parts) - 1


def with_ancestors(catalog: Catalog, parts: Iterable[str]) -> set[str]:
    """These parts, and all the others in their chains."""
    found: set[str] = set()
    for part in parts:
        name: str | None = part
        while name and name not in found:
            found.add(name)
            name = catalog.parts[name].parent
    return found


def with_sources(catalog: Catalog, parts: set[str]) -> set[str]:
    """These parts, and the older parts whose chunks they reuse."""
    return parts.union(*(catalog.parts[name].sources for name in parts))


def chained_parts(catalog: Catalog, checkpoints: Iterable[Checkpoint]) -> set[str]:
    return with_ancestors(catalog, (part for ckpt in checkpoints for part in ckpt.parts))


def needed_parts(catalog: Catalog, checkpoints: Iterable[Checkpoint]) -> set[str]:
    """The parts in these checkpoints' chains, and the older parts whose chunks they reuse."""
    return with_sources(catalog, chained_parts(catalog, checkpoints))


def links(catalog: Catalog, checkpoints: Iterable[Checkpoint]) -> list[Link]:
    """List the saves that restoring these checkpoints replays, oldest first."""
    chained = chained_parts(catalog, checkpoints)
    listed = {part: ckpt for ckpt in catalog.checkpoints for part in ckpt.parts}
    saves: dict[object, list[str]] = {}
    for name in catalog.parts:
        if name in chained and (parsed := parse_part(name)):
            saves.setdefault(parsed[0], []).append(name)
    return [
        Link(
            listed.get(parts[0]),
            tuple(parts),
            sum(catalog.parts[part].size for part in parts),
            any(catalog.parts[part].parent for part in parts),
        )
        for parts in saves.values()
    ]


def needed_sizes(catalog: Catalog, checkpoints: Iterable[Checkpoint]) -> dict[str, int]:
    return {name: catalog.parts[name].size for name in needed_parts(catalog, checkpoints)}


def state_bytes(catalog: Catalog, checkpoint: Checkpoint) -> int:
    return sum(catalog.parts[part].state_bytes for part in checkpoint.parts)


def stored_bytes(catalog: Catalog, checkpoint: Checkpoint) -> int:
    """The bytes that this save added to the store: its parts and its commit."""
    return checkpoint.commit_bytes + sum(catalog.parts[part].size for part in checkpoint.parts)


def describe_accuracy(checkpoint: Checkpoint) -> str:
    return "exact" if checkpoint.exact else f"approximate, at tolerance {checkpoint.tolerance:g}"


def describe_divergence(catalog: Catalog, checkpoint: Checkpoint, url: str) -> str:
    """Say what is wrong with a non-finite checkpoint, and how to go back to before that."""
    names = checkpoint.non_finite or ()
    more = " and perhaps others" if len(names) == limits.MAX_NON_FINITE else ""
    problem = f"Step {checkpoint.step} has NaN or infinity in {', '.join(map(repr, names))}{more}."
    good = [c.step for c in catalog.timeline if c.step < checkpoint.step and not c.non_finite]
    if not good:
        return f"{problem} The run holds no finite step before it."
    return (
        f"{problem} Step {good[-1]} is kept from before that. To go back to it, stop training and "
        f"run `wdcp rollback {shlex.quote(url)} {good[-1]}`."
    )


def describe_steps(steps: Sequence[int]) -> str:
    return describe_numbers("step", steps)


def describe_numbers(noun: str, numbers: Sequence[int], most: int = 12) -> str:
    """Format numbers with their ranges collapsed, as in "steps 1, 18, 30-45"."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    shown = [str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs]
    if len(shown) > most:
        shown[1 : 2 - most] = ["..."]
    return f"{noun}{'' if len(set(numbers)) == 1 else 's'} {', '.join(shown)}"
