"""Ranks that are given a rank, a size and an address, and never start torch.distributed."""

import errno
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist

import wdcp
from benchmarks.workloads import Training
from tests import forks
from tests.helpers import (
    ROOT,
    assert_same,
    catalog,
    no_warnings,
    saved_form,
    snippets,
    steps,
    verified,
)
from tests.s3_server import free_ports
from wdcp.training.distributed import rendezvous
from wdcp.training.options import as_address, as_group


@pytest.fixture
def port():
    return free_ports(1)[0]


@pytest.fixture
def address(port):
    return f"127.0.0.1:{port}"


def run_all(*calls, expected=None):
    """Run each call in a process of its own, and check their statuses.

    Like mpirun, this kills the others once one has failed.
    """
    with tempfile.NamedTemporaryFile("r") as output:
        variables = {"GLOO_SOCKET_IFNAME": "lo"}
        processes = [forks.process(call, variables, output.name, output.name) for call in calls]
        assert forks.run(processes) == (expected or [0] * len(calls)), output.read()


def run_ranks(function, size, address, *arguments, expected=None):
    calls = [partial(function, (rank, size, address), *arguments) for rank in range(size)]
    run_all(*calls, expected=expected)


def wait_until(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def save_rank(group, url, **options):
    with wdcp.Checkpointer(url, {"rank": group[0]}, group=group, **options) as checkpoints:
        checkpoints.save(checkpoints.resume() + 1)


def saved_ranks(url):
    size = len(catalog(url).timeline[-1].parts)
    return [wdcp.load(url, rank=rank)["rank"] for rank in range(size)]


def touch_at_first_retry(marker):
    """Create a file once this process has tried to connect, and has failed."""
    rendezvous.time = mock.Mock(wraps=time)
    rendezvous.time.sleep = lambda seconds: marker.touch() or time.sleep(seconds)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("node0:29400", "node0:29400"),
        ("node0", "node0:7410"),
        (" Node0.Example.com\n", "node0.example.com:7410"),
        ("TCP://10.0.0.1:29400/", "10.0.0.1:29400"),
        ("[::1]:29400", "[::1]:29400"),
        ("fd00::1", "[fd00::1]:7410"),
    ],
)
def test_addresses_are_read_as_people_type_them(typed, meant):
    assert str(as_address(typed)) == meant


@pytest.mark.parametrize(
    "typed",
    [
        *("", ":29400", "29400", "node0:0", "node0:70000", "node0:port", "node0\n:29400"),
        *("node0,node1", "node0 29400", "node..0", "[::1", "node0:1:2", "env://"),
        *("wdcp://node0:7411/run", "tcp://me:hunter2@node0", 29400, None, ("node0", 29400)),
    ],
)
def test_other_addresses_are_refused_with_an_example(typed):
    with pytest.raises(wdcp.UsageError, match='such as "node0:7410"') as refusal:
        as_address(typed)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("group", "message"),
    [
        ((2, 0, "127.0.0.1"), "size must be a whole number from 1 up"),
        ((2, 2, "127.0.0.1"), "size 2 has no rank 2"),
        ((-1, 2, "127.0.0.1"), "rank must be a whole number"),
        (("0", "2", "127.0.0.1"), "rank must be a whole number from 0 up, not '0'"),
        ((0, 2), r"must be \(rank, size, address\)"),
        ([0, 1, 2], "address must be"),
    ],
)
def test_a_malformed_group_is_refused(group, message):
    with pytest.raises(wdcp.UsageError, match=message):
        as_group(group)


def test_an_address_alone_is_refused(tmp_path, address):
    with pytest.raises(wdcp.UsageError, match=r"\(rank, size, address\)"):
        wdcp.Checkpointer(tmp_path, {"it": 1}, group=address)


@pytest.mark.parametrize(
    ("host", "resolved", "interface"),
    [
        ("127.0.0.1", "127.0.0.1", "127.0.0.1"),
        ("localhost", "::1", "::1"),
        ("localhost.localdomain", "127.0.0.1", "127.0.0.1"),
        ("node0", "10.0.0.1", "10.0.0.1"),
        ("node0", "127.0.1.1", ""),
        ("node0.example.com", "127.0.1.1", ""),
    ],
)
def test_rank_0_listens_everywhere_only_if_its_own_name_means_loopback(host, resolved, interface):
    assert rendezvous.interface_for(host, resolved, "Node0") == interface
    assert rendezvous.interface_for(host, resolved, "localhost") == resolved


def test_several_ranks_need_torch_but_one_does_not(tmp_path, address):
    with mock.patch.dict(sys.modules, {"torch": None, "torch.distributed": None}):
        with pytest.raises(wdcp.UsageError, match="`torch` extra"):
            save_rank((0, 2, address), tmp_path)
        save_rank([np.int64(0), np.int64(1), address], tmp_path)

    assert steps(tmp_path) == [1]


def test_a_taken_port_is_named(tmp_path, port, address):
    with socket.create_server(("127.0.0.1", port)), pytest.raises(wdcp.UsageError) as refusal:
        save_rank((0, 2, address), tmp_path, timeout=0.1)

    assert f"cannot listen at {address}, because the port is in use" in str(refusal.value)


def test_an_address_of_another_machine_is_named(tmp_path, address):
    not_ours = OSError(errno.EADDRNOTAVAIL, "injected")
    with (
        mock.patch.object(socket, "create_server", side_effect=not_ours),
        pytest.raises(wdcp.UsageError, match=r"injected.*the machine that rank 0 runs on"),
    ):
        save_rank((0, 2, address), tmp_path, timeout=0.1)


def test_a_rank_0_that_never_starts_is_named(tmp_path, port, address):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", port))
        with pytest.raises(wdcp.UnavailableError) as failure:
            save_rank((1, 2, address), tmp_path, timeout=0.1)

    assert f"Could not reach rank 0 at {address} for 0.1 s" in str(failure.value)
    assert "refused" in str(failure.value)


def meet_a_silent_program(group, url):
    rendezvous._CONNECT_SECONDS = 0.5
    with pytest.raises(wdcp.UnavailableError, match=r"no answer.*other program has the port"):
        save_rank(group, url, timeout=0.1)


@pytest.mark.slow
def test_a_program_that_has_the_port_and_never_answers_does_not_hang_a_rank(
    tmp_path, port, address
):
    with socket.create_server(("127.0.0.1", port)):
        run_all(partial(meet_a_silent_program, (1, 2, address), tmp_path))


@no_warnings()
def use_several_checkpointers(group, folder):
    rank, size, address = group
    if rank == 0:
        wait_until((folder / "rank 1 is early").exists)
    elif rank == 1:
        touch_at_first_retry(folder / "rank 1 is early")
    else:
        wait_until((folder / "rank 0 is early").exists)
    with wdcp.Checkpointer(folder / "first", {"rank": rank}, group=group) as checkpoints:
        if rank == 0:
            (folder / "rank 0 is early").touch()
            sockets = psutil.Process().net_connections()
            assert [one.laddr.ip for one in sockets if one.status == "LISTEN"] == ["127.0.0.1"]
        checkpoints.save(1)
    for _ in range(3):
        save_rank((rank, size, f"tcp://{address}"), folder / "in turn")
    with wdcp.Checkpointer(folder / "outer", {"rank": rank}, group=group) as outer:
        with wdcp.Checkpointer(folder / "inner", {"rank": -rank}, group=group) as inner:
            for step in outer.steps(3):
                inner.save(step + 1)
        outer.save(4)
    assert not dist.is_initialized()


@pytest.mark.slow
def test_ranks_start_in_any_order_and_use_one_address_for_many_checkpointers(tmp_path, port):
    run_ranks(use_several_checkpointers, 3, f"localhost:{port}", tmp_path)

    names = "first", "in turn", "outer", "inner"
    assert [steps(tmp_path / name)[-1] for name in names] == [1, 3, 4, 3]
    assert [saved_ranks(tmp_path / name) for name in names] == [[0, 1, 2]] * 3 + [[0, -1, -2]]


def save_around_strays(group, folder):
    with wdcp.Checkpointer(folder / "run", {"rank": group[0]}, group=group) as checkpoints:
        checkpoints.resume()
        (folder / "joined").touch()
        wait_until((folder / "refused").exists)
        checkpoints.save(1)


def stray(address, folder):
    wait_until((folder / "joined").exists)
    try:
        for rank, size, message in [
            (0, 2, "only one process is given rank 0"),
            (1, 2, "Another process has already joined .* as rank 1"),
            (2, 3, "a size of 3, but another rank at .* was given 2"),
        ]:
            with pytest.raises(wdcp.UsageError, match=message):
                save_rank((rank, size, address), folder / "run", timeout=0.1)
        with socket.create_connection(as_address(address)) as health_check:
            health_check.sendall(b"GET / HTTP/1.1\r\n\r\n")
    finally:
        (folder / "refused").touch()


@pytest.mark.slow
def test_a_duplicate_rank_or_a_wrong_size_is_refused_and_the_job_goes_on(tmp_path, address):
    job = [partial(save_around_strays, (rank, 2, address), tmp_path) for rank in range(2)]
    run_all(*job, partial(stray, address, tmp_path))

    assert saved_ranks(tmp_path / "run") == [0, 1]


def miss_a_rank(group, url):
    with pytest.raises(wdcp.UnavailableError, match="No word from rank 1"):
        save_rank(group, url, timeout=0.5)


@pytest.mark.slow
def test_a_rank_that_never_starts_is_named(tmp_path, address):
    run_all(partial(miss_a_rank, (0, 2, address), tmp_path))


def linger(group, folder):
    save_rank(group, folder / "run")
    (folder / f"old {group[0]} has saved").touch()
    wait_until(lambda: len([*folder.glob("new * was refused")]) == 2)


def replace(group, folder):
    rendezvous._GRACE_SECONDS = 120  # The test does not depend on how fast a process exits.
    wait_until(lambda: len([*folder.glob("old * has saved")]) == 2)
    touch_at_first_retry(folder / f"new {group[0]} was refused")
    save_rank(group, folder / "run")


@pytest.mark.slow
def test_a_restart_waits_for_the_old_rank_0_to_give_up_the_port(tmp_path, address):
    lives = linger, replace
    run_all(*(partial(life, (rank, 2, address), tmp_path) for life in lives for rank in range(2)))

    assert steps(tmp_path / "run") == [1, 2]


def save_and_wait(checkpoints, step):
    checkpoints.save(step)
    checkpoints.wait()


def outlive_rank_0(group, url):
    with wdcp.Checkpointer(url / "run", {"own": torch.ones(9)}, group=group) as checkpoints:
        checkpoints.save(1).result()
        if group[0] == 0:
            wait_until((url / "saved").exists)
            os._exit(0)  # With this status, the other rank is left running.
        (url / "saved").touch()
        with pytest.raises(wdcp.UnavailableError, match="rank 0 or the launcher has died"):
            save_and_wait(checkpoints, 2)


@pytest.mark.slow
def test_the_others_are_told_when_rank_0_dies(tmp_path, address):
    run_ranks(outlive_rank_0, 2, address, tmp_path)

    assert steps(tmp_path / "run") == [1]


def training(seed=0):
    """A GPT with dropout, which is wide enough for the ranks to divide some of its weights."""
    return Training("fp32", width=192, layers=1, batch=1, seed=seed)


def data_parallel(rank, link, seed=0):
    """Training in which each rank draws its own batches, and `link` sums the gradients."""

    def all_reduce(weight):
        link.allreduce(weight.grad).wait()

    run = training(seed)
    for weight in run.trained:
        weight.register_post_accumulate_grad_hook(all_reduce)
    torch.manual_seed(100 * seed + rank)
    return run


def declared(run):
    return run.state | {"model": wdcp.Replicated(run.model)}


def leave_a_worker_behind(folder):
    """Fork a child that outlives this process, as a loader's worker does for a while."""
    if not os.fork():
        try:
            wait_until((folder / "over").exists)
        finally:
            os._exit(0)


def train(group, folder, options, life, fault):
    """Train up to step 12, unless `fault` names a rank, a step and a signal for it to get."""
    rank, size, _ = group
    # This stands in for MPI. It does not start torch.distributed.
    link = dist.ProcessGroupGloo(dist.FileStore(str(folder / f"link{life}"), size), rank, size)
    run, losses = data_parallel(rank, link, seed=life), {}
    with wdcp.Checkpointer(folder / "run", declared(run), group=group, **options) as checkpoints:
        assert checkpoints.resume() >= 3 * life - 1
        for step in checkpoints.steps(12):
            losses[step] = run.step()
            if fault and (rank, step) == fault[:2]:
                leave_a_worker_behind(folder)
                os.kill(os.getpid(), fault[2])
    unbroken = data_parallel(rank, link)
    assert losses.items() <= {step: unbroken.step() for step in range(12)}.items()
    assert_same(saved_form(run.state), saved_form(unbroken.state))
    link.barrier().wait()
    assert not dist.is_initialized()


@pytest.mark.slow
@pytest.mark.parametrize("staged", [False, True])
def test_a_killed_and_preempted_run_ends_equal_to_the_unbroken_one(tmp_path, address, staged):
    options = {"staging": tmp_path / "staging" if staged else None, "max_replay": 4}
    live = partial(run_ranks, train, 2, address, tmp_path, options)
    try:
        live(0, (0, 3, signal.SIGKILL), expected=[-signal.SIGKILL] * 2)
        live(1, (1, 6, signal.SIGKILL), expected=[-signal.SIGKILL] * 2)
        live(2, (1, 8, signal.SIGTERM), expected=[143, 143])
        assert steps(tmp_path / "run")[-1] in (9, 10)
        live(3, None)
    finally:
        (tmp_path / "over").touch()

    assert steps(tmp_path / "run")[-1] == 12
    assert not verified(tmp_path / "run").damaged


TABLE = np.arange(7 * 5, dtype=np.float32).reshape(7, 5)


def own_rows(table, rank, size):
    start, stop = (len(table) * edge // size for edge in (rank, rank + 1))
    return wdcp.Sharded(table[start:stop].copy(), table.shape, (start, 0))


def save_shared_state(group, url):
    run = training()
    run.step()
    state = declared(run) | {"table": own_rows(TABLE, *group[:2])}
    with wdcp.Checkpointer(url, state, group=group) as checkpoints:
        checkpoints.save(1)


def resume_shared_state(group, url):
    live, table = training(seed=1), own_rows(0 * TABLE, *group[:2])
    saved = training()
    saved.step()
    with (
        wdcp.Checkpointer(url, declared(live) | {"table": table}, group=group) as checkpoints,
        mock.patch.object(dist, "ProcessGroupGloo", wraps=dist.ProcessGroupGloo) as gloo,
        mock.patch("wdcp.training.restore.peers.logger") as fallback,
    ):
        assert checkpoints.resume() == 1
    assert gloo.called == (group[1] > 1)
    assert not fallback.warning.called
    assert_same(saved_form(live.state), saved_form(saved.state))
    assert_same(table.local, own_rows(TABLE, *group[:2]).local)


def stored_bytes(url):
    return sum(part.stat().st_size for part in (url / "parts").iterdir())


@pytest.mark.slow
def test_shared_tensors_are_stored_once_and_resume_on_any_number_of_ranks(tmp_path, address):
    for size in (1, 2):
        run_ranks(save_shared_state, size, address, tmp_path / str(size))

    assert stored_bytes(tmp_path / "2") < 1.05 * stored_bytes(tmp_path / "1")
    assert_same(wdcp.load(tmp_path / "2")["table"], TABLE)
    for size in (1, 3):
        run_ranks(resume_shared_state, size, address, tmp_path / "2")


FORK_AND_EXIT = """
import sys
group = rank, size, os.environ["RANK0_ADDRESS"]
if not os.fork():
    sys.exit()
os.wait()
with wdcp.Checkpointer("runs/after", {"it": 1}, group=group, timeout=60) as checkpoints:
    checkpoints.save(1)
"""


@pytest.mark.slow
def test_the_manuals_script_runs_and_a_childs_exit_does_not_stop_the_store(tmp_path, address):
    script, _ = snippets("docs/mpi.md", "python")
    environment = os.environ | {"PMI_SIZE": "2", "RANK0_ADDRESS": address}
    environment["PYTHONPATH"] += os.pathsep + str(ROOT)
    with ExitStack() as stack:
        ranks = []
        for rank in "01":
            command, variables = [sys.executable, "-c", script + FORK_AND_EXIT], {"PMI_RANK": rank}
            ranks.append(subprocess.Popen(command, cwd=tmp_path, env=environment | variables))
            stack.enter_context(ranks[-1])
            stack.callback(ranks[-1].kill)
        assert [one.wait(180) for one in ranks] == [0, 0]

    assert steps(tmp_path / "runs/mpi")[-1] == 20
    assert wdcp.load(tmp_path / "runs/mpi")["table"].shape == (2000, 64)
    assert steps(tmp_path / "runs/after") == [1]
