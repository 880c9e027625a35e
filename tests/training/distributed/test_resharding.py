"""Saving on some ranks and layouts, and resuming on others, within one launch of four."""

from collections import OrderedDict
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import wdcp
from tests.helpers import assert_same, catalog, cli
from tests.training.distributed.jobs import copied, gathered
from tests.training.distributed.launch import assert_passed, fork_ranks
from wdcp.repository.client import Run


def network(seed, rows=(7, 2)):
    """On three ranks, seven rows are uneven and two leave a shard empty. Two layers are tied."""
    torch.manual_seed(seed)
    layers = [
        nn.Linear(8, rows[0]),
        nn.Linear(*rows),
        nn.Linear(rows[1], rows[1]),
        nn.Linear(rows[1], rows[1]),
    ]
    layers[3].weight = layers[2].weight
    return nn.Sequential(*layers)


def with_optimizer(model):
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), foreach=False)}


def train(url, state, group=None):
    with wdcp.Checkpointer(url, state, group=group) as checkpoints:
        for _ in checkpoints.steps(checkpoints.resume() + 3):
            state["optimizer"].zero_grad()
            state["model"](torch.ones(4, 8)).square().sum().backward()
            state["optimizer"].step()


def resumed(url, state, group=None):
    with wdcp.Checkpointer(url, state, group=group) as checkpoints:
        checkpoints.resume()
    return state


def from_three_ranks_to_any(folder):
    groups = {size: dist.new_group(list(range(size))) for size in (1, 2, 3, 4)}

    def sharded(size, seed):
        mesh = DeviceMesh.from_group(groups[size], "cpu")
        return with_optimizer(fully_shard(network(seed), mesh=mesh))

    if dist.get_rank() < 3:
        train(folder, state := sharded(3, seed=0), groups[3])
        torch.save(gathered(state), folder.with_name(f"expected{dist.get_rank()}.pt"))
    dist.barrier()
    expected = torch.load(folder.with_name("expected0.pt"))

    for size, group in groups.items():
        if dist.get_rank() < size:
            assert_same(gathered(resumed(folder, sharded(size, seed=1), group)), expected)
    assert_same(copied(resumed(folder, with_optimizer(network(1)), "local")), expected)
    assert_same(wdcp.load(folder), expected)
    assert_same(gathered(wdcp.load(folder, into=sharded(4, seed=1))), expected)
    # Training goes on from there, in the same run.
    train(folder, state := sharded(4, seed=2))
    assert_same(wdcp.load(folder), gathered(state))


def between_two_dimensional_layouts(folder):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))

    def hybrid(seed):
        return with_optimizer(fully_shard(network(seed, (8, 4)), mesh=mesh))

    def tensor_parallel(seed):
        model = network(seed, (8, 4))
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
        return with_optimizer(fully_shard(model, mesh=mesh["dp"]))

    def plain(seed):
        return with_optimizer(nn.parallel.DistributedDataParallel(network(seed, (8, 4))))

    layouts = (hybrid, tensor_parallel, plain)
    for before in layouts:
        train(url := folder / before.__name__, state := before(0))
        expected = gathered(state)
        assert_same(wdcp.load(url), expected)
        for after in layouts:
            assert_same(gathered(resumed(url, after(1))), expected)


def a_rank_reads_only_what_it_needs(folder):
    mesh, square = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2))
    whole = torch.arange(1200 * 1000, dtype=torch.float32).reshape(1200, 1000)
    with wdcp.Checkpointer(
        folder, {"w": distribute_tensor(whole, mesh, [Shard(0)])}
    ) as checkpoints:
        checkpoints.save(1)
    parts, rank = catalog(folder).timeline[0].parts, dist.get_rank()

    for on, placements, needed in (
        (mesh, [Shard(0)], {parts[rank]}),
        (square, [Shard(0), Replicate()], set(parts[rank // 2 * 2 :][:2])),
        (square, [Shard(1), Shard(0)], {parts[rank], *parts[rank % 2 * 2 :][:2]}),
    ):
        state = {"w": distribute_tensor(torch.zeros_like(whole), on, placements)}
        with mock.patch.object(Run, "read", autospec=True, side_effect=Run.read) as read:
            resumed(folder, state)
        large = {
            call.args[1]
            for call in read.call_args_list
            if sum(size for _, size in call.args[2]) > 50_000
        }
        assert torch.equal(state["w"].full_tensor(), whole)
        assert large <= needed
        assert large


def stages_that_each_share_a_tensor_under_one_name(folder):
    stages = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])]
    stage = dist.get_rank() // 2

    def state(seed):
        ddp = nn.parallel.DistributedDataParallel(network(seed), process_group=stages[stage])
        sharded = fully_shard(network(seed), mesh=DeviceMesh.from_group(stages[stage], "cpu"))
        return {"ddp": ddp, "sharded": sharded}

    with wdcp.Checkpointer(folder, saved := state(stage)) as checkpoints:
        checkpoints.save(1)
    assert_same(copied(resumed(folder, state(9))), copied(saved))
    assert_same(wdcp.load(folder, rank=dist.get_rank()), gathered(saved))


def shards_follow_names_into_added_groups_and_past_a_new_head(folder):
    def build(order, head):
        rows = {"a": 7, "b": 7, "late": 5, "head": head}
        model = nn.Sequential(OrderedDict((name, nn.Linear(8, rows[name])) for name in order))
        fully_shard(model, mesh=init_device_mesh("cpu", (4,)))
        weights = [one for name, one in model.named_parameters() if "late" not in name]
        return {"model": model, "optimizer": torch.optim.AdamW(weights, foreach=False)}

    def moments(state):
        held, named = state["optimizer"].state, sorted(state["model"].named_parameters())
        return gathered({name: held[one] for name, one in named if one in held})

    old, new = build(["a", "b", "late", "head"], 4), build(["head", "late", "b", "a"], 6)
    old["optimizer"].add_param_group({"params": old["model"].late.parameters()})
    with wdcp.Checkpointer(folder, old) as checkpoints:
        for weight in old["model"].parameters():
            weight.grad = weight.detach().clone()
        old["optimizer"].step()
        checkpoints.save(1)
    with wdcp.Checkpointer(folder, new) as checkpoints:
        checkpoints.resume(skip="model.head")

    expected = {name: one for name, one in moments(old).items() if "head" not in name}
    assert_same(moments(new), expected)


def a_partial_sum_is_refused(folder):
    partial = DTensor.from_local(torch.ones(3), init_device_mesh("cpu", (4,)), [Partial()])
    checkpoints = wdcp.Checkpointer(folder, {"sum": partial})
    with checkpoints, pytest.raises(wdcp.UnstorableError, match="Cannot store sum"):
        checkpoints.save(1)


SCENARIOS = [
    from_three_ranks_to_any,
    between_two_dimensional_layouts,
    a_rank_reads_only_what_it_needs,
    stages_that_each_share_a_tensor_under_one_name,
    shards_follow_names_into_added_groups_and_past_a_new_head,
    a_partial_sum_is_refused,
]


@pytest.mark.slow
def test_four_ranks(tmp_path, subtests):
    output, _ = fork_ranks(4, tmp_path, SCENARIOS)
    for function in SCENARIOS:
        with subtests.test(function.__name__):
            assert_passed(4, tmp_path, function, output)

    exported = tmp_path / "whole.safetensors"
    cli("restore", tmp_path / "from_three_ranks_to_any", "--step", 3, "-o", exported, check=True)
    flat = safetensors.torch.load_file(exported)
    for name, tensor in torch.load(tmp_path / "expected0.pt")["model"].items():
        assert_same(flat[f"model.{name}"], tensor)
