"""Decoding again what bases point at, so that one rotten file cannot spoil all that follow."""

import secrets
from functools import partial

from wdcp.codec.chunks import CHUNK_ELEMENTS
from wdcp.codec.encoder import PartEncoder
from wdcp.codec.workers import Workers
from wdcp.reader import decoder
from wdcp.reader.decoder import ChunkChain, Read

_LEAST_BYTES = 32 << 20
_BATCH = 4


class Scrubber:
    """Takes the chunks in turn, reading about as much as was written since the last base."""

    def __init__(self) -> None:
        self._next, self._budget = secrets.randbits(32), 0

    def note_written(self, size: int) -> None:
        self._budget += size

    def scrub(self, base: PartEncoder, read: Read, workers: Workers) -> None:
        size = CHUNK_ELEMENTS
        pointed = [
            ChunkChain(
                pieces, number * size, min((number + 1) * size, pieces[0].elements), [record]
            )
            for pieces, records in base.chunks.items()
            for number, record in enumerate(records)
            if record.part != base.name
        ]
        budget, self._budget = max(self._budget, _LEAST_BYTES), 0
        due: list[ChunkChain] = []
        while budget > 0 and len(due) < len(pointed):
            due.append(pointed[(self._next + len(due)) % len(pointed)])
            budget -= due[-1].records[0].size
        self._next += len(due)
        batches = (due[at : at + _BATCH] for at in range(0, len(due), _BATCH))
        for _ in workers.map(partial(decoder.replayed, read), batches):
            pass
