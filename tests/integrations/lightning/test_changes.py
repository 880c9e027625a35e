"""Callbacks that change the schedulers, the model or the optimizers during the run."""

from functools import partial

import lightning
import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader
from typer.testing import CliRunner

import wdcp
from tests.helpers import assert_same, steps
from tests.integrations.lightning.jobs import Crash, Fault
from wdcp.cli import app
from wdcp.integrations.lightning import WdcpCheckpoint

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore::UserWarning")

STEPS = 12  # Four epochs of three.


class Small(lightning.LightningModule):
    def __init__(self, norm=False, schedule="epoch", lr=0.01):
        super().__init__()
        self.save_hyperparameters()
        self.layer, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4) if norm else nn.Identity()

    def training_step(self, batch):
        return (self.norm(self.layer(batch)) - batch.sin()).square().mean()

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.lr)
        if self.hparams.schedule == "cycle":
            total = self.trainer.estimated_stepping_batches
            cycle = lr_scheduler.OneCycleLR(optimizer, 0.1, total)
            return [optimizer], [{"scheduler": cycle, "interval": "step"}]
        return [optimizer], [lr_scheduler.StepLR(optimizer, 1, 0.5)] * bool(self.hparams.schedule)


def fit(folder, made=(), fault=None, *, saving=True, skip=(), ckpt_path=None, **model):
    torch.manual_seed(0)
    net, ours = Small(**model), [WdcpCheckpoint(folder / "run", skip=skip)] * saving
    made = [make() for make in made]
    trainer = lightning.Trainer(
        callbacks=[*ours, *made, fault or Fault()],
        default_root_dir=folder,
        max_epochs=4,
        accelerator="cpu",
        logger=False,
        enable_checkpointing=any(isinstance(one, callbacks.Checkpoint) for one in made),
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(net, DataLoader(torch.randn(12, 4), 4, shuffle=True), ckpt_path=ckpt_path)
    return {
        "model": dict(net.state_dict()),
        "optimizers": [one.state_dict() for one in trainer.optimizers],
        "schedulers": [one.scheduler.state_dict() for one in trainer.lr_scheduler_configs],
        "step": trainer.global_step,
    }


def crash(folder, made, step, **settings):
    with pytest.raises(Crash):
        fit(folder, made, Fault("batch", step), **settings)


def warnings_in(caplog):
    return [one.message for one in caplog.records if one.name == "wdcp" and one.levelno >= 30]


class Change(lightning.Callback):
    """Calls `change` as the second epoch starts, and in the hook `again` of a later resume."""

    def __init__(self, change, again=None):
        self.change, self.again = change, again

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1:
            self.change(trainer, module)

    def on_train_start(self, trainer, module):
        if self.again == "start" and trainer.global_step > 3:
            self.change(trainer, module)

    def on_load_checkpoint(self, trainer, module, checkpoint):
        if self.again == "load" and checkpoint["global_step"] > 3:
            self.change(trainer, module)


def add_cosine(trainer, module):
    cosine = lr_scheduler.CosineAnnealingLR(trainer.optimizers[0], 9)
    trainer.lr_scheduler_configs.append(LRSchedulerConfig(cosine, interval="step"))


def swap_for_lambda(trainer, module):
    decay = lr_scheduler.LambdaLR(trainer.optimizers[0], lambda step: 0.8**step)
    trainer.lr_scheduler_configs[0] = LRSchedulerConfig(decay, interval="step")


def swap_for_sgd(trainer, module):
    trainer.optimizers = [torch.optim.SGD(module.parameters(), 0.1, momentum=0.9)]
    trainer.lr_scheduler_configs.clear()


def normalise(trainer, module):
    parametrizations.spectral_norm(module.layer)


class PruneEachEpoch(lightning.Callback):
    def on_train_epoch_start(self, trainer, module):
        prune.l1_unstructured(module.layer, "weight", 2)


class FindAgain(callbacks.LearningRateFinder):
    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1:
            self.lr_find(trainer, module)


SWA = partial(callbacks.StochasticWeightAveraging, 0.05, swa_epoch_start=2, annealing_epochs=2)
PRUNING = partial(callbacks.ModelPruning, "l1_unstructured", amount=0.2)
EXACT = {
    "averaging": (SWA, {}),
    "averaging with batch norm and no scheduler": (SWA, {"norm": True, "schedule": None}),
    "an added scheduler": (partial(Change, add_cosine), {}),
    "lottery tickets": (PRUNING, {}),
    "pruning": (partial(PRUNING, use_lottery_ticket_hypothesis=False), {}),
    "pruning as an epoch starts": (PruneEachEpoch, {}),
    "rate finder": (partial(callbacks.LearningRateFinder, num_training_steps=14), {}),
    "rate finder within the run": (partial(FindAgain, num_training_steps=14), {}),
    "a schedule from the length of the data": (lightning.Callback, {"schedule": "cycle"}),
}


@pytest.mark.parametrize(("make", "settings"), EXACT.values(), ids=EXACT)
def test_a_change_is_repeated_exactly_and_without_a_warning(tmp_path, caplog, make, settings):
    expected = fit(tmp_path, [make], saving=False, **settings)
    for step in 1, 4, 6, 8:
        crash(tmp_path, [make], step, **settings)
        assert steps(tmp_path / "run")[-1] == step
    assert_same(fit(tmp_path, [make], **settings), expected)
    assert_same(fit(tmp_path, [make], **settings)["model"], expected["model"])
    assert warnings_in(caplog) == []


@pytest.mark.parametrize(
    ("change", "named", "again", "hook"),
    [
        (swap_for_lambda, "LambdaLR", "start", "on_train_start"),
        (swap_for_sgd, "optimizers.0", "load", "on_load_checkpoint"),
        (normalise, "model.layer", "load", "on_load_checkpoint"),
    ],
)
def test_another_change_is_named_once_and_its_way_out_works(
    tmp_path, caplog, change, named, again, hook
):
    plain, repeating = [partial(Change, change)], [partial(Change, change, again)]
    crash(tmp_path, plain, 3)
    assert warnings_in(caplog) == []
    crash(tmp_path, plain, 5)
    with pytest.raises(wdcp.MismatchError, match=f"{named}.*{hook}"):
        fit(tmp_path, plain)
    crash(tmp_path, repeating, 9)
    assert_same(fit(tmp_path, repeating), fit(tmp_path, plain, saving=False))
    (warning,) = warnings_in(caplog)
    assert named in warning
    assert hook in warning


class Once(lightning.Callback):
    done = False

    def on_train_epoch_start(self, trainer, module):
        if not self.done:
            self.done = True
            add_cosine(trainer, module)


class PruneAtStart(lightning.Callback):
    on_train_start = PruneEachEpoch.on_train_epoch_start


@pytest.mark.parametrize(("kind", "named"), [(Once, "Once.done"), (PruneAtStart, "second time")])
def test_a_callback_that_would_make_its_change_twice_is_named(tmp_path, caplog, kind, named):
    crash(tmp_path, [kind], 2)
    (warning,) = warnings_in(caplog)
    assert named in warning


@pytest.mark.parametrize(
    ("name", "others"),
    [("5", []), ("6", [partial(callbacks.EMAWeightAveraging, decay=0.5)])],
    ids=["within an epoch", "at its end"],
)
def test_an_imported_file_resumes_as_with_ckpt_path(tmp_path, caplog, name, others):
    when = {"every_n_train_steps": 5} if name == "5" else {}
    files = partial(callbacks.ModelCheckpoint, tmp_path, "{step}", save_top_k=-1, **when)
    fit(tmp_path, [files, *others], saving=False)
    path, made = tmp_path / f"step={name}.ckpt", [files, *others]
    expected = fit(tmp_path, made, saving=False, ckpt_path=path)
    imported = CliRunner().invoke(app, ["import", str(path), str(tmp_path / "run")])
    assert imported.exit_code == 0, imported.output

    with pytest.raises(wdcp.UsageError, match="--skip"):
        fit(tmp_path, made, skip="model.layer")
    for step in int(name), 7, 10:
        crash(tmp_path, made, step)
    assert_same(fit(tmp_path, made), expected)
    assert steps(tmp_path / "run") == [*range(int(name), STEPS + 1)]
    assert {"model", "optimizers", "progress"} <= wdcp.load(tmp_path / "run").keys()
    assert warnings_in(caplog) == []


def test_a_dotted_name_skips_one_setting(tmp_path, caplog):
    crash(tmp_path, [], 4, schedule=None)
    result = fit(tmp_path, schedule=None, lr=0.5, skip="optimizers.0.param_groups.*lr")
    (optimizer,) = result["optimizers"]
    assert (optimizer["param_groups"][0]["lr"], optimizer["state"][0]["step"]) == (0.5, STEPS)
    assert warnings_in(caplog) == []


def test_a_crash_in_the_extra_epoch_for_batch_norm(tmp_path):
    crash(tmp_path, [SWA], STEPS, norm=True)
    assert_same(fit(tmp_path, [SWA], norm=True), fit(tmp_path, [SWA], saving=False, norm=True))


def test_a_tuner_saves_nothing(tmp_path):
    trainer = lightning.Trainer(
        callbacks=[WdcpCheckpoint(tmp_path / "run")],
        default_root_dir=tmp_path,
        max_epochs=1,
        barebones=True,
    )
    net, loader = Small(), DataLoader(torch.randn(12, 4), 4)
    Tuner(trainer).lr_find(net, loader, num_training=5, update_attr=False)
    assert not (tmp_path / "run").exists()
    trainer.fit(net, loader)
    assert steps(tmp_path / "run") == [1, 2, 3]
