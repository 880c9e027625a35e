"""Bringing every rank to the newest intact checkpoint."""

import logging
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

from msgspec import structs

from wdcp.codec.encoder import Parent
from wdcp.codec.workers import Workers
from wdcp.errors import DamagedError, ExpiredError, MissingStepError, UsageError
from wdcp.format import tree
from wdcp.format.catalog import Catalog, Checkpoint
from wdcp.history import plan
from wdcp.reader.checkpoint import CheckpointReader
from wdcp.reader.parts import DamagedPartError, PartReader, damage_in, reading
from wdcp.repository.client import Run
from wdcp.repository.interface import Head
from wdcp.training.adapters import active_adapters
from wdcp.training.data.random_state import set_global_states
from wdcp.training.distributed.coordinator import Coordinator
from wdcp.training.parameters import Setup, Start, check_supported
from wdcp.training.restore.peers import Peers
from wdcp.training.restore.per_rank import check_world_size_change
from wdcp.training.restore.selection import Filter, fitted_tree, plan_selected
from wdcp.training.restore.unflatten import read_values
from wdcp.training.save.flatten import RANDOM_NAME
from wdcp.training.save.writer import check_empty, parents_at

T = TypeVar("T")

_MAX_EXPIRIES = 5
_MISMATCH_HINT = "Build the state as it was saved, resume with skip=[name], or use a new run."

logger = logging.getLogger("wdcp")


@dataclass(frozen=True)
class Preview:
    """A checkpoint that has been looked at, but not loaded."""

    step: int
    # The names of all its entries.
    entries: tuple[str, ...]
    # The entries that were asked for and that it has, as `wdcp.load` returns them.
    state: Mapping[str, Any]


class _Problem(NamedTuple):
    """Why one rank could not read a checkpoint. The default means that it could."""

    message: str = ""
    # The damaged part, or "" if the checkpoint had expired.
    part: str = ""


class _Verdict(NamedTuple):
    """What the leader concludes from the problems of all ranks. The default means success."""

    message: str = ""
    # The ids of the checkpoints that damage has made unreadable.
    lost: tuple[int, ...] = ()


def peek(
    run: Run, workers: Workers, ranks: Coordinator, names: Collection[str], allow_pickle: bool
) -> Preview | None:
    """Read some of this rank's entries from the newest checkpoint in which they are intact."""

    def read(reader: PartReader, _: Peers) -> Preview:
        saved = _open_own_part(reader, ranks)
        nodes = {name: node for name, node in saved.state.items() if name in names}
        state = read_values(saved, nodes, workers, allow_pickle=allow_pickle)
        return Preview(saved.checkpoint.step, tuple(saved.state), state)

    return _read_newest_intact(run, Coordinator(), read)[0]


def resume(
    run: Run,
    workers: Workers,
    ranks: Coordinator,
    state: Mapping[str, Any],
    skip: Collection[str],
    allow_pickle: bool,
    start: Start,
) -> tuple[Parent, Catalog, Checkpoint | None, dict[str, str]]:
    """Start a session, and load the state once every rank has shown that it can.

    Return the parent of the next save, the run's catalog, the checkpoint if the run has one, and
    the script's settings that were recorded with it.
    """
    check_supported(state, ranks.members, ranks.global_rank)
    ranks.join(run.retrier)
    read = partial(_read_state, workers, ranks, state, skip, allow_pickle, start)
    found, epoch = _read_newest_intact(run, ranks, read)
    if not found:
        logger.info("%s is a new run.", run.name)
        return Parent(), Catalog(epoch=epoch), None, {}
    saved, load = found
    load()
    catalog, checkpoint = saved.reader.catalog, saved.checkpoint
    (parent,) = parents_at(catalog, checkpoint, [saved.rank])
    if saved.resumed:
        parent = saved.resumed.as_parent(parent)
    logger.log(
        logging.INFO if checkpoint.exact else logging.WARNING,
        "Resumed %s at step %d, replaying %d deltas. It is %s.",
        *(run.name, checkpoint.step, parent.depth, plan.describe_accuracy(checkpoint)),
    )
    if checkpoint.non_finite and ranks.is_leader:
        logger.warning("%s", plan.describe_divergence(catalog, checkpoint, run.name))
    # All ranks must save under the epoch that the leader saw, even if they read a later catalog.
    return parent, structs.replace(catalog, epoch=epoch), checkpoint, saved.settings


def check_new_run(run: Run, ranks: Coordinator) -> Catalog:
    """Start a session without resuming, if the run has no checkpoint. Return its empty catalog."""
    ranks.join(run.retrier)
    with ranks.exchange("new") as exchange:
        _check_same_run(exchange.gather(run.identity, str))
        hint = "Call resume() before saving, or give this job a new run."
        epoch = check_empty(run, hint).epoch if ranks.is_leader else 0
        return Catalog(epoch=exchange.broadcast(epoch, int))


def _read_newest_intact(
    run: Run, ranks: Coordinator, read: Callable[[PartReader, Peers], T]
) -> tuple[T | None, int]:
    """Call `read` on ever older checkpoints, until it meets no damage on any rank.

    Return its result, or None for a new run, and the run's epoch as the leader saw it.
    """
    damaged: dict[int, str] = {}
    expiries, exchange = 0, ranks.exchange("resume")
    while True:
        with ExitStack() as stack, exchange:
            # Ctrl-C cancels a reader's waits, but someone in a notebook may go on afterwards.
            stack.callback(run.retrier.renew)
            _check_same_run(exchange.gather(run.identity, str))
            # The leader chooses, and its lease keeps the checkpoint while the others open it.
            lease = partial(reading, run, optimistic=not expiries)
            reader, epoch = None, 0
            if ranks.is_leader:
                reader, epoch = _open_newest(run, lease, damaged, stack)
            chosen = reader.checkpoints[0].id if reader else 0
            chosen, epoch = exchange.broadcast((chosen, epoch), tuple[int, int])
            if not chosen:
                return None, epoch
            result, problem, peers = None, _Problem(), Peers(ranks, exchange)
            try:
                reader = reader or stack.enter_context(lease(partial(_with_id, chosen)))
                with reader.detecting_expiry():
                    result = read(reader, peers)
            except DamagedPartError as error:
                problem = _Problem(str(error), error.part)
            except MissingStepError as error:
                problem = _Problem(str(error))
            peers.finish()
            problems = exchange.gather(problem, _Problem)
            verdict = _judge(reader, problems) if reader and problems else _Verdict()
            verdict = exchange.broadcast(verdict, _Verdict)
        if not verdict.message:
            return result, epoch
        if verdict.lost:
            logger.warning("%s Falling back to an earlier step.", verdict.message)
            damaged |= dict.fromkeys(verdict.lost, verdict.message)
        elif (expiries := expiries + 1) == _MAX_EXPIRIES:
            raise ExpiredError(verdict.message)


def _judge(reader: PartReader, problems: list[_Problem]) -> _Verdict:
    """Work out which checkpoints are lost to the damage that the ranks met in the reader's one.

    A checkpoint uses a stored chunk only if every checkpoint since that chunk's save used it too.
    So each older checkpoint that needs a damaged part would fail in the same place. A newer one
    may need only the good chunks of that part, so nothing follows for it.
    """
    if not (damage := {one.part: one.message for one in problems if one.part}):
        return _Verdict(max(one.message for one in problems))
    catalog, (tried,) = reader.catalog, reader.checkpoints
    lost = [
        ckpt
        for ckpt in catalog.timeline
        if ckpt.id <= tried.id and damage.keys() & plan.needed_parts(catalog, [ckpt])
    ]
    steps = plan.describe_steps([ckpt.step for ckpt in lost])
    message = f"Cannot resume from {steps}. {next(iter(damage.values()))}"
    return _Verdict(message, tuple(ckpt.id for ckpt in lost))


def _open_newest(
    run: Run,
    lease: Callable[..., AbstractContextManager[PartReader]],
    damaged: Mapping[int, str],
    stack: ExitStack,
) -> tuple[PartReader | None, int]:
    """Lease the newest checkpoint that is not known to be damaged, and return the epoch too.

    A new run has no reader.
    """

    def newest(head: Head) -> list[Checkpoint]:
        if left := [each for each in head.catalog.timeline if each.id not in damaged]:
            return left[-1:]
        raise DamagedError(f"No checkpoint of {run.name} is intact. {[*damaged.values()][-1]}")

    head = run.head()
    if not head.catalog.timeline:
        return None, head.catalog.epoch
    for path, problem in () if damaged else head.damaged.items():
        logger.warning("%s is damaged: %s. Resuming from the commit before it.", path, problem)
    reader = stack.enter_context(lease(newest, head=head))
    return reader, reader.catalog.epoch


def _with_id(checkpoint_id: int, head: Head) -> list[Checkpoint]:
    return [plan.find_id(head.catalog, checkpoint_id)]


def _open_own_part(reader: PartReader, ranks: Coordinator) -> CheckpointReader:
    """If the world size has changed, no part is this rank's own, and all ranks read rank 0's."""
    (checkpoint,) = reader.checkpoints
    rank = ranks.rank if len(checkpoint.parts) == ranks.size else 0
    reader.prepare_restore(checkpoint.parts[rank])
    return CheckpointReader(reader, checkpoint, rank)


def _read_state(
    workers: Workers,
    ranks: Coordinator,
    state: Mapping[str, Any],
    skip: Collection[str],
    allow_pickle: bool,
    start: Start,
    reader: PartReader,
    peers: Peers,
) -> tuple[CheckpointReader, Callable[[], None]]:
    """Decode a checkpoint and check that it fits. Return it with the function that loads it."""
    saved = _open_own_part(reader, ranks)
    saved.unpack(skip, workers)
    root, wanted = fitted_tree(saved, state), Filter([one for one in skip if one != RANDOM_NAME])
    if unknown := wanted.unmatched(root, state):
        raise UsageError(
            f"Cannot skip {unknown[0]!r}: nothing in the state or the checkpoint matches it. "
            "`wdcp show` gives the saved names."
        )
    random, is_same_size = {}, len(saved.checkpoint.parts) == ranks.size
    if is_same_size:
        with damage_in(saved.checkpoint.parts[saved.rank]):
            saved.keep_own_part(set((Setup.from_node(saved.parameters) or Setup()).frozen))
    elif ranks.is_leader:
        check_world_size_change(saved, state, wanted.patterns, ranks.size, workers)
    if is_same_size and RANDOM_NAME not in skip:
        # Only the random states of the libraries that this process uses.
        nodes = tree.entries(saved.random)
        nodes = {name: node for name, node in nodes.items() if name in active_adapters()}
        random = read_values(saved, nodes, workers, allow_pickle=allow_pickle)
    load_plan = plan_selected(
        saved,
        root,
        state,
        wanted,
        workers,
        allow_pickle=allow_pickle,
        hint=_MISMATCH_HINT,
        start=start,
        peers=peers,
    )
    load_plan.actions.append(partial(set_global_states, random))
    return saved, load_plan.run


def _check_same_run(runs: list[str]) -> None:
    if others := set(runs) - set(runs[:1]):
        raise UsageError(
            f"The ranks name different runs, such as {runs[0]} and {min(others)}. Give all of "
            'them one URL, or pass group="local" for each to keep a run of its own.'
        )
