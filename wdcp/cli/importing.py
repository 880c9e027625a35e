"""The `wdcp import` command."""

from pathlib import Path
from typing import Annotated

import typer

from wdcp import flags
from wdcp.cli.options import DEFAULT_TIMEOUT, AllowPickle, Json, Timeout, Url
from wdcp.cli.output import print_json, say, size
from wdcp.errors import UsageError
from wdcp.format.limits import MAX_STEP
from wdcp.history import plan
from wdcp.repository.client import Run
from wdcp.repository.stores import local_path


def import_checkpoint(
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE",
            help="A torch.save, safetensors or .npz file, or a Transformers or DCP folder.",
        ),
    ],
    url: Url,
    step: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            parser=flags.count(most=MAX_STEP),
            help="Finished steps. If left out, SOURCE's own, or 0.",
        ),
    ] = None,
    skip: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="An entry, a dotted name or a pattern. Can be repeated."),
    ] = None,
    allow_pickle: AllowPickle = False,
    as_json: Json = False,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Start a new run from another tool's checkpoint."""
    from wdcp.codec.workers import Workers
    from wdcp.interchange.importer import import_into

    if not (path := local_path(source)):
        raise UsageError(
            "SOURCE must be on this machine, so download it first. If it is a wdcp run, use "
            "`wdcp copy`."
        )
    with Run.open(url, timeout=timeout) as run, Workers() as workers:
        catalog, entries, left_out = import_into(
            run, Path(path), step, workers, skip=skip or (), allow_pickle=allow_pickle
        )
    checkpoint = catalog.timeline[0]
    state = plan.state_bytes(catalog, checkpoint)
    if as_json:
        summary = {"step": checkpoint.step, "entries": entries, "state_bytes": state}
        print_json(summary | {"left_out": left_out})
    else:
        what = f"{', '.join(entries)} ({size(state)})"
        say(f"Imported {what} as step {checkpoint.step} of {run.name}.")
