"""Another tool's checkpoint once it has been read, and the snapshots that store it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from wdcp.codec.snapshot import Arrays, Snapshot
from wdcp.format.dtypes import Words, word_type
from wdcp.format.part import Pieces
from wdcp.format.tree import OBJECT, UNKNOWN_CLASS, FlattenOther, Node, Path
from wdcp.reader.resharding import box_of
from wdcp.training.adapters.base import Source
from wdcp.training.adapters.numpy import arrays
from wdcp.training.save.flatten import RANDOM_NAME, Flattener
from wdcp.training.save.snapshots import copy_now


@dataclass(frozen=True, eq=False)
class RawSubclass:
    """A tensor of a subclass, without that class."""

    name: str
    # The plain tensor, or the dtype, shape and strides of a wrapper, which has no values itself.
    data: Any
    attributes: dict[str, Any]


@dataclass(frozen=True)
class RawTensor:
    """A torch tensor without torch: integers of the same width and shape."""

    dtype: str
    bits: NDArray[Any]


@dataclass(frozen=True)
class StateDict:
    """A module's `state_dict`, with the `_metadata` that holds its submodules' versions."""

    items: Mapping[str, Any]
    metadata: Any


class LeftOut:
    """Stands for a value that could not be read without running code."""

    def __init__(self, what: str) -> None:
        self.what = what


@dataclass(frozen=True)
class Imported:
    state: dict[str, Any]
    step: int | None = None
    # For each rank, the random state of each library, as its adapter gives it.
    random: Sequence[Mapping[str, Any]] = ({},)
    tolerance: float = 0.0

    def snapshots(self, *, allow_pickle: bool) -> Iterator[Snapshot]:
        """Yield a snapshot for each rank. Rank 0 stores the state, and each its random states."""
        for rank, random in enumerate(self.random):
            flat = RawFlattener(self.state, allow_pickle=allow_pickle, random=random)
            bundles: dict[Pieces, Arrays] = {}
            for name, source in flat.sources.items():
                piece = source.piece
                if len(self.random) > 1 and not name.startswith(f"{RANDOM_NAME}."):
                    if rank:
                        continue
                    piece = structs.replace(piece, box=box_of(piece))
                bundles[piece,] = Arrays([_words(source)])
            yield Snapshot(flat.tree, bundles)


class RawFlattener(Flattener):
    def _flatten_data(self, value: Any, path: Path, other: FlattenOther) -> Node:
        if isinstance(value, RawSubclass):
            parts = (self.flatten(part, path) for part in (value.data, value.attributes))
            return ["torch.subclass", value.name, *parts]
        if isinstance(value, RawTensor):
            return ["torch.tensor", self.add("numpy", value.bits, path, value.dtype)]
        if isinstance(value, StateDict):
            parts = (self.flatten(part, path) for part in (value.items, value.metadata))
            return [OBJECT, UNKNOWN_CLASS, *parts]
        return super()._flatten_data(value, path, other)


def _words(source: Source) -> Words:
    if source.adapter is arrays:  # A mapped file need not be copied into memory.
        dense = np.require(source.value, requirements=("C", "A", "W"))
        return np.asarray(dense).reshape(-1).view(word_type(source.piece.dtype))
    buffer = source.adapter.allocate(source)
    copy_now([(source, buffer)])
    return buffer.words
