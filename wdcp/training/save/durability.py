"""Follows a writer's newest save from the staging folder to the store."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from wdcp.errors import BaseRequiredError, ConflictError, StorageError
from wdcp.format.names import SaveId
from wdcp.repository.client import Run
from wdcp.repository.interface import Durable
from wdcp.repository.tasks import Task


class Durability:
    """Without staging, every committed save is durable, and there is nothing to do here."""

    def __init__(self, run: Run) -> None:
        self._run = run
        # The newest save, while it may only be staged, and how to store it again if it is lost.
        self._staged: SaveId | None = None
        self._store_again: Callable[[], object] | None = None
        # What was in the store at that save's commit. Only the leader may know of anything newer.
        self._at_commit = Durable()
        # Whether the caller has been told that the save can never be durable.
        self._is_given_up = False

    @property
    def is_staging(self) -> bool:
        return self._run.durable is not None

    def newest(self, staged_step: int | None) -> Durable:
        """Return the newest checkpoint in the store, given the step of the newest save."""
        stored = max(self._at_commit, self._run.durable or Durable(), key=lambda one: one.id)
        # The store is ahead only if a resume has passed over damaged checkpoints.
        is_behind = self._staged and (stored.step or 0) <= (staged_step or 0)
        return stored if is_behind else Durable(step=staged_step, delay=stored.delay)

    def note(
        self, save: SaveId, stored: Durable | None, store_again: Callable[[], object] | None = None
    ) -> None:
        """Record the newest save. `stored` is None if that is known to be durable."""
        self._staged, self._store_again = (save, store_again) if stored else (None, None)
        self._at_commit, self._is_given_up = stored or Durable(), False

    def release_snapshot(self) -> None:
        """Let go of the last save's buffers, which are about to be overwritten or freed."""
        self._store_again = None

    def flush(self) -> None:
        """Wait until the newest save is durable. If staging has lost it, store it again."""
        if not self._staged or self._is_given_up:
            return
        with self.giving_up_on_conflict():
            try:
                self._run.flush(self._staged)
            except BaseRequiredError as error:
                if not self._store_again:
                    self._is_given_up = True
                    raise StorageError(str(error)) from error
                self._store_again()
                self.release_snapshot()
                self.flush()
        self._staged = None

    def flush_briefly(self, seconds: float) -> None:
        """Give the newest save some seconds to become durable, and ignore any failure."""
        if self._staged:
            Task(partial(self._run.flush, self._staged), "wdcp-flush").ends_within(seconds)

    @contextmanager
    def giving_up_on_conflict(self) -> Iterator[None]:
        """Raise a conflict only once, so that it does not fail the `resume()` that it advises."""
        try:
            yield
        except ConflictError:
            self._is_given_up = True
            raise
