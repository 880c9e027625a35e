"""What a tolerance leaves exact, and how an approximate checkpoint is reported."""

import json
import logging
import os
import signal

import pytest
import torch
from safetensors import safe_open

import wdcp
from benchmarks.tolerance.sizes import ratios
from benchmarks.workloads import Training
from tests.helpers import assert_same, catalog, cli, replays, saved_form, steps, tiny, verified
from tests.training.tolerance.bounds import assert_near


def exact_steps(url):
    return [one.step for one in catalog(url).timeline if one.exact]


def approximate_run(url, count=4, **options):
    """Steps 1 to `count`, of which the first is exact. Return what was saved."""
    run, saved = tiny(), {}
    with wdcp.Checkpointer(url, run.state, tolerance=0.25, **options) as checkpoints:
        for step in range(1, count + 1):
            run.step()
            checkpoints.save(step)
            saved[step] = saved_form(run.state)
    return saved


@pytest.mark.parametrize("overlap", [False, True])
def test_the_live_state_is_never_touched(folder, overlap):
    unbroken = tiny()
    for _ in range(8):
        unbroken.step()
    run = tiny()
    with wdcp.Checkpointer(folder, run.state, tolerance=1, overlap=overlap) as checkpoints:
        for _ in checkpoints.steps(8):
            run.step()

    assert exact_steps(folder) == [1, 8]
    assert_same(saved_form(run.state), saved_form(unbroken.state))


def test_the_saves_that_matter_are_exact(anywhere):
    run, saved = tiny(), {}
    options = {"keep_every": 6, "keep_best": ("val", "min", 1), "window": 20, "max_replay": 4}
    with wdcp.Checkpointer(anywhere.url, run.state, tolerance=0.25, **options) as checkpoints:
        for step in checkpoints.steps(14):
            run.step()
            saved[step + 1] = saved_form(run.state)
            if step + 1 in (3, 4):
                checkpoints.report(**{"val" if step + 1 == 3 else "other": 1.0})
        for step in (15, 16):
            run.step()
            saved[step] = saved_form(run.state)
            checkpoints.save(step, exact=step == 16)

    # The first, a contender for best, a milestone, a due base, a milestone, the last, a request.
    assert exact_steps(anywhere.url) == [1, 3, 6, 11, 12, 14, 16]
    for step in steps(anywhere.url):
        restored = wdcp.load(anywhere.url, step)
        if step in exact_steps(anywhere.url):
            assert_same(restored, saved[step])
        else:
            assert assert_near(restored, saved[step], wdcp.load(anywhere.url, step - 1), 0.25)
    assert not verified(anywhere.url).damaged


@pytest.mark.parametrize("ending", ["stop", "signal"])
def test_a_loop_that_is_stopped_or_preempted_ends_exactly(folder, ending):
    run = tiny()

    def train():
        with wdcp.Checkpointer(folder, run.state, tolerance=0.25) as checkpoints:
            for step in checkpoints.steps(100, signals=[signal.SIGUSR1]):
                run.step()
                if step == 4:
                    checkpoints.stop() if ending == "stop" else os.kill(os.getpid(), signal.SIGUSR1)
        raise SystemExit(0)

    with pytest.raises(SystemExit) as caught:
        train()

    assert caught.value.code == (0 if ending == "stop" else 128 + signal.SIGUSR1)
    assert exact_steps(folder) == [1, 5]
    assert_same(wdcp.load(folder), saved_form(run.state))


def test_saving_an_exact_step_again_leaves_it_exact(folder):
    run = tiny()
    with wdcp.Checkpointer(folder, run.state, tolerance=0.25) as checkpoints:
        for _ in checkpoints.steps(3):
            run.step()
        run.step()
        checkpoints.save(3)

    assert_same(wdcp.load(folder, 3, exact=True), saved_form(run.state))


def test_only_trained_weights_and_their_moments_are_approximate(folder):
    model = torch.nn.Sequential(
        *(torch.nn.Linear(40, 40) for _ in range(2)), torch.nn.BatchNorm1d(40)
    )
    model[0].requires_grad_(False)
    wide = torch.nn.Parameter(torch.randn(64, dtype=torch.float64))
    optimizer = torch.optim.AdamW([*model.parameters(), wide], amsgrad=True)
    others = {"average": model[1].weight.detach().clone(), "unknown": torch.zeros(99), "wide": wide}
    state = {"model": model, "optimizer": optimizer, **others}
    with wdcp.Checkpointer(folder, state, tolerance=1) as checkpoints:
        for step in range(5):
            (model(torch.randn(8, 40)).pow(3).sum() + wide.square().sum()).backward()
            optimizer.step()
            with torch.no_grad():
                others["average"].lerp_(model[1].weight, 0.1)
                others["unknown"].normal_()
                model[0].weight.add_(1e-3)
            checkpoints.save(step)
    saved, random = saved_form(state), torch.get_rng_state()
    torch.rand(1)
    with wdcp.Checkpointer(folder, state) as checkpoints:
        checkpoints.resume()

    restored = saved_form(state)
    assert not torch.equal(restored["model"]["1.weight"], saved["model"]["1.weight"])
    for side in (saved, restored):
        for name in ("1.weight", "1.bias", "2.weight", "2.bias"):
            del side["model"][name]
        for at in (2, 3, 4, 5):
            own = side["optimizer"]["state"][at]
            del own["exp_avg"], own["exp_avg_sq"], own["max_exp_avg_sq"]
    assert_same(restored, saved)
    assert_same(torch.get_rng_state(), random)


def test_the_newest_exact_checkpoint_outlives_the_window(on_disk):
    saved = approximate_run(on_disk.url, 6, window=2, keep_older=0)

    assert steps(on_disk.url) == [1, 5, 6]
    assert_same(wdcp.load(on_disk.url, exact=True), saved[1])
    with pytest.raises(wdcp.MissingStepError, match=r"Step 6 is approximate.*step 1 exactly"):
        wdcp.load(on_disk.url, 6, exact=True)


def test_a_rollback_within_the_window_leaves_an_exact_checkpoint(folder):
    run = tiny()
    with wdcp.Checkpointer(folder, run.state, tolerance=0.25, window=3, keep_older=0) as saves:
        for _ in saves.steps(6):
            run.step()
    wdcp.rollback(folder, 5)

    assert exact_steps(folder) == [1]


def test_saving_a_resumed_approximate_step_again_does_not_make_it_exact(folder):
    approximate_run(folder)
    with wdcp.Checkpointer(folder, tiny().state) as checkpoints:
        checkpoints.save(checkpoints.resume(), {"val": 1.0})

    assert (steps(folder), exact_steps(folder)) == ([1, 2, 3, 4], [1])


def test_idle_rows_come_back_as_they_were_though_gradients_are_off_between_steps(folder):
    torch.manual_seed(0)
    model = torch.nn.Embedding(600, 96)
    optimizer = torch.optim.Adam(model.parameters())
    state = {"model": model, "optimizer": optimizer}
    with wdcp.Checkpointer(folder, state, tolerance=0.25) as checkpoints:
        for step in range(1, 5):
            model.requires_grad_(True).zero_grad()
            model(torch.arange(200)).square().sum().backward()
            optimizer.step()
            model.requires_grad_(False)
            checkpoints.save(step)

    assert exact_steps(folder) == [1]
    assert_same(wdcp.load(folder)["model"]["weight"][200:], model.weight[200:])


def test_the_servers_cache_serves_what_the_store_holds(server, tmp_path):
    approximate_run(url := server.url(tmp_path.name))

    assert replays(url)[4] == 3
    assert_same(wdcp.load(url), wdcp.load(f"{server.store}/{tmp_path.name}"))


@pytest.mark.slow
def test_everything_that_reads_an_approximate_checkpoint_says_so(folder, tmp_path, caplog):
    approximate_run(folder)
    output = tmp_path / "out.safetensors"

    listed = json.loads(cli("list", folder, "--json").stdout)
    assert [(one["exact"], one["tolerance"]) for one in listed] == [(True, 0), *[(False, 0.25)] * 3]
    assert cli("list", folder).stdout.count("approximate (0.25)") == 3
    assert "approximate" in cli("restore", folder, "--dry-run").stdout
    assert "approximate, at tolerance 0.25" in cli("restore", folder, "-o", output).stdout
    assert safe_open(output, "pt").metadata()["tolerance"] == "0.25"
    exact = cli("restore", folder, "--exact", "-o", output, "--force", "--json")
    assert json.loads(exact.stdout).items() >= {"step": 1, "exact": True}.items()
    with caplog.at_level(logging.WARNING, "wdcp"):
        wdcp.load(folder)
        with wdcp.Checkpointer(folder, tiny().state) as checkpoints:
            checkpoints.resume()
    assert caplog.text.count("approximate, at tolerance 0.25") == 2


@pytest.mark.parametrize("wrong", [-0.1, 25, 10**400, float("nan"), "0.25", True])
def test_a_wrong_tolerance_is_refused(folder, wrong):
    with pytest.raises(wdcp.UsageError, match=r"tolerance must be a number up to 2, such as 0\.25"):
        wdcp.Checkpointer(folder, {}, tolerance=wrong)


@pytest.mark.slow
def test_deltas_far_apart_are_nine_times_smaller_than_the_state():
    found = ratios(Training("fp32-clip", width=128, layers=1), 0.25, 100, intervals=(10, 50))

    assert min(found.values()) >= 9
