"""The page on following, and the example of an evaluator."""

import inspect
import json
import os
import re
import runpy
import subprocess
import sys
from functools import partial

import pytest
import safetensors.torch
import torch

import wdcp
from tests import forks
from tests.following.helpers import cast, until
from tests.helpers import ROOT, assert_same, no_warnings, snippets


@pytest.mark.slow
@no_warnings()
def test_the_snippets_and_the_examples_of_options_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(snippets("docs/following.md", "python")), names := {})
    trained = names["model"].state_dict()
    assert_same(names["evaluated"].state_dict(), trained)
    assert_same(names["weights"], cast(trained, torch.bfloat16))
    assert_same(names["best"], wdcp.load("runs/branch", names["lowest"].step)["model"])

    cells = re.findall(r"^\| `(\w+=.*?)` \|", (ROOT / "docs/following.md").read_text(), re.M)
    examples = [eval(f"dict({cell})", names) for cell in cells]
    assert ["url", *(name for one in examples for name in one)] == [
        *inspect.signature(wdcp.follow).parameters
    ]
    for example in examples:
        assert [record.step for record, _ in wdcp.follow("runs/small", **example)] == [10]

    (script,) = snippets("docs/following.md", "sh")
    script = f'wdcp() {{ "{sys.executable}" -m wdcp "$@"; }}\n{script}'
    variables = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{os.environ['PYTHONPATH']}"}
    output = subprocess.check_output(["sh", "-c", script], text=True, env=variables, timeout=120)
    assert json.loads(output.removeprefix("reload: "))["step"] == 10
    assert_same(safetensors.torch.load_file("live/model.safetensors"), dict(names["weights"]))


def _run_example(name, url):
    sys.argv = [name, str(url)]
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


@pytest.mark.slow
def test_the_evaluator_scores_a_running_trainer_and_pins_its_best_step(folder, tmp_path):
    output = tmp_path / "output"
    output.touch()
    evaluator = forks.process(partial(_run_example, "evaluate.py", folder), {}, output, output)
    evaluator.start()
    try:
        until(lambda: "no checkpoint yet" in output.read_text())
        assert forks.launch(_run_example, "train.py", folder) == [0]
        evaluator.join(120)
        assert evaluator.exitcode == 0, output.read_text()
    finally:
        evaluator.kill()
        evaluator.join()

    found = re.findall(r"step (\d+): held-out loss (.*)", output.read_text())
    losses = {int(step): float(loss) for step, loss in found}
    (pinned,) = (one.step for one in wdcp.checkpoints(folder) if one.pinned)
    assert output.read_text().endswith(f"pinned step {pinned}\n")
    assert min(losses) < max(losses) == 300
    # A better step can be missed only by expiring, which those that remain have not done.
    assert losses[pinned] == min(losses.get(one.step, 1e9) for one in wdcp.checkpoints(folder))

    weights = wdcp.load(folder, pinned)["model"]
    inputs = torch.randn(1024, 64, generator=torch.Generator().manual_seed(1))
    hidden = torch.nn.functional.gelu(inputs @ weights["0.weight"].T + weights["0.bias"])
    errors = hidden @ weights["3.weight"][0] + weights["3.bias"] - inputs[:, :4].sin().sum(1)
    assert errors.square().mean().item() == pytest.approx(losses[pinned], abs=2e-6)
