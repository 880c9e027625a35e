"""The flags that choose one checkpoint of a run."""

from typing import Annotated

import typer

from wdcp.errors import UsageError
from wdcp.format.catalog import Checkpoint
from wdcp.history.plan import describe_accuracy
from wdcp.repository.interface import Selection

ByStep = Annotated[int | None, typer.Option("--step", min=0, help="The newest if left out.")]
ById = Annotated[
    int | None, typer.Option("--id", min=0, help="A checkpoint that `list --all` shows.")
]
Best = Annotated[bool, typer.Option("--best", help="The best step by the run's keep_best.")]
Exact = Annotated[bool, typer.Option("--exact", help="Leave out approximate steps.")]


def selection(step: int | None, checkpoint_id: int | None, best: bool, exact: bool) -> Selection:
    if checkpoint_id is not None and (step is not None or exact or best):
        raise UsageError("--id names one checkpoint, so leave out --step, --best and --exact.")
    if best and step is not None:
        raise UsageError("Give --best or --step, and not both.")
    return Selection(step, checkpoint_id, exact, best)


def caveat(checkpoint: Checkpoint) -> str:
    return "" if checkpoint.exact else f" It is {describe_accuracy(checkpoint)}."
