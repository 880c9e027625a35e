"""Runs functions of a test module on ranks that have imported DeepSpeed.

DeepSpeed's start-up may look for a cluster, so it runs where there is only loopback. One process
there lasts for the whole session, and the ranks are forks of it.
"""

import atexit
import importlib
import multiprocessing
import os
import pickle
import subprocess
import sys
from functools import cache

import pytest

from benchmarks.zero import jobs
from tests import forks
from tests.helpers import ROOT
from tests.isolated import has_only_loopback
from tests.training.distributed import launch

_READY = b"ready\n"


def fork_ranks(ranks, folder, functions, **arguments):
    """Do what `launch.fork_ranks` does. Import DeepSpeed only within the functions."""
    server = _server()
    try:
        pickle.dump((ranks, folder, functions, arguments), server.stdin)
        server.stdin.flush()
        return pickle.load(server.stdout)
    except BaseException:
        # After a timeout, the next test would otherwise get this one's reply.
        _server.cache_clear()
        _stop(server)
        raise


@cache
def _server():
    server = subprocess.Popen(
        [sys.executable, "-m", "tests.isolated", "-m", __name__],
        cwd=ROOT,
        env=os.environ | jobs.environment(),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    atexit.register(_stop, server)
    if (line := server.stdout.readline()).startswith(b"Skipped"):
        pytest.skip("DeepSpeed needs a network namespace, and one cannot be made here")
    assert line == _READY, "DeepSpeed could not be imported."
    return server


def _stop(server):
    with server:
        server.kill()


def _serve():
    assert has_only_loopback()
    # DeepSpeed logs to standard output, which must carry nothing but the replies.
    replies = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)

    jobs.prepare_cpu()
    # Each rank would otherwise spend seconds on these. The last brings in torch's compiler.
    for name in (*forks.PRELOADED, "deepspeed.runtime.zero.muon.original_muon"):
        importlib.import_module(name)
    # This process runs no test itself, so it needs no fork server.
    forks._context = lambda: multiprocessing.get_context("fork")
    replies.write(_READY)
    while sys.stdin.buffer.peek():
        ranks, folder, functions, arguments = pickle.load(sys.stdin.buffer)
        pickle.dump(launch.fork_ranks(ranks, folder, functions, **arguments), replies)


if __name__ == "__main__":
    _serve()
