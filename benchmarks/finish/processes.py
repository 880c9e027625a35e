"""The processes around a benchmark: an S3 server, and trainers that start quickly."""

import logging
import multiprocessing
import os
import signal
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any, TypeAlias

import torch

Pipe: TypeAlias = "Connection[Any, Any]"

_CONTEXT = multiprocessing.get_context("forkserver")
# torch and wdcp import these when they are first needed.
_LAZY_MODULES = [
    "s3fs",
    "torch._dynamo",
    "wdcp.training.adapters.torch",
    "wdcp.training.checkpointer",
]


def preload(*modules: str) -> None:
    """Import these modules once, in the process that `forked` forks."""
    _CONTEXT.set_forkserver_preload([__name__, *_LAZY_MODULES, *modules])


def _run(function: Callable[..., None], environment: dict[str, str], *arguments: object) -> None:
    os.environ.update(environment, WDCP_THREADS="1")
    warnings.filterwarnings("ignore", module="torch")
    logging.disable(logging.INFO)  # Importing DLRover turns on every library's log.
    torch.set_num_threads(1)  # One core trains, and one is spare.
    try:
        function(*arguments)
    except Exception:
        # An ordinary exit would wait for the process's other threads, and might look like a kill.
        traceback.print_exc()
        os._exit(1)


@contextmanager
def forked(function: Callable[..., None], *arguments: object) -> Iterator[Pipe]:
    """Call `function(pipe, *arguments)` in a new process, and yield the pipe's other end.

    The process is killed when the block ends. It is an error if it has failed before that.
    """
    ours, theirs = _CONTEXT.Pipe()
    process = _CONTEXT.Process(target=_run, args=(function, dict(os.environ), theirs, *arguments))
    with theirs:
        process.start()
    with ours:
        try:
            yield ours
        finally:
            process.kill()
            process.join()
    if process.exitcode not in (0, -signal.SIGKILL):
        raise RuntimeError(f"{function.__name__} exited with status {process.exitcode}.")
