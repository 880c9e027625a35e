"""Walking a live state into a tree, and the list of tensors to copy. Nothing is copied here."""

import math
import pickle
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from wdcp.errors import UnstorableError, UsageError
from wdcp.format import limits, tree
from wdcp.format.part import Piece
from wdcp.format.tree import OBJECT, PICKLE, Node, Path
from wdcp.training.adapters import active_adapters
from wdcp.training.adapters.base import Adapter, Shard, Source, refuse
from wdcp.training.adapters.numpy import NUMPY
from wdcp.training.distributed import sharding

RANDOM_NAME = "wdcp.random"


def is_stateful(value: object) -> bool:
    return not isinstance(value, type) and all(
        callable(getattr(value, method, None)) for method in ("state_dict", "load_state_dict")
    )


def check_state(state: object) -> None:
    if not isinstance(state, Mapping):
        raise UsageError(
            f"The state must be a dict such as {{'model': model}}, not a {type(state).__name__}."
        )
    for name in state:
        if type(name) is not str or name == RANDOM_NAME or tree.dotted((name,)) != name:
            raise UsageError(f"The state's names must be plain text, and not {name!r}.")


class Flattener:
    def __init__(
        self,
        state: Mapping[str, Any],
        *,
        allow_pickle: bool,
        members: Sequence[int] = (0,),
        random: Mapping[str, Any] | None = None,
    ) -> None:
        """`members` are the ranks that are saving. `random` stands in for this process's own."""
        check_state(state)
        self.sources: dict[str, Source] = {}
        self._allow_pickle = allow_pickle
        self._adapters = active_adapters()
        self._taken: set[str] = set()
        self._by_identity: dict[Hashable, str] = {}
        self._by_id: dict[int, str] = {}
        self._objects: list[Any] = []
        self._nodes: list[Node] = []
        self._replicated: list[tuple[str, Adapter, Shard]] = []

        values = tree.flatten(dict(state), (), self._flatten_outermost)
        # Only now: a `state_dict` may draw numbers, and the run goes on from after that.
        if random is None:
            random = {name: adapter.random_state() for name, adapter in self._adapters.items()}
        self.tree: Node = [
            "dict",
            *(tree.STATE, values),
            *(tree.RANDOM, self.flatten(random, (RANDOM_NAME,))),
        ]
        self.stepped = [
            stepped
            for value in self._objects
            for adapter in self._adapters.values()
            for stepped in adapter.stepped(value, self)
        ]
        values = {name: source.value for name, source in self.sources.items()}
        for adapter in self._adapters.values():
            shares, leading = adapter.sharing(self._objects, values)
            if names := [name for one in leading if (name := self.name_of(one))]:
                self.tree += tree.LEADING, ["list", *([tree.TENSOR, name] for name in names)]
            if shares:
                self._divide(
                    {name: one for value, one in shares if (name := self.name_of(value))}, members
                )

    def replica_digests(self) -> dict[str, bytes]:
        """This reads all of each replicated tensor, though a save copies only a slice of it."""
        return {name: adapter.digest(share.local) for name, adapter, share in self._replicated}

    def flatten(self, value: Any, path: Path) -> Node:
        return tree.flatten(value, path, self._flatten_other)

    def add(
        self, adapter: Adapter, value: Any, path: Path, dtype: str, *, frozen: bool = False
    ) -> Node:
        name, identity = self._new_name(path), adapter.identity(value)
        if not identity:
            if math.prod(filter(None, value.shape)) >> 56:  # Readers take this for damage.
                raise refuse(path, "empty, but with sides too long to store", "Reshape it.")
        elif (first := self._by_identity.setdefault(identity, name)) != name:
            return self._node(first, name)
        if value.ndim > limits.MAX_DIMENSIONS:
            raise refuse(path, f"of over {limits.MAX_DIMENSIONS} dimensions", "Reshape it.")
        # Holding the value also keeps its address and id from being reused.
        self.sources[name] = Source(
            Piece(name, dtype, tuple(value.shape)), value, adapter, frozen, value
        )
        self._by_id[id(value)] = name
        return self._node(name)

    def name_of(self, value: object) -> str | None:
        if name := self._by_id.get(id(value)):
            return name
        identities = (adapter.identity(value) for adapter in self._adapters.values())
        return self._by_identity.get(next(filter(None, identities), None))

    def _node(self, *names: str) -> Node:
        self._nodes.append([tree.TENSOR, *names])
        return self._nodes[-1]

    def _divide(self, shares: dict[str, Shard], members: Sequence[int]) -> None:
        """Keep only this rank's slices. A weight and its moments are cut alike."""
        keys = {name: one.names[0] for one in self.stepped for name in one.names}
        everyone, renamed = set(members), {}
        for name, share in shares.items():
            source = self.sources[name]
            if not sharding.is_shared(source, share, everyone):
                self.sources[name] = source._replace(value=share.local)
                continue
            stored = renamed[name] = sharding.stored_name(name, share, members)
            if share.copies > 1 and all(share.box.shape):
                where = f" at {list(share.box.offset)}" if any(share.box.offset) else ""
                self._replicated.append((stored + where, source.adapter, share))
            if own := sharding.own_slice(source, share, stored, keys.get(name, name)):
                self.sources[name] = own
            else:
                del self.sources[name]
        for node in self._nodes:
            if renamed.get(node[1], node[1]) != node[1]:
                node[1:] = renamed[node[1]], node[-1]

    def _new_name(self, path: Path) -> str:
        name = tree.dotted(path)
        if name in self._taken or not name:  # The keys 1 and "1" read alike.
            name = f"{name}#{len(self._taken)}"
            while name in self._taken:
                name += "#"
        if len(name) > limits.MAX_NAME_LENGTH:
            raise UnstorableError(
                f"Cannot store {name[:80]}...: its name is over {limits.MAX_NAME_LENGTH} "
                "characters long. Use shorter keys."
            )
        if len(self._taken) == limits.MAX_TENSORS:
            raise refuse(path, f"past the limit of {limits.MAX_TENSORS:,} tensors", "Stack some.")
        self._taken.add(name)
        return name

    def _flatten_outermost(self, value: Any, path: Path) -> Node:
        """Only an object that is in no other's `state_dict` is there to be loaded on resuming."""
        if not is_stateful(value):
            return self._flatten_other(value, path)
        self._objects.append(value)
        offers = (adapter.state_of(value, path) for adapter in self._adapters.values())
        state = next((offer for offer in offers if offer is not None), None)
        state = value.state_dict() if state is None else state
        versions = self.flatten(getattr(state, "_metadata", None), path)
        return [OBJECT, type(value).__name__, self.flatten(state, path), versions]

    def _flatten_other(self, value: Any, path: Path) -> Node:
        for adapter in self._adapters.values():
            if node := adapter.flatten(value, path, self):
                return node
        what = f"a {type(value).__module__}.{type(value).__qualname__}"
        if not self._allow_pickle:
            raise refuse(
                path,
                what,
                "Use tensors, arrays, numbers, text, lists and dicts, or an entry with "
                "state_dict() and load_state_dict(), or pass allow_pickle=True.",
            )
        try:
            pickled = pickle.dumps(value, protocol=5)
            pickle.loads(pickled)  # Better to fail now than on the day it is needed.
        except Exception as error:
            raise refuse(path, f"{what} that pickle fails on ({error})", "Leave it out.") from error
        return [PICKLE, self.add(NUMPY, np.frombuffer(pickled, np.uint8), path, "uint8")]
