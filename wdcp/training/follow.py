"""`follow`, which yields a run's state as it advances, or loads it into live objects."""

import weakref
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from typing import Any

import numpy as np
from msgspec import structs

from wdcp.codec.workers import Workers
from wdcp.errors import UsageError
from wdcp.format import tree
from wdcp.format.catalog import Checkpoint
from wdcp.format.dtypes import Words, words_per_element
from wdcp.format.part import Box, FlatRange, Piece
from wdcp.history.info import CheckpointInfo
from wdcp.reader import casting
from wdcp.reader.checkpoint import CheckpointReader, Progress, Wanted
from wdcp.reader.following.loop import updates
from wdcp.reader.following.source import Request, Update
from wdcp.reader.resharding import box_of, piece_for
from wdcp.repository.client import DEFAULT_TIMEOUT
from wdcp.repository.url import Location, StorageOptions
from wdcp.training.adapters import contents_of, tree_adapters
from wdcp.training.adapters.base import is_instance
from wdcp.training.distributed.declarations import Replicated, bare
from wdcp.training.load import read_state
from wdcp.training.options import as_names, as_step
from wdcp.training.restore.devices import is_tensor
from wdcp.training.restore.selection import Filter, fitted_tree
from wdcp.training.save.flatten import check_state, is_stateful, state_of


def follow(
    url: Location,
    *,
    only: str | Iterable[str] | None = None,
    dtype: Any = None,
    into: Mapping[str, Any] | None = None,
    rank: int = 0,
    allow_pickle: bool = False,
    storage_options: StorageOptions = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> Generator[tuple[CheckpointInfo, Mapping[str, Any]], None, None]:
    """Yield `(record, state)` for the newest checkpoint, and again whenever another is the newest.

    This waits for a run that has not begun, skips the steps that the caller was too slow for, goes
    back after a rollback, and ends when the run is finished. A state is valid until the next is
    asked for. Floats are cast to `dtype`. With `into`, its live objects are updated in place, each
    tensor in its own dtype, and it is the state. The other options are as for `load`, but
    `timeout` ends only the wait for a store or server that has never answered.
    """
    if into is not None:
        check_state(into)
    wanted = Filter(()) if only is None else Filter(as_names(only), only=True)
    names = tuple(into or ()) if only is None else tuple(wanted.patterns)
    if not all(isinstance(name, str) for name in names):
        raise UsageError(f"only must be dotted names or patterns, not {only!r}.")
    if not names and (only is not None or into is not None):
        raise UsageError("Nothing is selected. Name an entry in `only` or `into`, such as 'model'.")
    if dtype is None and into is not None:
        dtype = _common_dtype(into, names)
    request = Request(names, dtype, as_step(rank, "rank"))

    def states() -> Generator[tuple[CheckpointInfo, Mapping[str, Any]], None, None]:
        followed = updates(url, request, storage_options=storage_options, timeout=timeout)
        with closing(followed), Workers() as workers:
            for update in followed:
                saved = _Decoded(update, into or {})
                yield update.record, read_state(workers, wanted, into, allow_pickle, saved)

    items = states()
    weakref.finalize(items, _close_at_exit, weakref.ref(items))
    return items


def _close_at_exit(follower: "weakref.ref[Generator[Any, None, None]]") -> None:
    """Close a follower that is still open. Python would do so later, when gRPC is already gone."""
    if items := follower():
        with suppress(ValueError):  # A daemon thread is waiting in it.
            items.close()


class _Decoded(CheckpointReader):
    """Presents an update as a checkpoint, so that it is loaded in the same way as one."""

    def __init__(self, update: Update, into: Mapping[str, Any]) -> None:
        self.checkpoint = Checkpoint(update.record.id, update.record.step, 0, (update.cursor,))
        self.rank, self.parameters, self.state = 0, None, tree.entries(update.state)
        self._arrays = update.arrays
        live, names = dict(_leaves(into, ())), list(tree.tensors(fitted_tree(self, into)))
        # The live tensor that each stored one is copied into.
        self._targets = {
            stored: live[name]
            for name, stored in names
            if _is_array(live.get(name)) and tuple(live[name].shape) == self.tensor(stored).shape
        }
        # A parameter is loaded by copying. Anything else may keep the array that it is given.
        self._lent = self._targets.keys() - {
            stored
            for name, stored in names
            if not is_instance(live.get(name), "torch.nn", "Parameter")
        }
        self._quantized = casting.quantized_parts(update.state)

    def tensor(self, name: str) -> Piece:
        return self._arrays[name][0]

    def arrays(
        self, wanted: Wanted, workers: Workers, progress: Progress | None = None
    ) -> dict[str, tuple[Piece, Words]]:
        return dict(zip(wanted, workers.map(self._array, wanted.items()), strict=True))

    def _array(self, wanted: tuple[str, Box | FlatRange | None]) -> tuple[Piece, Words]:
        name, part = wanted
        piece, words = self._arrays[name]
        if part is not None:
            piece = piece_for(piece, part)
            words = _cut(piece, words)
        dtype = _dtype_of(self._targets[name]) if name in self._targets else piece.dtype
        castable = piece.dtype in casting.FLOATS and name not in self._quantized
        if dtype != piece.dtype and castable and dtype in casting.FLOATS:
            return structs.replace(piece, dtype=dtype), casting.cast(words, piece.dtype, dtype)[0]
        # Later steps are decoded from these words, so the caller must not be able to change them.
        return piece, words if name in self._lent else words.copy()


def _cut(piece: Piece, whole: Words) -> Words:
    """Return the words of a piece, given those of its whole tensor."""
    box = box_of(piece)
    return whole.reshape(*piece.shape, words_per_element(piece.dtype))[*box.slices(), :].ravel()


def _common_dtype(into: Mapping[str, Any], names: Iterable[str]) -> str | None:
    """Return the 16-bit dtype that all selected floats end up in, if any. It takes fewer bytes."""
    leaves = [value for _, value in _leaves(into, ())]
    floats = {_dtype_of(value) for value in leaves if _is_array(value)} & {*casting.FLOATS}
    is_known = all(name.partition(".")[0] in into for name in names) and all(
        _is_array(value) or isinstance(value, int | float | str) for value in leaves
    )
    return floats.pop() if is_known and floats in ({"bfloat16"}, {"float16"}) else None


def _leaves(value: Any, path: tree.Path) -> Iterator[tuple[str, Any]]:
    """Yield what is within modules, pytrees and plain containers, with its dotted name."""
    while isinstance(value, Replicated):
        value = value.value
    if is_instance(value, "torch.nn", "Module"):
        value = state_of(value, path)
    value = value if is_stateful(value) else contents_of(value)
    if isinstance(value, Mapping | list | tuple) and not is_stateful(value):
        for key, child in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(child, (*path, key))
    else:
        yield tree.dotted(path), value


def _is_array(value: object) -> bool:
    """Return whether a value is a tensor or an array, or declares one as a shard."""
    if is_tensor(value := bare(value)) or isinstance(value, np.ndarray):
        return True
    return any(trees.is_array(value) for trees in tree_adapters())


def _dtype_of(array: Any) -> str:
    return str(bare(array).dtype).removeprefix("torch.")
