"""The recipes in docs/state.md work, and the limits that it states are the real ones."""

import re

import pytest
import torch

from tests.helpers import ROOT, assert_same, no_warnings, saved_form, snippets
from wdcp.format import limits

PAGE = (ROOT / "docs/state.md").read_text()
SET_UP, *RECIPES = snippets("docs/state.md", "python")


class InjectedFailure(Exception):
    pass


def run(recipe, seed, fail_at=None):
    torch.manual_seed(seed)
    names, updates = {}, []
    exec(SET_UP, names)

    def count(*_):
        updates.append(None)
        if len(updates) == fail_at:
            raise InjectedFailure

    names["optimizer"].register_step_post_hook(count)
    exec(recipe, names)
    return saved_form(names["state"]), len(updates)


@pytest.mark.parametrize("recipe", RECIPES, ids=["epochs", "accumulation", "early_stopping"])
@no_warnings()
def test_a_recipe_that_is_interrupted_ends_equal_and_stays_ended(tmp_path, monkeypatch, recipe):
    monkeypatch.chdir(tmp_path)
    expected, total = run(recipe, seed=0)
    (tmp_path / "runs").rename(tmp_path / "unbroken")
    with pytest.raises(InjectedFailure):
        run(recipe, seed=0, fail_at=6)

    assert total < 40
    assert_same(run(recipe, seed=1), (expected, total - 5))
    assert_same(run(recipe, seed=2), (expected, 0))


def test_the_stated_limits_are_the_real_ones():
    table = PAGE.partition("## Limits")[2].partition("\n## ")[0]
    stated = [int(one.replace(",", "")) for one in re.findall(r"\| (\d[\d,]*)", table)]
    assert stated == [
        limits.MAX_NESTING,
        limits.MAX_TENSORS,
        limits.MAX_NAME_LENGTH,
        limits.MAX_DIMENSIONS,
        limits.MAX_RECORD_BYTES >> 20,
    ]
