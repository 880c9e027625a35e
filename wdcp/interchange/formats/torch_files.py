"""Reads and writes `torch.save` files. Loading never runs code that a file names."""

import pickle
import re
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np

from wdcp.errors import UsageError
from wdcp.training.adapters import adapter


def load(source: Path | IO[bytes], name: object) -> Any:
    adapter("torch")  # Says what to install, if torch is missing.
    import torch

    if torch.torch_version.TorchVersion(torch.__version__) < "2.6":
        raise UsageError("Before torch 2.6, even a weights-only load can run code. Upgrade torch.")
    try:
        with torch.serialization.safe_globals(_numpy_numbers()):
            mapped = isinstance(source, Path) and zipfile.is_zipfile(source)
            return torch.load(source, map_location="cpu", weights_only=True, mmap=mapped)
    except Exception as error:  # A broken file raises almost anything.
        named = re.search(r"GLOBAL (\S+)", str(error))
        if named and isinstance(error, pickle.UnpicklingError):
            raise UsageError(
                f"{name} holds a {named[1]}, and loading that could run any code. If you trust it, "
                "load it yourself, and save only its state_dicts, tensors and plain values."
            ) from error
        cause = error.strerror if isinstance(error, OSError) else None
        raise UsageError(
            f"Cannot read {name} as torch.save's output ({cause or type(error).__name__}). Check "
            "that it is a checkpoint, and was copied in full."
        ) from error


def _numpy_numbers() -> list[Any]:
    """List the globals that NumPy 1 and 2 need to unpickle numeric arrays and scalars."""
    builders: list[Any] = [np.zeros(1).__reduce__()[0], np.float64().__reduce__()[0]]
    return [
        np.ndarray,
        np.dtype,
        *{type(np.dtype(code)) for code in "?bBhHiIlLqQefdFD"},
        *(
            (builder, f"numpy.{core}.multiarray.{builder.__name__}")
            for builder in builders
            for core in ("core", "_core")
        ),
    ]


def save(state: Any, path: Path) -> None:
    import torch

    with path.open("wb") as file:
        try:
            torch.save(state, file)
        except RuntimeError as error:  # torch reports a full disk as a RuntimeError.
            raise OSError(error.__context__ or error) from error
