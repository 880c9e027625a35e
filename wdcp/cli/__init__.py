"""The `wdcp` command. Each subcommand imports slow modules only when it runs."""

import logging
import sys
from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated

import typer

from wdcp.cli import (
    copy,
    demo,
    diff,
    follow,
    importing,
    listing,
    manage,
    report,
    restore,
    show,
    verify,
)
from wdcp.cli.output import printable
from wdcp.errors import DamagedError, WdcpError
from wdcp.flags import CONTEXT_SETTINGS

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings=CONTEXT_SETTINGS,
)
_COMMANDS: dict[str, Callable[..., None]] = {
    "list": listing.list_checkpoints,
    "show": show.show,
    "diff": diff.diff,
    "report": report.report,
    "verify": verify.verify,
    "restore": restore.restore,
    "follow": follow.follow,
    "import": importing.import_checkpoint,
    "copy": copy.copy,
    "rollback": manage.rollback,
    "pin": manage.pin,
    "unpin": manage.unpin,
    "gc": manage.gc,
    "demo": demo.demo,
}
for name, command in _COMMANDS.items():
    app.command(name)(command)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"wdcp {version('wdcp')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version)
    ] = False,
) -> None:
    """Inspect, restore and manage wdcp runs."""


def main() -> None:
    logging.basicConfig(level=logging.WARNING, format="wdcp: %(message)s")
    try:
        app(prog_name="wdcp")
    except WdcpError as error:
        print(f"wdcp: {printable(str(error))}", file=sys.stderr)
        sys.exit(1 if isinstance(error, DamagedError) else 2)
