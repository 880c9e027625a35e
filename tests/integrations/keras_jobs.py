"""Keras jobs for `test_keras.py`, in a process that has TensorFlow and cannot import torch.

It imports once, and forks for each line of JSON on its standard input. No op has run by then, so
TensorFlow has no threads to lose. It answers with the job's exit status and result.
"""

# ruff: noqa: E402
import sys


class WithoutTorch:
    """An import hook. SciPy fails if torch is hidden by None in `sys.modules`."""

    def find_spec(self, name, *_):
        if name == "torch":
            raise ModuleNotFoundError("No module named 'torch'", name=name)


sys.meta_path.insert(0, WithoutTorch())

import hashlib
import inspect
import json
import logging.handlers
import os
import random
import runpy
import signal
import tempfile
import threading
import traceback
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import wdcp
from wdcp.integrations.keras import WdcpCheckpoint

BATCH, BATCHES = 4, 5


class Shuffled(keras.utils.PyDataset):
    """As people write them: shuffled between epochs by NumPy's global generator."""

    def __init__(self, x, y, workers):
        super().__init__(workers=workers)
        self.x, self.y, self.order = x, y, np.arange(len(x))

    def __len__(self):
        return BATCHES

    def __getitem__(self, index):
        rows = self.order[index * BATCH : (index + 1) * BATCH]
        return self.x[rows], self.y[rows]

    def on_epoch_end(self):
        np.random.shuffle(self.order)


class Noisy(keras.layers.Layer):
    """Draws from Keras's global generator."""

    def call(self, x, training=False):
        return x + 0.1 * keras.random.normal((1,)) if training else x


class Watcher(keras.callbacks.Callback):
    """Notes the batches that run, and sends a signal at one place, once the saves are durable."""

    def __init__(self, checkpoint, at, number):
        super().__init__()
        self.checkpoint, self.at, self.number = checkpoint, at, number
        self.batches, self.drawn = [], []

    def reach(self, *place):
        if list(place) == self.at:
            self.checkpoint._checkpoints.wait()
            os.kill(os.getpid(), self.number)

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch
        self.drawn.append(random.random())

    def on_train_batch_begin(self, batch, logs=None):
        self.reach(self.epoch, batch)
        self.batches.append([self.epoch, batch])

    def on_test_begin(self, logs=None):
        self.reach(self.epoch, "validation")

    def on_train_end(self, logs=None):
        self.reach("end")

    def state_dict(self):
        return {"drawn": list(self.drawn)}

    def load_state_dict(self, state):
        self.drawn = list(state["drawn"])


def inputs(kind, x, y):
    if kind == "arrays":
        return {"x": x, "y": y, "batch_size": BATCH, "shuffle": True}
    if kind in ("PyDataset", "workers"):
        return {"x": Shuffled(x, y, workers=2 if kind == "workers" else 1), "shuffle": True}
    data = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(len(x)).batch(BATCH)
    return {
        "tf.data": {"x": data},
        "unknown length": {"x": data.filter(lambda *_: True)},
        "endless": {"x": data.repeat(), "steps_per_epoch": BATCHES - 1},
    }[kind] | {"shuffle": False}


def digests(variables):
    return [hashlib.sha256(np.asarray(one).tobytes()).hexdigest() for one in variables]


def train(
    url, kind="arrays", at=None, number=signal.SIGKILL, full=False, eager=False, width=8, **options
):
    """Three epochs, with updates of two batches that straddle them. `full` adds all the rest."""
    keras.utils.set_random_seed(0)
    x, y = np.random.randn(BATCH * BATCHES, 3), np.random.randn(BATCH * BATCHES, 1)
    layers = [keras.layers.Dense(width), keras.layers.Dropout(0.5), Noisy(), keras.layers.Dense(1)]
    model = keras.Sequential(layers)
    make = keras.optimizers.AdamW if full else keras.optimizers.SGD
    optimizer = make(0.05, gradient_accumulation_steps=2, use_ema=full)
    model.compile(optimizer, "mse", metrics=["mae"] if full else None, run_eagerly=eager)

    checkpoint = WdcpCheckpoint(url, **options)
    watcher = Watcher(checkpoint, at, number)
    callbacks, more = [checkpoint, watcher] if url else [watcher], {"epochs": 3}
    if full:
        # No loss falls by `min_delta`, so the rate drops after epoch 2, and epoch 3 is the last.
        more = {"epochs": 9, "validation_data": (x, y)}
        callbacks += [
            keras.callbacks.LearningRateScheduler(lambda _, rate: rate * 0.9),
            keras.callbacks.ReduceLROnPlateau(patience=2, min_delta=99),
            keras.callbacks.EarlyStopping(patience=3, min_delta=99, restore_best_weights=True),
        ]
    try:
        history = model.fit(**inputs(kind, x, y), **more, callbacks=callbacks, verbose=0).history
    except wdcp.WdcpError as error:
        return {"error": f"{type(error).__name__}: {error}", "batches": watcher.batches}
    state = [one.numpy() for one in (*model.variables, *optimizer.variables)]
    return {
        "batches": watcher.batches,
        "saves": checkpoint.stats.saves,
        "weights": digests(model.get_weights()),
        "updates": int(optimizer.iterations.numpy()),
        "final": {"state": digests(state), "history": history, "drawn": watcher.drawn},
    }


def rename_in_keras(names):
    """Rename attributes and functions throughout Keras's loaded code, as an upgrade might."""

    def renamed(code):
        return code.replace(
            co_names=tuple(f"{name}_v2" if name in names else name for name in code.co_names),
            co_consts=tuple(renamed(one) if inspect.iscode(one) else one for one in code.co_consts),
        )

    modules = [one for name, one in sys.modules.items() if name.startswith("keras.src.")]
    classes = {one for module in modules for one in vars(module).values() if type(one) is type}
    for owner in (*modules, *(one for one in classes if one.__module__.startswith("keras."))):
        for name, value in list(vars(owner).items()):
            for one in (value.fget, value.fset) if type(value) is property else (value,):
                if type(one) is type(renamed) and one.__module__.startswith("keras."):
                    inspect.unwrap(one).__code__ = renamed(inspect.unwrap(one).__code__)
            if name in names:
                setattr(owner, f"{name}_v2", value)
                delattr(owner, name)


def upgraded(names, **options):
    """Train on a Keras that lacks these names, and also return the callback's warnings."""
    rename_in_keras(names)
    logging.getLogger("wdcp").addHandler(log := logging.handlers.BufferingHandler(99))
    result = train(eager=True, **options)
    messages = [one.getMessage() for one in log.buffer]
    return result | {"warnings": [one for one in messages if "private names" in one]}


def predict(url, optimizer, width=192, steps=12, **settings):
    keras.utils.set_random_seed(0)
    x = np.random.randn(64 * steps * settings.get("gradient_accumulation_steps", 1), width)
    model = keras.Sequential([keras.layers.Dense(width, "tanh") for _ in range(2)])
    rate = keras.optimizers.schedules.CosineDecay(1e-3, 2 * len(x) // 64)
    model.compile(getattr(keras.optimizers, optimizer)(rate, **settings), "mse")
    checkpoint, reasons = WdcpCheckpoint(url), []
    note = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: reasons.append(checkpoint.stats.why_not_predicted)
    )
    model.fit(x, np.sin(x), batch_size=64, callbacks=[checkpoint, note], verbose=0)
    return {"why_not": reasons[0], "weights": digests(model.get_weights())}


def interrupt(url):
    """As in a notebook: Ctrl-C, and then the same cell again."""
    try:
        train(url, at=[1, 3], number=signal.SIGINT, eager=True)
    except KeyboardInterrupt:
        return {"released": signal.getsignal(signal.SIGTERM) == signal.SIG_DFL} | train(
            url, eager=True
        )
    raise AssertionError("not interrupted")


def script(path, folder):
    os.chdir(folder)
    sys.argv = [path]
    logging.getLogger("wdcp").addHandler(log := logging.handlers.BufferingHandler(99))
    runpy.run_path(path, run_name="__main__")
    return {"warnings": [one.getMessage() for one in log.buffer]}


def serve():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    with tempfile.TemporaryDirectory() as folder:
        # Load the commonest kernels once too.
        with wdcp.Checkpointer(f"{folder}/run", state := {"x": np.zeros(99)}) as checkpoints:
            for _ in checkpoints.steps(2):
                state["x"] += 1
        wdcp.load(f"{folder}/run")
        for thread in set(threading.enumerate()) - {threading.current_thread()}:
            thread.join(5)
        for number, line in enumerate(sys.stdin):
            job, result = json.loads(line), Path(folder, str(number))
            if not (child := os.fork()):
                os._exit(run(job, result))
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            answer = json.loads(result.read_text()) if result.exists() else None
            print(json.dumps({"status": status, **(answer or {})}), file=answers, flush=True)


def run(job, result):
    try:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        result.write_text(json.dumps(globals()[job.pop("job")](**job)))
    except SystemExit as leaving:
        return leaving.code
    except BaseException:
        result.write_text(json.dumps({"traceback": traceback.format_exc()}))
        return 1
    return 0


if __name__ == "__main__":
    serve()
