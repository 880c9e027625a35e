from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from wdcp.format.part import Term

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Predictor:
    """A pair of kernels over the words of some pieces, which must be exact inverses.

    `encode(*old, *new, constants, streams)` fills the streams. `decode(*state, constants,
    streams)` turns the old state into the new, in place. Once released, a predictor's decoding
    never changes: add another under a new name.
    """

    name: str
    encode: Callable[..., None]
    decode: Callable[..., None]
    # The type of each piece, or None for any type.
    dtypes: tuple[str | None, ...]
    streams: int
    constants: int = 0
    # How many of its last pieces it only reads. An earlier term must have decoded those.
    reads: int = 0

    def term(self, constants: Sequence[Any] = (), members: Sequence[int] | None = None) -> Term:
        with np.errstate(all="ignore"):
            packed = np.array(constants, np.float32).tobytes()
        return Term(self.name, tuple(members or range(len(self.dtypes))), packed)


class Shortness(NamedTuple):
    """Gradients are `scale` times a float with this many mantissa bits."""

    scale: float = 1.0
    mantissa_bits: int = 23


class Update(Hashable, Protocol):
    """An optimizer's settings for one weight, as they stood when it was saved."""

    @property
    def optimizer(self) -> int:
        """The same for all weights whose gradients were clipped together."""

    def may_follow(self, before: Self) -> bool:
        """False if this is known not to be exactly one step after `before`."""

    def term(self, used: Self, dtype: str, short: Shortness | None) -> Term | None:
        """How to predict the step that led here, had it the settings of `used`."""

    def gradients(self, weights: Floats, old_moments: Floats, new_moments: Floats) -> Floats:
        """The gradients that a step with these settings must have had."""
