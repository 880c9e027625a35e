"""The `wdcp list` command."""

import logging
from typing import Annotated, Any

import typer

from wdcp.cli.describe import checkpoint_json, table_row
from wdcp.cli.options import DEFAULT_TIMEOUT, Json, Timeout
from wdcp.cli.output import count, iso_time, local_time, print_json, print_table, say, size
from wdcp.errors import NotARunError
from wdcp.format.catalog import Catalog
from wdcp.history import plan
from wdcp.history.info import checkpoint_info
from wdcp.repository.client import Run
from wdcp.repository.interface import Found, RunSummary
from wdcp.repository.url import is_whole_server, run_url
from wdcp.training.runs import read_head

logger = logging.getLogger("wdcp")


def list_checkpoints(
    url: Annotated[
        str, typer.Argument(metavar="URL", help="A run, or a folder, bucket or server of runs.")
    ],
    show_all: Annotated[
        bool, typer.Option("--all", help="Include steps that a rollback abandoned.")
    ] = False,
    as_json: Json = False,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """List a run's checkpoints, oldest first, or the runs under a root."""
    with Run.open(url, timeout=timeout, as_root=True) as run:
        found = _catalog_or_runs(run)
    if isinstance(found, Found):
        _print_runs(run.name, found, as_json)
    else:
        _print_checkpoints(run.name, found, show_all, as_json)


def _catalog_or_runs(run: Run) -> Catalog | Found:
    if is_whole_server(run.name):
        return _search(run)
    try:
        return read_head(run).catalog
    except NotARunError:
        if (found := _search(run)).runs:
            return found
        raise


def _search(root: Run) -> Found:
    try:
        found = root.search()
    except NotARunError:
        return Found([])
    if found.unsearched:
        logger.warning(
            "%s could not be read, or held too much else to search. Runs in there are not "
            "listed: name a folder nearer to them.",
            count(found.unsearched, "folder"),
        )
    return found


def _print_checkpoints(url: str, catalog: Catalog, show_all: bool, as_json: bool) -> None:
    shown = catalog.checkpoints if show_all else catalog.timeline
    if as_json:
        print_json([checkpoint_json(checkpoint_info(catalog, checkpoint)) for checkpoint in shown])
        return
    headings = [">Step", "Kind", ">Replay", ">Stored", ">Ratio", "Saved", "Notes"]
    print_table(headings, (table_row(catalog, ckpt, local_time) for ckpt in shown))
    stored = sum(part.size for part in catalog.parts.values())
    state = plan.state_bytes(catalog, catalog.timeline[-1])
    print()
    say(f"{count(len(shown), 'checkpoint')} in {size(stored)}. The state is {size(state)}.")
    if catalog.finished:
        say("Training has finished.")
    if catalog.timeline[-1].non_finite:
        say(plan.describe_divergence(catalog, catalog.timeline[-1], url))


def _print_runs(root: str, found: Found, as_json: bool) -> None:
    if as_json:
        print_json([_run_json(root, run) for run in found.runs])
        return
    if found.runs:
        headings = ["Run", ">Step", ">Kept", ">State", ">Stored", "Saved", "Notes"]
        print_table(headings, map(_run_row, found.runs))
        print()
    for run in found.runs:
        if run.problem:
            say(f"{run.name}: {run.problem}")
    stored = sum(run.stored_bytes for run in found.runs)
    say(f"{count(len(found.runs), 'run')} in {size(stored)}.")


def _run_json(root: str, run: RunSummary) -> dict[str, Any]:
    fields = {
        "step": run.step,
        "checkpoints": run.checkpoints,
        "state_bytes": run.state_bytes,
        "stored_bytes": run.stored_bytes,
        "time": iso_time(run.time),
        "diverged": run.diverged,
        "finished": run.finished,
    }
    return {
        "name": run.name,
        "url": run_url(root, run.name),
        **(fields if run.checkpoints else dict.fromkeys(fields)),
        "problem": run.problem or None,
    }


def _run_row(run: RunSummary) -> list[object]:
    if not run.checkpoints:
        return [run.name, *"????", "unreadable", ""]
    sizes = size(run.state_bytes), size(run.stored_bytes)
    notes = ["not finite"] * run.diverged + ["finished"] * run.finished
    return [run.name, run.step, run.checkpoints, *sizes, local_time(run.time), ", ".join(notes)]
