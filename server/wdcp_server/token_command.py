"""The `wdcp-token` command."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from wdcp import flags
from wdcp.errors import UsageError, WdcpError
from wdcp_server.auth.tokens import add_token

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command(context_settings=flags.CONTEXT_SETTINGS)
def make_token(
    name: Annotated[str, typer.Argument(metavar="NAME", help="Who it is for, as logs will say.")],
    tokens: Annotated[
        Path,
        typer.Option(
            metavar="FILE",
            parser=flags.path,
            envvar="WDCP_SERVER_TOKENS",
            help="The server's file.",
        ),
    ],
    prefix: Annotated[
        list[str] | None,
        typer.Option(metavar="RUNS", help="Such as team, for team/gpt. It can be repeated."),
    ] = None,
    all_runs: Annotated[bool, typer.Option("--all-runs", help="In place of --prefix.")] = False,
    write: Annotated[bool, typer.Option("--write", help="Otherwise it only reads.")] = False,
) -> None:
    """Make a token, add its hash to FILE, and print it. It cannot be shown again."""
    prefixes = [one.strip("/") for one in prefix or ()]
    if bool(prefixes) == all_runs or not all(prefixes):
        raise UsageError("Give either --prefix with the start of a run's name, or --all-runs.")
    if any("*" in one for one in prefixes):
        raise UsageError("--prefix takes no pattern: `team` covers every run under team/.")
    if any("://" in one for one in prefixes):
        raise UsageError("--prefix takes a run's name or its start, such as team, and not a URL.")
    if any("," in one for one in prefixes):
        print(
            "wdcp-token: A comma is part of the name. Repeat --prefix for several.", file=sys.stderr
        )
    if not (name and name.isprintable()):
        raise UsageError("A token's name must be plain text, such as vision-team.")
    print(add_token(tokens, name, prefixes or [""], write=write))


def main() -> None:
    try:
        app(prog_name="wdcp-token")
    except WdcpError as error:
        print(f"wdcp-token: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
