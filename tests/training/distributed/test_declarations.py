"""Layouts that a script declares with `Sharded` and `Replicated`."""

import math
from collections import OrderedDict

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import wdcp
from tests.helpers import assert_same
from tests.training.distributed.launch import assert_passed, fork_ranks
from wdcp.format.part import FlatRange
from wdcp.training.distributed.declarations import Spread

SHAPES = {"first": (301, 257), "bias": (5,), "scale": (), "kernel": (7, 3, 5, 11)}
TOTAL = sum(map(math.prod, SHAPES.values()))


def ranks():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


class Partition:
    """One rank's slice of a flat vector of weights, and an optimizer for each weight in it."""

    def __init__(self, seed):
        rank, size = ranks()
        self.low, self.high = (TOTAL * edge // size for edge in (rank, rank + 1))
        whole = torch.randn(TOTAL, generator=torch.Generator().manual_seed(seed))
        self.weights, self.places, start = {}, {}, 0
        for name, shape in SHAPES.items():
            stop = start + math.prod(shape)
            low, high = max(start, self.low), max(min(stop, self.high), start, self.low)
            local = nn.Parameter(whole[low:high].clone())
            self.weights[name] = wdcp.Sharded(local, shape, low - start)
            self.places[name], start = slice(low, high), stop
        self.optimizer = torch.optim.AdamW([one.local for one in self.weights.values()])
        self.state = {"weights": self.weights, "optimizer": self.optimizer}

    def train(self, url, steps):
        with wdcp.Checkpointer(url, self.state) as checkpoints:
            for step in checkpoints.steps(steps):
                gradient = torch.randn(TOTAL, generator=torch.Generator().manual_seed(step))
                for name, weight in self.weights.items():
                    weight.local.grad = gradient[self.places[name]].clone()
                self.optimizer.step()
        return checkpoints.stats


def flat_ranges_train(folder, steps):
    stats = Partition(seed=steps).train(folder.parent / "flat", steps)
    assert stats.why_not_predicted is None


def replicated_module(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(300, 500), nn.BatchNorm1d(500), nn.Linear(500, 2))
    model[2].bias.data += ranks()[0]
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        model(torch.randn(4, 300) + ranks()[0])  # The buffers now differ by rank.
        for weight in model.parameters():
            weight.grad = torch.randn_like(weight)
        optimizer.step()
    return model, optimizer


def a_replicated_module_is_stored_once(folder):
    model, optimizer = replicated_module(seed=0)
    state = {"model": wdcp.Replicated(model, per_rank="2.bias"), "optimizer": optimizer}
    with wdcp.Checkpointer(folder, state) as checkpoints:
        checkpoints.save(1)
    one_copy = 3 * sum(weight.nbytes for weight in model.parameters())
    assert sum(part.stat().st_size for part in folder.glob("parts/*")) < one_copy

    other, its_optimizer = replicated_module(seed=1)
    declared = wdcp.Replicated(other, per_rank="2.bias")
    state = {"model": declared, "optimizer": its_optimizer}
    with wdcp.Checkpointer(folder, state) as checkpoints:
        checkpoints.resume()
    assert state["model"] is declared
    assert_same(other.state_dict(), model.state_dict())
    assert_same(its_optimizer.state_dict(), optimizer.state_dict())


class Columns(nn.Module):
    """A module that declares its own shard."""

    def __init__(self, values):
        super().__init__()
        self.weight = nn.Parameter(values.chunk(2, dim=1)[ranks()[0]].clone())

    def state_dict(self, **_):
        return {"weight": wdcp.Sharded(self.weight, (4, 6), (0, 3 * ranks()[0]))}


def blocks_of_tensors_and_arrays_come_back_whole(folder):
    rank, values = dist.get_rank(), torch.arange(24.0).view(4, 6)

    def build(values):
        rows = values.numpy()[2 * rank : 2 * rank + 2].copy()
        return {
            "module": Columns(values),
            "rows": [wdcp.Sharded(rows, (4, 6), (2 * rank, 0))],
            "same": wdcp.Replicated({"array": values.numpy().copy(), "count": int(values.sum())}),
        }

    with wdcp.Checkpointer(folder, build(values)) as checkpoints:
        checkpoints.save(1)
    same = {"array": values.numpy(), "count": 276}
    assert_same(
        wdcp.load(folder),
        {"module": OrderedDict(weight=values), "rows": [values.numpy()], "same": same},
    )
    live = wdcp.load(folder, into=build(values * 0))
    assert_same(live["module"].weight.data, Columns(values).weight.data)
    assert_same(live["rows"][0].local, values.numpy()[2 * rank : 2 * rank + 2])
    assert_same(live["same"].value, same)


def moments_follow_a_weight_that_is_declared_by_its_data(folder):
    def build():
        weight = nn.Parameter(torch.zeros(2, 3))
        declared = wdcp.Sharded(weight.data, (4, 3), (2 * dist.get_rank(), 0))
        return weight, {"weight": declared, "optimizer": torch.optim.AdamW([weight])}

    weight, state = build()
    weight.grad = torch.full((2, 3), dist.get_rank() + 1.0)
    state["optimizer"].step()
    with wdcp.Checkpointer(folder, state) as checkpoints:
        checkpoints.save(1)

    loaded = wdcp.load(folder, into=build()[1])

    assert_same(loaded["optimizer"].state_dict(), state["optimizer"].state_dict())


def a_spread_dict_has_the_entries_of_all_ranks(folder):
    rank = dist.get_rank()
    own = wdcp.Sharded(torch.full((3,), rank), (3,), 0)
    with wdcp.Checkpointer(folder, {"spread": Spread({rank: own, "by": rank})}) as checkpoints:
        checkpoints.save(1)
    expected = {0: torch.full((3,), 0), "by": rank, 1: torch.full((3,), 1)}
    assert_same(wdcp.load(folder, rank=rank), {"spread": expected})


def shards_that_do_not_make_up_the_tensor_are_refused(folder):
    rank, zeros = dist.get_rank(), torch.zeros
    mistakes = {
        "overlap or leave a gap": [
            wdcp.Sharded(zeros(4), (8,), 0),
            wdcp.Sharded(zeros(2, 4), (4, 4), (rank, 0)),
            wdcp.Sharded(zeros(0), (), 0),
            wdcp.Sharded(zeros(4), (8,), 0) if rank else 0,
        ],
        "on rank 0, but float32 of shape": [wdcp.Sharded(zeros(4), (8 + rank,), 4 * rank)],
        "should be the same on ranks": [wdcp.Replicated(np.full(4, rank))],
    }
    for message, values in mistakes.items():
        for value in values:
            with (
                pytest.raises(wdcp.UnstorableError, match=message),
                wdcp.Checkpointer(folder, {"x": value}) as checkpoints,
            ):
                checkpoints.save(1)
    with pytest.raises(wdcp.NotARunError):
        wdcp.load(folder)


TWO_RANKS = [
    a_replicated_module_is_stored_once,
    blocks_of_tensors_and_arrays_come_back_whole,
    moments_follow_a_weight_that_is_declared_by_its_data,
    a_spread_dict_has_the_entries_of_all_ranks,
    shards_that_do_not_make_up_the_tensor_are_refused,
]


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("declared")
    return folder, fork_ranks(2, folder, TWO_RANKS)[0]


@pytest.mark.slow
def test_declarations_cause_no_warning(two_ranks):
    assert not two_ranks[1]


@pytest.mark.slow
@pytest.mark.parametrize("function", TWO_RANKS)
def test_on_two_ranks(two_ranks, function):
    folder, output = two_ranks
    assert_passed(2, folder, function, output)


@pytest.mark.slow
def test_flat_ranges_are_predicted_and_resume_on_any_number_of_ranks(tmp_path):
    Partition(seed=3).train(tmp_path / "unbroken", 9)
    for size, steps in ((2, 3), (3, 6)):
        output, _ = fork_ranks(size, tmp_path, [flat_ranges_train], steps=steps)
        assert_passed(size, tmp_path, flat_ranges_train, output)
    Partition(seed=0).train(tmp_path / "flat", 9)

    found = wdcp.load(tmp_path / "flat")
    assert {name: one.shape for name, one in found["weights"].items()} == SHAPES
    assert found["optimizer"]["state"][0]["exp_avg"].shape == SHAPES["first"]
    assert_same(found, wdcp.load(tmp_path / "unbroken"))


@settings(max_examples=200)
@given(st.lists(st.integers(1, 4), max_size=4), st.data())
def test_the_boxes_of_a_flat_range_hold_its_elements_in_order(shape, data):
    whole = np.arange(math.prod(shape)).reshape(shape)
    start, stop = sorted(data.draw(st.integers(0, whole.size)) for _ in range(2))
    boxes = FlatRange(tuple(shape), start, stop).boxes()

    def values(box):
        sides = zip(box.offset, box.shape, strict=True)
        return whole[tuple(slice(at, at + side) for at, side in sides)].ravel().tolist()

    assert [one for box in boxes for one in values(box)] == list(range(start, stop))
    assert len(boxes) <= max(2 * len(shape) - 1, 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 2], (2,), 0), "a tensor or an array, not a list"),
        ((np.zeros((2, 2)), (4, 2), 0), "an offset for each dimension"),
        ((np.zeros((2, 2)), (4, 2), (0,)), "an offset for each dimension"),
        ((np.zeros(4), (2, 3), 3), "Leave any padding out"),
        ((np.zeros(4), 8, 0), "shape must hold whole numbers"),
        ((np.zeros(4), (8,), -4), "offset must hold whole numbers"),
        ((np.zeros(4), (8,), 4.0), "offset must hold whole numbers"),
    ],
)
def test_a_shard_that_cannot_be_part_of_its_tensor_is_refused(arguments, message):
    with pytest.raises(wdcp.UsageError, match=message):
        wdcp.Sharded(*arguments)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (wdcp.Sharded(np.zeros(4), (8,), 0), "ranks that are not saving"),
        (wdcp.Replicated(np.zeros(4), ranks=[1, 2]), "include this rank, 0"),
        (wdcp.Sharded(np.array(["a"]), (1,), 0), "plain, dense tensor"),
    ],
)
def test_a_declaration_that_one_process_cannot_keep_is_refused(folder, value, message):
    with (
        pytest.raises(wdcp.UnstorableError, match=message),
        wdcp.Checkpointer(folder, {"x": value}) as checkpoints,
    ):
        checkpoints.save(1)


def test_a_shard_is_not_loaded_from_a_whole_tensor_of_its_own_size(folder):
    with wdcp.Checkpointer(folder, {"x": torch.ones(4)}) as checkpoints:
        checkpoints.save(1)
    live = wdcp.Sharded(torch.zeros(4), (8,), 0)
    with pytest.raises(wdcp.MismatchError, match=r"saved with shape \[4\]"):
        wdcp.load(folder, into={"x": live})
    assert not live.local.any()
