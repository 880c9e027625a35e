"""The interface that every predictor implements."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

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

    A predictor with no streams does its own compression: `encode(*old, *new)` returns a block of
    bytes, which `decode(*state, block)` is given.
    """

    name: str
    # It may return True to say that all the new values are finite, which saves checking them.
    encode: Callable[..., Any]
    decode: Callable[..., None]
    # The dtype of each piece, or None if any dtype will do.
    dtypes: tuple[str | None, ...]
    streams: int
    constants: int = 0
    # How many of the last pieces are only read. An earlier term must already have decoded them.
    reads: int = 0

    def term(self, constants: Sequence[Any] = (), members: Sequence[int] | None = None) -> Term:
        with np.errstate(all="ignore"):
            packed = np.array(constants, np.float32).tobytes()
        return Term(self.name, tuple(members or range(len(self.dtypes))), packed)


class Shortness(NamedTuple):
    """Says that each gradient is `scale` times a float with only this many mantissa bits."""

    scale: float = 1.0
    mantissa_bits: int = 23
