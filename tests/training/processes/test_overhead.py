from pathlib import Path

import pytest

from benchmarks import overhead


def test_the_slowdown_is_the_median_of_each_turns_own_ratio():
    turns = [
        overhead.Turn(0.1, 0.11, 0.004, 0.020),
        overhead.Turn(0.2, 0.26, 0.005, 0.021),
        overhead.Turn(0.4, 0.48, 0.009, 0.030),
    ]

    row = overhead.table_row("here", turns)

    assert row == "| here | 200 | 20.0% (10.0% to 30.0%) | 5.0 | 21.0 |"


@pytest.mark.slow
def test_the_benchmark_measures_a_checkout_in_its_own_process():
    (turns,) = overhead.measure([Path(overhead.__file__).parents[1]], turns=1)

    assert len(turns) == 1
    assert min(turns[0]) > 0


def test_a_folder_that_is_not_a_checkout_is_refused(tmp_path, capsys):
    with pytest.raises(SystemExit):
        overhead.main([str(tmp_path)])

    assert f"{tmp_path} is not a checkout of wdcp" in capsys.readouterr().err
