"""SIGTERM to every process of a job, with each framework's own loaders."""

import os
import subprocess
import sys

import pytest

from tests.helpers import steps

pytestmark = pytest.mark.slow

PRELUDE = """
import os, signal, sys
import torch

url, main, armed = sys.argv[1], os.getpid(), [True]

def signal_if_worker():
    '''Each worker gets the signal as it loads, whether or not the loop has begun.'''
    if armed and os.getpid() != main:
        print("worker signalled", flush=True)
        os.kill(os.getpid(), signal.SIGTERM)

def preempt():
    os.killpg(main, signal.SIGTERM)

class Rows(torch.utils.data.Dataset):
    def __init__(self, row=(torch.ones(2), torch.ones(1))):
        self.row = row

    def __len__(self):
        return 9

    def __getitem__(self, index):
        signal_if_worker()
        return self.row

def loader():
    return torch.utils.data.DataLoader(Rows(), num_workers=1, multiprocessing_context="fork")
"""
ACCELERATE = """
from accelerate import Accelerator
from wdcp.integrations.accelerate import checkpointer

accelerator = Accelerator(cpu=True)
model, rows = accelerator.prepare(torch.nn.Linear(2, 1), loader())
with checkpointer(accelerator, url) as checkpoints:
    for step, _ in zip(checkpoints.steps(9, every=9), rows):
        if step == 2:
            preempt()
"""
TRANSFORMERS = """
from transformers import Trainer, TrainingArguments
from wdcp.integrations.transformers import train

class Model(torch.nn.Linear):
    def forward(self, x, labels):
        if self.training and trainer.state.global_step == 2:
            preempt()
        return {"loss": super().forward(x).sum()}

rows = Rows({"x": torch.ones(2), "labels": torch.ones(1)})
arguments = TrainingArguments(
    "output", use_cpu=True, per_device_train_batch_size=1, dataloader_num_workers=1,
    eval_strategy="steps", eval_steps=3, save_strategy="no", report_to="none",
)
trainer = Trainer(Model(2, 1), arguments, train_dataset=rows, eval_dataset=rows)
train(trainer, url, every=9)
"""
LIGHTNING = """
import lightning
from wdcp.integrations.lightning import WdcpCheckpoint

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, batch):
        if self.global_step == 2:
            preempt()
        return self.layer(batch[0]).sum()

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        self.trainer.estimated_stepping_batches  # This starts the workers early.
        return torch.optim.SGD(self.parameters())

lightning.Trainer(
    callbacks=[WdcpCheckpoint(url, every=9)], accelerator="cpu", max_epochs=1, logger=False,
    enable_checkpointing=False, val_check_interval=3,
).fit(Model(), loader(), loader())
"""
KERAS = """
os.environ["KERAS_BACKEND"] = "torch"
import keras
import numpy as np
from wdcp.integrations.keras import WdcpCheckpoint

class Pooled(keras.utils.PyDataset):
    num_batches = 9

    def __getitem__(self, index):
        signal_if_worker()
        return np.ones((1, 2)), np.ones((1, 1))

model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1)])
model.compile("sgd", "mse")
armed.clear()  # Keras reads a batch before it calls any callback.
stop = keras.callbacks.LambdaCallback(
    on_train_begin=lambda logs: armed.append(True),
    on_train_batch_begin=lambda step, logs: step == 2 and preempt(),
)
model.fit(ROWS, callbacks=[stop, WdcpCheckpoint(url, every=9)], shuffle=False, verbose=0)
"""
JOBS = {
    "accelerate": ACCELERATE,
    "transformers": TRANSFORMERS,
    "lightning": LIGHTNING,
    "keras-pool": KERAS.replace("ROWS", "Pooled(use_multiprocessing=True)"),
    "keras-loader": KERAS.replace("ROWS", "loader()"),
}


@pytest.mark.parametrize("job", JOBS)
def test_a_signal_to_the_whole_job_saves_the_step(job, folder, tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", PRELUDE + JOBS[job], str(folder)],
        cwd=tmp_path,
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
        process_group=0,
        capture_output=True,
        text=True,
        timeout=80,
    )

    assert done.returncode == 143, done.stderr
    assert "worker signalled" in done.stdout
    assert steps(folder) == [3]
