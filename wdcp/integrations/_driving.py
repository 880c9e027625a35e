"""`Checkpointer.steps` turned inside out, for frameworks that own the loop."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

from wdcp.repository.url import Location
from wdcp.training import options as arguments
from wdcp.training.checkpointer import Checkpointer

_LOOP_OPTIONS = ("every", "overhead", "signals")


class Driven(Checkpointer):
    """Takes the options of both `Checkpointer` and `steps()`.

    Call `resume`, `begin`, `finish_step` after each step and `end`, all within a `with` block.
    """

    def __init__(self, url: Location, state: Mapping[str, Any], **options: Any) -> None:
        self._loop_options = {key: options.pop(key) for key in _LOOP_OPTIONS if key in options}
        super().__init__(url, state, **options)
        self._passes: Iterator[int] = iter(())
        self._last_metrics: dict[str, float] | None = None

    def begin(self) -> Self:
        self._passes = self.steps(**self._loop_options)
        next(self._passes)
        return self

    def finish_step(
        self, metrics: Mapping[str, float] | None = None, *, save: bool = False
    ) -> None:
        """Count a step, and save it if it is due. After a signal, this raises `SystemExit`."""
        current = self._current_pass("finish_step")
        current.metrics = self._last_metrics = arguments.as_metrics(metrics)
        current.save = save
        next(self._passes)

    def end(self, metrics: Mapping[str, float] | None = None, *, changed: bool) -> None:
        """Make the last step durable and exact. Only now is it known to be the last.

        `changed` says whether the state has changed since `finish_step`.
        """
        self._background.settle(may_skip=False)
        is_stored = self.durable_step == self._position and not self._tolerance
        if self._last_metrics is not None and (changed or not is_stored):
            self.save(self._position, {**self._last_metrics, **(metrics or {})}, exact=True)
        self.wait()
