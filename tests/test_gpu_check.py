"""`make gpu-check`, which must still work on the day that there is a GPU."""

import pytest
import torch

import wdcp
from benchmarks import gpu_check

pytestmark = pytest.mark.slow


def test_each_optimizer_kernel_and_precision_is_run_and_is_exact(capsys):
    status = gpu_check.main(["--no-tests", "adamw/*/float32", "adam/foreach/a*", "sgd/foreach/b*"])

    printed = capsys.readouterr().out
    assert status == 0, printed
    rows = [row.split() for row in printed.splitlines() if row.startswith(tuple(gpu_check.RECIPES))]
    assert [row[1:3] for row in rows] == [["exact", "exact"]] * 6
    assert ("NO GPU" in printed) != torch.cuda.is_available()


def test_a_load_or_a_resume_that_differs_fails_the_check(capsys, monkeypatch):
    load = wdcp.load
    monkeypatch.setattr(wdcp, "load", lambda run: load(run, 1))
    monkeypatch.setattr(wdcp.Checkpointer, "resume", lambda _: None)

    assert gpu_check.main(["--no-tests", "sgd/for-loop/float32"]) == 1
    printed = capsys.readouterr().out
    assert printed.count("DIFFERS") == 2
    assert "FAILED: sgd/for-loop/float32" in printed
