"""bitsandbytes' quantized layers, which save more than their own `load_state_dict` takes back."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import nn

from wdcp.format.tree import Path
from wdcp.training.adapters.base import is_instance
from wdcp.training.restore.load_plan import LoadPlan

_LAYERS = ("Linear4bit", "Linear8bitLt")


def plan_load(
    live: Mapping[str, Any], saved: Mapping[str, Any], path: Path, plan: LoadPlan
) -> set[str]:
    """Plan to load the `QuantState` of each 4-bit weight. Return the keys that this takes up."""
    taken: set[str] = set()
    for name, weight in live.items():
        if not (is_instance(weight, "bitsandbytes.nn", "Params4bit") and weight.quant_state):
            continue
        state = weight.quant_state
        keys = {f"{name}.{part}": part for part in state.as_dict(packed=True)}
        if keys.keys() <= saved.keys():
            taken.update(keys)
            parts = {part: saved[key] for key, part in keys.items()}
            loaded = type(state).from_dict(parts, weight.device)
            plan.compare((*path, name), _describe(loaded), _describe(state))
            # The layer holds this object too, so it is updated in place.
            plan.actions.append(partial(vars(state).update, vars(loaded)))
    return taken


def cast_biases(root: nn.Module, saved: Mapping[str, Any]) -> None:
    """Give each layer's bias its saved dtype, as the first forward pass of the saved run did."""
    for name, layer in root.named_modules():
        if any(is_instance(layer, "bitsandbytes.nn", kind) for kind in _LAYERS):
            bias = saved.get(f"{name}.bias".lstrip("."))
            if layer.bias is not None and bias is not None:
                layer.bias.data = layer.bias.data.to(bias.dtype)


def _describe(state: Any) -> str:
    return f"a 4-bit weight of shape {list(state.shape)} in blocks of {state.blocksize}"
