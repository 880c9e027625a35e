"""Deciding which tensors are coded together."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from wdcp.codec.snapshot import Arrays
from wdcp.format.limits import MAX_BUNDLE_PIECES
from wdcp.format.part import Piece, Pieces
from wdcp.training.adapters.base import Buffer
from wdcp.training.save.flatten import Flattener


def bundle(
    capture: Flattener,
    buffers: Mapping[Piece, Buffer],
    moving: Collection[Piece],
    unchanged: Collection[Piece],
) -> dict[Pieces, Arrays]:
    """Put each weight with its moments and its followers, and every other tensor by itself."""
    sources, left = capture.sources, dict.fromkeys(buffers)
    updates = {}
    for one in capture.stepped:
        if (
            one.update
            and one.weight
            and all(name in sources for name in (one.weight, *one.moments))
        ):
            pieces = tuple(sources[name].piece for name in (one.weight, *one.moments))
            alike = len({(piece.shape, piece.box) for piece in pieces}) == 1
            if alike and len(left.keys() & pieces) == len(pieces):
                counter = (
                    buffers[sources[str(one.counter)].piece].native
                    if one.counter in sources
                    else None
                )
                count = counter.item() if counter is not None and not counter.shape else 0
                updates[pieces] = one.update(count)
                for piece in pieces:
                    del left[piece]

    weights = {pieces[0] for pieces in updates}
    owned = {
        sources[name].piece for one in capture.stepped for name in one.names if name in sources
    }
    followers = _followers(
        (piece for piece in buffers if piece in weights),
        (piece for piece in left if piece in moving and piece not in owned),
    )
    stepped = (sources[one.weight] for one in capture.stepped if one.weight in sources)
    trained = {source.piece for source in stepped if not source.frozen}
    bundles = {}
    for pieces, update in updates.items():
        pieces = (*pieces, *followers.get(pieces[0], ()))[:MAX_BUNDLE_PIECES]
        bundles[pieces] = Arrays(
            [buffers[piece].words for piece in pieces], update, trained=pieces[0] in trained
        )
        for piece in pieces:
            left.pop(piece, None)
    alone = {
        (one,): Arrays([buffers[one].words], unchanged=one in unchanged, trained=one in trained)
        for one in left
    }
    return bundles | alone


def _followers(weights: Iterable[Piece], candidates: Iterable[Piece]) -> dict[Piece, list[Piece]]:
    """Match averages and rounded copies to weights, by shape and order within an entry.

    Nothing ties a copy to its weight, so this is a guess. A wrong one costs bytes.
    """
    by_shape: dict[object, list[Piece]] = defaultdict(list)
    for weight in weights:
        if weight.dtype == "float32":
            by_shape[weight.shape, weight.box].append(weight)
    groups: dict[tuple[str, str, object], list[Piece]] = defaultdict(list)
    for piece in candidates:
        if piece.dtype in ("float32", "bfloat16"):
            groups[piece.name.partition(".")[0], piece.dtype, (piece.shape, piece.box)].append(
                piece
            )
    found: dict[Piece, list[Piece]] = defaultdict(list)
    for (*_, shape), group in groups.items():
        if len(group) == len(by_shape[shape]):
            for weight, follower in zip(by_shape[shape], group, strict=True):
                found[weight].append(follower)
    return found
