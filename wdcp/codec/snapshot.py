"""What the encoder is given: a state held still, with hints on how it came about."""

from dataclasses import dataclass
from typing import Any

from wdcp.codec.predictors.base import Update
from wdcp.format.dtypes import Words
from wdcp.format.part import Pieces, Term


@dataclass(frozen=True, slots=True)
class Arrays:
    """The words of a bundle's pieces.

    With an update, they are a weight, its moments, and then any tensors that follow the weight.
    """

    words: list[Words]
    update: Update | None = None
    # Vouched for as being what the last save held, so that they need not be read.
    unchanged: bool = False
    # The first piece is a weight that an optimizer trains.
    trained: bool = False
    # Set by quantising: the grids that the values have been moved onto.
    grids: tuple[Term, ...] = ()


@dataclass(frozen=True)
class Snapshot:
    tree: Any
    bundles: dict[Pieces, Arrays]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for arrays in self.bundles.values() for array in arrays.words)

    @property
    def quantised(self) -> bool:
        return any(arrays.grids for arrays in self.bundles.values())

    def comparable(self, previous: dict[Pieces, Arrays]) -> dict[Pieces, Arrays]:
        """The previous values of these bundles. A buffer that both share has lost its own."""
        return {
            pieces: old
            for pieces, new in self.bundles.items()
            if (old := previous.get(pieces))
            and not any(a is b for a, b in zip(old.words, new.words, strict=True))
        }
