"""wdcp as a user gets it: from a wheel, outside the checkout."""

import json
import shlex
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.helpers import ABOUT_SLOWNESS, ROOT, snippets

pytestmark = pytest.mark.slow


def run(*command, cwd, no_warnings=False):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    if no_warnings:
        assert all(map(ABOUT_SLOWNESS.search, result.stderr.splitlines())), result.stderr
    return result.stdout


def dependencies(name, extra=""):
    """The installed distributions that this one declares, directly or not."""
    for needed in map(Requirement, metadata.requires(name) or ()):
        if not needed.marker or needed.marker.evaluate({"extra": extra}):
            yield needed.name
            for inner in needed.extras or [""]:
                yield from dependencies(needed.name, inner)


def install(folder, source, extra=""):
    """A new environment with wdcp and only its declared dependencies, linked to save downloads."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    for distribution in map(metadata.distribution, set(dependencies("wdcp", extra))):
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(distribution.locate_file(top))
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    run(*pip, "install", "--no-deps", source, cwd=folder)
    return folder / "bin"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT, cwd=folder)
    return next(folder.glob("wdcp-*.whl"))


def test_the_readme_and_the_example_run_from_a_wheel(wheel, tmp_path):
    programs = install(tmp_path / "env", wheel, "torch")
    (script,) = snippets("README.md", "python")

    script += snippets("docs/api.md", "python")[0]
    run(programs / "python", "-c", script, cwd=tmp_path, no_warnings=True)
    lines = "".join(snippets("README.md", "sh")).splitlines()
    commands = [words for line in lines if (words := shlex.split(line, comments=True))]
    # `install` has done the first, and the demo has a test of its own.
    for covered in (["pip", "install", ".[torch]"], ["wdcp", "demo"]):
        commands.remove(covered)
    for program, *arguments in commands:
        if program == "make":
            run("make", "--dry-run", *arguments, cwd=ROOT)
        else:
            run(programs / program, *arguments, cwd=tmp_path)
    example = run(programs / "python", ROOT / "examples/train.py", cwd=tmp_path, no_warnings=True)

    assert (tmp_path / "step95.pt").exists()
    assert "step 300" in example


def test_without_torch_the_server_list_and_verify_work(wheel, tmp_path):
    programs = install(tmp_path / "env", wheel)
    script = """
import importlib.util, sys, numpy, wdcp
assert not importlib.util.find_spec("torch")
with wdcp.Checkpointer(sys.argv[1], {"weights": numpy.ones(9)}) as checkpoints:
    checkpoints.save(3)
"""
    command = [programs / "wdcp-server", "--store", tmp_path / "store", "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = f"wdcp://{server.stdout.readline().split()[-1]}/run"
            run(programs / "python", "-c", script, url, cwd=tmp_path)
            listed = json.loads(run(programs / "wdcp", "list", url, "--json", cwd=tmp_path))
            verdict = run(programs / "wdcp", "verify", url, cwd=tmp_path)
        finally:
            server.terminate()

    assert [one["step"] for one in listed] == [3]
    assert verdict.startswith("Intact")
    assert server.returncode == 0
