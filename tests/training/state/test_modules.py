"""Wrapped, lazy and otherwise unusual modules."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import wdcp
from tests.helpers import assert_same, saved_form
from tests.training.state.trips import resume, save


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        store = dist.FileStore(str(tmp_path_factory.mktemp("gloo") / "store"), 1)
        dist.init_process_group("gloo", store=store, rank=0, world_size=1)
        yield
        dist.destroy_process_group()


def compiled(model):
    return torch.compile(model, backend="eager")


def around_child(wrap):
    return lambda model: nn.ModuleDict({**model, "body": wrap(model["body"])})


WRAPPERS = {
    "plain": lambda model: model,
    "ddp": DistributedDataParallel,
    "compiled": compiled,
    "compiled_ddp": lambda model: compiled(DistributedDataParallel(model)),
    "ddp_compiled": lambda model: DistributedDataParallel(compiled(model)),
    "inner_compiled": around_child(compiled),
    "inner_both": around_child(lambda body: compiled(DistributedDataParallel(body))),
}


def network():
    body = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    body(torch.randn(4, 3))
    # A child that is merely called "module" is no wrapper.
    return nn.ModuleDict({"body": body, "module": nn.Linear(3, 1)})


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_model_saved_in_any_wrapper_loads_into_every_other(one_rank, folder, wrap):
    model = network()
    save(folder, {"model": wrap(model)})

    assert_same(wdcp.load(folder)["model"], model.state_dict())
    assert wdcp.load(folder)["model"]._metadata == model.state_dict()._metadata
    for other in WRAPPERS.values():
        fresh = network()
        resume(folder, {"model": other(fresh)})
        assert_same(fresh.state_dict(), model.state_dict())


def test_a_lazy_module_takes_its_shape_from_the_checkpoint(folder):
    model = nn.Linear(3, 2)
    save(folder, {"model": model})
    fresh = resume(folder, {"model": nn.LazyLinear(2)})
    assert_same(saved_form(fresh)["model"], model.state_dict())


def test_a_module_built_in_inference_mode_is_loaded_outside_it(folder):
    model = network()
    save(folder, {"model": model})
    with torch.inference_mode():
        fresh = network()
    wdcp.load(folder, into={"model": fresh})
    assert_same(fresh.state_dict(), model.state_dict())


class Remembering(nn.Module):
    def __init__(self, seen):
        super().__init__()
        self.seen = seen

    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, seen):
        self.seen = seen


@pytest.mark.parametrize("seen", [torch.arange(5), {"ids": [1, 2]}], ids=["tensor", "dict"])
def test_extra_state_need_not_look_like_the_live_one(folder, seen):
    save(folder, {"model": nn.Sequential(Remembering(seen))})
    fresh = resume(folder, {"model": nn.Sequential(Remembering(torch.zeros(0)))})
    assert_same(fresh["model"][0].seen, seen)


def test_a_module_that_saves_copies_of_its_weights_is_loaded(folder):
    class Copying(nn.Linear):
        def state_dict(self):
            return {name: one.clone() for name, one in super().state_dict().items()}

    model, fresh = Copying(3, 3), Copying(3, 3)
    save(folder, {"model": model})
    resume(folder, {"model": fresh})
    assert_same(fresh.state_dict(), model.state_dict())


@pytest.mark.parametrize("norm", ["weight_norm", "spectral_norm", "orthogonal"])
def test_a_parametrized_module_is_loaded(folder, norm):
    model, fresh = (getattr(nn.utils.parametrizations, norm)(nn.Linear(3, 3)) for _ in range(2))
    save(folder, {"model": model})
    resume(folder, {"model": fresh})
    assert_same(fresh.weight, model.weight)


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_a_scripted_module_is_loaded(folder):
    model, fresh = (torch.jit.script(nn.Sequential(nn.Linear(3, 3))) for _ in range(2))
    save(folder, {"model": model})
    resume(folder, {"model": fresh})
    assert_same(fresh.state_dict(), model.state_dict())
