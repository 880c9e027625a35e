import math
import re
import shlex
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

import wdcp
from tests.cli.helpers import printed, save_each
from tests.helpers import snippets, warnings_in
from tests.interchange.helpers import run
from tests.repository.runs import Trainer, train
from wdcp.cli.report import scales
from wdcp.cli.report.page import page
from wdcp.format.catalog import Catalog, Checkpoint, PartEntry
from wdcp.format.names import SaveId, part_name
from wdcp.repository.interface import Head

HOSTILE = "\"'></title></svg><script>alert(1)</script><img src=x>&amp;\x1b"


def parsed(text):
    """Strictly, so that a tag out of place is an error."""
    return ElementTree.fromstring(re.sub(r"<!doctype html>|<meta [^>]*>", "", text))


def reported(url, tmp_path):
    printed("report", url, "-o", tmp_path / "report.html", "--force")
    return parsed((tmp_path / "report.html").read_text())


def chart(tree, label):
    return next(value for value in tree.iter("svg") if value.get("aria-label") == label)


def bars(chart):
    found = (value for value in chart.iter("rect") if value.get("class") != "hover")
    return [(value.get("class"), float(value.get("height"))) for value in found]


def text(element):
    return "".join(element.itertext())


def test_the_page_draws_what_list_says(on_disk, tmp_path):
    with Trainer(on_disk.url, window=4, max_replay=3, keep_older=0) as trainer:
        for step, loss in enumerate([9, 8, 4, 2, math.nan, 3], 1):
            trainer.store(step, loss=loss)
    listed = run("list", on_disk.url)

    tree = reported(on_disk.url, tmp_path)

    sizes = chart(tree, "Bytes per save")
    full = 100 - float(sizes.find(".//polyline").get("points").rpartition(",")[2])
    assert bars(sizes) == [
        (row["kind"], pytest.approx(full * row["stored_bytes"] / row["state_bytes"], abs=0.05))
        for row in listed
    ]
    depths = [height for kind, height in bars(chart(tree, "Replay depth")) if kind == "delta"]
    assert depths == [66.67, 100, 33.33]
    assert [[text(link) for link in row][:-1] for row in tree.find(".//ol")] == [
        ["base", "", "3", "4"],
        ["5", "6"],
    ]
    loss = chart(tree, "loss")
    assert re.findall(r" (\S+?)h0", loss.find(".//path").get("d")) == ["0.0", "100.0", "50.0"]
    assert bars(loss) == [("unsound", 100)]
    assert "NaN or infinite at step 5" in text(tree)


def test_names_stay_text_and_the_page_asks_for_nothing(tmp_path):
    url = tmp_path / "<b onclick=x>\udcff"
    with Trainer(url) as trainer:
        trainer.store(1, **{HOSTILE: 1.0})

    tree = reported(url, tmp_path)

    assert tree.find(".//h3").text == HOSTILE.replace("\x1b", "\\x1b")
    assert tree.find(".//h1").text == "<b onclick=x>\\udcff"
    assert not {value.tag for value in tree.iter()} & {"script", "img", "b", "link", "a"}
    assert not any(re.search("^on|src|href", key) for value in tree.iter() for key in value.attrib)
    assert not re.search(r"url\(|@import", tree.find(".//style").text)


def test_a_rollback_and_a_damaged_commit_show(folder, tmp_path):
    train(folder, [1, 2, 3])
    wdcp.rollback(folder, 2)
    assert [value.text for value in reported(folder, tmp_path).iter("s")] == ["3"]

    max((folder / "commits").iterdir()).write_text("damage")
    assert "Newer steps may be missing" in text(reported(folder, tmp_path))


def test_thousands_of_checkpoints_make_a_small_page_that_keeps_each_spike():
    parts, checkpoints, parent = {}, [], None
    for step in range(3000):
        name = part_name(SaveId(0, "a" * 16, step), 0, 0)
        parts[name], parent = PartEntry(99, bytes(16), 400, parent if step % 17 else None), name
        metrics = {"loss": {1234: 50.0, 2345: math.inf}.get(step, 1.0), f"once{step}": 0.0}
        checkpoints.append(Checkpoint(step + 1, step, 0, (name,), metrics))
    head = Head(Catalog(3000, checkpoints=tuple(checkpoints), parts=parts))

    written = page("sftp://me:secret@store/run", head, 0)

    assert len(written) < 1_500_000
    assert "secret" not in written
    loss = chart(parsed(written), "loss")
    heights = re.findall(
        r",(\S+)", " ".join(value.get("points") for value in loss.iter("polyline"))
    )
    assert (heights.count("16.67"), set(heights)) == (1, {"16.67", "98.33"})
    assert bars(loss) == [("unsound", 100)]
    assert "These are the newest 500 of 3,000." in written


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), max_size=3))
def test_an_axis_holds_any_numbers_in_order(values):
    scale = scales.fitting(values)

    places = [scale(value) for value in sorted([*values, *scale.ticks])]
    assert places == sorted(places, reverse=True)
    assert all(0 <= value <= 100 for value in places)
    assert len(set(scale.ticks.values())) == len(scale.ticks) <= 7


def test_the_report_overwrites_only_when_forced(folder, tmp_path):
    save_each(folder, {})
    (output := tmp_path / "report.html").write_text("precious")

    with pytest.raises(wdcp.UsageError, match="--force"):
        run("report", folder, "-o", output)
    assert output.read_text() == "precious"
    assert run("report", folder, "-o", output, "--force")["bytes"] == output.stat().st_size


def test_the_manual_s_commands_give_what_it_shows(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    (script,) = snippets("docs/inspecting.md", "python")
    exec(script, {})

    lines = "".join(snippets("docs/inspecting.md", "sh")).splitlines()
    output = "".join(printed(*shlex.split(line)[1:]) for line in lines)

    (shown,) = snippets("docs/inspecting.md", "text")
    for line in shown.splitlines():
        assert line.split() in [line.split() for line in output.splitlines()]
    assert (tmp_path / "report.html").exists()
    # One of the page's runs diverges on purpose.
    assert [one for one in warnings_in(caplog.records) if "has NaN" not in one] == []
