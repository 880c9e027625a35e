"""Reads and writes `torch.save` files, and reads plain pickles."""

import io
import os
import pickle
import tarfile
from pathlib import Path
from typing import IO, Any

import numpy as np

from wdcp.errors import UsageError
from wdcp.training.adapters import adapter

_FORCE_WEIGHTS_ONLY = "TORCH_FORCE_WEIGHTS_ONLY_LOAD"


def load(source: Path | io.BytesIO, name: object, *, allow_pickle: bool = False) -> Any:
    """Load a file. No code that it names is run, unless `allow_pickle` is set."""
    adapter("torch")  # Says what to install, if torch is missing.
    try:
        return _load(source, allow_pickle)
    except UsageError:
        raise
    except Exception as error:  # A broken file raises almost anything.
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0][:100]
        hint = "Check that it is a checkpoint, and was copied in full."
        if _is_weights_only() and isinstance(error, pickle.UnpicklingError):
            cause = f"torch refuses it while {_FORCE_WEIGHTS_ONLY} is set"
            hint = "Save only state_dicts, tensors and plain values, or unset that variable."
        elif allow_pickle and isinstance(error, ImportError | AttributeError):
            hint = "Make its classes importable, or leave out --allow-pickle."
        raise UsageError(
            f"Cannot read {name} as torch.save's output ({cause or type(error).__name__}). {hint}"
        ) from error


def _load(source: Path | io.BytesIO, allow_pickle: bool) -> Any:
    import torch

    from wdcp.interchange.formats import pickles

    pickle_module: Any = pickle if allow_pickle else pickles
    finish = (lambda loaded: loaded) if allow_pickle else pickles.as_data
    file: IO[bytes]
    with source.open("rb") if isinstance(source, Path) else source as file:
        is_zip = file.read(4) == b"PK\x03\x04"
        file.seek(0)
        # torch.load hands these two formats to loaders that `pickle_module` does not restrict.
        if is_zip and "constants.pkl" in torch.PyTorchFileReader(file).get_all_records():
            raise ValueError("it is a TorchScript archive")
        if not is_zip and isinstance(source, Path) and tarfile.is_tarfile(source):
            raise ValueError("it is a tar archive")
        if not is_zip:
            first = pickle_module.load(file)
            if type(first) is not int or first != torch.serialization.MAGIC_NUMBER:
                return finish(first)  # It is a plain pickle, and not torch's older format.
        file.seek(0)
        mapped = is_zip and isinstance(source, Path)
        if _is_weights_only():
            return _load_weights_only(source, mapped)
        return finish(torch.load(source, "cpu", pickle_module, weights_only=False, mmap=mapped))


def _is_weights_only() -> bool:
    """Return whether the environment forbids `torch.load` any unpickler but torch's own."""
    return os.environ.get(_FORCE_WEIGHTS_ONLY, "").lower() in ("1", "y", "yes", "true")


def _load_weights_only(source: Path | io.BytesIO, mapped: bool) -> Any:
    """Load with torch's restricted unpickler, and let it build NumPy's arrays of numbers too."""
    import torch

    if torch.torch_version.TorchVersion(torch.__version__) < "2.6":
        raise UsageError(
            f"{_FORCE_WEIGHTS_ONLY} is set, but before torch 2.6 even a weights-only load can "
            "run code. Upgrade torch, or unset that variable."
        )
    allowed: list[Any] = [np.ndarray, np.dtype]
    allowed += {type(np.dtype(code)) for code in "?bBhHiIlLqQefdFD"}
    builders: list[Any] = [np.zeros(1).__reduce__()[0], np.float64().__reduce__()[0]]
    for core in ("core", "_core"):  # NumPy 2 renamed this module.
        allowed += [(each, f"numpy.{core}.multiarray.{each.__name__}") for each in builders]
    with torch.serialization.safe_globals(allowed):
        return torch.load(source, "cpu", weights_only=True, mmap=mapped)


def save(state: Any, path: Path) -> None:
    import torch

    with path.open("wb") as file:
        try:
            torch.save(state, file)
        except RuntimeError as error:  # torch reports a full disk as a RuntimeError.
            raise OSError(error.__context__ or error) from error
