"""Describing a live state by looking at it, without calling any `state_dict`."""

import weakref
from collections import deque
from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from wdcp.format.tree import Path, dotted
from wdcp.training import instances
from wdcp.training.adapters import memory_of
from wdcp.training.adapters.base import is_instance
from wdcp.training.adapters.stacks import view_of
from wdcp.training.adapters.wrappers import plain_key, unwrap
from wdcp.training.loop.progress import change_mark
from wdcp.training.parameters import Parameters
from wdcp.training.save.flatten import is_stateful

# A longer or deeper container holds data, and not the objects or settings that are looked for.
MAX_ITEMS, _MAX_DEPTH = 256, 8
_ATOMS = (bool, int, float, str, bytes, type(None))


class Item(NamedTuple):
    """A value in the state, or in the attributes of an object there."""

    path: Path
    value: Any
    # It is within an object's attributes, so it is saved only if that `state_dict` returns it.
    is_attribute: bool = False
    # It is within a dataclass or the like.
    is_field: bool = False

    @property
    def name(self) -> str:
        return dotted(self.path)


class Weight(NamedTuple):
    """A weight that an optimizer steps. It stays the same one if it keeps either of these."""

    id: int
    # This is empty if the weight is not in the state.
    name: str


@dataclass(frozen=True)
class Outline:
    """What a script builds, and so what it will offer to the next resume."""

    # The class of each object that has a `state_dict`.
    objects: dict[str, type]
    # The names of the objects that are in no other object.
    outermost: set[str]
    # The keys of each module, and the submodules whose own code decides what they can load.
    modules: dict[str, tuple[set[str], tuple[str, ...]]]
    # A description of each tensor that a resume copies into, and so cannot resize or replace.
    tensors: dict[Path, str]
    # For each of those that shares its memory with an earlier one, the path of that one.
    ties: dict[Path, Path]
    # The weights in each group of each optimizer.
    groups: dict[str, list[list[Weight]]]
    # Each scheduler, and a description of its functions, which its `state_dict` cannot hold.
    schedulers: dict[str, tuple[weakref.ref[Any], list[Any]]]


def outline(state: Mapping[str, Any]) -> Outline:
    items = walk(state)
    objects = [item for item in items if is_object(item)]
    modules = [item for item in objects if is_module(item.value) and not item.is_attribute]
    # A stack renames, reshapes and casts a module's tensors as it trains.
    modules = [item for item in modules if not view_of(item.value)]
    self_loading = {item.name: _self_loading(item.value) for item in modules}
    tensors = {
        (*item.path, key): tensor
        for item in modules
        for key, tensor in module_tensors(item.value).items()
        if not (key.startswith(self_loading[item.name]) or _is_lazy(tensor))
    }
    tensors |= {
        item.path: item.value
        for item in items
        if not (item.is_attribute or item.is_field) and _has_fixed_shape(item.value)
    }
    first: dict[Hashable, Path] = {}
    owners = {path: first.setdefault(memory_of(one), path) for path, one in tensors.items()}
    return Outline(
        objects={item.name: type(item.value) for item in objects},
        outermost={item.name for item in objects if not item.is_attribute},
        modules={
            item.name: (set(module_tensors(item.value)), self_loading[item.name])
            for item in modules
        },
        tensors={path: describe(tensor) for path, tensor in tensors.items()},
        ties={path: owner for path, owner in owners.items() if owner != path},
        groups=optimizer_groups(state),
        schedulers={
            item.name: (weakref.ref(item.value), functions_of(item.value))
            for item in objects
            if is_instance(item.value, "torch.optim.lr_scheduler", "LRScheduler")
        },
    )


def walk(state: Mapping[str, Any]) -> list[Item]:
    """List a state's values, and then those of its objects' attributes that are new."""
    found, seen = [], set[int]()
    own, attributes = deque(Item((name,), value) for name, value in state.items()), deque[Item]()
    while own or attributes:
        item = (own or attributes).popleft()
        if type(item.value) not in _ATOMS:
            item = item._replace(value=unwrap(item.value))
            if item.is_attribute and id(item.value) in seen and is_object(item):
                continue
            seen.add(id(item.value))
            for child in _children(item) if len(item.path) < _MAX_DEPTH else ():
                (attributes if child.is_attribute else own).append(child)
        found.append(item)
    return found


def is_object(item: Item) -> bool:
    # An attribute may be anything, so its own `__getattr__` is not run.
    may_be = not item.is_attribute or hasattr(type(item.value), "state_dict")
    return may_be and type(item.value) not in _ATOMS and is_stateful(item.value)


def is_module(value: Any) -> bool:
    return is_instance(value, "torch.nn", "Module")


def is_optimizer(value: Any) -> bool:
    return is_instance(value, "torch.optim", "Optimizer")


def state_dict_kind(value: Any) -> str | None:
    """Return the kind of object whose `state_dict()` this is, or None if it does not look so."""
    if not isinstance(value, dict):
        return None
    if "state" in value and "param_groups" in value:
        return "optimizer"
    if "last_epoch" in value and ("base_lrs" in value or "_last_lr" in value):
        return "scheduler"
    if "_growth_tracker" in value:
        return "scaler"
    return "model" if value and "_metadata" in getattr(value, "__dict__", ()) else None


def module_tensors(module: Any) -> dict[str, Any]:
    """Return a module's parameters and persistent buffers, by their keys."""
    return {
        plain_key(f"{prefix}.{name}".lstrip("."), module): tensor
        for prefix, part in module.named_modules(remove_duplicate=False)
        for name, tensor in (*part._parameters.items(), *part._buffers.items())
        if tensor is not None and name not in part._non_persistent_buffers_set
    }


def describe(value: Any) -> str:
    """Describe a tensor or an array, or whatever has taken the place of one."""
    is_array = isinstance(value, np.ndarray)
    if not (is_array or is_instance(value, "torch", "Tensor")):
        return "None or missing" if value is None else f"of type {type(value).__name__}"
    kind, dtype = "an array" if is_array else "a tensor", str(value.dtype).removeprefix("torch.")
    return f"{kind} of {dtype} with shape {list(value.shape)}"


def optimizer_groups(state: Mapping[str, Any]) -> dict[str, list[list[Weight]]]:
    live = Parameters(state)
    return {
        dotted(path): [
            [Weight(id(one), min(live.names_of(one), default="")) for one in group["params"]]
            for group in optimizer.param_groups
        ]
        for path, optimizer in live.optimizers.items()
    }


def functions_of(value: Any) -> list[Any]:
    """Describe the functions that an object holds, by their code and the numbers bound to them."""
    lists = (held if type(held) is list else [held] for held in _attributes(value).values())
    return [_describe_function(one) for held in lists for one in held if callable(one)]


def _describe_function(function: Any) -> Any:
    bound: list[Any] = []
    if isinstance(function, partial):
        function, bound = function.func, [*function.args, *function.keywords.values()]
    if not (code := getattr(function, "__code__", None)):
        return type(function)
    bound += function.__defaults__ or ()
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The script has yet to assign this variable.
            bound.append(cell.cell_contents)
    plain = [one for one in bound if isinstance(one, _ATOMS)]
    return code.co_code, code.co_consts, code.co_names, plain


def attribute_marks(value: Any) -> dict[str, Hashable]:
    """Return, for each attribute of an object, something that differs after it has changed."""
    parts = value.named_modules() if is_module(value) else [("", value)]
    return {
        f"{prefix}.{name}".lstrip("."): mark
        for prefix, part in islice(parts, MAX_ITEMS)
        for name, held in _attributes(part).items()
        if not name.endswith(("_hooks", "_with_kwargs", "_called")) and (mark := _mark(held))
    }


def _mark(value: Any) -> Hashable:
    if not isinstance(value, dict | list | tuple | deque | set):
        return change_mark(value)
    first = islice(value.values() if isinstance(value, dict) else value, 8)
    return (len(value), *map(change_mark, first)) if value else None


def _children(item: Item) -> Iterator[Item]:
    value = item.value
    if is_object(item):
        # A view saves all that its object holds, but in parts, which no check would recognise.
        for name, held in () if view_of(value) else _attributes(value).items():
            if _may_be_saved(value, name, held):
                yield Item((*item.path, name), held, is_attribute=True)
        return
    if kind := state_dict_kind(value):
        # A model's may share memory with the model. The others have nothing to find.
        for key, child in value.items() if kind == "model" else ():
            yield item._replace(path=(*item.path, key), value=child)
        return
    if type(value).__module__ not in ("builtins", "collections"):
        if not (parts := instances.take_apart(value)):
            return
        item, containers = item._replace(is_field=True), [parts.content, parts.attributes]
    else:
        containers = [value]
    for held in containers:
        if isinstance(held, dict | list | tuple | deque) and _may_hold_objects(held):
            for key, child in held.items() if isinstance(held, dict) else enumerate(held):
                yield item._replace(path=(*item.path, key), value=child)


def _may_hold_objects(container: Any) -> bool:
    values = container.values() if isinstance(container, dict) else container
    return len(container) <= MAX_ITEMS or hasattr(type(next(iter(values))), "state_dict")


def _attributes(value: Any) -> dict[str, Any]:
    # wdcp's own objects, which the integrations put in the state, need no advice.
    return {} if type(value).__module__.startswith("wdcp.") else getattr(value, "__dict__", {})


def _may_be_saved(owner: Any, name: str, value: Any) -> bool:
    """Leave out the large parts of torch's objects, in which there is nothing to find."""
    if is_module(owner):
        held = value.values() if isinstance(value, dict) else value
        held = held if isinstance(value, dict | list | tuple) else [value]
        return any(is_optimizer(unwrap(one)) for one in islice(held, 8))
    return not (is_optimizer(owner) and name.startswith(("state", "defaults", "_warned")))


def _self_loading(module: Any) -> tuple[str, ...]:
    """Return the key prefixes of the submodules that load or save with code of their own."""

    def has_own_code(part: Any) -> bool:
        kind = type(part)
        methods = kind._load_from_state_dict, kind.load_state_dict, kind._save_to_state_dict
        overrides = any(not method.__module__.startswith("torch.nn.") for method in methods)
        return overrides or bool(part._load_state_dict_pre_hooks)

    return tuple(
        f"{plain_key(prefix, module)}.".lstrip(".")
        for prefix, part in module.named_modules()
        if has_own_code(part)
    )


def _is_lazy(value: Any) -> bool:
    return is_instance(value, "torch.nn.parameter", "UninitializedTensorMixin")


def _has_fixed_shape(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.flags.writeable and not value.dtype.hasobject and all(value.shape)
    return is_instance(value, "torch", "Tensor") and not _is_lazy(value) and all(value.shape)
