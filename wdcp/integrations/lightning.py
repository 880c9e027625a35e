"""Saving and resuming Lightning's `Trainer`. `docs/lightning.md` describes it."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy

from wdcp.errors import UsageError
from wdcp.integrations._lightning.fit import Fit
from wdcp.integrations._patching import wrapped
from wdcp.repository.url import Location
from wdcp.training.options import as_names

__all__ = ["WdcpCheckpoint"]


class WdcpCheckpoint(Callback):  # type: ignore[misc]
    """Makes `trainer.fit` resume from the run at `url`, and save there after optimizer steps.

    It takes the options of `Checkpointer` and of `steps()`, and the `skip` of `resume()`.
    """

    def __init__(self, url: Location, *, skip: str | Iterable[str] = (), **options: Any) -> None:
        self._url, self._skip, self._options = url, as_names(skip), options
        self._attached = ExitStack()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and isinstance(trainer.strategy, DeepSpeedStrategy | FSDPStrategy):
            raise UsageError(
                f"{type(trainer.strategy).__name__} shards the state in a way that wdcp cannot put "
                'together. Use strategy="ddp", or Lightning\'s own checkpoints.'
            )

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        def run(loop: Callable[[], None]) -> None:
            Fit(trainer, self._url, self._options).run(loop, self._skip)

        if not trainer.fast_dev_run:
            self._attached.enter_context(wrapped(trainer.fit_loop, "run", run))

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._attached.close()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._attached.close()
