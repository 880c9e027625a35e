"""Real processes that can be killed, without importing a framework anew for each."""

import multiprocessing
import os
from functools import cache

from tests.s3_server import free_ports

_PRELOADED = [
    "torch._dynamo",
    "wdcp.training.checkpointer",
    "wdcp.training.adapters.torch",
    "lightning",
    "transformers.trainer",
    "transformers.models.gpt2.modeling_gpt2",
    "peft",
]


@cache
def _context():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    return context


def launch(function, *arguments, ranks=1, **options):
    """Call a module's function on each rank, set up as by torchrun. Return the exit statuses.

    Like torchrun, this kills the other ranks once one has failed.
    """
    environment = dict(os.environ)
    if ranks > 1:
        environment |= {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free_ports(1)[0]),
            "WORLD_SIZE": str(ranks),
            "LOCAL_WORLD_SIZE": str(ranks),
            "GLOO_SOCKET_IFNAME": "lo",
        }
    processes = [
        _context().Process(target=_run, args=(rank, environment, function, arguments, options))
        for rank in range(ranks)
    ]
    try:
        for process in processes:
            process.start()
        while any(one.is_alive() for one in processes):
            if any(one.exitcode not in (None, 0, 143) for one in processes):
                break
            next(filter(lambda one: one.exitcode is None, processes), processes[0]).join(0.05)
    finally:
        for process in processes:
            if process.is_alive():
                process.kill()
            process.join()
    return [one.exitcode for one in processes]


def _run(rank, environment, function, arguments, options):
    os.environ.update(environment)
    if "WORLD_SIZE" in environment:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    function(*arguments, **options)
