"""The commands that change what a run keeps: `rollback`, `pin`, `unpin` and `gc`."""

import shlex
from contextlib import suppress
from typing import Annotated

import typer

from wdcp.cli.options import DEFAULT_TIMEOUT, Json, Step, Timeout, Url, parse_step
from wdcp.cli.output import count, print_json, say
from wdcp.errors import NotARunError, VersionError
from wdcp.format.limits import MAX_STEP
from wdcp.format.names import PARTS
from wdcp.history import changes
from wdcp.history.changes import Trim
from wdcp.history.plan import describe_steps
from wdcp.repository.client import Run
from wdcp.repository.url_hints import nothing_saved
from wdcp.training import runs


def rollback(
    url: Url, step: Step, as_json: Json = False, timeout: Timeout = DEFAULT_TIMEOUT
) -> None:
    """Make STEP the newest, abandoning later steps. A running trainer stops at its next save."""
    with Run.open(url, timeout=timeout) as run:
        number = runs.step_number(run, parse_step(step))
        abandoned = [
            ckpt.step for ckpt in run.existing_head().catalog.timeline if ckpt.step > number
        ]
        window = run.rollback(number).settings.window
    if as_json:
        print_json({"step": number, "abandoned": abandoned})
        return
    say(f"Step {number} is now the newest.")
    if abandoned:
        say(
            f"`wdcp list --all` shows {describe_steps(abandoned)} for {count(window, 'more save')}."
        )


def pin(url: Url, step: Step, as_json: Json = False, timeout: Timeout = DEFAULT_TIMEOUT) -> None:
    """Keep STEP until it is unpinned."""
    number = runs.pin(url, parse_step(step), timeout=timeout).step
    if as_json:
        print_json({"step": number, "pinned": True, "kept": True})
    else:
        say(f"Step {number} is pinned.")


def unpin(url: Url, step: Step, as_json: Json = False, timeout: Timeout = DEFAULT_TIMEOUT) -> None:
    """Release a pin or a milestone. STEP is deleted at once, unless another rule keeps it."""
    with Run.open(url, timeout=timeout) as run:
        number = runs.step_number(run, parse_step(step))
    kept = runs.unpin(url, number, timeout=timeout)
    if as_json:
        print_json({"step": number, "pinned": False, "kept": kept})
    else:
        outcome = "another rule keeps it" if kept else "has expired"
        say(f"Step {number} is not pinned, and {outcome}.")


def gc(
    url: Url,
    window: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, max=MAX_STEP, help="Keep the newest N steps from now on."),
    ] = None,
    keep_older: Annotated[
        int | None,
        typer.Option(metavar="N", min=0, max=MAX_STEP, help="Keep N older bases from now on."),
    ] = None,
    drop_abandoned: Annotated[
        bool, typer.Option("--drop-abandoned", help="Drop the steps that a rollback abandoned.")
    ] = False,
    drop_uncommitted: Annotated[
        bool,
        typer.Option(
            "--drop-uncommitted",
            help="Delete parts that were never committed. This can stop a running trainer.",
        ),
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    as_json: Json = False,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Delete what crashes have left behind, or keep fewer steps. It works on a full disk."""
    given = {"window": window, "keep_older": keep_older}
    settings = {name: value for name, value in given.items() if value is not None}
    trim = Trim(settings, drop_abandoned, drop_uncommitted)
    with Run.open(url, timeout=timeout) as run:
        before = run.head().catalog
        paths = run.sweep(dry_run=dry_run, trim=None if trim == Trim() else trim)
        uncommitted = [] if drop_uncommitted else _uncommitted_parts(run, paths)
    if not (before.number or paths or uncommitted):
        raise NotARunError(nothing_saved(run.name))
    after = changes.trim(before, before.number + 1, trim, has_uncommitted=False)
    kept = {ckpt.id for ckpt in after.checkpoints}
    dropped = [ckpt.step for ckpt in before.checkpoints if ckpt.id not in kept]
    if as_json:
        print_json(
            {"dry_run": dry_run, "files": paths, "dropped": dropped, "uncommitted": uncommitted}
        )
        return
    for path in paths:
        say(path)
    if dropped:
        say(f"{'Would drop' if dry_run else 'Dropped'} {describe_steps(dropped)}.")
    if paths:
        say(f"{'Would delete' if dry_run else 'Deleted'} {count(len(paths), 'file')}.")
    if uncommitted:
        say(
            f"Kept {count(len(uncommitted), 'part')} that a running trainer could still commit. "
            f"If none is running, run `wdcp gc {shlex.quote(run.name)} --drop-uncommitted`."
        )
    if not (paths or dropped or uncommitted):
        say("Nothing to delete.")


def _uncommitted_parts(run: Run, garbage: list[str]) -> list[str]:
    """List the parts that only `--drop-uncommitted` would delete."""
    with suppress(VersionError):  # An older server cannot tell.
        paths = run.sweep(dry_run=True, trim=Trim(drop_uncommitted=True))
        return sorted({path for path in paths if path.startswith(PARTS)} - set(garbage))
    return []
