"""Reads the archives that `numpy.savez` writes."""

from pathlib import Path
from typing import Any

import numpy as np

from wdcp.errors import UsageError
from wdcp.interchange.imported import LeftOut


def read(path: Path, *, allow_pickle: bool) -> dict[str, Any]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, False, allow_pickle) as archive:
            return {name: _member(archive, name) for name in archive.files}
    except Exception as error:  # A broken archive raises almost anything.
        raise UsageError(
            f"Cannot read {path} as a NumPy archive ({error}). Check that it was copied in full."
        ) from error


def _member(archive: Any, name: str) -> Any:
    try:
        array = archive[name]
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
        return LeftOut("a NumPy array of objects")
    # `savez` wraps a dict, or any other object, in an array with no dimensions.
    return array.item() if array.dtype == object and not array.shape else array
