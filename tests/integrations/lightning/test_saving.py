"""Which steps are saved, with which metrics, and at what size."""

import json

import pytest
from lightning.pytorch import callbacks
from typer.testing import CliRunner

import wdcp
from tests.forks import launch
from tests.helpers import assert_same, catalog, steps
from tests.integrations.lightning.jobs import (
    STEPS,
    fit,
    fit_in_process,
)
from wdcp.cli import app

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore::UserWarning")


@pytest.mark.parametrize("ranks", [1, 2])
def test_deltas_are_predicted_and_ddp_is_stored_once(tmp_path, folder, ranks):
    width = 768
    settings = {"width": width, "max_epochs": 4, "ranks": ranks}
    assert launch(fit_in_process, folder, tmp_path / "out", **settings) == [0] * ranks
    listed = json.loads(CliRunner().invoke(app, ["list", str(folder), "--json"]).stdout)
    deltas = listed[2:]
    state_bytes = 12 * width * (width + 36)
    assert all(one["kind"] == "delta" for one in deltas)
    assert all(one["state_bytes"] < 1.05 * state_bytes for one in deltas)
    ratio = sum(one["state_bytes"] for one in deltas) / sum(one["stored_bytes"] for one in deltas)
    print(f"ratio {ratio:.2f}")
    assert ratio >= 3.2


def test_a_score_goes_with_the_step_that_earned_it(folder):
    diary = fit(folder, options={"window": 1, "keep_older": 0, "keep_best": ("val_loss", "min", 2)})
    scores = {step: one["val_loss"] for event, _, step, one, _ in diary["diary"] if event == "end"}
    kept = {one.step: one.metrics["val_loss"] for one in catalog(folder).timeline}
    assert kept == {step: scores[step] for step in (*sorted(scores, key=scores.get)[:2], STEPS)}


def test_validation_and_the_end_are_saved_off_the_interval(folder):
    fit(folder, max_steps=7, options={"every": 4})
    assert steps(folder) == [3, 4, 6, 7]
    assert [one.step for one in catalog(folder).timeline if "val_loss" in one.metrics] == [3, 6]
    assert all("loss" in one.metrics for one in catalog(folder).timeline)


@pytest.mark.parametrize("max_steps", [3, 4])
def test_the_last_step_is_saved_again_only_to_make_it_exact(tmp_path, max_steps):
    fit(tmp_path / "exact", max_steps=max_steps)
    assert [one.id for one in catalog(tmp_path / "exact").timeline] == [*range(1, max_steps + 1)]

    done = fit(tmp_path / "near", max_steps=max_steps, options={"tolerance": 0.01})
    assert_same(dict(wdcp.load(tmp_path / "near", max_steps, exact=True)["model"]), done["model"])


def test_a_stop_between_steps_is_saved(folder):
    def stop(trainer, module, outputs, batch, index):
        trainer.should_stop = index == 3

    fit(folder, callbacks=[callbacks.LambdaCallback(on_train_batch_end=stop)])
    assert (steps(folder), wdcp.load(folder)["stopped"]) == ([1], {"should_stop": True})
