"""FSDP1 and ZeroRedundancyOptimizer, trained for real on several ranks."""

import copy
import os
import signal
import warnings
from contextlib import chdir
from functools import cache, partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import (
    FullyShardedDataParallel,
    MixedPrecision,
    ShardingStrategy,
    fully_shard,
)
from torch.distributed.fsdp._common_utils import clean_tensor_name
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

import wdcp
from tests.helpers import assert_same, catalog, cli, no_warnings, saved_form, snippets, steps
from tests.training.distributed.launch import assert_passed, fork_ranks
from wdcp.history import plan
from wdcp.reader.checkpoint import CheckpointReader

pytestmark = pytest.mark.slow

BF16 = MixedPrecision(torch.bfloat16, torch.float32, torch.bfloat16)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor([0.5]))
        self.linear, self.dropout = nn.Linear(width, width), nn.Dropout(0.1)
        self.register_buffer("calls", torch.rand(3))

    def forward(self, x):
        return x + self.gain * self.dropout(self.linear(x).tanh())


class Network(nn.Module):
    """It has odd sizes, tiny and tied weights, buffers that change, and a frozen block."""

    def __init__(self, seed, width=7):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding = nn.Embedding(11, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(3)))
        self.head = nn.Linear(width, 11)
        self.head.weight = self.embedding.weight
        self.blocks[1].requires_grad_(False)

    def forward(self, tokens):
        self.blocks[0].calls.mul_(1.1)
        return self.head(self.blocks(self.embedding(tokens)))


def fsdp(model, orig, strategy="FULL_SHARD", **options):
    options.setdefault("auto_wrap_policy", ModuleWrapPolicy({Block}))
    with warnings.catch_warnings(action="ignore"):
        return FullyShardedDataParallel(
            model,
            use_orig_params=orig,
            sharding_strategy=ShardingStrategy[strategy],
            device_id=torch.device("cpu"),
            **options,
        )


def with_optimizer(model, kind=torch.optim.AdamW, *, grouped=False):
    weights = list(model.parameters())
    groups = [{"params": weights[::2]}, {"params": weights[1::2], "lr": 0.02}]
    optimizer = kind(groups if grouped else weights, lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def zero(model, group=None, kind=torch.optim.AdamW, grouped=False, **options):
    model = nn.parallel.DistributedDataParallel(model, process_group=group)
    kind = partial(ZeroRedundancyOptimizer, optimizer_class=kind, process_group=group, **options)
    return with_optimizer(model, kind, grouped=grouped)


def recomputed(model, orig):
    model.blocks[2] = checkpoint_wrapper(model.blocks[2])
    return with_optimizer(fsdp(model, orig))


def ignoring(model, orig):
    return with_optimizer(fsdp(model, orig, ignored_modules=[model.blocks[2]]))


def wrapped_within(model, orig):
    model.blocks = fsdp(model.blocks, orig)
    return with_optimizer(model)


SETUPS = {
    "full": lambda model, orig: with_optimizer(fsdp(model, orig), grouped=True),
    "grad_op": lambda model, orig: with_optimizer(
        fsdp(model, orig, "SHARD_GRAD_OP"), torch.optim.NAdam
    ),
    "no_shard": lambda model, orig: with_optimizer(
        fsdp(model, orig, "NO_SHARD"), partial(torch.optim.SGD, momentum=0.9)
    ),
    "bf16": lambda model, orig: with_optimizer(fsdp(model, orig, mixed_precision=BF16)),
    "recomputed": recomputed,
    "ignoring": ignoring,
    "wrapped_within": wrapped_within,
}
STACKS = {
    f"{name}-{'orig' if orig else 'flat'}": partial(build, orig=orig)
    for name, build in SETUPS.items()
    for orig in (False, True)
} | {
    "zero": partial(zero, grouped=True),
    "zero-buckets": partial(zero, kind=torch.optim.Adafactor, parameters_as_bucket_view=True),
}


def built(name, seed):
    state = STACKS[name](Network(seed))
    torch.manual_seed(10 * seed + dist.get_rank())
    return state


def step(state):
    tokens = torch.randint(11, (16,))
    state["optimizer"].zero_grad()
    nn.functional.cross_entropy(state["model"](tokens).float(), tokens.roll(1)).backward()
    state["optimizer"].step()
    state["scheduler"].step()


def train(url, state, count=3, **options):
    with wdcp.Checkpointer(url, state, **options) as checkpoints:
        for _ in checkpoints.steps(checkpoints.resume() + count):
            step(state)
    return state


def resumed(url, state, skip=(), **options):
    with wdcp.Checkpointer(url, state, **options) as checkpoints:
        checkpoints.resume(skip)
    return state


def own_memory(state):
    """This rank's weights, buffers and optimizer state, read without wdcp."""
    model, optimizer = state["model"], getattr(state["optimizer"], "optim", state["optimizer"])
    tensors = [one.detach() for one in (*model.parameters(), *model.buffers())]
    return copy.deepcopy([tensors, optimizer.state_dict(), state["scheduler"].state_dict()])


def joined_moments(model, optimizer, weights):
    """On a CPU, FSDP's own gather gives both of Adam's moments one buffer, so it cannot be used."""
    names = {one: clean_tensor_name(name) for name, one in model.named_parameters()}
    held, own = (
        [None] * model.world_size,
        {names[one]: s for one, s in optimizer.state.items() if s},
    )
    dist.all_gather_object(held, own, group=model.process_group)
    joined = {}
    for name in (name for name in names.values() if any(name in part for part in held)):
        states = [part[name] for part in held if name in part]
        joined[name] = states[0] | {
            key: torch.cat([one[key].flatten() for one in states]).view_as(weights[name])
            for key, value in states[0].items()
            if value.ndim
        }
    return joined


def by_name(state):
    """The whole weights and optimizer state, as the stack's own collectives gather them."""
    model, optimizer = state["model"], state["optimizer"]
    if isinstance(model, FullyShardedDataParallel):
        with warnings.catch_warnings(action="ignore"):
            weights = copy.deepcopy(dict(model.state_dict()))
            if model._use_orig_params:
                return [weights, joined_moments(model, optimizer, weights)]
            moments = model.optim_state_dict(model, optimizer, group=model.process_group)
            return [weights, copy.deepcopy(moments["state"])]
    model = getattr(model, "module", model)
    names = {weight: name for name, weight in model.named_parameters()}
    own = {names[one]: held for one, held in getattr(optimizer, "optim", optimizer).state.items()}
    held = [own]
    if isinstance(optimizer, ZeroRedundancyOptimizer):
        held *= optimizer.world_size
        dist.all_gather_object(held, own, group=optimizer.process_group)
    moments = {name: one for part in held for name, one in part.items()}
    whole = tree_map_only(DTensor, DTensor.full_tensor, [dict(model.state_dict()), moments])
    return copy.deepcopy(whole)


def train_until_killed(folder):
    for name in STACKS:
        state = built(name, seed=0)
        checkpoints = wdcp.Checkpointer(folder.with_name(name), state)
        with no_warnings():
            for number in checkpoints.steps(6, signals=[]):
                step(state)
                if number == 3:
                    break
            checkpoints.wait()
    dist.barrier()
    folder.with_name(f"killed{dist.get_rank()}").touch()
    dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


def finish_after_the_kill(folder):
    for name in STACKS:
        unbroken = built(name, seed=0)
        for _ in range(6):
            step(unbroken)
        url = folder.with_name(name)
        assert steps(url) == [1, 2, 3]
        state = built(name, seed=1)
        if name.startswith(("full", "grad_op")):
            with torch.no_grad():  # FSDP keeps the weights that it gathers for an evaluation.
                state["model"](torch.arange(3))
        with no_warnings():
            train(url, state)
        assert_same(own_memory(state), own_memory(unbroken), name)


def test_a_killed_run_ends_as_one_without_wdcp(tmp_path):
    output, status = fork_ranks(2, tmp_path, [train_until_killed])
    assert status
    assert (tmp_path / "killed0").exists(), output[-4000:]

    output, _ = fork_ranks(2, tmp_path, [finish_after_the_kill])

    assert_passed(2, tmp_path, finish_after_the_kill, output)


SCENARIOS = {}


def on_ranks(count):
    def register(function):
        SCENARIOS[function] = count
        return function

    return register


@cache
def first_ranks():
    return {size: dist.new_group(list(range(size))) for size in (1, 2, 3)}


def on_group(kind, size, seed):
    group, model = first_ranks()[size], Network(seed)
    if kind == "zero":
        return zero(model, group)
    return with_optimizer(fsdp(model, kind == "orig", process_group=group))


@on_ranks(4)
def a_run_of_two_ranks_loads_on_one_and_on_three(folder):
    groups, rank = first_ranks(), dist.get_rank()
    for kind in ("flat", "orig", "zero"):
        url = folder / kind
        if rank < 2:
            state = train(url, on_group(kind, 2, seed=0), group=groups[2])
            torch.save(by_name(state), folder / f"{kind}{rank}.pt")
        dist.barrier()
        expected = torch.load(folder / f"{kind}0.pt")
        for size in (1, 3):
            if rank < size:
                state = resumed(url, on_group(kind, size, seed=1), group=groups[size])
                assert_same(by_name(state), expected, f"{kind} on {size}")
        plain = wdcp.load(url, into=with_optimizer(Network(1)))
        assert_same(by_name(plain), expected, kind)
        # Even the numbers in the optimizer's state are those of the unwrapped model.
        assert_same(wdcp.load(url), saved_form(plain), kind)
        dist.barrier()


@on_ranks(4)
def hybrid_shards_are_stored_once_and_resume_exactly(folder):
    mesh = dist.device_mesh.init_device_mesh("cpu", (2, 2), mesh_dim_names=("across", "within"))

    def hybrid(orig, seed):
        groups = mesh.get_group("within"), mesh.get_group("across")
        model = fsdp(Network(seed, width=600), orig, "HYBRID_SHARD", process_group=groups)
        return with_optimizer(model)

    for orig in (False, True):
        state = train(url := folder / str(orig), hybrid(orig, seed=0), 2)
        assert_same(own_memory(resumed(url, hybrid(orig, seed=1))), own_memory(state))
        whole = sum(one.nbytes for one in Network(0, width=600).parameters())
        assert stored(url)[0] < 2.4 * whole  # A third of the weights have no moments.


def stored(url):
    """The bytes of each step of a run."""
    held = catalog(url)
    return [plan.stored_bytes(held, one) for one in held.timeline]


@on_ranks(2)
def a_run_moves_between_all_the_stacks(folder):
    builds = [
        lambda seed: with_optimizer(nn.parallel.DistributedDataParallel(Network(seed))),
        lambda seed: with_optimizer(fsdp(Network(seed), orig=False)),
        lambda seed: zero(Network(seed)),
        lambda seed: with_optimizer(fsdp(Network(seed), orig=True)),
        lambda seed: with_optimizer(fully_shard(Network(seed))),
        lambda seed: with_optimizer(fsdp(Network(seed), orig=False)),
    ]
    expected = None
    for seed, build in enumerate(builds):
        if expected:
            assert_same(by_name(resumed(folder, build(seed))), expected)
        expected = by_name(train(folder, build(seed), 1))


@on_ranks(2)
def deltas_are_as_small_as_those_of_one_process(folder):
    def deltas(name, state, **options):
        torch.manual_seed(1)  # With the same batches on both ranks, all these runs train alike.
        train(folder / name, state, 5, **options)
        return sum(stored(folder / name)[2:])

    alone = deltas(f"{dist.get_rank()}", with_optimizer(Network(0, 400)), group="local")
    assert alone < stored(folder / f"{dist.get_rank()}")[0]
    for orig in (False, True):
        assert deltas(str(orig), with_optimizer(fsdp(Network(0, 400), orig))) < 1.05 * alone
    assert deltas("zero", zero(Network(0, 400))) < 1.05 * alone


@on_ranks(2)
def a_rank_saves_without_collectives_and_reads_only_its_share(folder):
    def sequence_number():
        return dist.group.WORLD._get_sequence_number_for_group()

    def counting(reader, wanted, workers):
        found = arrays(reader, wanted, workers)
        read.extend(words.nbytes for name, (_, words) in found.items() if "wdcp." not in name)
        return found

    arrays = CheckpointReader.arrays
    for name in ("full-flat", "full-orig", "zero"):
        state, read = STACKS[name](Network(0, 100)), []
        before = sequence_number()
        step(state)
        assert (after := sequence_number()) > before
        with wdcp.Checkpointer(folder / name, state) as checkpoints:
            checkpoints.save(1)
        assert sequence_number() == after

        with mock.patch.object(CheckpointReader, "arrays", counting):
            resumed(folder / name, STACKS[name](Network(1, 100)))
        share = sum(read)
        read.clear()
        with mock.patch.object(CheckpointReader, "arrays", counting):
            wdcp.load(folder / name)
        assert 0.3 * sum(read) < share < 0.7 * sum(read), name


@on_ranks(2)
def skipped_weights_keep_their_values_and_moments(folder):
    for kind in ("full-flat", "full-orig", "zero"):
        saved = by_name(train(folder / kind, built(kind, seed=0)))
        state = built(kind, seed=1)
        for _ in range(3):
            step(state)
        own = by_name(state)

        resumed(folder / kind, state, skip="model.blocks.2.linear.weight")

        for held, kept in zip(saved, own, strict=True):
            held["blocks.2.linear.weight"] = kept["blocks.2.linear.weight"]
        assert_same(by_name(state), saved, kind)


@on_ranks(2)
def a_group_that_the_run_added_is_added_again(folder):
    def late(kind, seed):
        model = Network(seed)
        block = list(model.blocks[2].parameters())
        model = fsdp(model, True) if kind == "fsdp" else nn.parallel.DistributedDataParallel(model)
        early = [one for one in model.parameters() if all(one is not other for other in block)]
        make = partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.AdamW)
        optimizer = (torch.optim.AdamW if kind == "fsdp" else make)(early)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 9)
        return {"model": model, "optimizer": optimizer, "scheduler": scheduler}, block

    for kind in ("fsdp", "zero"):
        state, block = late(kind, seed=0)
        with wdcp.Checkpointer(folder / kind, state) as checkpoints:
            for number in checkpoints.steps(2):
                if number == 1:
                    state["optimizer"].add_param_group({"params": block, "lr": 0.5})
                step(state)

        again = resumed(folder / kind, late(kind, seed=1)[0])

        assert_same(by_name(again), by_name(state), kind)
        assert again["optimizer"].param_groups[1]["lr"] == 0.5


@on_ranks(2)
def what_does_not_fit_is_not_loaded(folder):
    state = with_optimizer(nn.parallel.DistributedDataParallel(Network(0)))
    step(state)
    state["optimizer"].state[state["model"].module.head.bias]["step"] += 1
    train(folder, state, 1)
    misfits = {
        "shares a flat tensor": with_optimizer(fsdp(Network(1), False)),
        r"saved with shape \[11, 7\]": with_optimizer(fsdp(Network(1, width=14), True)),
        "saved as AdamW, but is now SGD": with_optimizer(fsdp(Network(1), True), torch.optim.SGD),
    }
    for message, misfit in misfits.items():
        before = own_memory(misfit)
        with pytest.raises(wdcp.MismatchError, match=message):
            resumed(folder, misfit)
        assert_same(own_memory(misfit), before)


@on_ranks(2)
def what_cannot_be_saved_is_refused_before_training(folder):
    def refused(message, state):
        with (
            wdcp.Checkpointer(folder, state) as checkpoints,
            pytest.raises(wdcp.UnstorableError, match=message),
        ):
            checkpoints.steps(3)

    for orig in (False, True):
        state = with_optimizer(model := fsdp(Network(0), orig))
        refused("only their model can name", {"optimizer": state["optimizer"]})
        refused("only a part of what FSDP1", {"model": model.module})
        refused("only a part of what FSDP1", {"model": model.head})
        refused("Adafactor .* not elementwise", with_optimizer(model, torch.optim.Adafactor))
        sharded_twice = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)
        refused("sharded already", {"model": model, "optimizer": sharded_twice})
        with model.summon_full_params(model):
            refused("summon_full_params", state)
    convolution = nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last)
    refused("channels_last", {"model": fsdp(convolution, True)})
    overlapping = ZeroRedundancyOptimizer(
        Network(0).parameters(), torch.optim.AdamW, overlap_with_ddp=True
    )
    refused("overlap_with_ddp", {"optimizer": overlapping})
    fairscale = type("FullyShardedDataParallel", (nn.Module,), {"__module__": "fairscale.nn"})
    refused("FairScale", {"model": nn.Sequential(fairscale())})


@on_ranks(2)
def a_rank_that_saves_alone_is_refused_before_training(folder):
    for kind in ("full-flat", "full-orig", "zero"):
        with pytest.raises(wdcp.UnstorableError, match="ranks that are not saving"):
            resumed(folder / f"{kind}{dist.get_rank()}", built(kind, seed=0), group="local")


@on_ranks(2)
def buffers_that_differ_get_rank_0s_values_on_other_ranks(folder):
    for number, options in enumerate(({}, {"mixed_precision": BF16})):
        url, model = folder / str(number), fsdp(Network(0), False, **options)
        model.blocks[0].calls.fill_(dist.get_rank() + 1)
        step(state := with_optimizer(model))
        with wdcp.Checkpointer(url, state) as checkpoints:
            checkpoints.save(1)

        again = resumed(url, with_optimizer(fsdp(Network(1), False, **options)))
        assert again["model"].blocks[0].calls.tolist() == model.blocks[0].calls.tolist()
        alone = resumed(url, with_optimizer(Network(1)), group="local")
        assert alone["model"].blocks[0].calls.tolist() == pytest.approx([1.1] * 3, rel=0.01)


@on_ranks(2)
def a_block_that_was_prefetched_and_skipped_is_saved_as_its_shard(folder):
    for strategy, precision in (("FULL_SHARD", None), ("SHARD_GRAD_OP", BF16), ("NO_SHARD", BF16)):
        options = {"forward_prefetch": True, "mixed_precision": precision}
        state, unbroken = (
            with_optimizer(fsdp(Network(0), False, strategy, **options)) for _ in range(2)
        )
        for one in (state, unbroken):
            torch.manual_seed(0)
            step(one)
        model, last = state["model"], state["model"].blocks[2]
        with wdcp.Checkpointer(url := folder / strategy, state) as checkpoints:
            checkpoints.save(1)
            with torch.no_grad(), mock.patch.object(last, "forward", lambda x: x):
                model(torch.arange(3))
            assert last._handle._prefetched
            checkpoints.save(2)

        first, second = (wdcp.load(url, at, only=["model.blocks.2", "optimizer"]) for at in (1, 2))
        assert_same(second, first, strategy)
        for one in (state, unbroken):
            torch.manual_seed(1)
            step(one)
        assert_same(by_name(state)[1], by_name(unbroken)[1], strategy)


@on_ranks(2)
def the_documented_loop_runs(folder):
    folder.mkdir(exist_ok=True)
    with chdir(folder), mock.patch.object(dist, "init_process_group"):
        exec(*snippets("docs/fsdp.md", "python"), {})

    assert wdcp.load(folder / "runs/fsdp", 20)["model"]["weight"].shape == (512, 512)


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    """Run all the scenarios for one number of ranks in one launch."""

    @cache
    def launch(ranks):
        folder = tmp_path_factory.mktemp("flat_shards")
        functions = [one for one, count in SCENARIOS.items() if count == ranks]
        return folder, fork_ranks(ranks, folder, functions)[0]

    return launch


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda one: one.__name__)
def test_scenario(launched, scenario):
    folder, output = launched(SCENARIOS[scenario])

    assert_passed(SCENARIOS[scenario], folder, scenario, output)


def gpt2(seed):
    import transformers

    torch.manual_seed(seed)
    sizes = {"vocab_size": 11, "n_positions": 8, "n_embd": 6, "n_layer": 2, "n_head": 2}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))


def train_gpt2(folder):
    tokens = torch.arange(8)[None]
    for orig in (False, True):
        model = gpt2(0)
        model.config.save_pretrained(folder / f"config{dist.get_rank()}")
        policy = ModuleWrapPolicy({type(model.transformer.h[0])})
        state = with_optimizer(model := fsdp(model, orig, auto_wrap_policy=policy))
        with wdcp.Checkpointer(folder / str(orig), state) as checkpoints:
            for _ in checkpoints.steps(2):
                model(tokens, labels=tokens).loss.backward()
                state["optimizer"].step()
        with torch.no_grad():
            torch.save(model.eval()(tokens).logits, folder / f"{orig}{dist.get_rank()}.pt")


@pytest.mark.extra
def test_an_export_gives_the_same_logits_in_from_pretrained(tmp_path):
    import transformers

    assert_passed(2, tmp_path, train_gpt2, fork_ranks(2, tmp_path, [train_gpt2])[0])

    folder = tmp_path / "train_gpt2"
    for orig in (False, True):
        export, config = tmp_path / f"export{orig}", folder / "config0"
        cli("restore", folder / str(orig), "-o", f"{export}/", "--config", config, check=True)
        model = transformers.GPT2LMHeadModel.from_pretrained(export)
        assert_same(model(torch.arange(8)[None]).logits, torch.load(folder / f"{orig}0.pt"))
