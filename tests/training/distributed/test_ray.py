"""Starting Ray contacts cloud metadata addresses, so it runs where there is only loopback."""

import os
import shutil
import subprocess
import sys
import tempfile

import pytest

import wdcp
from tests.helpers import ROOT, assert_same

# With a namespace of processes too, none of Ray's outlives the test.
ISOLATE = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
ISOLATE += [] if os.geteuid() == 0 else ["--map-root-user"]
SCRIPT = """
import fcntl, os, signal, socket, struct, sys

assert [name for _, name in socket.if_nameindex()] == ["lo"]
with socket.socket() as any_socket:
    SET_FLAGS, UP_AND_LOOPBACK = 0x8914, 0x49
    fcntl.ioctl(any_socket, SET_FLAGS, struct.pack("16sH22x", b"lo", UP_AND_LOOPBACK))

import ray, ray.train
from examples import ray_train

folder, scratch = sys.argv[1:]

def dying_once(config):
    from tests.helpers import no_warnings

    report = ray.train.report

    def report_then_die(metrics):
        report(metrics)
        rank = ray.train.get_context().get_world_rank()
        with open(f"{folder}/reported{rank}", "a") as log:
            log.write(f"{metrics['step']} ")  # Ray 2.51 replaces `print`, and garbles this.
        if metrics["step"] == 20 and rank == 1 and not os.path.exists(f"{folder}/died"):
            open(f"{folder}/died", "w").close()
            os.kill(os.getpid(), signal.SIGKILL)

    with no_warnings():
        ray_train.train(config | {"url": f"{folder}/unbroken"})
    ray.train.report = report_then_die
    ray_train.train(config)

ray.init(
    num_cpus=2, include_dashboard=False, resources={"TPU": 0}, object_store_memory=100 << 20,
    _node_ip_address="127.0.0.1", _temp_dir=scratch,
)
try:
    ray_train.fit(f"{folder}/broken", steps=40, storage_path=f"{folder}/ray", loop=dying_once)
finally:
    ray.shutdown()
"""


@pytest.mark.extra
@pytest.mark.timeout(600)
def test_a_killed_ray_worker_is_retried_from_the_newest_durable_step(tmp_path):
    if not shutil.which("unshare") or subprocess.run([*ISOLATE, "true"]).returncode:
        pytest.skip("Ray needs a network namespace, and one cannot be made here")
    environment = os.environ | {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        command = [*ISOLATE, sys.executable, "-c", SCRIPT, tmp_path, scratch]
        result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)

    assert result.returncode == 0, result.stderr[-4000:]
    assert (tmp_path / "died").exists()
    # Step 20 was reported but not yet saved, so it is the only one to be done twice.
    assert (tmp_path / "reported1").read_text().split() == ["10", "20", "20", "30", "40"]
    for rank in (0, 1):
        assert_same(*(wdcp.load(tmp_path / run, rank=rank) for run in ("broken", "unbroken")))
