"""Loading in place: all of it fits, or nothing is touched."""

import numpy as np
import pytest
import torch
from torch import nn, optim

import wdcp
from tests.helpers import assert_same, saved_form
from tests.training.state.trips import resume, save
from wdcp.errors import MismatchError, UsageError


def stepped(kind=optim.Adam, *shapes):
    weights = [nn.Parameter(torch.randn(shape)) for shape in shapes or [(2, 3)]]
    optimizer = kind(weights)
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    optimizer.step()
    return optimizer


def layers(*sizes, **options):
    return nn.Sequential(*(nn.Linear(size, size, **options) for size in sizes))


def tied():
    model = layers(2, 2)
    model[1].weight = model[0].weight
    return model


MISFITS = {
    "missing": (layers(2), layers(2, 2), r"x\.1\.weight: in the model, but was not saved"),
    "extra": (layers(2, 2), layers(2), r"x\.1\.weight: saved, but not in the model"),
    "shape": (layers(2), layers(3), r"x\.0\.weight: .*\[2, 2\].*\[3, 3\]"),
    "dtype": (layers(2), layers(2).double(), r"x\.0\.weight: .*float32.*float64"),
    "now_tied": (layers(2, 2), tied(), r"x\.1\.weight: tied to x\.0\.weight"),
    "tensor": (torch.ones(1), torch.zeros(3), r"x: .*\[1\].*\[3\]"),
    "array": (np.ones(1), np.zeros(1, "f4"), "x: .*float64.*float32"),
    "tied_arrays": ([np.ones(1), np.zeros(1)], [np.full(1, 2.0)] * 2, r"x\.1: tied to x\.0"),
    "expanded": (torch.arange(2.0), torch.ones(1).expand(2), "x: an expanded view"),
    "generator": (np.random.default_rng(), torch.ones(1), "x: saved as a Generator"),
    "length": ([torch.ones(1)], [torch.ones(1), torch.ones(1)], "x: .*list of 1.*list of 2"),
    "no_object": (layers(2), None, "x: saved as a Sequential, but is now missing"),
    "optimizer_class": (stepped(), stepped(optim.SGD), "x: saved as Adam, but is now SGD"),
    "optimizer_size": (stepped(), stepped(optim.Adam, 2, 2), r"x: .*\[1\].*\[2\]"),
    "optimizer_as_model": (stepped(), layers(2), r"x\.param_groups: saved, but not in the model"),
    "scheduler_class": (
        optim.lr_scheduler.StepLR(stepped(), 1),
        optim.lr_scheduler.LinearLR(stepped()),
        "x: saved as StepLR, but is now LinearLR",
    ),
} | {
    f"{kind.__name__}_shape": (stepped(kind), stepped(kind, (3, 2)), r"x\.state\.0\.\w+: .*shape")
    for kind in (optim.Adam, optim.Rprop, optim.Adafactor)
}


@pytest.mark.parametrize("load", [resume, lambda url, state: wdcp.load(url, into=state)])
@pytest.mark.parametrize(("saved", "live", "message"), MISFITS.values(), ids=MISFITS)
def test_a_mismatch_is_named_and_nothing_is_touched(folder, saved, live, message, load):
    save(folder, {"first": torch.ones(1), "count": 1, "x": saved, "last": layers(2)})
    state = {"first": torch.zeros(1), "count": 0, "x": live, "last": layers(2)}
    before = saved_form(state), torch.get_rng_state()

    with pytest.raises(MismatchError, match=message):
        load(folder, state)

    assert_same((saved_form(state), torch.get_rng_state()), before)


def test_an_entry_that_shares_the_models_memory_cannot_overwrite_it(folder):
    save(folder, {"model": layers(2), "best": layers(2).state_dict()})
    model = layers(2)
    with pytest.raises(MismatchError, match=r"best\.0\.weight: tied to model\.0\.weight"):
        resume(folder, {"model": model, "best": model.state_dict()})


def test_a_model_on_the_meta_device_is_not_loaded_silently(folder):
    save(folder, {"model": layers(2)})
    with pytest.raises(MismatchError, match=r"model\.0\.weight: on the meta device"):
        resume(folder, {"model": layers(2, device="meta")})


def test_a_sparse_tensor_of_another_structure_is_a_mismatch(folder):
    save(folder, {"x": torch.eye(2).to_sparse(1)})
    with pytest.raises(MismatchError, match=r"x: .*values of shape \[2\]"):
        resume(folder, {"x": torch.eye(2).to_sparse()})


def test_skip_leaves_out_what_is_new_gone_or_different(folder):
    save(folder, {"count": 1, "changed": layers(2), "gone": layers(2)})
    state = {"count": 0, "changed": layers(3), "new": 5}
    expected = saved_form(state) | {"count": 1}

    with pytest.raises(MismatchError, match="new: in the state, but was not saved"):
        resume(folder, state, ["changed", "gone"])
    with pytest.raises(UsageError, match="typo"):
        resume(folder, state, "typo")
    assert_same(saved_form(resume(folder, state, ["changed", "gone", "new"])), expected)


def test_only_and_into_choose_entries(folder):
    model, fresh = layers(2), layers(2)
    save(folder, {"model": model, "optimizer": stepped(), "count": 1})

    assert wdcp.load(folder, only="count") == {"count": 1}
    assert wdcp.load(folder, only=["model"], into={"model": fresh, "count": 0})["count"] == 0
    assert_same(fresh.state_dict(), model.state_dict())
    with pytest.raises(MismatchError, match="no entry 'modle'"):
        wdcp.load(folder, only="modle")


def test_plain_values_are_assigned_and_containers_refilled(folder):
    saved = {"best": 0.5, "log": [1, 2], "seen": {"a": 1}, "late": torch.ones(1), "extra": "x"}
    save(folder, saved)
    log, seen = [9], {"z": 0}

    assert_same(resume(folder, {"best": None, "log": log, "seen": seen, "late": None}), saved)
    assert (log, seen) == ([1, 2], {"a": 1})


@pytest.mark.parametrize("kind", [list, tuple])
def test_a_container_may_mix_live_objects_and_plain_values(folder, kind):
    saved = kind([layers(2), torch.ones(1), 7, {"loss": 0.5}])
    model, tensor = layers(2), torch.zeros(1)
    save(folder, {"x": saved})

    state = resume(folder, {"x": kind([model, tensor, 0, None])})

    assert state["x"][0] is model
    assert state["x"][1] is tensor
    assert_same(state["x"][1:], saved[1:])
    assert_same(model.state_dict(), saved[0].state_dict())
