"""The encoder's input: a copy of the state, with what is known of the optimizer's step."""

from dataclasses import dataclass
from typing import Any

from wdcp.codec.hints import Hints
from wdcp.format.dtypes import Words
from wdcp.format.part import Pieces, Term


@dataclass(frozen=True, slots=True)
class Arrays:
    """The words of a bundle's pieces.

    With hints, they are a weight, its optimizer state, and any tensors derived from the weight.
    """

    words: list[Words]
    hints: Hints | None = None
    # The words are trusted to be what the last save held, so the encoder does not read them.
    unchanged: bool = False
    # The first piece is a weight that an optimizer trains.
    trained: bool = False
    # How many of the first pieces are checked for NaN and infinity.
    checked: int = 0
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
