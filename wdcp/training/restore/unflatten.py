"""From a checkpoint's tree and arrays back to Python values."""

import pickle
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from wdcp.errors import UsageError, WdcpError
from wdcp.format import tree
from wdcp.format.dtypes import Words
from wdcp.format.part import Piece
from wdcp.training.adapters import adapter
from wdcp.training.adapters.base import Region, SavedObject


class Builder:
    """With `mark_objects`, what came from a `state_dict` is wrapped in a `SavedObject`."""

    def __init__(
        self,
        arrays: Mapping[str, tuple[Piece, Words]],
        regions: Mapping[str, Region],
        *,
        allow_pickle: bool,
        mark_objects: bool,
    ) -> None:
        self._arrays, self._regions = arrays, regions
        self._allow_pickle, self._mark_objects = allow_pickle, mark_objects
        self._shared: dict[tuple[str, str], Any] = {}

    def build(self, node: tree.Node) -> Any:
        return tree.build(node, self._build_other)

    def _build_other(self, tag: str, children: list[Any]) -> Any:
        if tag == tree.TENSOR:
            return self._arrays[children[0]]
        if tag == tree.OBJECT:
            kind, state, versions = children
            if versions is not None and isinstance(state, OrderedDict):
                state._metadata = versions  # type: ignore[attr-defined]
            return SavedObject(kind, state) if self._mark_objects else state
        if tag == tree.PICKLE:
            return self._unpickle(*children[0])
        library = tag.partition(".")[0]
        if library not in ("torch", "numpy"):
            raise tree.unknown_tag(tag)
        value = adapter(library).build(tag, children)
        if tag in ("torch.tensor", "numpy.array"):  # Tied tensors come back as one object.
            name = children[0][0].name
            value = self._regions[name].wrap(value) if name in self._regions else value
            return self._shared.setdefault((tag, name), value)
        return value

    def _unpickle(self, piece: Piece, words: Words) -> Any:
        if not self._allow_pickle:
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
