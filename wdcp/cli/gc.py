from typing import Annotated

import typer

from wdcp.cli.options import DEFAULT_TIMEOUT, Json, Timeout, Url
from wdcp.cli.output import count, print_json, say
from wdcp.repository.client import Run


def gc(
    url: Url,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only name the files.")] = False,
    as_json: Json = False,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Delete what crashes have left behind. It is safe while the run is training."""
    with Run.open(url, timeout=timeout) as run:
        paths = run.sweep(dry_run=dry_run)
    if as_json:
        print_json({"dry_run": dry_run, "files": paths})
        return
    for path in paths:
        say(path)
    verb = "Would delete" if dry_run else "Deleted"
    say(f"{verb} {count(len(paths), 'file')}." if paths else "Nothing to delete.")
