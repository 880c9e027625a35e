"""What a release has stored opens, whole, in every later one."""

import json
import shutil

import pytest

import wdcp
from tests.helpers import steps, verified
from tests.stored_runs.write import HERE, fingerprint
from wdcp.codec.predictors import PREDICTORS
from wdcp.codec.predictors.formula import ENCODER_ONLY, Op
from wdcp.reader.parts import reading
from wdcp.repository.client import Run

RUNS = sorted(path.parent for path in HERE.glob("*/expected.json"))


@pytest.mark.parametrize("stored", RUNS, ids=lambda path: path.name)
def test_every_step_restores_and_the_run_goes_on(stored, folder):
    shutil.copytree(stored / "run", folder)
    expected = json.loads((stored / "expected.json").read_text())

    assert steps(folder) == [1, 5, 6, 7]
    assert not verified(folder).damaged
    for step in steps(folder):
        assert fingerprint(wdcp.load(folder, step)) == expected[str(step)]
    with wdcp.Checkpointer(folder, {}) as checkpoints:
        assert checkpoints.resume(skip="optimizers") == 7
        checkpoints.save(8)
    assert not verified(folder).damaged


def ops(formula):
    count = int.from_bytes(formula.constants[4:8], "little")
    return [Op(op % ENCODER_ONLY) for op in formula.constants[8 : 8 + 4 * count : 4]]


def test_the_stored_runs_use_every_codec_mode(tmp_path):
    seen = set()
    for stored in RUNS:
        folder = shutil.copytree(stored / "run", tmp_path / stored.name)
        with Run.open(folder) as run, reading(run, lambda head: head.catalog.checkpoints) as reader:
            seen |= {"forwarded"} if reader.catalog.lead else set()
            for index in (reader.open(part).index for part in reader.needed):
                terms = [term for recipe in index.recipes for term in recipe]
                seen |= {term.predictor.removeprefix("regrouped-") for term in terms}
                seen |= {"regrouped" for term in terms if term.predictor.startswith("regrouped-")}
                seen |= {op for term in terms if term.predictor == "formula" for op in ops(term)}
                seen |= {"raw" for recipe in index.recipes if not recipe}
                chunks = [chunk for bundle in index.bundles for chunk in bundle.chunks]
                seen |= {
                    "pointer" if one else "unchanged" for one in chunks if not one or one.source
                }

    assert seen == {
        *PREDICTORS,
        *Op,
        "formula",
        "forwarded",
        "regrouped",
        "raw",
        "unchanged",
        "pointer",
    }
