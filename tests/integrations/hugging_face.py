"""What the tests of Transformers and Accelerate share."""

import inspect
import json
import logging
import os
import signal
import time
from contextlib import suppress
from logging.handlers import BufferingHandler
from types import CodeType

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


def die_once_staged(staging, step):
    (staged_run,) = staging.iterdir()
    die_once_saved(staged_run, step)


def rename(cls, name):
    """Rename a method, attribute or argument throughout a class, as an upgrade might.

    The class goes on working. Nothing undoes this, so call it only in a process of the test's own.
    """
    uses = []

    def renamed(value):
        if isinstance(value, CodeType):
            fields = ("co_names", "co_varnames", "co_consts")
            return value.replace(**{field: renamed(getattr(value, field)) for field in fields})
        if isinstance(value, tuple):
            return tuple(map(renamed, value))
        if isinstance(value, str) and value == name:
            uses.append(value)
            return f"{name}_v2"
        return value

    for member in vars(cls).values():
        if inspect.isfunction(function := inspect.unwrap(getattr(member, "fget", member))):
            function.__code__ = renamed(function.__code__)
    if name in vars(cls):
        setattr(cls, f"{name}_v2", vars(cls)[name])
        delattr(cls, name)
    assert uses


def record_warnings():
    """Return a list that fills with wdcp's warnings, for a process that has no `caplog`."""
    handler = BufferingHandler(capacity=1000)
    handler.setLevel(logging.WARNING)
    logging.getLogger("wdcp").addHandler(handler)
    return handler.buffer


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
