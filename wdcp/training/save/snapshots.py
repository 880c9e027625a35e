"""Copying the live state into host buffers, which are reused from save to save."""

import re
import threading
import traceback
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from wdcp.codec.encoder import Parent
from wdcp.codec.snapshot import Snapshot
from wdcp.errors import OutOfMemoryError, UsageError, WdcpError
from wdcp.format.part import Piece
from wdcp.training.adapters.base import Buffer, Copier, Source, TensorAdapter
from wdcp.training.save.bundling import bundle
from wdcp.training.save.flatten import Flattener

Copy = tuple[Source, Buffer]

# Torch's allocators, the compressor and the start of a thread do not raise `MemoryError`.
_OUT_OF_MEMORY = re.compile(
    r"(can't|cannot) allocate memory|out of memory|not enough memory|bad_alloc|start new thread",
    re.IGNORECASE,
)


class SnapshotPool:
    """Two sets of buffers: the snapshot that is being saved, and the previous one.

    This class owns the rule that the previous snapshot is the parent of the next delta. `take`
    hands the parent out once and forgets its values, and only `set_parent`, after a commit,
    supplies new ones. So whatever fails in between, the next save is a base.

    After a resume, the `parent` that was decoded stands in for the previous snapshot. It is freed
    by the first save, before the second set of buffers is allocated.
    """

    def __init__(self, *, overlap: bool = False) -> None:
        self._overlap = overlap
        self.restart_from(Parent())

    def restart_from(self, parent: Parent) -> None:
        """Free the buffers, and make the next save follow a checkpoint that was resumed from."""
        self.parent = parent
        self._previous: dict[Piece, Buffer] = {}
        self._spare: dict[Piece, Buffer] = {}
        # The pieces that have been seen to change. An average of the weights is one of these,
        # although it needs no gradient and so looks frozen.
        self._moving = {piece for pieces in parent.arrays if pieces[1:] for piece in pieces}
        # Each frozen tensor, with its version when it was last read.
        self._frozen: dict[Piece, tuple[Any, Hashable | None]] = {}

    def take(
        self, flat: Flattener, *, trust_frozen: bool = False
    ) -> tuple[Snapshot, Parent, "DeferredCopy | None"]:
        """Copy the state. Return the snapshot, its parent, and any copying that is left for later.

        With `trust_frozen`, a frozen tensor is read only if its library reports a change.
        """
        parent, self.parent = self.parent, self.parent.without_values()
        stepped = {name for spec in flat.optimizer_specs if spec.hooked for name in spec.names}
        # A weight can need no gradient just now and still be training, as a GAN's do by turns.
        training = {spec.weight for spec in flat.optimizer_specs if spec.active}
        buffers, frozen, unchanged = {}, {}, set()
        now: list[Copy] = []
        later: list[Copy] = []
        for name, source in flat.sources.items():
            piece = source.piece
            is_frozen = source.frozen and piece not in self._moving and name not in training
            buffer = buffers[piece] = self._buffer_for(source, is_frozen)
            if is_frozen:
                frozen[piece] = source.origin, source.adapter.version(source.origin)
                holds_still = _is_same(frozen[piece], self._frozen.get(piece))
                if trust_frozen and holds_still:
                    unchanged.add(piece)
                    continue
            else:
                holds_still = name in stepped  # Until the next optimizer step.
            (later if self._overlap and holds_still else now).append((source, buffer))
        self._frozen = {}  # If the copy fails, no frozen buffer can be trusted.
        copy_now(now)
        self._spare = {
            piece: old for piece, old in self._previous.items() if old is not buffers.get(piece)
        }
        self._previous, self._frozen = buffers, frozen
        snapshot = Snapshot(flat.tree, bundle(flat, buffers, self._moving, unchanged))
        # A frozen tensor was copied over its old value, so the parent no longer holds that.
        parent = parent.for_bundles(snapshot.bundles, lost=frozen.keys())
        return snapshot, parent, DeferredCopy(later) if later else None

    def set_parent(self, parent: Parent, changed: Iterable[Piece] = ()) -> None:
        """Record the run's newest checkpoint, and the pieces that changed in it."""
        self.parent = parent
        self._moving = self._previous.keys() & {*self._moving, *changed}

    def _buffer_for(self, source: Source, is_frozen: bool) -> Buffer:
        # A frozen tensor is not coded against its old value, so it needs only one buffer.
        buffer = (self._previous if is_frozen else self._spare).get(source.piece)
        if buffer and buffer.adapter is source.adapter:
            return buffer
        return source.adapter.allocate(source)


class DeferredCopy:
    """The copies that `overlap=True` leaves to the save thread, until the next optimizer step."""

    def __init__(self, copies: Sequence[Copy]) -> None:
        self._copies = copies
        self._versions = [source.adapter.version(source.origin) for source, _ in copies]
        self._copiers = {
            adapter: adapter.copier([each.value for each, _ in copies if each.adapter is adapter])
            for adapter in {source.adapter for source, _ in copies}
        }
        self._done, self._lock = threading.Event(), threading.Lock()
        self._changed: list[str] | None = None

    def run(self) -> None:
        try:
            _copy(self._copies, self._copiers)
        finally:
            self._done.set()

    def wait(self) -> None:
        """Block until the copies are complete. After this, the live tensors may change."""
        try:
            self._done.wait()
        except BaseException:
            self.abandon()
            raise
        self._find_changes()

    def abandon(self) -> None:
        """Release anyone who waits, and make `check` fail."""
        with self._lock:
            self._changed = [source.piece.name for source, _ in self._copies]
        self._done.set()

    def check(self) -> None:
        """Raise if a tensor changed too early.

        Call this as late as possible, because torch counts a change only once it is complete.
        """
        if changed := self._find_changes():
            raise UsageError(
                f"{changed[0]} was changed between save() and the next optimizer.step(), while "
                "overlap=True was still reading it. Call wait() before such a change."
            )

    def _find_changes(self) -> list[str]:
        with self._lock:
            if self._changed is None:
                self._changed = [
                    source.piece.name
                    for (source, _), version in zip(self._copies, self._versions, strict=True)
                    if source.adapter.version(source.origin) != version
                ]
            return self._changed


@contextmanager
def explain_out_of_memory() -> Iterator[None]:
    """Turn any library's failure to allocate into an `OutOfMemoryError`."""
    try:
        yield
    except WdcpError:
        raise
    except Exception as error:
        if not (isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error))):
            raise
        traceback.clear_frames(error.__traceback__)  # These hold the buffers allocated so far.
        raise OutOfMemoryError(
            f"There is not enough memory to save ({str(error) or type(error).__name__}). Saving "
            "keeps two copies of the state in host memory. Free some memory or give the job more, "
            "and save again. The live state and the stored checkpoints are unharmed."
        ) from error


def copy_now(copies: Sequence[Copy]) -> None:
    adapters = {source.adapter for source, _ in copies}
    _copy(copies, {adapter: adapter.copier() for adapter in adapters})


def _copy(copies: Sequence[Copy], copiers: Mapping[TensorAdapter, Copier]) -> None:
    with ExitStack() as stack:
        copy = {adapter: stack.enter_context(copier) for adapter, copier in copiers.items()}
        for source, buffer in copies:
            copy[source.adapter](source.value, buffer)


def _is_same(now: tuple[Any, Hashable | None], then: tuple[Any, Hashable | None] | None) -> bool:
    """Return whether these are the same tensor at the same, known version."""
    return then is not None and now[0] is then[0] and now[1] is not None and now[1] == then[1]
