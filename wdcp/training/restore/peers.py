"""Sharing the reading of replicated tensors among the ranks that resume.

Under DDP, every rank needs the slices that all ranks stored. If each read them all, the requests
would grow with the square of the ranks. So each decodes only its own part, and broadcasts it.
"""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Set
from datetime import timedelta
from typing import Any, cast

import numpy as np
from msgspec import msgpack, structs

from wdcp.codec.workers import Workers
from wdcp.format.dtypes import Words, word_type, words_per_element
from wdcp.format.part import LENGTH, Piece
from wdcp.reader import decoder
from wdcp.reader.checkpoint import CheckpointReader, Wanted
from wdcp.reader.resharding import Runs, box_of
from wdcp.training.adapters.base import is_instance
from wdcp.training.distributed.coordinator import Coordinator, Exchange

Decoded = tuple[Piece, Words]

logger = logging.getLogger("wdcp")


class Peers:
    """The ranks in one attempt to resume. Each must call `arrays` at most once, then `finish`."""

    def __init__(self, ranks: Coordinator, exchange: Exchange) -> None:
        self._ranks, self._exchange, self._has_offered = ranks, exchange, False
        self._key = ranks.new_key("peers")

    def arrays(
        self, saved: CheckpointReader, wanted: Wanted, workers: Workers
    ) -> dict[str, Decoded]:
        """Like `saved.arrays`, but read from the run only what no other rank sends."""
        # Only torch's own store can connect a gloo group.
        can_connect = is_instance(self._ranks.store, "torch.distributed", "Store")
        if self._ranks.size == 1 or not can_connect:
            return saved.arrays(wanted, workers)
        private = {piece.name for piece in _pieces_of(saved) if not piece.box}
        shared = {name for name, box in wanted.items() if box is None and name not in private}
        found: dict[str, Decoded] = {}
        messages = [_pack([*self._own_slices(saved, shared, workers)])]
        if any(sizes := self._offer(messages[0].size)):
            try:
                found = _assemble(self._broadcast(messages, sizes), shared)
            except RuntimeError as error:
                logger.warning(
                    "The ranks cannot reach each other through gloo, so each reads the whole "
                    "checkpoint. Setting GLOO_SOCKET_IFNAME may help. %s",
                    error,
                )
        rest = {name: box for name, box in wanted.items() if name not in found}
        return found | saved.arrays(rest, workers)

    def finish(self) -> None:
        """If this rank failed before it offered its slices, tell the others not to wait."""
        if not self._has_offered:
            self._offer(None)

    def _own_slices(
        self, saved: CheckpointReader, names: Set[str], workers: Workers
    ) -> Iterator[Decoded]:
        """Decode this rank's slices. If the world size has changed, the parts are dealt out."""
        checkpoint, ranks = saved.checkpoint, self._ranks
        for rank in range(ranks.rank, len(checkpoint.parts), ranks.size) if names else ():
            part = saved if rank == saved.rank else CheckpointReader(saved.reader, checkpoint, rank)
            boxes = {one.name: one.box for one in _pieces_of(part) if one.box and one.name in names}
            yield from part.arrays(boxes, workers).values()

    def _offer(self, size: int | None) -> list[int]:
        """Return the size of every rank's message, or none if some rank cannot take part."""
        self._has_offered = True
        sizes = self._exchange.gather(size, int | None)
        offered = [one for one in sizes if one is not None]
        return self._exchange.broadcast(offered if offered == sizes else [], list[int])

    def _broadcast(self, own: list[Words], sizes: list[int]) -> Iterator[Decoded]:
        """Yield all ranks' slices. This rank's message is taken out of `own`, to free it early."""
        import torch

        group = self._connect()
        for rank, size in enumerate(sizes):
            if size:
                message = own.pop() if rank == self._ranks.rank else np.empty(size, np.uint8)
                group.broadcast(torch.from_numpy(message), rank).wait()
                yield from _unpack(message)
                del message
        group.barrier().wait()  # No rank may hang up while another is still receiving.

    def _connect(self) -> Any:
        """Make a gloo group, because the training's own may be unable to send host memory."""
        import torch.distributed as dist

        ranks = self._ranks
        store = dist.PrefixStore(self._key, cast(dist.Store, ranks.store))
        # A rank that gives up on the group then has time left to read by itself.
        timeout = timedelta(seconds=ranks.retrier.timeout / 2)
        return dist.ProcessGroupGloo(store, ranks.rank, ranks.size, timeout)


def _pieces_of(saved: CheckpointReader) -> Iterable[Piece]:
    return saved.reader.open(saved.checkpoint.parts[saved.rank]).bundle_of


def _pack(slices: list[Decoded]) -> Words:
    """Return one message: the length of a list of pieces, that list, and the pieces' words."""
    if not slices:
        return np.empty(0, np.uint8)
    listing = msgpack.encode([piece for piece, _ in slices])
    header = np.frombuffer(LENGTH.pack(len(listing)) + listing, np.uint8)
    return np.concatenate([header, *(words.view(np.uint8) for _, words in slices)])


def _unpack(message: Words) -> Iterator[Decoded]:
    at = LENGTH.size + LENGTH.unpack_from(message.data)[0]
    for piece in msgpack.decode(message.data[LENGTH.size : at], type=list[Piece]):
        yield piece, message[at : at + piece.nbytes].view(word_type(piece.dtype))
        at += piece.nbytes


def _assemble(slices: Iterable[Decoded], names: Set[str]) -> dict[str, Decoded]:
    """Put slices together, and return those of the named tensors that came out complete."""
    tensors: dict[Piece, Words] = {}
    filled = Counter[Piece]()
    for piece, words in slices:
        if piece.name not in names:
            continue
        whole, width = structs.replace(piece, box=None), words_per_element(piece.dtype)
        if whole not in tensors:
            tensors[whole] = decoder.allocate(whole, whole.elements)
        for first, at, count in Runs(box_of(piece), box_of(whole)).within(0, piece.elements):
            source = words[first * width : (first + count) * width]
            tensors[whole][at * width : (at + count) * width] = source
        filled[whole] += piece.elements
    return {one.name: (one, words) for one, words in tensors.items() if filled[one] == one.elements}
