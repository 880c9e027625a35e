"""`Sharded` and `Replicated`, which say how a value lies across ranks."""

import math
import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from wdcp.errors import UsageError
from wdcp.format.part import Box, FlatRange


@dataclass(frozen=True, eq=False)
class Sharded:
    """Declares that `local`, a tensor or an array, is this rank's part of one of `shape`.

    `offset` is the corner of that block within the whole. If it is an int, `local` has one
    dimension, and is the range of the flattened whole that starts there.
    `ranks` hold the whole between them, and by default are all that save. If several ranks hold
    this same part, list them in `replicas`, and each will store some of it.
    """

    local: Any
    shape: Sequence[int]
    offset: int | Sequence[int]
    _: KW_ONLY
    ranks: Collection[int] | None = None
    replicas: Collection[int] | None = None

    def __post_init__(self) -> None:
        part_of(self)


@dataclass(frozen=True, eq=False)
class Replicated:
    """Declares that the tensors in `value` are equal on `ranks`, which by default are all.

    A module is treated as under DDP: its parameters and their optimizer state are stored once, and
    each rank keeps its own buffers. `per_rank` has the dotted names or patterns, within `value`, of
    any tensors that are not equal.
    """

    value: Any
    _: KW_ONLY
    ranks: Collection[int] | None = None
    per_rank: str | Collection[str] = ()


class Blocks(tuple[Sharded, ...]):
    """The blocks of one tensor that a process holds, on its several devices."""


Declaration = Sharded | Replicated
# How a tensor lies across the ranks, by the word of the user or of an adapter.
Layout = Declaration | Blocks


class Spread(dict[Any, Any]):
    """A dict of which each of `ranks` has only some entries. A reader sees those of them all.

    Its tensors must be `Sharded`, because no rank can read those that another keeps to itself.
    """

    def __init__(self, entries: Mapping[Any, Any], *, ranks: Collection[int] | None = None) -> None:
        super().__init__(entries)
        self.ranks = ranks


def bare(value: Any) -> Any:
    """Return the value that a declaration is about, or else the value itself."""
    while isinstance(value, Replicated):
        value = value.value
    return value.local if isinstance(value, Sharded) else value


def with_value(declared: Declaration, value: Any) -> Declaration:
    """Return the same declaration about another value."""
    if isinstance(declared, Sharded):
        return replace(declared, local=value)
    return replace(declared, value=value)


def part_of(declared: Sharded) -> Box | FlatRange:
    """Return where the local values lie in the whole. Raise if they do not fit there."""
    if (held := getattr(declared.local, "shape", None)) is None:
        raise UsageError(
            f"Sharded takes a tensor or an array, not a {type(declared.local).__name__}."
        )
    held, is_flat = tuple(held), not hasattr(declared.offset, "__len__")
    shape = _counts(declared.shape, "shape")
    offset = _counts([declared.offset] if is_flat else declared.offset, "offset")
    sides = (math.prod(shape),) if is_flat else shape
    if not len(held) == len(offset) == len(sides):
        raise UsageError(
            f"A shard of shape {list(held)} at offset {declared.offset} cannot be part of a tensor "
            f"of shape {list(shape)}. Give an offset for each dimension, or for a flat range, one "
            "int and a shard with one dimension."
        )
    if not all(held):  # An empty shard is nowhere, so its offset does not matter.
        offset = (0,) * len(offset)
    if any(map(operator.gt, map(operator.add, offset, held), sides)):
        raise UsageError(
            f"A shard of shape {list(held)} at offset {declared.offset} reaches outside a tensor "
            f"of shape {list(shape)}. Leave any padding out of the shard."
        )
    return FlatRange(shape, offset[0], offset[0] + held[0]) if is_flat else Box(offset, held)


def _counts(values: Any, name: str) -> tuple[int, ...]:
    try:
        counts = tuple(map(operator.index, values))
    except TypeError:
        counts = (-1,)
    if min(counts, default=0) < 0:
        raise UsageError(f"Sharded's {name} must hold whole numbers from 0 up, not {values!r}.")
    return counts
