"""What the encoder is given: a state held still, with hints on how it came about."""

from dataclasses import dataclass
from typing import Any

from wdcp.codec.predictors.base import Update
from wdcp.format.dtypes import Words
from wdcp.format.part import Pieces


@dataclass(frozen=True, slots=True)
class Arrays:
    """The words of a bundle's pieces.

    With an update, they are a weight, its moments, and then any tensors that follow the weight.
    """

    words: list[Words]
    update: Update | None = None
    # Vouched for as being what the last save held, so that they need not be read.
    unchanged: bool = False


@dataclass(frozen=True)
class Snapshot:
    tree: Any
    bundles: dict[Pieces, Arrays]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for arrays in self.bundles.values() for array in arrays.words)
