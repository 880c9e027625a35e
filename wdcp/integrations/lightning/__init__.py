"""Saving and resuming Lightning's `Trainer`. `docs/lightning.md` describes it."""

import os
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy

from wdcp import UsageError, protect_workers
from wdcp.integrations._patching import wrapped
from wdcp.integrations.lightning._exact import ExactFit
from wdcp.integrations.lightning._fit import Fit
from wdcp.integrations.lightning._private_names import check_private_names

__all__ = ["WdcpCheckpoint"]


class WdcpCheckpoint(Callback):  # type: ignore[misc]
    """Makes `trainer.fit` resume from the run at `url`, and save there after optimizer steps.

    It takes the options of `Checkpointer` and of `steps()`, and the `skip` of `resume()`.
    """

    def __init__(
        self, url: str | os.PathLike[str], *, skip: str | Iterable[str] = (), **options: Any
    ) -> None:
        self._url, self._options, self._cleanup = url, options, ExitStack()
        self._skip = [skip] if isinstance(skip, str) else list(skip)
        self._fit: Fit | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and isinstance(trainer.strategy, DeepSpeedStrategy):
            raise UsageError(
                "WdcpCheckpoint does not support DeepSpeedStrategy. Use ModelParallelStrategy, "
                "FSDPStrategy or DDP, or keep to Lightning's own checkpoints."
            )
        if stage == "fit" and not trainer.fast_dev_run:
            # Every loader passes through this method, perhaps before `on_fit_start`.
            self._cleanup.enter_context(
                wrapped(
                    trainer.strategy,
                    "process_dataloader",
                    lambda usual, loader: usual(protect_workers(loader)),
                )
            )
            kind = ExactFit if check_private_names(trainer) else Fit
            self._fit = kind(trainer, self._url, self._skip, self._options, self._cleanup)
            self._cleanup.callback(setattr, self, "_fit", None)
            self._fit.open()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit:
            self._fit.attach()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._cleanup.close()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # A `Tuner` ends its `fit` early, without `on_fit_end`.
        self._cleanup.close()

    def on_exception(self, trainer: Trainer, _: LightningModule, exception: BaseException) -> None:
        self._cleanup.__exit__(type(exception), exception, exception.__traceback__)
