"""The manual's links lead somewhere, its commands exist, and its snippets are run."""

import re

import pytest
from typer.main import get_command

from tests.helpers import ROOT, catalog, snippets
from wdcp.cli import app

PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]
TESTS = "".join(path.read_text() for path in ROOT.glob("tests/**/*.py"))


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
    unread = [
        page
        for page in PAGES
        if snippets(page, language) and f'snippets("{page}", "{language}")' not in TESTS
    ]
    assert unread == []


def test_the_snippet_on_tolerance_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(*snippets("docs/tolerance.md", "python"), {})

    assert [one.exact for one in catalog("runs/sparse").timeline] == [True, False, False, True]
