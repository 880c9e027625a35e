"""Works out how many threads the codec uses: this process's share of the job's cores."""

import math
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from wdcp.errors import UsageError

# How torchrun, Open MPI, MPICH, MVAPICH and srun give the number of ranks on this machine. The
# first that is set counts, because srun or mpirun often starts torchrun.
_LOCAL_RANKS = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "MV2_COMM_WORLD_LOCAL_SIZE",
    "SLURM_STEP_TASKS_PER_NODE",
)


def default_threads() -> int:
    if setting := os.environ.get("WDCP_THREADS"):
        if not setting.isdecimal() or int(setting) < 1:
            raise UsageError(f"WDCP_THREADS must be a whole number from 1 up, not {setting!r}.")
        return int(setting)
    machine = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine
    return share(allowed, min([machine, *cgroup_limits(Path("/"))]), local_ranks(os.environ))


def share(allowed: int, job_cores: float, ranks: int) -> int:
    """Divide the job's cores among its ranks, but use no more than this rank may run on.

    The `allowed` cores are not divided, since a launcher that pins its ranks has done that.
    """
    return max(min(allowed, math.ceil(job_cores / ranks)), 1)


def local_ranks(environment: Mapping[str, str]) -> int:
    for name in _LOCAL_RANKS:
        # Slurm lists the machines, as in "8(x2),4". The first has the most ranks.
        if number := re.match(r"[1-9]\d*", environment.get(name, "")):
            return int(number[0])
    return 1


def cgroup_limits(root: Path) -> Iterator[float]:
    """Yield the CPU quotas and the sizes of the CPU sets that limit this process, in cores."""
    for group in _cgroups(root):
        for read in (_quota_v1, _quota_v2, _cpuset):
            # Most of these files are absent, or say that there is no limit.
            with suppress(OSError, ValueError):
                if (cores := read(group)) > 0:
                    yield cores


def _cgroups(root: Path) -> Iterator[Path]:
    """Yield the folders of this process's cgroups and their ancestors."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / folder


def _quota_v1(group: Path) -> float:
    quota, period = ((group / f"cpu.cfs_{name}_us").read_text() for name in ("quota", "period"))
    return int(quota) / int(period)


def _quota_v2(group: Path) -> float:
    quota, period = (group / "cpu.max").read_text().split()
    return int(quota) / int(period)


def _cpuset(group: Path) -> float:
    """Count the cores in a list such as "0-3,8"."""
    ranges = [part.split("-") for part in (group / "cpuset.cpus").read_text().split(",")]
    return sum(int(ends[-1]) - int(ends[0]) + 1 for ends in ranges)
