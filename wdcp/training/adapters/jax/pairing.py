"""Finding the weights that optax's moments belong to, from the names and shapes of arrays.

Nothing refers from a moment to its weight, but a tree of moments has the structure of the tree of
weights. Types are no help, because NNX turns optax's named tuples into mappings. A wrong guess
only costs bytes.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

from wdcp.format.part import Shape

Keys = tuple[str, ...]

_COUNTER = "count"
_MOMENTS = frozenset(("mu", "nu", "nu_max", "trace", "sum_of_squares"))
_OTHER_FIELDS = frozenset((_COUNTER, "ns_coeffs"))
# Words in the names of trees that have the weights' structure, but that no optimizer steps.
_COPIES = re.compile(
    r"(?<![a-z])(ema|avg|averaged?|swa|polyak|target|teacher|slow|best|old|prev|init|initial|ref"
    r"|reference|frozen|grads?)(?![a-z])"
)


class Pair(NamedTuple):
    """A weight and what one optimizer keeps for it, all by their names."""

    # The transformation's state that has the weight's first moments.
    holder: str
    weight: str | None
    moments: dict[str, str]
    counter: str | None


@lru_cache(maxsize=4)
def pair(arrays: tuple[tuple[str, Shape], ...]) -> list[Pair]:
    """Pair each weight with its moments, given the name and shape of every array of a state."""
    shapes = {tuple(name.split(".")): shape for name, shape in arrays}
    holders, others = _split(shapes)
    roots = defaultdict(list)
    for keys in others:
        for at in range(len(keys) + 1):
            roots[keys[at:], shapes[keys]].append(keys[:at])
    paired: dict[Keys, Pair] = {}
    unpaired = []
    for holder, by_weight in holders.items():
        own = {inner: shapes[*holder, next(iter(by_weight[inner])), *inner] for inner in by_weight}
        votes = Counter(root for item in own.items() for root in roots.get(item, ()))
        root = _choose(holder, by_weight, votes, paired)
        name = ".".join(holder)
        counter = f"{name}.{_COUNTER}" if (*holder, _COUNTER) in shapes else None
        for inner, moments in by_weight.items():
            if root is None or shapes.get(weight := (*root, *inner)) != own[inner]:
                unpaired.append(Pair(name, None, moments, counter))
            else:
                first = paired.get(weight) or Pair(name, ".".join(weight), {}, counter)
                paired[weight] = first._replace(moments=first.moments | moments)
    return [*paired.values(), *unpaired]


def _split(arrays: Iterable[Keys]) -> tuple[dict[Keys, dict[Keys, dict[str, str]]], list[Keys]]:
    """Return each holder's moments, by their weight's path and their field, and all the rest."""
    fields: dict[Keys, set[str]] = defaultdict(set)
    for keys in arrays:
        for at, key in enumerate(keys):
            fields[keys[:at]].add(key)
    holders: dict[Keys, dict[Keys, dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
    others = []
    for keys in arrays:
        places = (at for at in range(1, len(keys)) if keys[at] in _MOMENTS)
        if at := next((at for at in places if _is_holder(fields[keys[:at]])), 0):
            holders[keys[:at]][keys[at + 1 :]][keys[at]] = ".".join(keys)
        else:
            others.append(keys)
    return holders, others


def _is_holder(fields: set[str]) -> bool:
    """Tell a transformation's state from a model or a normalizer that has a field called `mu`."""
    return fields <= _MOMENTS | _OTHER_FIELDS and fields != {"mu"}


def _choose(
    holder: Keys,
    by_weight: Mapping[Keys, Mapping[str, str]],
    votes: Counter[Keys],
    paired: Mapping[Keys, Pair],
) -> Keys | None:
    """Choose among the trees that have most of a holder's structure. The first wins a draw."""

    def is_taken(root: Keys) -> bool:
        return any(
            (other := paired.get((*root, *inner)))
            and (other.moments.keys() & moments or _chain(other.holder) != _chain(".".join(holder)))
            for inner, moments in by_weight.items()
        )

    def rank(root: Keys) -> tuple[int, ...]:
        shared = max(at for at in range(len(root) + 1) if root[:at] == holder[:at])
        words = _words(root[shared:])
        is_copy = bool(_COPIES.search(".".join(root[shared:]).lower()))
        return is_copy, is_taken(root), -votes[root], -shared, -len(words & _words(holder[:-1]))

    return min((root for root in votes if 2 * votes[root] > len(by_weight)), key=rank, default=None)


def _chain(holder: str) -> str:
    """Return the name of the outermost `optax.chain` that a transformation's state is in."""
    return re.sub(r"(\.\d+)+$", "", holder)


def _words(keys: Keys) -> set[str]:
    return set(re.findall(r"[a-z]+|\d+", ".".join(keys).lower()))
