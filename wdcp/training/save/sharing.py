"""Cutting a flattened state down to what this rank stores, going by its declarations."""

from collections.abc import Mapping, Sequence

from wdcp.format import tree
from wdcp.format.part import Box, Piece
from wdcp.format.records import Hasher
from wdcp.training.adapters import active_adapters
from wdcp.training.adapters.base import OptimizerSpec
from wdcp.training.distributed import sharding
from wdcp.training.distributed.declarations import Blocks, Layout, Replicated, Sharded, with_value
from wdcp.training.distributed.sharding import Evidence, Shard
from wdcp.training.save.flatten import Flattener


class Sharing:
    """The tensors of one save that other ranks hold too.

    `members` are the ranks that are saving, and `rank` is this one. Replicas of the state of an
    unknown optimizer are only presumed: they are divided at the saves that find them all equal.
    """

    def __init__(self, flat: Flattener, members: Sequence[int], rank: int) -> None:
        self._flat, self._job = flat, frozenset(members)
        self._known: dict[str, list[Shard]] = {}
        self._presumed: dict[str, Shard] = {}
        self._covers: dict[str, tuple[Piece, list[Box]]] = {}
        self._sources = dict(flat.sources)
        declared, presumed = _with_optimizer_state(_without_buffers(_declared(flat), flat), flat)
        for name, declaration in declared.items():
            source = flat.sources[name]
            blocks = declaration if isinstance(declaration, Blocks) else [declaration]
            shards = [sharding.resolve(name, one, source.value, self._job, rank) for one in blocks]
            shard = shards[0]
            if sharding.is_shared(name, shards, self._job):
                if name in presumed and shard.replicas > 1:
                    self._presumed[name] = shard
                else:
                    self._known[name] = shards
            elif isinstance(declaration, Sharded):
                piece = Piece(name, source.piece.dtype, shard.shape)
                flat.sources[name] = source._replace(
                    piece=piece, value=shard.local.reshape(shard.shape)
                )

    def fingerprints(self) -> list[bytes] | None:
        """Hash the name, type and bits of each tensor that other ranks are presumed to hold too.

        Return None if there is none, unless the optimizers have yet to create their state.
        """
        specs = self._flat.optimizer_specs
        is_too_early = specs and not any(spec.state for spec in specs) and self._replicated()
        if not (self._presumed or is_too_early):
            return None
        found = []
        for name, shard in self._presumed.items():
            source = self._sources[name]
            what = repr((self._stored(name, shard), source.piece.dtype, shard.part))
            found.append(Hasher(what.encode() + source.adapter.digest(shard.local)).digest())
        return found

    def divide(self, holders: Sequence[int]) -> None:
        """Replace each shared tensor in the flattened state with the slices that this rank stores.

        `holders` counts the ranks that have each fingerprint.
        """
        counted = zip(self._presumed.items(), holders, strict=True)
        shards = self._known | {
            name: [one] for (name, one), count in counted if count == one.replicas
        }
        if not shards:
            return
        flat = self._flat
        # A weight and its moments share a key, so that they are sliced alike and can be bundled.
        keys = {name: spec.names[0] for spec in flat.optimizer_specs for name in spec.names}
        stored = {name: self._stored(name, held[0]) for name, held in shards.items()}
        for name, held in shards.items():
            source, key = flat.sources[name], keys.get(name, name)
            slices = [one for shard in held for one in sharding.own_slices(shard, key)]
            whole = Piece(stored[name], source.piece.dtype, held[0].shape)
            self._covers[whole.name] = whole, [box for box, _ in slices]
            for number, (box, values) in enumerate(slices):
                piece = Piece(whole.name, whole.dtype, whole.shape, box)
                flat.sources[_slice_key(name, number)] = source._replace(piece=piece, value=values)
            if not slices:
                del flat.sources[name]
        flat.optimizer_specs += [one for spec in flat.optimizer_specs for one in self._more(spec)]
        for node in flat.tensor_nodes:
            if stored.get(node[1], node[1]) != node[1]:
                node[1:] = stored[node[1]], node[-1]

    def evidence(self) -> Evidence:
        """Describe the layout. This reads all of each replica, though a save copies a slice."""
        digests = {}
        for name, shard in self._replicated():
            where = f" at {list(shard.part.offset)}" if any(shard.part.offset) else ""
            digest = self._sources[name].adapter.digest(shard.local)
            digests[self._stored(name, shard) + where] = digest
        covers = {name: sharding.cover_of(*held) for name, held in self._covers.items()}
        return Evidence(digests, covers)

    def _replicated(self) -> list[tuple[str, Shard]]:
        known = ((name, one) for name, held in self._known.items() for one in held)
        return [(name, one) for name, one in known if one.replicas > 1 and all(one.local.shape)]

    def _stored(self, name: str, shard: Shard) -> str:
        return sharding.stored_name(name, shard, self._job)

    def _more(self, spec: OptimizerSpec) -> list[OptimizerSpec]:
        """Return a spec for each slice of a weight after its first."""
        found: list[OptimizerSpec] = []
        while (
            spec.weight and _slice_key(spec.weight, number := len(found) + 1) in self._flat.sources
        ):
            state = {key: _slice_key(name, number) for key, name in spec.state.items()}
            found.append(spec._replace(weight=_slice_key(spec.weight, number), state=state))
        return found


def _slice_key(name: str, number: int) -> str:
    """Return the key in `sources` of one of the boxes that a rank stores of a tensor."""
    return f"{name}\0{number}" if number else name


def _declared(flat: Flattener) -> dict[str, Layout]:
    """Return the state's own declarations, and those that its libraries make, as for DDP."""
    declared = dict[str, Layout](flat.declared)
    objects, tensors = [*flat.objects.values()], {n: one.value for n, one in flat.sources.items()}
    for layout in filter(None, (adapter.layout for adapter in active_adapters().values())):
        for tensor, declaration in layout.declarations(objects, tensors):
            # A shard within a module that is called replicated is still a shard.
            if (name := flat.name_of(tensor)) and not isinstance(declared.get(name), Sharded):
                declared[name] = declaration
    for spec in flat.optimizer_specs if declared else ():
        # Each rank keeps the counter, which it reads to predict the step.
        if spec.counter and isinstance(declared.get(spec.counter), Replicated):
            del declared[spec.counter]
    return declared


def _without_buffers(declared: dict[str, Layout], flat: Flattener) -> dict[str, Layout]:
    """Leave out replicated buffers, and list them in the tree. They are equal only now and then.

    Each rank keeps its own, and after a change of world size all get rank 0's.
    """
    layouts = (adapter.layout for adapter in active_adapters().values() if declared)
    buffers = (one for each in layouts if each for one in each.buffers([*flat.objects.values()]))
    names = dict.fromkeys(filter(None, map(flat.name_of, buffers)))
    if leading := [name for name in names if isinstance(declared.get(name), Replicated)]:
        flat.tree += tree.LEADING, ["list", *([tree.TENSOR, name] for name in leading)]
    for name in leading:
        del declared[name]
    return declared


def _with_optimizer_state(
    declared: Mapping[str, Layout], flat: Flattener
) -> tuple[dict[str, Layout], set[str]]:
    """Declare each weight's optimizer state like the weight. Return the presumed names too.

    Replicas get equal gradients, but only a library's own optimizers are known to do the same
    with them on every rank.
    """
    found, presumed = dict(declared), set()
    for spec in flat.optimizer_specs if declared else ():
        if not spec.weight or not (weight := declared.get(spec.weight)):
            continue
        shape = flat.sources[spec.weight].piece.shape
        for name in (name for name in spec.state.values() if name not in found):
            state = flat.sources[name]
            is_alike = state.piece.shape == shape
            if isinstance(weight, Replicated) and (is_alike or not spec.builtin):
                found[name] = weight
            elif isinstance(weight, Sharded) and is_alike and weight.local.shape == shape:
                found[name] = with_value(weight, state.value)
            if not spec.builtin:
                presumed.add(name)
    return found, presumed
