"""Putting saved values into a live state, after checking that all of them fit."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Mapping, MutableMapping
from functools import partial
from typing import Any

from wdcp.errors import MismatchError
from wdcp.format.tree import Path, dotted
from wdcp.training.adapters import active_adapters
from wdcp.training.adapters.base import SavedObject
from wdcp.training.save.flatten import is_stateful

_PROBLEMS_SHOWN = 12
_SEQUENCES = (list, tuple, deque)
# Any other subclass of these was pickled, and is assigned whole.
_CONTAINERS = (*_SEQUENCES, set, dict, OrderedDict, Counter, defaultdict)
_IN_PLACE = object()


class LoadPlan:
    """A load in two halves: first find every problem, and act only if there is none."""

    def __init__(self) -> None:
        self.problems: list[str] = []
        self.actions: list[Callable[[], object]] = []
        self._claims: dict[Hashable, tuple[Path, Any]] = {}

    def reject(self, path: Path, problem: str) -> None:
        self.problems.append(f"{dotted(path)}: {problem}")

    def compare(self, path: Path, saved: str, live: str) -> None:
        """Reject a value if these descriptions of it differ."""
        if saved != live:
            self.reject(path, f"saved as {saved}, but is now {live}")

    def claim(
        self, path: Path, memory: Hashable | None, saved: Any, same: Callable[[Any, Any], bool]
    ) -> None:
        """Reject a tensor if one that shares its memory is to get different values."""
        if memory:
            first_path, first = self._claims.setdefault(memory, (path, saved))
            if first is not saved and not same(first, saved):
                self.reject(path, f"tied to {dotted(first_path)}, but saved with other values")

    def run(self) -> None:
        for action in self.actions:
            action()


def plan_load(
    live: Mapping[str, Any], saved: dict[str, Any], names: list[str], hint: str
) -> LoadPlan:
    """Return the plan that loads the entries with these names, or raise if they do not fit."""
    plan = LoadPlan()
    _plan_entries(live, saved, names, (), plan)
    if problems := plan.problems:
        if len(problems) > _PROBLEMS_SHOWN:
            problems[_PROBLEMS_SHOWN:] = [f"and {len(problems) - _PROBLEMS_SHOWN} more"]
        listed = "".join(f"\n  {problem}" for problem in problems)
        raise MismatchError(
            f"The checkpoint does not fit the live state, so nothing was loaded:{listed}\n{hint}"
        )
    return plan


def _plan_entries(live: Any, saved: Any, keys: Any, path: Path, plan: LoadPlan) -> None:
    for key in keys:
        inner = (*path, key)
        if isinstance(saved, Mapping) and key not in saved:
            plan.reject(inner, "in the state, but was not saved")
            continue
        current = live.get(key) if isinstance(live, Mapping) else live[key]
        if (value := _plan(current, saved[key], inner, plan)) is _IN_PLACE:
            continue
        if isinstance(live, MutableMapping | list | deque):
            plan.actions.append(partial(live.__setitem__, key, value))
        else:
            plan.reject(inner, f"a plain value, and a {type(live).__name__} cannot take one")


def _plan(live: Any, saved: Any, path: Path, plan: LoadPlan) -> Any:
    """Plan to load `saved` in place. If that is impossible, return the value to replace `live`."""
    if is_stateful(live) and isinstance(saved, Mapping):
        saved = SavedObject(type(saved).__name__, saved)  # A bare `state_dict`, as from an import.
    adapters = active_adapters().values()
    if any(adapter.objects.plan_load(live, saved, path, plan) for adapter in adapters):
        return _IN_PLACE
    if is_stateful(live) and isinstance(saved, SavedObject):
        plan.actions.append(partial(live.load_state_dict, saved.state))
    elif isinstance(saved, SavedObject) or is_stateful(live):
        was = saved.kind if isinstance(saved, SavedObject) else type(saved).__name__
        now = "missing" if live is None else f"a {type(live).__name__}"
        plan.reject(path, f"saved as a {was}, but is now {now}")
    elif contains(live, _is_live) or contains(saved, lambda value: isinstance(value, SavedObject)):
        return _plan_container(live, saved, path, plan)
    elif _can_refill(live, saved):
        # The script may hold this list or dict under another name too, so it keeps its identity.
        plan.actions.append(partial(_refill, live, saved))
    else:
        return saved
    return _IN_PLACE


def _plan_container(live: Any, saved: Any, path: Path, plan: LoadPlan) -> Any:
    if isinstance(live, dict) and isinstance(saved, dict):
        _plan_entries(live, saved, {**live, **saved}, path, plan)
    elif type(live) not in _SEQUENCES or type(saved) not in _SEQUENCES or len(live) != len(saved):
        plan.reject(path, f"saved as {_describe(saved)}, but is now {_describe(live)}")
    elif type(live) is tuple:
        # A tuple cannot change, so build a new one from the live objects and the saved values.
        new = [_plan(item, saved[at], (*path, at), plan) for at, item in enumerate(live)]
        if any(item is not _IN_PLACE for item in new):
            return tuple(a if b is _IN_PLACE else b for a, b in zip(live, new, strict=True))
    else:
        _plan_entries(live, saved, range(len(live)), path, plan)
    return _IN_PLACE


def _describe(value: Any) -> str:
    length = f" of {len(value)}" if isinstance(value, _SEQUENCES) else ""
    return "missing" if value is None else f"a {type(value).__name__}{length}"


def _is_live(value: Any) -> bool:
    return is_stateful(value) or any(
        adapter.objects.loads_in_place(value) for adapter in active_adapters().values()
    )


def contains(value: Any, wanted: Callable[[Any], bool]) -> bool:
    """Return whether a container holds, at any depth, a value for which `wanted` is true."""
    if type(value) not in _CONTAINERS or type(value) is set:
        return False
    children = value.values() if isinstance(value, dict) else value
    return any(wanted(child) or contains(child, wanted) for child in children)


def _can_refill(live: Any, saved: Any) -> bool:
    return (
        type(live) is type(saved)
        and type(live) in _CONTAINERS
        and type(live) is not tuple
        and getattr(live, "maxlen", None) == getattr(saved, "maxlen", None)
    )


def _refill(live: Any, saved: Any) -> None:
    live.clear()
    (live.extend if isinstance(live, list | deque) else live.update)(saved)
