"""The `wdcp copy` command."""

from typing import Annotated

import typer

from wdcp.cli.describe import caveat
from wdcp.cli.options import DEFAULT_TIMEOUT, Best, ById, ByStep, Exact, Json, Timeout, Url, select
from wdcp.cli.output import print_json, progress_bar, say, size
from wdcp.history import plan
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
    from wdcp.codec.workers import Workers
    from wdcp.interchange import copy as copying

    wanted = select(step, checkpoint_id, best, exact)
    with (
        Run.open(url, timeout=timeout) as source,
        Run.open(target, timeout=timeout) as new,
        Workers() as workers,
        progress_bar("Copying") as progress,
    ):
        catalog = copying.copy(source, wanted, new, workers, progress)
    checkpoint = catalog.timeline[0]
    nbytes = plan.stored_bytes(catalog, checkpoint)
    if as_json:
        print_json({"step": checkpoint.step, "exact": checkpoint.exact, "stored_bytes": nbytes})
    else:
        say(f"Copied step {checkpoint.step} to {new.name} ({size(nbytes)}).{caveat(checkpoint)}")
