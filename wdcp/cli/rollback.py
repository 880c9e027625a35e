from wdcp.cli.options import DEFAULT_TIMEOUT, Json, Step, Timeout, Url
from wdcp.cli.output import count, print_json, say
from wdcp.history.plan import describe_steps
from wdcp.repository.client import Run


def rollback(
    url: Url, step: Step, as_json: Json = False, timeout: Timeout = DEFAULT_TIMEOUT
) -> None:
    """Make STEP the newest, abandoning later steps. A running trainer stops at its next save."""
    with Run.open(url, timeout=timeout) as run:
        abandoned = [one.step for one in run.existing_head().catalog.timeline if one.step > step]
        window = run.rollback(step).settings.window
    if as_json:
        print_json({"step": step, "abandoned": abandoned})
        return
    say(f"Step {step} is now the newest.")
    if abandoned:
        say(
            f"`wdcp list --all` shows {describe_steps(abandoned)} for {count(window, 'more save')}."
        )
