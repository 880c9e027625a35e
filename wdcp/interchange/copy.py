"""Copying one checkpoint into a new run, with one rank's state in memory at a time."""

from functools import partial

from msgspec import structs

from wdcp.codec import chunks
from wdcp.codec.snapshot import Arrays, Snapshot
from wdcp.codec.workers import Workers
from wdcp.errors import WdcpError
from wdcp.format.catalog import Catalog
from wdcp.history import plan
from wdcp.reader import decoder
from wdcp.reader.checkpoint import Progress, opened
from wdcp.reader.parts import PartReader
from wdcp.repository.client import Run
from wdcp.repository.interface import Selection
from wdcp.training.distributed.coordinator import Coordinator
from wdcp.training.save.writer import Writer, check_empty


def copy(
    source: Run, wanted: Selection, target: Run, workers: Workers, progress: Progress
) -> Catalog:
    check_empty(target, "Name a new run.")
    with opened(source, wanted) as found:
        reader, checkpoint = found.reader, found.checkpoint
        total = plan.state_bytes(reader.catalog, checkpoint)
        settings = structs.asdict(reader.catalog.settings)
        writer = Writer(target, workers, Coordinator(), settings, checkpoint.tolerance)
        snapshots = (_decoded(reader, part, workers, progress, total) for part in checkpoint.parts)
        return writer.write_all_ranks(
            checkpoint.step, snapshots, checkpoint.metrics, checkpoint.non_finite
        )


def _decoded(
    reader: PartReader, part: str, workers: Workers, progress: Progress, total: int
) -> Snapshot:
    stored = reader.open(part)
    try:
        bundles = {
            pieces: Arrays([decoder.allocate(piece, piece.elements) for piece in pieces])
            for pieces in stored.bundles
        }
    except MemoryError:
        raise WdcpError(
            f"A copy holds one rank's state, and {stored.summary.state_bytes:,} bytes do not fit "
            "in memory. Use a larger machine."
        ) from None
    snapshot = Snapshot(stored.index.tree, bundles)
    for done in workers.map(
        partial(_fill, reader, snapshot), decoder.chunk_chains(reader, part, bundles)
    ):
        progress(done, total)
    return snapshot


def _fill(reader: PartReader, snapshot: Snapshot, batch: list[decoder.ChunkChain]) -> int:
    for chain, state in zip(batch, decoder.replayed(reader.read, batch), strict=True):
        whole = snapshot.bundles[chain.pieces].words
        places = chunks.cut(chain.pieces, whole, chain.start, chain.stop)
        for place, words in zip(places, state, strict=True):
            place[:] = words
    return sum(chain.nbytes for chain in batch)
