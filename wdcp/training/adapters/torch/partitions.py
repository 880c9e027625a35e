"""The view of an optimizer that each rank runs on its own part of the model's parameters.

Its state looks like that of an ordinary optimizer of the whole model: one entry for each
parameter, with moments of that parameter's shape.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from wdcp.format.tree import Path
from wdcp.training.adapters.base import SavedObject, unstorable
from wdcp.training.adapters.stacks import View
from wdcp.training.adapters.torch import optimizers, tensors
from wdcp.training.distributed.declarations import Sharded, Spread, bare
from wdcp.training.restore.load_plan import LoadPlan

# These keys of a group describe the tensors that this rank steps, and are not settings.
_NOT_SETTINGS = ("params", "param_names")
# torch's optimizers keep a single number under these names, whatever the weight's shape.
_SCALARS = ("step", "mu_product", "eta", "mu")
# The packages and classes whose state does not have one value for each element of a weight.
_NOT_ELEMENTWISE = {"bitsandbytes", "torchao", "LBFGS", "Adafactor"}


@dataclass(frozen=True, eq=False)
class Partition:
    """The flat range of one parameter that this rank steps. It may be empty."""

    # The model's own parameter, by which its names are found.
    weight: Any
    shape: tuple[int, ...]
    # The tensor that the optimizer steps, or None if this rank has no state for the parameter.
    stepped: Tensor | None
    # Where the range begins in the flattened parameter, and where in the flattened `stepped`.
    offset: int = 0
    start: int = 0
    length: int = 0
    ranks: Sequence[int] | None = None
    replicas: Sequence[int] | None = None

    def range_in(self, tensor: Tensor) -> Tensor:
        """Return this range of a tensor that is laid out like `stepped`."""
        return tensor.detach().view(-1)[self.start : self.start + self.length]

    def of(self, tensor: Tensor) -> Sharded:
        """Declare this range of a tensor that is laid out like `stepped`."""
        return self.declared(self.range_in(tensor))

    def declared(self, local: Tensor) -> Sharded:
        return Sharded(local, self.shape, self.offset, ranks=self.ranks, replicas=self.replicas)

    def local_weight(self) -> Tensor:
        return torch.empty(0) if self.stepped is None else self.range_in(self.stepped)

    def state_in(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """Return this parameter's share of the state of `stepped`."""
        return {key: self._share(key, value) for key, value in state.items()}

    def declared_weight(self) -> Sharded:
        return self.declared(self.local_weight())

    def _share(self, key: str, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if self.stepped is not None and value.shape == self.stepped.shape and key not in _SCALARS:
            return self.of(value)
        # Without the copy, the weights would come back with one counter, which each would raise.
        return Sharded(value.clone(), (), (), ranks=self.ranks)


@dataclass(frozen=True, eq=False)
class Whole:
    """A parameter that is stepped whole, by one of `ranks`, or with no `ranks` by each rank."""

    weight: Tensor
    # The weight itself, or None if another rank steps it.
    stepped: Tensor | None
    ranks: Sequence[int] | None = None

    def of(self, tensor: Tensor) -> Any:
        """Declare a tensor that only the rank that steps the weight stores."""
        if self.ranks is None:
            return tensor
        if self.stepped is None:
            return Sharded(tensor.new_empty(0), tensor.shape, 0, ranks=self.ranks)
        return Sharded(tensor, tensor.shape, (0,) * tensor.ndim, ranks=self.ranks)

    def local_weight(self) -> Tensor:
        return self.weight

    def state_in(self, state: Mapping[str, Any]) -> Any:
        return tree_map_only(Tensor, self.of, dict(state))

    def declared_weight(self) -> Any:
        return self.of(self.weight)


Part = Partition | Whole


class PartitionedOptimizer(View):
    """Presents the state of `optimizer` by parameter. `groups` follow its `param_groups`.

    Pass `spread=True` on every rank if some rank lacks the state of some parameter.
    """

    def __init__(
        self, optimizer: Any, groups: Sequence[Sequence[Part]], *, spread: bool = False
    ) -> None:
        self.optimizer, self.groups, self._spread = optimizer, groups, spread
        self._parts = [part for group in groups for part in group]
        # What the last `state_dict` returned for each parameter.
        self._states: dict[Part, Any] = {}

    @property
    def kind(self) -> str:
        return type(self.optimizer).__name__

    @property
    def state(self) -> Any:
        return self.optimizer.state

    @property
    def settings(self) -> list[dict[str, Any]]:
        """The live groups, which a scheduler writes to."""
        return list(self.optimizer.param_groups)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """A copy of the groups, with the model's own parameters."""
        return [
            _only_settings(settings) | {"params": [part.weight for part in group]}
            for settings, group in zip(self.settings, self.groups, strict=True)
        ]

    def members(self) -> Iterable[tuple[Path, Any]]:
        return [((), self)]

    def check(self, path: Path) -> None:
        ranges = [part.stepped for part in self._parts if isinstance(part, Partition)]
        if ranges and (_is_known_not_elementwise(self.optimizer) or self._has_odd_state(ranges)):
            what = f"a {self.kind} of flat partitions, whose state is not elementwise"
            raise unstorable(path, what, "Use an optimizer such as AdamW or SGD.")

    def state_dict(self) -> dict[str, Any]:
        self._states = {
            part: part.state_in(state)
            for part in self._parts
            if (state := self.state.get(part.stepped))
        }
        numbers = iter(range(len(self._parts)))
        groups = [
            group | {"params": [next(numbers) for _ in group["params"]]}
            for group in self.param_groups
        ]
        held = {at: self._states[one] for at, one in enumerate(self._parts) if one in self._states}
        if self._spread:
            held = Spread(held, ranks={rank for one in self._parts for rank in one.ranks or ()})
        return {"state": held, "param_groups": groups}

    def stepped_groups(self) -> Iterator[tuple[Any, list[tuple[Tensor, Any]]]]:
        """Yield each group's settings, and each local weight with its state as it was saved."""
        for settings, group in zip(self.settings, self.groups, strict=True):
            held = (part for part in group if part.stepped is not None)
            yield settings, [(part.local_weight(), self._bare_state(part)) for part in held]

    def expected_state(self) -> dict[str, Any]:
        weights: dict[Any, Any] = dict(enumerate(part.declared_weight() for part in self._parts))
        # These have the shape of a scalar weight, but are not sharded like it.
        for number in [number for number, weight in weights.items() if not weight.shape]:
            weights |= {f"{number}.{key}": Sharded(torch.empty(()), (), ()) for key in _SCALARS}
        return {"state": weights}

    def plan_load(self, saved: SavedObject, path: Path, plan: LoadPlan) -> None:
        if not optimizers.has_usual_form(state := saved.state):
            plan.reject(path, f"saved as a {saved.kind}, but is now an optimizer")
        elif optimizers.has_same_groups(state, self.param_groups, path, plan):
            optimizers.compare_kinds(self.optimizer, saved.kind, path, plan)
            for members in self._by_stepped(state).values():
                _check_ranges(members, (*path, "state"), plan)
            groups = plan.placed(state["param_groups"], self.settings)
            plan.actions.append(partial(self.load_state_dict, {**state, "param_groups": groups}))

    @torch.inference_mode(False)  # Training cannot update state made in inference mode.
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        # The optimizer's own method would need a second copy of each flat tensor.
        counts_on_device = set[Part]()
        for settings, saved, group in zip(
            self.settings, state["param_groups"], self.groups, strict=True
        ):
            settings.update(_only_settings(saved))
            if settings.get("fused") or settings.get("capturable"):
                counts_on_device.update(group)
        for stepped, members in self._by_stepped(state).items():
            live = self.state.pop(stepped, {})
            if loaded := _joined(stepped, members, live):
                if "step" in loaded and members[0][0] not in counts_on_device:
                    loaded["step"] = tree_map_only(Tensor, Tensor.cpu, loaded["step"])
                self.state[stepped] = loaded

    def _bare_state(self, part: Part) -> dict[str, Any]:
        return {key: bare(value) for key, value in self._states.get(part, {}).items()}

    def _by_stepped(self, state: Mapping[str, Any]) -> dict[Tensor, "Members"]:
        """Sort the saved state by the tensor that it belongs to on this rank."""
        keys = (key for group in state["param_groups"] for key in group["params"])
        found: dict[Tensor, Members] = {}
        for part, key in zip(self._parts, keys, strict=True):
            if part.stepped is not None:
                # The state of a skipped weight is the live one, which is still declared.
                saved = tree_map_only(Sharded, bare, state["state"].get(key, {}))
                found.setdefault(part.stepped, []).append((part, key, saved))
        return found

    def _has_odd_state(self, stepped: Iterable[Tensor | None]) -> bool:
        return any(
            value.shape not in ((), one.shape)
            if isinstance(value, Tensor)
            else isinstance(value, list | tuple | dict)
            for one in set(stepped)
            if one is not None
            for value in self.state.get(one, {}).values()
        )


# The parameters within one stepped tensor, each with its key and its state in a checkpoint.
Members = list[tuple[Part, Any, Mapping[str, Any]]]


def _only_settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _NOT_SETTINGS}


def _is_known_not_elementwise(optimizer: Any) -> bool:
    return any(
        {kind.__name__, kind.__module__.partition(".")[0]} & _NOT_ELEMENTWISE
        for kind in type(optimizer).__mro__
    )


def _is_range(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0


def _check_ranges(members: Members, path: Path, plan: LoadPlan) -> None:
    """Reject saved state that cannot be joined into the state of one flat tensor."""
    first: dict[str, tuple[Any, str]] = {}
    for part, key, state in members:
        if not isinstance(part, Partition):
            continue
        for name, value in state.items():
            if _is_range(value) and value.shape != (part.length,):
                shapes = f"shape {list(value.shape)}", f"shape {list(part.shape)}"
                plan.reject((*path, key, name), "saved as {}, but is now {}".format(*shapes))
            what = str(value.dtype) if _is_range(value) else repr(_plain(value))
            other, expected = first.setdefault(name, (key, what))
            if what != expected:
                plan.reject(
                    (*path, key, name),
                    f"saved as {what}, but now shares a flat tensor with state.{other}, for which "
                    f"it is {expected}",
                )


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor) else value


def _joined(stepped: Tensor, members: Members, live: Mapping[str, Any]) -> dict[str, Any]:
    """Return the state of a stepped tensor. It reuses the memory of `live` where that fits."""
    if isinstance(members[0][0], Whole):
        saved = dict(members[0][2])
        moved = tree_map_only(Tensor, lambda one: one.to(stepped.device), saved)
        return dict(optimizers.as_saved(moved, saved, stepped))
    joined = {}
    for name, example in {
        name: one for *_, state in members for name, one in state.items()
    }.items():
        if not _is_range(example):
            joined[name] = tree_map_only(Tensor, lambda one: one.to(stepped.device), example)
            continue
        flat = live.get(name)
        if not (isinstance(flat, Tensor) and flat.dtype == example.dtype):
            flat = torch.zeros_like(stepped, dtype=example.dtype)
        joined[name] = flat
        for part, _, state in members:
            assert isinstance(part, Partition)
            if name in state:
                tensors.copy_in(part.range_in(flat), state[name])
            else:  # It has never had a gradient.
                part.range_in(flat).zero_()
    return joined
