"""The callback alongside Lightning's other features, its refusals, and its docs."""

import os
import runpy
import sys

import lightning
import pytest
import torch
from lightning.pytorch import strategies
from typer.testing import CliRunner

import wdcp
from tests.helpers import ROOT, no_warnings, snippets, steps
from tests.integrations.lightning.jobs import BATCHES, Crash, Fault, Net, Rows, fit
from tests.s3_server import free_ports
from wdcp.cli import app
from wdcp.integrations.lightning import WdcpCheckpoint

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore::UserWarning")


def test_an_unreachable_server_stops_the_job():
    counter = Fault()
    with pytest.raises(wdcp.UnavailableError):
        fit(f"wdcp://127.0.0.1:{free_ports(1)[0]}/run", counter, options={"timeout": 0.3})
    assert counter.batches == 0


def test_a_fast_dev_run_leaves_no_run(folder):
    fit(folder, fast_dev_run=True)
    assert not folder.exists()


def test_lightnings_own_checkpoints_and_progress_bar_work_alongside(tmp_path, folder):
    def train(url, epochs, fault, **options):
        ours = [WdcpCheckpoint(url)] if url else []
        trainer = lightning.Trainer(
            callbacks=[*ours, fault], max_epochs=epochs, default_root_dir=tmp_path, logger=False
        )
        trainer.fit(Net("step", 8), Rows("plain", 1), **options)
        return trainer

    path = train(None, 1, Fault()).checkpoint_callback.best_model_path
    with pytest.raises(Crash):
        train(folder, 2, Fault("batch", BATCHES + 3), ckpt_path=path, weights_only=False)
    counter = Fault()
    trainer = train(folder, 2, counter, ckpt_path=path, weights_only=False)
    assert (counter.batches, trainer.global_step) == (BATCHES - 3, 2 * BATCHES)
    assert steps(folder)[-1] == BATCHES
    assert torch.load(trainer.checkpoint_callback.best_model_path)["global_step"] == 2 * BATCHES


def test_deepspeed_is_refused(folder):
    trainer, kind = lightning.Trainer(barebones=True), strategies.DeepSpeedStrategy
    # It cannot be built without a GPU.
    trainer._accelerator_connector.strategy = kind.__new__(kind)
    with pytest.raises(wdcp.UsageError, match=kind.__name__):
        WdcpCheckpoint(folder).setup(trainer, Net("step", 8), "fit")


@no_warnings()
def test_the_page_and_the_example_run_and_run_again(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["lightning_train.py"])
    monkeypatch.setattr(os, "environ", dict(os.environ))  # `seed_everything` writes there.
    (code,) = snippets("docs/lightning.md", "python")
    exec(code, {})
    (commands,) = snippets("docs/lightning.md", "sh")
    for line in commands.splitlines():
        assert CliRunner().invoke(app, line.split()[1:]).exit_code == 0
    assert "layers.0.weight" in torch.load("weights.pt")

    results = []
    for _ in range(2):
        runpy.run_path(str(ROOT / "examples/lightning_train.py"), run_name="__main__")
        results.append(capsys.readouterr().out.splitlines()[-1])
    assert results[0] == results[1]
    assert results[0].startswith(f"step {steps('runs/lightning-example')[-1]}:")
