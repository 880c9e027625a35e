"""Writes a JAX run: `python -m tests.isolated -m tests.stored_runs.write_jax NAME`.

Two processes write it, and each holds two blocks of a tensor.
"""

import json
import pickle
import sys
from pathlib import Path

import jax

import wdcp
from tests.integrations.jax.jobs import Job, launch, on_host

HERE = Path(__file__).parent


def as_loaded(value):
    """What `wdcp.load` should return for a pytree."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: as_loaded(child) for key, child in value.items()}
    return tuple(map(as_loaded, value)) if isinstance(value, tuple) else on_host(value)


def train(folder):
    job, state, saved = Job((2, 2), width=16), {}, {}
    with wdcp.Checkpointer(folder / "run", state, max_replay=4, window=3) as checkpoints:
        for step in checkpoints.steps(7):
            job.step()
            state.update(params=job.state["params"], optimizers=job.state["optimizer"])
            state.update(key=job.state["key"], weak=jax.numpy.asarray(step / 2))
            saved[step + 1] = as_loaded(state)
    if jax.process_index() == 0:
        (folder / "expected.pickle").write_bytes(pickle.dumps(saved))


if __name__ == "__main__":
    from tests.stored_runs.write import fingerprint  # The processes must not import torch.

    (folder := HERE / sys.argv[1]).mkdir()
    assert launch(train, folder, processes=2, devices=2) == [0, 0]
    saved = pickle.loads((folder / "expected.pickle").read_bytes())
    (folder / "expected.pickle").unlink()
    expected = {step: fingerprint(state) for step, state in saved.items()}
    (folder / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")
