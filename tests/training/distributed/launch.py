"""Running functions of a test module under real `torchrun`, on gloo over loopback."""

import importlib
import json
import os
import subprocess
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from tests.helpers import ROOT
from tests.s3_server import free_ports


def torchrun(ranks, folder, functions, *, restarts=0, **arguments):
    """Call each `function(folder, **arguments)` on every rank. Return the output and status."""
    names = [function.__name__ for function in functions]
    job = json.dumps([functions[0].__module__, names, str(folder), arguments])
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
        verdict = Path(folder, f"{function.__name__}.{rank}")
        assert verdict.exists(), output[-4000:]
        assert not verdict.read_text(), verdict.read_text()


def _work(module, names, folder, arguments):
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
    # After a restart, gloo would otherwise find the addresses of the dead.
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    patience = timedelta(seconds=120)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=patience)
    for name in names:
        verdict = Path(folder, f"{name}.{rank}")
        try:
            getattr(importlib.import_module(module), name)(Path(folder, name), **arguments)
        except BaseException:
            verdict.write_text(traceback.format_exc())
            raise
        verdict.write_text("")
        dist.barrier()
    # gloo now and then aborts at a normal exit. Every Checkpointer has been closed by now.
    sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    _work(*json.loads(sys.argv[1]))
