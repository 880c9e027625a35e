import subprocess
import sys

import pytest

from tests.helpers import ROOT


@pytest.mark.slow
def test_a_short_campaign_of_kills_loses_nothing():
    command = [sys.executable, "-m", "benchmarks.crashes", "--kills", "16", "--seed", "1"]
    report = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True)
    lines = [line.split(maxsplit=1) for line in report.stdout.splitlines()[:-1]]
    counts = {what: int(count) for count, what in lines}

    assert counts["runs that ended equal to the unbroken one, without garbage"] == 4
    assert counts["kills of a trainer on a folder"] == 4
    assert counts["kills of a trainer on a folder, with staging"] == 4
    assert counts["kills of a trainer through a server"] > 0
    assert counts["kills of a server"] > 0
    assert counts["kills of a server, with staging"] > 0
    assert counts["kills that also lost the staging folder"] > 0
    assert counts["kills after which a stale staging folder came back"] > 0
    assert counts["kills followed by a rollback"] > 0
    assert counts["steps lost to one kill, at most, if the run's folders were left alone"] <= 2
    assert counts["kills that left a half-done save"] > 0
