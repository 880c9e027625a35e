"""Turning a live state into a tree, and the list of tensors to copy. Nothing is copied here."""

import math
import pickle
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from wdcp.errors import UnstorableError, UsageError
from wdcp.format import limits, tree
from wdcp.format.part import Piece
from wdcp.format.records import Hasher
from wdcp.format.tree import INSTANCE, OBJECT, PICKLE, Node, Path
from wdcp.training import instances
from wdcp.training.adapters import active_adapters
from wdcp.training.adapters.base import LayoutAdapter, Shard, Source, is_instance, unstorable
from wdcp.training.data.random_state import global_states
from wdcp.training.distributed import sharding
from wdcp.training.instances import Instance

RANDOM_NAME = "wdcp.random"

# A save looks up each piece in many dicts that the previous save filled. That is faster with the
# same object than with an equal one.
_shared_piece = lru_cache(maxsize=1 << 14)(Piece)


def is_stateful(value: object) -> bool:
    """Return whether a value is an object with `state_dict` and `load_state_dict`."""
    return (
        not isinstance(value, type)
        and callable(getattr(value, "state_dict", None))
        and callable(getattr(value, "load_state_dict", None))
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
    `members` are the ranks that are saving. `random` replaces this process's random states.
    """

    def __init__(
        self,
        state: Mapping[str, Any],
        *,
        allow_pickle: bool = False,
        members: Sequence[int] = (0,),
        random: Mapping[str, Any] | None = None,
    ) -> None:
        check_state(state)
        self.sources: dict[str, Source] = {}
        # The objects that have a `state_dict`, by id, and those for which it is empty.
        self.objects: dict[int, Any] = {}
        self.empty_objects: list[tuple[Path, Any]] = []
        # For each source that is part of a frozen tensor subclass, that tensor.
        self.owners: dict[str, Any] = {}
        self._allow_pickle, self._adapters = allow_pickle, active_adapters()
        self._names: set[str] = set()
        self._by_identity: dict[Hashable, str] = {}
        self._by_id: dict[int, str] = {}
        self._tensor_nodes: list[Node] = []
        self._replicated: list[tuple[str, LayoutAdapter, Any]] = []
        self._presumed: dict[str, tuple[LayoutAdapter, Shard]] = {}
        self._members = members

        values = tree.flatten(dict(state), (), self._flatten_outermost)
        # Read the random states last, because a `state_dict` may draw numbers.
        states = self.flatten(global_states() if random is None else random, (RANDOM_NAME,))
        self.tree: Node = ["dict", tree.STATE, values, tree.RANDOM, states]
        self.optimizer_specs = [
            spec
            for value in self.objects.values()
            for adapter in self._adapters.values()
            for spec in adapter.optimizers.specs(value, self)
        ]
        for adapter in self._adapters.values():
            if adapter.layout:
                self._note_broadcast_buffers(adapter.layout)
                self._find_shards(adapter.layout)

    def replica_digests(self) -> dict[str, bytes]:
        """Hash each replicated tensor. This reads all of it, though a save copies only a slice."""
        return {name: layout.digest(local) for name, layout, local in self._replicated}

    def fingerprints(self) -> list[bytes] | None:
        """Hash the name, type and bits of each tensor that other ranks are presumed to hold too.

        Return None if there is none, unless the optimizers have yet to create their state.
        """
        specs = self.optimizer_specs
        is_too_early = self._replicated and specs and not any(spec.state for spec in specs)
        if not (self._presumed or is_too_early):
            return None
        found = []
        for name, (layout, shard) in self._presumed.items():
            stored = sharding.stored_name(name, shard, self._members)
            what = repr((stored, self.sources[name].piece.dtype, shard.box))
            found.append(Hasher(what.encode() + layout.digest(shard.local)).digest())
        return found

    def share_equal(self, holders: Sequence[int]) -> None:
        """Divide the tensors whose fingerprint all replicas have. Each rank keeps the rest."""
        counted = zip(self._presumed.items(), holders, strict=True)
        self._keep_own_slices(
            {name: shard for (name, (_, shard)), count in counted if count == shard.replicas}
        )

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
        if not identity:
            if math.prod(filter(None, value.shape)) >> 56:  # Readers take this for damage.
                raise unstorable(path, "empty, but with sides too long to store", "Reshape it.")
        elif (first := self._by_identity.setdefault(identity, name)) != name:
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

    def _flatten_outermost(self, value: Any, path: Path) -> Node:
        """Flatten a value that is in no object's `state_dict`."""
        if is_stateful(value):
            return self._flatten_object(value, path)
        return self._flatten_data(value, path, self._flatten_outermost)

    def _flatten_other(self, value: Any, path: Path) -> Node:
        """Flatten a value within an object's `state_dict`."""
        # The owner may make such an object late, and then only pickle can bring it back.
        if is_stateful(value) and not self._allow_pickle:
            return self._flatten_object(value, path)
        return self._flatten_data(value, path, self._flatten_other)

    def _flatten_object(self, value: Any, path: Path) -> Node:
        self.objects[id(value)] = value
        state = state_of(value, path)
        if state is None or (isinstance(state, dict) and not state):
            self.empty_objects.append((path, value))
        versions = self.flatten(getattr(state, "_metadata", None), path)
        if state is value:  # A dict subclass may return itself.
            state = instances.take_apart(value) or value
        return [OBJECT, type(value).__name__, self.flatten(state, path), versions]

    def _flatten_data(self, value: Any, path: Path, other: tree.FlattenOther) -> Node:
        """Flatten a value that is not plain Python: by an adapter, by its parts, or by pickle."""
        for adapter in self._adapters.values():
            if node := adapter.tensors.flatten(value, path, self):
                return node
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
                return [PICKLE, self.add("numpy", np.frombuffer(pickled, np.uint8), path, "uint8")]
        if not parts:
            raise unstorable(
                path,
                what,
                "Use tensors, arrays, plain values and dataclasses, or an object with "
                "state_dict() and load_state_dict(), or pass allow_pickle=True.",
            )
        nodes = (tree.flatten(part, path, other) for part in (parts.content, parts.attributes))
        return [INSTANCE, parts.name, *nodes]

    def _tensor_node(self, *names: str) -> Node:
        node = [tree.TENSOR, *names]
        self._tensor_nodes.append(node)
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

    def _note_broadcast_buffers(self, layout: LayoutAdapter) -> None:
        if names := [
            *filter(None, map(self.name_of, layout.broadcast_buffers([*self.objects.values()])))
        ]:
            self.tree += tree.LEADING, ["list", *([tree.TENSOR, name] for name in names)]

    def _find_shards(self, layout: LayoutAdapter) -> None:
        """Divide the tensors that other ranks are known to hold too, and note the presumed ones."""
        tensors = {name: source.value for name, source in self.sources.items()}
        found = layout.shards([*self.objects.values()], tensors)
        shards = {name: shard for value, shard in found if (name := self.name_of(value))}
        everyone, known = set(self._members), {}
        for name, shard in shards.items():
            source = self.sources[name]
            if not sharding.is_shared(source, shard, everyone):
                self.sources[name] = source._replace(value=shard.local)
            elif isinstance(shard, sharding.PresumedShard):
                self._presumed[name] = layout, shard
            else:
                known[name] = shard
                if shard.replicas > 1 and all(shard.box.shape):
                    stored = sharding.stored_name(name, shard, self._members)
                    where = f" at {list(shard.box.offset)}" if any(shard.box.offset) else ""
                    self._replicated.append((stored + where, layout, shard.local))
        self._keep_own_slices(known)

    def _keep_own_slices(self, shards: Mapping[str, Shard]) -> None:
        """Replace each of these tensors with the slice that this rank stores."""
        if not shards:
            return
        # A weight and its moments share a key, so that they are sliced alike and can be bundled.
        keys = {name: spec.names[0] for spec in self.optimizer_specs for name in spec.names}
        renamed = {}
        for name, shard in shards.items():
            source = self.sources[name]
            stored = renamed[name] = sharding.stored_name(name, shard, self._members)
            if own := sharding.own_slice(source, shard, stored, keys.get(name, name)):
                self.sources[name] = own
            else:
                del self.sources[name]
        for node in self._tensor_nodes:
            if renamed.get(node[1], node[1]) != node[1]:
                node[1:] = renamed[node[1]], node[-1]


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
