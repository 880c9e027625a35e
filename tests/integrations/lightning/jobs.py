"""A small Lightning job with many variants, and faults that interrupt it."""

import os
import warnings
from functools import cache

import lightning
import torch
import torchmetrics
from lightning.pytorch import callbacks
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from wdcp.integrations.lightning import WdcpCheckpoint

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
    """Counts batches, and fails on the last rank in the first `hook` after `step` steps."""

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

    def teardown(self):
        """Keep `WORLD_SIZE`, which Lightning would delete, for the next fit in this process."""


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
    kind = settings.pop("kind", TwoOptimizers if extra == "manual" else Net)
    torch.manual_seed(0)
    net, rows = kind(schedule, width), Rows(loader, ranks)
    torch.manual_seed(int(os.environ.get("RANK", 0)))
    settings = {
        "max_epochs": EPOCHS,
        "accumulate_grad_batches": 3,
        "enable_progress_bar": False,
        **(EXTRAS[extra]() if extra else {}),
        **settings,
    }
    if ranks > 1:
        settings = {"strategy": "ddp", **settings, "devices": ranks, "plugins": Launched()}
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
