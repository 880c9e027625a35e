"""Encodes and decodes one chunk of a bundle according to a recipe."""

import threading
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from wdcp.codec.packing import Packer
from wdcp.codec.predictors import predictor_of
from wdcp.codec.predictors.base import Predictor
from wdcp.errors import DamagedError
from wdcp.format.dtypes import Words, words_per_element
from wdcp.format.part import LENGTH, RAW, Pieces, Recipe, Term
from wdcp.format.records import BytesLike, Hasher

# Smaller chunks fit the CPU cache better, but are slower because of Python's cost per chunk.
CHUNK_ELEMENTS = 1 << 18

_thread = threading.local()


def cut(pieces: Pieces, words: Sequence[Words], start: int, stop: int) -> list[Words]:
    """Return views of the elements from `start` to `stop` of each piece."""
    widths = [words_per_element(piece.dtype) for piece in pieces]
    return [array[start * n : stop * n] for array, n in zip(words, widths, strict=True)]


def digest(words: Sequence[Words]) -> bytes:
    hasher = Hasher()
    for array in words:
        hasher.update(array.data)
    return hasher.digest()


def encode(recipe: Recipe, old: Sequence[Words], new: Sequence[Words]) -> tuple[bytes, list[int]]:
    """Return the chunk's bytes, and the members that its predictors saw to be finite."""
    if recipe == RAW:
        return b"".join(array.data for array in new), []
    packed, finite = list[BytesLike](), list[int]()
    for term in recipe:
        if not (predictor := _prepare(term)[0]).streams:
            block = predictor.encode(*_members(term, old, new))
            packed += LENGTH.pack(len(block)), block
            continue
        packer, streams, count, saw_finite = _predict(term, old, new)
        packed.append(packer.pack(streams, count))
        finite += term.members if saw_finite else ()
    return b"".join(packed), finite


def estimate(recipe: Recipe, old: Sequence[Words], new: Sequence[Words]) -> float:
    """Estimate the bytes that `encode` needs, leaving out overheads that would dwarf a sample."""
    bits = 0.0
    for term in recipe:
        packer, streams, count, _ = _predict(term, old, new)
        bits += packer.entropy(0, streams, count)
    return bits / 8


def stream_costs(term: Term, old: Sequence[Words], new: Sequence[Words]) -> NDArray[np.float64]:
    """Estimate the bytes of each of a term's streams."""
    packer, streams, count, _ = _predict(term, old, new)
    return np.array([packer.entropy(at, at + 1, count) / 8 for at in range(streams)])


def decode(recipe: Recipe, data: BytesLike, state: Sequence[Words]) -> None:
    """Update `state` in place from the chunk's previous value. Call `check_recipe` first."""
    data, at = memoryview(data), 0
    if recipe == RAW and len(data) == sum(array.nbytes for array in state):
        for array in state:
            array.data.cast("B")[:] = data[at : at + array.nbytes]
            at += array.nbytes
    for term in recipe:
        predictor, constants = _prepare(term)
        members = [state[member] for member in term.members]
        if not predictor.streams:
            start = at + LENGTH.size
            at = start + int.from_bytes(data[at:start], "little")
            predictor.decode(*members, data[start:at])
            continue
        packer = _packer(members[0].size)
        at = packer.unpack(data, at, predictor.streams, members[0].size)
        predictor.decode(*members, constants, packer.streams)
    if at != len(data):
        raise DamagedError("a chunk has the wrong length")


def check_recipe(recipe: Recipe, pieces: Pieces) -> None:
    """Check that a stored recipe fits its pieces, because the kernels do not check bounds."""
    for term in recipe:
        predictor = predictor_of(term)
        if not (
            len(term.constants) == 4 * predictor.constants
            and len(set(term.members)) == len(term.members) == len(predictor.dtypes)
            and all(
                member < len(pieces) and dtype in (None, pieces[member].dtype)
                for member, dtype in zip(term.members, predictor.dtypes, strict=True)
            )
        ):
            raise DamagedError(f"the recipe for {pieces[0].name!r} does not fit it")


def _predict(
    term: Term, old: Sequence[Words], new: Sequence[Words]
) -> tuple[Packer, int, int, bool]:
    predictor, constants = _prepare(term)
    count = new[term.members[0]].size
    packer = _packer(count)
    finite = predictor.encode(*_members(term, old, new), constants, packer.streams)
    return packer, predictor.streams, count, bool(finite)


def _members(term: Term, old: Sequence[Words], new: Sequence[Words]) -> list[Words]:
    return [side[member] for side in (old, new) for member in term.members]


@lru_cache(maxsize=1024)
def _prepare(term: Term) -> tuple[Predictor, NDArray[np.float32]]:
    return predictor_of(term), np.frombuffer(term.constants, np.float32).copy()


def _packer(count: int) -> Packer:
    packer: Packer | None = getattr(_thread, "packer", None)
    if packer is None or packer.capacity < count:
        packer = _thread.packer = Packer(max(count, CHUNK_ELEMENTS))
    return packer
