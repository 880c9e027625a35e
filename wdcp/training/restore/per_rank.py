"""Resuming on another number of ranks: finding the entries that cannot be carried over."""

import logging
from collections.abc import Collection, Mapping
from typing import Any

import msgspec

from wdcp.codec.workers import Workers
from wdcp.errors import MismatchError
from wdcp.format import patterns, tree
from wdcp.reader import decoder
from wdcp.reader.checkpoint import CheckpointReader
from wdcp.training.adapters.base import is_instance
from wdcp.training.data.batches import Batches
from wdcp.training.restore.load_plan import contains

logger = logging.getLogger("wdcp")


def check_world_size_change(
    saved: CheckpointReader,
    state: Mapping[str, Any],
    skip: Collection[str],
    size: int,
    workers: Workers,
) -> None:
    """Raise if an entry that belonged to each rank is not skipped, and warn of what is lost."""
    step, ranks = saved.checkpoint.step, len(saved.checkpoint.parts)
    change = f"Step {step} was saved at a world size of {ranks}, and is resumed at {size}"
    per_rank = (
        _entries_that_differ(saved, skip, workers)
        if ranks > 1
        else _data_streams(saved, state, skip)
    )
    if differing := sorted(per_rank):
        raise MismatchError(
            f"{change}. {', '.join(map(repr, differing))} belonged to each rank, and "
            f"cannot be carried over. To go on without, resume with skip={differing}."
        )
    buffers = ", and the models' buffers are rank 0's" if saved.leading else ""
    logger.warning("%s, so random states are left as they are%s.", change, buffers)


def _not_skipped(saved: CheckpointReader, skip: Collection[str]) -> dict[str, tree.Node]:
    root = patterns.as_node(saved.state)
    return tree.entries(patterns.without(root, set(patterns.find(root, skip))))


def _data_streams(
    saved: CheckpointReader, state: Mapping[str, Any], skip: Collection[str]
) -> set[str]:
    """Return the entries with a loader or a generator, whose copies would all give the same."""

    def is_loader(value: object) -> bool:
        return isinstance(value, Batches) or is_instance(value, "torch.utils.data", "DataLoader")

    def has_loader(node: tree.Node, live: Any) -> bool:
        if type(live) not in (dict, list, tuple):
            return node is not None and contains([live], is_loader)
        items = live if type(live) is dict else dict(enumerate(live))
        inside = [pair for pair in patterns.children(node) if type(pair[0]) is not list]
        return any(has_loader(child, items.get(key)) for key, child in inside)

    def has_generator(node: tree.Node) -> bool:
        return type(node) is list and (
            node[0].endswith(".generator") or any(map(has_generator, node[1:]))
        )

    return {
        name
        for name, node in _not_skipped(saved, skip).items()
        if has_generator(node) or has_loader(node, state.get(name))
    }


def _entries_that_differ(
    first: CheckpointReader, skip: Collection[str], workers: Workers
) -> set[str]:
    """Compare the ranks' entries by their digests, so that only indexes are read."""
    expected, differing = _signatures(first, skip), set()
    for rank in range(1, len(first.checkpoint.parts)):
        other = CheckpointReader(first.reader, first.checkpoint, rank)
        other.unpack(skip, workers)
        found = _signatures(other, skip)
        differing |= {name for name in expected | found if expected.get(name) != found.get(name)}
    return differing


def _signatures(saved: CheckpointReader, skip: Collection[str]) -> dict[str, Any]:
    """Return, for each entry, its tree and the digests of its tensors that are this rank's own."""
    part = saved.checkpoint.parts[saved.rank]
    own = [pieces for pieces in saved.reader.open(part).bundles if not pieces[0].box]
    digests: dict[str, list[Any]] = {piece.name: [piece] for pieces in own for piece in pieces}
    for batch in decoder.chunk_chains(saved.reader, part, own):
        for chain in batch:
            for piece in chain.pieces:
                digests[piece.name].append(chain.records[-1].digest)
    return {
        entry: (
            msgspec.msgpack.encode(node),
            [digests.get(name) for _, name in tree.tensors(node) if name not in saved.leading],
        )
        for entry, node in _not_skipped(saved, skip).items()
    }
