"""Finding the settings in a state, and those of them that a resume has overridden."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from wdcp.training.adapters.base import is_instance
from wdcp.training.advice.outline import MAX_ITEMS, Item

# The settings are stored with every save, so they are kept small.
_MAX_SETTINGS, _MAX_LENGTH, _MAX_LIST_LENGTH = 512, 200, 16
_SHOWN = 12
_NOT_SETTINGS = ("_last_lr", "params", "param_names")
# This stands for the value of a key that a resume has deleted.
_DELETED = "deleted"
# A value that differs at each launch is in the state so that the saved one wins. This pattern
# finds such values in the text "name=value".
_PER_LAUNCH = re.compile(
    r"""
    (^|[._])(t0|timestamp|date|started|created|uuid|seed|pid|host|hostname|port|device|dir|path
        |resume|argv)(_at)?=
    | (^|\.|(^|[._])(run|job|exp|experiment|trial|task|session|process|node|host|device|gpu|wandb)_)
        (id|name)=
    | (^|[._])(local|global|node)_rank=
    | (time|start)(_at)?=(\d+\.\d{4}|\d{10}|'.*\d)  # A reading of any clock.
    | =[12]\d{9}\.(?!0$)\d+$  # A value of `time.time()`.
    | =\[?'.*(20\d\d-?\d\d-?\d\d|\d\d:\d\d|[0-9a-f]{8})  # Text with a date, a time or a random id.
    """,
    re.IGNORECASE | re.VERBOSE,
)
# The places in which an optimizer and its scheduler hold the learning rate.
_RATE = re.compile(r"\.(param_groups\.\d+\.(\w+_)?lr|base_lrs|max_lrs)$")


def find(items: Iterable[Item]) -> dict[str, str]:
    """Return the plain values that may be settings, as text, by their dotted names."""
    found: dict[str, str] = {}
    for item in items:
        text = _as_text(item) if len(found) < _MAX_SETTINGS else None
        is_short = text and len(item.name + text) <= _MAX_LENGTH
        if text and is_short and not _PER_LAUNCH.search(f"{item.name}={text}"):
            found[item.name] = text
    return found


def find_loaded(items: list[Item], built: Iterable[str]) -> dict[str, str]:
    """Return the settings after a resume, with a mark for each built key that is now gone."""
    values = {item.name: item.value for item in items}

    loaded = find(items)
    for name in built:
        holder, gone = name, []
        while holder and holder not in values:
            gone.append(holder)
            holder = holder.rpartition(".")[0]
        # The keys of a longer dict are not among the items, though they are there.
        if isinstance(values.get(holder), Mapping) and len(values[holder]) <= MAX_ITEMS:
            loaded |= dict.fromkeys(gone, _DELETED)
    return loaded


def overridden(
    recorded: Mapping[str, str], built: Mapping[str, str], loaded: Mapping[str, str]
) -> list[str]:
    """Return the settings that the script has changed, and that a resume has changed back.

    `recorded` is what the script built earlier in the run, `built` is what it has built now, and
    `loaded` is what the state holds after the resume.
    """
    if not recorded:
        return []
    before = {name: _DELETED for name in built if loaded.get(name) == _DELETED} | dict(recorded)
    changed = [
        name
        for name, value in built.items()
        if value not in (before.get(name, value), loaded.get(name, value))
        and not _is_placeholder(name, value)
    ]
    # What training has moved is progress, and not a setting.
    unmoved = {name for name in changed if loaded[name] == before[name]}
    has_new_scheduler = any(built[name] == "0" for name in built if name.endswith(".last_epoch"))

    def is_scheduled_from_old_rate(name: str) -> bool:
        initial = name.removesuffix("lr") + "initial_lr"
        is_rate = ".param_groups." in name and name.endswith(".lr")
        return is_rate and (initial in unmoved if initial in built else has_new_scheduler)

    return [name for name in changed if name in unmoved or is_scheduled_from_old_rate(name)]


def to_record(
    recorded: Mapping[str, str], built: Mapping[str, str], loaded: Mapping[str, str]
) -> dict[str, str]:
    """Return the settings that the run goes on with: the script's, unless they were overridden."""
    return {
        name: value if loaded.get(name) == value else recorded.get(name, value)
        for name, value in built.items()
        if name in recorded or loaded.get(name) != _DELETED
    }


def describe(names: list[str], built: Mapping[str, str], loaded: Mapping[str, str]) -> str:
    """Return the warning of overridden settings, with a `skip` that can stay in the script."""
    lines = ["The script has changed some settings, but the resume has put the saved values back:"]
    lines += [f"  {name} is {loaded[name]}, not {built[name]}" for name in names[:_SHOWN]]
    lines += [f"  and {len(names) - _SHOWN} more"] if len(names) > _SHOWN else []
    has_scheduler = any(name.endswith((".last_epoch", ".initial_lr")) for name in built)
    constants = [name for name in names if not (has_scheduler and _RATE.search(name))]
    if len(constants) < len(names):
        lines.append(
            "A scheduler drives the learning rate, so skipping the rate would reset it at every "
            'restart. To change it once, see "A new learning rate" in docs/changing.md.'
        )
    if constants:
        patterns = (_skip_for(name, loaded) for name in constants)
        which = "other values" if len(constants) < len(names) else "values"
        lines.append(
            "A skip applies at every restart, so it suits a value that training never changes "
            f"(see docs/changing.md). To use the script's {which}, resume with "
            f"skip={json.dumps([*dict.fromkeys(patterns)])}."
        )
    return "\n".join(lines)


def _skip_for(name: str, loaded: Mapping[str, str]) -> str:
    """Return the pattern that keeps a setting. A dict that was deleted has to be kept whole."""
    while loaded.get(holder := name.rpartition(".")[0]) == _DELETED:
        name = holder
    return re.sub(r"param_groups\.\d+", "param_groups.*", name)


def _is_placeholder(name: str, value: str) -> bool:
    """Return whether this is a whole entry that is left empty, to wait for the saved value."""
    return "." not in name and value in ("None", "''")


def _as_text(item: Item) -> str | None:
    key = item.path[-1]
    # A list is one setting, so its items are not.
    if type(key) is not str or key in _NOT_SETTINGS:
        return None
    is_list = type(item.value) in (list, tuple, Counter)
    if is_list and not 0 < len(item.value) <= _MAX_LIST_LENGTH:
        return None
    values: list[Any] = []
    for value in item.value if is_list else [item.value]:
        if is_instance(value, "torch", "Tensor") and _RATE.search(item.name):
            value = float(f"{value.item():.7g}")  # Further digits are float32's rounding error.
        # An object's text may be a secret that its `state_dict` leaves out.
        is_text = type(value) is str and not item.is_attribute
        if not (is_text or value is None or isinstance(value, int | float)):
            return None
        values.append(float(value) if isinstance(value, float) else value)
    return ascii(values if is_list else values[0])
