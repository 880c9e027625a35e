"""Optimizer state follows names, and a run's added groups and frozen layers come back."""

from argparse import Namespace

import pytest
import torch
from torch import nn, optim
from torch.optim.lr_scheduler import CosineAnnealingLR

import wdcp
from tests.helpers import assert_same, saved_form
from tests.training.state.trips import resume, save
from wdcp.errors import MismatchError, UsageError
from wdcp.reader.checkpoint import CheckpointReader
from wdcp.training.parameters import Setup


def layers(order="abc", **sizes):
    return nn.ModuleDict({name: nn.Linear(2, sizes.get(name, 2)) for name in order})


def grouped(model, *groups, kind=optim.AdamW):
    """Each group is a string of layers, and has a rate that depends on its first."""
    groups = [
        {"params": [w for name in one for w in model[name].parameters()], "lr": ord(one[0]) / 1e4}
        for one in groups
    ]
    return {"model": model, "optimizer": kind(groups)}


def stepped(state):
    for group in state["optimizer"].param_groups:
        for weight in group["params"]:
            weight.grad = torch.randn_like(weight) if weight.requires_grad else None
    state["optimizer"].step()
    return state


def moments(state):
    held = state["optimizer"].state
    return {name: held[w] for name, w in sorted(state["model"].named_parameters()) if w in held}


@pytest.fixture
def warned(caplog):
    return lambda: " ".join(one for one in caplog.messages if "waiting for" not in one)


@pytest.mark.parametrize("load", [resume, lambda url, state: wdcp.load(url, into=state)])
def test_moments_settings_and_schedules_follow_reordered_layers_and_groups(folder, load, warned):
    old, new = grouped(layers(c=3), "ab", "c"), grouped(layers("cba", c=3), "c", "ba")
    for state in old, new:
        state["scheduler"] = CosineAnnealingLR(state["optimizer"], 4)
    stepped(old)["scheduler"].step()
    save(folder, old)

    load(folder, new)

    assert_same(moments(new), moments(old))
    rates = [[group["lr"] for group in one["optimizer"].param_groups] for one in (old, new)]
    assert rates[1] == rates[0][::-1]
    assert new["scheduler"].base_lrs == old["scheduler"].base_lrs[::-1]
    assert not warned()


def test_moments_follow_a_layer_into_another_group_with_a_warning(folder, warned):
    save(folder, old := stepped(grouped(layers(), "ab", "c")))

    assert_same(moments(resume(folder, grouped(layers(), "a", "cb"))), moments(old))
    assert "grouped differently" in warned()


def test_moments_follow_tied_and_bare_parameters(folder):
    def build(order):
        model = layers(order)
        model["a"].weight = model["c"].weight
        bare = {name: nn.Parameter(torch.randn(2)) for name in order}
        weights = [*model.named_parameters(), *bare.items()]
        return {"model": model, "bare": bare, "optimizer": optim.Adam(weights)}

    def held(state):
        weights = state["model"]["a"].weight, state["model"]["b"].weight, state["bare"]["a"]
        return [state["optimizer"].state[weight] for weight in weights]

    save(folder, old := stepped(build("abc")))
    new = build("cba")
    names = list(new["optimizer"].param_groups[0]["param_names"])

    assert_same(held(resume(folder, new)), held(old))
    assert new["optimizer"].param_groups[0]["param_names"] == names


def test_moments_follow_names_within_an_object_of_the_scripts_own(folder):
    class Agent:
        def __init__(self, order):
            self.model = layers(order)
            self.optimizer = optim.Adam(self.model.parameters())

        def state_dict(self):
            return {name: value.state_dict() for name, value in vars(self).items()}

        def load_state_dict(self, state):
            for name, value in vars(self).items():
                value.load_state_dict(state[name])

    old, new = Agent("ab"), Agent("ba")
    stepped(vars(old))
    save(folder, {"agent": old})
    resume(folder, {"agent": new})

    assert_same(moments(vars(new)), moments(vars(old)))


def test_moments_follow_names_within_a_namespace(folder):
    old, new = stepped(grouped(layers(), "abc")), grouped(layers("cba"), "cba")
    save(folder, {"job": Namespace(**old)})
    resume(folder, {"job": Namespace(**new)})

    assert_same(moments(new), moments(old))


def test_state_that_is_kept_by_position_is_refused_in_another_order(folder):
    save(folder, grouped(layers(), "abc", kind=optim.LBFGS))
    with pytest.raises(MismatchError, match="optimizer: its state cannot follow"):
        resume(folder, grouped(layers(), "acb", kind=optim.LBFGS))


def test_a_run_without_names_resumes_by_position_and_can_skip_a_head(folder, monkeypatch, warned):
    with monkeypatch.context() as patch:
        patch.setattr("wdcp.training.parameters.Parameters.setup", lambda *_: Setup())
        save(folder, old := stepped(grouped(layers(), "abc")))

    swapped = moments(resume(folder, grouped(layers(), "bac")))
    assert_same(swapped["b.weight"], moments(old)["a.weight"])
    kept = moments(resume(folder, grouped(layers(c=5), "abc"), "model.c"))
    assert_same(kept, {name: one for name, one in moments(old).items() if name[0] != "c"})
    assert not warned()
    resume(folder, grouped(layers().requires_grad_(False), "abc"))
    assert "optimizer state for model.a.weight" in warned()


@pytest.mark.parametrize(
    ("groups", "message"),
    [(["ac"], r"saved with model\.b\.weight"), (["abc"], r"has model\.c\.weight as its state\.4")],
)
def test_other_parameters_of_the_same_shapes_are_refused(folder, groups, message):
    save(folder, stepped(grouped(layers(), "ab")))
    with pytest.raises(MismatchError, match=message):
        resume(folder, grouped(layers(), *groups))


def test_a_newly_trained_parameter_can_start_without_state(folder):
    save(folder, old := stepped(grouped(layers(), "bc")))
    new = resume(folder, grouped(layers(), "abc"), ["optimizer.state.0", "optimizer.state.1"])
    assert_same(moments(new), moments(old))


def thawing(url, total, edit=lambda state: None):
    """Train b. At step 1, unfreeze a and add it as a group, and at step 2 freeze b."""
    torch.manual_seed(0)
    state = grouped(model := layers("ab"), "b")
    model["a"].requires_grad_(False)
    edit(state)
    with wdcp.Checkpointer(url, state) as checkpoints:
        for step in checkpoints.steps(total):
            if step == 1:
                weights = model["a"].requires_grad_().parameters()
                state["optimizer"].add_param_group({"params": weights, "lr": 0.5})
            if step == 2:
                model["b"].requires_grad_(False)
            stepped(state)
    return state


def test_added_groups_and_freezing_come_back_at_every_resume(tmp_path, warned):
    for total in 2, 3, 4, 5:
        state = thawing(tmp_path / "broken", total)

    assert_same(saved_form(state), saved_form(thawing(tmp_path / "unbroken", 5)))
    assert [weight.requires_grad for weight in state["model"].parameters()] == [1, 1, 0, 0]
    assert not warned()


def test_a_script_that_now_freezes_a_layer_has_its_way_and_is_told(folder, warned):
    thawing(folder, 2)
    state = thawing(folder, 2, lambda state: state["model"]["b"].bias.requires_grad_(False))

    assert [weight.requires_grad for weight in state["model"].parameters()] == [1, 1, 1, 0]
    assert "makes model.b.bias frozen" in warned()


def test_a_group_that_the_script_no_longer_builds_is_named_and_can_be_skipped(folder, warned):
    save(folder, stepped(grouped(layers(), "ab", "c")))

    state = resume(folder, grouped(layers(), "ab"), "optimizer.param_groups.1")
    assert (len(state["optimizer"].param_groups), len(moments(state)), warned()) == (1, 4, "")
    assert len(resume(folder, grouped(layers(), "ab"))["optimizer"].param_groups) == 2
    assert 'skip="optimizer.param_groups.1"' in warned()


def test_a_refused_resume_adds_no_group_and_unfreezes_nothing(folder):
    thawing(folder, 3)
    state = grouped(layers("ab", b=3), "b")
    state["model"]["a"].requires_grad_(False)
    before = saved_form(state)

    with pytest.raises(MismatchError, match=r"model\.b\.weight"):
        resume(folder, state)

    assert_same(saved_form(state), before)
    assert not state["model"]["a"].weight.requires_grad


@pytest.mark.parametrize(
    ("order", "skip"),
    [("abc", "model.c"), ("cab", "*.c.*"), ("abd", "model.[cd]"), ("ab", "model.c")],
)
@pytest.mark.parametrize("own_group", [False, True])
def test_a_skipped_head_keeps_its_weights_and_has_no_moments(folder, order, skip, own_group):
    def build(model):
        head = "".join(name for name in model if name in "cd")
        return grouped(model, *filter(None, ["ab", head] if own_group else ["".join(model)]))

    save(folder, old := stepped(build(layers())))
    new = build(layers(order, c=5, d=5))
    body = {name: one for name, one in old["model"].state_dict().items() if name[0] != "c"}
    expected = {**saved_form(new)["model"], **body}

    resume(folder, new, skip)

    assert_same(dict(new["model"].state_dict()), expected)
    assert_same(moments(new), {name: moments(old)[name] for name in sorted(body)})
    assert all(group["params"] for group in new["optimizer"].param_groups)
    stepped(new)


def test_moments_are_loaded_if_the_weights_all_come_from_elsewhere(folder):
    save(folder, old := stepped(grouped(layers(), "abc")))

    assert_same(moments(resume(folder, grouped(layers(), "cba"), "model")), moments(old))
    assert moments(resume(folder, grouped(layers(), "abc"), "model.*")) == {}


def test_skipping_one_name_of_a_tied_weight_warns(folder, warned):
    old, new = layers(), layers()
    for model in old, new:
        model["c"].weight = model["a"].weight
    save(folder, {"model": old})
    resume(folder, {"model": new}, "model.c")

    assert torch.equal(new["a"].weight, old["a"].weight)
    assert "model.c.weight is skipped, but is tied to model.a.weight" in warned()


def test_single_settings_and_items_can_be_skipped(folder):
    def build(groups, total, count):
        state = grouped(layers(), groups)
        state["scheduler"] = CosineAnnealingLR(state["optimizer"], total)
        extra = {"list": [count, layers("a"), count], "config": Namespace(a=count, b=count)}
        return state | {"extra": extra}

    old, new = stepped(build("abc", 4, 1)), build("cba", 9, 2)
    old["scheduler"].step()
    save(folder, old)
    kept = new["extra"]["list"][1]["a"].weight.detach().clone()
    skip = ["optimizer.param_groups.*.lr", "scheduler.T_max", "extra.list.[01]", "extra.config.a"]

    resume(folder, new, skip)

    group, scheduler = new["optimizer"].param_groups[0], new["scheduler"]
    assert (group["lr"], group["initial_lr"]) == (ord("c") / 1e4, ord("a") / 1e4)
    assert (scheduler.T_max, scheduler.last_epoch) == (9, 1)
    first, model, last = new["extra"]["list"]
    assert_same((first, model["a"].weight.detach(), last), (2, kept, 1))
    assert new["extra"]["config"] == Namespace(a=2, b=1)
    assert_same(moments(new), moments(old))


def test_a_pattern_that_matches_nothing_is_an_error(folder):
    save(folder, grouped(layers(), "abc"))

    with pytest.raises(UsageError, match=r"'model\.d\*'"):
        resume(folder, grouped(layers(), "abc"), ["model.a", "model.d*"])
    with pytest.raises(MismatchError, match=r"'model\.d'"):
        wdcp.load(folder, only=["model.a", "model.d"])


def test_only_keeps_the_nesting_and_reads_only_what_it_needs(folder, monkeypatch):
    save(folder, old := stepped(grouped(layers(), "abc")) | {"ema": layers()})
    asked, arrays = [], CheckpointReader.arrays
    monkeypatch.setattr(
        CheckpointReader,
        "arrays",
        lambda reader, wanted, *rest: asked.extend(wanted) or arrays(reader, wanted, *rest),
    )
    new = layers(c=5)
    expected = saved_form({"model": new})
    expected["model"].update({f"{name}.bias": old["model"][name].bias.data for name in "ab"})

    loaded = wdcp.load(folder, only=["model.a", "optimizer.param_groups.*.lr"])
    wdcp.load(folder, only="*.[ab].bias", into={"model": new})

    assert list(loaded["model"]) == ["a.weight", "a.bias"]
    assert loaded["optimizer"] == {"param_groups": [{"lr": ord("a") / 1e4}]}
    assert_same(saved_form({"model": new}), expected)
    assert asked == ["model.a.weight", "model.a.bias", "model.a.bias", "model.b.bias"]
