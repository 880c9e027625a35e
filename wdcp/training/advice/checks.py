"""Deciding what to warn of. These functions only read what they are given.

A check of the state yields a subject and a message, and each subject is warned of once.
"""

import re
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from difflib import SequenceMatcher
from functools import cache, reduce
from typing import Any

import numpy as np

from wdcp.format import tree
from wdcp.training.adapters import memory_of
from wdcp.training.adapters.base import is_instance
from wdcp.training.adapters.stacks import has_hidden_master, is_flattened, view_of
from wdcp.training.advice import outline
from wdcp.training.advice.outline import Item, Outline, Weight, is_module, is_object, is_optimizer
from wdcp.training.distributed.declarations import bare
from wdcp.training.save.flatten import Flattener

Warnings = Iterator[tuple[Hashable, str]]

_REFUSED = "A resume will refuse this checkpoint"
_NAMES_SHOWN = 3
# Words that a framework or a script may add to the name of an evaluation's metric.
_EVALUATION_WORDS = {"val", "valid", "validation", "eval", "test", "epoch"}


def unsaved_by_optimizers(items: Iterable[Item], flat: Flattener) -> Warnings:
    """Find weights that an optimizer steps, and moments that it keeps, which are not saved."""
    is_saved = _saved_test(flat)
    for item in (item for item in items if is_optimizer(item.value)):
        state = getattr(item.value, "state", {})
        if item.is_attribute and not all(map(is_saved, _moments(state))):
            yield (
                ("moments", item.name),
                f"The optimizer at {item.name} is not saved, because the state_dict() of the "
                "object that holds it leaves it out. A resume will start it afresh. Put it in the "
                "state as an entry of its own.",
            )
        weights = [weight for group in item.value.param_groups for weight in group["params"]]
        stepped = [one for one in weights if (one in state if state else one.requires_grad)]
        # FSDP1's weights are saved in parts, and their optimizer is refused without them.
        if missing := [one for one in stepped if not (is_flattened(one) or is_saved(one))]:
            yield (
                ("weights", item.name),
                f"{item.name} steps weights that are not in the state ({len(missing)} of them, the "
                f"first {outline.describe(missing[0])}), so a resume will undo their "
                "training. Put them, or their module, in the state.",
            )


def models_without_engines(items: Iterable[Item]) -> Warnings:
    """Find a model that a DeepSpeed engine trains, and that stands in place of the engine."""
    for item in (item for item in items if is_module(item.value) and not item.is_attribute):
        if any(map(has_hidden_master, item.value.parameters())) and not view_of(item.value):
            yield (
                ("engine", item.name),
                f"DeepSpeed trains {item.name} through master weights, which are not saved. The "
                "first step after a resume will overwrite what was loaded. Put the engine in the "
                "state instead.",
            )


def bare_state_dicts(
    items: list[Item], flat: Flattener, unchanged: Collection[str], resumed_by_loop: bool
) -> Warnings:
    """Find a `state_dict()` that stands in place of its object.

    `unchanged` names those that are still the ones that the script built. A script that renews
    them is right if it loads them after `resume()`, which it cannot if the loop resumed for it.
    """
    live = {_kind(item.value) for item in items if is_object(item) and not item.is_attribute}
    stepped = {spec.weight for spec in flat.optimizer_specs}
    all_stepped = all(name in stepped for name, one in flat.sources.items() if one.trainable)
    for item in items:
        if item.is_attribute or not (kind := outline.state_dict_kind(item.value)):
            continue
        # Beside the object itself, it is a deliberate copy, such as the best or first weights.
        is_copy = kind in live and (kind == "model" or (kind == "optimizer" and all_stepped))
        if (item.name in unchanged and not is_copy) or (resumed_by_loop and kind not in live):
            yield (
                ("state_dict", item.name),
                f"{item.name} is the result of a state_dict() call. It does not follow all that "
                f"its {kind} does, and a resume will not call load_state_dict() with it. Put the "
                f"{kind} itself in the state.",
            )


def empty_state_dicts(flat: Flattener, marks: Mapping[int, Mapping[str, Hashable]]) -> Warnings:
    """Find objects that save nothing, though their attributes have changed since `marks`."""
    for path, value in flat.empty_objects:
        if (before := marks.get(id(value))) is None:
            continue
        now, name = outline.attribute_marks(value), tree.dotted(path)
        changed = [key for key in now if now[key] != before.get(key)]
        if lost := [key for key in changed if not flat.name_of(vars(value).get(key))]:
            yield (
                ("empty", name),
                f"The state_dict() of {name} is empty, but training changes its {_some(lost)}. A "
                "resume will not bring that back. Make state_dict() return it (in torchmetrics, "
                "call persistent(True)), or put it in the state as an entry of its own.",
            )


def changed_objects(built: Outline, items: list[Item], flat: Flattener) -> Warnings:
    """Find objects that have been added, removed or replaced since the script built the state."""
    now = {item.name: item.value for item in items if id(item.value) in flat.objects}
    now |= {item.name: item.value for item in items if is_object(item) and not item.is_attribute}
    for name, value in now.items():
        kind, was = type(value), built.objects.get(name)
        # A resume compares the classes only of torch's own optimizers and schedulers.
        if not was or (was is not kind and _is_torch_optim(was) and _is_torch_optim(kind)):
            yield (
                ("late", re.sub(r"\d+", "", name)),
                f"The {kind.__name__} at {name} was not in the state when the run began or "
                f"resumed. {_REFUSED} unless the script builds it before resuming.",
            )
    for name in sorted(built.outermost - now.keys()):
        yield (
            ("gone", re.sub(r"\d+", "", name)),
            f"The {built.objects[name].__name__} at {name} has left the state. {_REFUSED} if the "
            "script builds it again. Keep it in the state, or skip it when resuming.",
        )


def changed_modules(built: Outline, items: Iterable[Item], flat: Flattener) -> Warnings:
    """Find modules that have gained or lost keys, as they do by a parametrisation."""
    for item in items:
        if item.name not in built.modules or not is_module(item.value):
            continue
        (before, self_loading), now = (
            built.modules[item.name],
            set(outline.module_tensors(item.value)),
        )
        saved = {name for name, _ in tree.tensors(flat.tree)} if now != before else set()
        # A module's own `state_dict` may rename its keys, so only what the save shows counts.
        changed = [key for key in now - before if f"{item.name}.{key}" in saved]
        changed += [key for key in before - now if f"{item.name}.{key}" not in saved]
        # A resume repeats torch's pruning by itself.
        pruned = {key.removesuffix("_mask") for key in now if key.endswith("_mask")}
        pruned = {key for key in pruned if f"{key}_orig" in now}
        changed = [key for key in changed if re.sub("_(mask|orig)$", "", key) not in pruned]
        if changed := sorted(key for key in changed if not key.startswith(self_loading)):
            yield (
                ("keys", item.name),
                f"The keys of {item.name} have changed since the run began or resumed: "
                f"{_some(changed)}. {_REFUSED} unless the script makes the same change, such as "
                "a parametrisation, before resuming.",
            )


def changed_tensors(
    built: Outline, state: Mapping[str, Any], items: Iterable[Item], flat: Flattener
) -> Warnings:
    """Find what no longer fits the tensor that the script built, and that a resume copies into."""
    modules = {
        item.path: outline.module_tensors(item.value)
        for item in items
        if item.name in built.modules and is_module(item.value)
    }
    fitting: dict[tree.Path, Any] = {}
    for path, before in built.tensors.items():
        if in_module := tree.dotted(path[:-1]) in built.modules:
            value = modules.get(path[:-1], {}).get(str(path[-1]))
            # Other checks find a lost key, and a module's `state_dict` may leave a tensor out.
            if value is None or not flat.name_of(value):
                continue
        else:
            value = bare(reduce(_item_or_none, path, state))
        name, holder = tree.dotted(path), re.sub(r"\d+", "", tree.dotted(path[:-1] or path))
        if (now := outline.describe(value)) != before:
            other_way = "gives its module a load hook" if in_module else "starts with None for it"
            yield (
                ("shape", holder),
                f"{name} was built as {before}, and is now {now}. {_REFUSED} unless the script "
                f"makes the same change before resuming, or {other_way}.",
            )
            continue
        fitting[path], owner = value, built.ties.get(path)
        if owner in fitting and memory_of(fitting[owner]) != memory_of(value):
            yield (
                ("tie", holder),
                f"{name} shared its memory with {tree.dotted(owner)} when the run began or "
                f"resumed, and no longer does. {_REFUSED} if their values differ. Build it as a "
                "copy, with clone() or copy.deepcopy().",
            )


def changed_optimizers(built: Outline, state: Mapping[str, Any]) -> Warnings:
    """Find optimizers that step other weights than they did. A resume can only add whole groups."""
    for name, groups in outline.optimizer_groups(state).items():
        if (before := built.groups.get(name)) is None:
            continue
        if changed := _absent(before, groups) + _absent(groups[: len(before)], before):
            yield (
                ("late", re.sub(r"\d+", "", name)),
                f"{name} steps other weights than when the run began or resumed: "
                f"{_some(changed)}. {_REFUSED} unless the script builds it like that before "
                "resuming. To train more weights, use add_param_group(), which a resume repeats.",
            )


def changed_schedulers(built: Outline, items: Iterable[Item]) -> Warnings:
    """Find schedulers that have been replaced by one that differs in what is not saved."""
    for item in items:
        if item.name not in built.schedulers or type(item.value) is not built.objects[item.name]:
            continue
        original, functions = built.schedulers[item.name]
        if item.value is not original() and outline.functions_of(item.value) != functions:
            yield (
                ("functions", re.sub(r"\d+", "", item.name)),
                f"The {type(item.value).__name__} at {item.name} has been replaced by one with "
                "another function. Functions are not saved, so a resume will go on with the first "
                "one. Build the new scheduler before resuming, or join the two in a SequentialLR.",
            )


def near_match(wanted: str, names: Iterable[str]) -> str | None:
    """Return a metric's name that is another spelling of `wanted`, and not a different metric.

    So "eval_loss" and "val/loss" match "val_loss", but "loss" and "train_loss" do not.
    """
    words = _words(wanted)
    for name in sorted(names):
        others = _words(name)
        extra = [*others]
        for word in words:
            if alike := [other for other in extra if _is_same_word(word, other)]:
                extra.remove(word if word in alike else alike[0])
        has_all = len(others) - len(extra) == len(words)
        if "".join(words) == "".join(others) or (has_all and _EVALUATION_WORDS.issuperset(extra)):
            return name
    return None


def describe_missing_metric(wanted: str, names: Collection[str]) -> str:
    if match := near_match(wanted, names):
        hint = f"Did you mean {match!r}?"
    else:
        seen = f" The saved metrics are {_some(sorted(names), 12)}." if names else ""
        hint = f"Pass it to report() or save().{seen}"
    return f"No checkpoint has the keep_best metric {wanted!r}, so none is kept as the best. {hint}"


def _absent(groups: list[list[Weight]], others: list[list[Weight]]) -> list[str]:
    """Return the names of the weights in `groups` that are in none of the `others`."""
    known = {mark for group in others for weight in group for mark in weight}
    absent = (weight for group in groups for weight in group if known.isdisjoint(weight))
    return [weight.name or "one that is not in the state" for weight in absent]


def _item_or_none(container: Any, key: Any) -> Any:
    if isinstance(container := bare(container), list | tuple | deque):
        return container[key] if key in range(len(container)) else None
    return container.get(key) if isinstance(container, Mapping) else None


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W_]", name)]


def _is_same_word(a: str, b: str) -> bool:
    if a.isdigit() or b.isdigit():
        return a == b
    short, long = sorted((a, b), key=len)
    is_abbreviation = len(short) >= 3 and long.startswith(short)
    is_typo = sorted(a) == sorted(b) or SequenceMatcher(None, a, b).ratio() >= 0.75
    return is_abbreviation or is_typo


def _saved_test(flat: Flattener) -> Callable[[Any], bool]:
    """Return a function that tells whether a save holds a tensor, its memory, or a copy of it."""

    @cache
    def memories_and_copies() -> tuple[set[int], set[str]]:
        tensors = [source.origin for source in flat.sources.values()]
        plain = [*filter(_is_plain_tensor, tensors)]
        # A parameter that has the same values, as a model's has beside its master, is no copy.
        copies = [one for one in plain if not is_instance(one, "torch.nn", "Parameter")]
        copies += [one for one in tensors if isinstance(one, np.ndarray)]
        return {one.untyped_storage().data_ptr() for one in plain}, {*map(_sample, copies)}

    def is_saved(tensor: Any) -> bool:
        # Other kinds of tensor are saved as their parts, and cannot be recognised.
        if flat.name_of(tensor) or not _is_plain_tensor(tensor):
            return True
        memories, copies = memories_and_copies()
        return tensor.untyped_storage().data_ptr() in memories or _sample(tensor) in copies

    return is_saved


def _is_plain_tensor(value: Any) -> bool:
    is_plain = type(value).__module__ in ("torch", "torch.nn.parameter")
    is_tensor = is_plain and type(value).__name__ in ("Tensor", "Parameter")
    return is_tensor and str(value.layout) == "torch.strided" and not value.is_quantized


def _sample(tensor: Any) -> str:
    return repr((tuple(tensor.shape), tensor.reshape(-1)[:8].tolist()))


def _moments(state: Mapping[Any, Any]) -> Iterator[Any]:
    held = (one.values() for one in state.values() if isinstance(one, dict))
    return (value for values in held for value in values if getattr(value, "ndim", 0))


def _kind(value: Any) -> str:
    if is_module(value) or is_optimizer(value):
        return "model" if is_module(value) else "optimizer"
    return "scheduler" if hasattr(value, "last_epoch") else "scaler"


def _is_torch_optim(kind: type) -> bool:
    return kind.__module__.startswith("torch.optim.") and "swa_utils" not in kind.__module__


def _some(names: list[str], most: int = _NAMES_SHOWN) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
