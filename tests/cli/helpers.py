"""Helpers for the tests of the commands."""

from typer.testing import CliRunner

import wdcp
from wdcp.cli import app


def printed(*arguments):
    """Run a command in this process and return its output. Its errors are raised."""
    result = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def save_each(url, *states, **options):
    """Save these states as steps 1, 2 and so on."""
    live = {}
    with wdcp.Checkpointer(url, live, **options) as checkpoints:
        for step, state in enumerate(states, 1):
            live.clear()
            live.update(state)
            checkpoints.save(step)


def by_name(result):
    return {row["name"]: row for row in result["tensors"]}
