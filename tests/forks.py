"""Real processes that start quickly, because a fork server has done their imports already."""

import contextlib
import multiprocessing.connection
import multiprocessing.forkserver
import os
import runpy
import subprocess
import sys
import tempfile
import time
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch

from tests.s3_server import free_ports

PRELOADED = [
    "tests.helpers",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "numba.np.arraymath",
    "numba.np.linalg",
    "numba.typed.typeddict",
    "numba.typed.typedlist",
    "wdcp.cli",
    "wdcp.training.checkpointer",
    "wdcp.training.adapters.torch",
]
_FRAMEWORKS = [
    "lightning",
    "transformers.trainer",
    "transformers.models.gpt2.modeling_gpt2",
    "peft",
]


@cache
def _context():
    """Start the fork server. It imports a framework only if the collected tests have."""
    frameworks = [name for name in _FRAMEWORKS if name.partition(".")[0] in sys.modules]
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED + frameworks)
    with contextlib.chdir(Path(__file__).parents[1]):  # It finds `tests` in its working directory.
        multiprocessing.forkserver.ensure_running()
    return context


def launch(function, *arguments, ranks=1, **options):
    """Call a module's function on each rank, set up as by torchrun. Return the exit statuses.

    Like torchrun, this kills the other ranks once one has failed.
    """
    environments = rank_environments(ranks, free_ports(1)[0]) if ranks > 1 else [{}]
    return run([process(partial(function, *arguments, **options), one) for one in environments])


def run_module(name, arguments, cwd):
    """Do what `python -m name` does, and return the `CompletedProcess` with its output."""
    with tempfile.NamedTemporaryFile("r") as stdout, tempfile.NamedTemporaryFile("r") as stderr:
        main = partial(_run_as_main, name, arguments, cwd)
        (status,) = run([process(main, {}, stdout=stdout.name, stderr=stderr.name)])
        return subprocess.CompletedProcess([name, *arguments], status, stdout.read(), stderr.read())


def rank_environments(ranks, port):
    """The variables that torchrun would set for each rank."""
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(ranks),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]


def process(call, variables, stdout=None, stderr=None):
    """A process, not yet started, with these added variables and its output in these files."""
    return _context().Process(target=_child, args=(call, os.environ | variables, stdout, stderr))


def run(processes, grace_seconds=0):
    """Run the processes until all have ended or one has failed. Return the exit statuses.

    After a failure the others are killed. With `grace_seconds`, they first get SIGTERM and that
    long to end.
    """
    with contextlib.ExitStack() as stack:
        for one in processes:
            one.start()
            stack.callback(one.join)
            stack.callback(one.kill)
        while running := [one for one in processes if one.is_alive()]:
            # 143 is the status of a rank that has saved and stopped after SIGTERM.
            if any(one.exitcode not in (None, 0, 143) for one in processes):
                break
            multiprocessing.connection.wait([one.sentinel for one in running])
        if grace_seconds:
            deadline = time.monotonic() + grace_seconds
            for one in running:
                one.terminate()
            for one in running:
                one.join(max(deadline - time.monotonic(), 0))
    return [one.exitcode for one in processes]


def _child(call, environment, stdout, stderr):
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, path in ((1, stdout), (2, stderr)):
        if path:
            os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
    # Forks would all draw the same numbers, which could hide a generator that was not restored.
    np.random.seed()
    torch.seed()
    call()


def _run_as_main(name, arguments, cwd):
    os.chdir(cwd)
    sys.argv = [name, *arguments]
    runpy.run_module(name, run_name="__main__")
