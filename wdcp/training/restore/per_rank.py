"""Finding what the ranks of a checkpoint did not have in common."""

from typing import Any

import msgspec

from wdcp.format import tree
from wdcp.reader import decoder
from wdcp.reader.checkpoint import CheckpointReader


def entries_that_differ(first: CheckpointReader) -> set[str]:
    """Compare by digests, so that only indexes are read."""
    if len(first.checkpoint.parts) == 1:
        return {entry for entry, node in first.state.items() if _is_a_stream(node)}
    expected, differing = _signatures(first), set()
    for rank in range(1, len(first.checkpoint.parts)):
        found = _signatures(CheckpointReader(first.reader, first.checkpoint, rank))
        differing |= {name for name in expected | found if expected.get(name) != found.get(name)}
    return differing


def _is_a_stream(node: tree.Node) -> bool:
    """With one rank there is nothing to compare, but copies of these would repeat each other."""
    if type(node) is not list:
        return False
    is_loader = node[0] == tree.OBJECT and node[1] in ("Batches", "StatefulDataLoader")
    return is_loader or node[0].endswith(".generator") or any(map(_is_a_stream, node[1:]))


def _signatures(contents: CheckpointReader) -> dict[str, Any]:
    part = contents.checkpoint.parts[contents.rank]
    own = [pieces for pieces in contents.reader.open(part).bundles if not pieces[0].box]
    digests: dict[str, list[Any]] = {piece.name: [piece] for pieces in own for piece in pieces}
    for batch in decoder.chunk_chains(contents.reader, part, own):
        for history in batch:
            for piece in history.pieces:
                digests[piece.name].append(history.records[-1].digest)
    return {
        entry: (
            msgspec.msgpack.encode(node),
            [digests.get(name) for _, name in tree.tensors(node) if name not in contents.leading],
        )
        for entry, node in contents.state.items()
    }
