"""Finds damage by decoding everything that a run holds. Each record is decoded only once."""

from dataclasses import dataclass, field

from wdcp.codec.workers import Workers
from wdcp.format.catalog import Checkpoint
from wdcp.format.names import PARTS
from wdcp.format.part import ChunkRef, Piece
from wdcp.format.records import Hasher
from wdcp.history import plan
from wdcp.reader import decoder
from wdcp.reader.checkpoint import CheckpointReader, Progress
from wdcp.reader.decoder import ChunkChain, Payloads
from wdcp.reader.parts import DamagedPartError, PartReader, reading
from wdcp.repository.client import Run

_BLOCK_BYTES = 8 << 20


@dataclass
class Damage:
    problem: str
    # The checkpoints that cannot be restored because of it.
    costs: list[Checkpoint] = field(default_factory=list)


@dataclass(frozen=True)
class Report:
    intact: list[Checkpoint]
    damaged: dict[str, Damage]

    @property
    def newest_good_step(self) -> int | None:
        return max((ckpt.step for ckpt in self.intact if not ckpt.abandoned), default=None)


def verify(run: Run, workers: Workers, progress: Progress | None = None) -> Report:
    with reading(run, lambda head: head.catalog.checkpoints, check_all=True) as reader:
        verifier = _Verifier(reader, workers, progress)
        for part in reader.needed:
            verifier.check_file(part)
        # Check the newest first, since replaying a checkpoint also verifies its ancestors.
        culprits = {ckpt.id: verifier.check(ckpt) for ckpt in reversed(reader.checkpoints)}
        # Without a lease, a running trainer may have deleted files meanwhile, which is not damage.
        expired = reader.expired() if verifier.problems else set()

    damaged = {path: Damage(problem) for path, problem in reader.head.damaged.items()}
    for part, problem in verifier.problems.items():
        if part not in expired:
            costs = [ckpt for ckpt in reader.checkpoints if part in culprits[ckpt.id]]
            damaged[f"{PARTS}/{part}"] = Damage(problem, costs)
    return Report([ckpt for ckpt in reader.checkpoints if not culprits[ckpt.id]], damaged)


class _Verifier:
    def __init__(self, reader: PartReader, workers: Workers, progress: Progress | None) -> None:
        self.problems: dict[str, str] = {}
        self._reader, self._workers, self._progress = reader, workers, progress
        # Maps a record's part and offset to the damaged part that breaks it, or to None if intact.
        self._verdicts: dict[tuple[str, int], str | None] = {}
        self._total = sum(reader.catalog.parts[part].size for part in reader.needed) + sum(
            plan.state_bytes(reader.catalog, ckpt) for ckpt in reader.checkpoints
        )

    def check_file(self, part: str) -> None:
        """Check a file's digests. This finds damage that decoding misses behind earlier damage."""
        try:
            summary, hasher = self._reader.summary(part), Hasher()
            for at in range(0, summary.body_size, _BLOCK_BYTES):
                block = self._reader.read(part, [(at, min(_BLOCK_BYTES, summary.body_size - at))])
                hasher.update(block)
                self._advance(len(block))
            if hasher.digest() != summary.body_digest:
                raise DamagedPartError.of(part, "its chunks are not the ones that were saved")
            self._reader.index(summary)
        except DamagedPartError as error:
            self._record_damage(error)

    def check(self, checkpoint: Checkpoint) -> set[str]:
        """Return the damaged parts that prevent this checkpoint from being restored."""
        culprits: set[str] = set()
        try:
            CheckpointReader(self._reader, checkpoint).check_complete()
            for part in checkpoint.parts:
                planned = decoder.chunk_chains(self._reader, part, self._reader.open(part).bundles)
                for found, done in self._workers.map(self._check_batch, planned):
                    culprits |= found
                    self._advance(done)
        except DamagedPartError as error:
            culprits.add(self._record_damage(error))
        return culprits

    def _check_batch(self, batch: list[ChunkChain]) -> tuple[set[str], int]:
        unknown = [chain for chain in batch if _key(chain.records[-1]) not in self._verdicts]
        payloads: Payloads = {}
        records = [record for chain in unknown for record in chain.records]
        for part in {record.part for record in records}:
            try:
                payloads |= decoder.fetch(self._reader.read, (r for r in records if r.part == part))
            except DamagedPartError as error:
                self._record_damage(error)
        for chain in unknown:
            self._check_chain(chain, payloads)
        culprits = {self._verdicts[_key(chain.records[-1])] for chain in batch}
        return set(filter(None, culprits)), sum(chain.nbytes for chain in batch)

    def _check_chain(self, chain: ChunkChain, payloads: Payloads) -> None:
        state = chain.allocate()
        culprits: dict[Piece, str | None] = {}
        for record in chain.records:
            culprit = next(filter(None, map(culprits.get, record.old_pieces)), None)
            if not culprit and record not in payloads:
                culprit = record.part
            if not culprit:
                try:
                    decoder.apply_checked(record, payloads, state)
                except DamagedPartError as error:
                    culprit = self._record_damage(error)
            self._verdicts[_key(record)] = culprit
            culprits |= dict.fromkeys(record.pieces, culprit)

    def _record_damage(self, error: DamagedPartError) -> str:
        self.problems.setdefault(error.part, error.problem)
        return error.part

    def _advance(self, done: int) -> None:
        if self._progress:
            self._progress(done, self._total)


def _key(record: ChunkRef) -> tuple[str, int]:
    return record.part, record.offset
