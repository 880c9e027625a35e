"""`overlap`, `frozen="trust"`, `every="auto"` and `stats`."""

import threading
from functools import partial
from unittest import mock

import pytest
import torch

import wdcp
from benchmarks.workloads import Recipe, Training
from tests.helpers import assert_same, catalog, saved_form, steps, tiny
from wdcp.history import plan
from wdcp.training.adapters.torch import buffers
from wdcp.training.loop.interval import shortest_interval
from wdcp.training.save import snapshots
from wdcp.training.save.snapshots import DeferredCopy


@pytest.fixture
def held_copy(monkeypatch):
    """The background copy starts only when something waits for it, or this is released."""
    release, run, wait = threading.Semaphore(0), DeferredCopy.run, DeferredCopy.wait
    monkeypatch.setattr(DeferredCopy, "run", lambda late: release.acquire() and run(late))
    monkeypatch.setattr(DeferredCopy, "wait", lambda one: release.release() or wait(one))
    return release


@pytest.mark.parametrize("recipe", ["fp32", "fp32-clip", "frozen", "masters", "ema"])
def test_the_next_optimizer_step_waits_for_an_overlapped_copy(folder, held_copy, recipe):
    run, expected = tiny(recipe), {}
    with wdcp.Checkpointer(folder, run.state, overlap=True) as checkpoints:
        for step in range(1, 6):
            run.step()
            expected[step] = saved_form(run.state)
            assert not checkpoints.save(step).done()
        run.step()

    for step, state in expected.items():
        assert_same(wdcp.load(folder, step), state)


def test_overlap_copies_at_once_what_the_forward_pass_changes(folder, held_copy):
    model = torch.nn.BatchNorm1d(4)
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
    with wdcp.Checkpointer(folder, state, overlap=True) as checkpoints:
        expected = saved_form(state)
        checkpoints.save(1)
        model(torch.randn(8, 4))
        held_copy.release()

    assert_same(wdcp.load(folder), expected)


@pytest.mark.parametrize("then", ["step", "wait"])
def test_a_change_during_an_overlapped_copy_fails_that_save(folder, held_copy, then):
    run = tiny()
    with wdcp.Checkpointer(folder, run.state, overlap=True) as checkpoints:
        checkpoints.save(1)
        run.step()
        checkpoints.save(2)
        with torch.no_grad():
            run.model.head.weight.clamp_(-0.01, 0.01)
        run.step() if then == "step" else held_copy.release()
        with pytest.raises(wdcp.UsageError, match=r"Step 2 .* model\.head\.weight was changed"):
            checkpoints.wait()
        checkpoints.save(3)
        held_copy.release()

    assert steps(folder) == [1, 3]
    assert_same(wdcp.load(folder), saved_form(run.state))


def test_closing_removes_the_optimizer_hook(folder):
    hooks = torch.optim.Optimizer.__init__.__globals__["_global_optimizer_pre_hooks"]
    before = len(hooks)
    with wdcp.Checkpointer(folder, tiny().state, overlap=True) as checkpoints:
        checkpoints.save(0)
        assert len(hooks) == before + 1
    assert len(hooks) == before


def test_trusted_weights_are_read_only_at_bases_or_when_torch_reports_a_change(on_disk):
    run, read_at = tiny("frozen"), []
    frozen = run.model.tokens.weight
    with (
        mock.patch.object(buffers, "copy_bits", side_effect=buffers.copy_bits) as copy,
        wdcp.Checkpointer(on_disk.url, run.state, frozen="trust", max_replay=3) as checkpoints,
    ):
        for step in range(1, 8):
            run.step()
            if step == 7:
                frozen.add_(1)
            copy.reset_mock()
            checkpoints.save(step).result()
            read_at += [step for call in copy.call_args_list if call.args[1] is frozen]

    assert read_at == [1, 5, 7]
    assert_same(wdcp.load(on_disk.url), saved_form(run.state))


@pytest.mark.parametrize(("mode", "noticed_at"), [("check", 2), ("trust", 3)])
def test_a_change_that_torch_cannot_see_is_missed_only_if_trusted(folder, mode, noticed_at):
    run = tiny("frozen")
    with wdcp.Checkpointer(folder, run.state, frozen=mode, max_replay=1) as checkpoints:
        for step in checkpoints.steps(3):
            run.model.tokens.weight.data.fill_(min(step, 1))

    noticed = [
        step for step in (1, 2, 3) if wdcp.load(folder, step)["model"]["tokens.weight"].any()
    ]
    assert noticed[0] == noticed_at


@pytest.mark.parametrize(
    ("costs", "interval"),
    [
        ({"step": 1, "copy": 0.04, "store_consecutive": 0.9, "store_apart": 5}, 1),
        ({"step": 1, "copy": 0.49, "store_consecutive": 1, "store_apart": 2}, 10),
        ({"step": 1, "copy": 0.01, "store_consecutive": 1.5, "store_apart": 4}, 4),
        ({"step": 1, "copy": 0.01, "store_consecutive": 1.5, "store_apart": 0.5}, 2),
    ],
)
def test_the_shortest_interval_allows_for_losing_prediction(costs, interval):
    assert shortest_interval(0.05, **costs) == interval


@pytest.mark.parametrize(("overhead", "every"), [(0.05, 5), (0.25, 1)])
def test_auto_settles_on_what_it_measures(folder, monkeypatch, overhead, every):
    clock, copy_now = mock.Mock(now=0.0), snapshots._copy

    def slow_copy(*arguments):
        clock.now += 0.22
        copy_now(*arguments)

    monkeypatch.setattr(snapshots, "_copy", slow_copy)
    with wdcp.Checkpointer(folder, {}, window=50) as checkpoints:
        checkpoints._stats.clock = lambda: clock.now
        for _ in checkpoints.steps(30, "auto", overhead=overhead):
            checkpoints.wait()
            clock.now += 1

    assert steps(folder) == sorted({1, 2, 3, 4, *range(5, 30, every), 30})
    assert checkpoints.stats.every == every
    assert checkpoints.stats.stall_seconds == pytest.approx(0.22)


def test_stats_count_what_the_run_holds(folder):
    run = tiny()
    with wdcp.Checkpointer(folder, run.state) as checkpoints:
        for step in checkpoints.steps(6, every=2):
            run.step()
            checkpoints.wait()
            assert checkpoints.stats.lag_steps == step % 2

    held, found = catalog(folder), checkpoints.stats
    assert found.saves == 3
    assert found.sent_bytes == sum(part.size for part in held.parts.values())
    assert found.stored_bytes == sum(plan.stored_bytes(held, one) for one in held.timeline)
    assert found.ratio == 3 * plan.state_bytes(held, held.timeline[0]) / found.stored_bytes


@pytest.mark.parametrize(
    ("recipe", "options", "reason"),
    [
        (Recipe(), {}, None),
        (Recipe(), {"every": 2}, "not exactly one optimizer step apart"),
        (Recipe(), {"max_replay": 0}, "was a base"),
        (Recipe(), {"leave_out": "model"}, "weights that AdamW steps are not in the state"),
        (Recipe(), {"leave_out": "optimizer"}, "holds no optimizer"),
        (Recipe(torch.optim.RMSprop), {}, None),
        (Recipe(torch.optim.Adadelta), {}, "Adadelta is of another family"),
        (Recipe(torch.optim.Adafactor), {}, "does not have the shape of its weights"),
        (Recipe(partial(torch.optim.SGD, momentum=0.9)), {"every": 2}, "SGD does not count"),
        (Recipe(partial(torch.optim.SGD, momentum=0.9), dtype=torch.float64), {}, "on float64"),
    ],
)
def test_stats_say_why_prediction_does_not_apply(folder, recipe, options, reason):
    run = Training(recipe, width=32, layers=1)
    run.state.pop(options.get("leave_out"), None)
    with wdcp.Checkpointer(folder, run.state, max_replay=options.get("max_replay")) as checkpoints:
        for _ in checkpoints.steps(6, options.get("every", 1)):
            run.step()

    why = checkpoints.stats.why_not_predicted
    assert reason in why if reason else why is None
    assert_same(wdcp.load(folder), saved_form(run.state))


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW])
def test_a_weight_that_trains_by_turns_is_never_trusted(folder, kind):
    model, expected = torch.nn.Linear(4, 4), {}
    state = {"model": model, "optimizer": kind(model.parameters(), fused=True)}
    with wdcp.Checkpointer(folder, state, frozen="trust") as checkpoints:
        for step in checkpoints.steps(3):
            model.requires_grad_(True)(torch.ones(4)).sum().backward()
            state["optimizer"].step()
            model.requires_grad_(False).zero_grad()
            expected[step + 1] = saved_form(state)

    for step, saved in expected.items():
        assert_same(wdcp.load(folder, step), saved)
