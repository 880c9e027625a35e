"""Runs predictors in the default floating-point mode, whatever mode the thread inherited.

Otherwise, calling `torch.set_flush_denormal(True)` in only the saving or only the loading process
would make the encoder and the decoder predict different bits.
"""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes.util import find_library

from wdcp.errors import WdcpError


def _load_libm() -> ctypes.PyDLL:
    process = ctypes.PyDLL(None)
    return process if hasattr(process, "fesetenv") else ctypes.PyDLL(find_library("m"))


_LIBM = _load_libm()
_DEFAULT_MODE = (
    ctypes.byref(ctypes.c_char.in_dll(_LIBM, "_FE_DFL_ENV"))
    if sys.platform == "darwin"
    else ctypes.c_void_p(-1)
)


@contextmanager
def ieee_mode() -> Iterator[None]:
    inherited = ctypes.create_string_buffer(64)
    _LIBM.fegetenv(inherited)
    _LIBM.fesetenv(_DEFAULT_MODE)
    try:
        if sys.float_info.min / 2 * 2 != sys.float_info.min:
            raise WdcpError(
                "This thread flushes denormal numbers to zero, and the C library cannot undo "
                "that. Do not call torch.set_flush_denormal(True) on this platform."
            )
        yield
    finally:
        _LIBM.fesetenv(inherited)
