"""XGBoost's `train`, saving every round and resuming. It needs no torch."""

import json
import os
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import xgboost
from xgboost.callback import EarlyStopping, EvaluationMonitor, TrainingCallback

from wdcp import UsageError
from wdcp.integrations._boosting import Rounds, open_rounds, warn_if_inexact

__all__ = ["train"]

_Log = dict[str, dict[str, Any]]
# Each of these overrides another name for the same parameter, whichever of them was set last.
_OVERRIDING = {"learning_rate", "min_split_loss", "reg_alpha", "reg_lambda"}
_EXACT_AT = {
    **dict.fromkeys(("subsample", "colsample_bytree", "colsample_bylevel", "colsample_bynode"), 1),
    **dict.fromkeys(("rate_drop", "one_drop", "lambdarank_unbiased"), 0),
}
_INEXACT_CHOICES = (
    ("lambdarank_pair_method", "mean"),
    ("feature_selector", "shuffle"),
    ("feature_selector", "random"),
)


def train(
    params: dict[str, Any],
    dtrain: xgboost.DMatrix,
    num_boost_round: int = 10,
    evals: Sequence[tuple[xgboost.DMatrix, str]] | None = None,
    *,
    url: str | os.PathLike[str],
    obj: Any = None,
    maximize: bool | None = None,
    early_stopping_rounds: int | None = None,
    evals_result: _Log | None = None,
    verbose_eval: bool | int | None = True,
    xgb_model: Any = None,
    callbacks: Sequence[TrainingCallback] | None = None,
    custom_metric: Any = None,
    **options: Any,
) -> xgboost.Booster:
    """Do what `xgboost.train` does, saving each round to the run at `url` and resuming from it.

    The options are those of `wdcp.Checkpointer` and its `steps()`. See `docs/boosters.md`.
    """
    given = dict(params or {})  # XGBoost also takes a list of pairs.
    if given.get("process_type") == "update":
        raise UsageError('XGBoost cannot resume with process_type="update". Use xgboost.train.')
    callbacks = list(dict.fromkeys(callbacks or ()))
    if not all(isinstance(one, TrainingCallback) for one in callbacks):
        raise TypeError("Each callback must be an xgboost.callback.TrainingCallback.")
    if verbose_eval:
        callbacks.append(EvaluationMonitor(period=int(verbose_eval)))
    if early_stopping_rounds:
        callbacks.append(EarlyStopping(rounds=early_stopping_rounds, maximize=maximize))
    with open_rounds("xgboost", url, num_boost_round, options) as rounds:
        return xgboost.train(
            params,
            dtrain,
            # There is one more than is needed, so that even a finished run gets its history.
            max(num_boost_round - rounds.done, 0) + 1,
            evals=evals,
            obj=obj,
            evals_result=evals_result,
            verbose_eval=False,
            xgb_model=xgb_model,
            callbacks=[_Saving(rounds, callbacks, _OVERRIDING - given.keys())],
            custom_metric=custom_metric,
        )


class _Saving(TrainingCallback):  # type: ignore[misc, unused-ignore]
    """Calls the other callbacks as an unbroken run would, and saves after them."""

    def __init__(
        self, rounds: Rounds, callbacks: list[TrainingCallback], unused_names: set[str]
    ) -> None:
        super().__init__()
        self._rounds, self._callbacks, self._unused_names = rounds, callbacks, unused_names
        self._stoppers = [one for one in callbacks if isinstance(one, EarlyStopping)]
        self._lengths: dict[tuple[str, str], int] = {}

    def before_training(self, model: xgboost.Booster) -> xgboost.Booster:
        # The callbacks first see the initial model, since they count its rounds.
        for callback in self._callbacks:
            model = callback.before_training(model=model)
        config = model.save_config()
        initial = _settings(json.loads(config))
        if self._rounds.resumed:
            model.load_model(bytearray(self._rounds.model))
            # The model brings its own objective, which a configuration does not replace.
            model.set_param("objective", initial["objective"])
            model.save_config()  # This makes XGBoost build the new one.
            model.load_config(config)  # It has the parameters that an initial booster brought.
            model.set_param(self._rounds.notes["params"])

        def changed_params() -> dict[str, str]:
            changed = _settings(json.loads(model.save_config())).items() - initial.items()
            return {
                name: value for name, value in sorted(changed) if name not in self._unused_names
            }

        self._rounds.attach(lambda: bytes(model.save_raw("ubj")), changed_params, self._callbacks)
        if not self._rounds.is_over:
            warn_if_inexact("XGBoost", _inexact(initial))
        return model

    def before_iteration(self, model: xgboost.Booster, epoch: int, evals_log: _Log) -> bool:
        if epoch == 0:
            self._replay(model, evals_log)
        if self._rounds.is_over:
            return True
        done = self._rounds.done
        stopped = any(one.before_iteration(model, done, evals_log) for one in self._callbacks)
        self._lengths = {key: len(scores) for key, scores in _series(evals_log).items()}
        return stopped

    def after_iteration(self, model: xgboost.Booster, epoch: int, evals_log: _Log) -> bool:
        results = [
            (*key, scores[-1])
            for key, scores in _series(evals_log).items()
            if len(scores) > self._lengths.get(key, 0)
        ]
        if self._stoppers:
            self._rounds.check_metrics(results)
        done = self._rounds.done
        stopped = any(one.after_iteration(model, done, evals_log) for one in self._callbacks)
        self._rounds.round_done(results, stopped=stopped)
        return stopped

    def after_training(self, model: xgboost.Booster) -> xgboost.Booster:
        self._rounds.end(stopped=not self._rounds.is_over)
        for callback in self._callbacks:
            model = callback.after_training(model=model)
        return model

    def _replay(self, model: xgboost.Booster, evals_log: _Log) -> None:
        """Fill the log with the saved rounds, and let early stopping see each of them."""
        for epoch, results in enumerate(self._rounds.history):
            for data, metric, value in results:
                evals_log.setdefault(data, OrderedDict()).setdefault(metric, []).append(value)
            for stopper in self._stoppers if results else ():
                stopper.after_iteration(model, epoch, evals_log)


def _series(log: _Log) -> dict[tuple[str, str], list[float]]:
    return {(data, metric): scores for data in log for metric, scores in log[data].items()}


def _settings(config: Mapping[str, Any], section: str = "") -> dict[str, str]:
    """Return the training parameters in a booster's configuration, without the model's own."""
    is_training = section.endswith("_param") and not section.endswith("model_param")
    found: dict[str, str] = {}
    for name, value in config.items():
        if isinstance(value, dict):
            found |= _settings(value, name)
        elif is_training:
            found[name] = value
    return found


def _inexact(settings: Mapping[str, str]) -> dict[str, str]:
    """Return the settings with which training has state that is not in the model."""
    found = {
        name: f"{float(settings[name]):g}"
        for name, exact in _EXACT_AT.items()
        if float(settings.get(name, exact)) != exact
    }
    return found | {name: value for name, value in _INEXACT_CHOICES if settings.get(name) == value}
