"""Lightning's Trainer. A run that is broken and resumed is compared with one without wdcp."""

import json
import os
import runpy
import signal
import sys
import warnings
from functools import cache

import lightning
import pytest
import torch
import torchmetrics
from lightning.pytorch import callbacks, strategies
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader
from typer.testing import CliRunner

import wdcp
from tests.forks import launch
from tests.helpers import ROOT, assert_same, catalog, snippets, steps
from tests.s3_server import free_ports
from wdcp.cli import app
from wdcp.integrations.lightning import WdcpCheckpoint

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore::UserWarning")

# Seven batches in groups of three make three steps an epoch, the last from one batch.
EPOCHS, BATCHES, STEPS = 3, 7, 9


class Crash(Exception):
    pass


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows[torch.randperm(len(self.rows))])


class Tape:
    """A loader without a length, which only its own state can put back in place."""

    def __init__(self, rows):
        self.rows, self.used, self.end = rows, 0, BATCHES

    def __iter__(self):
        while self.used < self.end:
            self.used += 1
            yield self.rows[:4] * self.used / 10
        self.end += BATCHES

    def state_dict(self):
        return {"used": self.used, "end": self.end}

    def load_state_dict(self, state):
        self.used, self.end = state["used"], state["end"]


def shuffled(rows, kind=DataLoader, **options):
    return kind(rows, batch_size=4, shuffle=True, **options)


LOADERS = {
    "plain": shuffled,
    "generator": lambda rows: shuffled(rows, generator=torch.Generator().manual_seed(1)),
    "workers": lambda rows: shuffled(rows, num_workers=1, persistent_workers=True),
    "stateful": lambda rows: shuffled(rows, StatefulDataLoader),
    "stream": lambda rows: DataLoader(Stream(rows), batch_size=4),
    "tape": Tape,
    "cycled": lambda rows: [shuffled(rows), shuffled(rows[:8])],
    "noisy": lambda rows: shuffled(rows + torch.randn_like(rows)),
}


class Rows(lightning.LightningDataModule):
    def __init__(self, loader, ranks):
        super().__init__()
        self.loader, self.seen = loader, 0
        self.rows = torch.randn(4 * BATCHES * ranks, 16)

    def train_dataloader(self):
        return LOADERS[self.loader](self.rows)

    def val_dataloader(self):
        return LOADERS["workers" if self.loader == "workers" else "plain"](self.rows[:8])

    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.seen += self.trainer.training
        return sum(batch) if isinstance(batch, list) else batch

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


class Net(lightning.LightningModule):
    def __init__(self, schedule, width):
        super().__init__()
        self.schedule, self.diary = schedule, []
        self.body = nn.Sequential(
            nn.Linear(16, width), nn.BatchNorm1d(width), nn.Dropout(0.2), nn.Linear(width, width)
        )
        self.head, self.mean = nn.Linear(width, 16), torchmetrics.MeanMetric()

    def loss(self, batch):
        return (self.head(self.body(batch).tanh()) - batch.sin()).square().mean()

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss, on_step=True, on_epoch=True)
        self.mean(loss)
        self.log("mean", self.mean, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch + torch.randn_like(batch)), sync_dist=True)

    def note(self, event):
        metrics = {name: float(one) for name, one in self.trainer.callback_metrics.items()}
        self.diary.append((event, self.current_epoch, self.global_step, metrics, torch.rand(())))

    def on_train_start(self):
        torch.rand(())

    def on_train_epoch_start(self):
        self.note("start")

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            self.note("validated")

    def on_train_epoch_end(self):
        self.note("end")

    def on_save_checkpoint(self, checkpoint):
        checkpoint["diary"] = self.diary

    def on_load_checkpoint(self, checkpoint):
        self.diary = checkpoint["diary"]

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(one for one in self.parameters() if one.requires_grad)
        if self.schedule == "plateau":
            scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
            return [optimizer], [{"scheduler": scheduler, "monitor": "loss_epoch"}]
        scheduler = lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": self.schedule}]


class TwoOptimizers(Net):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch, batch_idx))
        if batch_idx % 3 == 2 or self.trainer.is_last_batch:
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.AdamW(part.parameters()) for part in (self.body, self.head)]


class Thaw(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.body, train_bn=False)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.body, optimizer)


class Fault(lightning.Callback):
    """Strikes the last rank at the first such hook after `step` steps, and counts batches."""

    def __init__(self, hook=None, step=None, number=None):
        self.at, self.number, self.batches = (hook, step), number, 0

    def strike(self, trainer, hook):
        if (hook, trainer.global_step) == self.at and trainer.global_rank == trainer.world_size - 1:
            self.at = None
            if not self.number:
                raise Crash
            os.kill(os.getpid(), self.number)

    def on_train_batch_start(self, trainer, *_):
        self.batches += 1
        self.strike(trainer, "batch")

    def on_validation_batch_start(self, trainer, *_):
        self.strike(trainer, "validation")


class Launched(LightningEnvironment):
    creates_processes_externally = True


EXTRAS = {
    "stop": lambda: {"callbacks": [callbacks.EarlyStopping("val_loss", min_delta=9, patience=1)]},
    "average": lambda: {"callbacks": [callbacks.EMAWeightAveraging(decay=0.5)]},
    "thaw": lambda: {"callbacks": [Thaw()]},
    "groups": lambda: {
        "callbacks": [callbacks.GradientAccumulationScheduler({0: 3, 1: 2})],
        "accumulate_grad_batches": 1,
    },
    "scaler": lambda: {
        "plugins": MixedPrecision(
            "16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=4, growth_interval=2)
        )
    },
    "manual": lambda: {"accumulate_grad_batches": 1},
}


def fit(url, fault=None, *, loader="plain", schedule="step", extra=None, width=8, **settings):
    """Train, and return all that the run ended with. `options` go to wdcp."""
    ranks, options = int(os.environ.get("WORLD_SIZE", 1)), settings.pop("options", {})
    torch.manual_seed(0)
    net, rows = (TwoOptimizers if extra == "manual" else Net)(schedule, width), Rows(loader, ranks)
    torch.manual_seed(int(os.environ.get("RANK", 0)))
    settings = {
        "max_epochs": EPOCHS,
        "accumulate_grad_batches": 3,
        "enable_progress_bar": False,
        **(EXTRAS[extra]() if extra else {}),
        **settings,
    }
    if ranks > 1:
        settings |= {"strategy": "ddp", "devices": ranks, "plugins": Launched()}
    ours = [WdcpCheckpoint(url, **options)] if url else []
    trainer = lightning.Trainer(
        callbacks=[*ours, fault or Fault(), *settings.pop("callbacks", [])],
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        **settings,
    )
    trainer.fit(net, rows)
    return {
        "model": dict(net.state_dict()),
        "optimizers": [one.state_dict() for one in trainer.optimizers],
        "schedulers": [one.scheduler.state_dict() for one in trainer.lr_scheduler_configs],
        "scaler": trainer.precision_plugin.state_dict(),
        "progress": trainer.fit_loop.state_dict() | {"state_dict": None},
        "diary": net.diary,
        "seen": rows.seen,
        "random": torch.get_rng_state(),
    }


@cache
def unbroken(**settings):
    return fit(None, **settings)


def fit_in_process(url, out, fault=(), **settings):
    warnings.simplefilter("ignore")
    result = fit(url, Fault(*fault), **settings)
    torch.save(result, f"{out}{os.environ.get('RANK', 0)}")
    if torch.distributed.is_initialized():
        torch.distributed.barrier()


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


@pytest.mark.parametrize("settings", [{}, {"max_steps": 4}, {"extra": "stop"}], ids=str)
def test_a_finished_script_trains_nothing_and_can_be_extended(folder, settings):
    finished = fit(folder, **settings)
    assert_same(dict(wdcp.load(folder, only="model")["model"]), finished["model"])
    before, counter = catalog(folder), Fault()
    assert_same(fit(folder, counter, **settings)["model"], finished["model"])
    assert (counter.batches, catalog(folder)) == (0, before)
    assert_same(fit(folder, max_epochs=4, options={"skip": "stopped"}), unbroken(max_epochs=4))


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


def test_a_run_that_is_not_lightnings_is_refused_for_all_that_differs(folder):
    with wdcp.Checkpointer(folder, {"model": nn.Linear(1, 1)}) as checkpoints:
        checkpoints.save(1)
    with pytest.raises(wdcp.MismatchError, match=r"model\.weight: saved, but not in the model"):
        fit(folder)


def test_an_unreachable_server_stops_the_job():
    counter = Fault()
    with pytest.raises(wdcp.UnavailableError):
        fit(f"wdcp://127.0.0.1:{free_ports(1)[0]}/run", counter, options={"timeout": 0.3})
    assert counter.batches == 0


def test_a_fast_dev_run_leaves_no_run(folder):
    fit(folder, fast_dev_run=True)
    assert not folder.exists()


def test_lightnings_own_checkpoints_and_progress_bar_work_alongside(tmp_path, folder):
    def train(url, epochs, fault, **options):
        ours = [WdcpCheckpoint(url)] if url else []
        trainer = lightning.Trainer(
            callbacks=[*ours, fault], max_epochs=epochs, default_root_dir=tmp_path, logger=False
        )
        trainer.fit(Net("step", 8), Rows("plain", 1), **options)
        return trainer

    path = train(None, 1, Fault()).checkpoint_callback.best_model_path
    with pytest.raises(Crash):
        train(folder, 2, Fault("batch", BATCHES + 3), ckpt_path=path, weights_only=False)
    counter = Fault()
    trainer = train(folder, 2, counter, ckpt_path=path, weights_only=False)
    assert (counter.batches, trainer.global_step) == (BATCHES - 3, 2 * BATCHES)
    assert steps(folder)[-1] == BATCHES
    assert torch.load(trainer.checkpoint_callback.best_model_path)["global_step"] == 2 * BATCHES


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


@pytest.mark.parametrize("kind", [strategies.DeepSpeedStrategy, strategies.FSDPStrategy])
def test_sharding_strategies_are_refused(folder, kind):
    trainer = lightning.Trainer(barebones=True)
    # Neither can be built without a GPU.
    trainer._accelerator_connector.strategy = kind.__new__(kind)
    with pytest.raises(wdcp.UsageError, match=kind.__name__):
        WdcpCheckpoint(folder).setup(trainer, Net("step", 8), "fit")


def test_the_page_and_the_example_run_and_run_again(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["lightning_train.py"])
    monkeypatch.setattr(os, "environ", dict(os.environ))  # `seed_everything` writes there.
    (code,) = snippets("docs/lightning.md", "python")
    exec(code, {})
    (commands,) = snippets("docs/lightning.md", "sh")
    for line in commands.splitlines():
        assert CliRunner().invoke(app, line.split()[1:]).exit_code == 0
    assert "layers.0.weight" in torch.load("weights.pt")

    results = []
    for _ in range(2):
        runpy.run_path(str(ROOT / "examples/lightning_train.py"), run_name="__main__")
        results.append(capsys.readouterr().out.splitlines()[-1])
    assert results[0] == results[1]
    assert results[0].startswith(f"step {steps('runs/lightning-example')[-1]}:")
