"""Decoding everything that a run holds, each record once, to learn what is damaged."""

from dataclasses import dataclass, field

from wdcp.codec.workers import Workers
from wdcp.format.catalog import Checkpoint
from wdcp.format.names import PARTS
from wdcp.format.part import ChunkRef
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
        return max((one.step for one in self.intact if not one.abandoned), default=None)


def verify(run: Run, workers: Workers, progress: Progress | None = None) -> Report:
    with reading(run, lambda head: head.catalog.checkpoints, check_all=True) as reader:
        verifier = _Verifier(reader, workers, progress)
        for part in reader.needed:
            verifier.check_file(part)
        # Newest first, since replaying a checkpoint proves its ancestors on the way.
        culprits = {one.id: verifier.check(one) for one in reversed(reader.checkpoints)}
        # Without a lease, a live trainer may have deleted files meanwhile. That is not damage.
        expired = reader.expired() if verifier.problems else set()

    damaged = {path: Damage(problem) for path, problem in reader.head.damaged.items()}
    for part, problem in verifier.problems.items():
        if part not in expired:
            costs = [one for one in reader.checkpoints if part in culprits[one.id]]
            damaged[f"{PARTS}/{part}"] = Damage(problem, costs)
    return Report([one for one in reader.checkpoints if not culprits[one.id]], damaged)


class _Verifier:
    def __init__(self, reader: PartReader, workers: Workers, progress: Progress | None) -> None:
        self.problems: dict[str, str] = {}
        self._reader, self._workers, self._progress = reader, workers, progress
        # By part and offset: the damaged part that spoils a record, or None if it is good.
        self._verdicts: dict[tuple[str, int], str | None] = {}
        self._total = sum(reader.catalog.parts[part].size for part in reader.needed) + sum(
            plan.state_bytes(reader.catalog, one) for one in reader.checkpoints
        )

    def check_file(self, part: str) -> None:
        """Check stored bytes, which finds damage that earlier damage would hide from decoding."""
        try:
            summary, hasher = self._reader.summary(part), Hasher()
            for at in range(0, summary.body_size, _BLOCK_BYTES):
                block = self._reader.read(part, [(at, min(_BLOCK_BYTES, summary.body_size - at))])
                hasher.update(block)
                self._advance(len(block))
            if hasher.digest() != summary.body_digest:
                raise DamagedPartError(part, "its chunks are not the ones that were saved")
            self._reader.index(summary)
        except DamagedPartError as error:
            self._note(error)

    def check(self, checkpoint: Checkpoint) -> set[str]:
        """The damaged parts that keep this checkpoint from being restored."""
        culprits: set[str] = set()
        try:
            CheckpointReader(self._reader, checkpoint).check_complete()
            for part in checkpoint.parts:
                planned = decoder.chunk_chains(self._reader, part, self._reader.open(part).bundles)
                for found, done in self._workers.map(self._check_batch, planned):
                    culprits |= found
                    self._advance(done)
        except DamagedPartError as error:
            culprits.add(self._note(error))
        return culprits

    def _check_batch(self, batch: list[ChunkChain]) -> tuple[set[str], int]:
        unknown = [one for one in batch if _key(one.records[-1]) not in self._verdicts]
        payloads: Payloads = {}
        records = [record for history in unknown for record in history.records]
        for part in {record.part for record in records}:
            try:
                payloads |= decoder.fetch(self._reader.read, (r for r in records if r.part == part))
            except DamagedPartError as error:
                self._note(error)
        for history in unknown:
            self._check_history(history, payloads)
        culprits = {self._verdicts[_key(history.records[-1])] for history in batch}
        return set(filter(None, culprits)), sum(history.nbytes for history in batch)

    def _check_history(self, history: ChunkChain, payloads: Payloads) -> None:
        state, culprit = history.allocate(), None
        for record in history.records:
            if not culprit and record not in payloads:
                culprit = record.part
            if not culprit:
                try:
                    decoder.apply_checked(history, record, payloads, state)
                except DamagedPartError as error:
                    culprit = self._note(error)
            self._verdicts[_key(record)] = culprit

    def _note(self, error: DamagedPartError) -> str:
        self.problems.setdefault(error.part, error.problem)
        return error.part

    def _advance(self, done: int) -> None:
        if self._progress:
            self._progress(done, self._total)


def _key(record: ChunkRef) -> tuple[str, int]:
    return record.part, record.offset
