from typing import Annotated

import typer

from wdcp.cli.choosing import Best, ById, ByStep, Exact, caveat, selection
from wdcp.cli.options import DEFAULT_TIMEOUT, Json, Timeout, Url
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

    wanted = selection(step, checkpoint_id, best, exact)
    with (
        Run.open(url, timeout=timeout) as source,
        Run.open(target, timeout=timeout) as new,
        Workers() as workers,
        progress_bar("Copying") as progress,
    ):
        catalog = copying.copy(source, wanted, new, workers, progress)
    checkpoint = catalog.timeline[0]
    stored = plan.stored_bytes(catalog, checkpoint)
    if as_json:
        print_json({"step": checkpoint.step, "exact": checkpoint.exact, "stored_bytes": stored})
    else:
        say(f"Copied step {checkpoint.step} to {target} ({size(stored)}).{caveat(checkpoint)}")
