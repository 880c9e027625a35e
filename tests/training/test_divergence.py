"""The guard against NaN and infinity, and the mark of a finished run."""

import json
import math
import re
import shlex
import shutil

import numpy as np
import pytest
import torch
import torch.distributed as dist

import wdcp
from tests.cli.helpers import printed
from tests.helpers import ROOT, assert_same, catalog, saved_form, steps, tiny
from tests.interchange.helpers import run as run_command
from tests.training.distributed.jobs import parallel
from tests.training.distributed.launch import assert_passed, fork_ranks
from wdcp.codec.chunks import CHUNK_ELEMENTS

SMALL = {"window": 2, "max_replay": 2, "keep_older": 0}


def job(optimizer=torch.optim.AdamW, dtype=torch.float32, width=64):
    torch.manual_seed(0)
    model = torch.nn.Linear(width, width, dtype=dtype)
    return {"model": model, "optimizer": optimizer(model.parameters())}


def train(url, state, total, nan_at=None, **options):
    """Train up to `total`, and return the state after each step."""
    history = {}
    with wdcp.Checkpointer(url, state, **SMALL | options) as checkpoints:
        for step in checkpoints.steps(total):
            state["optimizer"].zero_grad()
            loss = state["model"](torch.randn(8, 64)).square().mean()
            (loss * (math.nan if step + 1 == nan_at else 1)).backward()
            state["optimizer"].step()
            history[step + 1] = saved_form(state)
    return history


def finite(url):
    return {row["step"]: row["finite"] for row in json.loads(printed("list", url, "--json"))}


def checked(url, state):
    with wdcp.Checkpointer(url, state) as checkpoints:
        checkpoints.save(1)
    return catalog(url).timeline[-1].non_finite


def test_the_last_finite_step_outlasts_the_window_and_restarts(on_disk, caplog):
    history = train(on_disk.url, job(), 12, nan_at=6)

    (warning,) = caplog.messages
    assert warning.startswith("Step 6 has NaN or infinity in 'model.weight', 'model.bias', 'optim")
    assert finite(on_disk.url) == {5: True, 11: False, 12: False}

    caplog.clear()
    train(on_disk.url, job(), 20)

    (warning,) = caplog.messages
    assert warning.startswith("Step 12 has NaN")
    assert finite(on_disk.url) == {5: True, 19: False, 20: False}
    assert_same(wdcp.load(on_disk.url, 5), history[5])

    printed(*shlex.split(re.search("`wdcp (rollback .*)`", warning)[1]))
    caplog.clear()
    train(on_disk.url, job(), 10)

    assert not caplog.messages
    assert finite(on_disk.url) == {9: True, 10: True}


def test_a_later_finite_step_releases_the_kept_one_and_a_new_divergence_warns(folder, caplog):
    state = job()
    with wdcp.Checkpointer(folder, state, window=1, keep_older=0) as checkpoints:
        for step, value in enumerate([0, math.inf, math.inf, 0, math.nan, math.nan], 1):
            state["model"].bias.data[3] = value
            checkpoints.save(step)

    assert [message[:6] for message in caplog.messages] == ["Step 2", "Step 5"]
    assert steps(folder) == [4, 6]


def test_bases_after_a_divergence_do_not_push_out_those_before_it(folder):
    train(folder, job(), 40, nan_at=12, keep_older=2)

    assert sum(finite(folder).values()) == 3


def test_with_a_tolerance_the_last_exact_finite_step_stays_too(folder):
    history = train(folder, job(), 20, nan_at=7, tolerance=0.25)

    kept = [(one.step, one.exact) for one in catalog(folder).timeline if one.finite]
    assert kept == [(4, True), (6, False)]
    assert_same(wdcp.load(folder, 4), history[4])


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.complex64]
)
def test_one_bad_value_in_the_last_chunk_is_found_and_the_largest_number_is_not(
    tmp_path, dtype, value
):
    weight = torch.full((CHUNK_ELEMENTS + 3,), torch.finfo(dtype).min, dtype=dtype)
    assert checked(tmp_path / "good", {"weight": weight.requires_grad_()}) == ()

    weight.data[-1] = value
    assert checked(tmp_path / "bad", {"weight": weight}) == ("weight",)


@pytest.mark.parametrize(
    ("optimizer", "key"), [(torch.optim.AdamW, "exp_avg_sq"), (torch.optim.RMSprop, "square_avg")]
)
def test_optimizer_state_counts_while_the_weights_are_finite(tmp_path, optimizer, key):
    train(tmp_path / "start", state := job(optimizer), 1)
    state["optimizer"].state[state["model"].bias][key][0] = math.inf

    assert checked(tmp_path / "run", state) == (f"optimizer.state.1.{key}",)


@pytest.mark.parametrize("recipe", ["fp32", "amp", "sgd", "sgd-amp"])
def test_a_predictor_notices_one_bad_value_in_any_tensor_that_it_encodes(folder, recipe):
    run = tiny(recipe)
    run.step()
    weight = run.model.head.weight
    moments = [one for one in run.state["optimizer"].state[weight].values() if one.ndim]
    with wdcp.Checkpointer(folder, run.state) as checkpoints:
        for step, tensor in enumerate([weight.data, *moments], 1):
            checkpoints.save(2 * step)
            run.step()
            good, tensor[-1, -1] = tensor[-1, -1].item(), -math.inf
            checkpoints.save(2 * step + 1).result()
            tensor[-1, -1] = good

            assert checkpoints.stats.why_not_predicted is None
            assert [len(one.non_finite) for one in catalog(folder).timeline[-2:]] == [0, 1]


def test_a_detached_weight_counts_if_an_optimizer_without_state_steps_it(folder):
    state = job(torch.optim.SGD)
    state["model"] = state["model"].state_dict()
    state["model"]["bias"][0] = math.nan

    assert checked(folder, state) == ("model.bias",)


def test_masks_frozen_parameters_and_scores_do_not_count(folder, caplog):
    model = torch.nn.Linear(4, 4)
    model.register_buffer("mask", torch.full((4, 4), -math.inf))
    model.frozen = torch.nn.Parameter(torch.tensor([math.nan]), requires_grad=False)
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    state |= {"best": np.array([math.inf]), "loss": model.bias.sum() * math.inf}

    assert checked(folder, state) == ()
    assert not caplog.messages


def test_show_report_list_and_copy_tell_of_it(on_disk, tmp_path):
    train(on_disk.url, job(), 4, nan_at=3)
    run_command("report", on_disk.url, "-o", tmp_path / "report.html")
    run_command("copy", on_disk.url, tmp_path / "copies/one")
    shown = json.loads(printed("show", on_disk.url, "--json"))

    assert (shown["finite"], shown["non_finite"][0]) == (False, "model.weight")
    assert "NaN or infinity is in 'model.weight'" in printed("show", on_disk.url)
    assert "Step 2 is kept" in (tmp_path / "report.html").read_text()
    assert printed("list", on_disk.url).count("not finite") == 2
    assert "not finite" in printed("list", tmp_path / "copies")
    assert "no finite step" in " ".join(printed("list", tmp_path / "copies/one").split())


def test_a_run_of_the_release_is_unchecked_and_its_last_step_is_kept(folder):
    shutil.copytree(ROOT / "tests/stored_runs/format-1/run", folder)
    assert set(finite(folder).values()) == {None}
    last, state = steps(folder)[-1], {"weight": torch.tensor([math.nan], requires_grad=True)}

    with wdcp.Checkpointer(folder, state, **SMALL) as checkpoints:
        checkpoints.resume(skip=["weight", *checkpoints.peek().entries])
        for step in range(last + 1, last + 6):
            checkpoints.save(step)

    assert finite(folder)[last] is None


def one_rank_diverges(folder, root):
    run = parallel("fsdp")
    with wdcp.Checkpointer(root, run.state, **SMALL) as checkpoints:
        for step in checkpoints.steps(6):
            if step == 2 and dist.get_rank() == 1:
                run.model.head.weight.to_local().data[0, 0] = math.nan


@pytest.mark.slow
def test_one_rank_s_shard_is_enough(on_disk, tmp_path):
    output, _ = fork_ranks(2, tmp_path, [one_rank_diverges], root=on_disk.url)

    assert_passed(2, tmp_path, one_rank_diverges, output)
    assert finite(on_disk.url) == {2: True, 5: False, 6: False}
    assert output.count("Step 3 has NaN or infinity in 'model.head.weight'.") == 1


def test_a_run_is_finished_at_its_total_until_it_trains_on_or_is_rolled_back(on_disk):
    marks = []

    def note():
        checkpoints.wait()
        marks.append(catalog(on_disk.url).finished)

    with wdcp.Checkpointer(on_disk.url, {}) as checkpoints:
        for _ in checkpoints.steps(9):
            checkpoints.stop()
        note()
        list(checkpoints.steps(3))
        note()
        checkpoints.save(3, {"score": 1})
        note()
        assert "Training has finished" in printed("list", on_disk.url)
        checkpoints.save(4)
        note()
        list(checkpoints.steps(5))
        note()
    wdcp.rollback(on_disk.url, 4)

    assert marks == [False, True, True, False, True]
    assert not catalog(on_disk.url).finished


@pytest.mark.parametrize("every", [1, 100])
def test_a_framework_s_end_marks_the_run_without_saving_a_stored_step_again(on_disk, every):
    with wdcp.Checkpointer(on_disk.url, {}) as checkpoints:
        checkpoints.start_loop(every=every)
        checkpoints.step_done()
        checkpoints.end_loop()

    assert catalog(on_disk.url).finished
    assert checkpoints.stats.saves == 1
