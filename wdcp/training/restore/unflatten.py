"""Turning a checkpoint's tree and arrays back into Python values."""

import logging
import pickle
from collections import ChainMap, OrderedDict
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, partial
from importlib import import_module
from typing import Any

from wdcp.codec.workers import Workers
from wdcp.errors import UsageError, WdcpError
from wdcp.format import tree
from wdcp.format.dtypes import Words
from wdcp.format.part import Piece
from wdcp.reader.checkpoint import CheckpointReader
from wdcp.training import instances
from wdcp.training.adapters import LIBRARIES, active_adapters, adapter
from wdcp.training.adapters.base import Region, SavedObject
from wdcp.training.instances import Instance, children_of
from wdcp.training.restore.devices import Devices
from wdcp.training.restore.peers import Peers
from wdcp.training.restore.regions import find_regions
from wdcp.training.save.flatten import is_stateful

_JAX_ARRAYS = ("jax.array", "jax.key")

logger = logging.getLogger("wdcp")


def read_values(
    saved: CheckpointReader,
    nodes: Mapping[str, tree.Node],
    workers: Workers,
    *,
    allow_pickle: bool,
    into: Mapping[str, Any] | None = None,
    devices: Devices | None = None,
    peers: Peers | None = None,
) -> dict[str, Any]:
    """Decode some entries. With `into`, make them ready to load there, and sharded as it is.

    With `peers`, all ranks must make this call, and they share the reading.
    """
    live = into or {}
    stored = dict(pair for node in nodes.values() for pair in tree.tensors(node))
    found = find_regions(live, stored, lambda name: saved.tensor(stored[name]).shape)
    regions = {stored[name]: region for name, region in found.items()}
    wanted = {one: regions[one].part if one in regions else None for one in stored.values()}
    values = unflatten(
        ["list", *nodes.values()],
        peers.arrays(saved, wanted, workers) if peers else saved.arrays(wanted, workers),
        allow_pickle=allow_pickle,
        regions=None if into is None else regions,
        live=live,
        devices=devices,
    )
    return dict(zip(nodes, values, strict=True))


def unflatten(
    node: tree.Node,
    arrays: Mapping[str, tuple[Piece, Words]],
    *,
    allow_pickle: bool,
    regions: Mapping[str, Region] | None = None,
    live: object = None,
    devices: Devices | None = None,
) -> Any:
    """Build the value that a node describes, from its decoded arrays.

    Give `regions` and `live` if the value is to be loaded into a live state. Those tensors then
    become shards, and whatever came from a `state_dict` is wrapped in a `SavedObject`.
    Tensors are built on the CPU, and `devices` is told which of them were saved from elsewhere.
    """
    tied: dict[tuple[str, str], Any] = {}

    live_classes = cache(partial(_classes_within, live))

    @cache
    def class_named(name: str) -> type | None:
        if allow_pickle:  # The user trusts the run, and pickle would have imported it too.
            with suppress(ImportError, ValueError):
                import_module(name.partition(":")[0])
        return instances.find_class(name, live_classes())

    @cache
    def warn_of_stand_in(name: str, why: str) -> None:
        if regions is not None:
            logger.warning("What was saved as a %s comes back as plain data: %s.", name, why)

    def build_other(tag: str, children: list[Any]) -> Any:
        if tag == tree.TENSOR:
            return arrays[children[0]]
        if tag == tree.OBJECT:
            kind, state, versions = children
            if versions is not None and isinstance(state, OrderedDict):
                state._metadata = versions  # type: ignore[attr-defined]
            is_bare = regions is None or kind == tree.UNKNOWN_CLASS
            return state if is_bare else SavedObject(kind, state)
        if tag == tree.INSTANCE:
            saved = Instance(*children)
            try:
                return instances.rebuild(saved, class_named(saved.name))
            except (TypeError, ValueError) as error:
                warn_of_stand_in(saved.name, str(error))
                return saved.plain
        if tag == tree.PICKLE:
            return _unpickle(*children[0], allowed=allow_pickle)
        if (library := tag.partition(".")[0]) not in LIBRARIES:
            raise tree.unknown_tag(tag)
        if tag in _JAX_ARRAYS and (regions is None or library not in active_adapters()):
            return children[0]  # A NumPy array needs neither JAX nor room on a device.
        if tag == "torch.subclass":
            children[0] = class_named(children[0])
        value = adapter(library).tensors.build(tag, children)
        if tag == "torch.generator" and isinstance(value, dict):
            warn_of_stand_in("Generator", f"this machine has no {children[0]}")
        if tag not in ("torch.tensor", "numpy.array"):
            return value
        name = children[0][0].name
        if regions and name in regions:
            value = regions[name].wrap(value)
        value = tied.setdefault((tag, name), value)  # Tied tensors come back as one object.
        if devices and len(children) > 1:
            devices.record(value, children[1])
        return value

    return tree.build(node, build_other)


def _classes_within(live: object) -> set[type]:
    """Return the classes of a live state's values, and of the attributes of its objects."""
    found, waiting = {}, [live]
    while waiting:
        if id(value := waiting.pop()) not in found:
            found[id(value)] = value
            waiting += (
                vars(value).values() if is_stateful(value) and hasattr(value, "__dict__") else ()
            )
            waiting += value.values() if isinstance(value, ChainMap) else children_of(value)
    return set(map(type, found.values()))


def _unpickle(piece: Piece, words: Words, *, allowed: bool) -> Any:
    if not allowed:
        raise UsageError(
            f"{piece.name} was saved with pickle, and loading that can run any code. If you "
            "trust this run, pass allow_pickle=True (to `wdcp restore`, --allow-pickle)."
        )
    try:
        return pickle.loads(words.data)
    except Exception as error:
        raise WdcpError(
            f"Cannot unpickle {piece.name} ({error}). Make its class importable, or leave "
            "that entry out."
        ) from error
