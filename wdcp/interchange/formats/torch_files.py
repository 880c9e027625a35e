"""Reads and writes `torch.save` files, and reads plain pickles."""

import io
import pickle
import tarfile
from pathlib import Path
from typing import IO, Any

from wdcp.errors import UsageError
from wdcp.training.adapters import adapter


def load(source: Path | io.BytesIO, name: object, *, allow_pickle: bool = False) -> Any:
    """Load a file. No code that it names is run, unless `allow_pickle` is set."""
    adapter("torch")  # Says what to install, if torch is missing.
    from wdcp.interchange.formats import pickles

    try:
        if allow_pickle:
            return _load(source, pickle)
        return pickles.as_data(_load(source, pickles))
    except Exception as error:  # A broken file raises almost anything.
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0][:100]
        hint = "Check that it is a checkpoint, and was copied in full."
        if allow_pickle and isinstance(error, ImportError | AttributeError):
            hint = "Make its classes importable, or leave out --allow-pickle."
        raise UsageError(
            f"Cannot read {name} as torch.save's output ({cause or type(error).__name__}). {hint}"
        ) from error


def _load(source: Path | io.BytesIO, pickle_module: Any) -> Any:
    import torch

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
                return first  # It is a plain pickle, and not torch's older format.
        file.seek(0)
        mapped = is_zip and isinstance(source, Path)
        return torch.load(source, "cpu", pickle_module, weights_only=False, mmap=mapped)


def save(state: Any, path: Path) -> None:
    import torch

    with path.open("wb") as file:
        try:
            torch.save(state, file)
        except RuntimeError as error:  # torch reports a full disk as a RuntimeError.
            raise OSError(error.__context__ or error) from error
