"""Logged metrics: those that go with a step, and the sums of an epoch that is under way."""

from collections.abc import Callable
from itertools import islice
from typing import Any

from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import Trainer
from torchmetrics import Metric

from wdcp.format.limits import MAX_METRICS


class Metrics:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._connector = trainer, trainer._logger_connector
        self._results = trainer.fit_loop.epoch_loop._results
        self._reported = dict(self._connector._callback_metrics)
        # Lightning makes a sum when its name is first logged, so saved ones wait here till then.
        self._waiting: dict[str, dict[str, Any]] = {}

    def fresh(self) -> dict[str, Any]:
        """What was logged since the last call. An old score would mislead `keep_best`."""
        before, self._reported = self._reported, dict(self._connector._callback_metrics)
        new = (
            (name, value)
            for name, value in self._reported.items()
            if value is not before.get(name) and (not hasattr(value, "numel") or value.numel() == 1)
        )
        return dict(islice(new, MAX_METRICS))

    def state(self) -> dict[str, Any]:
        sums = {
            key: one.metric_state
            for key, one in self._results.items()
            if one.is_tensor and one.meta.on_epoch and not one.has_reset
        }
        return {
            "latest": dict(self._connector._callback_metrics),
            "sums": self._waiting | sums,
            "modules": {
                name: one.metric_state | {"_update_count": one.update_count}
                for name, one in self._modules().items()
            },
        }

    def restore(self, saved: dict[str, Any]) -> None:
        saved = move_data_to_device(saved, self._trainer.strategy.root_device)
        self._connector._callback_metrics.update(saved["latest"])
        self._reported, self._waiting = dict(self._connector._callback_metrics), saved["sums"]
        for name, module in self._modules().items():
            _assign(module, saved["modules"].get(name, {}))

    def start_epoch(self) -> None:
        self._waiting = {}

    def continue_epoch(self) -> None:
        self._connector._first_loop_iter = False  # A first batch would reset the sums.

    def update(self, update: Callable[..., None], key: str, *arguments: Any) -> None:
        _assign(self._results[key], self._waiting.pop(key, {}))
        update(key, *arguments)

    def _modules(self) -> dict[str, Any]:
        modules = self._trainer.lightning_module.named_modules()
        return {name: one for name, one in modules if isinstance(one, Metric)}


def _assign(metric: Any, state: dict[str, Any]) -> None:
    for name, value in state.items():
        setattr(metric, name, value)
