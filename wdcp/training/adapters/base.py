"""What wdcp needs from an array library: six roles, and the records that they exchange."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from wdcp.codec.hints import Hints
from wdcp.errors import UnstorableError
from wdcp.format.dtypes import Words
from wdcp.format.part import Box, FlatRange, Piece
from wdcp.format.tree import Node, Path, dotted
from wdcp.training.distributed.declarations import Layout

if TYPE_CHECKING:
    from wdcp.training.distributed.coordinator import Coordinator
    from wdcp.training.restore.load_plan import LoadPlan
    from wdcp.training.save.flatten import Flattener


class Source(NamedTuple):
    """A live tensor that a save will copy. A frozen one is not expected to change."""

    piece: Piece
    value: Any
    adapter: TensorAdapter
    frozen: bool
    # It needs a gradient, and so is trained even if its optimizer is not in the state.
    trainable: bool
    # The user's own tensor, of which `value` may be only this rank's slice.
    origin: Any


class Buffer(NamedTuple):
    """Host memory for a copy of one tensor, seen as words and as the library's own array."""

    words: Words
    native: Any
    adapter: TensorAdapter


# Yields a function that copies a tensor into its buffer. All copies are complete on leaving.
Copier = AbstractContextManager[Callable[[Any, Buffer], None]]


class Region(NamedTuple):
    """The part of a saved tensor that this rank needs, and how to make a live shard of it."""

    shape: tuple[int, ...]
    part: Box | FlatRange
    wrap: Callable[[Any], Any] = lambda local: local


class OptimizerSpec(NamedTuple):
    """The tensors that one optimizer changes for one weight, by their names in the state."""

    # The name of the optimizer's class, or other words that tell the user which it is.
    kind: str
    # None if the weight is not in the state.
    weight: str | None
    # The optimizer's tensors for this weight, by their keys in its state, but for the counter.
    state: Mapping[str, str]
    # The tensor that counts the steps. Its value is read from the snapshot, not from the device.
    counter: str | None
    # False if the optimizer shows no sign of ever having stepped the weight.
    active: bool
    hints: Hints
    # Every step calls the hooks of `before_each_step`. One that is replayed from a graph does not.
    hooked: bool = True
    # It is one of its library's own, which do the same on every rank, given the same gradients.
    builtin: bool = False

    @property
    def names(self) -> tuple[str, ...]:
        return (*([self.weight] if self.weight else ()), *self.state.values())


class SavedObject(NamedTuple):
    """The name of an object's class, and what its `state_dict` returned."""

    kind: str
    state: Any


class TensorAdapter(Protocol):
    """Describes a library's tensors and other values, and copies their bits."""

    def flatten(self, value: Any, path: Path, flat: Flattener) -> Node | None:
        """Return the node for a value, or None if it is not this library's."""

    def build(self, tag: str, children: list[Any]) -> Any:
        """Undo `flatten`, for a tag that begins with this library's name."""

    def identity(self, value: Any) -> Hashable | None:
        """Return a key that is equal for tied tensors: the same view of the same memory."""

    def version(self, value: Any) -> Hashable | None:
        """Return a value that differs after any change that the library can detect, or None."""

    def digest(self, value: Any) -> bytes:
        """Hash a tensor's bits, so that its replicas can be compared."""

    def allocate(self, source: Source) -> Buffer: ...

    def copier(self, deferred: Sequence[Any] = ()) -> Copier:
        """Return a copier. Another thread may use it to copy `deferred` as they are now."""


class ObjectAdapter(Protocol):
    """Reads and restores a library's live objects, and its global random state."""

    def state_of(self, value: Any, path: Path) -> Any | None:
        """Return an object's state, or None if its `state_dict()` will do."""

    def loads_in_place(self, live: Any) -> bool:
        """Return whether a resume fills this value although it has no `load_state_dict`."""

    def plan_load(self, live: Any, saved: Any, path: Path, plan: LoadPlan) -> bool:
        """Add the loading of a value to the plan. Return False if it is not this library's."""

    def random_state(self) -> Any:
        """Return the library's global random state, or None if it has none."""

    def set_random_state(self, state: Any) -> None: ...


class TreeAdapter(Protocol):
    """Reads and replaces a library's immutable arrays, and the containers that hold them."""

    def is_array(self, value: object) -> bool: ...

    def arrays_in(self, value: Any) -> Iterable[tuple[Path, Any]]:
        """Yield the library's arrays within a value, at any depth, each with its path there."""

    def contents(self, value: Any) -> Any:
        """Return what one of the library's containers holds, or else the value itself."""

    def replaces(self, live: Any, saved: Any) -> bool:
        """Return whether `plan_replacement` is the way to load this value."""

    def plan_replacement(self, live: Any, saved: Any, path: Path, plan: LoadPlan) -> Any:
        """Add the loading of a value to the plan, and return what is to stand in its place."""


class OptimizerAdapter(Protocol):
    """Tells the codec what a library's optimizers do."""

    def specs(self, flat: Flattener) -> Iterable[OptimizerSpec]:
        """Describe each weight that one of a state's optimizers steps."""

    def before_each_step(self, callback: Callable[[], None]) -> Callable[[], None]:
        """Call `callback` before every optimizer step, until the returned function is called."""


class RanksAdapter(Protocol):
    """Knows which ranks a library has started."""

    def coordinator(self, group: Any) -> Coordinator | None:
        """Return the coordinator for `group`, or None if this library has started no ranks."""


class LayoutAdapter(Protocol):
    """Knows how tensors lie across the ranks."""

    def declarations(
        self, objects: Sequence[Any], tensors: Mapping[str, Any]
    ) -> Iterable[tuple[Any, Layout]]:
        """Yield those of a state's tensors that other ranks hold too, each with how they do."""

    def buffers(self, objects: Sequence[Any]) -> Iterable[Any]:
        """Yield the tensors of these objects that each rank updates by itself, as a module's."""

    def expected_state(self, live: Any) -> Any | None:
        """Return what an object's state will be laid out like, or None if its present one shows it.

        An optimizer gives each weight in the place of that weight's state.
        """

    def region(self, live: Any, path: Path) -> Region | None:
        """Return the region of a live tensor, if it is of a kind that knows how it is sharded."""


class Adapter(NamedTuple):
    """One library's roles. A module with the right functions fills a role."""

    tensors: TensorAdapter
    objects: ObjectAdapter
    optimizers: OptimizerAdapter
    layout: LayoutAdapter | None = None
    ranks: RanksAdapter | None = None
    trees: TreeAdapter | None = None


def is_instance(value: object, module: str, name: str) -> bool:
    """Like `isinstance`, without the cost of an import: an unimported class has no instances."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(value, kind)


def unstorable(path: Path, what: str, hint: str) -> UnstorableError:
    return UnstorableError(f"Cannot store {dotted(path)}: it is {what}. {hint}")
