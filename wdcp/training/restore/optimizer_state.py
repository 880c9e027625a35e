"""Renumbering an optimizer's saved state, so that it follows each parameter's name."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from wdcp.format import tree
from wdcp.format.patterns import child_path, children, node_at, replaced, with_children
from wdcp.format.tree import Node, Path, dotted
from wdcp.training.adapters.stacks import View
from wdcp.training.adapters.wrappers import unwrap
from wdcp.training.parameters import Parameters, Setup
from wdcp.training.restore.remap_keys import renamed

# The lists in which torch's schedulers keep one value for each parameter group.
_PER_GROUP = {"base_lrs", "_last_lr", "lr_lambdas", "max_lrs", "min_lrs"}
_PER_GROUP |= {"base_momentums", "max_momentums"}


class Slot(NamedTuple):
    """One parameter's place in an optimizer."""

    group: int
    names: list[str]
    # True if its state is not to be loaded, so that it need not have a counterpart.
    skipped: bool


@dataclass
class Alignment:
    """A checkpoint's tree, changed to fit the live optimizers, and what else loading it takes."""

    root: Node
    live: Parameters
    setup: Setup
    # Whether the caller has left out all that is under a name, and the weight with these names.
    excludes: Callable[[str], bool]
    skips_weight: Callable[[list[str]], bool]

    # The values that the live state keeps, such as the moments of a skipped weight.
    omitted: set[Path] = field(default_factory=set)
    # The groups that were added during the run, by path: each one's optimizer and weights.
    added: dict[Path, tuple[Any, list[Any]]] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def align(self, path: Path, optimizer: Any) -> None:
        """Give one optimizer's saved state the numbers and the groups of the live optimizer."""
        node, name = node_at(self.root, path), dotted(path)
        if self.excludes(name) or not (keys := _parameter_keys(node)):
            return
        saved = self._saved_slots(name, keys, len(optimizer.param_groups))
        groups = self._with_added_groups(path, optimizer, saved, len(keys))
        live = self._live_slots(name, groups)
        pairs = pair_slots(saved, live, self.live.weights.__contains__)
        in_order = pairs == {at: at for at in range(len(saved))}
        problems = list(_unpaired(saved, live, pairs, len(keys), len(groups)))
        if not problems and not in_order and _is_positional(optimizer, node):
            problems = ["its state cannot follow parameters that have moved or gone"]
        if problems:
            self.problems += [f"{name}: {problem}" for problem in problems]
            self.omitted.add(path)
            return
        self.omitted |= {(*path, "state", str(at)) for at, one in enumerate(live) if one.skipped}
        same_groups = [one.group for one in saved] == [one.group for one in live]
        numbered = all(type(key) is int for group in keys for key in group)  # DCP's keys are text.
        if in_order and same_groups and numbered and len(keys) == len(groups):
            return
        sources = pair_groups(saved, live, pairs, len(keys), len(groups))
        if _is_regrouped(saved, live, pairs) and not self.excludes(f"{name}.param_groups"):
            self.warnings.append(
                f"The parameters of {name} are grouped differently than in the checkpoint. Each "
                "group gets the saved settings of most of its parameters. To keep the script's, "
                f'pass skip="{name}.param_groups".'
            )
        self._move_state(path, [key for group in keys for key in group], pairs)
        self._move_groups(path, optimizer, sources, live)
        scheduled = vars(optimizer)["optimizer"] if isinstance(optimizer, View) else optimizer
        for at, scheduler in self.live.schedulers.items():
            if unwrap(getattr(scheduler, "optimizer", None)) is scheduled:
                self._move_scheduler(at, sources)

    def _saved_slots(self, name: str, keys: list[list[Any]], live_count: int) -> list[Slot]:
        names = self.setup.groups.get(name, [])
        if [*map(len, names)] != [*map(len, keys)]:
            names = [[[] for _ in group] for group in keys]
        slots = []
        for group, members in enumerate(names):
            dropped = group >= live_count and self.excludes(f"{name}.param_groups.{group}")
            skipped = dropped or self.excludes(f"{name}.state")
            slots += [Slot(group, one, skipped or self.skips_weight(one)) for one in members]
        return slots

    def _with_added_groups(
        self, path: Path, optimizer: Any, saved: list[Slot], saved_count: int
    ) -> list[list[Any]]:
        """Return the weights of each live group, and then of each that the run had added."""
        name, groups = dotted(path), [group["params"] for group in optimizer.param_groups]
        # A stack has divided its weights among the ranks by now, and can take no more.
        for group in () if isinstance(optimizer, View) else range(len(groups), saved_count):
            group_name = f"{name}.param_groups.{group}"
            found = self._added_group(saved, group, groups)
            if found is None or self.excludes(group_name):
                continue
            self.added[*path, "param_groups", str(len(groups))] = optimizer, found
            groups.append(found)
            if group < self.setup.first_groups.get(name, 0):
                self.warnings.append(
                    f"The script no longer builds group {group} of {name}, and the resume has "
                    f'added it. To go on without it, pass skip="{group_name}".'
                )
        return groups

    def _added_group(
        self, saved: list[Slot], group: int, held: list[list[Any]]
    ) -> list[Any] | None:
        """Return the live weights of a saved group, or None if they cannot form a new group."""
        taken, found = {id(weight) for weights in held for weight in weights}, []
        for slot in (one for one in saved if one.group == group):
            weights = [self.live.weights[name] for name in slot.names if name in self.live.weights]
            if weights and id(weights[0]) not in taken:
                found.append(weights[0])
            elif weights or not slot.skipped:
                return None
        return found if found or all(one.group != group for one in saved) else None

    def _live_slots(self, name: str, groups: list[list[Any]]) -> list[Slot]:
        slots: list[Slot] = []
        for group, weights in enumerate(groups):
            for names in map(self.live.names_of, weights):
                skipped = self.skips_weight(names) or self.excludes(f"{name}.state.{len(slots)}")
                slots.append(Slot(group, names, skipped))
        return slots

    def _move_state(self, path: Path, keys: list[Any], pairs: dict[int, int]) -> None:
        at = (*path, "state")
        node, known = node_at(self.root, at), set(keys)
        held = {key: child for key, child in children(node) if type(key) is not list}
        # A tensor finds its live shard by its name, so that has to have the new number too.
        items = [
            (new, _renamed_state(held[keys[old]], child_path(at, new)))
            for new, old in sorted(pairs.items())
            if keys[old] in held
        ]
        items += [pair for pair in children(node) if type(pair[0]) is list or pair[0] not in known]
        self.root = replaced(self.root, at, with_children(node, items))

    def _move_groups(
        self, path: Path, optimizer: Any, sources: list[int | None], live: list[Slot]
    ) -> None:
        at = (*path, "param_groups")
        self._move_list(at, sources)
        for group, source in enumerate(sources):
            if source is not None:
                numbers = [number for number, one in enumerate(live) if one.group == group]
                self.root = replaced(self.root, (*at, str(group), "params"), ["list", *numbers])
            if group < len(optimizer.param_groups):
                self.omitted.add((*at, str(group), "param_names"))

    def _move_scheduler(self, path: Path, sources: list[int | None]) -> None:
        for key, child in children(node_at(self.root, path)):
            if key == "_schedulers":
                for number, _ in children(child):
                    self._move_scheduler((*path, key, str(number)), sources)
            elif type(key) is str and key in _PER_GROUP and children(child):
                self._move_list((*path, key), sources)

    def _move_list(self, path: Path, sources: list[int | None]) -> None:
        """Put a list that has one value for each group in the order of the live groups."""
        node = node_at(self.root, path)
        values = dict(children(node))
        # A scheduler has no values for the groups that were added after it was made.
        known = [source for source in sources if source is None or source in values]
        items = [(source, values.get(source)) for source in known]
        self.root = replaced(self.root, path, with_children(node, items))
        self.omitted |= {child_path(path, at) for at, one in enumerate(known) if one is None}


def pair_slots(
    saved: list[Slot], live: list[Slot], exists: Callable[[str], bool]
) -> dict[int, int]:
    """Map each live parameter's number to its saved one: by name, or failing that by position.

    `exists` says whether the live state has a weight of some name, in this optimizer or not.
    """
    places: dict[str, list[int]] = {}
    for number, slot in enumerate(saved):
        for name in slot.names:
            places.setdefault(name, []).append(number)
    pairs: dict[int, int] = {}
    free = set(range(len(saved)))
    # Of weights that were tied and no longer are, the one that is loaded gets the state.
    for number in sorted(range(len(live)), key=lambda number: live[number].skipped):
        offers = [old for name in live[number].names for old in places.get(name, ()) if old in free]
        if offers:
            pairs[number] = offers[0]
            free.remove(offers[0])

    # What is left has no name on one side, or has been renamed.
    left = [number for number in range(len(live)) if number not in pairs]
    all_named = all(live[number].names for number in left)
    lost = [old for old in sorted(free) if not (all_named and any(map(exists, saved[old].names)))]
    wanted = [new for new in left if not live[new].skipped]
    offered = [old for old in lost if not saved[old].skipped]
    for news, olds in (wanted, offered), (left, lost):
        if [live[new].group for new in news] == [saved[old].group for old in olds]:
            return pairs | dict(zip(news, olds, strict=True))
    return pairs


def pair_groups(
    saved: list[Slot], live: list[Slot], pairs: dict[int, int], saved_count: int, count: int
) -> list[int | None]:
    """Return, for each live group, the saved group that held most of its parameters, or None."""
    votes: list[Counter[int]] = [Counter() for _ in range(count)]
    for new, old in sorted(pairs.items()):
        votes[live[new].group][saved[old].group] += 1
    # Of groups with equal votes, the one in the same position wins.
    sources = [
        max(one, key=lambda source: (one[source], source == group), default=None)
        for group, one in enumerate(votes)
    ]
    unclaimed = set(range(saved_count)) - set(sources)
    return [at if one is None and at in unclaimed else one for at, one in enumerate(sources)]


def _is_regrouped(saved: list[Slot], live: list[Slot], pairs: dict[int, int]) -> bool:
    """Return whether some group has been split, or has taken parameters from another."""
    links = {(saved[old].group, live[new].group) for new, old in pairs.items()}
    return any(len(set(side)) < len(links) for side in zip(*links, strict=True))


def _is_positional(optimizer: Any, node: Node) -> bool:
    """Return whether an optimizer may keep state by position, outside each parameter's own."""
    extras = [child for key, child in children(node) if key not in ("state", "param_groups")]
    return type(optimizer).__name__ == "LBFGS" or any(tree.tensors(["list", *extras]))


def _unpaired(
    saved: list[Slot], live: list[Slot], pairs: dict[int, int], saved_count: int, count: int
) -> Iterator[str]:
    """Describe the parameters that are to be loaded, and are on one side only."""
    taken = set(pairs.values())
    gone = [one for at, one in enumerate(saved) if at not in taken and not one.skipped]
    new = {at: one for at, one in enumerate(live) if at not in pairs and not one.skipped}
    if all(one.names for one in (*gone, *new.values())):
        yield from (f"saved with {one.names[0]}, but no longer has it" for one in gone)
        for at, one in new.items():
            yield f"has {one.names[0]} as its state.{at}, but was saved without it"
    else:
        was, now = (
            [sum(one.group == group for one in side) for group in range(groups)]
            for side, groups in ((saved, saved_count), (live, count))
        )
        yield f"saved as groups of {was} parameters, but is now groups of {now} parameters"


def _parameter_keys(node: Node) -> list[list[Any]]:
    """Return the keys of each saved group's parameters, or nothing for a state of another form."""
    groups = [node_at(one, ("params",)) for _, one in children(node_at(node, ("param_groups",)))]
    keys = [[key for _, key in children(group)] for group in groups]
    plain = all(type(key) in (int, str) for group in keys for key in group)
    return keys if plain and None not in groups and node_at(node, ("state",)) else []


def _renamed_state(node: Node, path: Path) -> Node:
    items = [(key, renamed(child, (*path, key))) for key, child in children(node)]
    return with_children(node, items) if items else node
