import os
import random
import runpy
import signal
import sys
from dataclasses import dataclass, field
from functools import partial

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    EarlyStoppingCallback,
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    default_data_collator,
    set_seed,
)
from typer.testing import CliRunner

import wdcp
from tests.forks import launch
from tests.helpers import ROOT, assert_same, catalog, no_warnings, saved_form, snippets, steps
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
from wdcp.cli import app
from wdcp.integrations.transformers import train

# On each rank, an epoch is 5 batches, so 3 steps of which the last is short.
STEPS = 9


@dataclass
class Watch(TrainerCallback):
    """Notes the steps that run, and calls `act` in the step that follows step `after`."""

    after: int = -1
    act: object = crash
    trained: list = field(default_factory=list)

    def on_pre_optimizer_step(self, args, state, control, **_):
        if state.global_step == self.after:
            self.act()
        self.trained.append(state.global_step + 1)

    def on_train_begin(self, *_, **__):
        torch.rand(1)

    on_epoch_begin = on_evaluate = on_train_begin


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows, self.epoch = rows, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(self.rows, len(self.rows)))


def masking(rows):
    """Draws from the global generator, as the collator for masked language models does."""
    batch = default_data_collator(rows)
    return batch | {"input_ids": batch["input_ids"] * (torch.rand(batch["labels"].shape) > 0.2)}


def gpt(width=16, dropout=0.1):
    sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": width, "n_layer": 1, "n_head": 2}
    sizes |= dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def make(
    folder,
    *callbacks,
    kind=Trainer,
    width=16,
    dropout=0.1,
    lora=False,
    stream=False,
    scaler=False,
    collator=masking,
    patience=0,
    **arguments,
):
    set_seed(0)
    model = gpt(width, dropout)
    if lora:
        model = get_peft_model(model, LoraConfig(r=2, lora_dropout=0.1, fan_in_fan_out=True))
    count = 20 * int(os.environ.get("WORLD_SIZE", 1))
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(32, (count + 4, 8))]
    defaults = {
        "output_dir": str(folder / "output"),
        "use_cpu": True,
        "num_train_epochs": 3,
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "learning_rate": 1e-2,
        "warmup_steps": 2,
        "weight_decay": 0.1,
        "logging_steps": 2,
        "eval_strategy": "epoch",
        "save_strategy": "no",
        "disable_tqdm": True,
        "report_to": "none",
    }
    trainer = kind(
        model,
        TrainingArguments(**defaults | arguments),
        data_collator=collator,
        train_dataset=Stream(rows[4:]) if stream else rows[4:],
        eval_dataset=rows[:4],
        callbacks=[*(callbacks or [Watch()]), *[EarlyStoppingCallback(patience)] * bool(patience)],
    )
    if scaler:  # Accelerate makes one only for a GPU.
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", 4.0, growth_interval=2)
    return trainer


def result(trainer):
    objects = {"model": trainer.model, "optimizer": trainer.optimizer}
    objects |= {"scheduler": trainer.lr_scheduler, "scaler": trainer.accelerator.scaler}
    return saved_form(objects) | progress(trainer)


def progress(trainer):
    timeless = [
        {name: value for name, value in entry.items() if not name.endswith(("runtime", "second"))}
        for entry in trainer.state.log_history
        if "train_loss" not in entry
    ]
    counters = ("global_step", "epoch", "total_flos", "best_metric", "best_global_step")
    return {"log": timeless, "counters": [getattr(trainer.state, name) for name in counters]}


def unbroken(folder, **options):
    trainer = make(folder / "unbroken", **options)
    trainer.train()
    return result(trainer)


def crash_after(step, folder, options=None, **settings):
    with pytest.raises(Crash):
        train(make(folder, Watch(step), **settings), folder / "run", **options or {})


def resume(folder, options=None, **settings):
    trainer = make(folder, watch := Watch(), **settings)
    train(trainer, folder / "run", **options or {})
    return trainer, watch.trained


def job(folder, url, first, kill_after=-1):
    kill = partial(die_once_saved, url, kill_after)
    trainer = make(folder, watch := Watch(kill_after, kill), width=256)
    train(trainer, url)
    assert watch.trained == [*range(first, STEPS + 1)]
    assert trainer.args.world_size == int(os.environ.get("WORLD_SIZE", 1))
    write_result(folder, "resumed", result(trainer))
    write_result(folder, "unbroken", unbroken(folder, width=256))


@pytest.mark.parametrize("ranks", [1, 2])
def test_killed_within_an_epoch_and_at_its_end(tmp_path, server, ranks):
    url = server.url(f"trainer-{ranks}")
    for first, last in ((1, 4), (5, 6)):
        assert -signal.SIGKILL in launch(job, tmp_path, url, first, last, ranks=ranks)
        assert steps(url)[-1] == last
    assert launch(job, tmp_path, url, 7, ranks=ranks) == [0] * ranks
    assert_same_results(tmp_path, ranks)

    # Two ranks store the weights and their moments once between them.
    weights = sum(one.nbytes for one in wdcp.load(url, only="model")["model"].values())
    assert listing(url)[-1]["state_bytes"] < 3.5 * weights
    ratios = [one["state_bytes"] / one["stored_bytes"] for one in deltas(url)]
    print(ratios)
    assert len(ratios) == STEPS - 1
    assert min(ratios) >= 3.2

    if ranks == 2:
        alone = partial(make, tmp_path, watch := Watch(), width=256, max_steps=STEPS + 1)
        with pytest.raises(wdcp.MismatchError, match=r"skip=\['data', 'log'\]"):
            train(alone(), url)
        train(alone(), url, skip=["data", "log"])
        assert watch.trained == [STEPS + 1]


def die_while_the_store_is_down(folder):
    with link_to(folder / "run") as link:
        link.down = True
        trainer = make(folder, Watch(4, partial(die_once_staged, folder / "fast", 4)))
        train(trainer, folder / "run", staging=folder / "fast")


def test_a_killed_run_resumes_from_staged_steps(tmp_path):
    assert launch(die_while_the_store_is_down, tmp_path) == [-signal.SIGKILL]

    trainer, trained = resume(tmp_path, {"staging": tmp_path / "fast"})
    assert trained == [*range(5, STEPS + 1)]
    assert_same(result(trainer), unbroken(tmp_path))
    assert steps(tmp_path / "run")[-1] == STEPS


def deltas(url):
    return [one for one in listing(url) if one["kind"] == "delta"]


def upgraded_job(folder, name, settings, first, kill_after=-1):
    rename(Trainer, name)
    warnings, url = record_warnings(), folder / "run"

    def kill():
        assert len(warnings) == 1
        die_once_saved(url, kill_after)

    trainer = make(folder, watch := Watch(kill_after, kill), **settings)
    assert train(trainer, url).global_step == STEPS
    assert watch.trained == [*range(first, STEPS + 1)]
    (warning,) = warnings
    assert name in warning.getMessage()
    write_result(folder, "resumed", result(trainer))


def same_batch(rows):
    """With this collator and no dropout, the position in the data makes no difference."""
    tokens = torch.arange(32).reshape(4, 8)
    return {"input_ids": tokens, "labels": tokens}


@pytest.mark.parametrize("name", ["_run_epoch", "steps_trained_in_current_epoch"])
def test_without_its_private_hook_all_but_the_data_position_resumes(tmp_path, name):
    settings = {"collator": same_batch, "dropout": 0.0, "gradient_accumulation_steps": 1}
    settings |= {"max_steps": STEPS, "eval_strategy": "steps", "eval_steps": 2}
    # The best weights are the first that were saved, and so differ from the last.
    settings |= {"save_strategy": "steps", "save_steps": 2, "load_best_model_at_end": True}
    settings |= {"metric_for_best_model": "loss", "greater_is_better": True}
    job, url = partial(launch, upgraded_job, tmp_path, name, settings), tmp_path / "run"
    assert job(1, 4) == [-signal.SIGKILL]
    assert "eval_loss" in catalog(url).timeline[-1].metrics
    assert job(5) == [0]

    found = torch.load(tmp_path / "resumed-0.pt")
    expected = unbroken(tmp_path, **settings)
    last = unbroken(tmp_path, **settings | {"load_best_model_at_end": False})
    for entry in ("model", "optimizer", "scheduler"):
        assert_same(found[entry], expected[entry])
    assert [one.get("loss") for one in found["log"]] == [one.get("loss") for one in last["log"]]
    assert_same(wdcp.load(url)["model"], last["model"])
    assert not last["model"]["lm_head.weight"].equal(expected["model"]["lm_head.weight"])

    finished = catalog(url)
    assert job(STEPS + 1) == [0]
    assert catalog(url) == finished


def test_a_run_outlives_an_upgrade_and_a_downgrade(tmp_path):
    crash_after(2, tmp_path)
    assert launch(upgraded_job, tmp_path, "_run_epoch", {}, 3, 4) == [-signal.SIGKILL]
    assert "data" not in wdcp.load(tmp_path / "run")
    assert resume(tmp_path)[1] == [*range(5, STEPS + 1)]


def test_without_its_private_totals_only_the_logged_numbers_differ(tmp_path):
    job = partial(launch, upgraded_job, tmp_path, "_tr_loss", {})
    assert job(1, 5) == [-signal.SIGKILL]
    assert job(6) == [0]
    found, expected = torch.load(tmp_path / "resumed-0.pt"), unbroken(tmp_path)
    for entry in ("model", "optimizer", "scheduler"):
        assert_same(found[entry], expected[entry])


def test_the_returned_loss_covers_only_the_steps_of_this_call(tmp_path):
    losses = [one["loss"] for one in unbroken(tmp_path, logging_steps=1)["log"] if "loss" in one]
    crash_after(5, tmp_path)
    output = train(make(tmp_path), tmp_path / "run")
    assert output.training_loss == pytest.approx(sum(losses[5:]) / (STEPS - 5))


class Skipping(Trainer):
    def get_resumed_dataloader(self, dataloader, num_batches):
        self.skipped = num_batches
        return super().get_resumed_dataloader(dataloader, num_batches)

    def train(self):
        return super().train()


@pytest.mark.parametrize(
    "settings",
    [
        {"eval_strategy": "steps", "eval_steps": 2, "eval_on_start": True, "scaler": True},
        {"train_sampling_strategy": "group_by_length", "lora": True},
        {"stream": True, "max_steps": STEPS},
        {"dataloader_num_workers": 1, "eval_strategy": "no"},
        {"dataloader_num_workers": 1, "dataloader_persistent_workers": True, "collator": None},
        {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 0}},
        {"kind": Skipping, "collator": None},
    ],
    ids=["scaler", "lora", "stream", "workers", "persistent", "plateau", "subclass"],
)
def test_a_resumed_run_equals_the_unbroken_one(tmp_path, settings):
    for step in (1, 3, 5):
        crash_after(step, tmp_path, **settings)
    trainer, trained = resume(tmp_path, **settings)
    assert trained == [6, 7, 8, 9]
    assert_same(result(trainer), unbroken(tmp_path, **settings))
    if settings.get("kind"):
        assert trainer.skipped == 4


def test_early_stopping_and_the_trainers_own_checkpoints(tmp_path):
    settings = {"patience": 3, "learning_rate": 0.3, "num_train_epochs": 20, "collator": None}
    settings |= {"save_strategy": "epoch", "load_best_model_at_end": True, "save_total_limit": 2}
    expected = unbroken(tmp_path, **settings)
    last, *_, best = expected["counters"]
    assert best < last - 2 < 58
    options = {"keep_best": ("eval_loss", "min", 1), "window": 1, "keep_older": 0, "every": 2}

    crash_after(last - 3, tmp_path, options, **settings)
    for remaining in ([last - 2, last - 1, last], []):
        trainer, trained = resume(tmp_path, options, **settings)
        assert trained == remaining
        assert_same(result(trainer), expected)

    assert (tmp_path / f"output/checkpoint-{last}/optimizer.pt").exists()
    kept = {one.step: one.metrics for one in catalog(tmp_path / "run").timeline}
    assert kept[best]["eval_loss"] == trainer.state.best_metric
    # The Trainer ends with its best weights, and the run with the last.
    assert_same(wdcp.load(tmp_path / "run", best)["model"], expected["model"])
    name = "lm_head.weight"
    assert not wdcp.load(tmp_path / "run")["model"][name].equal(expected["model"][name])


def test_a_finished_run_trains_only_if_it_is_given_more_steps(tmp_path):
    settings = {"lr_scheduler_type": "constant", "eval_strategy": "no"}
    first, _ = resume(tmp_path, {"every": 100}, max_steps=4, **settings)
    saved = catalog(tmp_path / "run")
    assert steps(tmp_path / "run") == [4]
    assert saved.timeline[-1].metrics["loss"] == first.state.log_history[-2]["loss"]
    assert not {"_run_epoch", "_load_rng_state"} & vars(first).keys()
    assert not any("wdcp" in type(one).__module__ for one in first.callback_handler.callbacks)

    again, trained = resume(tmp_path, max_steps=4, **settings)
    assert (trained, catalog(tmp_path / "run")) == ([], saved)
    assert_same(result(again), result(first))

    longer, trained = resume(tmp_path, max_steps=7, **settings)
    assert trained == [5, 6, 7]
    assert_same(result(longer), unbroken(tmp_path, max_steps=7, **settings))


def test_sigterm_saves_and_exits(tmp_path):
    trainer = make(tmp_path, Watch(3, partial(signal.raise_signal, signal.SIGTERM)))
    with pytest.raises(SystemExit, match="143"):
        train(trainer, tmp_path / "run", every=100)
    assert steps(tmp_path / "run") == [3, 4]  # The first had an evaluation.
    assert_same(result(resume(tmp_path)[0]), unbroken(tmp_path))


def test_sigterm_in_the_last_step_saves_that(tmp_path):
    trainer = make(tmp_path, Watch(1, partial(signal.raise_signal, signal.SIGTERM)), max_steps=2)
    with pytest.raises(SystemExit, match="143"):
        train(trainer, tmp_path / "run", every=100)
    assert steps(tmp_path / "run") == [2]


def test_an_unreachable_server_stops_the_job(tmp_path):
    trainer = make(tmp_path, watch := Watch())
    with pytest.raises(wdcp.UnavailableError):
        train(trainer, f"wdcp://127.0.0.1:{free_ports(1)[0]}/run", timeout=0.2)
    assert watch.trained == []


def test_a_long_log_does_not_swell_deltas(tmp_path):
    class Chatty(TrainerCallback):
        def on_train_begin(self, args, state, control, **_):
            noise = random.Random(0)
            state.log_history += [{"loss": noise.random(), "step": 0} for _ in range(20_000)]

    sizes = []
    for name, callback in (("short", TrainerCallback()), ("long", Chatty())):
        train(make(tmp_path, callback, logging_steps=1), tmp_path / name)
        sizes.append(max(one["stored_bytes"] for one in deltas(tmp_path / name)))
    assert sizes[1] < sizes[0] + 1000


@pytest.mark.parametrize(("options", "seen"), [({}, False), ({"frozen": "check"}, True)])
def test_lora_trusts_frozen_weights(tmp_path, options, seen):
    trainer = make(tmp_path, Watch(2, lambda: frozen.data.zero_()), lora=True, max_steps=3)
    frozen = trainer.model.get_input_embeddings().weight
    train(trainer, tmp_path / "run", **options)
    saved = wdcp.load(tmp_path / "run")["model"]["base_model.model.transformer.wte.weight"]
    assert not frozen.any()
    assert saved.equal(frozen) == seen


def test_another_batch_size_needs_the_data_position_skipped(tmp_path):
    crash_after(4, tmp_path)
    with pytest.raises(wdcp.MismatchError, match=r'batch size was 4 and is now 2.*skip="data"'):
        resume(tmp_path, per_device_train_batch_size=2)
    _, trained = resume(tmp_path, {"skip": "data"}, per_device_train_batch_size=2)
    assert trained == [*range(5, 16)]


def test_a_dotted_name_skips_one_weight(tmp_path):
    crash_after(4, tmp_path)
    resumed = make(tmp_path, Watch(4))
    with pytest.raises(Crash):
        train(resumed, tmp_path / "run", skip="model.transformer.wpe")
    weights, saved = resumed.model.state_dict(), wdcp.load(tmp_path / "run")["model"]
    assert [name for name in saved if not saved[name].equal(weights[name])] == [
        "transformer.wpe.weight"
    ]


def test_a_mismatch_under_lora_names_the_models_weights(tmp_path):
    crash_after(1, tmp_path, lora=True)
    with pytest.raises(wdcp.MismatchError, match=r"model\.base_model"):
        resume(tmp_path, lora=True, width=32)


def test_refusals(tmp_path):
    class OwnLoop(Trainer):
        def train(self):
            self.callback_handler.on_train_begin(self.args, self.state, self.control)

    class OwnEpochs(Trainer):
        def _inner_training_loop(self, *arguments, **options):
            self.callback_handler.train_dataloader = self.get_train_dataloader()
            self.create_optimizer_and_scheduler(STEPS)
            self.state.max_steps = STEPS
            self.callback_handler.on_train_begin(self.args, self.state, self.control)
            self.callback_handler.on_step_begin(self.args, self.state, self.control)

    sharded = make(tmp_path)
    sharded.is_fsdp_xla_enabled = True
    for trainer, options, message in (
        (sharded, {}, "XLA's FSDP"),
        (sharded.model, {}, "Pass the Trainer first"),
        (make(tmp_path, auto_find_batch_size=True), {}, "auto_find_batch_size"),
        (make(tmp_path), {"resume_from_checkpoint": True}, "wdcp import"),
        (make(tmp_path), {"every": 0}, "every"),
        (make(tmp_path, kind=OwnLoop), {}, "loop of its own"),
        (make(tmp_path, kind=OwnEpochs), {}, "loop of its own"),
    ):
        with pytest.raises(wdcp.UsageError, match=message):
            train(trainer, tmp_path / "run", **options)


@pytest.mark.parametrize(("step", "lora"), [(4, False), (6, False), (4, True)])
def test_resuming_from_an_imported_checkpoint_folder(tmp_path, step, lora):
    settings = {"lora": lora, "collator": None, "eval_strategy": "steps", "eval_steps": 2}
    expected = unbroken(tmp_path, save_strategy="steps", save_steps=2, **settings)
    source = tmp_path / f"unbroken/output/checkpoint-{step}"
    imported = CliRunner().invoke(app, ["import", str(source), str(tmp_path / "run")])
    assert imported.exit_code == 0, imported.output

    crash_after(step + 1, tmp_path, **settings)
    trainer, trained = resume(tmp_path, **settings)
    assert trained == [*range(step + 2, STEPS + 1)]
    assert_same(result(trainer), expected)


@no_warnings()
def test_the_example_and_the_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["transformers_train.py"])
    runpy.run_path(str(ROOT / "examples/transformers_train.py"))
    assert catalog("runs/transformers").timeline[-1].metrics["eval_loss"] < 3

    exec("\n".join(snippets("docs/transformers.md", "python")), {})
    assert steps("runs/gpt")[-1] == steps("runs/lora")[-1] == 8
    assert not snippets("docs/transformers.md", "sh")
