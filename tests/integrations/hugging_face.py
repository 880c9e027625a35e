"""What the tests of Transformers and Accelerate share."""

import json
import os
import signal
import time
from contextlib import suppress

import pytest
import torch
from accelerate.state import AcceleratorState, GradientState
from typer.testing import CliRunner

import wdcp
from tests.helpers import assert_same, steps
from wdcp.cli import app


class Crash(Exception):
    pass


def crash():
    raise Crash


def die_once_saved(url, step):
    """SIGKILL, but not before the step is durable, so that the test knows where it resumes."""
    while True:
        with suppress(wdcp.NotARunError):
            if step in steps(url):
                os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.02)


def listing(url):
    return json.loads(CliRunner().invoke(app, ["list", str(url), "--json"]).stdout)


def write_result(folder, name, result):
    torch.save(result, folder / f"{name}-{os.environ.get('RANK', 0)}.pt")


def assert_same_results(folder, ranks):
    for rank in range(ranks):
        assert_same(*(torch.load(folder / f"{name}-{rank}.pt") for name in ("resumed", "unbroken")))


@pytest.fixture(autouse=True)
def _own_globals():
    """Both libraries keep their settings in singletons and in the environment."""
    environment = dict(os.environ)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    os.environ.clear()
    os.environ.update(environment)
