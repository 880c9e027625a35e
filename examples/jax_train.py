"""Run this, kill it whenever you like, and run it again: `python jax_train.py [URL]`."""

import sys
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

import wdcp

url = sys.argv[1] if len(sys.argv) > 1 else "runs/jax-example"

optimizer = optax.chain(
    optax.clip_by_global_norm(1.0), optax.adamw(optax.cosine_decay_schedule(3e-3, 100))
)


def loss_of(params: Any, key: Any) -> Any:
    inputs = jax.random.normal(key, (256, 64))
    outputs = jax.nn.gelu(inputs @ params["hidden"]) @ params["output"]
    return jnp.square(outputs - jnp.sin(inputs[:, :4]).sum(1)).mean()


@partial(jax.jit, donate_argnums=0)
def train_step(state: dict[str, Any]) -> tuple[dict[str, Any], Any]:
    key, batch_key = jax.random.split(state["key"])
    loss, gradients = jax.value_and_grad(loss_of)(state["params"], batch_key)
    updates, moments = optimizer.update(gradients, state["optimizer"], state["params"])
    params = optax.apply_updates(state["params"], updates)
    return {"params": params, "optimizer": moments, "key": key}, loss


params = {"hidden": jax.random.normal(jax.random.key(0), (64, 512)) / 8, "output": jnp.zeros(512)}
state = {"params": params, "optimizer": optimizer.init(params), "key": jax.random.key(1)}

with wdcp.Checkpointer(url, state, keep_best=("loss", "min", 1)) as checkpoints:
    print(f"starting at step {checkpoints.resume()}")
    for step in checkpoints.steps(100):
        # Arrays are immutable, so each step takes them from the state and puts new ones back.
        stepped, loss = train_step(state)
        state.update(stepped)
        if (step + 1) % 20 == 0:
            checkpoints.report(loss=float(loss))
            print(f"step {step + 1}: loss {loss:.6f}")
