"""How much memory the server may use."""

import os
import re
from contextlib import suppress
from pathlib import Path

from wdcp.errors import UsageError

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def parse_size(text: str) -> int:
    """Such as 8GiB, 8Gi, 8.5GB or a number of bytes."""
    if not (match := re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?(?:([kmgt])(i?))?b?", text.lower())):
        raise UsageError(f"--memory takes a size such as 8GiB or 500MB, or 0, not {text!r}.")
    number, prefix, binary = match.groups()
    power = " kmgt".index(prefix or " ")
    return int(float(number) * (1024 if binary else 1000) ** power)


def available_memory() -> int:
    """The machine's memory, or its container's limit if that is lower."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)
