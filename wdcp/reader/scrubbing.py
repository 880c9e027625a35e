"""Checks the stored chunks that a new base reuses, so that later bases do not inherit damage."""

import secrets
from collections.abc import Callable
from functools import cache, partial

from wdcp.codec.chunks import CHUNK_ELEMENTS
from wdcp.codec.encoder import PartEncoder
from wdcp.codec.workers import Workers
from wdcp.reader import decoder
from wdcp.reader.decoder import ChunkChain, Read

_MIN_BUDGET_BYTES = 32 << 20
_BATCH_CHUNKS = 4


class Scrubber:
    """Checks chunks in rotation, reading about as many bytes as were saved since the last base.

    It leaves out the parts for which `skips` holds: a staged save must not wait for the store.
    """

    def __init__(self) -> None:
        self._next, self._budget = secrets.randbits(32), 0

    def note_written(self, size: int) -> None:
        self._budget += size

    def scrub(
        self, base: PartEncoder, read: Read, workers: Workers, skips: Callable[[str], bool]
    ) -> None:
        skips = cache(skips)
        reused = [
            ChunkChain.of_chunk(pieces, number, CHUNK_ELEMENTS, [record])
            for pieces, records in base.chunks.items()
            for number, record in enumerate(records)
            if record.part != base.name and not skips(record.part)
        ]
        budget, self._budget = max(self._budget, _MIN_BUDGET_BYTES), 0
        due: list[ChunkChain] = []
        while budget > 0 and len(due) < len(reused):
            due.append(reused[(self._next + len(due)) % len(reused)])
            budget -= due[-1].records[0].size
        self._next += len(due)
        batches = (due[at : at + _BATCH_CHUNKS] for at in range(0, len(due), _BATCH_CHUNKS))
        for _ in workers.map(partial(_check, read), batches):
            pass


def _check(read: Read, batch: list[ChunkChain]) -> None:
    payloads = decoder.fetch(read, (chain.records[0] for chain in batch))
    for chain in batch:
        decoder.replay(chain, payloads, chain.allocate())
