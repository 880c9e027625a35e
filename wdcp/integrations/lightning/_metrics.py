"""The metrics that add up over an epoch: Lightning's own sums, and the module's torchmetrics."""

from collections.abc import Callable
from typing import Any

from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import Trainer
from torchmetrics import Metric

from wdcp.integrations.lightning._entries import State, latest_metrics


class RunningMetrics:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._results = trainer, trainer.fit_loop.epoch_loop._results
        # Lightning makes a sum when its name is first logged, so saved sums are kept until then.
        self._pending: dict[str, State] = {}

    def state(self) -> State:
        sums = {
            key: one.metric_state
            for key, one in self._results.items()
            if one.is_tensor and one.meta.on_epoch and not one.has_reset
        }
        modules = {
            name: one.metric_state | {"_update_count": one.update_count}
            for name, one in self._modules().items()
        }
        return latest_metrics(self._trainer) | {"sums": self._pending | sums, "modules": modules}

    def restore(self, saved: State) -> None:
        saved = move_data_to_device(saved, self._trainer.strategy.root_device)
        self._trainer.callback_metrics.update(saved["latest"])
        self._pending = saved["sums"]
        for name, module in self._modules().items():
            _assign(module, saved["modules"].get(name, {}))

    def start_epoch(self) -> None:
        self._pending = {}

    def continue_epoch(self) -> None:
        self._trainer._logger_connector._first_loop_iter = False  # A first batch resets the sums.

    def update(self, update: Callable[..., None], key: str, *arguments: Any) -> None:
        _assign(self._results[key], self._pending.pop(key, {}))
        update(key, *arguments)

    def _modules(self) -> dict[str, Any]:
        modules = self._trainer.lightning_module.named_modules()
        return {name: one for name, one in modules if isinstance(one, Metric)}


def _assign(metric: Any, state: State) -> None:
    for name, value in state.items():
        setattr(metric, name, value)
