import os
import shutil
import uuid

import numpy as np
import pytest

import wdcp
from benchmarks.servers import Server
from tests.cli.helpers import printed, save_each
from tests.helpers import catalog
from tests.interchange.helpers import run
from tests.repository.runs import intercept
from wdcp.repository import discovery
from wdcp.repository.stores import open_store

STATE = {"weights": np.arange(100.0)}


def names(root):
    return [row["name"] for row in run("list", root)]


def test_a_root_lists_its_runs_under_urls_that_work(anywhere):
    for name, saves in {"gpt": 3, "team/é 1": 1, "team/é 1/inner": 2, "teams/b": 1}.items():
        save_each(f"{anywhere.url}/{name}", *[STATE] * saves)
    for foreign in ("notes.txt", "data/train.bin", "project/commits/log.txt"):
        open_store(anywhere.files).create(foreign, b"mine")

    listed = run("list", f"{anywhere.url}/")

    assert [(row["name"], row["step"], row["checkpoints"]) for row in listed] == [
        ("gpt", 3, 3),
        ("team/é 1", 1, 1),
        ("team/é 1/inner", 2, 2),
        ("teams/b", 1, 1),
    ]
    for one in listed:
        newest = run("list", one["url"])[-1]
        assert one["time"] == newest["time"]
        assert one["stored_bytes"] == sum(part.size for part in catalog(one["url"]).parts.values())
        assert (one["state_bytes"], one["problem"]) == (newest["state_bytes"], None)
    assert names(f"{anywhere.url}/team") == ["é 1", "é 1/inner"]
    assert "\n\n4 runs in " in printed("list", anywhere.url)


def test_any_fsspec_root_is_searched():
    root = f"memory://{uuid.uuid4().hex}"
    save_each(f"{root}/team/gpt", STATE)

    assert names(root) == ["team/gpt"]


def test_a_whole_server_lists_the_runs_that_it_can_serve(tmp_path):
    with Server(tmp_path) as server:
        root = f"wdcp://{server.address}"
        assert printed("list", root) == "0 runs in 0 bytes.\n"

        save_each(server.url("team/gpt"), STATE)
        for unreachable in ("50%", os.fsdecode(b"\xff")):
            shutil.copytree(tmp_path / "team/gpt", tmp_path / unreachable)
        for spelling in (root, f"{root}/"):
            assert [row["url"] for row in run("list", spelling)] == [server.url("team/gpt")]
        with pytest.raises(wdcp.NotARunError, match="no run at"):
            run("list", server.url("te"))


def test_damaged_runs_are_listed_with_the_others(on_disk):
    for name in ("good", "hurt", "lost"):
        save_each(f"{on_disk.url}/{name}", STATE, STATE)
    with open(f"{on_disk.files}/hurt/commits/000000000002.commit", "wb") as file:
        file.write(b"damage")
    shutil.rmtree(f"{on_disk.files}/lost/commits")

    good, hurt, lost = run("list", on_disk.url)

    assert (good["step"], hurt["step"], lost["step"]) == (2, 1, None)
    assert "000000000002.commit is damaged" in hurt["problem"]
    assert "folder is empty or gone" in lost["problem"]
    assert "unreadable" in printed("list", on_disk.url)


def test_links_are_followed_to_runs_and_never_in_circles(tmp_path, caplog):
    save_each(tmp_path / "elsewhere", STATE)
    (root := tmp_path / "root").mkdir()
    for name, target in {"linked": "../elsewhere", "up": "..", "loop": "loop", "gone": "x"}.items():
        (root / name).symlink_to(target)

    assert names(root) == ["linked"]
    assert not caplog.text


def test_the_search_of_a_large_tree_stops_and_says_so(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(discovery, "MOST_FOLDERS", 40)
    save_each(tmp_path / "run", STATE)
    for number in range(300):
        (tmp_path / f"data/{number}").mkdir(parents=True)
    looked_at = set()
    intercept(monkeypatch, lambda name, path, proceed: looked_at.add(path) or proceed())

    assert names(tmp_path) == ["run"]
    assert 40 < len(looked_at) < 80
    assert "name a folder nearer to them" in caplog.text


def test_runs_do_not_use_up_the_search_but_a_crowded_folder_does(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(discovery, "MOST_FOLDERS", 2)
    save_each(tmp_path / "0", STATE)
    for number in range(1, 40):
        shutil.copytree(tmp_path / "0", tmp_path / str(number))
    assert (len(names(tmp_path)), caplog.text) == (40, "")

    monkeypatch.setattr(discovery, "MOST_ENTRIES", 9)
    assert len(names(tmp_path)) == 10
    assert "1 folder could not be read, or held too much" in caplog.text


def test_a_folder_that_cannot_be_read_costs_only_a_warning(tmp_path, monkeypatch, caplog):
    for name in ("mine", "theirs"):
        save_each(tmp_path / name, STATE)

    def deny(name, path, proceed):
        if path == "theirs":
            raise PermissionError
        return proceed()

    intercept(monkeypatch, deny)
    assert names(tmp_path) == ["mine"]
    assert "1 folder could not be read" in caplog.text


def test_a_run_s_name_is_printed_as_text(tmp_path):
    save_each(tmp_path / "[bold]x\x1b[2J", STATE)

    assert "[bold]x\\x1b[2J" in printed("list", tmp_path)
