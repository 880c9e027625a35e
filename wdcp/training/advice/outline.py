"""Describing a live state by looking at it, without calling any `state_dict`."""

import re
from collections import Counter, deque
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from wdcp.format.tree import Path, dotted
from wdcp.training import instances
from wdcp.training.adapters.base import is_instance
from wdcp.training.adapters.wrappers import plain_key, unwrap
from wdcp.training.loop.progress import change_mark
from wdcp.training.save.flatten import is_stateful

# A longer or deeper container holds data, and not the objects or settings that are looked for.
_MAX_ITEMS, _MAX_DEPTH = 256, 8
# The settings are stored with every save, so they are kept small.
_MAX_SETTINGS, _MAX_SETTING_LENGTH = 512, 200
_ATOMS = (bool, int, float, str, bytes, type(None))
_NOT_SETTINGS = ("_last_lr", "params", "param_names")
# A value with such a name differs at each launch, and is in the state so that the saved one wins.
_PER_LAUNCH_NAME = re.compile(
    r"(^|[._])(t0|time|timestamp|date|start|started|created|id|uuid|name|seed|pid|host|hostname"
    r"|port|rank|device|dir|path|resume)(_at)?$",
    re.IGNORECASE,
)
# So does text with a date, a time of day or a random id in it, and a value of `time.time()`.
_PER_LAUNCH_VALUE = re.compile(
    r"^'.*(20\d\d-?\d\d-?\d\d|\d\d:\d\d|[0-9a-f]{8})|^[12]\d{9}\.(?!0$)\d+$"
)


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


@dataclass(frozen=True)
class Outline:
    """What a script builds, and so what it will offer to the next resume."""

    # The class of each object that has a `state_dict`.
    objects: dict[str, type]
    # The names of the objects that are in no other object.
    outermost: set[str]
    # The keys of each module, and the submodules whose own code decides what they can load.
    modules: dict[str, tuple[set[str], tuple[str, ...]]]
    # The dtype and shape of each tensor that is in no object, and that a resume cannot resize.
    tensors: dict[Path, str]
    settings: dict[str, str]


def outline(items: list[Item]) -> Outline:
    objects = [item for item in items if is_object(item)]
    return Outline(
        objects={item.name: type(item.value) for item in objects},
        outermost={item.name for item in objects if not item.is_attribute},
        modules={
            item.name: (module_keys(item.value), _self_loading(item.value))
            for item in objects
            if is_module(item.value) and not item.is_attribute
        },
        tensors={
            item.path: describe_tensor(item.value)
            for item in items
            if not (item.is_attribute or item.is_field) and _has_fixed_shape(item.value)
        },
        settings=settings(items),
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


def module_keys(module: Any) -> set[str]:
    """Return the names of a module's parameters and persistent buffers."""
    return {
        plain_key(f"{prefix}.{name}".lstrip("."), module)
        for prefix, part in module.named_modules(remove_duplicate=False)
        for name, tensor in (*part._parameters.items(), *part._buffers.items())
        if tensor is not None and name not in part._non_persistent_buffers_set
    }


def describe_tensor(value: Any) -> str:
    return f"{str(value.dtype).removeprefix('torch.')} of shape {list(value.shape)}"


def settings(items: Iterable[Item]) -> dict[str, str]:
    """Return the plain values that may be settings, as text, by their dotted names."""
    found: dict[str, str] = {}
    for item in items:
        text = _as_setting(item) if len(found) < _MAX_SETTINGS else None
        if not text or len(item.name + text) > _MAX_SETTING_LENGTH:
            continue
        if not (_PER_LAUNCH_NAME.search(item.name) or _PER_LAUNCH_VALUE.search(text)):
            found[item.name] = text
    return found


def attribute_marks(value: Any) -> dict[str, Hashable]:
    """Return, for each attribute of an object, something that differs after it has changed."""
    parts = value.named_modules() if is_module(value) else [("", value)]
    return {
        f"{prefix}.{name}".lstrip("."): mark
        for prefix, part in islice(parts, _MAX_ITEMS)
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
        for name, held in _attributes(value).items():
            if _may_be_saved(value, name, held):
                yield Item((*item.path, name), held, is_attribute=True)
        return
    if state_dict_kind(value):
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
    return len(container) <= _MAX_ITEMS or hasattr(type(next(iter(values))), "state_dict")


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
    """Return the key prefixes of the submodules that have a load hook or method of their own."""

    def has_own_code(part: Any) -> bool:
        methods = type(part)._load_from_state_dict, type(part).load_state_dict
        overrides = any(not method.__module__.startswith("torch.nn.") for method in methods)
        return overrides or bool(part._load_state_dict_pre_hooks)

    return tuple(
        f"{plain_key(prefix, module)}.".lstrip(".")
        for prefix, part in module.named_modules()
        if has_own_code(part)
    )


def _has_fixed_shape(value: Any) -> bool:
    if is_instance(value, "torch.nn.parameter", "UninitializedTensorMixin"):
        return False
    is_array = isinstance(value, np.ndarray) and value.flags.writeable
    return (is_array or is_instance(value, "torch", "Tensor")) and all(value.shape)


def _as_setting(item: Item) -> str | None:
    value, key = item.value, item.path[-1]
    # A list is one setting, so its items are not.
    if type(key) is not str or key in _NOT_SETTINGS:
        return None
    if value is None or type(value) is str:
        # An object's text may be a secret that its `state_dict` leaves out.
        return None if item.is_attribute else ascii(value)
    if isinstance(value, int | float):
        return repr(float(value) if isinstance(value, float) else value)
    is_short = type(value) in (list, tuple, Counter) and 0 < len(value) <= 16
    if is_short and all(isinstance(one, int | float) for one in value):
        return repr([float(one) if isinstance(one, float) else one for one in value])
    return None
