"""A run of XGBoost or LightGBM that is stopped and resumed ends as the library's own does."""

import os
import runpy
import signal
import subprocess
import sys

import lightgbm
import numpy as np
import pytest
import xgboost

import wdcp
from tests.helpers import ROOT, catalog, cli, no_warnings, snippets, steps, warnings_in
from tests.integrations.boosters import (
    LIBRARIES,
    TRAIN,
    Crash,
    LightGBM,
    X,
    XGBoost,
    Y,
    crash_at,
)

each_library = pytest.mark.parametrize("library", LIBRARIES.values(), ids=LIBRARIES)


def outcome(library, *arguments, **options):
    booster, history = library.train(*arguments, **options)
    return library.describe(booster), history


def crash(library, total, round_, **options):
    with pytest.raises(Crash):
        library.train(total, crash_at(round_), **options)


def never(number, set_rate):
    pytest.fail(f"Round {number} was trained.")


@each_library
@no_warnings()
def test_a_killed_run_ends_as_an_unbroken_one_and_needs_no_torch(library, folder):
    crash(library, 30, 5, url=folder)
    command = [sys.executable, "-m", library.__module__, library.name, folder, "30", "17"]
    killed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert (killed.returncode, killed.stdout) == (-signal.SIGKILL, "False\n"), killed.stderr
    saved, trained = steps(folder)[-1], []

    resumed = outcome(library, 30, lambda number, _: trained.append(number), url=folder)

    assert saved in (16, 17)
    assert trained == list(range(saved, 30))
    assert resumed == outcome(library, 30)
    (scores,) = resumed[1]["valid"].values()
    assert wdcp.checkpoints(folder)[-1].metrics == {library.metric: scores[-1]}


@each_library
def test_a_delta_is_small_and_restore_writes_a_file_that_the_library_opens(library, folder):
    booster, _ = library.train(130, url=folder, window=31)
    deltas = [one for one in wdcp.checkpoints(folder) if one.step >= 100 and one.kind == "delta"]
    model = folder.with_suffix(library.suffix)
    listing_imports = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    imports = cli("restore", folder, "-o", model, check=True, env=listing_imports).stderr.split()

    assert "numpy" in imports
    assert "torch" not in imports
    assert len(deltas) >= 28
    assert 20 * max(one.stored_bytes for one in deltas) <= len(wdcp.load(folder, 100)["model"])
    assert library.describe(library.open(model))[0] == library.describe(booster)[0]


@each_library
@no_warnings()
def test_early_stopping_remembers_the_best_round_and_a_stopped_run_stays_stopped(library, folder):
    unbroken = outcome(library, 200, patience=6)
    (scores,) = unbroken[1]["valid"].values()
    assert len(scores) == np.argmin(scores) + 7 < 200
    crash(library, 200, len(scores) - 3, patience=6, url=folder)

    assert outcome(library, 200, patience=6, url=folder) == unbroken
    assert outcome(library, 200, never, patience=6, url=folder) == unbroken
    assert [one.step for one, _ in wdcp.follow(folder)] == [len(scores)]


@each_library
@pytest.mark.parametrize("patience", [None, 50])
def test_a_finished_run_trains_nothing_until_it_is_extended(library, folder, patience):
    short = outcome(library, 5, patience=patience)

    assert outcome(library, 5, patience=patience, url=folder) == short
    assert outcome(library, 5, never, patience=patience, url=folder) == short
    assert outcome(library, 9, patience=patience, url=folder) == outcome(
        library, 9, patience=patience
    )


@each_library
@no_warnings()
def test_an_initial_model_and_a_schedule_go_on_where_they_were(library, folder):
    def options():
        initial, _ = library.train(4, params={"lambda": 30})
        schedule = library.schedule([0.3 / (1 + n) for n in range(12)])
        return {"initial": initial, "patience": 20, "extra": [schedule]}

    crash(library, 12, 3, url=folder, **options())
    crash(library, 12, 8, url=folder, **options())

    assert outcome(library, 12, url=folder, **options()) == outcome(library, 12, **options())


@each_library
@no_warnings()
def test_a_callback_keeps_its_state_its_changes_and_its_verdict(library, folder):
    class Countdown(library.Callback):
        def __init__(self):
            self.left = 12
            self.order = 25  # LightGBM records a round's metrics before this.

        def hook(self, number, set_rate):
            self.left -= 1
            if self.left in (10, 3):
                set_rate(self.left / 70)
            return not self.left

        def state_dict(self):
            return {"left": self.left}

        def load_state_dict(self, state):
            self.left = state["left"]

    unbroken = outcome(library, 30, extra=[Countdown()])
    crash(library, 30, 4, url=folder, extra=[Countdown()])
    crash(library, 30, 6, url=folder, extra=[Countdown()])

    assert outcome(library, 30, url=folder, extra=[Countdown()], every=5) == unbroken
    assert steps(folder)[-3:] == [6, 10, 12]
    assert outcome(library, 30, never, url=folder) == unbroken


@each_library
def test_a_parameter_that_the_script_changes_takes_effect(library, folder):
    first, _ = library.train(4, url=folder)
    loss = {"objective": "reg:pseudohubererror"} if library is XGBoost else {}
    changed = {"eta": 0.05, "max_depth": 2, **loss}

    resumed, _ = outcome(library, 8, url=folder, params=changed)

    assert resumed == outcome(library, 4, initial=first, params=changed)[0]


@each_library
def test_a_preempted_run_saves_its_round_and_exits(library, folder):
    def preempt(number, set_rate):
        if number == 6:
            os.kill(os.getpid(), signal.SIGUSR1)

    with pytest.raises(SystemExit) as leaving:
        library.train(10, preempt, url=folder, every=100, signals=[signal.SIGUSR1])

    assert (leaving.value.code, steps(folder)) == (128 + signal.SIGUSR1, [7])
    assert outcome(library, 10, url=folder) == outcome(library, 10)


@pytest.mark.parametrize(
    ("library", "params", "named"),
    [
        (XGBoost, {"subsample": 0.8}, "subsample=0.8"),
        (XGBoost, {"colsample_bynode": 0.5}, "colsample_bynode=0.5"),
        (XGBoost, {"booster": "dart", "rate_drop": 0.3}, "rate_drop=0.3"),
        (LightGBM, {"subsample": 0.8, "subsample_freq": 1}, "bagging_fraction=0.8"),
        (LightGBM, {"colsample_bytree": 0.5}, "feature_fraction=0.5"),
        (LightGBM, {"boosting": "goss"}, "goss"),
        (LightGBM, {"subsample": 0.8}, None),  # It does nothing without a frequency.
    ],
)
def test_sampling_is_warned_of_once_in_a_new_run(library, params, named, folder, caplog):
    assert outcome(library, 3, params=params, url=folder) == outcome(library, 3, params=params)

    assert [named in one for one in warnings_in(caplog.records)] == ([True] if named else [])


@each_library
def test_a_run_that_does_not_fit_is_refused_and_kept(library, folder):
    (other,) = set(LIBRARIES.values()) - {library}
    library.train(3, url=folder, patience=5)
    before = catalog(folder)

    with pytest.raises(wdcp.MismatchError, match="Name a new run"):
        other.train(6, url=folder)
    with pytest.raises(wdcp.MismatchError, match=library.metric):
        library.train(6, url=folder, patience=5, valid="other")
    assert catalog(folder) == before


@pytest.mark.parametrize(
    ("library", "params"), [(XGBoost, {"process_type": "update"}), (LightGBM, {"boosting": "rf"})]
)
def test_what_the_library_cannot_resume_is_refused(library, params, folder):
    with pytest.raises(wdcp.UsageError, match=f"Use {library.name}.train"):
        library.train(3, params=params, url=folder)


def test_xgboost_returns_the_best_model_if_asked_and_prints_true_rounds(folder, capsys):
    def extra():
        return [xgboost.callback.EarlyStopping(rounds=5, save_best=True)]

    unbroken = outcome(XGBoost, 200, extra=extra())
    for _ in range(2):
        assert outcome(XGBoost, 200, extra=extra(), url=folder) == unbroken
    data = xgboost.DMatrix(X, Y)
    for total in (2, 3):
        wdcp.integrations.xgboost.train({}, data, total, [(data, "all")], url=f"{folder}-printed")
    assert [line[:3] for line in capsys.readouterr().out.splitlines()] == ["[0]", "[1]", "[2]"]


def test_lightgbm_keeps_the_initial_scores_of_a_dataset_that_is_used_again(folder):
    data = lightgbm.Dataset(X[TRAIN], Y[TRAIN], init_score=Y[TRAIN] / 2, free_raw_data=False)
    (unbroken, *_), _ = outcome(LightGBM, 9, data=data)
    crash(LightGBM, 9, 3, data=data, url=folder)
    crash(LightGBM, 9, 6, data=data, url=folder)

    assert outcome(LightGBM, 9, data=data, url=folder)[0][0] == pytest.approx(unbroken, abs=1e-6)
    assert outcome(LightGBM, 9, data=data)[0][0] == unbroken


def test_lightgbm_says_early_that_it_cannot_resume_without_raw_data(folder, caplog):
    freed = lightgbm.Dataset(X[TRAIN], Y[TRAIN], params={"verbose": -1}).construct()
    short = outcome(LightGBM, 3, data=freed, url=folder)

    assert ["free_raw_data=False" in one for one in warnings_in(caplog.records)] == [True]
    assert outcome(LightGBM, 3, data=freed, url=folder) == short
    with pytest.raises(wdcp.UsageError, match="free_raw_data=False"):
        LightGBM.train(6, data=freed, url=folder)


def test_lightgbm_takes_the_total_from_its_parameters_and_keeps_a_training_booster(folder):
    options = {"params": {"n_estimators": 6}, "keep_training_booster": True, "url": folder}
    crash(LightGBM, 100, 3, **options)
    for _ in range(2):
        booster, _ = LightGBM.train(100, **options)
        booster.update()

        assert booster.predict(X).tolist() == outcome(LightGBM, 7)[0][0]


@no_warnings()
def test_the_page_and_the_example_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["boosters_train.py"])
    exec("\n".join(snippets("docs/boosters.md", "python")), {"x": X, "y": Y})
    for line in "".join(snippets("docs/boosters.md", "sh")).splitlines():
        cli(*line.split()[1:], check=True, cwd=tmp_path)
    runpy.run_path(ROOT / "examples/boosters_train.py", run_name="__main__")

    assert XGBoost.open("model.ubj").num_boosted_rounds() == steps("runs/xgboost")[-1]
    assert LightGBM.open("best.txt").current_iteration() == steps("runs/lightgbm")[-1] - 10
    assert {steps(run)[-1] for run in tmp_path.glob("runs/boosters-example/*")} == {60}
