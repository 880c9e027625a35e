"""Real training in JAX on CPU devices, and processes to run it in. Nothing here imports torch."""

import multiprocessing.connection
import socket
import sys
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import wdcp
from tests.isolated import has_only_loopback

assert has_only_loopback(), "Run this with `python -m tests.isolated`."
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
# Compiling takes most of these tests' time. Those of prediction optimise their updates.
jax.config.update("jax_disable_most_optimizations", True)

SCHEDULE = optax.warmup_cosine_decay_schedule(1e-4, 1e-3, 3, 40)
ADAMW = optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(SCHEDULE, weight_decay=0.1))
# How each weight is laid out on a mesh. Its moments are laid out like it.
LAYOUT = {"first": (None, "model"), "second": ("data", "model"), "last": (), "bias": ("model",)}
_PRELOADED = ["pytest", "numba.np.arraymath", "numba.np.linalg", "wdcp.training.checkpointer"]


def weights(width=256):
    random = np.random.default_rng(0)
    shapes = {"first": (64, width), "second": (width, width), "last": (width, 8), "bias": (width,)}
    return {
        name: jax.device_put(random.normal(0, shape[0] ** -0.5, shape).astype("float32"))
        for name, shape in shapes.items()
    }


def loss(params, key):
    inputs = jax.random.normal(key, (64, 64))
    hidden = jnp.tanh(jnp.tanh(inputs @ params["first"]) @ params["second"] + params["bias"])
    return jnp.square(hidden @ params["last"] - jnp.sin(inputs[:, :8])).mean()


_gradient = jax.jit(jax.grad(loss))


def gradient(params, step):
    """The compiled gradient is shared, so that each optimizer compiles only its own update."""
    return _gradient(params, jax.random.key(step))


class Job:
    """A state, and a compiled step that donates it. `mesh` is the shape of a mesh of devices."""

    def __init__(self, mesh=None, optimizer=ADAMW, layout=LAYOUT, moments=None, width=256):
        params = weights(width)
        self.state = {"params": params, "optimizer": optimizer.init(params)}
        self.state["key"], shardings = jax.random.key(0), None
        if mesh:
            devices = np.reshape(jax.devices()[: np.prod(mesh)], mesh)

            def sharding(path, _):
                specs = moments if moments and path[0].key == "optimizer" else layout
                spec = specs.get(getattr(path[-1], "key", None), ())
                return NamedSharding(Mesh(devices, ("data", "model")), PartitionSpec(*spec))

            shardings = jax.tree.map_with_path(sharding, self.state)
            self.state = jax.jit(lambda state: state, out_shardings=shardings)(self.state)
        self._step = _compiled(optimizer, *_frozen(shardings))

    def step(self):
        # With more devices than cores, XLA may abort if steps are queued without waiting.
        self.state.update(jax.block_until_ready(self._step(self.state)))

    def train(self, url, total, **options):
        with wdcp.Checkpointer(url, self.state, **options) as checkpoints:
            for _ in checkpoints.steps(total):
                self.step()
        return self


def _frozen(tree):
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple(leaves)


@cache
def _compiled(optimizer, structure, shardings):
    def step(state):
        key, batch = jax.random.split(state["key"])
        gradients = jax.grad(loss)(params := state["params"], batch)
        updates, moments = optimizer.update(gradients, state["optimizer"], params)
        return {"params": optax.apply_updates(params, updates), "optimizer": moments, "key": key}

    placed = {"out_shardings": structure.unflatten(shardings)} if shardings else {}
    return jax.jit(step, donate_argnums=0, **placed)


def on_host(array):
    if jax.dtypes.issubdtype(getattr(array, "dtype", int), jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    is_global = not getattr(array, "is_fully_addressable", True)
    return np.array(process_allgather(array, tiled=True) if is_global else array)


def bits(tree):
    """The type, shape and bytes of each leaf, by its dotted name."""
    leaves = ((path, on_host(leaf)) for path, leaf in jax.tree.leaves_with_path(tree))
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): (
            one.dtype,
            one.shape,
            one.tobytes(),
        )
        for path, one in leaves
    }


def delta_ratio(url):
    """State over delta, leaving out the first steps, whose moments start from zero."""
    deltas = [one for one in wdcp.checkpoints(url) if one.kind == "delta" and one.step > 3]
    return sum(one.state_bytes for one in deltas) / sum(one.stored_bytes for one in deltas)


def launch(function, *arguments, processes=1, devices=4):
    """Call a function in new processes, which `jax.distributed` joins. Return the exit statuses.

    They are forks of a server that has imported JAX, but has not started it. Once one has been
    killed, so are the rest.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, *_PRELOADED])
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    running = [
        context.Process(target=_main, args=(function, arguments, address, processes, rank, devices))
        for rank in range(processes)
    ]
    for one in running:
        one.start()
    while alive := [one for one in running if one.is_alive()]:
        if any(one.exitcode not in (None, 0, 143) for one in running):
            break
        multiprocessing.connection.wait([one.sentinel for one in alive])
    for one in running:
        one.kill()
        one.join()
    return [one.exitcode for one in running]


def _main(function, arguments, address, processes, rank, devices):
    jax.config.update("jax_num_cpu_devices", devices)
    if processes > 1:
        jax.distributed.initialize(address, processes, rank, cluster_detection_method="deactivate")
    try:
        function(*arguments)
    except SystemExit:
        jax.distributed.shutdown()  # A fork does not run the `atexit` hook that would do this.
        raise
    assert "torch" not in sys.modules
    jax.distributed.shutdown()
