"""Parses sizes in bytes from flags and settings."""

import re

from wdcp.errors import UsageError


def parse_size(flag: str, text: str, *, least: int = 0) -> int:
    """Parse a size such as 8GiB, 8Gi, 8.5GB or a plain number of bytes."""
    if match := re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?) ?(?:([kmgt])(i?))?b?", text.lower()):
        number, prefix, binary = match.groups()
        size = int(float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))
        if size >= least:
            return size
    raise UsageError(f"{flag} takes a size such as 5GB or 500MiB, not {text!r}.")
