import math
import tracemalloc

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import wdcp
from tests.cli.helpers import by_name, printed, save_each
from tests.helpers import catalog, saved_form, tiny
from tests.interchange.helpers import bytes_read, run, run_without_torch
from tests.training.distributed.launch import assert_passed, fork_ranks
from wdcp.analysis import diff
from wdcp.format.dtypes import word_type
from wdcp.format.numbers import as_numbers
from wdcp.reader import decoder


def assert_measures(found, before, after):
    before, after = before.double(), after.double()
    assert found["share_changed"] == (before != after).double().mean().item()
    assert found["largest_change"] == (after - before).abs().max().item()
    assert found["relative_change"] == pytest.approx(float((after - before).norm() / before.norm()))


@pytest.mark.parametrize(("recipe", "block"), [("fp32", 1 << 27), ("bf16", 10_000)])
@pytest.mark.slow
def test_the_figures_are_those_of_the_live_tensors(on_disk, monkeypatch, recipe, block):
    monkeypatch.setattr(diff, "BLOCK_BYTES", block)
    training, saved = tiny(recipe), {}
    with wdcp.Checkpointer(on_disk.url, training.state) as checkpoints:
        for step in checkpoints.steps(4):
            training.step()
            saved[step + 1] = saved_form(training.state)

    found = by_name(run("diff", on_disk.url, 2, 4))

    for name, before in saved[2]["model"].items():
        assert_measures(found[f"model.{name}"], before, saved[4]["model"][name])
    for number, moments in saved[2]["optimizer"]["state"].items():
        for name, before in moments.items():
            after = saved[4]["optimizer"]["state"][number][name]
            assert_measures(found[f"optimizer.state.{number}.{name}"], before, after)
    changes = [row["relative_change"] for row in found.values()]
    assert changes == sorted(changes, reverse=True)
    assert {row["status"] for row in run("diff", on_disk.url, 4, 4)["tensors"]} == {"unchanged"}


def test_it_finds_the_tensor_where_a_run_blew_up(folder):
    """The gradient of a norm written by hand is NaN once the gate has been pruned to zero."""
    training = tiny()
    gate = training.model.blocks[0].out.bias
    # Always infinite, and so no news.
    training.state["mask"] = torch.full((4, 4), -math.inf)
    with wdcp.Checkpointer(folder, training.state) as checkpoints:
        for step in checkpoints.steps(8):
            if step == 5:
                gate.data.zero_()
            penalty = torch.autograd.grad(gate.square().sum().sqrt(), gate)[0]
            with gate.register_hook(penalty.add):
                checkpoints.report(loss=training.step())

    def newly_not_finite(step):
        found = run("diff", folder, step - 1, step)["tensors"]
        return [row["weight"] or row["name"] for row in found if row["newly_not_finite"]]

    assert run("list", folder)[5]["metrics"]["loss"] is not None
    assert (newly_not_finite(5), newly_not_finite(6)) == ([], ["model.blocks.0.out.bias"] * 3)
    assert len(newly_not_finite(7)) > 40
    table = printed("diff", folder, 5, 6)
    assert table.splitlines()[2].split() == [
        "model.blocks.0.out.bias",
        "100%",
        "-",
        "-",
        "32",
        "NaN",
    ]
    assert "NaN or infinity is new in 3 tensors." in table


def test_a_weight_that_jumps_shows_beside_the_moments_that_it_upsets(folder):
    training = tiny()
    with wdcp.Checkpointer(folder, training.state) as checkpoints:
        for step in checkpoints.steps(4):
            if step == 3:
                training.model.head.weight.data *= 1e4
            training.step()

    rows = printed("diff", folder, 3, 4).splitlines()

    assert next(row for row in rows if row.startswith("model.")).startswith("model.head.weight ")
    assert rows[-1] == "From step 3 to 4, 72 of 72 tensors changed. --all shows the rest."
    assert len(printed("diff", folder, 3, 4, "--all").splitlines()) == 72 + 4


def test_tensors_that_come_go_or_change_form(folder):
    ones, other = torch.ones(2, 3), torch.ones(2, 3)
    before = {
        "gone": torch.ones(1),
        "grown": torch.ones(2),
        "cast": torch.tensor([1, 1.001]).double(),
    }
    after = {"new": torch.tensor([math.nan, 1]), "grown": torch.tensor([1, 1, math.inf])}
    after |= {"cast": torch.ones(2).bfloat16(), "a": ones, "tied": ones, "untied": ones * 3}
    same = {"empty": torch.ones(0, 2), "bits": torch.ones(2, dtype=torch.uint8).view(torch.bits8)}
    save_each(folder, before | same | dict.fromkeys(["a", "tied", "untied"], other), after | same)

    found = by_name(run("diff", folder, 1, 2))

    assert [(name, row["status"]) for name, row in found.items()] == [
        ("new", "added"),
        ("grown", "reshaped"),
        ("cast", "retyped"),
        ("gone", "removed"),
        ("untied", "changed"),
        *((name, "unchanged") for name in ("a", "empty", "bits")),
    ]
    assert (found["new"]["nan"], found["grown"]["infinite"]) == (1, 1)
    assert (found["new"]["a"], found["gone"]["b"], found["grown"]["share_changed"]) == (None,) * 3
    assert_measures(found["cast"], before["cast"], after["cast"])
    assert_measures(found["untied"], other, after["untied"])
    assert by_name(run("diff", folder, 2, 1))["untied"]["largest_change"] == 2
    assert "float32[2] became float32[3]" in printed("diff", folder, 1, 2)


def test_extreme_values_are_measured(folder):
    pairs = {
        "overflow": ([-1.7e308], [1.7e308]),
        "huge": ([1e200, 1e200], [3e200, 3e200]),
        "complex": ([1j, 0], [1j, 1.5]),
        "from_zero": ([0.0], [1e-9]),
        "long": ([2**62, 5], [2**62 + 1, 5]),
        "was_nan": ([math.nan, 1], [math.nan, 1]),
    }
    save_each(folder, *({name: np.array(two[at]) for name, two in pairs.items()} for at in (0, 1)))

    found = run("diff", folder, 1, 2)["tensors"]

    assert [row["name"] for row in found] == list(pairs)
    assert [row["relative_change"] for row in found] == [None, pytest.approx(2), 1.5, 1, 0, 0]
    assert [row["share_changed"] for row in found] == [1, 1, 0.5, 1, 0.5, 0]
    assert "is in 1 tensor, and was at step 1 too" in printed("diff", folder, 1, 2)


@pytest.mark.parametrize(
    "dtype",
    ["bfloat16", "float16", "bool", "int8"]
    + [f"float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")],
)
def test_every_code_of_a_short_type_means_what_it_does_to_torch(dtype):
    kind = word_type(dtype)
    codes = np.arange(2 if dtype == "bool" else 256**kind.itemsize).astype(kind)

    expected = torch.from_numpy(codes).view(getattr(torch, dtype)).double().numpy()
    np.testing.assert_array_equal(as_numbers(codes, dtype), expected)


@pytest.mark.slow
def test_no_command_needs_torch(folder, tmp_path, capfd):
    kinds = (torch.bfloat16, torch.float8_e4m3fn)
    values = ([1.0, 2.0], [math.nan, 2.5])
    save_each(
        folder, *({str(kind): torch.tensor(value).to(kind) for kind in kinds} for value in values)
    )

    run_without_torch(
        ["list", tmp_path],
        ["show", folder],
        ["diff", folder, "1", "2"],
        ["report", folder, "-o", tmp_path / "report.html"],
    )

    rows = [line.split()[1:] for line in capfd.readouterr().out.splitlines() if "1 NaN" in line]
    assert rows == [["100%", "0.25", "0.5", "1", "NaN"]] * 2


def test_memory_does_not_grow_with_a_tensor(tmp_path, monkeypatch):
    monkeypatch.setattr(diff, "BLOCK_BYTES", 2 << 20)
    monkeypatch.setenv("WDCP_THREADS", "1")

    def peak(mebibytes):
        before = np.ones((1, 2, mebibytes << 17), np.float32)
        after = before.copy()
        after[0, 1, -1], after[0, 0, 7] = math.inf, 4
        save_each(url := tmp_path / str(mebibytes), {"wide": before}, {"wide": after})
        tracemalloc.start()
        try:
            (found,) = run("diff", url, 1, 2)["tensors"]
            most = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert (found["infinite"], found["largest_change"]) == (1, 3)
        assert found["share_changed"] == 2 / before.size
        return most

    peak(2)  # Loading kernels takes memory too.
    assert peak(32) - peak(4) < 8 << 20


def test_a_weight_and_its_moments_are_decoded_once_for_each_step(folder, monkeypatch):
    training = tiny()
    with wdcp.Checkpointer(folder, training.state) as checkpoints:
        for _ in checkpoints.steps(2):
            training.step()
    decoded, replay = [], decoder.replay
    monkeypatch.setattr(diff, "BLOCK_BYTES", 100_000)
    monkeypatch.setattr(
        decoder, "replay", lambda chain, *rest: decoded.append(chain) or replay(chain, *rest)
    )

    run("diff", folder, 1, 2)

    held = sum(row["bytes"] for row in run("show", folder)["entries"])
    assert sum(tensor.nbytes for tensor in decoded) == 2 * held


@pytest.mark.parametrize("steps", [(5, 6), (6, 2)])
def test_the_chain_that_two_steps_share_is_read_once(steps, folder, monkeypatch):
    """The tensor is split into two blocks, and the run is too large to be read whole."""
    monkeypatch.setattr(diff, "BLOCK_BYTES", 2 << 20)
    random = np.random.default_rng(0)
    values = [random.integers(1 << 30, size=1 << 20, dtype=np.int32)]
    for _ in range(5):
        values.append(values[-1] + random.integers(16, size=1 << 20, dtype=np.int32))
    save_each(folder, *({"w": one} for one in values))

    with bytes_read() as sizes:
        (found,) = run("diff", folder, *steps)["tensors"]

    stored = sum(part.size for part in catalog(folder).parts.values())
    assert 0.95 * stored < sum(sizes) < 1.05 * stored
    change = abs(values[steps[1] - 1] - values[steps[0] - 1])
    assert (found["share_changed"], found["largest_change"]) == ((change > 0).mean(), change.max())


def test_damage_is_an_error_and_not_a_difference(folder):
    save_each(folder, *({"weights": np.random.default_rng(seed).random(999)} for seed in (1, 2)))
    with (folder / run("show", folder)["chain"][-1]["files"][0]).open("r+b") as file:
        file.write(b"damage" * 1500)

    with pytest.raises(wdcp.DamagedError, match="wdcp verify"):
        run("diff", folder, 1, 2)
    with pytest.raises(wdcp.MissingStepError, match="Step 3 has not been saved"):
        run("diff", folder, 1, 3)


def grid(step):
    return torch.arange(35.0).reshape(5, 7) ** step


def sharded_anew_at_each_step(folder):
    mesh, state = init_device_mesh("cpu", (2,)), {}
    with wdcp.Checkpointer(folder, state) as checkpoints:
        for step, placement in enumerate([Shard(0), Shard(1), Replicate()], 1):
            state["grid"] = distribute_tensor(grid(step), mesh, [placement])
            state["own"] = torch.tensor([math.nan if (step, dist.get_rank()) == (2, 1) else 1])
            checkpoints.save(step)


@pytest.mark.slow
def test_shards_are_compared_whole_and_every_rank_s_own_tensors_count(tmp_path, monkeypatch):
    output, _ = fork_ranks(2, tmp_path, [sharded_anew_at_each_step])
    assert_passed(2, tmp_path, sharded_anew_at_each_step, output)
    url = tmp_path / "sharded_anew_at_each_step"
    monkeypatch.setattr(diff, "BLOCK_BYTES", 20)

    found = run("diff", url, 1, 2)["tensors"]

    assert [(row["name"], row["rank"], row["nan"]) for row in found] == [
        ("own", 1, 1),
        ("grid", 0, 0),
        ("own", 0, 0),
    ]
    assert_measures(found[1], grid(1), grid(2))
    assert_measures(by_name(run("diff", url, 2, 3))["grid"], grid(2), grid(3))
    shown = run("show", url, "--step", 2)
    assert [(row["name"], row["rank"], row["shape"]) for row in shown["tensors"]] == [
        ("grid", 0, [5, 7]),
        ("own", 0, [1]),
        ("own", 1, [1]),
    ]
    assert len(shown["chain"][-1]["files"]) == 2
    assert run("report", url, "-o", tmp_path / "report.html")["checkpoints"] == 3


def test_a_loaders_random_state_does_not_head_the_table(folder):
    save_each(folder, *({"data": np.uint8([n]), "weight": np.ones(1) + n / 1e3} for n in (1, 99)))
    rows = printed("diff", folder, 1, 2).splitlines()
    assert [row.split()[0] for row in rows[2:4]] == ["weight", "data"]
