"""A process's memory, as Linux reports it."""

import re
from pathlib import Path


def memory(field: str = "VmRSS", process: int | str = "self") -> int:
    """In bytes. `VmRSS` is what it holds now, and `VmHWM` the most it has held."""
    status = Path(f"/proc/{process}/status").read_text()
    return int(re.findall(rf"{field}:\s+(\d+)", status)[0]) * 1024


def reset_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def print_peak() -> None:
    print(memory("VmHWM"))
