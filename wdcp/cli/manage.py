"""The commands that change what a run keeps: `rollback`, `pin`, `unpin` and `gc`."""

from typing import Annotated

import typer

from wdcp.cli.options import DEFAULT_TIMEOUT, Json, Step, Timeout, Url
from wdcp.cli.output import count, print_json, say
from wdcp.history.plan import describe_steps
from wdcp.repository.client import Run


def rollback(
    url: Url, step: Step, as_json: Json = False, timeout: Timeout = DEFAULT_TIMEOUT
) -> None:
    """Make STEP the newest, abandoning later steps. A running trainer stops at its next save."""
    with Run.open(url, timeout=timeout) as run:
        abandoned = [ckpt.step for ckpt in run.existing_head().catalog.timeline if ckpt.step > step]
        window = run.rollback(step).settings.window
    if as_json:
        print_json({"step": step, "abandoned": abandoned})
        return
    say(f"Step {step} is now the newest.")
    if abandoned:
        say(
            f"`wdcp list --all` shows {describe_steps(abandoned)} for {count(window, 'more save')}."
        )


def pin(url: Url, step: Step, as_json: Json = False, timeout: Timeout = DEFAULT_TIMEOUT) -> None:
    """Keep STEP until it is unpinned."""
    _set_pinned(url, step, True, as_json, timeout)


def unpin(url: Url, step: Step, as_json: Json = False, timeout: Timeout = DEFAULT_TIMEOUT) -> None:
    """Release a pin or a milestone. STEP is deleted at once, unless another rule keeps it."""
    _set_pinned(url, step, False, as_json, timeout)


def _set_pinned(url: str, step: int, pinned: bool, as_json: bool, timeout: float) -> None:
    with Run.open(url, timeout=timeout) as run:
        kept = any(ckpt.step == step for ckpt in run.pin(step, pinned=pinned).checkpoints)
    if as_json:
        print_json({"step": step, "pinned": pinned, "kept": kept})
    elif pinned:
        say(f"Step {step} is pinned.")
    else:
        say(f"Step {step} is not pinned, and {'another rule keeps it' if kept else 'has expired'}.")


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
