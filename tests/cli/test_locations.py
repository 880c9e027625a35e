"""Locations as people type them, and the errors for those that are mistakes."""

import json
import os
import re
import shlex
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import wdcp
from tests.cli.helpers import printed, save_each
from tests.helpers import files, steps
from tests.interchange.helpers import run
from wdcp.cli import app
from wdcp.repository.url import run_identity

STATE = {"weights": np.arange(4.0)}
NAME = "mes modèles/été 1"
COMMANDS = [
    "list URL",
    "show URL",
    "diff URL 1 2",
    "report URL -o ~/out.html --force",
    "verify URL",
    "restore URL -o ~/out.safetensors --force",
    "copy URL ~/copied",
    "pin URL 1",
    "unpin URL 1",
    "rollback URL 2",
    "gc URL",
]
# This waits for a run to begin and to end, where the others return.
FOLLOW = "follow URL -o ~/live"


def command(line, url):
    return run(*(url if word == "URL" else word for word in line.split()))


def uses(url):
    """Each way to give a location where a run is wanted."""

    def resume():
        with wdcp.Checkpointer(url, {}) as checkpoints:
            checkpoints.resume()

    yield from (resume, lambda: wdcp.load(url), lambda: wdcp.rollback(url, 1))
    for line in [*COMMANDS[1:], FOLLOW, "import weights.pt URL", "copy runs/gpt URL"]:
        yield lambda line=line: command(line, url)


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    save_each("runs/gpt", STATE, STATE)
    torch.save({"weight": torch.ones(2)}, "weights.pt")
    return tmp_path


def test_every_command_that_takes_a_run_is_tried_here():
    names = {one.name for one in app.registered_commands}

    assert names == {line.split()[0] for line in [*COMMANDS, FOLLOW]} | {"import", "demo"}


SPELLINGS = {
    "relative": lambda home: NAME,
    "dots": lambda home: f"./runs/../{NAME}",
    "home": lambda home: f"~/{NAME}",
    "slash": lambda home: f"{home}/{NAME}/",
    "file": lambda home: f"file://{home}/{NAME}",
    "escaped": lambda home: (home / NAME).as_uri() + "/",
    "localhost": lambda home: f"file://localhost{home}/{NAME}",
    "path": lambda home: Path("~", NAME),
    "path_of_url": lambda home: Path(f"file://{home}/{NAME}"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_of_a_folder_is_the_same_run(home, spelling):
    url = SPELLINGS[spelling](home)
    save_each(url, STATE, STATE, STATE)

    assert steps(home / NAME) == [1, 2, 3]
    assert run_identity(os.fspath(url)) == str(home / NAME)
    assert list(wdcp.load(url)) == ["weights"]
    for line in COMMANDS:
        command(line, url)
    assert steps(home / NAME) == [1, 2]
    (found,) = run("list", os.path.dirname(os.fspath(url).rstrip("/")))
    assert steps(found["url"]) == [1, 2]
    assert set(os.listdir()) == {
        *("runs", "weights.pt", "mes modèles", "copied", "out.html", "out.safetensors")
    }


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_of_a_folder_can_be_followed(home, spelling):
    with wdcp.Checkpointer(home / NAME, STATE) as checkpoints:
        list(checkpoints.steps(1))

    assert json.loads(printed("follow", SPELLINGS[spelling](home), "-o", "live"))["step"] == 1


def test_spaces_accents_and_a_slash_work_in_every_store(anywhere):
    save_each(f"{anywhere.url}/{NAME}/", STATE)

    assert steps(f"{anywhere.files}/{NAME}") == steps(f"{anywhere.url}/{NAME}") == [1]


@pytest.mark.parametrize(
    ("url", "advice"),
    [
        ("localhost:7411/gpt", "write wdcp://localhost:7411/gpt"),
        ("[::1]:7411/gpt", "write wdcp://[::1]:7411/gpt"),
        ("localhost:7411,localhost:7412/gpt", "write wdcp://localhost:7411,localhost:7412/gpt"),
        ("http://SERVER/gpt", "write wdcp://SERVER/gpt"),
        ("grpc://SERVER/gpt", "write wdcp://SERVER/gpt"),
        ("WDCP:/SERVER/gpt", "Did you mean wdcp://SERVER/gpt?"),
        ("wdcp//SERVER/gpt", "Did you mean wdcp://SERVER/gpt?"),
        ("wdcp:SERVER/gpt", "Did you mean wdcp://SERVER/gpt?"),
        ("wdcp://", "names nothing"),
        ("trainer-3:7411/gpt", "write wdcp://trainer-3:7411/gpt"),
        ("127.0.0.1:9000/gpt", "write wdcp://127.0.0.1:9000/gpt"),
        ("weights.pt", "`wdcp import weights.pt weights`"),
        ("runs/gpt/parts", "Did you mean runs/gpt?"),
        ("runs/gpt/wdcp-run", "Did you mean runs/gpt?"),
        ("runs/gpt/commits/000000000002.commit", "Did you mean runs/gpt?"),
    ],
)
def test_a_certain_mistake_says_what_to_type_and_changes_nothing(home, server, url, advice):
    url, advice = (one.replace("SERVER", server.address) for one in (url, advice))
    before = files(home)

    for use in (*uses(url), lambda: run("list", url)):
        with pytest.raises(wdcp.WdcpError, match=re.escape(advice)):
            use()
    assert files(home) == before


@pytest.mark.parametrize(
    ("url", "hint"),
    [
        ("runs/gpt\n", "Did you mean runs/gpt?"),
        ("'runs/gpt'", "Did you mean runs/gpt?"),
        ("~runs/gpt", "Did you mean ~/runs/gpt?"),
        ("$HOME/runs/gpt", "Write out its value"),
        ("trainer-3:9000/gpt", "write wdcp://trainer-3:9000/gpt"),
        ("memory://a/last.safetensors", "a run is a folder, such as memory://a/last."),
    ],
)
def test_reading_a_missing_run_hints_at_the_likely_mistake(home, url, hint):
    before = files(home)

    for use in (wdcp.load, *(partial(command, line) for line in COMMANDS)):
        with pytest.raises(wdcp.NotARunError, match=re.escape(hint)):
            use(url)
    assert files(home) == before


def test_a_root_names_a_run_and_the_command_that_lists_them(home, anywhere):
    save_each(f"{anywhere.url}/team/gpt", STATE)

    for use in uses(anywhere.url):
        with pytest.raises(wdcp.NotARunError) as error:
            use()
        assert f"such as {anywhere.url}/team/gpt; `wdcp list {anywhere.url}`" in str(error.value)


def test_a_bare_server_says_to_name_a_run(home, server):
    root = f"wdcp://{server.address}"

    for use in uses(root):
        with pytest.raises(wdcp.UsageError, match=f"like {root}/my-run. `wdcp list {root}`"):
            use()


@pytest.mark.parametrize("mistake", ["weights.pt", "runs/gtp", "~"])
def test_the_suggested_command_works(home, mistake):
    with pytest.raises(wdcp.WdcpError) as error:
        wdcp.load(mistake)

    assert run(*shlex.split(re.search("`wdcp (.*?)`", str(error.value))[1]))


def test_another_tool_s_folder_is_sent_to_import(home):
    (home / "checkpoint-500").mkdir()
    (home / "weights.pt").rename("checkpoint-500/optimizer.pt")

    with pytest.raises(wdcp.NotARunError, match=r"optimizer\.pt.*wdcp import"):
        run("list", "checkpoint-500")


@pytest.mark.parametrize(
    "url", ["2026-12-25T16:30", "seed:1234/a", "a@12:30", "last.ckpt", "./$x", "runs/parts"]
)
def test_a_name_that_only_looks_wrong_is_accepted(home, url):
    save_each(url, STATE)

    assert steps(url) == steps(home / url) == [1]
