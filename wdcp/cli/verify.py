"""The `wdcp verify` command."""

from typing import Any

import typer

from wdcp.cli.options import DEFAULT_TIMEOUT, Json, Timeout, Url
from wdcp.cli.output import count, print_json, progress_bar, say
from wdcp.history.plan import describe_steps
from wdcp.repository.client import Run


def verify(url: Url, as_json: Json = False, timeout: Timeout = DEFAULT_TIMEOUT) -> None:
    """Decode every checkpoint. Exits 0 if all is intact, 1 on damage, 2 if it could not tell."""
    from wdcp.analysis.verify import verify as verify_run
    from wdcp.codec.workers import Workers

    with (
        Run.open(url, timeout=timeout) as run,
        Workers() as workers,
        progress_bar("Verifying") as progress,
    ):
        report = verify_run(run, workers, progress)
    damaged: list[dict[str, Any]] = [
        {"path": path, "problem": damage.problem, "steps": [ckpt.step for ckpt in damage.costs]}
        for path, damage in report.damaged.items()
    ]
    newest = report.newest_good_step
    if as_json:
        good = [ckpt.step for ckpt in report.intact if not ckpt.abandoned]
        summary = {"intact": not damaged, "good_steps": good, "newest_good_step": newest}
        print_json(summary | {"damaged": damaged})
    elif damaged:
        for file in damaged:
            lost = describe_steps(file["steps"]) if file["steps"] else "no listed step"
            say(f"{file['path']} is damaged: {file['problem']}. It costs {lost}.")
        say("No step is intact." if newest is None else f"The newest good step is {newest}.")
    else:
        say(f"Intact: {count(len(report.intact), 'checkpoint')}, up to step {newest}.")
    if damaged:
        raise typer.Exit(1)
