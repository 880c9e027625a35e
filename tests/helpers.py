import copy
import logging
import math
import re
import struct
import subprocess
import sys
from collections import deque
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from pathlib import Path

import fsspec
import numpy as np
import torch

from benchmarks.workloads import Training
from tests import forks
from wdcp.analysis.verify import verify
from wdcp.codec.workers import Workers
from wdcp.history import plan
from wdcp.repository.client import Run

ROOT = Path(__file__).parents[1]
ABOUT_SLOWNESS = re.compile("waiting for earlier saves|Other ranks have not caught up")


def tiny(recipe="fp32", seed=0):
    """A real GPT with dropout, AdamW and a scheduler, at a few milliseconds a step."""
    return Training(recipe, width=32, layers=1, batch=2, seed=seed)


def saved_form(state):
    """A copy of a live state, as `wdcp.load` should return it."""
    return copy.deepcopy(
        {
            name: one.state_dict() if hasattr(one, "state_dict") else one
            for name, one in state.items()
        }
    )


def raw_bytes(tensor):
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous().reshape(-1)
    return dense.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes()


def assert_same(actual, expected, path="state"):
    """Equal in type, shape and every bit."""
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), path
        assert not expected.numel() or raw_bytes(actual) == raw_bytes(expected), path
        return
    assert type(actual) is type(expected), path
    if isinstance(expected, np.ndarray | np.generic):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), path
        assert actual.tobytes() == expected.tobytes(), path
    elif isinstance(expected, dict):
        assert {(type(key), key) for key in actual} == {(type(key), key) for key in expected}, path
        for key in expected:
            assert_same(actual[key], expected[key], f"{path}.{key!r}")
    elif isinstance(expected, list | tuple | deque):
        assert len(actual) == len(expected), path
        for at, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, f"{path}.{at}")
    elif isinstance(expected, float):
        assert struct.pack("d", actual) == struct.pack("d", expected), path
    else:
        assert actual == expected, path


def catalog(url):
    with Run.open(url) as run:
        return run.head().catalog


def steps(url):
    return [one.step for one in catalog(url).timeline]


def replays(url):
    held = catalog(url)
    return {one.step: plan.replay(held, one) for one in held.timeline}


def verified(url):
    with Run.open(url) as run, Workers() as workers:
        return verify(run, workers)


def files(root):
    """Every file of a run, by its path within the run, with its content."""
    filesystem, prefix = fsspec.url_to_fs(str(root), use_listings_cache=False)
    return {path[len(prefix) + 1 :]: filesystem.cat_file(path) for path in filesystem.find(prefix)}


def snippets(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def warnings_in(records):
    """wdcp's warnings, without those that depend on the machine's load."""
    ours = (one for one in records if one.name == "wdcp" and one.levelno >= logging.WARNING)
    return [text for one in ours if not ABOUT_SLOWNESS.search(text := one.getMessage())]


@contextmanager
def no_warnings():
    """Fail if wdcp warns of anything within this block, or within the decorated test."""
    logger, log = logging.getLogger("wdcp"), BufferingHandler(math.inf)
    logger.addHandler(log)
    try:
        yield
    finally:
        logger.removeHandler(log)
    assert not (warnings := warnings_in(log.buffer)), warnings


def cli(*arguments, check=False, cwd=".", **options):
    """Run the `wdcp` command in a forked process, and return what `subprocess.run` would.

    With any other option of `subprocess.run`, such as `env`, it runs in a fresh interpreter.
    """
    arguments = [*map(str, arguments)]
    if options:
        command = [sys.executable, "-m", "wdcp", *arguments]
        result = subprocess.run(command, capture_output=True, text=True, cwd=cwd, **options)
    else:
        result = forks.run_module("wdcp", arguments, cwd)
    assert "Traceback" not in result.stderr, result.stderr
    assert not (check and result.returncode), result.stderr
    return result
