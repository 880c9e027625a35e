"""Tensors that a resume hands to the script arrive on the right device.

Each scenario runs on CUDA, and on torch's lazy device, which holds real values on any machine.
"""

from dataclasses import dataclass
from unittest import mock

import pytest
import torch

import wdcp
from tests.forks import launch
from tests.helpers import assert_same, warnings_in
from tests.training.gpu import NEEDS_GPU, NEEDS_TWO_GPUS
from tests.training.state.trips import resume, save
from wdcp.training.adapters.torch import buffers
from wdcp.training.restore.devices import Devices, choose_device


class Average:
    """Keeps the tensors that it is given, as diffusers' `EMAModel` does."""

    def __init__(self, shadow=None):
        self.shadow = shadow

    def state_dict(self):
        return {"shadow": self.shadow}

    def load_state_dict(self, state):
        self.shadow = state["shadow"]


@dataclass
class Progress:
    best: object = None


def an_object_gets_its_tensors_where_it_has_them_now(run, device):
    saved = [torch.rand(3).to(device), torch.rand(3), torch.rand(3).to(device)]
    save(run, {"average": Average(saved)})
    live = Average([torch.zeros(3).to(device), torch.zeros(3).to(device), torch.zeros(3)])
    resume(run, {"average": live})

    assert [one.device.type for one in live.shadow] == [device, device, "cpu"]
    assert_same(live.shadow, saved)
    assert all(one.is_cpu for one in wdcp.load(run)["average"]["shadow"])


def tensors_that_came_late_return_to_their_kind_of_device(run, device):
    late, weight = torch.rand(3).to(device), torch.zeros(1).to(device)
    saved = {"average": Average({"a": late, "count": torch.ones(1)}), "weight": weight}
    save(run, saved | {"last": late, "seen": [late], "progress": Progress(late)})
    state = {"average": Average(), "weight": weight}
    resume(run, state := state | {"last": None, "seen": [], "progress": Progress()})

    restored = [state["average"].shadow["a"], state["last"], *state["seen"], state["progress"].best]
    assert [one.device for one in restored] == [weight.device] * 4
    assert_same(restored, [late] * 4)
    assert state["average"].shadow["count"].is_cpu


def a_job_that_is_now_on_the_cpu_gets_cpu_tensors(run, device):
    save(run, {"average": Average(torch.ones(3).to(device)), "weight": torch.ones(1).to(device)})
    state = resume(run, {"average": Average(), "weight": torch.zeros(1)})

    assert state["average"].shadow.is_cpu


def a_rate_that_is_a_tensor_stays_on_its_device(run, device):
    def build(rate):
        weight = torch.nn.Parameter(torch.ones(2))
        optimizer = torch.optim.SGD([weight], lr=1.0)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        optimizer.param_groups[0]["lr"] = torch.tensor(rate).to(device)
        scheduler.base_lrs = [torch.tensor(rate).to(device)]
        return {"weight": weight, "optimizer": optimizer, "scheduler": scheduler}

    save(run, build(0.5))
    state = resume(run, build(0.25))

    rates = [state["optimizer"].param_groups[0]["lr"], *state["scheduler"].base_lrs]
    assert [(one.device.type, one.item()) for one in rates] == [(device, 0.5)] * 2


SCENARIOS = [
    an_object_gets_its_tensors_where_it_has_them_now,
    tensors_that_came_late_return_to_their_kind_of_device,
    a_job_that_is_now_on_the_cpu_gets_cpu_tensors,
    a_rate_that_is_a_tensor_stays_on_its_device,
]


def on_the_lazy_device(scenario, run):
    """Starting that backend changes autograd's threads for good, so this needs its own process."""
    import torch._lazy.ts_backend

    def copy_bits(target, source, *_):  # Unlike a GPU, it cannot copy straight between devices.
        target.copy_(source.cpu().to(target.device))

    torch._lazy.ts_backend.init()
    with mock.patch.object(buffers, "copy_bits", side_effect=copy_bits) as copied:
        scenario(run, "lazy")
    assert any(call.args[1].device.type == "lazy" for call in copied.call_args_list)


@pytest.mark.slow
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_on_the_lazy_device(tmp_path, scenario):
    assert launch(on_the_lazy_device, scenario, tmp_path) == [0]


@NEEDS_GPU
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_on_cuda(tmp_path, scenario):
    scenario(tmp_path, "cuda")


@NEEDS_TWO_GPUS
def test_what_was_saved_on_one_gpu_is_loaded_on_the_one_in_use(tmp_path):
    def build(device, late):
        return {"average": Average(torch.ones(2, device=device)), "late": late}

    save(tmp_path, build("cuda:0", torch.ones(2, device="cuda:0")) | {"w": torch.ones(1).cuda(0)})
    state = resume(tmp_path, build("cuda:1", None) | {"w": torch.ones(1).cuda(1)})

    assert state["average"].shadow.device == state["late"].device == torch.device("cuda:1")


@pytest.mark.parametrize(
    ("live", "saved_kind", "in_use", "chosen"),
    [
        ("cuda:3", "cuda", ["cuda:2", "cuda:3"], "cuda:3"),
        ("cuda:3", None, ["cuda:3"], "cuda:3"),
        ("cpu", "cuda", ["cuda:3"], "cpu"),
        (None, "cuda", ["cpu", "cuda:3"], "cuda:3"),
        ("meta", "cuda", ["meta", "cuda:3"], "cuda:3"),
        (None, "cuda", ["cpu", "mps"], None),
        (None, None, ["cuda:3"], None),
        ("meta", None, ["meta"], None),
    ],
)
def test_the_live_state_decides_the_device(live, saved_kind, in_use, chosen):
    found = choose_device(live and torch.device(live), saved_kind, map(torch.device, in_use))

    assert found == (chosen and torch.device(chosen))


def test_an_object_that_was_built_on_the_meta_device_gets_values(tmp_path):
    save(tmp_path, {"average": Average(torch.ones(2))})
    state = resume(tmp_path, {"average": Average(torch.empty(2, device="meta"))})

    assert_same(state["average"].shadow, torch.ones(2))


def test_an_object_may_have_no_state_dict_until_it_is_loaded(tmp_path):
    save(tmp_path, {"average": Average(torch.ones(2))})
    state = wdcp.load(tmp_path, into={"average": Average.__new__(Average)})

    assert_same(state["average"].shadow, torch.ones(2))


def test_an_object_gets_cpu_tensors_if_the_gpu_is_full(tmp_path, caplog):
    save(tmp_path, {"average": Average(torch.ones(2))})
    with mock.patch.object(Devices, "move", side_effect=torch.cuda.OutOfMemoryError) as move:
        state = resume(tmp_path, {"average": Average(torch.zeros(2))})

    assert move.called
    assert_same(state["average"].shadow, torch.ones(2))
    assert "no room for a second copy of the Average's state" in warnings_in(caplog.records)[0]
