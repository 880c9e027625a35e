import gc
import os
import runpy
import signal
import sys
from contextlib import nullcontext
from functools import partial
from itertools import count

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration, DistributedType
from torch import nn
from torch.utils.data import DataLoader

import wdcp
from tests.forks import launch
from tests.helpers import ROOT, assert_same, no_warnings, saved_form, snippets, steps
from tests.integrations.hugging_face import (
    Crash,
    _own_globals,  # noqa: F401
    assert_same_results,
    crash,
    die_once_saved,
    die_once_staged,
    listing,
    record_warnings,
    rename,
    write_result,
)
from tests.s3_server import free_ports
from tests.staging.links import link_to
from wdcp.integrations.accelerate import checkpointer

STEPS = 9


class Tally:
    def __init__(self):
        self.total = 0.0

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


def noisy(rows):
    return torch.stack(rows) + torch.randn(len(rows), 1) / 10


class Job:
    """On each rank, an epoch is 5 batches, so 3 steps of which the last is short."""

    def __init__(self, width=16, scaler=False, accelerator=None, **loading):
        self.accelerator = accelerator = Accelerator(
            **accelerator or {"cpu": True},
            gradient_accumulation_steps=2,
            dataloader_config=DataLoaderConfiguration(**loading),
        )
        if scaler:  # Accelerate makes one only for a GPU.
            accelerator.scaler = torch.amp.GradScaler("cpu", 4.0, growth_interval=2)
        torch.manual_seed(0)
        rows = torch.randn(40 * accelerator.num_processes, width)
        model = nn.Sequential(nn.Linear(width, width), nn.Dropout(0.1), nn.Linear(width, width))
        optimizer = torch.optim.AdamW(model.parameters())
        self.model, self.optimizer, self.scheduler, self.loader = accelerator.prepare(
            model,
            optimizer,
            torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5),
            DataLoader(rows, batch_size=8, shuffle=True, collate_fn=noisy),
        )
        torch.manual_seed(1 + accelerator.process_index)
        self.tally = Tally()
        accelerator.register_for_checkpointing(self.tally)

    def run(self, url=None, after=-1, act=crash, state=None, **options):
        """Return the steps that were trained. With no URL, this has nothing of wdcp's in it."""
        epochs = (batch for _ in count() for batch in self.loader)
        batches, trained = wdcp.Batches(self.loader) if url else epochs, []
        state = {"batches": batches, **(state or {})}
        saving = checkpointer(self.accelerator, url, state, **options) if url else nullcontext()
        with saving as checkpoints:
            for step in checkpoints.steps(STEPS) if url else range(STEPS):
                for batch in batches:
                    self.train_on(batch)
                    if step == after:
                        act()
                    if self.accelerator.sync_gradients:
                        break
                trained.append(step + 1)
        return trained

    def loss(self, batch):
        batch = batch.to(next(self.model.parameters()).dtype)  # DeepSpeed casts the model.
        return (self.model(batch) - batch).square().mean()

    @torch.no_grad()
    def evaluate(self):
        return self.loss(self.loader.dataset[:8])

    def train_on(self, batch):
        with self.accelerator.accumulate(self.model):
            loss = self.loss(batch)
            self.accelerator.backward(loss)
            self.optimizer.step()
            self.scheduler.step()
            self.optimizer.zero_grad()
        self.tally.total += loss.item()

    def result(self):
        names = ("model", "optimizer", "scheduler", "tally")
        counters = {"scaler": self.accelerator.scaler, "step": self.accelerator.step}
        return saved_form({name: getattr(self, name) for name in names} | counters)


def unbroken(**settings):
    job = Job(**settings)
    job.run()
    return job.result()


def process(folder, url, first, kill_after=-1):
    job = Job(width=384)
    gc.freeze()  # This hides the DDP wrapper from any search of the heap.
    trained = job.run(url, kill_after, partial(die_once_saved, url, kill_after))
    assert trained == [*range(first, STEPS + 1)]
    assert job.accelerator.num_processes == int(os.environ.get("WORLD_SIZE", 1))
    write_result(folder, "resumed", job.result())
    write_result(folder, "unbroken", unbroken(width=384))


@pytest.mark.parametrize("ranks", [1, 2])
def test_killed_within_an_epoch_and_at_its_end(tmp_path, folder, ranks):
    for first, last in ((1, 4), (5, 6)):
        assert -signal.SIGKILL in launch(process, tmp_path, folder, first, last, ranks=ranks)
        assert steps(folder)[-1] == last
    assert launch(process, tmp_path, folder, 7, ranks=ranks) == [0] * ranks
    assert_same_results(tmp_path, ranks)

    # The step is predicted, and two ranks store the weights and their moments once between them.
    weights = sum(one.nbytes for one in wdcp.load(folder, only="model")["model"].values())
    last = listing(folder)[-1]
    print(last)
    assert 3.2 * last["stored_bytes"] < last["state_bytes"] < 3.5 * weights


@pytest.mark.parametrize(
    "settings", [{"scaler": True}, {"use_seedable_sampler": True}, {"dispatch_batches": True}]
)
def test_a_resumed_run_equals_the_unbroken_one(folder, settings):
    for step in (1, 3, 5):
        with pytest.raises(Crash):
            Job(**settings).run(folder, step)
    job = Job(**settings)
    assert job.run(folder) == [6, 7, 8, 9]
    assert_same(job.result(), unbroken(**settings))
    assert Job(**settings).run(folder) == []


def upgraded_process(folder, url, names, first, kill_after=-1):
    for name in names:
        rename(Accelerator, name)
    warnings, job = record_warnings(), Job()
    if "_models" in names:
        with pytest.raises(wdcp.UsageError, match=r"has no _models.*pass it in state"):
            job.run(url)
    held = {"_models": "model", "_optimizers": "optimizer", "_schedulers": "scheduler"}
    state = {held[name]: getattr(job, held[name]) for name in held.keys() & names}
    if "_custom_objects" in names:
        state["registered"] = job.tally
    trained = job.run(url, kill_after, partial(die_once_saved, url, kill_after), state)
    assert trained == [*range(first, STEPS + 1)]
    (warning,) = warnings
    assert f"has no {', '.join(names)}," in warning.getMessage()
    write_result(folder, "resumed", job.result())
    write_result(folder, "unbroken", unbroken())


@pytest.mark.parametrize(
    "names", [["_schedulers"], ["_models", "_optimizers", "_schedulers", "_custom_objects"]]
)
def test_without_its_private_lists_what_is_in_the_state_resumes(tmp_path, folder, names):
    with pytest.raises(Crash):
        Job().run(folder, 2)  # The run began before the upgrade.
    assert launch(upgraded_process, tmp_path, folder, names, 3, 4) == [-signal.SIGKILL]
    assert launch(upgraded_process, tmp_path, folder, names, 5) == [0]
    assert_same_results(tmp_path, 1)


def test_the_entries_and_their_names(folder):
    job = Job(scaler=True)
    job.accelerator.prepare(nn.Linear(2, 2))
    with checkpointer(job.accelerator, folder, {"adam": job.optimizer, "best": 3}) as checkpoints:
        checkpoints.save(1)
    own = {"model", "model_1", "scheduler", "scaler", "registered", "accelerator"}
    assert wdcp.load(folder).keys() == own | {"adam", "best"}

    state = {"adam": job.optimizer, "best": None}
    with checkpointer(job.accelerator, folder, state) as checkpoints:
        checkpoints.resume()
    assert state["best"] == 3


def test_a_plain_checkpointer_predicts_a_prepared_optimizer(folder):
    job = Job(width=128)
    with wdcp.Checkpointer(folder, {"model": job.model, "adam": job.optimizer}) as checkpoints:
        for _ in checkpoints.steps(3):
            for batch in torch.randn(2, 8, 128):
                job.train_on(batch)
        assert checkpoints.stats.why_not_predicted is None


def test_an_unreachable_server_stops_the_job():
    url = f"wdcp://127.0.0.1:{free_ports(1)[0]}/run"
    with (
        pytest.raises(wdcp.UnavailableError),
        checkpointer(Job().accelerator, url, timeout=0.2) as checkpoints,
    ):
        next(checkpoints.steps(STEPS))


def test_refusals(folder):
    job = Job()
    with pytest.raises(wdcp.UsageError, match="Pass the Accelerator first"):
        checkpointer(folder, job.accelerator)
    with pytest.raises(wdcp.UsageError, match=r"prepare\(\) first"):
        checkpointer(Accelerator(cpu=True), folder)
    with pytest.raises(wdcp.UsageError, match="must be a dict"):
        checkpointer(job.accelerator, folder, job.model)
    with pytest.raises(wdcp.UsageError, match="'model' has that name"):
        checkpointer(job.accelerator, folder, {"model": nn.Linear(2, 2)})
    with pytest.raises(wdcp.UsageError, match="use_stateful_dataloader"):
        wdcp.Batches(Job(use_stateful_dataloader=True).loader)

    job = Job()
    job.train_on(torch.zeros(8, 16))
    with (
        checkpointer(job.accelerator, folder) as checkpoints,
        pytest.raises(wdcp.UsageError, match="still being accumulated"),
    ):
        checkpoints.save(1)

    job.accelerator.state.distributed_type = DistributedType.MEGATRON_LM
    with pytest.raises(wdcp.UsageError, match="Megatron-LM"):
        checkpointer(job.accelerator, folder)


@no_warnings()
def test_the_example_and_the_page(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["accelerate_train.py"])
    for start in (0, 60):
        runpy.run_path(str(ROOT / "examples/accelerate_train.py"))
        assert f"starting at step {start}\n" in capsys.readouterr().out

    exec("\n".join(snippets("docs/accelerate.md", "python")), {})
    assert steps("runs/loop")[-1] == 12
    assert not snippets("docs/accelerate.md", "sh")


def die_while_the_store_is_down(url, staging):
    with link_to(url) as link:
        link.down = True
        Job().run(url, 5, partial(die_once_staged, staging, 5), staging=staging)


def test_a_killed_run_resumes_from_staged_steps(tmp_path, folder):
    assert launch(die_while_the_store_is_down, folder, tmp_path / "fast") == [-signal.SIGKILL]

    job = Job()
    assert job.run(folder, staging=tmp_path / "fast") == [6, 7, 8, 9]
    assert_same(job.result(), unbroken())
    assert steps(folder)[-1] == STEPS
