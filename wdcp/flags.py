"""Option types and settings that `wdcp`, `wdcp-server` and `wdcp-token` share."""

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import typer

from wdcp.errors import UsageError
from wdcp.repository.stores import local_path
from wdcp.sizes import parse_count, parse_duration

T = TypeVar("T")

# With these, -h is --help, --dry_run is --dry-run, and the case of a choice does not matter.
CONTEXT_SETTINGS: dict[str, Any] = {
    "help_option_names": ["--help", "-h"],
    "token_normalize_func": lambda word: word.lower().replace("_", "-"),
}


def parser(parse: Callable[[str], T]) -> Callable[[object], T]:
    """Adapt a function for Typer, which also passes it the default, and adds the flag's name."""

    def parse_value(value: object) -> T:
        try:
            return parse(str(value))
        except UsageError as error:
            raise typer.BadParameter(str(error)) from None

    return parse_value


def duration(least: float = 0, most: float = math.inf) -> Callable[[object], float]:
    """Return a parser for a duration in seconds, which may be `inf` unless `most` forbids it."""
    return parser(
        lambda text: _within(math.inf if text == "inf" else parse_duration("It", text), least, most)
    )


def count(least: int = 0, most: float = math.inf) -> Callable[[object], int]:
    """Return a parser for a whole number."""
    return parser(lambda text: int(_within(parse_count("It", text), least, most)))


def local_file(name: str, text: str, hint: str = "") -> Path:
    """Parse a path on this machine, which may start with ~ or file://."""
    if not (absolute := local_path(text)):
        raise UsageError(f"{name} takes a local path. {hint}".strip())
    is_url = text.lower().startswith(("file:/", "local:/"))
    return Path(absolute if is_url else os.path.expanduser(text))


path = parser(lambda text: local_file("It", text))


def _within(number: float, least: float, most: float) -> float:
    if not least <= number <= most:
        limit = f"at least {least}" if number < least else f"at most {most}"
        raise UsageError(f"It must be {limit}, not {number}.")
    return number
