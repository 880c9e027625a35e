"""Stall and bytes beside Orbax's asynchronous checkpointer: `python -m benchmarks.orbax`.

It trains a GPT with optax's AdamW on CPU devices, in a network namespace that has nothing but
loopback. Both tools save every step of the same run to the same disk, with their default settings.
"""

import argparse
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import numpy as np

import wdcp

State = dict[str, Any]

_TABLE = """\
| Tool | Stall, saves apart | Stall, back to back | Step and stall, back to back | Bytes a save |
| --- | ---: | ---: | ---: | ---: |"""
_CONTEXT, _BATCH, _HEAD = 64, 8, 64
# A run's first saves allocate buffers, and its first moments are not typical.
_WARM_UP = 3


class Saver(NamedTuple):
    save: Callable[[int], object]
    wait: Callable[[], object]


Tool = Callable[[Path, State, int], AbstractContextManager[Saver]]


@contextmanager
def _wdcp(folder: Path, state: State, keep: int) -> Iterator[Saver]:
    with wdcp.Checkpointer(folder, state, window=keep) as checkpoints:
        yield Saver(checkpoints.save, checkpoints.wait)


@contextmanager
def _orbax(folder: Path, state: State, keep: int) -> Iterator[Saver]:
    import orbax.checkpoint as ocp

    options = ocp.CheckpointManagerOptions(max_to_keep=keep, enable_async_checkpointing=True)
    with ocp.CheckpointManager(folder, options=options) as manager:
        yield Saver(
            lambda step: manager.save(step, args=ocp.args.StandardSave(state)),
            manager.wait_until_finished,
        )


def _weights(width: int, layers: int) -> State:
    random = np.random.default_rng(0)

    def matrix(*shape: int) -> Any:
        return random.normal(0, 0.02, shape).astype(np.float32)

    sides = {"qkv": (1, 3), "mix": (1, 1), "up": (1, 4), "down": (4, 1)}
    blocks = [
        {name: matrix(rows * width, columns * width) for name, (rows, columns) in sides.items()}
        for _ in range(layers)
    ]
    return {"bytes": matrix(256, width), "positions": matrix(_CONTEXT, width), "blocks": blocks}


def _loss(params: State, rows: Any) -> Any:
    import jax
    import optax

    norm = jax.nn.standardize
    hidden = params["bytes"][rows[:, :-1]] + params["positions"]
    for block in params["blocks"]:
        qkv = (norm(hidden) @ block["qkv"]).reshape(*hidden.shape[:2], 3, -1, _HEAD)
        heads = jax.nn.dot_product_attention(*jax.numpy.unstack(qkv, axis=2), is_causal=True)
        hidden += heads.reshape(hidden.shape) @ block["mix"]
        hidden += jax.nn.gelu(norm(hidden) @ block["up"]) @ block["down"]
    logits = norm(hidden) @ params["bytes"].T
    return optax.softmax_cross_entropy_with_integer_labels(logits, rows[:, 1:]).mean()


def _job(width: int, layers: int) -> tuple[Callable[[], State], Callable[[State], State]]:
    """Return functions that build a state, sharded by rows, and that take a step and donate it."""
    import jax
    import optax
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    text = np.frombuffer("".join(topics.values()).encode(), np.uint8).astype(np.int32)
    schedule = optax.warmup_cosine_decay_schedule(6e-5, 6e-4, 10, 1000)
    adamw = optax.adamw(schedule, b2=0.95, weight_decay=0.1)
    optimizer, mesh = optax.chain(optax.clip_by_global_norm(1), adamw), Mesh(jax.devices(), "rows")

    def build() -> State:
        params = _weights(width, layers)
        return {"params": params, "optimizer": optimizer.init(params), "key": jax.random.key(0)}

    def step(state: State) -> State:
        key, batch = jax.random.split(state["key"])
        starts = jax.random.randint(batch, (_BATCH, 1), 0, text.size - _CONTEXT)
        rows = jax.numpy.asarray(text)[starts + np.arange(_CONTEXT + 1)]
        gradients = jax.grad(_loss)(params := state["params"], rows)
        updates, moments = optimizer.update(gradients, state["optimizer"], params)
        return {"params": optax.apply_updates(params, updates), "optimizer": moments, "key": key}

    shardings = jax.tree.map(
        lambda one: NamedSharding(mesh, PartitionSpec(*["rows"][: one.ndim])), jax.eval_shape(build)
    )
    compiled = jax.jit(step, donate_argnums=0, out_shardings=shardings)
    return (
        lambda: jax.device_put(build(), shardings),
        lambda state: jax.block_until_ready(compiled(state)),
    )


def _row(
    tool: Tool, state: State, step: Callable[[State], State], folder: Path, saves: int
) -> list[str]:
    """First let each save finish before the next step, and then leave that to the tool."""
    stalls, steps, total = [], [], _WARM_UP + 2 * saves
    with tool(folder, state, total) as saver:
        for number in range(total):
            started = time.perf_counter()
            state.update(step(state))
            stepped = time.perf_counter()
            saver.save(number + 1)
            stalls.append(time.perf_counter() - stepped)
            steps.append(time.perf_counter() - started)
            if number < _WARM_UP + saves:
                saver.wait()
    times = stalls[_WARM_UP:-saves], stalls[-saves:], steps[-saves:]
    stored = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    cells = [f"{1000 * statistics.median(one):.0f} ms" for one in times]
    return [*cells, f"{stored / total / 1e6:.1f} MB"]


def _compare(options: argparse.Namespace) -> None:
    import jax

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", options.devices)
    build, step = _job(options.width, options.layers)
    state, seconds = step(build()), []
    for _ in range(5):
        started, state = time.perf_counter(), step(state)
        seconds.append(time.perf_counter() - started)
    size = sum(one.nbytes for one in jax.tree.leaves(state))
    print(
        f"A state of {size / 1e6:.0f} MB on {options.devices} devices. Without saving, a step "
        f"takes {1000 * statistics.median(seconds):.0f} ms. Bytes include the bases.\n\n{_TABLE}"
    )
    for name, tool in {"Orbax": _orbax, "wdcp": _wdcp}.items():
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            cells = _row(tool, build(), step, Path(folder, "run").absolute(), options.saves)
        print(f"| {' | '.join([name, *cells])} |", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=4)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--layers", type=int, default=4)
    # With the warm-up, that makes one whole chain of a base and 16 deltas.
    parser.add_argument("--saves", type=int, default=7)
    parser.add_argument("--folder", help="where to save, by default the temporary folder")
    options = parser.parse_args()
    if [name for _, name in socket.if_nameindex()] == ["lo"]:
        _compare(options)
        return 0
    command = [sys.executable, "-m", "tests.isolated", "-m", "benchmarks.orbax", *sys.argv[1:]]
    return subprocess.run(command).returncode


if __name__ == "__main__":
    sys.exit(main())
