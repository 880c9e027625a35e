"""The random states of devices other than the CPU."""

from unittest import mock

import pytest
import torch

import wdcp
from tests.helpers import assert_same, warnings_in
from tests.training.gpu import NEEDS_GPU
from tests.training.state.trips import resume, save
from wdcp.training.adapters.torch import tensors

STATE = torch.arange(16, dtype=torch.uint8)
# No machine has both.
ABSENT = "mps" if torch.cuda.is_available() else "cuda:0"


@pytest.fixture
def run_from_another_machine(tmp_path):
    """A run with a generator of a device that this machine lacks."""
    generator, flatten = torch.Generator(), tensors.flatten

    def relabel(value, path, flat):
        if value is generator:
            return ["torch.generator", ABSENT, flat.flatten(STATE, path)]
        return flatten(value, path, flat)

    with mock.patch.object(tensors, "flatten", relabel):
        save(tmp_path, {"noise": generator, "weight": torch.ones(2)})
    return tmp_path


def test_a_generator_of_an_absent_device_is_read_as_plain_data(run_from_another_machine):
    noise = wdcp.load(run_from_another_machine)["noise"]

    assert_same(noise, {"device": torch.device(ABSENT), "state": STATE})


def test_a_resume_names_a_generator_of_an_absent_device(run_from_another_machine, caplog):
    state = {"noise": torch.Generator(), "weight": torch.zeros(2)}
    problem = f"noise: saved as a Generator on {torch.device(ABSENT).type}, but is now .* on cpu"
    with pytest.raises(wdcp.MismatchError, match=problem):
        resume(run_from_another_machine, state)

    assert f"this machine has no {ABSENT}" in warnings_in(caplog.records)[0]
    assert resume(run_from_another_machine, state, skip=["noise"])["weight"].all()


@pytest.mark.parametrize("name", ["cuda", "xpu"])
def test_the_global_generators_of_the_gpus_that_remain_are_restored(tmp_path, name):
    backend = mock.Mock(**{"get_rng_state_all.return_value": [STATE, STATE + 1]})
    backend.device_count.return_value = 1
    used = ("is_initialized", "is_available", "init", "device_count")
    functions = {one: getattr(backend, one) for one in (*used, "get_rng_state_all")}
    with mock.patch.multiple(
        getattr(torch, name), set_rng_state_all=backend.set_rng_state_all, **functions
    ):
        save(tmp_path, {})
        resume(tmp_path, {})

    assert_same(backend.set_rng_state_all.call_args.args[0], [STATE])
    called = [call[0] for call in backend.mock_calls]
    assert called.index("init") < called.index("set_rng_state_all")


def test_the_global_generator_of_mps_is_restored_where_there_is_one(tmp_path):
    with (
        mock.patch("torch.backends.mps.is_available", return_value=True) as is_available,
        mock.patch("torch.mps.get_rng_state", return_value=STATE),
        mock.patch("torch.mps.set_rng_state") as set_state,
    ):
        save(tmp_path, {})
        resume(tmp_path, {})
        is_available.return_value = False
        resume(tmp_path, {})

    (call,) = set_state.call_args_list
    assert_same(call.args[0], STATE)


@NEEDS_GPU
def test_cuda_generators_go_on_where_they_were(tmp_path):
    def draw(generator):
        return [torch.rand(4, device="cuda", generator=one) for one in (generator, None)]

    draw(generator := torch.Generator("cuda").manual_seed(1))
    save(tmp_path, {"noise": generator})
    expected = draw(generator)

    assert_same(draw(resume(tmp_path, {"noise": torch.Generator("cuda")})["noise"]), expected)
