"""What a resume will not bring back is said once, and a healthy script is told nothing."""

import copy
import logging
import time
import uuid
from argparse import Namespace
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.optim import SGD, Adam, lr_scheduler
from torch.optim.swa_utils import AveragedModel

import wdcp
from tests.helpers import warnings_in
from wdcp.training.advice.checks import near_match
from wdcp.training.advice.outline import Item
from wdcp.training.advice.settings import find


@pytest.fixture
def said(caplog):
    """Returns the warnings so far, and fails the test if a check has crashed."""
    caplog.set_level(logging.DEBUG, "wdcp")
    yield lambda: warnings_in(caplog.records)
    assert not [one.exc_text for one in caplog.get_records("call") if one.exc_info]


class Holder:
    """Saves the attributes named in `saved`."""

    def __init__(self, *saved, **attributes):
        vars(self).update(attributes, saved=saved)

    def state_dict(self):
        return {name: getattr(self, name) for name in self.saved}

    def load_state_dict(self, state):
        vars(self).update(state)


class Copying(Holder):
    def state_dict(self):
        return copy.deepcopy({"inner": self.inner.state_dict(), "masters": self.masters})


class Resizing(nn.Module):
    def _load_from_state_dict(self, *arguments):
        super()._load_from_state_dict(*arguments)


@dataclass
class Config:
    decay: float = 0.9
    seen: torch.Tensor = field(default_factory=lambda: torch.zeros(1))


class Job:
    def __init__(self):
        self.model = nn.Sequential(nn.Linear(2, 2), Resizing())
        self.optimizer = Adam(self.model.parameters())
        self.scheduler = lr_scheduler.StepLR(self.optimizer, 2)
        self.masters = [one.detach().clone().requires_grad_() for one in self.model.parameters()]
        self.other = Adam(self.masters)
        self.state = {"model": self.model, "optimizer": self.optimizer}

    def step(self):
        for weight in *self.model.parameters(), *self.masters:
            weight.grad = torch.ones_like(weight)
        for one in self.optimizer, self.other, self.scheduler:
            one.step()


def train(folder, entries, change=None):
    """Train for 4 steps with these further entries, and call `change` in the third."""
    job = Job()
    job.state |= entries(job)
    with wdcp.Checkpointer(folder, job.state) as checkpoints:
        for step in checkpoints.steps(4):
            job.step()
            if change and step == 2:
                change(job, job.state)


def nothing(job):
    return {}


def grow(holder, name):
    setattr(holder, name, getattr(holder, name) + 1)


def decaying(job, factor):
    return lr_scheduler.LambdaLR(job.optimizer, lambda step: factor**step)


def counting():
    module = nn.Module()
    module.register_buffer("count", torch.tensor(0))
    return module


UNSAVED = {
    "masters": (lambda job: {"other": job.other}, None, "other steps weights that are not in"),
    "sgd_masters": (lambda job: {"all": [SGD(job.masters)]}, None, "all.0 steps weights"),
    "optimizer_dict": (
        lambda job: {"other": job.other.state_dict(), "masters": job.masters},
        None,
        "Put the optimizer itself",
    ),
    "scheduler_dict": (
        lambda job: {"more": {"it": job.scheduler.state_dict()}},
        None,
        "more.it is the result of a state_dict() call",
    ),
    "model_dict": (lambda job: {"model": job.model.state_dict()}, None, "Put the model itself"),
    "renewed_dict": (
        nothing,
        lambda job, state: state.update(scheduler=job.scheduler.state_dict(), size=torch.ones(1)),
        "Put the scheduler itself",
    ),
    "hidden_optimizer": (
        lambda job: {"optimizer": Holder("k", k=5, inner=[job.optimizer])},
        None,
        "optimizer at optimizer.inner.0 is not saved",
    ),
    "another_function": (
        lambda job: {"decay": decaying(job, 1.0)},
        lambda job, state: state.update(decay=decaying(job, 0.5)),
        "LambdaLR at decay has been replaced by one with another function",
    ),
    "empty": (
        lambda job: {"meter": Holder(count=0)},
        lambda job, state: grow(state["meter"], "count"),
        "meter is empty, but training changes its count",
    ),
}
REFUSED = {
    "late": (
        lambda job: {"average": None},
        lambda job, state: state.update(average=AveragedModel(job.model)),
        "AveragedModel at average was not in the state",
    ),
    "late_in_a_list": (
        lambda job: {"heads": []},
        lambda job, state: state["heads"].extend([nn.Linear(1, 1), nn.Linear(1, 1)]),
        "Linear at heads.0 was not",
    ),
    "late_in_an_object": (
        lambda job: {"holder": Holder("ema", ema=None)},
        lambda job, state: setattr(state["holder"], "ema", nn.Linear(1, 1)),
        "Linear at holder.ema was not",
    ),
    "replaced": (
        nothing,
        lambda job, state: state.update(optimizer=SGD(job.model.parameters())),
        "SGD at optimizer was not",
    ),
    "removed": (nothing, lambda job, state: state.pop("optimizer"), "has left the state"),
    "new_buffer": (
        nothing,
        lambda job, _: job.model[0].register_buffer("new_mask", torch.ones(1)),
        "0.new_mask",
    ),
    "parametrised": (
        nothing,
        lambda job, _: parametrizations.spectral_norm(job.model[0]),
        "keys of model have changed",
    ),
    "reshaped": (
        lambda job: {"queue": torch.zeros(2)},
        lambda job, state: state.update(queue=torch.zeros(3)),
        "a tensor of float32 with shape [2], and is now a tensor of float32 with shape [3]",
    ),
    "reshaped_array": (
        lambda job: {"all": {"seen": np.zeros(2)}},
        lambda job, state: state["all"].update(seen=np.zeros(3)),
        "all.seen was built as",
    ),
    "untied_from_the_model": (
        lambda job: {"best": job.model.state_dict()},
        lambda job, state: state.update(best=copy.deepcopy(state["best"])),
        "best.0.weight shared its memory with model.0.weight",
    ),
    "untied_frames": (
        lambda job: {"frames": deque([np.zeros(2)] * 4, 4)},
        lambda job, state: state["frames"].append(np.ones(2)),
        "frames.3 shared its memory with frames.0",
    ),
    "now_a_float": (
        lambda job: {"best": torch.tensor(9.0)},
        lambda job, state: state.update(best=1.0),
        "is now of type float",
    ),
    "now_a_scalar": (
        lambda job: {"total": np.zeros(())},
        lambda job, state: state.update(total=state["total"] + 1),
        "is now of type float64",
    ),
    "now_none": (
        lambda job: {"hidden": torch.zeros(2)},
        lambda job, state: state.update(hidden=None),
        "is now None or missing",
    ),
    "shorter_list": (
        lambda job: {"episode": [np.zeros(2) for _ in range(3)]},
        lambda job, state: state["episode"].clear(),
        "episode.0 was built as an array",
    ),
    "wider_head": (
        lambda job: {"head": nn.Linear(2, 1)},
        lambda job, state: state.update(head=nn.Linear(2, 3)),
        "head.weight was built as a tensor of float32 with shape [1, 2]",
    ),
    "cast_buffer": (
        lambda job: {"meter": counting()},
        lambda job, state: setattr(state["meter"], "count", torch.tensor(0.5)),
        "meter.count was built as a tensor of int64",
    ),
    "more_weights": (
        lambda job: {"optimizer": Adam([job.model[0].weight])},
        lambda job, state: state.update(optimizer=job.optimizer),
        "optimizer steps other weights than when the run began or resumed: model.0.bias.",
    ),
    "fewer_weights": (
        nothing,
        lambda job, state: state.update(optimizer=Adam([job.model[0].bias])),
        "optimizer steps other weights than when the run began or resumed: model.0.weight.",
    ),
}


@pytest.mark.parametrize("kind", UNSAVED)
def test_what_is_not_really_saved_is_said_once(folder, said, kind):
    *script, expected = UNSAVED[kind]
    train(folder, *script)

    (warning,) = said()
    assert expected in warning


@pytest.mark.parametrize("kind", REFUSED)
def test_what_a_resume_will_refuse_is_said_once(folder, said, kind):
    *script, expected = REFUSED[kind]
    train(folder, *script)

    (warning,) = said()
    assert expected in warning
    with pytest.raises(wdcp.MismatchError):
        train(folder, *script)


def test_a_warning_comes_at_the_first_save_at_which_it_is_true(folder, said):
    job = Job()
    with wdcp.Checkpointer(folder, job.state | {"other": job.other}) as checkpoints:
        checkpoints.save(0)
        assert len(said()) == 1
    with wdcp.Checkpointer(folder / "../late", job.state) as checkpoints:
        for step in checkpoints.steps(6):
            assert len(said()) == 1 + (step == 5)
            if step == 4:
                job.state["late"] = nn.ReLU()


def test_a_change_that_keeps_every_name_is_said_at_the_next_save(folder, said):
    job = Job()
    job.state |= {"head": nn.Linear(1, 1), "decay": decaying(job, 1.0)}
    with wdcp.Checkpointer(folder, job.state) as checkpoints:
        for step in checkpoints.steps(7):
            assert len(said()) == max(0, step - 4)
            if step == 4:
                job.state["head"].double()
            if step == 5:
                job.state["decay"] = decaying(job, 0.5)


def test_changes_that_a_resume_can_follow_are_not_reported(folder, said):
    def entries(job):
        return {
            "decay": decaying(job, 0.5),
            "head": (head := nn.Linear(1, 1)),
            "growing": SGD([head.weight]),
            "view": job.model.state_dict(),
            "pair": [torch.zeros(1)] * 2,
        }

    def change(job, state):
        job.optimizer = state["optimizer"] = Adam(job.model.parameters())
        state |= {"decay": decaying(job, 0.5), "view": job.model.state_dict()}
        state["growing"].add_param_group({"params": [state["head"].bias]})
        state["pair"] = [torch.ones(1)] * 2

    for _ in range(2):
        train(folder, entries, change)

    assert said() == []


def test_a_healthy_script_is_told_nothing(folder, said):
    def entries(job):
        job.model[0].bias.requires_grad_(False)
        return {
            "scheduler": job.scheduler,
            "wrapper": Copying(inner=job.other, masters=job.masters),
            "stateless": [nn.ReLU(), nn.Dropout(), torch.amp.GradScaler("cpu", enabled=False)],
            "constant": Holder(scale=2.0, model=job.model),
            "first": copy.deepcopy(job.model.state_dict()),
            "best": None,
            "labels": np.array(["cat", "dog"]),
            "grows": {"list": [], "tensor": torch.zeros(0), "config": Config()},
            "meters": {"loss": Holder("count", count=0)},
            "launch": {"at": time.time(), "run": uuid.uuid4().hex, "seed": time.time_ns()},
            "count": 0,
        }

    def change(job, state):
        job.model.eval()
        prune.identity(job.model[0], "weight")
        job.model[0].bias.requires_grad_(True)
        state["stateless"][1].eval()
        state["best"] = copy.deepcopy([job.model.state_dict(), job.optimizer.state_dict()])
        state["grows"]["list"].append(torch.ones(2))
        state["grows"]["tensor"] = state["grows"]["config"].seen = torch.ones(3)
        grow(state["meters"]["loss"], "count")
        state["count"] += 1

    for _ in range(2):
        train(folder, entries, change)

    assert said() == []


def test_a_script_that_peeks_is_trusted_to_build_what_came_late(folder, said):
    with wdcp.Checkpointer(folder, state := {}) as checkpoints:
        assert checkpoints.peek() is None
        for _ in checkpoints.steps(1):
            state["late"] = nn.Linear(1, 1)

    assert said() == []


def test_a_key_is_left_to_a_module_that_has_its_own_loading(folder, said):
    train(folder, nothing, lambda job, _: job.model[1].register_buffer("late", torch.ones(1)))

    assert said() == []


def test_a_shape_is_left_to_a_module_that_is_lazy_or_has_its_own_loading(folder, said):
    state = {"lazy": nn.LazyLinear(1), "own": Resizing()}
    state["own"].register_buffer("bank", torch.ones(1))
    with wdcp.Checkpointer(folder, state) as checkpoints:
        for _ in checkpoints.steps(1):
            state["own"].bank = state["lazy"](torch.ones(3, 2)).detach()

    assert said() == []


def test_state_dicts_are_fine_if_the_script_renews_and_loads_them(folder, said):
    job = Job()
    state = {"model": job.model.state_dict(), "optimizer": job.optimizer.state_dict()}
    with wdcp.Checkpointer(folder, state) as checkpoints:
        checkpoints.resume()
        for _ in checkpoints.steps(2):
            job.step()
            state |= {"model": job.model.state_dict(), "optimizer": job.optimizer.state_dict()}

    assert said() == []


def life(folder, total, *, rate=0.1, length=8, decay=0.9, schedule="cosine", skip=()):
    model = nn.Linear(1, 1)
    optimizer = SGD(model.parameters(), rate)
    state = {"model": model, "optimizer": optimizer, "count": 0}
    state |= {"config": Config(decay), "args": Namespace(more={"length": length}, pid=total)}
    if schedule == "cosine":
        state["scheduler"] = lr_scheduler.CosineAnnealingLR(optimizer, length)
    elif schedule == "plateau":
        state["scheduler"] = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
    with wdcp.Checkpointer(folder, state) as checkpoints:
        checkpoints.resume(skip)
        for step in checkpoints.steps(total):
            optimizer.step()
            state["count"] += 1
            if schedule == "by hand":
                optimizer.param_groups[0]["lr"] = rate / (step + 2)
            elif schedule:
                state["scheduler"].step(*[1.0] * (schedule == "plateau"))


@pytest.mark.parametrize(
    ("schedule", "change", "expected"),
    [
        (None, {"rate": 0.5}, ["optimizer.param_groups.0.lr is 0.1, not 0.5"]),
        ("cosine", {"length": 20}, ["scheduler.T_max is 8, not 20", "args.more.length is 8"]),
        (None, {"decay": 0.5}, ["config.decay is 0.9, not 0.5"]),
    ],
)
def test_overridden_settings_are_named_until_the_advice_is_followed(
    folder, said, schedule, change, expected
):
    life(folder, 2, schedule=schedule)
    for total in 3, 4:
        life(folder, total, schedule=schedule, **change)
    first, second = said()
    life(folder, 5, schedule=schedule, skip=eval(second.partition("skip=")[2][:-1]), **change)
    life(folder, 6, schedule=schedule, **change)

    assert [one for one in expected if one not in first] == []
    assert first.count("\n  ") == second.count("\n  ") == len(expected)
    assert len(said()) == 2


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("plateau", ["optimizer.param_groups.0.lr is 0.01"]),
        ("cosine", ["base_lrs is [0.1], not [0.5]", "0.lr is", "initial_lr is 0.1"]),
    ],
)
def test_no_skip_is_offered_for_a_rate_that_a_scheduler_drives(folder, said, schedule, expected):
    life(folder, 2, schedule=schedule)
    life(folder, 3, schedule=schedule, rate=0.5)
    life(folder, 4, schedule=schedule, rate=0.5, decay=0.5)
    alone, with_another = said()

    assert [one for one in expected if one not in alone] == []
    assert alone.count("\n  ") == len(expected)
    assert "skip=" not in alone
    assert "docs/changing.md" in alone
    assert with_another.endswith('skip=["config.decay"].')


def configured(**config):
    return lambda: {"config": copy.deepcopy(config)}


def with_tensor_rate(rate):
    return lambda: {
        "model": (one := nn.Linear(1, 1)),
        "sgd": SGD(one.parameters(), torch.tensor(rate)),
    }


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (configured(clip=1.0), configured(clip=None), "config.clip is 1.0, not None"),
        (configured(on=["q"]), configured(on=["q", "v"]), "config.on is ['q'], not ['q', 'v']"),
        (configured(a=1), configured(a=1, new=2), "config.new is deleted, not 2"),
        (configured(a=1), configured(a=1, new={"b": 2}), "config.new.b is deleted, not 2"),
        (with_tensor_rate(0.01), with_tensor_rate(0.1), "0.lr is 0.01, not 0.1"),
    ],
)
def test_each_kind_of_setting_is_named_until_it_is_skipped(folder, said, first, second, expected):
    def run(build, total, skip=()):
        with wdcp.Checkpointer(folder, build()) as checkpoints:
            checkpoints.resume(skip)
            checkpoints.save(total)

    for total, build in enumerate([first, second, second], 1):
        run(build, total)
    run(second, 4, eval(said()[0].partition("skip=")[2][:-1]))
    run(second, 5)

    assert [expected in warning for warning in said()] == [True, True]


def test_a_setting_is_told_from_a_value_that_differs_at_each_launch():
    settings = {"lora_rank": 8, "warm_start": 100, "ema_start": 0.5, "max_time": 3600.0}
    settings |= {"model_name": "small", "pad_token_id": 0}
    others = {"local_rank": 1, "run_name": "a", "slurm_job_id": 7, "id": "a", "output_dir": "a"}
    others |= {"train_start": 5123.40625, "start_time": 1700000000, "files": ["2024-01-02.log"]}
    items = [Item(("config", name), value) for name, value in (settings | others).items()]

    assert [*find(items)] == [f"config.{name}" for name in settings]


def test_a_rate_that_the_script_sets_at_each_step_is_not_a_setting(folder, said):
    life(folder, 2, schedule="by hand")
    life(folder, 3, schedule="by hand", rate=0.5)

    assert said() == []


def test_a_run_with_no_record_of_its_settings_resumes_silently(folder, said):
    with wdcp.Checkpointer(folder, {"epoch": 5}) as checkpoints:
        checkpoints.save(1)
    with wdcp.Checkpointer(folder, state := {"epoch": 0}) as checkpoints:
        checkpoints.resume()

    assert (state, said()) == ({"epoch": 5}, [])


@pytest.mark.parametrize(
    ("wanted", "near", "different"),
    [
        ("val_loss", ["eval_loss", "val/loss", "loss/val", "valLoss"], ["loss", "train_loss"]),
        ("val_lsos", ["val_loss", "val_loss_epoch"], ["val_acc", "lr"]),
        ("val_accuracy", ["val_acc", "validation_accuracy"], ["accuracy", "test_accuracy"]),
        ("accuracy", ["eval_accuracy", "Accuracy"], ["train_accuracy"]),
        ("top1", ["top_1"], ["top5", "top10"]),
    ],
)
def test_a_near_match_is_another_spelling_and_not_another_metric(wanted, near, different):
    assert [name for name in near + different if near_match(wanted, [name])] == near


def test_a_misspelt_metric_is_said_at_the_first_save_with_its_near_match(folder, said):
    with wdcp.Checkpointer(folder, {}, keep_best=("val_los", "min", 1)) as checkpoints:
        checkpoints.save(1, {"loss": 1, "val_loss": 1}).result()
        (warning,) = said()
        checkpoints.save(2, {"val_loss": 1})

    assert "Did you mean 'val_loss'?" in warning
    assert said() == [warning]


def test_a_metric_that_never_comes_is_said_on_closing(folder, said):
    with wdcp.Checkpointer(folder, {}, keep_best=("val_loss", "min", 1)) as checkpoints:
        checkpoints.save(1, {"bleu": 1}).result()
        assert said() == []

    (warning,) = said()
    assert "'val_loss'" in warning
    assert "bleu" in warning


def test_a_rare_metric_is_not_missed_in_a_life_that_does_not_report_it(folder, said):
    for last in 1, 3, 5:
        best = ("val_loss", "min", 1)
        with suppress(SystemExit), wdcp.Checkpointer(folder, {}, keep_best=best) as checkpoints:
            for step in checkpoints.steps(last):
                checkpoints.report(loss=1, train_loss=1, **{"val_loss": 1} if step == 2 else {})
            if last == 1:
                raise SystemExit(143)

    assert said() == []
