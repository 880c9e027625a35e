"""The two reused copies of the state: the save being made, and the one before it."""

from collections.abc import Iterable
from contextlib import ExitStack

from wdcp.codec.snapshot import Arrays, Snapshot
from wdcp.format.part import Piece, Pieces
from wdcp.training.adapters.base import Buffer, Source
from wdcp.training.capture import Capture


class Buffers:
    def __init__(self) -> None:
        self._last: dict[Piece, Buffer] = {}
        self._spare: dict[Piece, Buffer] = {}
        self._moving: set[Piece] = set()

    def snapshot(self, capture: Capture) -> Snapshot:
        """Copy the state, over the snapshot before last."""
        filled: dict[Piece, Buffer] = {}
        with ExitStack() as stack:
            adapters = {source.adapter for source in capture.sources.values()}
            copy = {adapter: stack.enter_context(adapter.copying()) for adapter in adapters}
            for source in capture.sources.values():
                buffer = filled[source.piece] = self._buffer_for(source)
                copy[source.adapter](source.value, buffer)
        self._spare = {
            piece: buffer for piece, buffer in self._last.items() if buffer is not filled.get(piece)
        }
        self._last = filled
        return Snapshot(capture.tree, _bundle(capture, filled))

    def note_moved(self, pieces: Iterable[Piece]) -> None:
        """A tensor that needs no gradient can still move, as an average of the weights does."""
        self._moving.update(pieces)
        self._moving.intersection_update(self._last)

    def _buffer_for(self, source: Source) -> Buffer:
        # A frozen tensor needs no old value to be coded against, so it has just one buffer.
        single = source.frozen and source.piece not in self._moving
        reusable = self._last if single else self._spare
        buffer = reusable.get(source.piece)
        if buffer and buffer.adapter is source.adapter:
            return buffer
        return source.adapter.allocate(source)


def _bundle(capture: Capture, buffers: dict[Piece, Buffer]) -> dict[Pieces, Arrays]:
    """Put each weight with its moments, and every other tensor by itself."""
    bundles: dict[Pieces, Arrays] = {}
    left = dict(buffers)
    for names, counter, update in capture.stepped:
        pieces = tuple(capture.sources[name].piece for name in names)
        count = buffers[capture.sources[counter].piece].native
        alike = len({piece.shape for piece in pieces}) == 1 and not count.shape
        if alike and len(left.keys() & pieces) == len(pieces):
            bundles[pieces] = Arrays([left.pop(one).words for one in pieces], update(count.item()))
    return bundles | {(piece,): Arrays([buffer.words]) for piece, buffer in left.items()}
