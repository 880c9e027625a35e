"""Chains of parts, told as the saves that wrote them."""

from collections.abc import Iterable
from dataclasses import dataclass

from wdcp.format.catalog import Catalog, Checkpoint
from wdcp.format.names import parse_part
from wdcp.history import plan


@dataclass(frozen=True)
class Link:
    """One save's parts in a chain. They outlast its checkpoint while later deltas need them."""

    checkpoint: Checkpoint | None
    parts: tuple[str, ...]
    nbytes: int
    is_delta: bool


def links(catalog: Catalog, checkpoints: Iterable[Checkpoint]) -> list[Link]:
    """The saves that restoring these checkpoints replays, oldest first."""
    chained = plan.chained_parts(catalog, checkpoints)
    listed = {part: one for one in catalog.checkpoints for part in one.parts}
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
