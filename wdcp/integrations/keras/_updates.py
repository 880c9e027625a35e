"""Which variables of a Keras optimizer belong to which weight, and what its settings are."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import keras

# Any optimizer may have these variables for a weight, but its update does not use them.
_NOT_STATE = "average", "gradient_accumulator"
_SETTINGS = "beta_1", "beta_2", "momentum", "rho", "epsilon", "weight_decay"


def trained(
    optimizer: Any, weights: Sequence[Any]
) -> Iterator[tuple[Any, dict[str, Any], dict[str, Any]]]:
    """Yield each weight that the optimizer may step, with its variables and the settings."""
    for one in _innermost(optimizer):
        if not one.built:
            continue
        settings = {name: getattr(one, name) for name in _SETTINGS if hasattr(one, name)}
        settings["name"], settings["step"] = type(one).__name__, _number(one.iterations)
        settings["learning_rate"] = _number(one.learning_rate)
        for weight, state in zip(weights, _state_by_weight(one.variables, weights), strict=True):
            if state or weight.trainable:
                yield weight, state, settings


def _state_by_weight(variables: Sequence[Any], weights: Sequence[Any]) -> list[dict[str, Any]]:
    """Match variables to weights by name, which Keras makes of the weight's path and a key.

    Weights with the same path are matched in order. A wrong match only makes deltas larger.
    """
    places: dict[str, list[int]] = defaultdict(list)
    for at, weight in enumerate(weights):
        places[weight.path.replace("/", "_")].append(at)
    states: list[dict[str, Any]] = [{} for _ in weights]
    seen: Counter[str] = Counter()
    for variable in variables:
        path = variable.name
        while path and path not in places:
            path = path.rpartition("_")[0]
        key = variable.name[len(path) + 1 :]
        if path and key not in _NOT_STATE and seen[variable.name] < len(places[path]):
            states[places[path][seen[variable.name]]][key] = variable
            seen[variable.name] += 1
    return states


def _number(value: Any) -> Any:
    return keras.ops.convert_to_numpy(value).item()


def _innermost(optimizer: Any) -> Iterator[Any]:
    """Yield the optimizers that update weights, inside any that scale the loss or split work."""
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        yield from _innermost(optimizer.inner_optimizer)
    elif hasattr(optimizer, "optimizers"):
        for inner in optimizer.optimizers:
            yield from _innermost(inner)
    else:
        yield optimizer


def is_accumulating(optimizer: Any) -> bool:
    """Return whether the optimizer holds gradients that it has yet to apply."""
    return any(
        _batches(one) % one.gradient_accumulation_steps
        for one in _innermost(optimizer)
        if one.gradient_accumulation_steps
    )


def _batches(optimizer: Any) -> int:
    """Return the first variable, which counts batches, where `iterations` counts updates."""
    return int(optimizer.variables[0].numpy())
