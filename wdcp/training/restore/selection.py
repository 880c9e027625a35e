"""Loading the selected parts of a checkpoint into a live state, and leaving the rest as it is."""

import logging
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

from wdcp.codec.workers import Workers
from wdcp.format import patterns, tree
from wdcp.format.patterns import Items, child_path
from wdcp.format.tree import Node, Path, dotted
from wdcp.reader.checkpoint import CheckpointReader
from wdcp.reader.parts import damage_in
from wdcp.training import instances
from wdcp.training.adapters import contents_of
from wdcp.training.adapters.base import SavedObject, is_instance
from wdcp.training.distributed.declarations import bare
from wdcp.training.parameters import Parameters, Setup, Start
from wdcp.training.restore.devices import Devices
from wdcp.training.restore.load_plan import LoadPlan, plan_load
from wdcp.training.restore.optimizer_state import Alignment
from wdcp.training.restore.peers import Peers
from wdcp.training.restore.remap_keys import remap_keys
from wdcp.training.restore.unflatten import read_values
from wdcp.training.save.flatten import is_stateful, state_of

_NAMES_SHOWN = 3

logger = logging.getLogger("wdcp")


class Filter(NamedTuple):
    """Dotted names and patterns: those of what is skipped, or with `only` of what is loaded."""

    patterns: Collection[str]
    only: bool = False

    def takes(self, name: str) -> bool:
        """Return whether the single value of this name is loaded."""
        return any(patterns.matches(name, pattern) for pattern in self.patterns) == self.only

    def excludes(self, name: str) -> bool:
        """Return whether all that is under this name is certain to be left out."""
        if self.only:
            return not any(patterns.may_match_within(name, one) for one in self.patterns)
        return not self.takes(name)

    def unmatched(self, root: Node, live: Mapping[str, Any]) -> list[str]:
        """Return the patterns that match nothing, in the checkpoint or in the live state."""
        left = [one for one in self.patterns if not any(_find(root, live, [one]))]
        # A parameter that has never been stepped has no state, but its number can be named.
        states = {
            dotted((*path, "state", number))
            for path, optimizer in Parameters(live).optimizers.items()
            for number in range(sum(len(group["params"]) for group in optimizer.param_groups))
        }
        return [one for one in left if one not in states]

    def omitted(self, root: Node, live: Mapping[str, Any]) -> set[Path]:
        """Return the paths of the outermost values that are left out, on either side."""
        found = set(_find(root, live, self.patterns))
        if not self.only:
            return found
        return patterns.others(root, found) | patterns.others(live, found, _live_children)


def fitted_tree(saved: CheckpointReader, state: Mapping[str, Any]) -> Node:
    """Return a checkpoint's state as one node, with the keys that the live objects use."""
    return remap_keys(patterns.as_node(saved.state), dict(state), ())


def plan_selected(
    saved: CheckpointReader,
    root: Node,
    state: Mapping[str, Any],
    wanted: Filter,
    workers: Workers,
    *,
    allow_pickle: bool,
    hint: str,
    start: Start | None = None,
    peers: Peers | None = None,
) -> LoadPlan:
    """Decode what is wanted, and return the plan that loads it. Raise if it does not fit.

    Give the script's `start` to have weights frozen and unfrozen as they were at the save.
    """
    with damage_in(saved.checkpoint.parts[saved.rank]):
        setup = Setup.from_node(saved.parameters)
    live = Parameters(state)
    # A script that loads the optimizer and no model at all gets its weights from somewhere else.
    loads_weights = not all(map(wanted.excludes, live.entries))

    def skips_weight(names: list[str]) -> bool:
        return loads_weights and bool(names) and not any(map(wanted.takes, names))

    aligned = Alignment(root, live, setup or Setup(), wanted.excludes, skips_weight)
    for path, optimizer in live.optimizers.items():
        aligned.align(path, optimizer)
    with ExitStack() as undo:
        # The checks need the added groups, but the optimizer keeps them only if the plan is run.
        for optimizer, weights in aligned.added.values():
            optimizer.param_groups.append({**optimizer.defaults, "params": weights})
            undo.callback(optimizer.param_groups.pop)
        # The script has no settings of its own for those groups, so they keep the saved ones.
        omitted = aligned.omitted | {
            path
            for path in wanted.omitted(aligned.root, state)
            if not any(path[: len(group)] == group for group in aligned.added)
        }
        nodes = tree.entries(patterns.without(aligned.root, omitted))
        into = {name: value for name, value in state.items() if (name,) not in omitted}
        devices = Devices([*live.weights.values(), *instances.descendants(dict(state))])
        values = read_values(
            saved,
            nodes,
            workers,
            allow_pickle=allow_pickle,
            into=into,
            devices=devices,
            peers=peers,
        )
        inner = {path for path in omitted if len(path) > 1}
        values = _with_live_values(values, into, inner, patterns.parents(inner), ())
        plan = plan_load(state, values, list(into | values), hint, aligned.problems, devices)
    plan.actions[:0] = [partial(_add_group, *group) for group in aligned.added.values()]
    warnings = [*aligned.warnings, *_tied_to_loaded(live, wanted)]
    if setup and start:
        warnings += _plan_freezing(live, setup, start, wanted, plan)
    plan.actions += [partial(logger.warning, "%s", warning) for warning in warnings]
    if start and not setup:
        plan.actions.append(partial(_warn_of_frozen_with_state, live))
    return plan


def _add_group(optimizer: Any, weights: list[Any]) -> None:
    """Add a group. torch wants names in all groups or in none, and loading replaces these."""
    named = any("param_names" in group for group in optimizer.param_groups)
    optimizer.add_param_group({"params": [("", one) for one in weights] if named else weights})


def _plan_freezing(
    live: Parameters, setup: Setup, start: Start, wanted: Filter, plan: LoadPlan
) -> list[str]:
    """Plan to redo the run's freezing and unfreezing. Return warnings where the script differs."""
    frozen, toggled = set(setup.frozen), set(setup.toggled)
    edited: dict[str, list[str]] = {}
    for name, is_frozen in live.frozen().items():
        was_frozen = name in frozen
        if is_frozen == was_frozen or not wanted.takes(name):
            continue
        began_frozen = was_frozen != (name in toggled)
        if start.frozen.get(name, is_frozen) == began_frozen:
            plan.actions.append(partial(live.weights[name].requires_grad_, not was_frozen))
        else:
            edited.setdefault("frozen" if is_frozen else "trainable", []).append(name)
    return [
        f"The script makes {_listed(names)} {now}, unlike the checkpoint. That is kept."
        for now, names in edited.items()
    ]


def _warn_of_frozen_with_state(live: Parameters) -> None:
    """Without a record of what was frozen, only its moments show that a weight was trained."""
    trained = {id(w) for one in live.optimizers.values() for w, held in one.state.items() if held}
    frozen = [name for name, is_frozen in live.frozen().items() if is_frozen]
    if names := [name for name in frozen if id(live.weights[name]) in trained]:
        logger.warning(
            "The checkpoint has optimizer state for %s, which the script has frozen. If the run "
            "had unfrozen them, do so again after resume().",
            _listed(names),
        )


def _tied_to_loaded(live: Parameters, wanted: Filter) -> Iterator[str]:
    for name, weight in () if wanted.only else live.weights.items():
        if not wanted.takes(name) and not wanted.excludes(name.partition(".")[0]):
            for other in [*filter(wanted.takes, live.names_of(weight))][:1]:
                yield f"{name} is skipped, but is tied to {other}, which is loaded. Skip both."


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more


def _find(root: Node, live: Mapping[str, Any], wanted: Collection[str]) -> Iterator[Path]:
    def items(value: Any, path: Path) -> Items:
        # Asking a data loader for its state would start it, so a wildcard opens only modules.
        named = any(pattern.startswith(f"{dotted(path)}.") for pattern in wanted)
        is_open = named or not is_stateful(value) or is_instance(value, "torch.nn", "Module")
        return _live_children(value, path) if is_open else []

    yield from patterns.find(root, wanted)
    yield from patterns.find(live, wanted, items)


def _live_children(value: Any, path: Path) -> Items:
    if is_stateful(value := bare(value)):
        value = bare(state_of(value, path))
    if parts := instances.take_apart(value := contents_of(value)):
        value = parts.plain
    if isinstance(value, Mapping):
        return list(value.items())
    return list(enumerate(value)) if type(value) in (list, tuple) else []


def _with_live_values(
    saved: Any, live: Any, omitted: set[Path], above: set[Path], path: Path
) -> Any:
    """Put the live values where saved ones were left out, so that loading does not change them."""
    if path not in above:
        return saved
    if isinstance(saved, SavedObject):
        return saved._replace(state=_with_live_values(saved.state, live, omitted, above, path))
    if parts := instances.take_apart(saved):
        part = "attributes" if parts.content is None else "content"
        setattr(parts, part, _with_live_values(getattr(parts, part), live, omitted, above, path))
        return instances.rebuild(parts, type(saved))
    if not (isinstance(saved, dict) or type(saved) in (list, tuple)):
        return saved
    items = saved if isinstance(saved, dict) else dict(enumerate(saved))
    for key in [key for key in items if child_path(path, key) in omitted]:
        del items[key]
    for key, value in _live_children(live, path):
        if (inner := child_path(path, key)) in omitted:
            items[key] = bare(value)
        elif key in items:
            items[key] = _with_live_values(items[key], value, omitted, above, inner)
    return items if isinstance(saved, dict) else type(saved)(items[at] for at in sorted(items))
