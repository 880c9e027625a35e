"""The live module decides what fits, and a load that is refused changes nothing."""

from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.fx.immutable_collections import immutable_dict, immutable_list
from torch.nn.utils import parametrizations, parametrize, prune

import wdcp
from tests.helpers import assert_same, saved_form
from tests.training.state.trips import resume, save
from wdcp.errors import MismatchError

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")


class Table(nn.Module):
    """Takes a table of any length, in one of the ways that real modules do."""

    def __init__(self, how, length=0):
        super().__init__()
        self.how, self.loads = how, []
        self.register_buffer("table", torch.rand(length))

    def _load_from_state_dict(self, state, prefix, *rest):
        saved = state[prefix + "table"]
        self.loads.append(len(saved))
        if self.how == "assign":
            self.table = torch.empty_like(saved)
        elif self.how == "resize":
            self.table.resize_(saved.shape)
        elif self.how == "data":
            self.table.data = saved.clone()
        else:
            self.table = nn.Parameter(torch.empty_like(saved))
        super()._load_from_state_dict(state, prefix, *rest)


HOWS = ["assign", "resize", "data", "parameter"]


@pytest.mark.parametrize("how", HOWS)
def test_a_module_may_resize_itself(folder, how):
    model = nn.Sequential(Table(how, 5))
    save(folder, {"model": model})
    fresh = resume(folder, {"model": nn.Sequential(Table(how, 2))})["model"]
    assert_same(fresh.state_dict(), model.state_dict())
    assert fresh[0].loads == [5]


@pytest.mark.parametrize("how", HOWS)
@pytest.mark.parametrize("where", ["same_entry", "later_entry"])
def test_a_refusal_undoes_all_that_the_hooks_did(folder, how, where):
    def state(length, width):
        def halve(layer, _):
            layer.weight.data.mul_(0.5)

        model = nn.Sequential(Table(how, length), nn.Linear(99, 99), nn.Linear(2, 2))
        model[1].register_load_state_dict_post_hook(halve)
        last = nn.Linear(2, width)
        return (
            {"model": model.append(last)} if where == "same_entry" else {"model": model, "z": last}
        )

    def memory(model):
        return [(id(one), one.data_ptr()) for one in model.parameters()], id(model[0].table)

    save(folder, state(5, 3))
    live = state(2, 4)
    before = saved_form(live), memory(live["model"])

    with pytest.raises(MismatchError, match=r"weight: saved as .* \[3, 2\], but .* \[4, 2\]") as no:
        resume(folder, live)

    assert "table" not in str(no.value)
    assert_same((saved_form(live), memory(live["model"])), before)
    assert live["model"][0].loads == []


class Frozen(OrderedDict):
    def update(self, *_):
        raise TypeError("It is read-only.")


def test_a_rehearsal_leaves_read_only_attributes_as_they_were(folder):
    save(folder, {"model": Table("assign", 5)})
    fresh = Table("assign")
    fresh.config, fresh.options, fresh.sizes = Frozen(a=1), immutable_dict(b=2), immutable_list([3])
    resume(folder, {"model": fresh})
    assert (fresh.config, fresh.options, fresh.sizes) == ({"a": 1}, {"b": 2}, [3])
    assert len(fresh.table) == 5


def test_a_refusal_restores_the_containers_that_a_hook_changed(folder):
    def change(module, *_):
        module.config.move_to_end("a")
        module.seen.add(2)
        changed.append([*module.config])

    save(folder, {"model": nn.Linear(2, 3)})
    fresh, changed = nn.Linear(2, 2), []
    fresh.config, fresh.seen = Frozen(a=1, b=2), {1}
    fresh.register_load_state_dict_pre_hook(change)
    with pytest.raises(MismatchError):
        resume(folder, {"model": fresh})
    assert changed == [["b", "a"]]
    assert ([*fresh.config.items()], fresh.seen) == ([("a", 1), ("b", 2)], {1})


def test_a_rehearsal_does_not_copy_the_large_weights(folder):
    def model(length):
        return nn.Sequential(Table("assign", length), nn.Linear(512, 512))

    save(folder, {"model": model(5)})
    fresh = model(0)
    with torch.profiler.profile(profile_memory=True) as profile:
        resume(folder, {"model": fresh})
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert 0 < allocated < fresh[1].weight.nbytes / 4


def test_a_hook_may_swap_keys_and_runs_once_if_the_checkpoint_plainly_fits(folder):
    def swap(_, state, *rest):
        seen.append(state["0.bias"].clone())
        state["0.bias"], state["1.bias"] = state["1.bias"], state["0.bias"]

    model, fresh = (nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)) for _ in range(2))
    seen = []
    fresh.register_load_state_dict_pre_hook(swap)
    save(folder, {"model": model})
    resume(folder, {"model": fresh})
    assert_same(seen, [model[0].bias.data])
    assert_same([fresh[1].bias, fresh[0].bias], [model[0].bias, model[1].bias])


def test_a_post_hook_may_forgive_a_missing_key(folder):
    save(folder, {"model": (model := nn.Linear(2, 2, bias=False))})
    fresh = nn.Linear(2, 2)
    fresh.register_load_state_dict_post_hook(lambda _, keys: keys.missing_keys.clear())
    resume(folder, {"model": fresh})
    assert_same(fresh.weight, model.weight)


def test_a_module_that_refuses_its_extra_state_is_left_unchanged(folder):
    class Tagged(nn.Linear):
        def get_extra_state(self):
            return self.tag

        def set_extra_state(self, tag):
            if tag != self.tag:
                raise ValueError("another vocabulary")

    model, fresh = Tagged(2, 2), Tagged(2, 2)
    model.tag, fresh.tag = "old", "new"
    save(folder, {"model": model})
    before = saved_form(live := {"model": fresh})
    with pytest.raises(MismatchError, match="another vocabulary"):
        resume(folder, live)
    assert_same(saved_form(live), before)


def test_a_lazy_module_is_still_lazy_after_a_refusal(folder):
    save(folder, {"model": nn.Linear(3, 2), "z": torch.ones(1)})
    with pytest.raises(MismatchError, match="z: saved as"):
        resume(folder, {"model": (lazy := nn.LazyLinear(2)), "z": torch.ones(2)})
    assert lazy(torch.ones(7)).shape == (2,)


def test_old_weight_norm_keys_load_into_the_parametrization(folder):
    model = nn.Sequential(nn.utils.weight_norm(nn.Linear(3, 3)))
    fresh = nn.Sequential(parametrizations.weight_norm(nn.Linear(3, 3)))
    save(folder, {"model": model})
    resume(folder, {"model": fresh})
    assert_same(fresh(torch.ones(3)), model(torch.ones(3)))


def test_a_run_that_pruned_midway_resumes_exactly(tmp_path):
    def train(run, total):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
        state = {"model": model, "optimizer": optimizer}
        with wdcp.Checkpointer(tmp_path / run, state) as checkpoints:
            for step in checkpoints.steps(total):
                if step in (1, 4):
                    prune.l1_unstructured(model[0], "weight", 0.3)
                optimizer.zero_grad()
                model(torch.randn(2, 4)).sum().backward()
                optimizer.step()
        return model.state_dict()

    train("broken", 3)
    assert_same(train("broken", 6), train("unbroken", 6))


REPARAMETRIZE = {
    "parametrization": lambda one: parametrize.register_parametrization(one, "weight", nn.Tanh()),
    "parametrization ": parametrizations.weight_norm,
    "weight_norm": nn.utils.weight_norm,
    "spectral_norm": nn.utils.spectral_norm,
}


@pytest.mark.parametrize(("what", "apply"), REPARAMETRIZE.items(), ids=REPARAMETRIZE)
def test_a_refusal_says_to_apply_a_parametrization_again(folder, what, apply):
    model, fresh = (nn.Sequential(nn.Linear(3, 3)) for _ in range(2))
    apply(model[0])
    save(folder, {"model": model})

    with pytest.raises(MismatchError, match=rf"0\.weight: .*Apply the {what.strip()} again before"):
        resume(folder, {"model": fresh})

    apply(fresh[0])
    resume(folder, {"model": fresh})
    assert_same(fresh.state_dict(), model.state_dict())


def test_a_refusal_says_to_prune_only_after_resuming(folder):
    save(folder, {"model": nn.Linear(3, 3)})
    with pytest.raises(MismatchError, match="Apply the pruning only after resuming"):
        resume(folder, {"model": prune.identity(nn.Linear(3, 3), "weight")})


@pytest.mark.extra
@pytest.mark.filterwarnings("ignore:Metric `Spearman")
def test_metrics_and_fake_quantizers_of_other_libraries_resize_themselves(folder):
    import torchmetrics
    from torchao.quantization.pt2e import FakeQuantize, MovingAveragePerChannelMinMaxObserver

    def build():
        fake = FakeQuantize(
            MovingAveragePerChannelMinMaxObserver, qscheme=torch.per_channel_affine, ch_axis=0
        )
        metrics = torchmetrics.R2Score(multioutput="raw_values"), torchmetrics.SpearmanCorrCoef(3)
        for metric in metrics:
            metric.persistent(True)
        return nn.ModuleList([fake, *metrics])

    model = build()
    model[0](torch.rand(9, 3))
    for metric in model[1:]:
        metric.update(torch.rand(9, 3), torch.rand(9, 3))
    save(folder, {"model": model})
    assert_same(resume(folder, {"model": build()})["model"].state_dict(), model.state_dict())
