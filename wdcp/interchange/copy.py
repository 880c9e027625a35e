"""Copying one checkpoint into a new run, one rank at a time."""

from functools import partial

from msgspec import structs

from wdcp.codec import chunks
from wdcp.codec.snapshot import Arrays, Snapshot
from wdcp.codec.workers import Workers
from wdcp.errors import WdcpError
from wdcp.format.catalog import Catalog
from wdcp.history import plan
from wdcp.interchange.seeding import check_new, seed
from wdcp.reader import decoder
from wdcp.reader.checkpoint import Progress, opened
from wdcp.reader.parts import PartReader
from wdcp.repository.client import Run
from wdcp.repository.interface import Selection


def copy(
    source: Run, wanted: Selection, target: Run, workers: Workers, progress: Progress
) -> Catalog:
    check_new(target)
    with opened(source, wanted) as contents:
        reader, checkpoint = contents.reader, contents.checkpoint
        total = plan.state_bytes(reader.catalog, checkpoint)
        return seed(
            target,
            checkpoint.step,
            (_decoded(reader, part, workers, progress, total) for part in checkpoint.parts),
            workers,
            tolerance=checkpoint.tolerance,
            metrics=checkpoint.metrics,
            settings=structs.asdict(reader.catalog.settings),
        )


def _decoded(
    reader: PartReader, part: str, workers: Workers, progress: Progress, total: int
) -> Snapshot:
    held = reader.open(part)
    try:
        bundles = {
            pieces: Arrays([decoder.allocate(piece, piece.elements) for piece in pieces])
            for pieces in held.bundles
        }
    except MemoryError:
        raise WdcpError(
            f"A copy holds one rank's state, and {held.summary.state_bytes:,} bytes do not fit in "
            "memory. Use a larger machine."
        ) from None
    snapshot = Snapshot(held.index.tree, bundles)
    for done in workers.map(
        partial(_fill, reader, snapshot), decoder.chunk_chains(reader, part, bundles)
    ):
        progress(done, total)
    return snapshot


def _fill(reader: PartReader, snapshot: Snapshot, batch: list[decoder.ChunkChain]) -> int:
    for history, state in zip(batch, decoder.replayed(reader.read, batch), strict=True):
        whole = snapshot.bundles[history.pieces].words
        places = chunks.cut(history.pieces, whole, history.start, history.stop)
        for place, words in zip(places, state, strict=True):
            place[:] = words
    return sum(history.nbytes for history in batch)
