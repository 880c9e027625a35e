"""Turning a live state into a tree, and the list of tensors to copy. Nothing is copied here."""

import math
import pickle
from collections import defaultdict
from collections.abc import Hashable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from wdcp.errors import UnstorableError, UsageError
from wdcp.format import large, limits, patterns, tree
from wdcp.format.part import Piece
from wdcp.format.tree import INSTANCE, OBJECT, PICKLE, Node, Path
from wdcp.training import instances
from wdcp.training.adapters import active_adapters
from wdcp.training.adapters.base import Source, is_instance, unstorable
from wdcp.training.adapters.stacks import View, view_of
from wdcp.training.data.random_state import global_states
from wdcp.training.distributed.declarations import Declaration, Replicated, Sharded, Spread
from wdcp.training.instances import Instance

RANDOM_NAME = "wdcp.random"
_DENSE = ("torch.tensor", "numpy.array")

# A save looks up each piece in many dicts that the previous save filled. That is faster with the
# same object than with an equal one.
_shared_piece = lru_cache(maxsize=1 << 14)(Piece)


def is_stateful(value: object) -> bool:
    """Return whether a value is a view, or an object with `state_dict` and `load_state_dict`."""
    return isinstance(value, View) or (
        not isinstance(value, type)
        and callable(getattr(value, "state_dict", None))
        and callable(getattr(value, "load_state_dict", None))
        and not is_instance(value, "flax.nnx", "Rngs")  # It has a stream under any name.
    )


def state_of(value: Any, path: Path) -> Any:
    """Return an object's `state_dict`, or what its library's adapter has in place of that."""
    offers = (adapter.objects.state_of(value, path) for adapter in active_adapters().values())
    state = next((offer for offer in offers if offer is not None), None)
    return value.state_dict() if state is None else state


def check_state(state: object) -> None:
    if not isinstance(state, Mapping):
        raise UsageError(
            f"The state must be a dict such as {{'model': model}}, not a {type(state).__name__}."
        )
    for name in state:
        if type(name) is not str or name == RANDOM_NAME or tree.dotted((name,)) != name:
            raise UsageError(f"The state's names must be plain text, and not {name!r}.")


class Flattener:
    """Walks a live state once, when it is made, and holds what it found.

    `tree` describes the state, with each tensor as a name. `sources` maps those names to the
    tensors that this rank stores, and `optimizer_specs` says which of them move together.
    `declared` says how some of them lie across ranks, for `Sharing` to act on.
    `random` replaces this process's random states.
    """

    def __init__(
        self,
        state: Mapping[str, Any],
        *,
        allow_pickle: bool = False,
        random: Mapping[str, Any] | None = None,
    ) -> None:
        check_state(state)
        self.sources: dict[str, Source] = {}
        # The objects that have a `state_dict`, or their views, by id, and those with an empty one.
        self.objects: dict[int, Any] = {}
        self.empty_objects: list[tuple[Path, Any]] = []
        # For each source that is part of a frozen tensor subclass, that tensor.
        self.owners: dict[str, Any] = {}
        self.declared: dict[str, Declaration] = {}
        self.tensor_nodes: list[Node] = []
        self._allow_pickle, self._adapters = allow_pickle, active_adapters()
        self._names: set[str] = set()
        self._by_identity: dict[Hashable, str] = {}
        self._by_id: dict[int, str] = {}
        # The declaration whose tensor is being flattened, and the name of each that has been.
        self._sharded: Sharded | None = None
        self._by_declaration: dict[Sharded, str] = {}

        values = tree.flatten(dict(state), (), self._flatten_outermost)
        values = large.move_out(values, (), self._add_bytes)
        # Read the random states last, because a `state_dict` may draw numbers.
        states = self.flatten(global_states() if random is None else random, (RANDOM_NAME,))
        self.tree: Node = ["dict", tree.STATE, values, tree.RANDOM, states]
        self.optimizer_specs = [
            spec for adapter in self._adapters.values() for spec in adapter.optimizers.specs(self)
        ]

    def flatten(self, value: Any, path: Path) -> Node:
        """Return the node for a value within the state."""
        return tree.flatten(value, path, self._flatten_other)

    def add(
        self,
        library: str,
        value: Any,
        path: Path,
        dtype: str,
        *,
        frozen: bool = False,
        trainable: bool = False,
    ) -> Node:
        """Return the node for a tensor, and list it for copying unless it is tied to another."""
        adapter = self._adapters[library].tensors
        name, identity = self._new_name(path), adapter.identity(value)
        if not identity and math.prod(filter(None, value.shape)) >> 56:  # It would read as damage.
            raise unstorable(path, "empty, but with sides too long to store", "Reshape it.")
        if (first := self._first_name(identity, name)) != name:
            return self._tensor_node(first, name)
        piece = _shared_piece(name, dtype, tuple(value.shape))
        if len(piece.shape) > limits.MAX_DIMENSIONS:
            raise unstorable(path, f"of over {limits.MAX_DIMENSIONS} dimensions", "Reshape it.")
        # Holding the value also keeps its address and id from being reused.
        self.sources[name] = Source(piece, value, adapter, frozen, trainable, value)
        self._by_id[id(value)] = name
        return self._tensor_node(name)

    def name_of(self, value: object) -> str | None:
        """Return the name under which this very tensor, or one tied to it, is being stored."""
        if name := self._by_id.get(id(value)):
            return name
        identities = (adapter.tensors.identity(value) for adapter in self._adapters.values())
        return self._by_identity.get(next(filter(None, identities), None))

    def _add_bytes(self, array: Any, path: Path) -> Node:
        return self.add("numpy", array, path, "uint8")

    def _first_name(self, identity: Hashable | None, name: str) -> str:
        """Return the name of the first tensor that this one is tied to, which may be its own."""
        first = self._by_identity.setdefault(identity, name) if identity else name
        if self._sharded:
            # All ranks must find the same ties, and a shard may have no memory on some of them.
            first = self._by_declaration.setdefault(self._sharded, name)
            self.declared[first] = self._sharded
        elif isinstance(self.declared.get(first), Sharded):
            return name
        return first

    def _flatten_outermost(self, value: Any, path: Path) -> Node:
        """Flatten a value that is in no object's `state_dict`."""
        if is_stateful(value):
            return self._flatten_object(value, path)
        return self._flatten_data(value, path, self._flatten_outermost)

    def _flatten_other(self, value: Any, path: Path) -> Node:
        """Flatten a value within an object's `state_dict`."""
        # The owner may make such an object late, and then only pickle can bring it back.
        if isinstance(value, View) or (is_stateful(value) and not self._allow_pickle):
            return self._flatten_object(value, path)
        return self._flatten_data(value, path, self._flatten_other)

    def _flatten_object(self, value: Any, path: Path) -> Node:
        view = view_of(value)
        self.objects[id(value)] = view or value
        state = state_of(view or value, path)
        if state is None or (isinstance(state, dict) and not state):
            self.empty_objects.append((path, value))
        versions = self.flatten(getattr(state, "_metadata", None), path)
        if state is value:  # A dict subclass may return itself.
            state = instances.take_apart(value) or value
        kind = view.kind if view else type(value).__name__
        return [OBJECT, kind, self.flatten(state, path), versions]

    def _flatten_data(self, value: Any, path: Path, other: tree.FlattenOther) -> Node:
        """Flatten a value that is not plain Python: by an adapter, by its parts, or by pickle."""
        for adapter in self._adapters.values():
            if node := adapter.tensors.flatten(value, path, self):
                return node
        if isinstance(value, Sharded):
            return self._flatten_sharded(value, path)
        if isinstance(value, Replicated):
            return self._flatten_replicated(value, path, other)
        if isinstance(value, Spread):
            name = f"{tree.dotted(path)}@{min(value.ranks or [0])}"
            return [tree.SPREAD, name, *tree.flatten(dict(value), path, other)[1:]]
        parts = value if type(value) is Instance else instances.take_apart(value)
        what = f"a {type(value).__module__}.{type(value).__qualname__}"
        if self._allow_pickle and (not parts or _needs_pickle(value)):
            try:
                pickled = pickle.dumps(value, protocol=5)
                pickle.loads(pickled)  # It is better to fail now than at the resume.
            except Exception as error:
                if not parts:
                    what += f" that pickle fails on ({error})"
                    raise unstorable(path, what, "Leave it out.") from error
            else:
                return [PICKLE, self._add_bytes(np.frombuffer(pickled, np.uint8), path)]
        if not parts:
            raise unstorable(
                path,
                what,
                "Use tensors, arrays, plain values and dataclasses, or an object with "
                "state_dict() and load_state_dict(), or pass allow_pickle=True.",
            )
        nodes = (tree.flatten(part, path, other) for part in (parts.content, parts.attributes))
        return [INSTANCE, parts.name, *nodes]

    def _flatten_sharded(self, declared: Sharded, path: Path) -> Node:
        self._sharded = declared
        node = self.flatten(declared.local, path)
        self._sharded = None
        # A DTensor's shape is the whole's, and it has a declaration of its own.
        if node[0] not in _DENSE or hasattr(declared.local, "placements"):
            what = f"a Sharded {type(declared.local).__name__}"
            raise unstorable(path, what, "Declare a plain, dense tensor or array of numbers.")
        return node

    def _flatten_replicated(
        self, declared: Replicated, path: Path, other: tree.FlattenOther
    ) -> Node:
        node = tree.flatten(declared.value, path, other)
        names = dict(tree.tensors(node))
        per_rank = [declared.per_rank] if isinstance(declared.per_rank, str) else declared.per_rank
        start, kept = len(tree.dotted(path)) + 1, set()
        for pattern in per_rank:
            kept |= {names[name] for name in names if patterns.matches(name[start:], pattern)}
        for stored in names.values():
            if stored not in kept:
                self.declared.setdefault(stored, declared)
        return node

    def _tensor_node(self, *names: str) -> Node:
        node = [tree.TENSOR, *names]
        self.tensor_nodes.append(node)
        return node

    def _new_name(self, path: Path) -> str:
        name = tree.dotted(path)
        if name in self._names or not name:  # The keys 1 and "1" give the same name.
            name = f"{name}#{len(self._names)}"
            while name in self._names:
                name += "#"
        if len(name) > limits.MAX_NAME_LENGTH:
            raise UnstorableError(
                f"Cannot store {name[:80]}...: its name is over {limits.MAX_NAME_LENGTH} "
                "characters long. Use shorter keys."
            )
        if len(self._names) == limits.MAX_TENSORS:
            what = f"past the limit of {limits.MAX_TENSORS:,} tensors"
            raise unstorable(path, what, "Stack some.")
        self._names.add(name)
        return name


def _needs_pickle(value: Any) -> bool:
    """Return whether pickle would bring back more of a data object than its parts do."""
    if is_instance(value, "omegaconf", "Container"):
        return False
    if hasattr(type(value), "__setstate__") or isinstance(value, defaultdict):
        return True
    # An object within it may be made late, and then cannot be loaded in place.
    return any(map(is_stateful, (value, *instances.descendants(value)))) or instances.is_tangled(
        value
    )
