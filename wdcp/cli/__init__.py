"""The `wdcp` command. Commands import what is slow to load only when they run."""

import logging
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from wdcp.cli import demo, gc, listing, pin, restore, rollback, verify
from wdcp.cli.output import printable
from wdcp.errors import DamagedError, WdcpError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command("list")(listing.list_checkpoints)
for command in (restore.restore, verify.verify, rollback.rollback, pin.pin, pin.unpin, gc.gc):
    app.command()(command)
app.command()(demo.demo)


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
    """Look into, restore and look after wdcp runs."""


def main() -> None:
    logging.basicConfig(level=logging.WARNING, format="wdcp: %(message)s")
    try:
        app(prog_name="wdcp")
    except WdcpError as error:
        print(f"wdcp: {printable(str(error))}", file=sys.stderr)
        sys.exit(1 if isinstance(error, DamagedError) else 2)
