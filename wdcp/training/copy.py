"""Copying one checkpoint into a new run, with one rank's state in memory at a time."""

from functools import partial

from msgspec import structs

from wdcp.codec.snapshot import Arrays, Snapshot
from wdcp.codec.workers import Workers
from wdcp.errors import WdcpError
from wdcp.format.dtypes import Words
from wdcp.format.part import Piece
from wdcp.history import plan
from wdcp.history.info import CheckpointInfo, checkpoint_info
from wdcp.reader import decoder
from wdcp.reader.checkpoint import Progress, opened
from wdcp.reader.parts import PartReader
from wdcp.reader.read_ahead import Fetch, read_ahead
from wdcp.repository.client import DEFAULT_TIMEOUT, Run
from wdcp.repository.interface import Selection
from wdcp.repository.url import Location, StorageOptions
from wdcp.training.distributed.coordinator import Coordinator
from wdcp.training.runs import Step, as_selection
from wdcp.training.save.writer import Writer, check_empty


def copy(
    url: Location,
    new_url: Location,
    step: Step = "latest",
    *,
    exact: bool = False,
    storage_options: StorageOptions = None,
    new_storage_options: StorageOptions = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> CheckpointInfo:
    """Start a run at `new_url` from one checkpoint of `url`, and return the copy's record."""
    wanted = as_selection(step, exact=exact)
    with (
        Run.open(url, storage_options, timeout) as source,
        Run.open(new_url, new_storage_options, timeout) as target,
    ):
        return copy_checkpoint(source, wanted, target)


def copy_checkpoint(
    source: Run, wanted: Selection, target: Run, progress: Progress | None = None
) -> CheckpointInfo:
    check_empty(target, "Name a new run.")
    with Workers() as workers, opened(source, wanted) as found:
        reader, checkpoint = found.reader, found.checkpoint
        total = plan.state_bytes(reader.catalog, checkpoint)
        settings = structs.asdict(reader.catalog.settings)
        writer = Writer(target, workers, Coordinator(), settings, checkpoint.tolerance)
        snapshots = (_decoded(reader, part, workers, progress, total) for part in checkpoint.parts)
        catalog = writer.write_all_ranks(
            checkpoint.step, snapshots, checkpoint.metrics, checkpoint.non_finite
        )
    return checkpoint_info(catalog, catalog.timeline[0])


def _decoded(
    reader: PartReader, part: str, workers: Workers, progress: Progress | None, total: int
) -> Snapshot:
    stored = reader.open(part)
    try:
        words = {piece: decoder.allocate(piece, piece.elements) for piece in stored.bundle_of}
    except MemoryError:
        raise WdcpError(
            f"A copy holds one rank's state, and {stored.summary.state_bytes:,} bytes do not fit "
            "in memory. Use a larger machine."
        ) from None
    batches = decoder.chunk_chains(reader, part, stored.bundles)
    fetches = (Fetch(reader, part, batch) for batch in batches)
    for done in workers.map(partial(_fill, words), read_ahead(fetches)):
        if progress:
            progress(done, total)
    bundles = {pieces: Arrays([words[piece] for piece in pieces]) for pieces in stored.bundles}
    return Snapshot(stored.index.tree, bundles)


def _fill(words: dict[Piece, Words], fetch: Fetch) -> int:
    return sum(chain.nbytes for chain, _ in fetch.decode(words))
