"""Scenarios that share one launch, since starting ranks takes longer than any of them."""

from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import wdcp
from benchmarks.workloads import Training
from tests.helpers import assert_same, catalog, no_warnings, replays, snippets, steps
from tests.training.distributed.jobs import copied, gathered, parallel
from tests.training.distributed.launch import assert_passed, fork_ranks
from tests.training.tolerance.bounds import assert_near
from wdcp.format.names import parse_part
from wdcp.history import plan
from wdcp.repository.client import Run

SCENARIOS = []


def scenario(function):
    SCENARIOS.append(function)
    return function


def stored_sizes(url, run, **options):
    """The bytes of a base and three deltas, and the worst of their ratios."""
    for _ in range(20):
        run.step()
    with wdcp.Checkpointer(url, run.state, **options) as checkpoints:
        for _ in checkpoints.steps(4):
            run.step()
    held = catalog(url)
    sizes = [plan.stored_bytes(held, one) for one in held.timeline]
    return sum(sizes), 12 * sum(one.numel() for one in run.trained) / max(sizes[1:])


@scenario
def ddp_stores_each_byte_once_and_shares_the_work(folder):
    run = parallel("ddp", "fp32", width=256)
    together, _ = stored_sizes(folder / "two", run)
    alone, _ = stored_sizes(
        folder / f"one{dist.get_rank()}", Training("fp32", layers=1, batch=4), group="local"
    )

    held = catalog(folder / "two")
    shares = [held.parts[part].state_bytes for part in held.timeline[-1].parts]
    print(f"FIGURE two DDP ranks store {together / alone:.3f} times what one does")
    assert together <= 1.05 * alone
    assert max(shares) < 0.6 * sum(shares)
    assert_same(wdcp.load(folder / "two"), copied(run.state))


@scenario
def prediction_works_when_ranks_share_the_state(folder):
    for kind, recipe, least in (("fsdp", "fp32", 3.2), ("ddp", "amp-clip", 6.3)):
        _, ratio = stored_sizes(folder / kind, parallel(kind, recipe, width=256))
        print(f"FIGURE {kind} {recipe} deltas are {ratio:.2f} times smaller")
        assert ratio >= least


@scenario
@no_warnings()
def each_rank_resumes_from_its_own_parts_and_goes_on_with_a_predicted_delta(folder):
    for kind in ("ddp", "fsdp"):
        first, second = (parallel(kind, "fp32", width=192, seed=seed) for seed in (0, 1))
        with wdcp.Checkpointer(folder / kind, first.state) as checkpoints:
            for _ in checkpoints.steps(2):
                first.step()
        with wdcp.Checkpointer(folder / kind, second.state) as checkpoints:
            with mock.patch.object(Run, "read", autospec=True, side_effect=Run.read) as read:
                checkpoints.resume()
            assert_same(copied(second.state), copied(first.state))
            for _ in checkpoints.steps(3):
                second.step()

        assert {parse_part(call.args[1])[1] for call in read.call_args_list} == {dist.get_rank()}
        assert replays(folder / kind)[3] == 2
        assert checkpoints.stats.why_not_predicted is None
        assert_same(wdcp.load(folder / kind), gathered(second.state))


@scenario
def ranks_that_cannot_reach_each_other_read_everything_themselves(folder):
    first, second = parallel("ddp"), parallel("ddp", seed=1)
    with wdcp.Checkpointer(folder, first.state) as checkpoints:
        for _ in checkpoints.steps(2):
            first.step()
    with (
        wdcp.Checkpointer(folder, second.state) as checkpoints,
        mock.patch.object(dist, "ProcessGroupGloo", side_effect=RuntimeError("no route")) as gloo,
    ):
        assert checkpoints.resume() == 2
    assert gloo.called
    assert_same(copied(second.state), copied(first.state))


class Subclassed(torch.optim.AdamW):
    pass


@scenario
def ddp_shares_the_state_of_any_optimizer(folder):
    sizes = []
    for kind in (torch.optim.AdamW, Subclassed):
        torch.manual_seed(dist.get_rank())
        model = DistributedDataParallel(torch.nn.Linear(384, 384))
        optimizer, url = kind(model.parameters()), folder / kind.__name__
        state = {"model": model, "optimizer": optimizer}
        with wdcp.Checkpointer(url, state) as checkpoints:
            checkpoints.save(0)  # The optimizer has no state yet.
            for step in range(1, 4):
                model(torch.randn(8, 384)).square().mean().backward()
                optimizer.step()
                checkpoints.save(step)
        sizes.append(plan.stored_bytes(catalog(url), catalog(url).timeline[-1]))
        assert_same(wdcp.load(url, rank=dist.get_rank()), copied(state))

    assert sizes[1] < 1.02 * sizes[0]


@scenario
def optimizer_state_that_differs_by_rank_is_kept_by_each(folder):
    def build():
        model = DistributedDataParallel(torch.nn.Linear(384, 384))
        return {"model": model, "optimizer": Subclassed(model.parameters())}

    rank, state, saved = dist.get_rank(), build(), {}
    model, optimizer = state.values()
    with wdcp.Checkpointer(folder, state) as checkpoints:
        for step in range(1, 7):
            model(torch.randn(8, 384)).square().mean().backward()
            optimizer.step()
            own = optimizer.state[model.module.weight]
            own["noise"] = torch.rand(384, 384) + rank
            # This is equal at first, then differs in one element, and is equal again at step 5.
            own["error"] = torch.full((384, 384), float(step))
            own["error"][0, 0] += rank * (step in (3, 4, 6))
            own[f"only on rank {rank}"] = torch.ones(384, 384)
            checkpoints.save(step)
            saved[step] = copied(state)
    with wdcp.Checkpointer(folder, live := build()) as checkpoints:
        checkpoints.resume()

    assert_same(copied(live), saved[6])
    for step, expected in saved.items():
        assert_same(wdcp.load(folder, step, rank=rank), expected)


@scenario
def a_rank_without_the_optimizer_joins_the_comparison(folder):
    model = DistributedDataParallel(torch.nn.Linear(4, 4))
    state = {"model": model} | ({"own": Subclassed(model.parameters())} if dist.get_rank() else {})
    with wdcp.Checkpointer(folder, state, timeout=20) as checkpoints:
        for step in range(2):
            checkpoints.save(step)

    assert_same(wdcp.load(folder, rank=dist.get_rank()), copied(state))


@scenario
def overlap_and_trust_work_on_shards(folder):
    for kind in ("ddp", "fsdp"):
        run, expected = parallel(kind, "frozen"), {}
        with wdcp.Checkpointer(
            folder / kind, run.state, overlap=True, frozen="trust"
        ) as checkpoints:
            for step in checkpoints.steps(4):
                run.step()
                with torch.no_grad():
                    next(run.model.parameters()).add_(1) if step == 2 else None
                expected[step + 1] = gathered(run.state)
        for step, state in expected.items():
            assert_same(wdcp.load(folder / kind, step), state)


@scenario
def a_metric_on_one_rank_makes_every_rank_save_exactly(folder):
    for kind in ("ddp", "fsdp"):
        run, saved, url = parallel(kind), {}, folder / kind
        options = {"tolerance": 0.25, "keep_best": ("val", "min", 1)}
        with wdcp.Checkpointer(url, run.state, **options) as checkpoints:
            for step in checkpoints.steps(5):
                run.step()
                saved[step + 1] = gathered(run.state)
                if step + 1 == 3 and dist.get_rank() == 1:
                    checkpoints.report(val=1.0)

        assert [one.step for one in catalog(url).timeline if one.exact] == [1, 3, 5]
        assert_same(wdcp.load(url, 3), saved[3])
        # Each of two shards is bounded by its own move, which is at most this much larger.
        assert assert_near(wdcp.load(url, 4), saved[4], saved[3], 0.25 * 2**0.5)


@scenario
def pipeline_stages_get_their_own_tensors_back(folder):
    def stage(seed):
        torch.manual_seed(seed)
        return {"model": torch.nn.Linear(4, 4), "note": f"stage {seed}"}

    saved, live = stage(dist.get_rank()), stage(7)
    with wdcp.Checkpointer(folder, saved) as checkpoints:
        checkpoints.save(1, {f"loss{dist.get_rank()}": 1, "both": dist.get_rank()})
    with wdcp.Checkpointer(folder, live) as checkpoints:
        checkpoints.resume()

    assert_same(copied(live), copied(saved))
    assert catalog(folder).timeline[0].metrics == {"loss0": 1, "loss1": 1, "both": 0}
    alone = wdcp.Checkpointer(folder, live, group="local")
    with alone, pytest.raises(wdcp.MismatchError, match=r"skip=\['model', 'note'\]"):
        alone.resume()


@scenario
def ddp_buffers_stay_per_rank_and_carry_over_from_rank_zero(folder):
    def state():
        return {"model": DistributedDataParallel(torch.nn.BatchNorm1d(3))}

    saved, live, alone = state(), state(), {"model": torch.nn.BatchNorm1d(3)}
    saved["model"](torch.randn(8, 3) + dist.get_rank()).sum().backward()
    with wdcp.Checkpointer(folder, saved) as checkpoints:
        checkpoints.save(1)
    for into, group in ((live, None), (alone, "local")):
        with wdcp.Checkpointer(folder, into, group=group) as checkpoints:
            checkpoints.resume()

    assert_same(copied(live), copied(saved))
    assert torch.equal(alone["model"].running_mean, saved["model"].module.running_mean) == (
        dist.get_rank() == 0
    )


@scenario
def damage_that_one_rank_finds_makes_all_resume_from_an_older_step(folder):
    state = {"own": torch.randn(9000)}
    with wdcp.Checkpointer(folder, state) as checkpoints:
        for step in checkpoints.steps(3):
            state["own"].fill_(step + 1)
    if dist.get_rank() == 0:
        Path(folder, "parts", catalog(folder).timeline[-1].parts[1]).write_bytes(b"rotten")
    dist.barrier()

    with wdcp.Checkpointer(folder, state) as checkpoints:
        assert checkpoints.resume() == 2
        assert state["own"].eq(2).all()
        checkpoints.save(3)
    assert wdcp.load(folder, rank=1)["own"].eq(2).all()


@scenario
def a_state_that_does_not_fit_on_one_rank_is_loaded_on_none(folder):
    with wdcp.Checkpointer(folder, {"own": torch.ones(2)}) as checkpoints:
        checkpoints.save(1)
    state = {"own": torch.zeros(2 + dist.get_rank())}
    with wdcp.Checkpointer(folder, state) as checkpoints, pytest.raises(wdcp.MismatchError):
        checkpoints.resume()
    assert not state["own"].any()


@scenario
def one_ranks_failure_reaches_the_other_and_saving_goes_on(folder):
    for failing in (0, 1):
        state = {"value": object() if dist.get_rank() == failing else 1}
        with wdcp.Checkpointer(folder / str(failing), state) as checkpoints:
            with pytest.raises(wdcp.UnstorableError, match="Cannot store value"):
                checkpoints.save(1), checkpoints.wait()
            state["value"] = 2
            checkpoints.save(2)
        assert steps(folder / str(failing)) == [2]


@scenario
def replicas_that_have_drifted_apart_are_refused(folder):
    model = DistributedDataParallel(torch.nn.Linear(4, 4))
    model.module.bias.data += dist.get_rank()
    with wdcp.Checkpointer(folder, {"model": model}) as checkpoints:
        checkpoints.save(1)
        with pytest.raises(wdcp.UnstorableError, match=r"model\.bias should be the same"):
            checkpoints.wait()
    assert not steps(folder)


@scenario
def ranks_that_disagree_get_an_error(folder):
    with wdcp.Checkpointer(folder / "steps", {}) as checkpoints:
        checkpoints.save(dist.get_rank())
        with pytest.raises(wdcp.UsageError, match="step 0, and rank 1 step 1"):
            checkpoints.wait()
    apart = wdcp.Checkpointer(folder / str(dist.get_rank()), {})
    with apart, pytest.raises(wdcp.UsageError, match="different runs"):
        apart.resume()


@scenario
def saving_on_one_rank_needs_the_local_group(folder):
    run = parallel("ddp")
    run.step()
    if dist.get_rank() == 0:
        lonely = wdcp.Checkpointer(folder, run.state, timeout=0.5)
        with lonely, pytest.raises(wdcp.UnavailableError, match=r'rank 1.*group="local"'):
            lonely.save(1)
        with wdcp.Checkpointer(folder, run.state, group="local") as checkpoints:
            checkpoints.save(1)
        assert_same(wdcp.load(folder), copied(run.state))


@scenario
def sharding_that_cannot_be_put_together_is_refused_by_name(folder):
    engine = type("DeepSpeedEngine", (torch.nn.Module,), {"__module__": "deepspeed.runtime"})()
    refused = {
        "DeepSpeed": engine,
        "not saving": parallel("fsdp").model,
    }
    for name, value in refused.items():
        checkpoints = wdcp.Checkpointer(folder, {"it": value}, group="local")
        with checkpoints, pytest.raises(wdcp.UnstorableError, match=name):
            checkpoints.save(1)


@scenario
def auto_and_stop_on_one_rank_are_followed_by_all(folder):
    run, passes = parallel("ddp"), 0
    with wdcp.Checkpointer(folder, run.state, window=99) as checkpoints:
        for step in checkpoints.steps(every="auto", overhead=0.2):
            run.step()
            passes += 1
            if step == 30 and dist.get_rank() == 1:
                checkpoints.stop()

    assert steps(folder)[:4] == [1, 2, 3, 4]
    assert steps(folder)[-1] == passes in (31, 32)
    assert_same(wdcp.load(folder), copied(run.state))


@scenario
def one_ranks_generator_is_not_loaded_on_several_ranks(folder):
    state = {"noise": torch.Generator(), "count": 3}
    if dist.get_rank() == 0:
        with wdcp.Checkpointer(folder, state, group="local") as checkpoints:
            checkpoints.save(1)
    dist.barrier()
    with wdcp.Checkpointer(folder, state) as checkpoints:
        with pytest.raises(wdcp.MismatchError, match=r"skip=\['noise'\]"):
            checkpoints.resume()
        assert checkpoints.resume(skip=["noise"]) == 1


@scenario
@no_warnings()
def the_manuals_script_runs(folder):
    script = "".join(snippets("docs/distributed.md", "python"))
    with mock.patch.object(dist, "init_process_group"):
        exec(script.replace("runs/ddp", str(folder)).replace("runs/", f"{folder}-"), {})
    assert wdcp.load(f"{folder}-declared")["table"].shape == (1000, 64)
    assert len(catalog(folder).timeline[-1].parts) == 2
    assert steps(folder)[-1] == 20


@pytest.mark.slow
def test_two_ranks(tmp_path, subtests):
    output, _ = fork_ranks(2, tmp_path, SCENARIOS)
    print(output)
    for function in SCENARIOS:
        with subtests.test(function.__name__):
            assert_passed(2, tmp_path, function, output)
