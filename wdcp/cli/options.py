"""The arguments and flags that several commands share."""

from typing import Annotated

import typer

from wdcp.errors import UsageError
from wdcp.format.limits import MAX_STEP
from wdcp.repository.interface import Selection

DEFAULT_TIMEOUT = 10.0

Url = Annotated[
    str, typer.Argument(metavar="URL", help="A folder, an fsspec URL or wdcp://HOST:PORT/NAME.")
]
Step = Annotated[int, typer.Argument(metavar="STEP", min=0, max=MAX_STEP, help="A saved step.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Timeout = Annotated[
    float, typer.Option(metavar="SECONDS", help="How long to wait for a store that is failing.")
]
ByStep = Annotated[int | None, typer.Option("--step", min=0, help="The newest if left out.")]
ById = Annotated[
    int | None, typer.Option("--id", min=0, help="A checkpoint that `list --all` shows.")
]
Best = Annotated[bool, typer.Option("--best", help="The best step by the run's keep_best.")]
Exact = Annotated[bool, typer.Option("--exact", help="Leave out approximate steps.")]


def select(step: int | None, checkpoint_id: int | None, best: bool, exact: bool) -> Selection:
    if checkpoint_id is not None and (step is not None or exact or best):
        raise UsageError("--id names one checkpoint, so leave out --step, --best and --exact.")
    if best and step is not None:
        raise UsageError("Give --best or --step, and not both.")
    return Selection(step, checkpoint_id, exact, best)
