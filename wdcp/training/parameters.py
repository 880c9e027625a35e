"""What no `state_dict` says: which weights each optimizer steps, by name, and which are frozen."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce
from typing import Any

import msgspec

from wdcp.errors import DamagedError
from wdcp.format import limits, tree
from wdcp.format.patterns import child_path
from wdcp.format.tree import Node, Path, dotted
from wdcp.training import instances
from wdcp.training.adapters import stacks
from wdcp.training.adapters.base import is_instance, unstorable
from wdcp.training.adapters.wrappers import named_weights, unwrap
from wdcp.training.save.flatten import Flattener, is_stateful
from wdcp.training.save.sharing import Sharing

_ATOMS = (int, float, str, bool, bytes, type(None))


class Setup(msgspec.Struct, frozen=True):
    """How a script has set up its parameters at one moment. This is stored with each checkpoint."""

    # For each optimizer, each of its groups and each parameter there: the names of that parameter.
    # A tied one has several, and one that is not in the state has none.
    groups: dict[str, list[list[list[str]]]] = {}
    frozen: list[str] = []
    # These two describe the start of the script, and so tell its later changes from an edit to it:
    # the parameters that have been frozen or unfrozen since, and how many groups there were.
    toggled: list[str] = []
    first_groups: dict[str, int] = {}

    def as_node(self) -> Node:
        return tree.flatten(msgspec.structs.asdict(self), (), _refuse)

    @classmethod
    def from_node(cls, node: Node) -> "Setup | None":
        """Return None if there is no node, as after an import or a save by an older wdcp."""
        try:
            return None if node is None else msgspec.convert(tree.build(node, _refuse), cls)
        except msgspec.ValidationError as error:
            raise DamagedError(f"its record of the parameters is malformed: {error}") from error


class Parameters:
    """The weights, optimizers and schedulers of a live state. Finding them calls no user code."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        found = [one for path, value in _outermost(state) for one in _members(value, path)]
        self.optimizers = _once_each(found, is_optimizer)
        self.schedulers = _once_each(found, _is_scheduler)
        stepped = {
            id(weight)
            for optimizer in self.optimizers.values()
            for group in optimizer.param_groups
            for weight in group["params"]
        }
        self.weights: dict[str, Any] = {}
        # The entries of the state that hold weights.
        self.entries: set[str] = set()
        self._names: dict[Any, list[str]] = {}
        for path, value in found:
            if id(value) in stepped or _is_weight(value):
                self.weights[name := dotted(path)] = value
                self.entries.add(dotted(path[:1]))
                self._names.setdefault(value, []).append(name)

    def names_of(self, weight: Any) -> list[str]:
        return self._names.get(weight, [])

    def setup(self, start: "Start | None" = None) -> Setup:
        groups = {
            dotted(path): [[*map(self.names_of, one["params"])] for one in optimizer.param_groups]
            for path, optimizer in self.optimizers.items()
        }
        frozen = self.frozen()
        was = start.frozen if start else {}
        toggled = [name for name, flag in frozen.items() if was.get(name, flag) != flag]
        names = [name for name, flag in frozen.items() if flag]
        return Setup(groups, names, toggled, start.groups if start else {})

    def frozen(self) -> dict[str, bool]:
        return {name: not weight.requires_grad for name, weight in self.weights.items()}


class Start:
    """The frozen weights and the counts of groups that a script had before it began to train."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        live = Parameters(state)
        self.frozen = live.frozen()
        self.groups = {dotted(path): len(one.param_groups) for path, one in live.optimizers.items()}


def check_supported(state: Mapping[str, Any], members: Sequence[int], rank: int) -> None:
    """Raise if a state has an object that no save could store, so that training does not start.

    `members` are the ranks that will save, and `rank` is this one.
    """
    objects = {path: value for path, value in _outermost(state) if is_stateful(value)}
    views = {path: view for path, value in objects.items() if (view := stacks.view_of(value))}
    owners = {id(unwrap(one)): path for path, view in views.items() for one in view.contents()}
    for path, value in objects.items():
        stacks.check_supported(value, path)
        if owner := owners.get(id(value)):
            raise unstorable(path, f"already saved as a part of {dotted(owner)}", "Leave it out.")
    if views:  # This raises if a stack has shards on ranks that do not save. It copies nothing.
        entries = {
            str(path[0]): value
            for path, value in objects.items()
            if len(path) == 1 and (path in views or is_instance(value, "torch.nn", "Module"))
        }
        Sharing(Flattener(entries, allow_pickle=True, random={}), members, rank)


def _outermost(state: Mapping[str, Any]) -> list[tuple[Path, Any]]:
    found = list(_objects(dict(state), ()))
    stacks.pair_with_models([value for _, value in found])
    return found


def _objects(value: Any, path: Path, within: tuple[int, ...] = ()) -> Iterator[tuple[Path, Any]]:
    """Yield each object and tensor that is within no object, with its path.

    `within` has the ids of the values that hold this one.
    """
    if len(path) > limits.MAX_NESTING or id(value) in within:
        return  # The save refuses these, and says why.
    within += (id(value),)
    if isinstance(value := unwrap(value), dict | list | tuple):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            if type(child) not in _ATOMS:
                yield from _objects(child, child_path(path, key), within)
        return
    yield path, value
    if not is_stateful(value) and (parts := instances.take_apart(value)):
        yield from _objects(parts.plain, path, within)


def _members(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    """Yield an object and what it holds. Its attributes stand for its state."""
    if view := stacks.view_of(value):
        yield from ((reduce(child_path, keys, path), one) for keys, one in view.members())
        return
    yield from _with_weights(value, path)
    is_module = is_instance(value, "torch.nn", "Module")
    if is_stateful(value) and not (is_module or hasattr(value, "param_groups")):
        # Lists are left out, because those of a data loader or a replay buffer may be huge.
        for key, child in getattr(value, "__dict__", {}).items():
            if is_stateful(child) or _is_weight(child):
                for at, one in _objects(child, child_path(path, key)):
                    yield from _with_weights(one, at)


def _with_weights(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    yield path, value
    if is_instance(value, "torch.nn", "Module"):
        yield from ((child_path(path, key), weight) for key, weight in named_weights(value))


def _is_weight(value: Any) -> bool:
    return is_instance(value, "torch.nn", "Parameter") or isinstance(value, stacks.FlatMember)


def is_optimizer(value: Any) -> bool:
    """Return whether a value is one of torch's optimizers, or the view of one."""
    if isinstance(value, stacks.View):
        return hasattr(value, "param_groups")
    return is_instance(value, "torch.optim", "Optimizer")


def _is_scheduler(value: Any) -> bool:
    return is_instance(value, "torch.optim.lr_scheduler", "LRScheduler")


def _once_each(found: list[tuple[Path, Any]], wanted: Callable[[Any], bool]) -> dict[Path, Any]:
    """Return the wanted objects by their shortest paths. A scheduler holds its optimizer."""
    first: dict[int, tuple[Path, Any]] = {}
    matching = [pair for pair in found if wanted(pair[1])]
    for path, value in sorted(matching, key=lambda pair: len(pair[0])):
        first.setdefault(id(value), (path, value))
    return dict(first.values())


def _refuse(*_: Any) -> Any:
    raise DamagedError("its record of the parameters holds something other than names")
