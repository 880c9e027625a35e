"""LightGBM's `train`, saving every round and resuming. It needs no torch."""

import logging
import os
import re
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import lightgbm
import numpy as np
from lightgbm.callback import CallbackEnv, EarlyStopException

from wdcp import UsageError
from wdcp.integrations._boosting import Results, Rounds, open_rounds, warn_if_inexact

__all__ = ["train"]

_Callback = Callable[[CallbackEnv], None]
# LightGBM's names for the parameters that are read here. The main name comes first.
_ROUNDS = (
    *("num_iterations", "num_iteration", "n_iter", "num_tree", "num_trees", "num_round"),
    *("num_rounds", "nrounds", "num_boost_round", "n_estimators", "max_iter"),
)
_PATIENCE = ("early_stopping_round", "early_stopping_rounds", "early_stopping", "n_iter_no_change")
_BOOSTING = ("boosting", "boosting_type", "boost")
_VERBOSITY = ("verbosity", "verbose")
_INEXACT_CHOICES = (
    ("boosting", "dart"),
    ("data_sample_strategy", "goss"),
    ("extra_trees", "1"),
    ("linear_tree", "1"),
    ("objective", "rank_xendcg"),
)
# The state of these callbacks follows from the evaluation history.
_STOPPER, _RECORDER = type(lightgbm.early_stopping(1)), type(lightgbm.record_evaluation({}))
_NEEDS_RAW_DATA = (
    "LightGBM needs the raw data to resume, and a Dataset has none. Pass new Datasets that are "
    "made from arrays or text files, or make them with free_raw_data=False."
)

logger = logging.getLogger("wdcp")


def train(
    params: dict[str, Any],
    train_set: lightgbm.Dataset,
    num_boost_round: int = 100,
    valid_sets: list[lightgbm.Dataset] | None = None,
    valid_names: list[str] | None = None,
    feval: Any = None,
    init_model: str | Path | lightgbm.Booster | None = None,
    keep_training_booster: bool = False,
    callbacks: list[_Callback] | None = None,
    *,
    url: str | os.PathLike[str],
    **options: Any,
) -> lightgbm.Booster:
    """Do what `lightgbm.train` does, saving each round to the run at `url` and resuming from it.

    The options are those of `wdcp.Checkpointer` and its `steps()`. See `docs/boosters.md`.
    """
    if _param(params, _BOOSTING, "") in ("rf", "random_forest"):
        raise UsageError("LightGBM cannot resume a random forest. Use lightgbm.train.")
    ordered = _in_order([*(callbacks or ()), *_early_stopping(params)])
    # LightGBM would make its own callback from these, which would know only the new rounds.
    params = {name: value for name, value in params.items() if name not in _PATIENCE}
    others = [valid_sets] if isinstance(valid_sets, lightgbm.Dataset) else valid_sets or []
    datasets = [one for one in {train_set, *others} if isinstance(one, lightgbm.Dataset)]
    total = _param(params, _ROUNDS, num_boost_round)
    with open_rounds("lightgbm", url, total, options) as rounds, ExitStack() as stack:
        saving = _Saving(rounds, ordered)
        if rounds.resumed and rounds.is_over and not keep_training_booster:
            booster = lightgbm.Booster(model_str=rounds.model)
            saving.begin(CallbackEnv(booster, params, 0, 0, 0, None))
            return _finished(rounds, booster, keep_all=False)
        if not all(map(_has_raw_data, datasets)):
            if rounds.resumed:
                raise UsageError(_NEEDS_RAW_DATA)
            logger.warning("%s", _NEEDS_RAW_DATA)
        if rounds.resumed:
            for one in datasets:
                stack.enter_context(_resuming(one, init_model is None, keep_training_booster))
            # A Dataset would keep a pointer into a Booster, but loads a file for itself.
            init_model = Path(stack.enter_context(TemporaryDirectory()), "model.txt")
            init_model.write_bytes(rounds.model.encode())
        try:
            return lightgbm.train(
                params,
                train_set,
                num_boost_round,
                valid_sets,
                valid_names,
                feval=feval,
                init_model=init_model,
                keep_training_booster=keep_training_booster,
                callbacks=[_Hook(saving.before_round, True), _Hook(saving.after_round, False)],
            )
        except _NothingToTrain as over:
            return _finished(rounds, over.args[0], keep_all=keep_training_booster)


class _NothingToTrain(Exception):
    """Takes the booster out of LightGBM's loop, which cannot end before its first round."""


class _Hook:
    def __init__(self, call: _Callback, before_iteration: bool) -> None:
        self._call, self.before_iteration = call, before_iteration

    def __call__(self, env: CallbackEnv) -> None:
        self._call(env)


class _Saving:
    """Calls the other callbacks as an unbroken run would, and saves after them."""

    def __init__(self, rounds: Rounds, callbacks: list[_Callback]) -> None:
        self._rounds, self._callbacks = rounds, callbacks
        self._before = [one for one in callbacks if getattr(one, "before_iteration", False)]
        self._after = [one for one in callbacks if one not in self._before]
        self._replayed = [one for one in callbacks if isinstance(one, _STOPPER | _RECORDER)]

    def begin(self, env: CallbackEnv) -> None:
        """Bring the booster's parameters and the callbacks to where the saved rounds left them."""
        rounds, booster = self._rounds, env.model
        assert isinstance(booster, lightgbm.Booster)
        rounds.notes.setdefault("first", env.begin_iteration)
        initial = dict(booster.params)

        def changed_params() -> dict[str, Any]:
            return {key: one for key, one in booster.params.items() if one is not initial.get(key)}

        rounds.attach(booster.model_to_string, changed_params, self._callbacks)
        for done, results in enumerate(rounds.history):
            for callback in self._replayed if results else ():
                # A run that is over has its verdict, and any other goes on for a round at least.
                if isinstance(callback, _RECORDER) or not rounds.is_over:
                    with suppress(EarlyStopException):
                        callback(self._unbroken(env, done, _as_results(results)))
        if not rounds.is_over:
            warn_if_inexact("LightGBM", _inexact(booster))
        if rounds.resumed and not rounds.is_over:
            booster.reset_parameter(rounds.notes["params"])
            env.params.update(rounds.notes["params"])

    def before_round(self, env: CallbackEnv) -> None:
        if env.iteration == env.begin_iteration:
            self.begin(env)
            if self._rounds.is_over:
                raise _NothingToTrain(env.model)
        for callback in self._before:
            callback(self._unbroken(env, self._rounds.done, None))

    def after_round(self, env: CallbackEnv) -> None:
        rounds, results = self._rounds, env.evaluation_result_list or []
        if self._replayed:
            rounds.check_metrics(results)
        # A best iteration of -1 ends LightGBM's loop just as running out of rounds does.
        end, stopped = EarlyStopException(-1, results), False
        try:
            for callback in self._after:
                callback(self._unbroken(env, rounds.done, results))
        except EarlyStopException as stop:
            # Early stopping also raises this in the last round, but that run can be extended.
            end, stopped = stop, rounds.done + 1 < rounds.total
        rounds.notes["best"] = end.best_iteration + 1, [tuple(one) for one in end.best_score]
        rounds.round_done(results, stopped=stopped)
        if rounds.is_over:
            rounds.end()
            raise end

    def _unbroken(self, env: CallbackEnv, done: int, results: Any) -> CallbackEnv:
        """Return what a callback would be given after `done` rounds of an unbroken run."""
        first = self._rounds.notes["first"]
        return replace(
            env,
            iteration=first + done,
            begin_iteration=first,
            end_iteration=first + self._rounds.total,
            evaluation_result_list=results,
        )


def _finished(rounds: Rounds, booster: lightgbm.Booster, *, keep_all: bool) -> lightgbm.Booster:
    """Return the booster of a run that was over already, as LightGBM returned it then."""
    rounds.end()
    booster.best_iteration, results = rounds.notes["best"]
    booster.best_score = defaultdict(OrderedDict)
    for data, metric, value, *_ in results:
        booster.best_score[data][metric] = value
    return booster if keep_all else booster.model_from_string(booster.model_to_string())


@contextmanager
def _resuming(dataset: lightgbm.Dataset, add_scores: bool, stays_in_use: bool) -> Iterator[None]:
    """Keep a Dataset's `init_score`, which LightGBM replaces with the saved model's predictions.

    Afterwards, make the Dataset as it was, since the script may train on it again.
    """
    scores, predictor = dataset.init_score, getattr(dataset, "_predictor", None)
    undo = ExitStack()

    def set_init_score(predicted: Any) -> lightgbm.Dataset:
        # A subset gets its scores from its parent, and only when it is constructed.
        own = dataset.get_field("init_score") if scores is None else scores
        undo.callback(setattr, dataset, "init_score", scores)
        undo.callback(dataset.set_field, "init_score", own)
        if add_scores and own is not None:
            predicted = np.asarray(own, np.float64).ravel(order="F") + predicted
        return type(dataset).set_init_score(dataset, predicted)

    with undo:
        vars(dataset)["set_init_score"] = set_init_score
        undo.callback(vars(dataset).pop, "set_init_score")
        if not stays_in_use:
            undo.callback(setattr, dataset, "_predictor", predictor)
        yield


def _has_raw_data(dataset: lightgbm.Dataset) -> bool:
    """Return whether LightGBM can predict on a Dataset, as it must in order to resume."""
    data = dataset.data
    if data is None and dataset.used_indices is not None and dataset.reference:
        return not dataset.reference.free_raw_data and _has_raw_data(dataset.reference)
    if isinstance(data, str | Path):
        with suppress(OSError), open(data, "rb") as file:
            return b"LightGBM_Binary_File_Token" not in file.read(64)
    first = data[0] if isinstance(data, list) and data else data
    return first is not None and not isinstance(first, lightgbm.Sequence)


def _param(params: Mapping[str, Any], names: Sequence[str], default: Any) -> Any:
    return next((params[name] for name in names if params.get(name) is not None), default)


def _early_stopping(params: Mapping[str, Any]) -> list[_Callback]:
    """Return the callback that these parameters ask for, if any."""
    if (patience := _param(params, _PATIENCE, 0)) <= 0:
        return []
    first_only, verbose = params.get("first_metric_only", False), _param(params, _VERBOSITY, 1) > 0
    min_delta = params.get("early_stopping_min_delta", 0.0)
    return [lightgbm.early_stopping(patience, first_only, verbose, min_delta)]


def _in_order(callbacks: list[_Callback]) -> list[_Callback]:
    """Sort callbacks as LightGBM does. Those with no `order` of their own come first."""
    orders = {one: vars(one).get("order", at - len(callbacks)) for at, one in enumerate(callbacks)}
    return sorted(orders, key=orders.__getitem__)


def _as_results(results: Results) -> list[Any]:
    kind = getattr(lightgbm, "EvalResult", None)  # Before version 4.7, a result is a tuple.
    return [kind(*one) if kind else tuple(one) for one in results]


def _inexact(booster: lightgbm.Booster) -> dict[str, str]:
    """Return the settings with which training has state that is not in the model."""
    # A model's text lists every parameter under its main name.
    settings = dict(re.findall(r"^\[(\w+): (.+)\]$", booster.model_to_string(1), re.MULTILINE))
    fractions = ["feature_fraction", "feature_fraction_bynode"]
    if settings["bagging_freq"] != "0":
        fractions += ["bagging_fraction", "pos_bagging_fraction", "neg_bagging_fraction"]
    names = [name for name in fractions if float(settings[name]) < 1]
    names += [name for name, value in _INEXACT_CHOICES if settings.get(name) == value]
    names += [name for name in settings if name.startswith("cegb_penalty_feature_")]
    if settings.get("use_quantized_grad") == settings.get("stochastic_rounding") == "1":
        names.append("use_quantized_grad")
    found = {name: settings[name] for name in names}
    has_positions = getattr(booster.train_set, "position", None) is not None
    return found | ({"position": "..."} if has_positions else {})
