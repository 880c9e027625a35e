"""The two reused copies of the state: the save being made, and the one before it."""

from collections.abc import Hashable, Iterable
from typing import Any

from wdcp.codec.snapshot import Snapshot
from wdcp.format.part import Piece
from wdcp.training.adapters.base import Buffer, Source
from wdcp.training.save.bundling import bundle
from wdcp.training.save.copying import Copy, copy_now
from wdcp.training.save.flatten import Flattener


class Buffers:
    def __init__(self, *, overlap: bool = False) -> None:
        self._overlap = overlap
        self._last: dict[Piece, Buffer] = {}
        self._spare: dict[Piece, Buffer] = {}
        self._moving: set[Piece] = set()
        # Each frozen tensor, with its version when it was last read.
        self._frozen: dict[Piece, tuple[Any, Hashable | None]] = {}

    def snapshot(self, capture: Flattener, *, trust: bool = False) -> tuple[Snapshot, list[Copy]]:
        """Copy the state over the snapshot before last, and return the copies left for later.

        With `trust`, a frozen tensor is read only if its library reports a change.
        """
        stepped = {name for one in capture.stepped for name in one.names}
        # A weight may need no gradient just now, as a GAN's do by turns, and still be training.
        training = {one.weight for one in capture.stepped if one.active}
        filled, frozen, unchanged = {}, {}, set()
        now: list[Copy] = []
        later: list[Copy] = []
        for name, source in capture.sources.items():
            piece = source.piece
            is_frozen = source.frozen and piece not in self._moving and name not in training
            buffer = filled[piece] = self._buffer_for(source, is_frozen)
            if is_frozen:
                frozen[piece] = source.origin, source.adapter.version(source.origin)
                still = _is_same(frozen[piece], self._frozen.get(piece))
                if trust and still:
                    unchanged.add(piece)
                    continue
            else:
                still = name in stepped
            (later if self._overlap and still else now).append(Copy(source, buffer))
        self._frozen = {}
        copy_now(now)
        self._spare = {
            piece: buffer for piece, buffer in self._last.items() if buffer is not filled.get(piece)
        }
        self._last, self._frozen = filled, frozen
        return Snapshot(capture.tree, bundle(capture, filled, self._moving, unchanged)), later

    def note_moved(self, pieces: Iterable[Piece]) -> None:
        """A tensor that needs no gradient can still move, as an average of the weights does."""
        self._moving.update(pieces)
        self._moving.intersection_update(self._last)

    def _buffer_for(self, source: Source, is_frozen: bool) -> Buffer:
        # A frozen tensor needs no old value to be coded against, so it has just one buffer.
        buffer = (self._last if is_frozen else self._spare).get(source.piece)
        if buffer and buffer.adapter is source.adapter:
            return buffer
        return source.adapter.allocate(source)


def _is_same(now: tuple[Any, Hashable | None], then: tuple[Any, Hashable | None] | None) -> bool:
    return then is not None and now[0] is then[0] and now[1] is not None and now[1] == then[1]
