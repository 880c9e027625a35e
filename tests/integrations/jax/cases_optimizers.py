"""optax's optimizers are predicted with no hint, and can be rounded to a tolerance."""

from functools import partial

import jax
import numpy as np
import optax
import pytest

import wdcp
from tests.integrations.jax.jobs import ADAMW, SCHEDULE, Job, bits, delta_ratio, gradient, weights

# An optimised update rounds differently, because it fuses multiplications and additions.
AS_USUAL = {"xla_backend_optimization_level": 3, "xla_llvm_disable_expensive_passes": False}
MATRICES = {"first": True, "second": True, "last": True, "bias": False}
LABELS = {"first": "frozen", "second": "adam", "last": "sgd", "bias": "sgd"}
# Each with the least that state over delta may be. Unpredicted, they give about 1.4.
OPTIMIZERS = {
    "adamw": (ADAMW, 3.2),
    "adam": (optax.adam(3e-4, b1=0.87, b2=0.97), 3.2),
    "injected": (optax.inject_hyperparams(optax.adamw)(SCHEDULE, mask=MATRICES), 3.2),
    "partitioned": (
        optax.partition(
            {"frozen": optax.set_to_zero(), "adam": ADAMW, "sgd": optax.sgd(0.01, 0.9)}, LABELS
        ),
        3.2,
    ),
    "lion": (optax.chain(optax.clip(0.1), optax.lion(SCHEDULE, weight_decay=0.1)), 2.2),
    "lion-unusual": (optax.lion(1e-4, b1=0.83, b2=0.97), 2.2),
    "sgd": (optax.chain(optax.add_decayed_weights(0.01), optax.sgd(SCHEDULE, 0.9)), 2.1),
    "nesterov": (optax.sgd(0.05, 0.85, nesterov=True), 2.1),
}


def train(url, optimizer, total=8, **options):
    @partial(jax.jit, compiler_options=AS_USUAL)
    def update(gradients, moments, params):
        updates, moments = optimizer.update(gradients, moments, params)
        return optax.apply_updates(params, updates), moments

    state = {"weights": weights(), "moments": optimizer.init(weights())}
    with wdcp.Checkpointer(url, state, **options) as checkpoints:
        for step in checkpoints.steps(total):
            gradients = gradient(state["weights"], step)
            state["weights"], state["moments"] = update(
                gradients, state["moments"], state["weights"]
            )
    return state, checkpoints.stats


@pytest.mark.parametrize(("optimizer", "least"), OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_an_optimizer_is_predicted(url, optimizer, least):
    state, stats = train(url, optimizer)

    assert delta_ratio(url) >= least
    assert stats.why_not_predicted is None
    assert bits(wdcp.load(url)) == bits(state)


def test_moments_are_paired_with_their_own_weights_and_not_with_a_copy(url):
    jobs = {"critic": Job(), "actor": Job()}
    jobs["actor"].step()
    state = {}
    with wdcp.Checkpointer(url, state) as checkpoints:
        for _ in checkpoints.steps(7):
            state["target"] = weights()
            for name, job in jobs.items():
                job.step()
                state[name] = job.state["params"]
            for name, job in reversed(jobs.items()):
                state[f"{name}_optimizer"] = job.state["optimizer"]

    assert delta_ratio(url) >= 3.2 * 7 / 6


def test_a_tolerance_bounds_the_weights_and_leaves_the_rest_exact(url, caplog):
    job, live = Job((2, 2)), {}
    statistics = {"count": jax.numpy.array(0), "mu": weights()["bias"], "var": weights()["bias"]}
    state = {"train": job.state, "normalizer": statistics}
    with wdcp.Checkpointer(url, state, tolerance=0.25) as checkpoints:
        for step in range(5, 25, 5):
            for _ in range(5):
                job.step()
            state["normalizer"] = jax.tree.map(lambda one: one * 2 + 1, state["normalizer"])
            checkpoints.save(step)
            live[step] = np.array(job.state["params"]["second"])
    before, after = (wdcp.load(url, step) for step in (15, 20))

    moved = np.sqrt(np.mean(np.square(live[20] - before["train"]["params"]["second"])))
    assert 0 < np.abs(after["train"]["params"]["second"] - live[20]).max() <= 0.25 * moved
    assert bits(after["normalizer"]) == bits(state["normalizer"])
    assert bits(after["train"]["key"]) == bits(job.state["key"])
    assert delta_ratio(url) > 10
    assert "Step 20 is approximate" in caplog.text
    caplog.clear()
