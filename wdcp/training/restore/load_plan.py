"""Putting saved values into a live state, after checking that all of them fit."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping, MutableMapping
from functools import partial
from typing import Any

from wdcp.errors import MismatchError
from wdcp.format.tree import Path
from wdcp.training.adapters import active_adapters
from wdcp.training.adapters.base import LoadPlan, SavedObject
from wdcp.training.save.flatten import is_stateful

_PROBLEMS_SHOWN = 12
_SEQUENCES = (list, tuple, deque)
# Any other subclass of these was pickled, and is assigned whole.
_CONTAINERS = (*_SEQUENCES, set, dict, OrderedDict, Counter, defaultdict)
_IN_PLACE = object()


def plan_load(
    live: Mapping[str, Any], saved: dict[str, Any], names: list[str], hint: str
) -> Callable[[], None]:
    """Check that the entries with these names fit, and return a function that loads them."""
    loading = LoadPlan()
    _plan_entries(live, saved, names, (), loading)
    if problems := loading.problems:
        if len(problems) > _PROBLEMS_SHOWN:
            problems[_PROBLEMS_SHOWN:] = [f"and {len(problems) - _PROBLEMS_SHOWN} more"]
        listed = "".join(f"\n  {problem}" for problem in problems)
        raise MismatchError(
            f"The checkpoint does not fit the live state, so nothing was loaded:{listed}\n{hint}"
        )

    def load() -> None:
        for action in loading.actions:
            action()

    return load


def _plan_entries(live: Any, saved: Any, keys: Any, path: Path, loading: LoadPlan) -> None:
    for key in keys:
        inner = (*path, key)
        if isinstance(saved, Mapping) and key not in saved:
            loading.reject(inner, "in the state, but was not saved")
            continue
        current = live.get(key) if isinstance(live, Mapping) else live[key]
        if (value := _plan(current, saved[key], inner, loading)) is _IN_PLACE:
            continue
        if isinstance(live, MutableMapping | list | deque):
            loading.actions.append(partial(live.__setitem__, key, value))
        else:
            loading.reject(inner, f"a plain value, and a {type(live).__name__} cannot take one")


def _plan(live: Any, saved: Any, path: Path, loading: LoadPlan) -> Any:
    """Plan to load `saved` in place. If that cannot be, return what to put in `live`'s stead."""
    if is_stateful(live) and isinstance(saved, Mapping):
        saved = SavedObject(type(saved).__name__, saved)  # A bare `state_dict`, as from an import.
    if any(adapter.plan_load(live, saved, path, loading) for adapter in active_adapters().values()):
        return _IN_PLACE
    if is_stateful(live) and isinstance(saved, SavedObject):
        loading.actions.append(partial(live.load_state_dict, saved.state))
    elif isinstance(saved, SavedObject) or is_stateful(live):
        was = saved.kind if isinstance(saved, SavedObject) else type(saved).__name__
        now = "missing" if live is None else f"a {type(live).__name__}"
        loading.reject(path, f"saved as a {was}, but is now {now}")
    elif _holds(live, _is_live) or _holds(saved, lambda value: isinstance(value, SavedObject)):
        return _plan_container(live, saved, path, loading)
    elif _can_refill(live, saved):
        # The script may well hold this list or dict under another name too.
        loading.actions.append(partial(_refill, live, saved))
    else:
        return saved
    return _IN_PLACE


def _plan_container(live: Any, saved: Any, path: Path, loading: LoadPlan) -> Any:
    if isinstance(live, dict) and isinstance(saved, dict):
        _plan_entries(live, saved, {**live, **saved}, path, loading)
    elif type(live) not in _SEQUENCES or type(saved) not in _SEQUENCES or len(live) != len(saved):
        loading.reject(path, f"saved as {_describe(saved)}, but is now {_describe(live)}")
    elif type(live) is tuple:
        # A new tuple, of the same live objects and the saved plain values.
        new = [_plan(one, saved[at], (*path, at), loading) for at, one in enumerate(live)]
        if any(one is not _IN_PLACE for one in new):
            return tuple(a if b is _IN_PLACE else b for a, b in zip(live, new, strict=True))
    else:
        _plan_entries(live, saved, range(len(live)), path, loading)
    return _IN_PLACE


def _describe(value: Any) -> str:
    length = f" of {len(value)}" if isinstance(value, _SEQUENCES) else ""
    return "missing" if value is None else f"a {type(value).__name__}{length}"


def _is_live(value: Any) -> bool:
    return is_stateful(value) or any(
        one.loads_in_place(value) for one in active_adapters().values()
    )


def _holds(value: Any, wanted: Any) -> bool:
    if type(value) not in _CONTAINERS or type(value) is set:
        return False
    children = value.values() if isinstance(value, dict) else value
    return any(wanted(child) or _holds(child, wanted) for child in children)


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
