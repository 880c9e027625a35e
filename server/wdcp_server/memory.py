"""How much memory the server may use, and keeping the allocator from taking more."""

import ctypes
import os
from contextlib import suppress
from pathlib import Path

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
# Asking the kernel anew for each message's buffers would cost as much as receiving it.
_REUSED_BYTES = 32 << 20
_LIBC = ctypes.CDLL(None)
_IS_GLIBC = hasattr(_LIBC, "gnu_get_libc_version")


def available_memory() -> int:
    """The machine's memory, or its container's limit if that is lower."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def use_one_heap() -> None:
    """glibc gives threads heaps of their own, and each stays as large as its largest upload."""
    if _IS_GLIBC:
        _LIBC.mallopt(_M_ARENA_MAX, 1)
        _LIBC.mallopt(_M_MMAP_THRESHOLD, _REUSED_BYTES)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, _REUSED_BYTES)


def return_free_memory() -> None:
    if _IS_GLIBC:
        _LIBC.malloc_trim(0)
