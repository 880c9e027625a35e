"""The recipes in docs/changing.md make their change once, and without a warning."""

import math
import shutil

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

import wdcp
from tests.helpers import assert_same, saved_form, snippets

SET_UP, *RECIPES = snippets("docs/changing.md", "python")
# For each recipe: its first step, and the peak rate and the length of its schedule.
EXPECTED = {
    "head": (10, 0.01, 20),
    "rate": (10, 0.001, 20),
    "longer": (10, 0.01, 30),
    "fork": (8, 0.01, 20),
}


class InjectedFailure(Exception):
    pass


def run(recipe, names, seed, fail_at=None):
    """Return the final state, and the state before each update."""
    torch.manual_seed(seed)
    seen = []

    def note(*_):
        if len(seen) == fail_at:
            raise InjectedFailure
        seen.append(saved_form(names["state"]))

    with register_optimizer_step_pre_hook(note):
        exec(recipe, names)
    return saved_form(names["state"]), seen


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", EXPECTED)
def test_a_recipe_makes_its_change_and_survives_a_restart(tmp_path, monkeypatch, caplog, name):
    recipe, (first, peak, total) = RECIPES[[*EXPECTED].index(name)], EXPECTED[name]
    monkeypatch.chdir(tmp_path)
    exec(SET_UP, names := {})
    parent = wdcp.load("runs/first", first)
    shutil.copytree("runs", "again/runs")

    final, seen = run(recipe, names, seed=0)
    monkeypatch.chdir("again")
    with pytest.raises(InjectedFailure):
        run(recipe, names, seed=0, fail_at=3)

    assert_same(run(recipe, names, seed=1), (final, seen[3:]))
    rates = [peak * (1 + math.cos(math.pi * step / total)) / 2 for step in range(first, total)]
    assert [one["optimizer"]["param_groups"][0]["lr"] for one in seen] == pytest.approx(rates)
    assert_same(seen[0]["model"]["body.weight"], parent["model"]["body.weight"])
    kept = {at: one for at, one in parent["optimizer"]["state"].items() if at < 2 or name != "head"}
    assert_same(seen[0]["optimizer"]["state"], kept)
    assert [one for one in caplog.messages if "waiting for earlier saves" not in one] == []
