"""Builds and parses a run's file names. Garbage collection judges a file by its name alone."""

import re
from typing import Annotated, NamedTuple, Self

import msgspec

from wdcp.errors import UsageError

MARKER = "wdcp-run"
COMMITS, PARTS, LEASES = "commits", "parts", "leases"
FOLDERS = (COMMITS, PARTS, LEASES)

_NUMBER = r"(0|[1-9][0-9]{0,17})"
_SAVE = rf"{_NUMBER}-([0-9a-f]{{16}})-{_NUMBER}"
_PART = re.compile(rf"{_SAVE}-r{_NUMBER}-a{_NUMBER}\.part")
_COMMIT = re.compile(r"([0-9]{12})\.commit")
_LEASE = re.compile(rf"{_NUMBER}-[0-9a-f]{{16}}\.lease")
_UNFINISHED = re.compile(r"(.+)\.[0-9a-f]{16}\.tmp")

PartName = Annotated[str, msgspec.Meta(pattern=rf"\A{_PART.pattern}\Z")]


class SaveId(NamedTuple):
    """Identifies a save: the epoch at which its writer resumed, the writer, and a serial number."""

    after: int
    writer: str
    serial: int

    def __str__(self) -> str:
        return f"{self.after}-{self.writer}-{self.serial}"

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (match := re.fullmatch(_SAVE, text)):
            raise UsageError(f"{text!r} does not identify a save.")
        return cls(int(match[1]), match[2], int(match[3]))


def part_name(save: SaveId, rank: int, attempt: int) -> str:
    return f"{save}-r{rank}-a{attempt}.part"


def parse_part(name: str) -> tuple[SaveId, int] | None:
    """Return the save and rank of a part, or None if `name` is not a part's name."""
    if not (match := _PART.fullmatch(name)):
        return None
    return SaveId(int(match[1]), match[2], int(match[3])), int(match[4])


def commit_name(number: int) -> str:
    return f"{number:012}.commit"


def commit_number(name: str) -> int | None:
    match = _COMMIT.fullmatch(name)
    return int(match[1]) if match else None


def lease_name(expiry: float, token: str) -> str:
    return f"{int(expiry)}-{token}.lease"


def lease_expiry(name: str) -> int | None:
    match = _LEASE.fullmatch(name)
    return int(match[1]) if match else None


def unfinished_name(name: str, token: str) -> str:
    return f"{name}.{token}.tmp"


def finished_name(name: str) -> str:
    """Return the final name of a temporary file. Any other name is returned unchanged."""
    match = _UNFINISHED.fullmatch(name)
    return match[1] if match else name
