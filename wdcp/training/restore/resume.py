"""Bringing every rank to the same, newest, intact checkpoint."""

import logging
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count
from typing import Any

from msgspec import Struct

from wdcp.codec.chunks import CHUNK_ELEMENTS
from wdcp.codec.workers import Workers
from wdcp.errors import DamagedError, ExpiredError, MismatchError, MissingStepError, UsageError
from wdcp.format import tree
from wdcp.format.catalog import Checkpoint
from wdcp.format.part import ChunkRef, Pieces
from wdcp.history import plan
from wdcp.reader.checkpoint import CheckpointReader
from wdcp.reader.parts import DamagedPartError, PartReader, reading
from wdcp.repository.client import Run
from wdcp.repository.interface import Head
from wdcp.training.adapters import active_adapters
from wdcp.training.distributed.coordinator import Coordinator
from wdcp.training.load import read_values
from wdcp.training.restore.load_plan import plan_load
from wdcp.training.restore.per_rank import entries_that_differ
from wdcp.training.save.flatten import RANDOM_NAME
from wdcp.training.save.writer import Standing, standing

_MOST_EXPIRIES = 5
_HINT = "Build the state as it was saved, resume with skip=[name], or use a new run."

logger = logging.getLogger("wdcp")


@dataclass(frozen=True)
class Resumed:
    # The last move that the leader saw.
    after: int
    checkpoint: Checkpoint
    standing: Standing
    # Where the next base may find the chunks that have not changed.
    chunks: dict[Pieces, list[ChunkRef]]


class _Choice(Struct):
    checkpoint: int = 0
    after: int = 0


class _Outcome(Struct):
    damage: str = ""
    expiry: str = ""


class Resumption:
    def __init__(
        self,
        run: Run,
        workers: Workers,
        team: Coordinator,
        state: Mapping[str, Any],
        skip: Collection[str],
        *,
        allow_pickle: bool,
    ) -> None:
        self._run, self._workers, self._team = run, workers, team
        self._state, self._skip, self._allow_pickle = state, skip, allow_pickle
        self._damaged: dict[int, str] = {}
        self._reader: PartReader | None = None

    def resume(self) -> Resumed | None:
        """Load the state, but only once every rank has shown that it can. None is a new run."""
        expiries = 0
        for attempt in count():
            with ExitStack() as stack:
                choice = self._team.round(f"choose{attempt}").decide(
                    self._run.identity, lambda runs: self._choose(runs, stack), _Choice
                )
                if not choice.checkpoint:
                    break
                with self._team.round(f"read{attempt}") as reading_round:
                    outcome, load = self._try_to_read(choice, stack)
                    outcome = reading_round.decide(outcome, _worst, _Outcome)
            if load and outcome == _Outcome():
                return load()
            if outcome.damage:
                logger.warning("%s Falling back to an earlier step.", outcome.damage)
                self._damaged[choice.checkpoint] = outcome.damage
            elif (expiries := expiries + 1) == _MOST_EXPIRIES:
                raise ExpiredError(outcome.expiry)
        return None

    def _choose(self, runs: list[str], stack: ExitStack) -> list[_Choice]:
        check_one_run(runs)
        head = self._run.head()
        if not head.catalog.number:
            return [_Choice()] * len(runs)
        for path, problem in () if self._damaged else head.damaged.items():
            logger.warning("%s is damaged: %s. Resuming from the commit before it.", path, problem)
        # The leader's lease holds the checkpoint while the others find it.
        reader = self._reader = stack.enter_context(reading(self._run, self._newest_left))
        return [_Choice(reader.checkpoints[0].id, reader.catalog.epoch)] * len(runs)

    def _newest_left(self, head: Head) -> list[Checkpoint]:
        if left := [one for one in head.catalog.timeline if one.id not in self._damaged]:
            return left[-1:]
        last = [*self._damaged.values()][-1]
        raise DamagedError(f"No checkpoint of {self._run.name} is intact. {last}")

    def _try_to_read(
        self, choice: _Choice, stack: ExitStack
    ) -> tuple[_Outcome, Callable[[], Resumed] | None]:
        try:
            reader = self._reader or stack.enter_context(
                reading(self._run, lambda head: [plan.find_id(head.catalog, choice.checkpoint)])
            )
            with reader.detecting_expiry():
                return _Outcome(), self._read(reader, choice)
        except DamagedPartError as error:
            return _Outcome(f"Cannot resume from step {reader.checkpoints[0].step}. {error}"), None
        except MissingStepError as error:
            return _Outcome(expiry=str(error)), None

    def _read(self, reader: PartReader, choice: _Choice) -> Callable[[], Resumed]:
        (checkpoint,), team, skip = reader.checkpoints, self._team, self._skip
        same_ranks = len(checkpoint.parts) == team.size
        contents = CheckpointReader(reader, checkpoint, team.rank if same_ranks else 0)
        if unknown := set(skip) - {*self._state, *contents.state, RANDOM_NAME}:
            raise UsageError(f"Cannot skip {min(unknown)!r}: neither state nor checkpoint has it.")
        nodes = dict(contents.state)
        if same_ranks:
            nodes[RANDOM_NAME] = _usable_random(contents.random)
        elif team.leads:
            self._report_what_is_per_rank(contents)
        nodes = {name: node for name, node in nodes.items() if name not in skip}
        live = {name: value for name, value in self._state.items() if name not in skip}
        saved = read_values(
            contents, nodes, self._workers, allow_pickle=self._allow_pickle, into=live
        )
        random = saved.pop(RANDOM_NAME, {})
        load_state = plan_load(self._state, saved, list(live | saved), _HINT)

        def load() -> Resumed:
            load_state()
            for library, values in random.items():
                active_adapters()[library].set_random_state(values)
            chunks = contents.decoded(CHUNK_ELEMENTS) if same_ranks else {}
            stands = standing(reader.catalog, checkpoint, ranks=[contents.rank])[0]
            return Resumed(choice.after, checkpoint, stands, chunks)

        return load

    def _report_what_is_per_rank(self, contents: CheckpointReader) -> None:
        checkpoint = contents.checkpoint
        change = (
            f"Step {checkpoint.step} was saved at a world size of {len(checkpoint.parts)}, and is "
            f"resumed at {self._team.size}"
        )
        if differing := sorted(entries_that_differ(contents) - set(self._skip)):
            raise MismatchError(
                f"{change}. {', '.join(map(repr, differing))} belonged to each rank, and "
                f"cannot be carried over. To go on without, resume with skip={differing}."
            )
        buffers = ", and DDP's buffers are rank 0's" if contents.leading else ""
        logger.warning("%s, so random states are left as they are%s.", change, buffers)


def check_one_run(runs: list[str]) -> None:
    if others := set(runs) - {runs[0]}:
        raise UsageError(
            f"The ranks name different runs, such as {runs[0]} and {min(others)}. Give all of "
            'them one URL, or pass group="local" for each to keep a run of its own.'
        )


def _worst(outcomes: list[_Outcome]) -> list[_Outcome]:
    return [max(outcomes, key=lambda one: (bool(one.damage), bool(one.expiry)))] * len(outcomes)


def _usable_random(node: tree.Node) -> tree.Node:
    """The random states of the libraries that this process uses."""
    usable = [pair for pair in tree.entries(node).items() if pair[0] in active_adapters()]
    return ["dict", *(item for pair in usable for item in pair)]
