"""Telling cheaply whether a state has been trained since some moment."""

from collections.abc import Hashable, Iterator, Mapping
from itertools import chain, islice
from typing import Any

import numpy as np

from wdcp.training.adapters import adapter, immutable_arrays, tree_adapters
from wdcp.training.adapters.base import is_instance
from wdcp.training.adapters.stacks import view_of
from wdcp.training.adapters.wrappers import unwrap
from wdcp.training.parameters import is_optimizer

# This runs after every step, so it looks only at the first few of anything.
_SAMPLE = 32


def training_marks(state: Mapping[str, Any]) -> list[Hashable]:
    """Return a list that differs after an optimizer's step, or after an update by hand.

    Where there is an optimizer, nothing else counts. So drawing a batch, a forward pass and
    swapping in averaged weights are not training.
    """
    values = [leaf for entry in state.values() for leaf in _leaves([entry], depth=3)]
    # An engine holds its optimizer. Looking into its view is slower, and so is done last.
    held = (one for view in filter(None, map(view_of, values)) for _, one in view.members())
    if optimizers := [*filter(is_optimizer, values)] or [*filter(is_optimizer, held)]:
        values = [*chain.from_iterable(map(_changed_by, optimizers))]
    else:
        values = [*chain.from_iterable(map(_weights_in, values))]
    return [change_mark(value) for value in values]


def change_mark(value: Any) -> Hashable:
    """Return something that differs after a number, tensor or array changes, or else None."""
    if isinstance(value, np.ndarray):
        return value.flat[:: max(1, value.size // _SAMPLE)].tobytes()
    if is_instance(value, "torch", "Tensor"):
        try:
            return id(value), adapter("torch").tensors.version(value)
        except (RuntimeError, ValueError):  # A sparse or lazy tensor has no memory of its own.
            return None
    if type(value) in (int, float):
        return repr(value)
    return id(value) if any(trees.is_array(value) for trees in tree_adapters()) else None


def _leaves(values: Any, depth: int) -> Iterator[Any]:
    for value in islice(values, _SAMPLE):
        if not isinstance(value, dict | list | tuple):
            yield value
        elif depth:
            yield from _leaves(value.values() if isinstance(value, dict) else value, depth - 1)


def _changed_by(optimizer: Any) -> Iterator[Any]:
    """Return some of an optimizer's state, or some of its weights if it keeps no state."""
    optimizer = unwrap(optimizer)
    if state := getattr(optimizer, "state", None):
        return _leaves(state.values(), depth=1)
    return _trainable(weight for group in optimizer.param_groups for weight in group["params"])


def _weights_in(value: Any) -> Iterator[Any]:
    if is_instance(value, "torch.nn", "Module"):
        yield from _trainable(value.parameters())
    elif isinstance(value, np.ndarray) or is_instance(value, "torch", "Tensor"):
        yield value
    else:  # Splitting a random key is not training.
        floats = (one for _, one in immutable_arrays(value) if "float" in one.dtype.name)
        yield from islice(floats, _SAMPLE)


def _trainable(weights: Iterator[Any]) -> Iterator[Any]:
    return islice((weight for weight in weights if weight.requires_grad), _SAMPLE)
