import sys

import pytest

from benchmarks.load.__main__ import main


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
@pytest.mark.slow
def test_the_load_benchmark_runs_with_no_error(tmp_path, capsys):
    status = main(["--trainers=4", "--megabytes=0.5", "--steps=7", f"--folder={tmp_path}"])

    printed = capsys.readouterr().out
    assert status == 0, printed
    assert "runs verified: 4 of 4" in printed
    assert "wdcp over the slower of the two" in printed
