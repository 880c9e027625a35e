import json
import os
import shutil
import socket

import pytest
import safetensors.torch
import torch

import wdcp
from tests.cli.helpers import printed
from tests.helpers import assert_same, catalog, cli, files, saved_form, steps, tiny

HOSTILE = "[bold]x[/]\x1b[2J"


@pytest.fixture(scope="module")
def trained(server):
    """Six steps through the server, with the state after each."""
    run, saved = tiny(), {}
    run.state["tied"] = run.model.head.weight
    with wdcp.Checkpointer(server.url("cli"), run.state, max_replay=3) as checkpoints:
        for step in checkpoints.steps(6):
            checkpoints.report(**{"loss": run.step(), HOSTILE: float("nan")})
            saved[step + 1] = saved_form(run.state)
    return saved


@pytest.fixture(params=["folder", "server"])
def url(request, trained, server, tmp_path):
    """A copy of that run, which a test may change."""
    shutil.copytree(f"{server.store}/cli", f"{server.store}/{tmp_path.name}")
    return (
        server.url(tmp_path.name)
        if request.param == "server"
        else f"{server.store}/{tmp_path.name}"
    )


@pytest.fixture
def copy(trained, server, folder):
    return shutil.copytree(f"{server.store}/cli", folder)


def as_json(*arguments):
    return json.loads(printed(*arguments, "--json"))


def test_list_gives_each_checkpoint_oldest_first(url):
    listed = as_json("list", url)

    assert [row["step"] for row in listed] == [1, 2, 3, 4, 5, 6]
    assert [row["replay"] for row in listed] == [0, 1, 2, 3, 0, 1]
    assert [row["kind"] for row in listed] == ["base", "delta", "delta", "delta", "base", "delta"]
    assert all(row["exact"] and row["stored_bytes"] < row["state_bytes"] for row in listed)
    assert listed[0]["metrics"][HOSTILE] is None


def test_list_prints_what_users_wrote_as_text(copy):
    table = cli("list", copy).stdout

    assert "[bold]x[/]\\x1b[2J=nan" in table
    assert "\x1b" not in table
    assert "\n\n6 checkpoints in " in table


def test_restore_writes_what_torch_and_safetensors_load(url, trained, tmp_path):
    printed("restore", url, "--step", 4, "-o", tmp_path / "4.pt")
    printed("restore", url, "-o", tmp_path / "6.safetensors")

    assert_same(torch.load(tmp_path / "4.pt"), trained[4])
    flat = safetensors.torch.load_file(tmp_path / "6.safetensors")
    model, optimizer = trained[6]["model"], trained[6]["optimizer"]["state"]
    expected = {f"model.{name}": tensor for name, tensor in model.items()}
    expected |= {
        f"optimizer.state.{n}.{k}": v for n, value in optimizer.items() for k, v in value.items()
    }
    assert_same(flat, expected | {"tied": model["head.weight"]})


def test_a_dry_run_prints_the_plan_and_writes_nothing(copy, tmp_path):
    before = files(tmp_path)
    plan = as_json("restore", copy, "--step", 3, "-o", tmp_path / "out.pt", "--dry-run")

    assert [file["kind"] for file in plan["files"]] == ["base", "delta", "delta"]
    assert all((copy / file["path"]).stat().st_size == file["bytes"] for file in plan["files"])
    assert "\n\nStep 3 is a base and 2 deltas" in printed("restore", copy, "--step", 3, "--dry-run")
    assert files(tmp_path) == before


def test_restore_overwrites_only_when_forced(copy, tmp_path):
    output = tmp_path / "out.safetensors"
    output.write_text("precious")

    assert "--force" in cli("restore", copy, "-o", output).stderr
    assert output.read_text() == "precious"
    cli("restore", copy, "-o", output, "--force", check=True)
    assert "tied" in safetensors.torch.load_file(output)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["restore", "run", "--step", "99", "-o", "out.pt"], "Step 99 has not been saved"),
        (["restore", "run", "-o", "out.zip"], ".pt or .safetensors"),
        (["restore", "run", "-o", "/dev/null/out.pt"], "Cannot write /dev/null/out.pt"),
        (["verify", "."], "wdcp list"),
        (["verify", "typo"], "no run at typo"),
        (["rollback", "run", "99"], "steps 1-6"),
        (["pin", "run", "99"], "steps 1-6"),
    ],
)
def test_a_mistake_gets_one_line_and_changes_nothing(copy, tmp_path, arguments, message):
    before = files(tmp_path)
    result = cli(*arguments, cwd=tmp_path)

    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert message in result.stderr
    assert files(tmp_path) == before


@pytest.mark.parametrize(("arguments", "missing"), [(["list"], "URL"), (["pin", "run"], "STEP")])
def test_a_missing_argument_is_named(copy, tmp_path, arguments, missing):
    result = cli(*arguments, cwd=tmp_path)

    assert result.returncode == 2
    assert f"Missing argument '{missing}'" in result.stderr


@pytest.mark.slow
def test_verify_tells_intact_from_damaged_from_unknown(copy, tmp_path):
    assert cli("verify", copy).returncode == 0
    path = f"parts/{catalog(copy).timeline[4].parts[0]}"
    with (copy / path).open("r+b") as file:
        file.write(b"damage")

    result = cli("verify", copy)
    assert result.returncode == 1
    assert f"{path} is damaged" in result.stdout
    assert "It costs steps 5-6.\nThe newest good step is 4." in result.stdout
    assert json.loads(cli("verify", copy, "--json").stdout)["good_steps"] == [1, 2, 3, 4]
    assert cli("restore", copy, "-o", tmp_path / "out.safetensors").returncode == 1
    assert os.listdir(tmp_path) == ["run"]
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        nowhere = f"wdcp://127.0.0.1:{unused.getsockname()[1]}/run"
        assert cli("verify", nowhere, "--timeout", 0.2).returncode == 2


def test_rollback_abandons_later_steps_but_leaves_them_reachable(url, trained, tmp_path):
    assert as_json("rollback", url, 4) == {"step": 4, "abandoned": [5, 6]}

    assert [row["step"] for row in as_json("list", url)] == [1, 2, 3, 4]
    last = as_json("list", url, "--all")[-1]
    assert (last["step"], last["abandoned"]) == (6, True)
    printed("restore", url, "--id", last["id"], "-o", tmp_path / "6.safetensors")
    assert_same(safetensors.torch.load_file(tmp_path / "6.safetensors")["tied"], trained[6]["tied"])


def test_a_pin_outlasts_the_window_until_it_is_released(url):
    printed("pin", url, 2)
    with wdcp.Checkpointer(url, {}, window=1, keep_older=0) as checkpoints:
        checkpoints.resume(skip=["model", "optimizer", "scheduler", "tied"])
        checkpoints.save(7)
    assert steps(url) == [2, 7]

    assert "has expired" in printed("unpin", url, 2)
    assert steps(url) == [7]


def test_gc_deletes_garbage_and_nothing_else(copy):
    garbage = "parts/0-0123456789abcdef-1-r0-a0.part"
    (copy / "parts/notes.txt").write_text("mine")
    kept = files(copy)
    (copy / garbage).write_text("half an upload")

    assert as_json("gc", copy, "--dry-run")["files"] == [garbage]
    assert garbage in files(copy)
    assert "Deleted 1 file" in printed("gc", copy)
    assert files(copy) == kept


def test_list_loads_neither_numba_nor_torch(copy):
    imports = cli("list", copy, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}).stderr

    loaded = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "msgspec" in loaded
    assert not loaded & {"numba", "torch", "grpc", "ml_dtypes"}


@pytest.mark.slow
def test_the_demo_measures_an_equal_run():
    result = as_json("demo", "--steps", 16)

    assert result["equal"]
    assert result["saves"] == 16
    assert result["resumed_at_step"] >= result["killed_after_step"] - 2
    assert result["stored_bytes"] * 2 < result["torch_save_bytes"]
