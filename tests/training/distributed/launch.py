"""Runs functions of a test module on several ranks, with gloo over loopback."""

import importlib
import json
import os
import subprocess
import sys
import tempfile
import traceback
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch.distributed as dist

from tests import forks
from tests.helpers import ROOT
from tests.s3_server import free_ports


def fork_ranks(ranks, folder, functions, **arguments):
    """Call each `function(folder, **arguments)` on every rank. Return the output and status.

    As under torchrun, the store outlives the ranks, and they get SIGTERM once one has failed.
    """
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    work = partial(_work, *_job(folder, functions, arguments))
    with tempfile.NamedTemporaryFile("r") as output:
        processes = [
            forks.process(work, environment, stdout=output.name, stderr=output.name)
            for environment in forks.rank_environments(ranks, store.port)
        ]
        statuses = forks.run(processes, grace_seconds=30)
        return output.read(), int(any(statuses))


def torchrun(ranks, folder, functions, *, restarts=0, **arguments):
    """Like `fork_ranks`, but under the real torchrun, which takes seconds to start each rank."""
    job = json.dumps(_job(folder, functions, arguments))
    command = [
        *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"),
        *(f"--max-restarts={restarts}", "--master-addr=127.0.0.1", "--local-addr=127.0.0.1"),
        *(f"--master-port={free_ports(1)[0]}", "-m", __name__, job),
    ]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=ROOT, env=environment, text=True, **pipes) as process:
        try:
            return process.communicate(timeout=360)[0], process.returncode
        finally:
            process.terminate()


def assert_passed(ranks, folder, function, output):
    for rank in range(ranks):
        outcome = Path(folder, f"{function.__name__}.{rank}")
        assert outcome.exists(), output[-4000:]
        assert not outcome.read_text(), outcome.read_text()


def _job(folder, functions, arguments):
    return functions[0].__module__, [one.__name__ for one in functions], str(folder), arguments


def _work(module, names, folder, arguments):
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
    # After a restart, gloo would otherwise find the addresses of the dead ranks.
    store = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
    timeout = timedelta(seconds=120)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)
    for name in names:
        outcome = Path(folder, f"{name}.{rank}")
        try:
            getattr(importlib.import_module(module), name)(Path(folder, name), **arguments)
        except BaseException:
            outcome.write_text(traceback.format_exc())
            raise
        outcome.write_text("")
        dist.barrier()
    # gloo now and then aborts at a normal exit. Every Checkpointer has been closed by now.
    sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    _work(*json.loads(sys.argv[1]))
