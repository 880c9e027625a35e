"""Finding the part of each saved tensor that this rank's live state holds."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from wdcp.errors import MismatchError, WdcpError
from wdcp.format.part import Shape
from wdcp.format.tree import Path, dotted
from wdcp.training import instances
from wdcp.training.adapters import active_adapters, contents_of, memory_of
from wdcp.training.adapters.base import Region, is_instance
from wdcp.training.distributed.declarations import Replicated, Sharded, part_of
from wdcp.training.save.flatten import is_stateful, state_of


def find_regions(
    state: Mapping[str, Any], names: Collection[str], saved_shape: Callable[[str], Shape]
) -> dict[str, Region]:
    """Return the regions of those of the named tensors that are sharded in the live state.

    A tensor with no live counterpart takes the region of what is one level above it, if that has
    its shape. That is how the state that a fresh optimizer lacks is sharded like its weight.
    """
    above = {name[:at] for name in names for at, letter in enumerate(f"{name}.") if letter == "."}
    leaves = dict(pair for entry in state for pair in _leaves(state[entry], (entry,), above))
    # An optimizer lists the bare tensors, so look for what is declared of them elsewhere.
    declared = {memory_of(one.local): one for one in leaves.values() if isinstance(one, Sharded)}
    regions = {
        name: _region(declared.get(memory_of(one), one), name) for name, one in leaves.items()
    }
    found = {}
    for name in names:
        holder, _, key = name.rpartition(".")
        # A step counter has the shape of a scalar weight, but is never sharded like it.
        if not (region := regions.get(name) or (key != "step" and regions.get(holder))):
            continue
        if region.shape == (shape := saved_shape(name)):
            found[name] = region
        elif isinstance(leaves.get(name), Sharded):  # Its bare values could pass for a shard.
            raise MismatchError(
                f"The checkpoint does not fit the live state, so nothing was loaded: {name} was "
                f"saved with shape {list(shape)}, but is now part of a tensor of shape "
                f"{list(region.shape)}. Build it as it was saved, or skip it."
            )
    return found


def _leaves(value: Any, path: Path, above: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Yield the values that may be sharded. Only objects that have saved tensors are opened."""
    if (name := dotted(path)) not in above:
        return
    value = _unreplicated(value)
    # Asking a data loader for its state would start it.
    if is_stateful(value) and not is_instance(value, "torch.utils.data", "DataLoader"):
        value = _unreplicated(_expected_state(value, path))
    value = contents_of(value)
    if not isinstance(value, Sharded) and (parts := instances.take_apart(value)):
        value = parts.plain
    if not isinstance(value, Mapping | list | tuple):
        yield name, value
        return
    for key, child in value.items() if isinstance(value, Mapping) else enumerate(value):
        yield from _leaves(child, (*path, key), above)


def _unreplicated(value: Any) -> Any:
    return _unreplicated(value.value) if isinstance(value, Replicated) else value


def _expected_state(value: Any, path: Path) -> Any:
    for layout in filter(None, (adapter.layout for adapter in active_adapters().values())):
        if (state := layout.expected_state(value)) is not None:
            return state
    try:
        return state_of(value, path)
    except WdcpError:
        raise
    except Exception:  # Some objects have no state until they are loaded.
        return None


def _region(value: Any, name: str) -> Region | None:
    if isinstance(value, Sharded):
        return Region(tuple(value.shape), part_of(value))
    layouts = filter(None, (adapter.layout for adapter in active_adapters().values()))
    return next(filter(None, (layout.region(value, (name,)) for layout in layouts)), None)
