"""Checking immutable arrays, which a script has to take from the state and put back itself."""

import weakref
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from wdcp.format.tree import dotted
from wdcp.training.adapters import immutable_arrays
from wdcp.training.advice.checks import Warnings
from wdcp.training.save.flatten import RANDOM_NAME, Flattener

_PUT_THEM_BACK = (
    "The script may be training arrays that are not the state's. In each step, take them from the "
    "state and put the new ones back."
)


class Arrays(NamedTuple):
    """A state's immutable arrays at one moment, by their names."""

    # A description of each one whose dtype and shape a resume insists on.
    fixed: dict[str, str]
    # The value of each one that counts steps.
    counters: dict[str, int]
    # The arrays themselves, without keeping their memory in use.
    references: dict[str, weakref.ref[Any]]


def describe(state: Mapping[str, Any]) -> Arrays:
    found = Arrays({}, {}, {})
    for path, array in immutable_arrays(dict(state)):
        name = dotted(path)
        with suppress(TypeError):  # An abstract array may not allow it.
            found.references[name] = weakref.ref(array)
        if all(array.shape) and not getattr(array, "weak_type", False):
            found.fixed[name] = f"{array.dtype} with shape {list(array.shape)}"
        if name.endswith(("count", "step")) and not array.shape and "int" in array.dtype.name:
            with suppress(TypeError, RuntimeError):  # It is abstract, or has been donated.
                found.counters[name] = int(array)
    return found


def untrained(before: Arrays, now: Arrays, flat: Flattener) -> Warnings:
    """Find a script that trains other arrays than the state's, given a later step's arrays."""
    names = sorted(before.counters.keys() & now.counters.keys())
    if names and all(now.counters[name] <= before.counters[name] for name in names):
        yield (
            "untrained",
            f"{names[0]} was {before.counters[names[0]]} when the run began or resumed, and is now "
            f"{now.counters[names[0]]}. {_PUT_THEM_BACK}",
        )
    same = {
        name
        for name, reference in before.references.items()
        if name in now.references and reference() is now.references[name]()
    }
    # Many optimizers count nothing, and a script may put back the weights or the moments alone.
    weights = {spec.weight for spec in flat.optimizer_specs if spec.weight}
    moments = {name for spec in flat.optimizer_specs for name in spec.state.values()}
    stored = {name for name in flat.sources if not name.startswith(f"{RANDOM_NAME}.")}
    for trained in weights, moments, stored:
        if trained and trained <= same:
            yield (
                "untrained",
                f"{min(trained)} is still the array that it was when the run began or resumed. "
                + _PUT_THEM_BACK,
            )


def changed_arrays(before: Arrays, now: Arrays) -> Warnings:
    """Find an array whose dtype or shape a step has changed."""
    for name, was in before.fixed.items():
        if now.fixed.get(name, was) != was:
            yield (
                ("array", name.partition(".")[0]),
                f"{name} was built as {was}, and is now {now.fixed[name]}. A resume will refuse "
                "this checkpoint unless the script builds it like that.",
            )
