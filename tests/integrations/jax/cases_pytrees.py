"""What a state may hold, what a resume gives back, and reading a run from outside."""

import json
import re
import runpy
import subprocess
import sys
from collections import OrderedDict
from pathlib import Path
from typing import NamedTuple

import flax.core
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import wdcp
from tests.integrations.jax.jobs import ADAMW, Job, bits, delta_ratio, gradient, weights

ROOT = Path(__file__).parents[3]


def snippets(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def save(url, state):
    with wdcp.Checkpointer(url, state) as checkpoints:
        checkpoints.save(1)


def resume(url, state, skip=()):
    with wdcp.Checkpointer(url, state) as checkpoints:
        assert checkpoints.resume(skip)
    return state


class Carry(NamedTuple):
    hidden: jax.Array
    length: int


@flax.struct.dataclass
class Buffer:
    rows: jax.Array
    name: str = flax.struct.field(pytree_node=False)


def assorted(seed):
    def array(dtype, *shape):
        return jax.device_put(np.random.default_rng(seed).integers(0, 8, shape).astype(dtype))

    dtypes = "bfloat16", "float16", "float8_e4m3fn", "int4", "uint32", "bool", "complex64"
    return {
        "dtypes": {name: array(name, 3, 2) for name in dtypes},
        "shapes": [array("float32"), array("float32", 0, 3), None, (array("int32", 1), "text")],
        "grown": [array("float32", 2)] * (3 - seed),
        "weak": jnp.asarray(seed + 0.5),
        "keys": [jax.random.key(seed), jax.random.split(jax.random.key(seed, impl="rbg"), 3)],
        "old key": jax.random.PRNGKey(seed),
        "nodes": OrderedDict(
            z=Carry(array("float32", 2), seed),
            a=flax.core.freeze({"inner": {"buffer": Buffer(array("int16", 4), "replay")}}),
        ),
    }


@pytest.mark.parametrize("abstract", [False, True])
def test_pytrees_come_back_with_their_types_and_bits(url, abstract):
    save(url, saved := assorted(1))
    live = assorted(2)
    if abstract:
        live |= jax.eval_shape(lambda: {name: live[name] for name in ("dtypes", "keys", "weak")})
    resume(url, live)

    assert bits(live) == bits(saved)
    assert jax.tree.structure(live) == jax.tree.structure(saved)
    arrays = ([one for one in jax.tree.leaves(it) if hasattr(one, "shape")] for it in (live, saved))
    for ours, theirs in zip(*arrays, strict=True):
        assert (type(ours), jax.typeof(ours)) == (type(theirs), jax.typeof(theirs))


def test_a_dict_that_the_script_built_twice_gets_both_values(url):
    save(url, saved := {"params": weights(4), "average": jax.tree.map(jnp.sin, weights(4))})
    params = weights(4)

    assert bits(resume(url, {"params": params, "average": params})) == bits(saved)


def test_a_train_state_resumes_exactly(url):
    advance = jax.jit(lambda train, found: train.apply_gradients(grads=found), donate_argnums=0)

    def train(url, total):
        state = {"train": TrainState.create(apply_fn=len, params=weights(), tx=ADAMW)}
        with wdcp.Checkpointer(url, state) as checkpoints:
            for step in checkpoints.steps(total):
                state["train"] = advance(state["train"], gradient(state["train"].params, step))
        return state["train"]

    train(url, 3)
    resumed = train(url, 7)

    assert bits(resumed) == bits(train(url.with_name("unbroken"), 7))
    assert (resumed.step, resumed.apply_fn, resumed.tx) == (7, len, ADAMW)
    assert delta_ratio(url) >= 3.2


class Network(nnx.Module):
    def __init__(self, rngs):
        self.layers = nnx.List([nnx.Linear(128, 128, rngs=rngs) for _ in range(2)])
        self.norm, self.dropout = nnx.BatchNorm(128, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)
        self.again = self.layers[0]

    def __call__(self, inputs):
        return self.again(self.layers[1](self.dropout(jnp.tanh(self.norm(self.layers[0](inputs))))))


def test_nnx_objects_are_loaded_in_place(url):
    @nnx.jit
    def advance(model, optimizer, rngs):
        inputs = jax.random.normal(rngs(), (64, 128))
        optimizer.update(model, nnx.grad(lambda it: jnp.square(it(inputs) - inputs).mean())(model))

    def train(url, total):
        model, rngs = Network(nnx.Rngs(0)), nnx.Rngs(1)
        optimizer = nnx.Optimizer(model, ADAMW, wrt=nnx.Param)
        state = {"model": model, "optimizer": optimizer, "rngs": rngs}
        with wdcp.Checkpointer(url, state) as checkpoints:
            for _ in checkpoints.steps(total):
                advance(model, optimizer, rngs)
        assert model.again is model.layers[0]
        return bits(nnx.state((model, optimizer, rngs)))

    train(url, 3)

    assert train(url, 7) == train(url.with_name("unbroken"), 7)
    assert delta_ratio(url) >= 3
    fresh = Network(nnx.Rngs(5))
    bias = np.array(fresh.norm.bias[...])
    resume(url, {"model": fresh}, skip=["model.norm.bias", "optimizer", "rngs"])
    assert np.array_equal(fresh.norm.bias[...], bias)
    assert np.array_equal(fresh.norm.scale[...], wdcp.load(url)["model"]["norm"]["scale"])


def test_a_variable_that_is_to_get_two_values_is_refused(url):
    models = [nnx.Linear(2, 2, rngs=nnx.Rngs(seed)) for seed in range(3)]
    save(url, {"model": models[0], "best": nnx.state(models[1])})

    with pytest.raises(wdcp.MismatchError, match=r"best\.kernel: tied to model\.kernel"):
        resume(url, {"model": models[2], "best": nnx.state(models[2])})


@pytest.mark.parametrize("overlap", [False, True])
def test_the_next_step_may_donate_what_is_being_saved(url, overlap):
    job, expected = Job((2, 2)), {}
    with wdcp.Checkpointer(url, job.state, overlap=overlap) as checkpoints:
        for step in checkpoints.steps(4):
            donated = job.state["params"]["second"]
            job.step()
            assert donated.is_deleted()
            expected[step + 1] = bits(job.state)

    assert {step: bits(wdcp.load(url, step)) for step in expected} == expected


def test_shards_that_are_large_enough_for_threads_are_all_copied(url):
    sharding = Job((2, 2)).state["params"]["second"].sharding
    values = np.random.default_rng(0).random((1024, 1024), "float32")
    save(url, {"large": jax.device_put(values, sharding)})

    assert np.array_equal(wdcp.load(url)["large"], values)


def test_a_state_that_was_donated_cannot_be_saved_but_can_be_resumed(url):
    job = Job((2, 2)).train(url, 2)
    expected, stale = bits(job.state), dict(job.state)
    job.step()
    with pytest.raises(wdcp.UnstorableError, match="probably because a step has donated it"):
        save(url.with_name("other"), stale)

    assert bits(resume(url, stale)) == expected


@pytest.mark.parametrize(
    ("live", "problem"),
    [
        ({"w": np.zeros(3, "float16")}, r"float32 array of shape \[3\], but is now a float16"),
        ({"w": np.zeros(4, "float32")}, r"shape \[3\], but is now a float32 array of shape \[4\]"),
        ({"v": np.zeros(3, "float32")}, "params.w: saved, but is not in the state"),
    ],
)
def test_a_state_that_does_not_fit_is_left_alone(url, live, problem):
    save(url, {"key": jax.random.key(1), "params": {"w": jnp.ones(3)}})
    before = bits(state := {"key": jax.random.key(2), "params": jax.device_put(live)})

    with pytest.raises(wdcp.MismatchError, match=problem):
        resume(url, state)
    assert bits(state) == before


def test_what_is_skipped_keeps_its_live_value(url):
    saved = bits(Job().train(url, 2).state)
    built = bits((job := Job()).state)
    resume(url, job.state, skip=["params.last", "optimizer.*.last"])

    assert bits(job.state) == {name: (built if "last" in name else saved)[name] for name in saved}


def test_a_script_that_ignores_what_was_loaded_is_warned(url, caplog):
    Job().train(url, 3)
    job = Job()
    with wdcp.Checkpointer(url, state := dict(job.state)) as checkpoints:
        for _ in checkpoints.steps(5):
            job.step()
            state.update(job.state)

    assert caplog.text.count("count was 3 when the run began or resumed, and is now 1") == 1
    caplog.clear()


@pytest.mark.parametrize(
    ("momentum", "put_back", "stale"),
    [
        (0.9, ["moments"], "params.w"),
        (0.9, ["params"], "moments.0.trace.w"),
        (None, [], "params.w"),
    ],
)
def test_a_script_that_does_not_put_arrays_back_is_warned(url, caplog, momentum, put_back, stale):
    params = {"w": jnp.ones(3)}
    state = {"params": params, "moments": optax.sgd(0.1, momentum).init(params)}
    with wdcp.Checkpointer(url, state) as checkpoints:
        for _ in checkpoints.steps(2):
            state.update({name: jax.tree.map(jnp.cos, state[name]) for name in put_back})

    assert caplog.text.count(f"{stale} is still the array that it was") == 1
    caplog.clear()


def test_an_optimizer_in_place_of_its_state_is_refused(url):
    with pytest.raises(wdcp.UnstorableError, match="optimizer: it is an optax optimizer"):
        save(url, {"optimizer": ADAMW})


def test_a_step_that_changes_a_dtype_is_warned_of(url, caplog):
    with wdcp.Checkpointer(url, state := {"x": jnp.zeros(3, "bfloat16")}) as checkpoints:
        for _ in checkpoints.steps(2):
            state["x"] += np.ones(3, "float32")

    assert "x was built as bfloat16 with shape [3], and is now float32" in caplog.text
    caplog.clear()


def test_a_step_that_was_left_half_done_is_noticed(url):
    job = Job()
    with wdcp.Checkpointer(url, job.state) as checkpoints:
        for _ in checkpoints.steps(3):
            job.step()
            break
        with pytest.raises(wdcp.UsageError, match="after that step had changed the weights"):
            checkpoints.steps(3)


def test_a_diverged_step_is_marked(url, caplog):
    job = Job()
    job.state["params"]["bias"] *= jnp.nan
    save(url, job.state)

    assert wdcp.checkpoints(url)[-1].finite is False
    assert "NaN or infinity in 'params.bias'" in caplog.text
    caplog.clear()


def test_a_follower_gets_each_step_in_its_own_dtype_and_sharding(url):
    job, like = Job(), Job((2, 2)).state["params"]
    into = {"params": jax.tree.map(lambda one: one.astype("bfloat16"), like)}
    follower, plain = wdcp.follow(url, into=into), wdcp.follow(url, only="params")
    with wdcp.Checkpointer(url, job.state) as checkpoints:
        for step in range(1, 4):
            job.step()
            checkpoints.save(step).result()
            assert next(follower)[0].step == step
            rounded = jax.tree.map(lambda one: one.astype("bfloat16"), job.state["params"])
            assert bits(into["params"]) == bits(rounded)
            assert into["params"]["second"].sharding == like["second"].sharding
            assert bits(next(plain)[1]["params"]) == bits(job.state["params"])
    follower.close()
    plain.close()


_BESIDE_TORCH = """
import dataclasses, torch, wdcp

@dataclasses.dataclass
class Average:
    values: object
    updates: int

def train(url, total):
    state = {"tensor": Average(torch.zeros(2), 0), "number": Average(0.0, 0)}
    built = list(state.values())
    with wdcp.Checkpointer(url, state) as checkpoints:
        for _ in checkpoints.steps(total):
            for average in built:
                average.updates += 1
    return [average.updates for average in built]

train("run", 1)
import jax
from jax._src.xla_bridge import backends_are_initialized

jax.tree_util.register_dataclass(Average, ["values"], ["updates"])
assert train("run", 2) == [2, 2]
assert train("run", 3)[0] == 3
assert not backends_are_initialized()
"""


def test_a_torch_job_that_has_imported_jax_resumes_as_before(tmp_path):
    subprocess.run([sys.executable, "-c", _BESIDE_TORCH], cwd=tmp_path, check=True)


_WITHOUT_JAX = """
import json, sys
sys.modules["jax"] = sys.modules["torch"] = None
import wdcp
from wdcp.cli import app

state = wdcp.load("run")
print(json.dumps([state["key"].tolist(), state["optimizer"][1][0]["count"].item()]))
app(sys.argv[1:])
"""


def test_a_run_is_read_and_exported_without_jax(url):
    from safetensors.numpy import load_file

    job = Job((2, 2)).train(url, 2)
    (command,) = snippets("docs/jax.md", "sh")
    arguments = command.replace("runs/jax", "run").split()[1:]
    printed = subprocess.check_output(
        [sys.executable, "-c", _WITHOUT_JAX, *arguments], cwd=url.parent, text=True
    )

    key = jax.random.key_data(job.state["key"])
    assert json.loads(printed.splitlines()[0]) == [key.tolist(), 2]
    assert bits(load_file(url.with_name("params.safetensors"))) == bits(job.state["params"])


def test_the_manual_and_the_example_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["jax_train.py"])
    for snippet in snippets("docs/jax.md", "python"):
        exec(snippet, {})
    for _ in range(2):
        runpy.run_path(str(ROOT / "examples/jax_train.py"))

    assert [wdcp.checkpoints(f"runs/{name}")[-1].step for name in ("jax", "nnx")] == [20, 20]
    assert re.findall(r"starting at step (\d+)", capsys.readouterr().out) == ["0", "100"]
