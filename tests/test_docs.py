"""The manual's links lead somewhere, its commands exist, and its snippets are run."""

import ast
import re

import pytest
from typer.main import get_command

from tests.helpers import ROOT, catalog, no_warnings, snippets
from wdcp.cli import app

PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]


def calls_of_snippets(source):
    """The page and language of each call to `snippets`. Comments and strings do not count."""
    return {
        tuple(getattr(argument, "value", None) for argument in node.args)
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "snippets"
    }


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings}


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_somewhere(page):
    path = ROOT / page
    prose = re.sub(r"```.*?```", "", path.read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        target = path.parent / file if file else path
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


@pytest.mark.parametrize("page", PAGES)
def test_every_command_and_flag_that_is_named_exists(page):
    commands = get_command(app).commands
    for name, rest in re.findall(r"`wdcp ([a-z]+)([^`]*)`", (ROOT / page).read_text()):
        flags = {flag for one in commands[name].params for flag in one.opts}
        assert set(re.findall(r"(?<![\w-])--?[a-z-]+", rest)) <= flags


@pytest.mark.parametrize("language", ["python", "sh"])
def test_some_test_reads_the_snippets_of_every_page(language):
    sources = [path.read_text() for path in ROOT.glob("tests/**/*.py")]
    read = {call for one in sources if "snippets" in one for call in calls_of_snippets(one)}

    assert [one for one in PAGES if snippets(one, language) and (one, language) not in read] == []


def test_a_comment_or_a_string_does_not_count_as_reading_snippets():
    source = """
# snippets("comment.md", "sh")
'snippets("string.md", "sh")'
exec(*snippets("call.md", "python"))
"""
    assert calls_of_snippets(source) == {("call.md", "python")}


@no_warnings()
def test_the_snippet_on_tolerance_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(*snippets("docs/tolerance.md", "python"), {})

    assert [one.exact for one in catalog("runs/sparse").timeline] == [True, False, False, True]
