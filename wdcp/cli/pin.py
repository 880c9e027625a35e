from wdcp.cli.options import DEFAULT_TIMEOUT, Json, Step, Timeout, Url
from wdcp.cli.output import print_json, say
from wdcp.repository.client import Run


def pin(url: Url, step: Step, as_json: Json = False, timeout: Timeout = DEFAULT_TIMEOUT) -> None:
    """Keep STEP until it is unpinned."""
    _set_pinned(url, step, True, as_json, timeout)


def unpin(url: Url, step: Step, as_json: Json = False, timeout: Timeout = DEFAULT_TIMEOUT) -> None:
    """Release a pin or a milestone. STEP is deleted at once, unless another rule keeps it."""
    _set_pinned(url, step, False, as_json, timeout)


def _set_pinned(url: str, step: int, pinned: bool, as_json: bool, timeout: float) -> None:
    with Run.open(url, timeout=timeout) as run:
        kept = any(one.step == step for one in run.pin(step, pinned=pinned).checkpoints)
    if as_json:
        print_json({"step": step, "pinned": pinned, "kept": kept})
    elif pinned:
        say(f"Step {step} is pinned.")
    else:
        say(f"Step {step} is not pinned, and {'another rule keeps it' if kept else 'has expired'}.")
