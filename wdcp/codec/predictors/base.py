from collections.abc import Callable
from dataclasses import dataclass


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
