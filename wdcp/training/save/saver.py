"""One save at a time: the copy on the training thread, and the rest on a background thread."""

import logging
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any

from wdcp.codec.encoder import Parent
from wdcp.errors import StorageError, UnavailableError, UsageError, WdcpError
from wdcp.history.changes import going_back
from wdcp.repository.retry import Retrier
from wdcp.repository.tasks import Task
from wdcp.training.adapters import active_adapters
from wdcp.training.adapters.base import OptimizerSpec
from wdcp.training.save.diagnostics import why_not_predicted
from wdcp.training.save.flatten import Flattener
from wdcp.training.save.snapshots import DeferredCopy, SnapshotPool
from wdcp.training.save.writer import SaveJob, Writer
from wdcp.training.stats import StatsRecorder

_POLL_SECONDS = 0.05
_GRACE_SECONDS = 3.0

logger = logging.getLogger("wdcp")


class AsyncSaver:
    """Runs saves in the background, and brings their failures to the caller.

    With `warn_on_error`, a storage failure is only logged, and saves are skipped while the
    repository is failing. `flush` raises all the same if the newest save is not durable.
    """

    def __init__(
        self,
        retrier: Retrier,
        stats: StatsRecorder,
        *,
        overlap: bool = False,
        trust_frozen: bool = False,
        allow_pickle: bool = False,
        warn_on_error: bool = False,
    ) -> None:
        self._retrier, self._stats, self._pool = retrier, stats, SnapshotPool(overlap=overlap)
        self._trust_frozen, self._allow_pickle = trust_frozen, allow_pickle
        self._warn_on_error = warn_on_error
        self.durable_step: int | None = None
        self._pending: Task[int] | None = None
        # Why the newest requested save is not durable, if that has not been raised yet.
        self._unraised: StorageError | None = None
        self._deferred: DeferredCopy | None = None
        self._remove_hooks: list[Callable[[], None]] = []

    def restart_from(self, parent: Parent) -> None:
        """Make the next save follow the checkpoint that was just resumed from."""
        self._pool.set_parent(parent)
        self.durable_step = parent.step

    def save(
        self,
        writer: Writer,
        state: Mapping[str, Any],
        step: int,
        metrics: dict[str, float],
        *,
        exact: bool,
        finished: bool,
        may_skip: bool,
    ) -> Future[int]:
        """Wait for the previous save, copy the state, and start to store the copy."""
        called = self._stats.clock()
        # Every call takes the next exchange, even one that fails, so that the ranks stay in step.
        with writer.coordinator.exchange("save") as exchange:
            if not self.wait_pending(may_skip=may_skip):
                error = UnavailableError(f"Step {step} was not saved: the repository is failing.")
                exchange.abort(error)
                return self._skip(error)
            started = self._stats.clock()
            if self.durable_step is not None and step < self.durable_step:
                raise UsageError(going_back(step, self.durable_step))
            members = writer.coordinator.members
            flat = Flattener(state, allow_pickle=self._allow_pickle, members=members)
            is_base = writer.base_is_due(step, self._pool.parent)
            trust_frozen = self._trust_frozen and not is_base
            snapshot, parent, deferred = self._pool.take(flat, trust_frozen=trust_frozen)
            try:
                self._hold_optimizers_for(deferred)
                digests = flat.replica_digests() if is_base else {}
                job = SaveJob(
                    step, metrics, exact, finished, is_base, snapshot, digests, deferred, exchange
                )
                copied = self._stats.clock()
                self._stats.record_stall(waited=started - called, copied=copied - started)
                store = partial(self._store, writer, job, parent, flat.optimizer_specs, copied)
                return self._start(step, store)
            except BaseException:
                if deferred:
                    deferred.abandon()
                raise

    def wait_pending(self, *, may_skip: bool = False) -> bool:
        """Wait for the save in flight. Return False instead if the next save should be skipped."""
        if not (pending := self._pending):
            return True
        seconds = 0.0
        while not pending.ends_within(seconds):
            if may_skip and self._warn_on_error and self._retrier.degraded:
                return False
            seconds = _POLL_SECONDS
        self._pending, error = None, pending.exception()
        if self._warn_on_error and isinstance(error, StorageError):
            logger.warning("%s", error)
            self._unraised = self._unraised or error
        elif error:
            raise error
        return True

    def flush(self) -> None:
        """Wait for the save in flight, and raise if the newest requested save is not durable."""
        self.wait_pending()
        error, self._unraised = self._unraised, None
        if error:
            raise error

    def cancel_after_grace(self) -> None:
        """After Ctrl-C, give the save in flight a few seconds, and then give it up."""
        if self._pending:
            self._pending.ends_within(_GRACE_SECONDS)
        self._retrier.cancel()

    def close(self) -> None:
        for remove_hook in self._remove_hooks:
            remove_hook()
        self._pool, self._deferred = SnapshotPool(), None

    def _store(
        self,
        writer: Writer,
        job: SaveJob,
        parent: Parent,
        specs: list[OptimizerSpec],
        copied: float,
    ) -> None:
        """Make one save durable. This is all that runs on the background thread."""
        with job.exchange:
            if job.deferred:
                job.deferred.run()
            committed, part, stored_bytes = writer.write(job, parent)
        self._pool.set_parent(committed, changed=part.changed())
        seconds, gap = self._stats.clock() - copied, job.step - (self.durable_step or 0)
        self._stats.record_stored(part, stored_bytes, seconds, gap, why_not_predicted(part, specs))
        self.durable_step = job.step

    def _start(self, step: int, store: Callable[[], object]) -> Future[int]:
        pending, recorded = None, threading.Event()

        def run() -> int:
            # Ctrl-C can arrive while this thread starts, before `_pending` is set. The save must
            # then not run, because the next one would not wait and would overwrite its buffers.
            recorded.wait()
            try:
                if pending:
                    store()
            except WdcpError as error:
                raise type(error)(f"Step {step} was not saved. {error}") from error
            return step

        try:
            pending = self._pending = Task(run, "wdcp-save")
        finally:
            recorded.set()
        self._unraised = None
        return pending

    def _skip(self, error: StorageError) -> Future[int]:
        logger.warning("%s", error)
        self._unraised, skipped = error, Future[int]()
        skipped.set_exception(error)
        return skipped

    def _hold_optimizers_for(self, deferred: DeferredCopy | None) -> None:
        """Make the next optimizer step wait until this copy is complete."""
        self._deferred = deferred
        if deferred and not self._remove_hooks:
            self._remove_hooks = [
                adapter.optimizers.before_each_step(self._wait_for_deferred_copy)
                for adapter in active_adapters().values()
            ]

    def _wait_for_deferred_copy(self) -> None:
        if self._deferred:
            started = self._stats.clock()
            self._deferred.wait()
            self._stats.record_deferred_wait(self._stats.clock() - started)
            self._deferred = None
