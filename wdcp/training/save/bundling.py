"""Deciding which tensors are encoded together."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Set
from functools import lru_cache

from wdcp.codec.hints import Hints, as_number
from wdcp.codec.snapshot import Arrays
from wdcp.format.limits import MAX_BUNDLE_PIECES
from wdcp.format.part import Piece, Pieces
from wdcp.training.adapters.base import Buffer
from wdcp.training.save.flatten import Flattener


def bundle(
    flat: Flattener,
    buffers: Mapping[Piece, Buffer],
    moving: Collection[Piece],
    unchanged: Set[Piece],
) -> dict[Pieces, Arrays]:
    """Bundle each weight with its optimizer state and derived tensors. Most others go alone.

    `moving` are the pieces that have been seen to change, and `unchanged` those that were not
    copied because they are trusted to be as they were.
    """
    sources, specs = flat.sources, flat.optimizer_specs
    hinted = _with_their_state(flat, buffers)
    weights = {pieces[0] for pieces in hinted if pieces[1:]}
    stepped = {sources[name].piece for spec in specs for name in spec.names if name in sources}
    derived = _match_derived(
        (piece for piece in buffers if piece in weights),
        (piece for piece in buffers if piece in moving and piece not in stepped),
    )
    all_weights = (sources[spec.weight] for spec in specs if spec.weight in sources)
    trained = {source.piece for source in all_weights if not source.frozen}
    checked = _checked_for_divergence(flat)
    bundles = {}
    for pieces, hints in hinted.items():
        count = len(pieces) if pieces[0] in checked else 0
        pieces = (*pieces, *derived.get(pieces[0], ()))[:MAX_BUNDLE_PIECES]
        words, is_unchanged = [buffers[piece].words for piece in pieces], unchanged >= {*pieces}
        bundles[pieces] = Arrays(words, hints, is_unchanged, pieces[0] in trained, count)
    bundled = {piece for pieces in bundles for piece in pieces}
    for pieces in _counters(flat, bundled):
        bundles[pieces] = Arrays([buffers[piece].words for piece in pieces])
        bundled.update(pieces)
    return bundles | {
        (piece,): Arrays(
            [buffer.words],
            unchanged=piece in unchanged,
            trained=piece in trained,
            checked=int(piece in checked),
        )
        for piece, buffer in buffers.items()
        if piece not in bundled
    }


def _counters(flat: Flattener, taken: Set[Piece]) -> list[Pieces]:
    """Group the step counters. Each weight has one, and a bundle for each would be slow."""
    names = (spec.counter for spec in flat.optimizer_specs if spec.counter in flat.sources)
    pieces = dict.fromkeys(flat.sources[name].piece for name in names)
    scalars = tuple(piece for piece in pieces if not piece.shape and piece not in taken)
    return [
        scalars[at : at + MAX_BUNDLE_PIECES] for at in range(0, len(scalars), MAX_BUNDLE_PIECES)
    ]


def _checked_for_divergence(flat: Flattener) -> set[Piece]:
    """Return the trained weights and the optimizers' state.

    Masks, other buffers and frozen parameters are left out: they may hold infinity on purpose.
    """
    stepped = {name: spec for spec in flat.optimizer_specs for name in spec.names}
    return {
        source.piece
        for name, source in flat.sources.items()
        if source.trainable or (name in stepped and (stepped[name].active or not source.frozen))
    }


def _with_their_state(flat: Flattener, buffers: Mapping[Piece, Buffer]) -> dict[Pieces, Hints]:
    """Return each weight with the optimizer state of its shape, and the hints for them."""
    sources, hinted, taken = flat.sources, {}, set[Piece]()
    # If two optimizers list a weight, it goes with one that has state for it.
    for spec in sorted(flat.optimizer_specs, key=lambda spec: not spec.state):
        if spec.weight not in sources or (weight := sources[spec.weight].piece) in taken:
            continue
        step = spec.hints.step
        if spec.counter in sources and (counter := sources[spec.counter].piece).elements == 1:
            step = buffers[counter].native.item()
        # Adagrad has state for weights that it never steps, and a bundled weight counts as trained.
        if step == 0 and sources[spec.weight].frozen:
            continue
        members = {weight: ""}
        for key, name in spec.state.items():
            piece = sources[name].piece if name in sources else weight
            alike = (piece.shape, piece.box) == (weight.shape, weight.box)
            if alike and piece not in taken and len(members) < MAX_BUNDLE_PIECES:
                members.setdefault(piece, key)
        hinted[tuple(members)] = _completed(spec.hints, tuple(members.values())[1:], step)
        taken.update(members)
    return hinted


@lru_cache(maxsize=64)
def _completed(hints: Hints, keys: tuple[str, ...], step: float | None) -> Hints:
    return hints._replace(keys=keys, step=as_number(step))


def _match_derived(
    weights: Iterable[Piece], candidates: Iterable[Piece]
) -> dict[Piece, list[Piece]]:
    """Match moving averages and rounded copies to weights, by shape and order within an entry.

    Nothing ties such a copy to its weight, so this is a guess. A wrong guess only costs bytes.
    """
    by_shape: dict[object, list[Piece]] = defaultdict(list)
    for weight in weights:
        if weight.dtype == "float32":
            by_shape[weight.shape, weight.box].append(weight)
    groups: dict[tuple[str, str, object], list[Piece]] = defaultdict(list)
    for piece in candidates:
        if piece.dtype in ("float32", "bfloat16"):
            entry = piece.name.partition(".")[0]
            groups[entry, piece.dtype, (piece.shape, piece.box)].append(piece)
    found: dict[Piece, list[Piece]] = defaultdict(list)
    for (*_, shape), group in groups.items():
        if len(group) == len(by_shape[shape]):
            for weight, copy in zip(by_shape[shape], group, strict=True):
                found[weight].append(copy)
    return found
