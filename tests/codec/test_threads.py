"""How many threads the codec uses, and how work is spread over them."""

import os

import pytest

from wdcp.codec import cores
from wdcp.codec.workers import Workers, batches
from wdcp.format.part import Piece


@pytest.mark.parametrize(
    ("allowed", "job_cores", "ranks", "threads"),
    [
        pytest.param(96, 96, 1, 96, id="alone"),
        pytest.param(96, 96, 8, 12, id="shared"),
        pytest.param(12, 96, 8, 12, id="each rank pinned"),
        pytest.param(48, 96, 8, 12, id="pinned to a socket"),
        pytest.param(96, 2.5, 1, 3, id="quota"),
        pytest.param(2, 2, 8, 1, id="more ranks than cores"),
    ],
)
def test_ranks_share_the_cores(allowed, job_cores, ranks, threads):
    assert cores.share(allowed, job_cores, ranks) == threads


@pytest.mark.parametrize(
    ("environment", "ranks"),
    [
        ({}, 1),
        ({"LOCAL_WORLD_SIZE": "8", "SLURM_STEP_TASKS_PER_NODE": "1(x4)"}, 8),
        ({"SLURM_STEP_TASKS_PER_NODE": "8(x2),4"}, 8),
        ({"LOCAL_WORLD_SIZE": "0", "OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, 4),
        ({"MPI_LOCALNRANKS": "many"}, 1),
    ],
)
def test_the_launcher_gives_the_number_of_local_ranks(environment, ranks):
    assert cores.local_ranks(environment) == ranks


CGROUP_V2 = {
    "job/step/cpu.max": "max 100000\n",
    "job/step/cpuset.cpus": "\n",
    "job/cpu.max": "250000 100000\n",
    "job/cpuset.cpus": "0-3,8\n",
}
CGROUP_V1 = {
    "cpu,cpuacct/job/cpu.cfs_quota_us": "-1\n",
    "cpu,cpuacct/job/cpu.cfs_period_us": "100000\n",
    "cpu,cpuacct/cpu.cfs_quota_us": "400000\n",
    "cpu,cpuacct/cpu.cfs_period_us": "100000\n",
    "cpuset/cpuset.cpus": "0-15\n",
}


@pytest.mark.parametrize(
    ("membership", "files", "limits"),
    [
        ("0::/job/step\n", CGROUP_V2, [2.5, 5]),
        ("3:cpu,cpuacct:/job\n2:cpuset:/hidden/by/the/container\n", CGROUP_V1, [4, 16]),
        (None, {}, []),
    ],
)
def test_limits_come_from_the_cgroups_and_their_ancestors(tmp_path, membership, files, limits):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        if text:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    assert list(cores.cgroup_limits(tmp_path)) == limits


def test_a_large_machine_is_shared_unless_the_threads_are_set(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(128), raising=False)
    monkeypatch.setattr(cores, "cgroup_limits", lambda _: [64])
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    monkeypatch.delenv("WDCP_THREADS", raising=False)
    assert cores.default_threads() == 16

    monkeypatch.setenv("WDCP_THREADS", "3")
    assert cores.default_threads() == 3


@pytest.mark.parametrize(("threads", "tasks"), [(1, 1), (4, 4), (64, 6)])
def test_a_small_state_is_spread_over_the_threads(threads, tasks):
    bundles = [(Piece(f"weight{n}", "float32", (1 << 16,)),) for n in range(24)]

    found = list(batches(bundles, 1 << 18, threads))

    assert len(found) == tasks
    assert [span.pieces for batch in found for span in batch] == bundles


def test_many_threads_run_only_a_few_tasks_ahead():
    items = iter(range(1000))
    with Workers(32) as workers:
        next(workers.map(str, items))

    assert 32 < next(items) < 48
