"""One save at a time: the copy on the training thread, and the rest on a background thread."""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

from wdcp.codec.encoder import Parent
from wdcp.errors import StorageError, UnavailableError, UsageError, WdcpError
from wdcp.format.tree import PARAMETERS, SETTINGS
from wdcp.history.changes import going_back
from wdcp.repository.interface import Durable
from wdcp.repository.retry import Retrier
from wdcp.repository.tasks import Task
from wdcp.training.adapters import active_adapters
from wdcp.training.adapters.base import OptimizerSpec
from wdcp.training.advice.advisor import Advisor
from wdcp.training.distributed.coordinator import Exchange
from wdcp.training.distributed.sharding import Evidence, count_holders
from wdcp.training.loop.preemption import Preemption
from wdcp.training.parameters import Parameters, Setup, Start
from wdcp.training.save.diagnostics import why_not_predicted
from wdcp.training.save.durability import Durability
from wdcp.training.save.flatten import Flattener
from wdcp.training.save.sharing import Sharing
from wdcp.training.save.snapshots import DeferredCopy, SnapshotPool, explain_out_of_memory
from wdcp.training.save.writer import SaveJob, Writer
from wdcp.training.stats import StatsRecorder

_POLL_SECONDS = 0.05
_GRACE_SECONDS = 3.0
# How long a silent store may hold the loop before saves are skipped.
_SILENCE_SECONDS = 3.0

logger = logging.getLogger("wdcp")


class AsyncSaver:
    """Runs saves in the background, and brings their failures to the caller.

    With `warn_on_error`, a storage failure is only logged, and saves are skipped while the
    repository is failing. An outage is logged when it starts and when it ends. `flush` raises all
    the same if the newest save is not durable.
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
        # The newest step that is committed. Without staging, that step is durable.
        self.staged_step: int | None = None
        self.durability: Durability | None = None
        self._script_start: Start | None = None
        # The loop's signals. After one, the saves that an outage holds up share one timeout.
        self.preemption: Preemption | None = None
        self._pending: Task[int] | None = None
        self._pending_step, self._pending_since = 0, 0.0
        # How many saves have been lost since one was last stored, and the lowest of their steps.
        self._lost = self._first_lost = 0
        self._last_save_failed = False
        # Why the newest requested save is not durable, if that has not been raised yet.
        self._unraised: StorageError | None = None
        self._deferred: DeferredCopy | None = None
        self._remove_hooks: list[Callable[[], None]] = []
        # Whether any rank may have presumed replicas. All ranks learn together that none has.
        self._compares_replicas = True

    @property
    def durable(self) -> Durable:
        return self.durability.newest(self.staged_step) if self.durability else Durable()

    def free_buffers(self) -> None:
        """Make room for a resume to decode in."""
        self._pool.restart_from(Parent())

    def restart_from(self, parent: Parent, start: Start) -> None:
        """Make the next save follow the checkpoint that was just resumed from."""
        self._pool.restart_from(parent)
        self.staged_step, self._script_start = parent.step, start
        self._compares_replicas = True

    def save(
        self,
        writer: Writer,
        advisor: Advisor,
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
        with writer.coordinator.exchange("save") as exchange, explain_out_of_memory():
            if may_skip and self._warn_on_error and self._wait_or_skip(exchange):
                error = UnavailableError(f"Step {step} was not saved: the repository is failing.")
                exchange.abort(error)
                return self._skip(step, error)
            self.wait_pending()
            started = self._stats.clock()
            if self.staged_step is not None and step < self.staged_step:
                raise UsageError(going_back(step, self.staged_step))
            parameters = Parameters(state)  # This also pairs FSDP1's optimizers with their models.
            flat = Flattener(state, allow_pickle=self._allow_pickle)
            sharing = Sharing(flat, writer.coordinator.members, writer.coordinator.global_rank)
            if (setup := parameters.setup(self._script_start)) != Setup():
                flat.tree += PARAMETERS, setup.as_node()
            try:
                sharing.divide(self._count_holders(sharing, exchange))
            except WdcpError as failure:
                # Another rank's failure is reported as if the background thread had met it.
                exchange.abort(failure)
                return self._start(step, partial(_raise, failure))
            advisor.check_save(state, flat, step)
            if advisor.settings:
                flat.tree += SETTINGS, flat.flatten(advisor.settings, ())
            is_base = writer.base_is_due(step, self._pool.parent)
            trust_frozen = self._trust_frozen and not is_base
            writer.durability.release_snapshot()
            snapshot, parent, deferred = self._pool.take(flat, trust_frozen=trust_frozen)
            try:
                self._hold_optimizers_for(deferred)
                layout = sharing.evidence() if is_base else Evidence()
                job = SaveJob(
                    step, metrics, exact, finished, is_base, snapshot, layout, deferred, exchange
                )
                copied = self._stats.clock()
                self._stats.is_staging = writer.durability.is_staging
                self._stats.record_stall(waited=started - called, copied=copied - started)
                store = partial(self._store, writer, job, parent, flat.optimizer_specs, copied)
                return self._start(step, store)
            except BaseException:
                if deferred:
                    deferred.abandon()
                raise

    def wait_pending(self) -> None:
        """Wait for the save in flight, and raise or log its failure."""
        if not (pending := self._pending):
            return
        cancelled = False
        while not pending.ends_within(_POLL_SECONDS):
            if cancelled := cancelled or self._is_past_deadline():
                self._retrier.cancel()
        self._pending, error = None, pending.exception()
        if cancelled:
            self._retrier.renew()
            error = error and UnavailableError(
                f"Step {self._pending_step} was not saved: the repository was still failing "
                f"{self._retrier.timeout:g} s after the signal to stop."
            )
        self._last_save_failed = error is not None
        if not error:
            self._log_recovery()
        elif self._warn_on_error and isinstance(error, StorageError):
            if not self._lost:
                logger.warning("%s Training goes on, and will say when saving works again.", error)
            self._count_lost(self._pending_step)
            self._unraised = self._unraised or error
        else:
            raise error

    def flush(self) -> None:
        """Wait for the save in flight, and raise if the newest requested save is not durable."""
        try:
            self.wait_pending()
        except WdcpError:
            with suppress(WdcpError):  # This save has failed, but earlier ones may be staged.
                self._flush_staged()
            raise
        self._flush_staged()
        error, self._unraised = self._unraised, None
        if error:
            raise error

    def cancel_after_grace(self) -> None:
        """After Ctrl-C, give the save in flight a few seconds, and then give it up."""
        deadline = time.monotonic() + _GRACE_SECONDS
        if pending := self._pending:
            pending.ends_within(_GRACE_SECONDS)
        if self.durability:
            self.durability.flush_briefly(max(deadline - time.monotonic(), 0))
        self._retrier.cancel()

    def close(self) -> None:
        for remove_hook in self._remove_hooks:
            remove_hook()
        if self.durability:
            self.durability.release_snapshot()
        self._pool, self._deferred = SnapshotPool(), None

    def _flush_staged(self) -> None:
        try:
            if self.durability:
                self.durability.flush()
        except StorageError as error:
            stored = "no step" if self.durable.step is None else f"step {self.durable.step}"
            raise type(error)(
                f"Step {self.staged_step} is not durable, and the store has {stored}. A resume "
                f"with the same staging folder forwards what that still holds. {error}"
            ) from error

    def _wait_or_skip(self, exchange: Exchange) -> bool:
        """Wait for the save in flight. Return True as soon as any rank meets an outage."""
        seconds = 0.0
        while self._pending and not self._pending.ends_within(seconds):
            self._retrier.degrade_if_silent(_SILENCE_SECONDS)
            if exchange.is_skipped(by_this_rank=self._retrier.degraded):
                return True
            seconds = _POLL_SECONDS
        return False

    def _count_holders(self, sharing: Sharing, exchange: Exchange) -> list[int]:
        """Compare the presumed replicas before the copy, which takes only this rank's slices."""
        holders = None
        if self._compares_replicas:
            holders = count_holders(exchange, sharing.fingerprints())
            self._compares_replicas = holders is not None
        return holders or []

    def _is_past_deadline(self) -> bool:
        """Return whether an outage that has failed one save has lasted a timeout since a signal.

        The next save still gets a few seconds, to find out whether the outage is over.
        """
        if not (self.preemption and self.preemption.received and self._last_save_failed):
            return False
        deadline = self.preemption.received_at + self._retrier.timeout
        deadline = max(deadline, self._pending_since + _GRACE_SECONDS)
        return self._retrier.degraded and time.monotonic() > deadline

    def _store(
        self,
        writer: Writer,
        job: SaveJob,
        parent: Parent,
        specs: list[OptimizerSpec],
        copied: float,
    ) -> None:
        """Commit one save. This is all that runs on the background thread."""
        with job.exchange:
            if job.deferred:
                job.deferred.run()
            committed, part, stored_bytes = writer.write(job, parent)
        self._pool.set_parent(committed, changed=part.changed())
        seconds, gap = self._stats.clock() - copied, job.step - (self.staged_step or 0)
        self._stats.record_stored(part, stored_bytes, seconds, gap, why_not_predicted(part, specs))
        self.staged_step = job.step

    def _start(self, step: int, store: Callable[[], object]) -> Future[int]:
        pending, recorded = None, threading.Event()

        def run() -> int:
            # Ctrl-C can arrive while this thread starts, before `_pending` is set. The save must
            # then not run, because the next one would not wait and would overwrite its buffers.
            recorded.wait()
            try:
                if pending:
                    with explain_out_of_memory():
                        store()
            except WdcpError as error:
                raise type(error)(f"Step {step} was not saved. {error}") from error
            return step

        self._pending_step, self._pending_since = step, time.monotonic()
        try:
            pending = self._pending = Task(run, "wdcp-save")
        finally:
            recorded.set()
        self._unraised = None
        return pending

    def _count_lost(self, step: int) -> None:
        self._first_lost = min(self._first_lost, step) if self._lost else step
        self._lost += 1

    def _log_recovery(self) -> None:
        if self._lost:
            logger.warning(
                "Saving works again, and step %d is durable. Saves missed: %d, from step %d on.",
                *(self._pending_step, self._lost, self._first_lost),
            )
        self._lost = 0

    def _skip(self, step: int, error: StorageError) -> Future[int]:
        self._count_lost(step)  # The retrier has logged the start of the outage.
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


def _raise(error: Exception) -> None:
    raise error
