"""Putting saved values into a live state, after checking that all of them fit."""

import copy
import logging
import operator
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Mapping, MutableMapping
from enum import Enum
from functools import partial
from typing import Any

from wdcp.errors import MismatchError
from wdcp.format.tree import Path, dotted
from wdcp.training import instances
from wdcp.training.adapters import active_adapters, tree_adapters
from wdcp.training.adapters.base import SavedObject, is_instance
from wdcp.training.distributed.declarations import Declaration, bare, with_value
from wdcp.training.instances import CONTAINERS, Instance, children_of
from wdcp.training.restore.devices import Devices, is_tensor
from wdcp.training.save.flatten import is_stateful, state_of

_PROBLEMS_SHOWN = 12
NOT_SAVED = "in the state, but was not saved"
_SEQUENCES = (list, tuple, deque)

logger = logging.getLogger("wdcp")


class LoadPlan:
    """A load in two halves: first find every problem, and act only if there is none."""

    def __init__(self, devices: Devices | None = None) -> None:
        self._devices = devices or Devices()
        self.problems: list[str] = []
        self.actions: list[Callable[[], object]] = []
        self._claims: dict[Hashable, tuple[Path, Any]] = {}
        # Each container or data object that is to be filled, and with what, by its id.
        self._filled: dict[int, tuple[Any, Any]] = {}

    def reject(self, path: Path, problem: str) -> None:
        self.problems.append(f"{dotted(path)}: {problem}")

    def compare(self, path: Path, saved: str, live: str) -> None:
        """Reject a value if these descriptions of it differ."""
        if saved != live:
            self.reject(path, f"saved as {saved}, but is now {live}")

    def value(self, live: Any, saved: Any, path: Path) -> Any:
        """Plan to load a value of any kind. Return what is to stand in the place of `live`."""
        return _plan(live, saved, path, self)

    def claim(
        self, path: Path, memory: Hashable | None, saved: Any, same: Callable[[Any, Any], bool]
    ) -> None:
        """Reject a tensor if one that shares its memory is to get different values."""
        if memory:
            first_path, first = self._claims.setdefault(memory, (path, saved))
            if first is not saved and not same(first, saved):
                self.reject(path, f"tied to {dotted(first_path)}, but saved with other values")

    def may_fill(self, live: Any, saved: Any) -> bool:
        """Return False if `live` is also elsewhere in the state, and gets other values there."""
        first = self._filled.setdefault(id(live), (live, saved))[1]
        try:
            return first is saved or bool(first == saved)
        except (RuntimeError, ValueError):  # They hold different tensors, which have no truth.
            return False

    def placed(self, saved: Any, live: Any) -> Any:
        """Return a saved value with its tensors on their devices, to stand in place of `live`."""
        moved: dict[int, Any] = {}  # Tied tensors stay tied.

        def place(saved: Any, live: Any) -> Any:
            live = bare(live)
            if is_tensor(saved):
                if id(saved) not in moved:
                    moved[id(saved)] = self._devices.move(saved, live)
                return moved[id(saved)]
            if saved is live or is_stateful(saved) or not contains(saved, is_tensor):
                return saved
            old, live_items = _items(saved), _items(live)
            new = {key: place(item, live_items.get(key)) for key, item in old.items()}
            return saved if all(new[key] is old[key] for key in old) else _with_items(saved, new)

        return saved if instances.is_tangled(saved) else place(saved, live)

    def hand_over(self, live: Any, state: Any) -> None:
        """Plan to call an object's own `load_state_dict`, which may keep the tensors it gets."""

        def load() -> None:
            current = _current_state(live) if contains([state], is_tensor) else None
            try:
                placed = self.placed(state, current)
            except RuntimeError as error:
                if not is_instance(error, "torch.cuda", "OutOfMemoryError"):
                    raise
                # The object may wrap a model that fits only once, and copy into that.
                placed = state
                logger.warning(
                    "The GPU has no room for a second copy of the %s's state, so its "
                    "load_state_dict gets CPU tensors.",
                    type(live).__name__,
                )
            live.load_state_dict(placed)

        self.actions.append(load)

    def run(self) -> None:
        for action in self.actions:
            action()


def plan_load(
    live: Mapping[str, Any],
    saved: dict[str, Any],
    names: list[str],
    hint: str,
    known: Iterable[str],
    devices: Devices,
) -> LoadPlan:
    """Return the plan that loads the entries with these names, or raise if they do not fit.

    `known` has the problems that the caller has already found.
    """
    plan = LoadPlan(devices)
    plan.problems += known
    for name in names:
        if name not in saved:
            plan.reject((name,), NOT_SAVED)
            continue
        value = _plan(live.get(name), saved[name], (name,), plan)
        if name not in live or value is not live[name]:
            if isinstance(live, MutableMapping):
                plan.actions.append(partial(live.__setitem__, name, value))
            else:
                plan.reject((name,), f"a plain value, and a {type(live).__name__} cannot take one")
    if problems := plan.problems:
        if len(problems) > _PROBLEMS_SHOWN:
            problems[_PROBLEMS_SHOWN:] = [f"and {len(problems) - _PROBLEMS_SHOWN} more"]
        listed = "".join(f"\n  {problem}" for problem in problems)
        raise MismatchError(
            f"The checkpoint does not fit the live state, so nothing was loaded:{listed}\n{hint}"
        )
    return plan


def _plan(live: Any, saved: Any, path: Path, plan: LoadPlan) -> Any:
    """Plan to load one value. Return `live` if it is loaded in place, or else its replacement."""
    if saved is live:  # It was skipped.
        return live
    if isinstance(live, Declaration):
        value = _plan(held := bare(live), saved, path, plan)
        return live if value is held else with_value(live, value)
    for trees in () if is_stateful(live) else tree_adapters():
        if trees.replaces(live, saved):
            return trees.plan_replacement(live, saved, path, plan)
    if is_stateful(live) or isinstance(saved, SavedObject):
        _plan_object(live, saved, path, plan)
        return live
    if _is_placeholder(live, saved):
        return plan.placed(saved, live)
    if _plan_by_adapter(live, saved, path, plan):
        return live
    if _is_fillable(live) and not _holds_live(live, saved) and not plan.may_fill(live, saved):
        return plan.placed(saved, live)  # As in `[[]] * 4`: one list cannot take four values.
    if type(live) is type(saved) and type(live) not in CONTAINERS:
        return _plan_instance(live, saved, path, plan)
    if _holds_live(live, saved) or (_is_same_container(live, saved) and _holds_data(live, saved)):
        saved = _merge(live, saved, path, plan)
    else:
        saved = plan.placed(saved, live)
    if not _is_same_container(live, saved):
        return saved
    if type(live) is tuple:
        return live if len(live) == len(saved) and all(map(operator.is_, live, saved)) else saved
    # The script may hold this list or dict under another name too, so it keeps its identity.
    plan.actions.append(partial(_refill, live, saved))
    return live


def _plan_by_adapter(live: Any, saved: Any, path: Path, plan: LoadPlan) -> bool:
    adapters = active_adapters().values()
    return any(adapter.objects.plan_load(live, saved, path, plan) for adapter in adapters)


def _plan_object(live: Any, saved: Any, path: Path, plan: LoadPlan) -> None:
    """Plan to load an object that has a `state_dict`."""
    if is_stateful(saved):  # A pickled copy, which is bound to copies of all that it refers to.
        saved = SavedObject(type(saved).__name__, state_of(saved, path))
    elif isinstance(saved, Mapping):  # A bare `state_dict`, as from an import.
        saved = SavedObject(type(saved).__name__, saved)
    if not (is_stateful(live) and isinstance(saved, SavedObject)):
        was = saved.kind if isinstance(saved, SavedObject) else type(saved).__name__
        hint = ". Build it before resuming" if live is None else ""
        plan.reject(path, f"saved as a {was}, but is now {_describe(live)}{hint}")
        return
    if contains(saved.state, _needs_live):
        saved = saved._replace(state=_link(state_of(live, path), saved.state, path, plan))
    if not _plan_by_adapter(live, saved, path, plan):
        plan.hand_over(live, saved.state)


def _current_state(live: Any) -> Any:
    """Return an object's `state_dict`, or None if it cannot give one until it has been loaded."""
    try:
        return live.state_dict()
    except Exception:
        return None


def _link(live: Any, saved: Any, path: Path, plan: LoadPlan) -> Any:
    """Return a saved `state_dict` in which each nested object is the live one, loaded in place."""
    live = bare(live)
    if _needs_live(saved) and (isinstance(saved, SavedObject) or type(live) is type(saved)):
        value = _plan(live, saved, path, plan)
        # The owner may clear its own dict before it copies from the one that it is given.
        if isinstance(saved, defaultdict):
            value = defaultdict(live.default_factory)
            plan.actions.append(partial(value.update, live))
        return value
    if is_stateful(saved) or not contains(saved, _needs_live) or instances.is_tangled(saved):
        return saved
    items = _items(live)
    linked = {
        key: _link(items.get(key), item, (*path, key), plan) for key, item in _items(saved).items()
    }
    return _with_items(saved, linked)


def _plan_instance(live: Any, saved: Any, path: Path, plan: LoadPlan) -> Any:
    """Plan to load a dataclass or the like, so that the live objects within it stay."""
    old, new = instances.take_apart(live), instances.take_apart(saved)
    if not (old and new) or isinstance(live, Enum) or instances.is_tangled(saved):
        return saved
    content, attributes = new.content, new.attributes or {}
    if _holds_live(old.content, content) or _holds_data(old.content, content):
        content = _merge(old.content, content, path, plan, _plan_field)
    else:
        content = plan.placed(content, old.content)
    # A field that the class has gained since the save keeps its live value.
    current = old.attributes or {}
    shared = {name: value for name, value in current.items() if name in attributes}
    merged = Instance(
        new.name, content, current | _merge(shared, attributes, path, plan, _plan_field)
    )
    if not instances.is_mutable(live):
        return instances.rebuild(merged, type(live))
    plan.actions.append(partial(instances.fill, live, merged))
    return live


def _plan_field(live: Any, saved: Any, path: Path, plan: LoadPlan) -> Any:
    """Like `_plan`, but replace a value that does not fit, unless it can only be loaded in place.

    A script reaches a field through its object, so it will find the replacement.
    """
    problems, actions = len(plan.problems), len(plan.actions)
    value = _plan(live, saved, path, plan)
    if len(plan.problems) == problems or contains([saved], _is_saved_object):
        return value
    if contains([live], lambda item: getattr(item, "requires_grad", False)):
        return value
    del plan.problems[problems:], plan.actions[actions:]
    return plan.placed(saved, live)


def _merge(
    live: Any, saved: Any, path: Path, plan: LoadPlan, plan_item: Callable[..., Any] = _plan
) -> Any:
    """Plan each item of a container, and return a new container with what should stand in it.

    The saved container may have grown.
    """
    both_dicts = isinstance(live, dict) and isinstance(saved, dict)
    both_sequences = type(live) in _SEQUENCES and type(saved) in _SEQUENCES
    strict = _holds_live(live, saved)
    if not (both_dicts or both_sequences) or (strict and both_sequences and len(live) > len(saved)):
        if strict:
            plan.reject(path, f"saved as {_describe(saved)}, but is now {_describe(live)}")
        return saved
    items, saved_items, merged = _items(live), _items(saved), {}
    for key in [key for key in items if key not in saved_items] if strict else ():
        plan.reject((*path, key), NOT_SAVED)
    for key, item in saved_items.items():
        current = items.get(key)
        if key not in items and _lacks_factory(item) and getattr(live, "default_factory", None):
            current = live.default_factory()
        merged[key] = plan_item(current, item, (*path, key), plan)
    return _with_items(live if strict else saved, merged)


def contains(value: Any, wanted: Callable[[Any], bool]) -> bool:
    """Return whether a container holds, at any depth, a value for which `wanted` is true."""
    return any(map(wanted, instances.descendants(value)))


def _holds_live(live: Any, saved: Any) -> bool:
    """Return whether there is something within these that can only be loaded in place."""
    return contains(live, _is_live) or contains(saved, _is_saved_object)


def _holds_data(live: Any, saved: Any) -> bool:
    """Return whether there is something within these that is better loaded in place."""
    return contains(live, _is_fillable) or contains(saved, _lacks_factory)


def _is_live(value: Any) -> bool:
    return is_stateful(value) or any(
        adapter.objects.loads_in_place(value) for adapter in active_adapters().values()
    )


def _is_fillable(value: Any) -> bool:
    return (type(value) in CONTAINERS and type(value) is not tuple) or instances.is_mutable(value)


def _is_saved_object(value: Any) -> bool:
    return isinstance(value, SavedObject)


def _needs_live(saved: Any) -> bool:
    return isinstance(saved, SavedObject) or is_stateful(saved) or _lacks_factory(saved)


def _lacks_factory(saved: Any) -> bool:
    """A `defaultdict`'s own function is not saved, so it has to come from the live one."""
    return isinstance(saved, defaultdict) and not saved.default_factory


def _is_placeholder(live: Any, saved: Any) -> bool:
    """Return whether a live tensor is empty, stands in for one that grew and is to be replaced."""
    if type(live) is not type(saved) or not hasattr(live, "shape") or live.shape == saved.shape:
        return False
    return 0 in live.shape and not getattr(live, "requires_grad", False)


def _is_same_container(live: Any, saved: Any) -> bool:
    return (
        type(live) is type(saved)
        and type(live) in CONTAINERS
        and getattr(live, "maxlen", None) == getattr(saved, "maxlen", None)
    )


def _items(container: Any) -> dict[Any, Any]:
    """Return what a container or a data object holds, by key, position or part."""
    return container if isinstance(container, dict) else dict(enumerate(children_of(container)))


def _with_items(like: Any, items: dict[Any, Any]) -> Any:
    """Undo `_items`, as a new container of the same kind as `like`."""
    if type(like) in (list, tuple):
        return type(like)(items.values())
    if isinstance(like, dict | deque):
        _refill(new := copy.copy(like), items if isinstance(like, dict) else items.values())
        return new
    return instances.rebuild(Instance("", *items.values()), type(like))


def _refill(live: Any, saved: Any) -> None:
    live.clear()
    if isinstance(live, dict):
        for key, item in saved.items():  # `Counter.update` would add.
            live[key] = item
    else:
        (live.update if isinstance(live, set) else live.extend)(saved)


def _describe(value: Any) -> str:
    length = f" of {len(value)}" if isinstance(value, _SEQUENCES) else ""
    return "missing" if value is None else f"a {type(value).__name__}{length}"
