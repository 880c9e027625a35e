"""Arguments that several commands share."""

from typing import Annotated

import typer

from wdcp.format.limits import MAX_STEP

DEFAULT_TIMEOUT = 10.0

Url = Annotated[
    str, typer.Argument(metavar="URL", help="A folder, an fsspec URL or wdcp://HOST:PORT/NAME.")
]
Step = Annotated[int, typer.Argument(metavar="STEP", min=0, max=MAX_STEP, help="A saved step.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Timeout = Annotated[
    float, typer.Option(metavar="SECONDS", help="How long to wait for a store that is failing.")
]
