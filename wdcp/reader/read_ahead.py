"""Fetches batches of chunks on the I/O threads, while the codec's threads decode earlier ones."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future

import numpy as np

from wdcp.codec import chunks
from wdcp.format.dtypes import Words, word_type, words_per_element
from wdcp.format.part import Piece
from wdcp.reader import decoder
from wdcp.reader.decoder import ChunkChain, Payloads, State
from wdcp.reader.parts import PartReader

# How much is requested beyond the batches that the codec's threads have been given.
_READ_AHEAD_BYTES = 32 << 20
_READ_AHEAD_BATCHES = 32
# What decoding a byte and making a request cost, in bytes received from a server.
_DECODING_COST = 1 / 16
_REQUEST_COST = 64 << 10


def cache_is_cheaper(batch: Sequence[ChunkChain]) -> bool:
    """Return whether fetching these chunks decoded costs less than fetching and replaying them.

    A base is usually smaller than its decoded values, and a chain of deltas is usually larger.
    """
    records = [record for chain in batch for record in chain.records]
    replaying = (
        sum(record.size for record in records)
        + _DECODING_COST * sum(chain.nbytes * len(chain.records) for chain in batch)
        + _REQUEST_COST * len({record.part for record in records})
    )
    return _REQUEST_COST + sum(chain.nbytes for chain in batch) <= replaying


class Fetch:
    """A batch of one part's chunks that has been requested, from a server's cache or as stored."""

    def __init__(self, reader: PartReader, part: str, batch: Sequence[ChunkChain]) -> None:
        self.part, self.batch, self._reader = part, batch, reader
        self._cached: Future[list[list[Words]] | None] | None = None
        self._stored: list[Future[Payloads]] = []
        if part in reader.may_be_cached and (
            reader.prefers_cache or reader.has_small_state(part) or cache_is_cheaper(batch)
        ):
            opened = reader.open(part)
            size = opened.index.chunk_elements
            ids = [(opened.bundle_numbers[chain.pieces], chain.start // size) for chain in batch]
            self._cached = reader.io.submit(self._read_cached, ids)
            self.nbytes = sum(chain.nbytes for chain in batch)
        else:
            self._request_stored()
            self.nbytes = sum(record.size for chain in batch for record in chain.records)

    def decode(
        self, into: Mapping[Piece, Words], spans: Mapping[Piece, range] | None = None
    ) -> Iterator[tuple[ChunkChain, State]]:
        """Wait for the bytes, and yield each chunk decoded. The pieces in `into` are put there."""
        cached = self._cached.result() if self._cached else None
        if self._cached and not cached:
            self._request_stored()
        payloads = {record: data for one in self._stored for record, data in one.result().items()}
        self._cached, self._stored = None, []
        for number, chain in enumerate(self.batch):
            state = chain.allocate(into, spans)
            if cached:
                for piece, words in zip(chain.pieces, cached[number], strict=True):
                    state[piece][:] = words
            else:
                decoder.replay(chain, payloads, state)
            yield chain, state

    def _request_stored(self) -> None:
        records = (record for chain in self.batch for record in chain.records)
        self._stored = [
            self._reader.io.submit(decoder.fetch, self._reader.read, of_part)
            for of_part in decoder.by_part(records).values()
        ]

    def _read_cached(self, ids: list[tuple[int, int]]) -> list[list[Words]] | None:
        """Return each chunk's words, or None if the server lacks them or they are wrong."""
        data = self._reader.read_decoded(self.part, ids)
        if data and len(data) == sum(chain.nbytes for chain in self.batch):
            found = list(_split_chunks(data, self.batch))
            if [*map(chunks.digest, found)] == [chain.records[-1].digest for chain in self.batch]:
                return found
        self._reader.may_be_cached.discard(self.part)
        return None


def read_ahead(fetches: Iterable[Fetch]) -> Iterator[Fetch]:
    """Yield the fetches of a lazy iterable, with a bounded amount of later ones already started."""
    started: deque[Fetch] = deque()
    for fetch in fetches:
        started.append(fetch)
        while (
            len(started) > _READ_AHEAD_BATCHES
            or sum(one.nbytes for one in started) > _READ_AHEAD_BYTES
        ):
            yield started.popleft()
    yield from started


def _split_chunks(data: bytes, batch: Sequence[ChunkChain]) -> Iterator[list[Words]]:
    at = 0
    for chain in batch:
        state = []
        for piece in chain.pieces:
            count = (chain.stop - chain.start) * words_per_element(piece.dtype)
            state.append(np.frombuffer(data, word_type(piece.dtype), count, at))
            at += state[-1].nbytes
        yield state
