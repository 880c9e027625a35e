"""Putting saved values into a live state, after checking that all of them fit."""

from collections import deque
from collections.abc import Mapping, MutableMapping
from functools import partial
from typing import Any

from wdcp.errors import MismatchError
from wdcp.format.tree import Path
from wdcp.training.adapters import active_adapters
from wdcp.training.adapters.base import Loading, SavedObject
from wdcp.training.capture import is_stateful

_PROBLEMS_SHOWN = 12
_SEQUENCES = (list, tuple, deque)


def load_into(live: Mapping[str, Any], saved: dict[str, Any], names: list[str], hint: str) -> None:
    """Load the entries with these names. Each must be in `saved`, or this changes nothing."""
    loading = Loading()
    _plan_entries(live, saved, names, (), loading)
    if problems := loading.problems:
        if len(problems) > _PROBLEMS_SHOWN:
            problems[_PROBLEMS_SHOWN:] = [f"and {len(problems) - _PROBLEMS_SHOWN} more"]
        listed = "".join(f"\n  {problem}" for problem in problems)
        raise MismatchError(
            f"The checkpoint does not fit the live state, so nothing was loaded:{listed}\n{hint}"
        )
    for action in loading.actions:
        action()


def _plan_entries(live: Any, saved: Any, keys: Any, path: Path, loading: Loading) -> None:
    for key in keys:
        inner = (*path, key)
        if isinstance(saved, Mapping) and key not in saved:
            loading.reject(inner, "in the state, but was not saved")
            continue
        current = live.get(key) if isinstance(live, Mapping) else live[key]
        if _plan(current, saved[key], inner, loading):
            continue
        if isinstance(live, MutableMapping | list | deque):
            loading.actions.append(partial(live.__setitem__, key, saved[key]))
        elif type(current) is not type(saved[key]) or current != saved[key]:
            loading.reject(inner, f"differs, and a {type(live).__name__} cannot be assigned to")


def _plan(live: Any, saved: Any, path: Path, loading: Loading) -> bool:
    """Plan to load `saved` in place. If that cannot be, return False, and it is assigned."""
    if any(adapter.plan_load(live, saved, path, loading) for adapter in active_adapters().values()):
        return True
    if is_stateful(live) and isinstance(saved, SavedObject):
        loading.actions.append(partial(live.load_state_dict, saved.state))
    elif isinstance(saved, SavedObject) or is_stateful(live):
        was = saved.kind if isinstance(saved, SavedObject) else type(saved).__name__
        now = "missing" if live is None else f"a {type(live).__name__}"
        loading.reject(path, f"saved as a {was}, but is now {now}")
    elif _holds(live, _is_live) or _holds(saved, lambda value: isinstance(value, SavedObject)):
        _plan_container(live, saved, path, loading)
    elif _can_refill(live, saved):
        # The script may well hold this list or dict under another name too.
        loading.actions.append(partial(_refill, live, saved))
    else:
        return False
    return True


def _plan_container(live: Any, saved: Any, path: Path, loading: Loading) -> None:
    if isinstance(live, dict) and isinstance(saved, dict):
        _plan_entries(live, saved, live | saved, path, loading)
    elif isinstance(live, _SEQUENCES) and isinstance(saved, _SEQUENCES) and len(live) == len(saved):
        _plan_entries(live, saved, range(len(live)), path, loading)
    else:
        loading.reject(path, f"saved as {_describe(saved)}, but is now {_describe(live)}")


def _describe(value: Any) -> str:
    length = f" of {len(value)}" if isinstance(value, _SEQUENCES) else ""
    return "missing" if value is None else f"a {type(value).__name__}{length}"


def _is_live(value: Any) -> bool:
    return is_stateful(value) or any(
        one.loads_in_place(value) for one in active_adapters().values()
    )


def _holds(value: Any, wanted: Any) -> bool:
    if not isinstance(value, (dict, *_SEQUENCES)):
        return False
    children = value.values() if isinstance(value, dict) else value
    return any(wanted(child) or _holds(child, wanted) for child in children)


def _can_refill(live: Any, saved: Any) -> bool:
    return (
        type(live) is type(saved)
        and isinstance(live, list | dict | set | deque)
        and getattr(live, "maxlen", None) == getattr(saved, "maxlen", None)
    )


def _refill(live: Any, saved: Any) -> None:
    live.clear()
    (live.extend if isinstance(live, list | deque) else live.update)(saved)
