"""Optimizers are predicted by what they do, whatever their class, keys or order of operations."""

import itertools
from types import SimpleNamespace

import pytest
import torch

import wdcp
from benchmarks.optimizers import OPTIMIZERS, ratio, training
from benchmarks.workloads import Training
from tests.codec.spellings import SPELLINGS
from tests.helpers import assert_same, saved_form
from wdcp.codec import planning
from wdcp.codec.predictors import PREDICTORS
from wdcp.reader.parts import reading
from wdcp.repository.client import Run

# The least ratios in float32, under autocast and in bfloat16. Plain differences give 1.4 to 1.7 in
# float32, and a prediction that rounds differently from the optimizer about 5 under autocast.
ADAM, ONE_MOMENT, MUON = (3.5, 8.4, 4.5), (2.4, 5.3, 3.2), (1.7, 2.7, None)
LEAST = {name: ONE_MOMENT if "sgd" in name else ADAM for name in OPTIMIZERS if name != "adadelta"}
LEAST |= {"amsgrad": (4.7, 11, 6), "nadam": (3.5, 8.2, 4.1), "lion": (2.5, 5.4, 3.7), "muon": MUON}
LEAST |= dict.fromkeys(("rmsprop", "adagrad"), (2.4, 5.3, None))
LEAST |= dict.fromkeys(SPELLINGS["adam"], (3.4, 6.5, None))
LEAST |= dict.fromkeys(SPELLINGS["one-moment"], (2.4, 5, None))
LEAST |= dict.fromkeys(SPELLINGS["muon"], (1.7, 2.6, None))
FACTORIES = OPTIMIZERS | {name: make for one in SPELLINGS.values() for name, make in one.items()}
QUICK = ("cuda-fused", "own-adamw", "lion", "muon")
CASES = [
    pytest.param(name, recipe, least, marks=() if name in QUICK else pytest.mark.slow)
    for name, ratios in LEAST.items()
    for recipe, least in zip(("fp32", "amp-clip", "bf16"), ratios, strict=True)
    if least
]


def small(name, recipe="amp-clip"):
    run = training(FACTORIES[name], recipe, width=128)
    run.batch = 2
    return run


def delta_ratios(folder, run, steps_before_each_save, warm_up=10):
    for _ in range(warm_up):
        run.step()
    ratios, stored = [], 0
    with wdcp.Checkpointer(folder, run.state, max_replay=100) as checkpoints:
        for number, steps in enumerate([0, *steps_before_each_save]):
            for _ in range(steps):
                run.step()
            checkpoints.save(number).result()
            ratios.append(checkpoints.stats.state_bytes / (checkpoints.stats.stored_bytes - stored))
            stored = checkpoints.stats.stored_bytes
    assert_same(wdcp.load(folder), saved_form(run.state))
    return ratios[1:]


@pytest.fixture
def searches(monkeypatch):
    """A list that grows by one for each search."""
    made, search = [], planning.search
    monkeypatch.setattr(planning, "search", lambda *given: made.append(1) or search(*given))
    return made


def layers(make, count=6, shape=(67, 131), stepped=lambda at: True):
    """Return a run whose weights get short gradients, in the steps for which `stepped` holds."""
    weights = torch.nn.ParameterList(0.03 * torch.randn(shape) for _ in range(count))
    optimizer = make(weights)

    def step():
        for at, weight in enumerate(weights):
            weight.grad = (0.01 * torch.randn(shape)).bfloat16().float() if stepped(at) else None
        optimizer.step()

    return SimpleNamespace(step=step, state={"weights": weights, "optimizer": optimizer})


@pytest.mark.parametrize(("name", "recipe", "least"), CASES)
def test_deltas_are_small_and_exact(folder, name, recipe, least):
    run = small(name, recipe)

    assert ratio(run, folder, warm_up=10) >= least
    assert_same(wdcp.load(folder), saved_form(run.state))


@pytest.mark.parametrize("name", ["adamw", "sgd"])
@pytest.mark.parametrize("recipe", ["fp32", "amp-clip"])
def test_torch_on_a_cpu_needs_no_formula(folder, name, recipe):
    delta_ratios(folder, small(name, recipe), [1, 1, 1])

    with Run.open(folder) as run, reading(run, lambda head: head.catalog.checkpoints) as reader:
        recipes = [recipe for part in reader.needed for recipe in reader.open(part).index.recipes]
    used = {term.predictor for recipe in recipes for term in recipe}
    assert used - {"whole", "difference"}
    assert used <= PREDICTORS.keys()


@pytest.mark.slow
def test_muon_beside_adamw(folder):
    run = Training("amp-clip", width=128, layers=1)
    matrices = {weight for weight in run.model.blocks.parameters() if weight.ndim == 2}
    muon = run.state["muon"] = torch.optim.Muon([*matrices], lr=0.02)
    (group,) = run.optimizer.param_groups
    group["params"] = [weight for weight in group["params"] if weight not in matrices]
    run.optimizer.register_step_post_hook(lambda *_: muon.step())

    assert min(delta_ratios(folder, run, [1, 1, 1])) > 3.3


@pytest.mark.parametrize("name", ["cuda-fused", "lion-no-hints"])
def test_prediction_is_back_at_once_after_a_gap_or_a_save_without_a_step(folder, name):
    ratios = delta_ratios(folder, small(name), [1, 1, 1, 3, 1, 0, 1])

    assert ratios[3] < 2
    assert min(ratios[2], ratios[4], ratios[6]) > 5.4


def test_a_change_from_autocast_to_full_gradients_and_back_is_followed(folder):
    run = small("own-adamw")
    recipes = iter([run.recipe] * 13 + [small("own-adamw", "fp32").recipe] + [run.recipe] * 2)
    step = run.step
    run.step = lambda: (setattr(run, "recipe", next(recipes)), step())

    *_, before, full, after, _ = delta_ratios(folder, run, [1] * 6)
    assert 3.4 < full < 4
    assert min(before, after) > 8.2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cuda-fused", "adadelta"])
def test_searches_are_rare(folder, searches, name):
    delta_ratios(folder, small(name), [1] * 30)

    assert 2 <= len(searches) <= 8


@pytest.mark.slow
@pytest.mark.parametrize("name", ["radam", "cuda-fused", "lion"])
def test_a_run_is_predicted_from_its_first_steps(folder, name):
    ratios = delta_ratios(folder, small(name), [1] * 14, warm_up=0)

    assert min(ratios[7:]) > 0.9 * LEAST[name][1]


@pytest.mark.parametrize("settings", [{"lr": "0.1"}, {"betas": "ab"}, {"eps": (1e-30, 1e-3)}])
def test_settings_of_any_type_are_harmless(folder, settings):
    run = small("no-hints", "fp32")
    run.scheduler = SimpleNamespace(step=lambda: None)
    run.optimizer.param_groups[0].update(settings)

    assert min(delta_ratios(folder, run, [1, 1])) > 3.4


def test_idle_weights_do_not_hide_those_that_were_stepped(folder):
    steps = itertools.count()
    run = layers(OPTIMIZERS["sgd"], count=2, stepped=lambda at: (next(steps) // 2 + at) % 2)

    assert min(delta_ratios(folder, run, [1] * 4)) > 8


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adamax])
def test_experts_that_are_stepped_by_chance_are_not_searched_each_time(folder, searches, kind):
    run = layers(kind, count=12, shape=(64, 64), stepped=lambda _: torch.rand(()) < 0.7)

    ratios = delta_ratios(folder, run, [1] * 12)
    assert len(searches) <= 6
    assert kind is torch.optim.Adamax or min(ratios) > 7


@pytest.mark.parametrize("dtype", [torch.float64, torch.int64, torch.float16, torch.float32])
def test_other_state_does_not_hide_the_moments(folder, dtype):
    run = layers(OPTIMIZERS["own-adamw"], count=1)
    run.step()
    optimizer, (weight,) = run.state["optimizer"], run.state["weights"]
    constants = {f"constant{at}": torch.ones_like(weight, dtype=dtype) for at in range(4)}
    optimizer.state[weight] = constants | optimizer.state[weight]
    optimizer.state[weight]["noise"] = noise = torch.zeros_like(weight, dtype=dtype)
    optimizer.register_step_post_hook(lambda *_: noise.copy_(9 * torch.randn(weight.shape)))

    with wdcp.Checkpointer(folder, run.state) as checkpoints:
        for _ in checkpoints.steps(3):
            run.step()
    assert checkpoints.stats.why_not_predicted is None
    assert_same(wdcp.load(folder), saved_form(run.state))


def test_momentum_is_found_beside_betas_that_are_for_other_weights(folder):
    run = small("muon")
    run.optimizer.param_groups[0]["betas"] = (0.9, 0.99)

    assert min(delta_ratios(folder, run, [1, 1])) > 2.7
