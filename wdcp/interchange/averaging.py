"""Averages the weights of a run's last checkpoints, replaying their chain only once."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from wdcp.codec import chunks
from wdcp.codec.workers import Workers
from wdcp.errors import MismatchError, MissingStepError, UsageError
from wdcp.format import tree
from wdcp.format.catalog import Checkpoint
from wdcp.format.dtypes import ITEM_BYTES, Words, word_type
from wdcp.format.numbers import NUMPY_TYPES
from wdcp.format.part import Piece
from wdcp.history.plan import describe_steps
from wdcp.interchange.selection import pick
from wdcp.interchange.sources import InMemory, metadata_of, trained_weights
from wdcp.reader import casting
from wdcp.reader.checkpoint import CheckpointReader, Progress
from wdcp.reader.parts import reading
from wdcp.reader.replica import Arrays, Replica
from wdcp.repository.client import Run
from wdcp.repository.interface import Head, Selection

logger = logging.getLogger("wdcp")


def last_checkpoints(head: Head, wanted: Selection, count: int) -> list[Checkpoint]:
    """Return `count` checkpoints that end with the selected one, oldest first."""
    last = head.select(wanted)
    if last.abandoned:
        raise UsageError(f"Step {last.step} was abandoned by a rollback, and cannot be averaged.")
    held = [one for one in head.catalog.timeline if one.exact or not wanted.exact]
    chosen = held[: held.index(last) + 1][-count:]
    if len(chosen) < count:
        raise MissingStepError(
            f"Cannot average {count:,} checkpoints: up to step {last.step}, the run holds only "
            f"{describe_steps([one.step for one in chosen])}{' exactly' if wanted.exact else ''}. "
            f"Give --average {len(chosen)} or fewer, or train with a larger window."
        )
    if diverged := [one.step for one in chosen if one.non_finite]:
        raise UsageError(
            f"The weights or optimizer state have NaN or infinity at {describe_steps(diverged)}, "
            "which would spoil the mean. Choose other checkpoints with --step or --average."
        )
    return chosen


@contextmanager
def opened_last(run: Run, wanted: Selection, count: int, rank: int) -> Iterator[CheckpointReader]:
    """Lease the checkpoints to average, and open the newest of them."""
    with reading(run, lambda head: last_checkpoints(head, wanted, count)) as parts:
        yield CheckpointReader(parts, parts.checkpoints[-1], rank)


def average(
    newest: CheckpointReader,
    only: Sequence[str],
    cast_to: str | None,
    workers: Workers,
    progress: Progress,
) -> InMemory:
    """Return the newest state, with the mean over the leased checkpoints in each selected float.

    `cast_to` is the dtype that the caller will give them, if any.
    """
    parts, checkpoints = newest.reader, newest.reader.checkpoints
    older = [CheckpointReader(parts, checkpoint, newest.rank) for checkpoint in checkpoints[:-1]]
    for reader in (*older, newest):
        reader.unpack(only, workers)
    selections = [_Selected(reader, only) for reader in (*older, newest)]
    for old, new in pairwise(selections):
        _check_alike(old, new)
    if not (floats := selections[-1].floats):
        raise UsageError("That has no floating-point tensor to average. Select others with --only.")

    replica, sums, digests = Replica(workers), dict[str, NDArray[Any]](), []
    for selected in selections:
        arrays = replica.advance(selected.reader, selected.tensors)
        for _ in workers.map(partial(_add, sums, selected.reader.checkpoint, arrays), floats):
            pass
        digests.append({name: chunks.digest([arrays[name][1]]) for name in selected.quantized})
        progress(1, len(selections))
    if changed := [name for name in digests[-1] if digests[-1][name] != digests[0].get(name)]:
        logger.warning("Quantized tensors such as %r are not averaged.", min(changed))

    means = workers.map(partial(_mean, sums, len(selections), cast_to), floats.values())
    metadata = metadata_of(newest.checkpoint.step, max(one.tolerance for one in checkpoints))
    metadata["averaged"] = ",".join(str(one.step) for one in checkpoints)
    arrays = {**arrays, **dict(zip(floats, means, strict=True))}
    return InMemory(newest.state, arrays, metadata, trained_weights(newest))


class _Selected:
    """The selected tensors of one checkpoint, by the names that they are stored under."""

    def __init__(self, reader: CheckpointReader, only: Sequence[str]) -> None:
        self.reader, self.step = reader, reader.checkpoint.step
        try:
            node = pick(reader.state, only).node
        except MismatchError as error:
            raise MismatchError(f"Cannot average step {self.step}. {error}") from None
        names = dict.fromkeys(stored for _, stored in tree.tensors(node))
        self.tensors = [reader.tensor(name) for name in names]
        narrow = {one.name for one in self.tensors if one.dtype.startswith(("float8", "float4"))}
        self.quantized = casting.quantized_parts(node) | narrow
        self.floats = {
            one.name: one
            for one in self.tensors
            if casting.is_castable(one) or one.dtype in ("complex64", "complex128")
            if one.name not in self.quantized
        }


def _check_alike(old: _Selected, new: _Selected) -> None:
    for name in old.floats | new.floats:
        was, now = (
            f"{one.dtype}{list(one.shape)}" if one else "absent"
            for one in (old.floats.get(name), new.floats.get(name))
        )
        if was != now:
            raise MismatchError(
                f"{name!r} is {was} at step {old.step} and {now} at step {new.step}, so it has no "
                "mean. Average fewer checkpoints, or leave it out with --only."
            )


def _add(sums: dict[str, NDArray[Any]], checkpoint: Checkpoint, arrays: Arrays, name: str) -> None:
    """Add one tensor to its sum, which has double precision."""
    piece, words = arrays[name]
    values = words.view(NUMPY_TYPES[piece.dtype])
    with np.errstate(all="ignore"):
        # Only a checkpoint that was stored without the check can have diverged unnoticed.
        if checkpoint.finite is None and np.isnan(values).any():
            raise UsageError(
                f"Step {checkpoint.step} has NaN in {name!r}, which would spoil the mean. Choose "
                "other checkpoints with --step or --average, or leave it out with --only."
            )
        if name in sums:
            sums[name] += values
        else:
            sums[name] = values.astype(complex if "complex" in piece.dtype else float)


def _mean(
    sums: dict[str, NDArray[Any]], count: int, cast_to: str | None, tensor: Piece
) -> tuple[Piece, Words]:
    """Return a tensor's mean, and free its sum."""
    # Rounding to the stored 16 bits first would lose precision that the cast can keep.
    dtype = "float32" if cast_to and ITEM_BYTES[tensor.dtype] == 2 else tensor.dtype
    with np.errstate(all="ignore"):
        values = (sums.pop(tensor.name) / count).astype(NUMPY_TYPES[dtype])
    return structs.replace(tensor, dtype=dtype), values.view(word_type(dtype))
