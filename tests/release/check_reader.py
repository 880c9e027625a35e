"""Gives each stored run to an older wdcp: `python -m tests.release.check_reader CHECKOUT`.

Whatever that does must come out right, or raise VersionError and change nothing.
"""

import io
import logging
import os
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch

import wdcp
from tests.helpers import files, steps, verified
from tests.stored_runs.test_stored_runs import RUNS
from tests.stored_runs.write import fingerprint

LOAD_EACH = """
import ast, sys, torch, wdcp

def load(step, name):
    try:
        return wdcp.load(sys.argv[1], step, **{"only": [name]} if name else {})
    except wdcp.VersionError:
        return None

torch.save([load(*one) for one in ast.literal_eval(sys.argv[2])], sys.stdout.buffer)
"""
GO_ON = """
import sys, wdcp

with wdcp.Checkpointer(sys.argv[1], {}) as checkpoints:
    checkpoints.save(checkpoints.resume(skip="optimizers") + 1)
"""


def old_python(checkout, *arguments):
    """Return the output, or None if the program asked for an upgrade."""
    command, env = [sys.executable, *map(str, arguments)], os.environ | {"PYTHONPATH": checkout}
    done = subprocess.run(command, cwd=checkout, env=env, capture_output=True)
    printed = (done.stdout + done.stderr).decode(errors="replace")
    assert not done.returncode or "upgrade" in printed.lower(), printed
    return None if done.returncode else done.stdout


def check_loads(checkout, run):
    """Load each step whole, and each of its entries alone."""
    wanted = [(step, name) for step in steps(run) for name in ("", *wdcp.load(run, step))]
    loaded = old_python(checkout, "-c", LOAD_EACH, run, wanted)
    for (step, name), got in zip(
        wanted, torch.load(io.BytesIO(loaded), weights_only=False), strict=True
    ):
        expected = wdcp.load(run, step, **{"only": [name]} if name else {})
        assert got is None or fingerprint(got) == fingerprint(expected), (step, name)
        yield "loads refused" if got is None else "loads right"


def check_commands(checkout, run):
    before = {step: fingerprint(wdcp.load(run, step)) for step in steps(run)}
    commands = {name: ("-m", "wdcp", name, run) for name in ("list", "verify", "gc")}
    for name, arguments in (commands | {"resume": ("-c", GO_ON, run)}).items():
        held = files(run)
        refused = old_python(checkout, *arguments) is None
        assert files(run) == held or not refused, name
        assert not verified(run).damaged, name
        assert all(fingerprint(wdcp.load(run, one)) == before[one] for one in {*steps(run)} - {8})
        yield f"{name} refused" if refused else f"{name} right"


if __name__ == "__main__":
    logging.getLogger("wdcp").setLevel(logging.ERROR)
    release = str(Path(sys.argv[1]).resolve())
    for stored in RUNS:
        with tempfile.TemporaryDirectory() as folder:
            copy = shutil.copytree(stored / "run", Path(folder, "run"))
            outcomes = Counter([*check_loads(release, copy), *check_commands(release, copy)])
        print(
            f"{stored.name}:", ", ".join(f"{n} {what}" for what, n in outcomes.items()), flush=True
        )
