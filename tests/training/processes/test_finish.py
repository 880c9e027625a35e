"""The benchmarks of the time to finish a job, and of staging, at sizes too small to time."""

import importlib.util
import subprocess
import sys

import pytest

from benchmarks.finish import lives, plan
from benchmarks.finish.lives import Mark
from tests import s3_server
from tests.helpers import ROOT


def run_tiny(module, *flags):
    """Run a benchmark, and return the cells of its table by the name of each row."""
    if not s3_server.PROGRAM.exists():
        pytest.skip("no S3 server: `make test-all` installs one with micromamba, mamba or conda")
    command = [sys.executable, "-m", module, "--width", "16", "--layers", "1", *flags]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    rows = [line[2:-2].split(" | ") for line in result.stdout.splitlines() if line.startswith("|")]
    return {name: cells for name, *cells in rows[2:]}


def test_a_seed_fixes_the_kills_and_they_do_not_overlap():
    kills = plan.draw_kills(40, count=10, machines=3, step_seconds=0.1, seed=1)

    assert kills == plan.draw_kills(40, 10, 3, 0.1, seed=1) != plan.draw_kills(40, 10, 3, 0.1, 2)
    assert sum(kill.loses_machine for kill in kills) == 3
    ends = [kill.step for kill in kills[1:]] + [40]
    assert all(kill.step + plan.KILL_MARGIN < end for kill, end in zip(kills, ends, strict=True))


@pytest.mark.parametrize(
    ("costs", "interval"),
    [
        pytest.param([(2, 2)], 20, id="Young's sqrt(2 * 2 * 100) for a blocking saver"),
        pytest.param([(0.01, 12.01)], 12, id="a background saver goes as fast as its uploads"),
        pytest.param([(0.01, 1), (0.01, 12.01)], 1, id="deltas that keep up"),
        pytest.param([(0.01, 3), (0.01, 12.01)], 12, id="deltas that do not"),
    ],
)
def test_the_best_interval(costs, interval):
    costs = [plan.SaveCost(*cost) for cost in costs]

    assert plan.best_interval(costs, steps=1000, step_seconds=1, kills=10) == interval


def test_uploads_from_memory_are_rarer_when_few_kills_lose_the_machine():
    few, most = (plan.draw_kills(100, 5, machines, 1, seed=0) for machines in (1, 4))

    assert plan.best_upload_interval(10, few) == 20
    assert plan.best_upload_interval(10, most) == 10


def test_only_the_last_try_of_a_step_is_useful():
    start = [(0, lives.RESTART), (1, lives.RESTORE)]
    first = [(3, lives.USEFUL, 0), (7, lives.STALL), (15, lives.USEFUL, 1)]
    second = [
        (31, lives.RESTART),
        (63, lives.RESTORE),
        (127, lives.USEFUL, 1),
        (255, lives.RESTART),
    ]

    seconds, redone = lives.account([Mark(*one) for one in start + first + second])

    assert seconds == dict(zip(lives.PHASES, (4 + 128, 16, 8, 2 + 64, 1 + 32), strict=True))
    assert redone == 1


@pytest.mark.extra
@pytest.mark.timeout(600)
def test_every_tool_finishes_the_killed_job_with_the_unbroken_state():
    tools = ["wdcp-staging", "wdcp", "torch.save", "async_save"]
    # Only those who run the benchmark install DLRover.
    tools += ["dlrover"] if importlib.util.find_spec("dlrover") else []
    job = "--steps", "40", "--kills", "2", "--machines", "1", "--round-trip", "0"

    rows = run_tiny("benchmarks.finish", *job, "--tools", *tools)

    assert list(rows) == ["no saves, no kills", *tools]
    assert sum(int(cells[-1]) for cells in rows.values()) > 0


@pytest.mark.extra
@pytest.mark.timeout(600)
def test_the_staging_benchmark_trains_on_while_the_link_is_down():
    rows = run_tiny("benchmarks.staging", "--steps", "5", "--share", "1")

    assert len(rows) == 4
    assert [cells[-1] for name, cells in rows.items() if "down" in name] == ["5"]
