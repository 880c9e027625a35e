"""The arguments and flags that several commands share."""

from typing import Annotated

import typer

from wdcp import flags
from wdcp.errors import UsageError
from wdcp.repository.interface import Selection
from wdcp.sizes import parse_count
from wdcp.training import runs

DEFAULT_TIMEOUT = 10.0
_NEWEST = ("latest", "last", "newest")

Url = Annotated[
    str, typer.Argument(metavar="URL", help="A folder, an fsspec URL or wdcp://HOST:PORT/NAME.")
]
Step = Annotated[str, typer.Argument(metavar="STEP", help="A saved step, best, or latest.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Timeout = Annotated[
    float,
    typer.Option(
        metavar="DURATION",
        parser=flags.duration(),
        help="How long to wait for a store that is failing.",
    ),
]
ByStep = Annotated[
    str | None,
    typer.Option("--step", metavar="STEP", help="A number, best, or latest, the default."),
]
ById = Annotated[
    int | None, typer.Option("--id", min=0, help="A checkpoint that `list --all` shows.")
]
Best = Annotated[bool, typer.Option("--best", help="The best step by the run's keep_best.")]
AllowPickle = Annotated[
    bool, typer.Option("--allow-pickle", help="Load pickled objects, which can run any code.")
]
Exact = Annotated[bool, typer.Option("--exact", help="Leave out approximate steps.")]


def parse_step(text: str) -> runs.Step:
    word = text.strip().lower()
    if word == "best":
        return "best"
    return "latest" if word in _NEWEST else parse_count("A step", text)


def select(
    step: str | None, checkpoint_id: int | None = None, best: bool = False, exact: bool = False
) -> Selection:
    parsed = None if step is None else parse_step(step)
    if parsed == "best":
        parsed, best = None, True
    if checkpoint_id is not None and (parsed is not None or exact or best):
        raise UsageError("--id names one checkpoint, so leave out --step, --best and --exact.")
    if best and parsed is not None:
        raise UsageError("Give --best or --step, and not both.")
    return Selection(parsed if isinstance(parsed, int) else None, checkpoint_id, exact, best)
