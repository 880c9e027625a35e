"""A part is the file that one rank writes for one save: chunks, then an index and a summary."""

import math
import struct
from collections.abc import Callable
from itertools import pairwise
from typing import Annotated, Any, NamedTuple

from msgspec import Meta, Raw, Struct, structs

from wdcp.errors import DamagedError
from wdcp.format import limits
from wdcp.format.dtypes import ITEM_BYTES
from wdcp.format.names import PartName
from wdcp.format.records import Count, Digest, digest_of, unpack, unseal

Shape = Annotated[tuple[Count, ...], Meta(max_length=limits.MAX_DIMENSIONS)]
ReadRange = Callable[[int, int], bytes]

LENGTH = struct.Struct("<I")
_TAIL_READ_BYTES = 1024


class Box(Struct, frozen=True, array_like=True, gc=False):
    offset: Shape
    shape: Shape

    def slices(self) -> list[slice]:
        """Return what selects this block from the whole, along each axis."""
        return [slice(at, at + side) for at, side in zip(self.offset, self.shape, strict=True)]


class FlatRange(NamedTuple):
    """Consecutive elements of a tensor, in row-major order. It is stored as a few boxes."""

    shape: Shape
    start: int
    stop: int

    @property
    def offset(self) -> tuple[int]:
        return (self.start,)

    def boxes(self) -> list[Box]:
        """Return the boxes that hold these elements, in order. An empty range has an empty box."""
        if self.start == self.stop and self.shape:
            return [Box((0,) * len(self.shape), (0, *self.shape[1:]))]
        boxes, at = [], self.start
        while at < self.stop:
            # Take as many whole rows as fit, along the outermost axis where a row starts here.
            corner, sides, rest, row = list[int](), list[int](), at, math.prod(self.shape)
            for axis, side in enumerate(self.shape):
                row //= side
                index, rest = divmod(rest, row)
                if not rest and (rows := min(side - index, (self.stop - at) // row)):
                    inner = self.shape[axis + 1 :]
                    corner += index, *(0 for _ in inner)
                    sides += rows, *inner
                    break
                corner.append(index)
                sides.append(1)
            boxes.append(Box(tuple(corner), tuple(sides)))
            at += math.prod(sides)
        return boxes


class Piece(Struct, frozen=True, array_like=True, gc=False, cache_hash=True):
    """A tensor that belongs to one rank or, if `box` is set, a block of a shared tensor."""

    name: Annotated[str, Meta(max_length=limits.MAX_NAME_LENGTH)]
    dtype: str
    shape: Shape
    box: Box | None = None

    @property
    def held_shape(self) -> Shape:
        return self.box.shape if self.box else self.shape

    @property
    def elements(self) -> int:
        return math.prod(self.held_shape)

    @property
    def nbytes(self) -> int:
        return self.elements * ITEM_BYTES[self.dtype]


Pieces = tuple[Piece, ...]


class Term(Struct, frozen=True, array_like=True, gc=False, cache_hash=True):
    """One predictor with its float32 constants, and the pieces of a bundle that it applies to."""

    predictor: str
    members: tuple[Count, ...]
    constants: bytes = b""


Recipe = tuple[Term, ...]
RAW: Recipe = ()
WHOLE = "whole"
_REGROUPED = "regrouped-"


def is_self_contained(recipe: Recipe) -> bool:
    """Whether a chunk with this recipe can be decoded without its previous value."""
    return all(term.predictor == WHOLE for term in recipe)


def mark_regrouped(recipe: Recipe) -> Recipe:
    """Return the recipe as it is stored for a bundle that the parent does not have.

    Release 0.1 would report such a chunk as damaged. An unknown name makes it ask for an upgrade.
    """
    return tuple(
        term
        if term.predictor == WHOLE
        else structs.replace(term, predictor=_REGROUPED + term.predictor)
        for term in recipe
    )


def unmarked(recipe: Recipe) -> Recipe:
    """Undo `mark_regrouped`."""
    return tuple(
        structs.replace(term, predictor=term.predictor.removeprefix(_REGROUPED)) for term in recipe
    )


class Chunk(Struct, frozen=True, array_like=True, gc=False):
    """A chunk's record. Source 0 is this part, and source `n` is `summary.sources[n - 1]`."""

    recipe: Count
    source: Count
    offset: Count
    size: Count
    digest: Digest


class ChunkRef(NamedTuple):
    """A chunk's record, with its bundle, part and recipe looked up."""

    pieces: Pieces
    part: str
    recipe: Recipe
    offset: int
    size: int
    digest: bytes

    @property
    def old_pieces(self) -> list[Piece]:
        """The pieces whose previous values are needed to decode the chunk."""
        if self.recipe == RAW:
            return []
        whole = {term.members[0] for term in self.recipe if term.predictor == WHOLE}
        return [piece for member, piece in enumerate(self.pieces) if member not in whole]


Chunks = Annotated[list[Chunk | None], Meta(max_length=limits.MAX_CHUNKS)]


class Bundle(Struct, frozen=True, array_like=True):
    """Pieces of equal length that are encoded together. An unchanged chunk is listed as None."""

    pieces: Pieces
    chunks: Chunks


class Index(Struct, frozen=True):
    tree: Any
    chunk_elements: int
    recipes: list[Recipe]
    bundles: list[Bundle]


class _PackedBundle(Struct, frozen=True, array_like=True):
    """A `Bundle` as it is read: with its limits, and its chunks not yet decoded."""

    pieces: Annotated[Pieces, Meta(min_length=1, max_length=limits.MAX_BUNDLE_PIECES)]
    chunks: Raw


class _PackedIndex(Struct, frozen=True):
    """An `Index` as it is read: with its limits, and its bundles not yet decoded."""

    tree: Any
    chunk_elements: Annotated[int, Meta(ge=1, le=limits.MAX_CHUNK_ELEMENTS)]
    recipes: list[Annotated[Recipe, Meta(max_length=limits.MAX_BUNDLE_PIECES)]]
    bundles: Annotated[list[Raw], Meta(max_length=limits.MAX_TENSORS)]


class Summary(Struct, frozen=True):
    """What a commit needs to know about a part, with the digests of its chunks and its index."""

    name: PartName
    parent: PartName | None
    sources: tuple[PartName, ...]
    state_bytes: Count
    body_size: Count
    body_digest: Digest
    index_size: Annotated[int, Meta(ge=0, le=limits.MAX_RECORD_BYTES)]
    index_digest: Digest


def chunk_count(pieces: Pieces, chunk_elements: int) -> int:
    return -(-pieces[0].elements // chunk_elements)


def read_summary(name: str, size: int, read: ReadRange) -> tuple[Summary, bytes]:
    """Read the summary from the end of a part, and return it with its digest."""
    if size < LENGTH.size:
        raise DamagedError("it is cut short")
    tail = read(max(size - _TAIL_READ_BYTES, 0), min(size, _TAIL_READ_BYTES))
    length = LENGTH.unpack(tail[-LENGTH.size :])[0] + LENGTH.size
    if length > min(size, limits.MAX_RECORD_BYTES):
        raise DamagedError("its summary has an impossible length")
    if length > len(tail):
        tail = read(size - length, length)
    sealed = tail[-length : -LENGTH.size]
    summary = unseal(sealed, Summary)
    if summary.name != name or summary.body_size + summary.index_size + length != size:
        raise DamagedError("its summary describes another file")
    return summary, digest_of(sealed)


def read_index(summary: Summary, read: ReadRange) -> Index:
    """Read and check a part's index. A false claim is refused before it takes much memory."""
    _check_state_size(summary.state_bytes)
    sealed = read(summary.body_size, summary.index_size)
    if digest_of(sealed) != summary.index_digest:
        raise DamagedError("its index is not the one that was saved")
    packed = unseal(sealed, _PackedIndex)
    bundles = [
        Bundle(bundle.pieces, _unpack_chunks(bundle, packed, summary))
        for bundle in _unpack_pieces(packed, summary)
    ]
    _check_no_overlap(bundles)
    return Index(packed.tree, packed.chunk_elements, packed.recipes, bundles)


def _unpack_pieces(index: _PackedIndex, summary: Summary) -> list[_PackedBundle]:
    """Decode each bundle but for its chunks, and check the totals against the limits."""
    bundles, seen = [], set[Piece]()
    for raw in index.bundles:
        bundles.append(bundle := unpack(raw, _PackedBundle))
        _check_pieces(bundle.pieces)
        if not seen.isdisjoint(bundle.pieces):
            raise DamagedError(f"it lists {bundle.pieces[0].name!r} twice")
        seen.update(bundle.pieces)
    _check_state_size(sum(piece.nbytes for piece in seen))
    count = sum(chunk_count(bundle.pieces, index.chunk_elements) for bundle in bundles)
    if count > limits.MAX_CHUNKS:
        raise DamagedError(f"its number of chunks is over the limit of {limits.MAX_CHUNKS:,}")
    # An unchanged chunk takes one byte, and any number of those can compress to almost nothing.
    record_bytes = sum(len(bundle.chunks) for bundle in bundles) - count
    if record_bytes > limits.MAX_CHUNK_RECORD_COMPRESSION * summary.index_size:
        raise DamagedError("its index is too small to hold so many different chunks")
    return bundles


def _check_state_size(nbytes: int) -> None:
    if nbytes > limits.MAX_STATE_BYTES:
        raise DamagedError(
            f"it claims {nbytes:,} bytes of state, over the limit of {limits.MAX_STATE_BYTES:,}"
        )


def _check_pieces(pieces: Pieces) -> None:
    for piece in pieces:
        if piece.dtype not in ITEM_BYTES:
            raise DamagedError(f"{piece.name!r} has the unknown type {piece.dtype!r}")
        if piece.elements != pieces[0].elements:
            raise DamagedError(f"{piece.name!r} is not as long as the rest of its bundle")
        if math.prod(max(side, 1) for side in piece.shape) >> 56:
            raise DamagedError(f"{piece.name!r} has an impossible shape")
        if piece.box and not _inside(piece.box, piece.shape):
            raise DamagedError(f"a piece of {piece.name!r} lies outside it")


def _inside(box: Box, shape: Shape) -> bool:
    return len(box.offset) == len(box.shape) == len(shape) and all(
        start + side <= whole
        for start, side, whole in zip(box.offset, box.shape, shape, strict=True)
    )


def _unpack_chunks(bundle: _PackedBundle, index: _PackedIndex, summary: Summary) -> Chunks:
    name, chunks = bundle.pieces[0].name, unpack(bundle.chunks, Chunks)
    if len(chunks) != chunk_count(bundle.pieces, index.chunk_elements):
        raise DamagedError(f"{name!r} has the wrong number of chunks")
    # Even in the worst case, no recipe produces a chunk near this size.
    max_size = 1024 + 64 * len(bundle.pieces) * index.chunk_elements
    for chunk in filter(None, chunks):
        if chunk.recipe >= len(index.recipes) or chunk.source > len(summary.sources):
            raise DamagedError(f"a chunk of {name!r} has an unknown recipe or source")
        if not 0 < chunk.size <= max_size:
            raise DamagedError(f"a chunk of {name!r} has an impossible size")
        if chunk.source and not is_self_contained(index.recipes[chunk.recipe]):
            raise DamagedError(f"a chunk of {name!r} points at a delta")
    return chunks


def _check_no_overlap(bundles: list[Bundle]) -> None:
    """Each chunk has stored bytes of its own, so a small file cannot stand for endless work."""
    places = [(c.source, c.offset, c.size) for bundle in bundles for c in bundle.chunks if c]
    for (source, offset, size), (next_source, next_offset, _) in pairwise(sorted(places)):
        if source == next_source and offset + size > next_offset:
            raise DamagedError("two of its chunks share stored bytes")
