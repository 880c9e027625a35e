"""Prints tables, progress bars and JSON. Text from users is escaped and never read as markup."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime

from rich import box, filesize, progress
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

size = filesize.decimal


def printable(text: str) -> str:
    """Escape control characters, which a terminal would interpret."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def say(text: str) -> None:
    print(printable(text), flush=True)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def local_time(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds):%b %d %H:%M:%S}"


def iso_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")


def finite(number: float | None) -> float | None:
    """Replace NaN and infinity with None, since JSON cannot hold them."""
    return number if number is not None and math.isfinite(number) else None


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table. A heading that starts with `>` makes its column right-aligned."""
    columns = [
        Column(name.lstrip(">"), justify="right" if name[0] == ">" else "left", overflow="fold")
        for name in headings
    ]
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    console = Console()
    if not console.is_terminal:
        console.width = 10_000  # Do not wrap rows when the output is piped.
    console.print(table)


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    """Yield a callback for the work just done and the total. The bar shows only on a terminal."""
    console = Console(stderr=True)
    console.quiet = not console.is_terminal  # In rich 13, a disabled bar prints an empty line.
    columns = (label, progress.BarColumn(), progress.TaskProgressColumn())
    with progress.Progress(
        *columns,
        progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        disable=console.quiet,
    ) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, advance=done, total=total)
