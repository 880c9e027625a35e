"""The training-loop hook."""

import itertools
import logging
import os
import signal
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any, Literal, Self

from wdcp.codec.workers import Workers
from wdcp.errors import ConflictError, UsageError
from wdcp.history.plan import describe_accuracy
from wdcp.repository.client import DEFAULT_TIMEOUT, Run
from wdcp.repository.url import Location, StorageOptions
from wdcp.training import options as arguments
from wdcp.training.adapters import find_team
from wdcp.training.loop.preemption import Preemption
from wdcp.training.loop.steps import Loop, Pass
from wdcp.training.restore.resume import Resumption, check_one_run
from wdcp.training.save.background import Background
from wdcp.training.save.flatten import check_state
from wdcp.training.save.saver import Saving
from wdcp.training.save.writer import Request, Writer
from wdcp.training.shutdown import close_at_exit, forget
from wdcp.training.stats import Stats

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
    ) -> None:
        check_state(state)
        self._overrides = arguments.as_settings(
            window=window,
            max_replay=max_replay,
            keep_older=keep_older,
            keep_every=keep_every,
            keep_best=keep_best,
        )
        arguments.check_choice("on_error", on_error, "raise", "warn")
        arguments.check_choice("overlap", overlap, True, False)
        arguments.check_choice("frozen", frozen, "check", "trust")
        self._tolerance = arguments.as_tolerance(tolerance)
        self._state, self._allow_pickle = state, allow_pickle
        self._workers = Workers()
        self._team = find_team(group)
        self._run = Run.open(url, storage_options, timeout, self._team.members[self._team.rank])
        self._background = Background(self._run.retrier, lenient=on_error == "warn")
        self._writer: Writer | None = None
        self._saving = Saving(
            self._background,
            overlap=overlap,
            trust_frozen=frozen == "trust",
            allow_pickle=allow_pickle,
        )
        self._position, self._loops = 0, itertools.count()
        self._loop: Loop | None = None
        self._closed, self._process = False, os.getpid()
        close_at_exit(self)

    @property
    def durable_step(self) -> int | None:
        """The newest step that is known to be durable, or None."""
        return self._saving.durable_step

    @property
    def stats(self) -> Stats:
        """What saving has cost so far, and why prediction did not apply if it did not."""
        return self._saving.meter.stats(
            self._position - (self.durable_step or 0), self._loop.interval if self._loop else 1
        )

    def resume(self, skip: str | Iterable[str] = ()) -> int:
        """Load the newest intact checkpoint and return its step, or 0 for a new run.

        The entries named in `skip` are left as they are.
        """
        self.wait()
        names = arguments.as_names(skip)
        self._writer = None
        try:
            self._team.join(self._run.retrier)
            resumed = Resumption(
                self._run,
                self._workers,
                self._team,
                self._state,
                names,
                allow_pickle=self._allow_pickle,
            ).resume()
        finally:
            # Ctrl-C cancels a reader's waits, but someone in a notebook may go on afterwards.
            self._run.retrier.renew()
        self._writer = self._new_writer()
        self._saving.durable_step = resumed.standing.step if resumed else None
        self._position = self._saving.durable_step or 0
        if resumed:
            self._writer.continue_from(
                resumed.after, resumed.checkpoint, resumed.standing, resumed.chunks
            )
            logger.log(
                logging.INFO if resumed.checkpoint.exact else logging.WARNING,
                "Resumed %s at step %d, replaying %d deltas. It is %s.",
                self._run.name,
                self._position,
                resumed.standing.replay,
                describe_accuracy(resumed.checkpoint),
            )
        else:
            logger.info("%s is a new run.", self._run.name)
        return self._position

    def save(
        self, step: int, metrics: Mapping[str, float] | None = None, *, exact: bool = False
    ) -> Future[int]:
        """Copy the state as it is after `step` finished steps, and store it in the background.

        This first waits for the previous save, and raises if that failed. With `exact`, the
        `tolerance` does not apply.
        """
        request = Request(arguments.as_step(step), arguments.as_metrics(metrics), bool(exact))
        return self._save(request, may_skip=True)

    def steps(
        self,
        total: int | None = None,
        every: int | Literal["auto"] = 1,
        *,
        overhead: float = 0.05,
        signals: Iterable[int] = (signal.SIGTERM,),
    ) -> Iterator[int]:
        """Resume unless that was done, and count from there up to `total - 1`.

        After the pass that yields `n`, this saves step `n + 1` if that is a multiple of `every`
        or the last. A pass that is left by an exception or `break` is not saved.

        `every="auto"` saves as often as it can while the loop waits for no more than `overhead`
        of the time that it trains. After one of `signals`, all ranks finish the same step, make it
        durable, and exit with 128 plus the signal's number.
        """
        total = None if total is None else arguments.as_step(total, "total")
        fixed = None if every == "auto" else arguments.as_step(every, 'every, unless "auto",', 1)
        overhead, preemption = arguments.as_share("overhead", overhead), Preemption(signals)
        self._check_open()
        if not self._writer:
            self.resume()
        if self._loop:
            preemption.received = self._loop.preemption.received
        self._loop = Loop(f"loop{next(self._loops)}", total, fixed, overhead, preemption)
        return self._loop.run(
            self._position, self._team, self._saving.meter, self._finish_pass, self._finish_loop
        )

    def report(self, /, **metrics: float) -> None:
        """Inside `steps()`: save this pass, with these metrics."""
        current = self._current_pass("report")
        current.metrics = arguments.as_metrics(current.metrics | metrics)
        current.save = True

    def stop(self) -> None:
        """Inside `steps()`: save this pass, and end the loop after it."""
        self._current_pass("stop").last = True

    def wait(self) -> None:
        """Block until the last save is durable, and raise if it is not."""
        self._check_open()
        self._background.finish()

    def close(self) -> None:
        """Wait, then release the threads, buffers and connection."""
        if self._closed or self._is_forked():
            return
        try:
            self.wait()
        finally:
            self._closed = True
            forget(self)
            self._team.leave()
            self._run.close()
            self._workers.close(wait=False)
            self._saving.close()
            self._writer = None
            if self._loop:
                self._loop.preemption.unwatch()
        if self._loop:
            self._loop.preemption.exit_if_owed()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, leaving: object, _: object) -> None:
        if kind is KeyboardInterrupt and not self._is_forked():
            self._background.hurry()
        if kind and self._loop:
            self._loop.preemption.received = 0  # The script is on its way out already.
        try:
            self.close()
        except Exception as error:
            if kind is None or (isinstance(leaving, SystemExit) and not leaving.code):
                raise
            # The exception on its way out is the one that the user needs to see.
            logger.error("The last save failed: %s", error)

    def _finish_pass(self, done: Pass) -> None:
        if done.save:
            self._save(Request(done.step, done.metrics, exact=done.last), may_skip=not done.last)
        self._position = done.step

    def _finish_loop(self, exiting: bool) -> None:
        if exiting:
            self._background.finish()
        else:
            self._background.settle(may_skip=False)

    def _save(self, request: Request, *, may_skip: bool) -> Future[int]:
        self._check_open()
        self._writer = self._writer or self._writer_for_new_run()
        future = self._saving.save(self._writer, self._state, request, may_skip=may_skip)
        self._position = request.step
        return future

    def _writer_for_new_run(self) -> Writer:
        def check_new(runs: list[str]) -> list[bool]:
            check_one_run(runs)
            if timeline := self._run.head().catalog.timeline:
                raise ConflictError(
                    f"{self._run.name} already holds checkpoints, up to step {timeline[-1].step}. "
                    "Call resume() before saving, or give this job a new run."
                )
            return [True] * len(runs)

        self._team.join(self._run.retrier)
        self._team.round("new").decide(self._run.identity, check_new, bool)
        return self._new_writer()

    def _new_writer(self) -> Writer:
        return Writer(self._run, self._workers, self._team, self._overrides, self._tolerance)

    def _current_pass(self, method: str) -> Pass:
        if not (self._loop and self._loop.current):
            raise UsageError(f"{method}() works inside a steps() loop. Elsewhere, call save().")
        return self._loop.current

    def _check_open(self) -> None:
        if self._closed:
            raise UsageError("This Checkpointer is closed. Make a new one.")
        if self._is_forked():
            raise UsageError("This Checkpointer was made before a fork. Make one in this process.")

    def _is_forked(self) -> bool:
        """A forked worker inherits the object, but not the threads that it would wait for."""
        return os.getpid() != self._process
