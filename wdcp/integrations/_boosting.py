"""Saving and resuming the rounds of gradient boosting, for XGBoost and LightGBM alike."""

import json
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from wdcp import Checkpointer, MismatchError
from wdcp.integrations.toolkit import numeric_metrics, split_options

# One round's evaluation. Each result begins with a data set's name, a metric's name and its value.
Results = Sequence[Sequence[Any]]

logger = logging.getLogger("wdcp")


class _Entry:
    """An entry that is computed only when a save is due, since that can outlast a round."""

    def __init__(self) -> None:
        self.loaded: Any = None
        self.compute: Callable[[], Any] = lambda: None

    def state_dict(self) -> Any:
        return self.compute()

    def load_state_dict(self, value: Any) -> None:
        self.loaded = value


class Rounds:
    """The rounds of one run: those that a checkpoint holds, and those that are being trained."""

    def __init__(
        self, checkpointer: Checkpointer, state: dict[str, Any], total: int, **loop_options: Any
    ) -> None:
        self._checkpointer, self._state, self.total = checkpointer, state, total
        model, progress = state["model"], state["progress"] = _Entry(), _Entry()
        # A line of JSON for each round. Text that grows is stored as small deltas.
        state["history"] = ""
        self.done = checkpointer.start_loop(total, **loop_options)
        self.resumed = progress.loaded is not None
        # The checkpoint's model, and what its integration noted. `stopped` means stopped early.
        self.model, self.notes = model.loaded, progress.loaded or {"stopped": False}
        self.history: list[Results] = [*map(json.loads, state["history"].splitlines())]
        self._is_checked = False
        if self.done > total:
            logger.warning("The run has %d rounds, not %d. All are kept.", self.done, total)

    @property
    def is_over(self) -> bool:
        return self.notes["stopped"] or self.done >= self.total

    def attach(
        self,
        model: Callable[[], bytes | str],
        changed_params: Callable[[], dict[str, Any]],
        callbacks: Sequence[Any],
    ) -> None:
        """Say how to save the live booster, and restore the callbacks that have a `state_dict`."""
        stateful = _stateful(callbacks)
        for name, saved in self.notes.get("callbacks", {}).items():
            if name in stateful:
                stateful[name].load_state_dict(saved)
        self._state["model"].compute = model
        self._state["progress"].compute = lambda: {
            **self.notes,
            "params": changed_params(),
            "callbacks": {name: one.state_dict() for name, one in stateful.items()},
        }

    def check_metrics(self, results: Results) -> None:
        """Raise if callbacks that were given the history could not go on with these results."""
        if self._is_checked or not self.history:
            return
        was, now = [*_metrics(self.history[-1])], [*_metrics(results)]
        if was != now:
            raise MismatchError(
                f"The run was evaluated by {was}, but now by {now}. Evaluate it as before, or "
                "start a new run with this one's model as the initial model."
            )
        self._is_checked = True

    def round_done(self, results: Results, *, stopped: bool) -> None:
        """Count a round and save it if that is due. After a signal, this raises `SystemExit`."""
        self.done, self.notes["stopped"] = self.done + 1, stopped
        self._state["history"] += json.dumps([list(one) for one in results], default=float) + "\n"
        self._checkpointer.step_done(numeric_metrics(_metrics(results)), save=stopped)

    def end(self, *, stopped: bool = False) -> None:
        """Make the last round durable, and mark the run finished. `stopped` is between rounds."""
        self.notes["stopped"] |= stopped
        self._checkpointer.end_loop(changed=stopped)


@contextmanager
def open_rounds(
    library: str, url: str | os.PathLike[str], total: int, options: Mapping[str, Any]
) -> Iterator[Rounds]:
    """Open the run at `url`, and resume it if it has a checkpoint."""
    options, loop_options = split_options(options)
    state: dict[str, Any] = {"library": library}
    with Checkpointer(url, state, **options) as checkpointer:
        preview = checkpointer.peek(only="library")
        if preview and preview.state.get("library") != library:
            raise MismatchError(
                f"This run was not saved by wdcp.integrations.{library}.train. Name a new run."
            )
        yield Rounds(checkpointer, state, total, **loop_options)


def warn_if_inexact(library: str, settings: Mapping[str, str]) -> None:
    """Warn if there are any settings with which the library's own resume is inexact."""
    if settings:
        logger.warning(
            "With %s, a resume is not exact: the run will differ from an unbroken one. %s keeps "
            "some training state outside its model, such as the random state for sampling.",
            ", ".join(f"{name}={value}" for name, value in settings.items()),
            library,
        )


def _metrics(results: Results) -> dict[str, float]:
    return {f"{data}-{metric}": value for data, metric, value, *_ in results}


def _stateful(callbacks: Sequence[Any]) -> dict[str, Any]:
    """Name each callback that has a `state_dict` by its class, and its place among its kind."""
    found: dict[str, Any] = {}
    for one in callbacks:
        if hasattr(one, "state_dict") and hasattr(one, "load_state_dict"):
            earlier = sum(type(other) is type(one) for other in found.values())
            found[f"{type(one).__name__}-{earlier}"] = one
    return found
