"""What the encoder is given: a state held still, with hints on how it came about."""

from dataclasses import dataclass
from typing import Any

from wdcp.format.dtypes import Words
from wdcp.format.part import Pieces


@dataclass(frozen=True, slots=True)
class AdamUpdate:
    """An optimizer's settings for one parameter, as they stood when it was saved."""

    optimizer: int
    step: float
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    decoupled: bool


@dataclass(frozen=True, slots=True)
class Arrays:
    """The words of a bundle's pieces. With an update, they are a weight and its two moments."""

    words: list[Words]
    update: AdamUpdate | None = None


@dataclass(frozen=True)
class Snapshot:
    tree: Any
    bundles: dict[Pieces, Arrays]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for arrays in self.bundles.values() for array in arrays.words)
