"""`Checkpointer`, the one object that a training script talks to."""

import logging
import signal
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, Literal, Self

from wdcp.codec.encoder import Parent
from wdcp.codec.workers import Workers
from wdcp.errors import UsageError, WdcpError
from wdcp.repository.client import DEFAULT_TIMEOUT, Run
from wdcp.repository.url import Location, StorageOptions
from wdcp.staging.repository import StagedRepository
from wdcp.training import options
from wdcp.training.adapters import find_coordinator
from wdcp.training.advice.advisor import Advisor, MetricAdvisor
from wdcp.training.loop.preemption import Preemption
from wdcp.training.loop.progress import training_marks
from wdcp.training.loop.steps import Loop
from wdcp.training.loop.watchdog import Watchdog
from wdcp.training.parameters import Start
from wdcp.training.restore import resume
from wdcp.training.restore.resume import Preview
from wdcp.training.save.flatten import check_state
from wdcp.training.save.saver import AsyncSaver
from wdcp.training.save.writer import Writer
from wdcp.training.shutdown import Closer
from wdcp.training.stats import Stats, StatsRecorder

logger = logging.getLogger("wdcp")


class Checkpointer:
    """Saves a live `state` to the run at `url`, and resumes it from there.

    `state` maps names to objects with `state_dict` and `load_state_dict`, tensors, arrays or
    plain values. The options from `window` to `keep_best` are stored with the run, and one that
    is left out keeps its stored value. `docs/api.md` describes them all.
    """

    def __init__(
        self,
        url: Location,
        state: Mapping[str, Any],
        *,
        window: int | None = None,
        max_replay: int | None = None,
        keep_older: int | None = None,
        keep_every: int | None = None,
        keep_best: tuple[str, Literal["min", "max"], int] | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        on_error: Literal["raise", "warn"] = "raise",
        storage_options: StorageOptions = None,
        group: Any = None,
        overlap: bool = False,
        frozen: Literal["check", "trust"] = "check",
        tolerance: float | None = None,
        allow_pickle: bool = False,
        staging: Location | None = None,
    ) -> None:
        check_state(state)
        self._settings = options.as_settings(
            window=window,
            max_replay=max_replay,
            keep_older=keep_older,
            keep_every=keep_every,
            keep_best=keep_best,
        )
        options.check_choice("on_error", on_error, "raise", "warn")
        options.check_choice("overlap", overlap, True, False)
        options.check_choice("frozen", frozen, "check", "trust")
        self._tolerance = options.as_tolerance(tolerance)
        self._state, self._allow_pickle = state, allow_pickle
        self._start, self._has_begun = Start(state), False
        self._workers, self._stats = Workers(), StatsRecorder()
        self._coordinator = find_coordinator(options.as_group(group), options.as_timeout(timeout))
        folder, ranks = options.as_staging_folder(staging, url), self._coordinator
        self._run = Run.open(
            url, storage_options, timeout, ranks.global_rank, accept_staging=not folder
        )
        if folder:
            staged = StagedRepository(folder, self._run, self._workers, is_leader=ranks.is_leader)
            self._run = Run(staged, self._run.name, timeout)
        self._saver = AsyncSaver(
            self._run.retrier,
            self._stats,
            overlap=overlap,
            trust_frozen=frozen == "trust",
            allow_pickle=allow_pickle,
            warn_on_error=on_error == "warn",
        )
        # Set by `resume()`, or by the first save of a new run.
        self._writer: Writer | None = None
        self._loop: Loop | None = None
        self._saved_exactly = False
        # The metrics that `log()` has been given since the last save.
        self._logged: dict[str, float] = {}
        # While a loop's step is under way, the state's `training_marks` from before that step.
        self._marks: list[Any] | None = None
        self._has_uncounted_step = False
        self._step, self._watchdog = 0, Watchdog(self._coordinator)
        self._advisor = Advisor(enabled=self._coordinator.is_leader)
        self._metric_advisor = MetricAdvisor()
        self._closer = Closer(self, self._saver)
        cleanup = self._closer.cleanup  # It runs these from last to first.
        cleanup.callback(self._metric_advisor.close)
        cleanup.callback(self._saver.close)
        cleanup.callback(self._workers.close, wait=False)
        cleanup.callback(self._run.close)
        cleanup.callback(self._coordinator.leave)
        cleanup.callback(self._watchdog.close)

    @property
    def durable_step(self) -> int | None:
        """The newest step that is known to be durable, or None."""
        return self._saver.durable.step

    @property
    def staged_step(self) -> int | None:
        """The newest step that survives the death of any process. Without staging it is durable."""
        return self._saver.staged_step

    @property
    def stats(self) -> Stats:
        """What saving has cost so far, and why prediction did not apply if it did not."""
        every = self._loop.interval if self._loop else 1
        return self._stats.summary(self._step, self.staged_step, self._saver.durable, every)

    def peek(self, only: str | Iterable[str] = ()) -> Preview | None:
        """Describe the newest checkpoint, or return None for a new run.

        The entries named in `only` are read too, so that the caller can prepare the live state
        for them. This changes nothing, and waits for no other rank. `resume()` then loads the same
        checkpoint, unless it finds damage in the rest of it.
        """
        self._check_open()
        names = options.as_names(only)
        self._advisor.has_peeked |= not self._loop
        return resume.peek(self._run, self._workers, self._coordinator, names, self._allow_pickle)

    def resume(self, skip: str | Iterable[str] = ()) -> int:
        """Load the newest intact checkpoint and return its step, or 0 for a new run.

        What the dotted names or patterns in `skip` match is left as it is, and so is the optimizer
        state of a skipped weight.
        """
        self.wait()
        names, self._writer = options.as_names(skip), None
        if not self._has_begun:  # The script may have set up more since it made this object.
            self._start = Start(self._state)
        built = self._advisor.outline(self._state)
        self._saver.free_buffers()
        parent, catalog, checkpoint, recorded = resume.resume(
            self._run,
            self._workers,
            self._coordinator,
            self._state,
            names,
            self._allow_pickle,
            self._start,
        )
        self._start_writing(parent).continue_from(catalog, checkpoint)
        self._step, self._logged = parent.step or 0, {}
        self._advisor.after_resume(self._state, built, recorded, self._step)
        if checkpoint:
            self._state_matches_step()
        else:  # An existing run may be opened only to read it, but a new one will be saved to.
            self._run.check_mount()
        return self._step

    def save(
        self, step: int, metrics: Mapping[str, float] | None = None, *, exact: bool = False
    ) -> Future[int]:
        """Copy the state as it is after `step` finished steps, and store it in the background.

        This first waits for the previous save, and raises if that failed. With `exact=True`,
        this save is lossless even if the run has a `tolerance`.
        """
        step, metrics = options.as_step(step), options.as_metrics(metrics)
        saving = self._save(step, metrics, exact=bool(exact), may_skip=True)
        self._state_matches_step()
        return saving

    def steps(
        self,
        total: int | None = None,
        every: int | str | timedelta = 1,
        *,
        overhead: float = 0.05,
        signals: Iterable[int] = (signal.SIGTERM,),
    ) -> Iterator[int]:
        """Resume unless that was done, and count from there up to `total - 1`.

        After the pass that yields `n`, this saves step `n + 1` if that is a multiple of `every`
        or the last. A pass that is left by an exception or `break` is not saved.

        `every` may be a duration, such as "10m". `every="auto"` saves as often as it can while the
        loop waits for no more than `overhead` of the time that it trains. After one of `signals`,
        all ranks finish the same step, make it durable, and exit with 128 plus the signal's number.
        """

        def count(loop: Loop) -> Iterator[int]:
            try:
                loop.catch_signals()
                while loop.running:
                    yield (step := loop.step)
                    if loop.step == step:  # The body may have called `step_done` itself.
                        self.step_done()
            finally:
                if loop is self._loop:
                    self._leave_step()
                loop.close()

        return count(self._start_loop(total, every, overhead, signals))

    def start_loop(
        self,
        total: int | None = None,
        every: int | str | timedelta = 1,
        *,
        overhead: float = 0.05,
        signals: Iterable[int] = (signal.SIGTERM,),
    ) -> int:
        """Do what `steps()` does before its first pass, for code that owns its loop.

        Return the number of finished steps. Then call `step_done()` after each further step.
        """
        loop = self._start_loop(total, every, overhead, signals)
        loop.catch_signals()
        return loop.step

    def step_done(self, metrics: Mapping[str, float] | None = None, *, save: bool = False) -> bool:
        """Count one finished step, and save it with `metrics` if it is due or `save` is true.

        Return False once the loop is over, after `total` steps or `stop()`. After one of the
        loop's signals, make the step durable and raise `SystemExit`.
        """
        loop = self._running_loop("step_done")
        loop.report(metrics, save=save)
        if loop.advance():
            last = not loop.running
            # `end_loop` may save this step again, and needs all of its metrics.
            loop.last_metrics = options.merge_metrics(self._logged, loop.last_metrics)
            self._save(
                loop.step,
                loop.last_metrics,
                exact=last,
                finished=loop.reached_total,
                may_skip=not last,
            )
        self._step = loop.step
        self._state_matches_step()
        if not loop.running:
            self._close_loop(loop)
        return loop.running

    def end_loop(
        self, metrics: Mapping[str, float] | None = None, *, changed: bool = False
    ) -> None:
        """End a loop that has no `total`: make its last step durable, and mark the run finished.

        Pass `changed=True` if the state has changed since `step_done()`. If the step has to be
        saved, it is saved exactly, and `metrics` are added to those that it had.
        """
        if not (loop := self._loop):
            raise UsageError("Call start_loop() before end_loop().")
        self._saver.wait_pending()
        finished = loop.running or loop.reached_total  # Not if `stop()` or a signal ended it.
        loop.report(metrics, save=changed)
        metrics, requested = loop.take_report()
        is_stored = self.staged_step == loop.step and self._saved_exactly
        if loop.last_metrics is not None and (requested or not is_stored):
            metrics = options.merge_metrics(loop.last_metrics, metrics)
            self._save(loop.step, metrics, exact=True, may_skip=False, finished=finished)
        self.wait()
        if finished and self._writer:
            self._writer.mark_finished(loop.step)
        self._close_loop(loop)

    def report(self, /, **metrics: float) -> None:
        """Inside a loop: save this step when it is done, with these metrics."""
        self._running_loop("report").report(metrics, save=True)

    def log(self, /, **metrics: float) -> None:
        """Attach these metrics to the next save, without causing one."""
        self._check_open()
        self._logged = options.merge_metrics(self._logged, metrics)

    def stop(self) -> None:
        """Inside a loop: save this step when it is done, and end the loop after it."""
        self._running_loop("stop").stop_requested = True

    def wait(self) -> None:
        """Block until the last save is durable, and raise if it is not."""
        self._check_open()
        self._saver.flush()

    def close(self) -> None:
        """Wait for the last save, then release the threads, buffers and connection."""
        if self._closer.closed or self._closer.is_forked:
            return
        self._writer = None
        self._closer.close()
        if self._loop:
            self._loop.preemption.exit_if_unanswered()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, leaving: object, _: object) -> None:
        if kind is KeyboardInterrupt and not self._closer.is_forked:
            self._saver.cancel_after_grace()
        if kind and not (isinstance(leaving, SystemExit) and not leaving.code):
            self._metric_advisor.dismiss()  # The first evaluation may have been yet to come.
        failed = isinstance(leaving, Exception) and not isinstance(leaving, WdcpError)
        if failed and self._loop and self._loop.preemption.received:
            logger.error(
                "The step failed after the signal to stop, and is not saved. If the signal killed "
                "a loader's workers, pass the loader to wdcp.protect_workers() before iterating."
            )
        try:
            self.close()
        except SystemExit:
            if kind is None:  # Otherwise the script is already exiting.
                raise
        except Exception as error:
            if kind is None or (isinstance(leaving, SystemExit) and not leaving.code):
                raise
            # The exception that is already propagating is the one that the user needs to see.
            logger.error("The last save failed: %s", error)

    def _save(
        self,
        step: int,
        metrics: dict[str, float],
        *,
        exact: bool,
        may_skip: bool,
        finished: bool = False,
    ) -> Future[int]:
        self._check_open()
        if not (writer := self._writer):
            empty = resume.check_new_run(self._run, self._coordinator)
            writer = self._start_writing(Parent())
            writer.continue_from(empty, None)
        metrics = options.merge_metrics(self._logged, metrics)
        saving = self._saver.save(
            writer,
            self._advisor,
            self._state,
            step,
            metrics,
            exact=exact,
            finished=finished,
            may_skip=may_skip,
        )
        self._step, self._saved_exactly = step, exact or not self._tolerance
        self._logged = {}
        return saving

    def _start_writing(self, parent: Parent) -> Writer:
        self._has_begun = True
        self._saver.restart_from(parent, self._start)
        self._writer = Writer(
            self._run,
            self._workers,
            self._coordinator,
            self._settings,
            self._tolerance,
            self._metric_advisor.check_commit,
        )
        self._saver.durability = self._writer.durability
        return self._writer

    def _start_loop(self, total: Any, every: Any, overhead: Any, signals: Any) -> Loop:
        total = None if total is None else options.as_step(total, "total")
        every = options.as_interval(every)
        overhead, preemption = options.as_fraction("overhead", overhead), Preemption(signals)
        self._check_open()
        if not self._writer:
            self.resume()
            self._advisor.resumed_by_loop = True
        if not self._loop:
            self._run.check_mount()
        self._leave_step()
        if self._has_uncounted_step:
            self._saver.wait_pending()
            raise UsageError(_uncounted_step(self._step, self.staged_step))
        if self._loop:
            self._loop.close()
            preemption.receive(self._loop.preemption.received)
        loop = self._loop = Loop(
            self._step, total, every, overhead, preemption, self._coordinator, self._stats
        )
        self._saver.preemption = preemption
        self._watchdog.watch(loop)
        self._closer.cleanup.callback(loop.close)
        self._state_matches_step()
        if not loop.running:
            self._close_loop(loop)
        return loop

    def _state_matches_step(self) -> None:
        """Note that the state is now as it was after `self._step` steps."""
        running = self._loop and self._loop.running
        self._marks = training_marks(self._state) if running else None
        self._has_uncounted_step = False

    def _leave_step(self) -> None:
        """Give up the step that is under way, and note whether it had trained the state."""
        if self._marks is not None:
            self._has_uncounted_step = self._marks != training_marks(self._state)
            self._marks = None

    def _close_loop(self, loop: Loop) -> None:
        """Wait for the loop's last save, and exit if a signal asked for that."""
        self._marks = None
        try:
            self._saver.wait_pending()
        finally:
            loop.close()
        if number := loop.take_signal():
            self._saver.flush()
            name = signal.Signals(number).name
            logger.warning("Stopping for %s. Step %d is saved.", name, loop.step)
            raise SystemExit(128 + number)

    def _running_loop(self, method: str) -> Loop:
        self._check_open()
        if not (self._loop and self._loop.running):
            raise UsageError(
                f"{method}() works inside a steps() loop, or after start_loop(). Elsewhere, call "
                "save()."
            )
        return self._loop

    def _check_open(self) -> None:
        if self._closer.closed:
            raise UsageError("This Checkpointer is closed. Make a new one.")
        if self._closer.is_forked:
            raise UsageError("This Checkpointer was made before a fork. Make one in this process.")


def _uncounted_step(step: int, saved_step: int | None) -> str:
    go_back = "build the state and the Checkpointer again to start over"
    if saved_step is not None:
        go_back = "call resume() to go back to the last checkpoint"
    return (
        f"The last loop was left during step {step + 1}, after that step had changed the weights, "
        f"so the state is no longer that of step {step}. Call save({step + 1}) to count that step "
        f"as finished, or {go_back}."
    )
