"""A run that is interrupted and resumed is compared with one without wdcp."""

import signal

import lightning
import pytest
import torch
from torch import nn

import wdcp
from tests.forks import launch
from tests.helpers import assert_same, catalog, steps
from tests.integrations.lightning.jobs import (
    BATCHES,
    EPOCHS,
    EXTRAS,
    LOADERS,
    STEPS,
    Crash,
    Fault,
    Net,
    Rows,
    fit,
    fit_in_process,
    unbroken,
)
from wdcp.integrations.lightning import WdcpCheckpoint

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore::UserWarning")


@pytest.mark.parametrize(
    "settings",
    [
        *({"loader": name} for name in LOADERS if name != "workers"),
        {"loader": "workers", "num_sanity_val_steps": 0},
        {"loader": "noisy", "reload_dataloaders_every_n_epochs": 2},
        {"schedule": "epoch", "check_val_every_n_epoch": 2},
        {"schedule": "plateau", "val_check_interval": 3},
        {"max_steps": 8, "max_epochs": -1, "limit_train_batches": 7},
        *({"extra": name} for name in EXTRAS if name not in ("stop", "manual")),
    ],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_a_run_that_crashes_again_and_again_ends_as_an_unbroken_one(folder, settings):
    for step in 1, 3, 4, 5, 7:
        with pytest.raises(Crash):
            fit(folder, Fault("batch", step), **settings)
        assert steps(folder)[-1] == step
    assert_same(fit(folder, **settings), unbroken(**settings))


def test_a_staged_run_that_crashes_ends_as_an_unbroken_one(folder):
    options = {"staging": folder.with_name("fast")}
    with pytest.raises(Crash):
        fit(folder, Fault("batch", 4), options=options)
    assert steps(folder)[-1] == 4
    assert_same(fit(folder, options=options), unbroken())
    assert not list(options["staging"].iterdir())


def test_a_thawed_layer_goes_on_training_when_the_optimizers_are_skipped(folder, caplog):
    for step, skip in (4, []), (5, ["optimizers"]):
        with pytest.raises(Crash):
            fit(folder, Fault("batch", step), extra="thaw", options={"skip": skip})
    (optimizer,) = fit(folder, extra="thaw")["optimizers"]
    _, thawed = optimizer["param_groups"]
    assert optimizer["state"][thawed["params"][0]]["step"] == STEPS - 4
    assert not [one for one in caplog.records if one.name == "wdcp" and one.levelno >= 30]


def test_manual_optimization_counts_the_batches_that_stepped(folder):
    with pytest.raises(Crash):
        fit(folder, Fault("batch", 8), extra="manual")
    assert steps(folder) == [1, 2, 3, 4]
    assert_same(fit(folder, extra="manual"), unbroken(extra="manual"))


@pytest.mark.parametrize("ranks", [1, 2])
def test_killed_within_an_epoch_and_at_its_end_and_preempted(tmp_path, server, ranks):
    url = server.url(f"lightning{ranks}") if ranks > 1 else tmp_path / "run"

    def run(url, name, *fault):
        return launch(fit_in_process, url, tmp_path / name, fault, schedule="plateau", ranks=ranks)

    assert run(None, "unbroken") == [0] * ranks
    assert run(url, "resumed", "batch", 2, signal.SIGKILL)[-1] == -signal.SIGKILL
    assert run(url, "resumed", "batch", 3, signal.SIGTERM) == [143] * ranks
    assert steps(url)[-1] in (4, 5)  # The other rank may have begun the next step.
    assert run(url, "resumed", "validation", 6, signal.SIGKILL)[-1] == -signal.SIGKILL
    assert run(url, "resumed") == [0] * ranks
    for rank in range(ranks):
        resumed, expected = (torch.load(tmp_path / f"{n}{rank}") for n in ("resumed", "unbroken"))
        assert_same(resumed, expected)
        assert [event for event, *_ in resumed["diary"]] == ["start", "validated", "end"] * EPOCHS
    if ranks > 1:
        with pytest.raises(wdcp.MismatchError, match="skip"):
            fit(url, schedule="plateau", max_epochs=4)
        per_rank = ["data", "metrics", "extras", "schedulers"]
        fit(url, schedule="plateau", max_epochs=4, options={"skip": per_rank})
        assert steps(url)[-1] == STEPS + 3


@pytest.mark.parametrize("settings", [{}, {"max_steps": 4}, {"extra": "stop"}], ids=str)
def test_a_finished_script_trains_nothing_and_can_be_extended(folder, settings):
    finished = fit(folder, **settings)
    assert_same(dict(wdcp.load(folder, only="model")["model"]), finished["model"])
    before, counter = catalog(folder), Fault()
    assert_same(fit(folder, counter, **settings)["model"], finished["model"])
    assert (counter.batches, catalog(folder)) == (0, before)
    assert_same(fit(folder, max_epochs=4, options={"skip": "stopped"}), unbroken(max_epochs=4))


def test_other_data_or_another_model_is_refused_and_the_way_out_works(folder):
    with pytest.raises(Crash):
        fit(folder, Fault("batch", 4))
    with pytest.raises(wdcp.MismatchError, match=r"model\.head\.weight"):
        fit(folder, width=9)
    with pytest.raises(wdcp.MismatchError, match='skip="data"'):
        fit(folder, limit_train_batches=5)
    counter = Fault()
    fit(folder, counter, limit_train_batches=5, options={"skip": "data"})
    assert (counter.batches, steps(folder)[-1]) == (10, 8)


def test_a_run_that_is_not_lightnings_is_refused_for_all_that_differs(folder):
    with wdcp.Checkpointer(folder, {"model": nn.Linear(1, 1)}) as checkpoints:
        checkpoints.save(1)
    with pytest.raises(wdcp.MismatchError, match=r"model\.weight: saved, but not in the model"):
        fit(folder)


def test_one_trainer_can_fit_again_after_a_crash(folder):
    handler = signal.getsignal(signal.SIGTERM)
    trainer = lightning.Trainer(
        callbacks=[WdcpCheckpoint(folder), Fault("batch", 3)], max_epochs=2, barebones=True
    )
    net, rows = Net("step", 8), Rows("plain", 1)
    with pytest.raises(Crash):
        trainer.fit(net, rows)
    trainer.fit(net, rows)
    assert steps(folder) == list(range(1, 2 * BATCHES + 1))
    assert signal.getsignal(signal.SIGTERM) == handler
