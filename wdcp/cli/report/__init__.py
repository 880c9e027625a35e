"""The `wdcp report` command."""

import time
from pathlib import Path
from typing import Annotated

import typer

from wdcp import flags
from wdcp.cli.atomic import atomic_file
from wdcp.cli.options import DEFAULT_TIMEOUT, Json, Timeout, Url
from wdcp.cli.output import count, print_json, say, size
from wdcp.cli.report.page import page
from wdcp.repository.client import Run
from wdcp.training.runs import read_head


def report(
    url: Url,
    output: Annotated[
        Path,
        typer.Option(
            "--output", "-o", metavar="OUT", parser=flags.path, help="The HTML file to write."
        ),
    ] = Path("report.html"),
    force: Annotated[bool, typer.Option("--force", help="Overwrite OUT.")] = False,
    as_json: Json = False,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Write one web page with a run's chains, sizes and metrics."""
    with Run.open(url, timeout=timeout) as run:
        head = read_head(run)
    with atomic_file(output, force) as path:
        written = path.write_bytes(page(run.name, head, time.time()).encode())
    checkpoints = len(head.catalog.timeline)
    if as_json:
        print_json({"output": str(output), "bytes": written, "checkpoints": checkpoints})
    else:
        say(f"Wrote {output} ({size(written)}), on {count(checkpoints, 'checkpoint')}.")
