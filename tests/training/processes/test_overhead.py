from functools import partial

import pytest

from benchmarks import overhead
from benchmarks.compare import savers, training_cost
from benchmarks.workloads import Training


def turn(plain, saved):
    return overhead.Turn(
        plain, saved, blocked=(saved - plain) / 2, stall=0.004, background_cpu=0.02
    )


def test_a_drift_in_speed_does_not_widen_the_interval():
    turns = [turn(seconds, 1.2 * seconds) for seconds in (0.1, 0.2, 0.4)]

    row = overhead.table_row("x", turns)

    assert row == "| x | 20.0% (20.0% to 20.0%) | 10.0% (10.0% to 10.0%) | 4.0 | 20.0 |"


def test_rare_slow_saves_count_and_more_turns_narrow_the_interval():
    turns = [turn(0.1, 0.1)] * 9 + [turn(0.1, 0.2)]

    few, many = (overhead.estimate(turns * n, overhead.slowdown) for n in (2, 20))

    assert [few[0], many[0]] == pytest.approx([0.1, 0.1])
    assert few[1] < many[1] < 0.1 < many[2] < few[2]


@pytest.mark.slow
def test_the_benchmark_measures_every_saver(capsys):
    overhead.main(["--width", "16", "--layers", "1", "--turns", "2"])

    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[4:]]
    stalls = {row[0].removeprefix("| "): float(row[3]) for row in rows}
    assert stalls.keys() == set(overhead.SAVERS)
    assert all(stall > 0 for name, stall in stalls.items() if name != overhead.CONTROL)


@pytest.mark.slow
def test_another_checkout_runs_its_own_wdcp(tmp_path):
    (tmp_path / "wdcp").mkdir()
    (tmp_path / "wdcp/__init__.py").write_text("raise SystemExit(7)")

    with pytest.raises(RuntimeError, match="exited with status 7"):
        overhead.measure(overhead.Size(16, 1), [], [tmp_path], turns=1)


def test_a_folder_that_is_not_a_checkout_is_refused(tmp_path, capsys):
    with pytest.raises(SystemExit):
        overhead.main([str(tmp_path)])

    assert f"{tmp_path} is not a checkout of wdcp" in capsys.readouterr().err


def test_the_stall_benchmark_leaves_a_peer_only_its_newest_checkpoint(tmp_path):
    job = Training("fp32", width=16, layers=1)
    makers = {"peer": partial(savers.TorchSave, job.state, tmp_path / "peer")}

    _, costs = training_cost.measure(job, makers, rounds=1)

    assert costs["peer"]["stall"] > 0
    assert [path.name for path in tmp_path.iterdir()] == ["peer"]
