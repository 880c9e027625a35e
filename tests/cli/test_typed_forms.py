"""Flags, sizes, durations and file names as people type them."""

import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from typer.main import get_command
from typer.testing import CliRunner

import wdcp
from tests.cli.helpers import printed, save_each
from tests.helpers import steps
from tests.interchange.helpers import run
from wdcp.cli import app
from wdcp.repository.grpc.credentials import Credentials
from wdcp.repository.url import run_identity
from wdcp.sizes import parse_count, parse_duration, parse_size
from wdcp_server import main, token_command
from wdcp_server.auth.tokens import Tokens

FORMS = {
    parse_size: {"1e9": 10**9, " 8 GiB ": 8 << 30, ".5kb": 500, "1_000": 1000, "9 bytes": 9},
    parse_duration: {"30": 30, "30s": 30, "10 Min": 600, "1h30m": 5400, "1.5h": 5400, "5ms": 0.005},
    parse_count: {"007": 7, "5,000": 5000, "1.1k": 1100, "5e3": 5000, str(2**62 + 1): 2**62 + 1},
}


@pytest.mark.parametrize("parse", FORMS)
def test_numbers_are_read_as_people_write_them(parse):
    assert {text: parse("--flag", text) for text in FORMS[parse]} == FORMS[parse]


@pytest.mark.parametrize(
    ("parse", "text", "message"),
    [
        (parse_size, "1,5GB", "comma could be a decimal point"),
        (parse_duration, "1,5h", "comma could be a decimal point"),
        (parse_duration, "1h30", "such as 30s"),
        (parse_duration, "1 month", "such as 30s"),
        (parse_duration, "-5s", "such as 30s"),
        (parse_count, "5.000", "whole number"),
        (parse_count, "1.2345k", "whole number"),
    ],
)
def test_an_ambiguous_number_is_refused(parse, text, message):
    with pytest.raises(wdcp.UsageError, match=f"--flag takes.*{message}"):
        parse("--flag", text)


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_each("run", *({"w": torch.full((2,), step / 1)} for step in (1, 2)))


def test_the_name_of_an_output_chooses_its_format(saved, tmp_path):
    for name in ("a.ckpt", "pytorch_model.bin", "a.pth.tar", "B.PT", "new/deep/a.pt"):
        run("restore", "run", "-o", name)
        assert torch.load(name)["w"].tolist() == [2, 2]
    run("restore", "run", "-o", (tmp_path / "a b.weights").as_uri(), "--format", "pt")
    assert torch.load("a b.weights")["w"].tolist() == [2, 2]
    run("restore", "run", "-o", "a.sft")
    assert safetensors.torch.load_file("a.sft")["w"].tolist() == [2, 2]
    run("report", "run", "-o", f"file://{tmp_path}/pages/run.html")
    assert (tmp_path / "pages/run.html").is_file()

    (tmp_path / "folder.ckpt").mkdir()
    run("restore", "run", "-o", "folder.ckpt", "--format", "SafeTensors")
    assert (tmp_path / "folder.ckpt/model.safetensors").is_file()


def test_flags_take_their_usual_spellings(saved):
    for name, dtype in {
        "bf16": torch.bfloat16,
        "FP16": torch.half,
        "torch.half": torch.half,
    }.items():
        run("restore", "run", "-o", "a.pt", "--force", "--dtype", name, "--timeout", "1m")
        assert torch.load("a.pt")["w"].dtype == dtype
    assert run("restore", "run", "--step", "Latest", "--dry_run")["step"] == 2
    assert run("diff", "run", "1", "last")["b"]["step"] == 2
    assert run("pin", "run", "1e0")["step"] == 1
    with pytest.raises(wdcp.MissingStepError, match="keep_best"):
        run("show", "run", "--step", "best")

    refused = CliRunner().invoke(app, ["list", "run", "--timeout", "soon"])
    assert refused.exit_code == 2
    assert "takes a duration" in refused.output


def test_the_case_of_a_scheme_does_not_matter(server):
    url = f"WDCP://{server.address}/Run"
    save_each(url, {"w": np.ones(2)})

    assert steps(f"wdcp://{server.address}/Run") == [1]
    assert run_identity(url) == "wdcp:///Run"
    assert "Run" in [found["name"] for found in run("list", f"Wdcp://{server.address}")]


def test_the_servers_flags_take_their_usual_spellings(monkeypatch):
    monkeypatch.setenv("WDCP_SERVER_DRAIN_TIMEOUT", "1m30s")
    flags = ["--store", "x", "--log-level", "INFO", "--idle-timeout", "2m", "--max_runs", "10k"]
    given = get_command(main.app).make_context("wdcp-server", flags).params

    names = "log_level", "idle_timeout", "drain_timeout", "max_runs"
    assert [given[name] for name in names] == ["info", 120, 90, 10_000]


def test_a_token_works_from_a_file_that_notepad_saved(tmp_path, monkeypatch, capsys):
    tokens = tmp_path / "new/tokens"
    monkeypatch.setattr(
        sys, "argv", ["wdcp-token", "me", "--all_runs", "--tokens", tokens.as_uri()]
    )
    with pytest.raises(SystemExit, match="0"):
        token_command.main()
    (tmp_path / "token").write_text(capsys.readouterr().out, "utf-8-sig", newline="\r\n")
    monkeypatch.setenv("WDCP_TOKEN_FILE", str(tmp_path / "token"))

    token = Credentials.from_environment(tls=False).token_for("localhost:1")
    assert Tokens(tokens).authenticate(f"Bearer {token}").name == "me"


def test_pin_and_rollback_take_latest_and_best(folder):
    with wdcp.Checkpointer(folder, {}, keep_best=("loss", "min", 1)) as checkpoints:
        for step, loss in enumerate([3, 1, 2], 1):
            checkpoints.save(step, {"loss": loss})

    assert printed("pin", folder, "latest") == "Step 3 is pinned.\n"
    assert printed("rollback", folder, "best").startswith("Step 2 is now the newest.")
