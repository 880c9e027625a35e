"""What wdcp needs to know about an array library."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from wdcp.codec.predictors.base import Update
from wdcp.errors import UnstorableError
from wdcp.format.dtypes import Words
from wdcp.format.part import Box, Piece
from wdcp.format.tree import Node, Path, dotted


class Buffer(NamedTuple):
    """Memory that holds a copy of one tensor: as words, and as the library's own kind of array."""

    words: Words
    native: Any
    adapter: "Adapter"


Copier = AbstractContextManager[Callable[[Any, Buffer], None]]


class Source(NamedTuple):
    """A live tensor that a save will copy. A frozen one is not expected to change."""

    piece: Piece
    value: Any
    adapter: "Adapter"
    frozen: bool
    # The user's own tensor, of which `value` may be only this rank's share.
    origin: Any


class Shard(NamedTuple):
    """This rank's block of a tensor that `ranks` hold together. It is one of several `copies`."""

    local: Any
    box: Box
    ranks: frozenset[int]
    copies: int
    copy: int


class Sharing(NamedTuple):
    shares: list[tuple[Any, Shard]]
    # Per-rank tensors that training overwrites with rank 0's.
    leading: list[Any]


class Region(NamedTuple):
    """The block of a tensor of this shape that a rank needs, and how to make a live one of it."""

    shape: tuple[int, ...]
    box: Box
    wrap: Callable[[Any], Any]


class OptimizerSpec(NamedTuple):
    """What one optimizer changes for one weight, by name. The weight may not be in the state."""

    kind: str
    weight: str | None
    moments: tuple[str, ...]
    others: tuple[str, ...]
    counter: str | None
    # False if the optimizer shows no sign of ever having stepped the weight.
    active: bool
    # If the codec can predict the weight and its moments: the update, given the counter's value.
    update: Callable[[float], Update] | None

    @property
    def names(self) -> tuple[str, ...]:
        return (*([self.weight] if self.weight else ()), *self.moments, *self.others)


class SavedObject(NamedTuple):
    """What an object's `state_dict` returned, and the name of its class."""

    kind: str
    state: Any


class Walk(Protocol):
    """The walk over a live state, as adapters see it."""

    def flatten(self, value: Any, path: Path) -> Node: ...

    def add(
        self, adapter: "Adapter", value: Any, path: Path, dtype: str, *, frozen: bool = False
    ) -> Node:
        """Store a tensor, or refer to the one that it is tied to."""

    def name_of(self, value: object) -> str | None:
        """The name under which this very tensor, or one tied to it, is being stored."""


@dataclass
class LoadPlan:
    """A load in two halves: first find every problem, and only if there is none, act."""

    problems: list[str] = field(default_factory=list)
    actions: list[Callable[[], object]] = field(default_factory=list)
    _claims: dict[Hashable, tuple[Path, Any]] = field(default_factory=dict)

    def reject(self, path: Path, problem: str) -> None:
        self.problems.append(f"{dotted(path)}: {problem}")

    def compare(self, path: Path, saved: str, live: str) -> None:
        if saved != live:
            self.reject(path, f"saved as {saved}, but is now {live}")

    def claim(
        self, path: Path, memory: Hashable | None, saved: Any, same: Callable[[Any, Any], bool]
    ) -> None:
        """Tied tensors have one memory, which can take only one saved value."""
        if memory:
            first_path, first = self._claims.setdefault(memory, (path, saved))
            if first is not saved and not same(first, saved):
                self.reject(path, f"tied to {dotted(first_path)}, but saved with other values")


class Adapter(Protocol):
    """Each method that is offered a value returns None or False if that is not its library's."""

    def flatten(self, value: Any, path: Path, walk: Walk) -> Node | None: ...

    def build(self, tag: str, children: list[Any]) -> Any:
        """Undo `flatten`, for a tag that begins with this adapter's name."""

    def identity(self, value: Any) -> Hashable | None:
        """Equal for tied tensors: the same view of the same memory."""

    def state_of(self, value: Any, path: Path) -> Any | None:
        """An object's state, where `state_dict()` alone will not do."""

    def stepped(self, value: Any, walk: Walk) -> Sequence[OptimizerSpec]:
        """If this is an optimizer: what it steps, and how."""

    def sharing(self, objects: Sequence[Any], values: Mapping[str, Any]) -> Sharing:
        """Which of a state's tensors, given with its objects, other ranks hold too."""

    def regions(self, live: Any, path: Path) -> Iterable[tuple[str, Region]]:
        """The sharded tensors within a live value, by name or by the prefix of their names."""

    def digest(self, value: Any) -> bytes: ...

    def allocate(self, source: Source) -> Buffer: ...

    def copying(self) -> Copier:
        """A function that copies a tensor to its buffer. All copies are complete on leaving."""

    def copying_later(self, values: Sequence[Any]) -> Copier:
        """The same for another thread to enter, which gets these values as they are now."""

    def version(self, value: Any) -> Hashable | None:
        """Differs after any change that the library can detect. None if it can detect none."""

    def before_steps(self, callback: Callable[[], None]) -> Callable[[], None]:
        """Call this before every optimizer's step, until the returned function is called."""

    def loads_in_place(self, live: Any) -> bool: ...

    def plan_load(self, live: Any, saved: Any, path: Path, loading: LoadPlan) -> bool: ...

    def random_state(self) -> Any: ...

    def set_random_state(self, state: Any) -> None: ...


def refuse(path: Path, what: str, hint: str) -> UnstorableError:
    return UnstorableError(f"Cannot store {dotted(path)}: it is {what}. {hint}")
