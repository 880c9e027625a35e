"""The `wdcp copy` command."""

from typing import Annotated

import typer

from wdcp.cli.describe import caveat
from wdcp.cli.options import DEFAULT_TIMEOUT, Best, ById, ByStep, Exact, Json, Timeout, Url, select
from wdcp.cli.output import print_json, progress_bar, say, size
from wdcp.repository.client import Run


def copy(
    url: Url,
    target: Annotated[str, typer.Argument(metavar="NEW_URL", help="The run to start.")],
    step: ByStep = None,
    checkpoint_id: ById = None,
    best: Best = False,
    exact: Exact = False,
    as_json: Json = False,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Start a new run, in any store, from one checkpoint of URL."""
    from wdcp.training.copy import copy_checkpoint

    wanted = select(step, checkpoint_id, best, exact)
    with (
        Run.open(url, timeout=timeout) as source,
        Run.open(target, timeout=timeout) as new,
        progress_bar("Copying") as progress,
    ):
        copied = copy_checkpoint(source, wanted, new, progress)
    if as_json:
        print_json(
            {"step": copied.step, "exact": copied.exact, "stored_bytes": copied.stored_bytes}
        )
    else:
        nbytes = size(copied.stored_bytes)
        say(f"Copied step {copied.step} to {new.name} ({nbytes}).{caveat(copied.tolerance)}")
