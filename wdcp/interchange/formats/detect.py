"""Tells the format of a checkpoint from its content, and names those that wdcp cannot read."""

import re
import zipfile
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal

from wdcp.errors import UsageError

Format = Literal["safetensors", "npz", "torch"]

_CONVERT = "Load it with its own library, and save the weights as safetensors, .npz or .pt."
_UNPACK = "Unpack it, and import the checkpoint inside."
_DOWNLOAD = "Download the checkpoint itself."
_TORCHSCRIPT = "If you trust it, save torch.jit.load(FILE).state_dict(), and import that."
# The header's length, which is under 4 GB, and the start of its JSON.
_SAFETENSORS = re.compile(rb".{4}\0{4}\s*\{", re.DOTALL)
# How a file starts, what such a file is, and the way out. The first match applies.
_SIGNATURES = {
    rb"\x89HDF": ("an HDF5 file, as Keras writes", _CONVERT),
    rb"GGUF": ("a GGUF file", _CONVERT),
    rb".{4}TFL3": ("a TensorFlow Lite model", _CONVERT),
    rb"\x93NUMPY": ("a single NumPy array", "Save it under a name with numpy.savez."),
    rb"\x1f\x8b": ("a gzip archive", _UNPACK),
    rb"BZh": ("a bzip2 archive", _UNPACK),
    rb"\xfd7zXZ": ("an xz archive", _UNPACK),
    rb"\x28\xb5\x2f\xfd": ("a Zstandard archive", _UNPACK),
    rb"7z\xbc\xaf": ("a 7-Zip archive", _UNPACK),
    rb".{257}ustar": ("a tar archive", _UNPACK),
    rb"version https://git-lfs": ("a Git LFS pointer", "Fetch the file with `git lfs pull`."),
    rb"(?i)\s*<(!doctype|html|\?xml)": ("a web page", _DOWNLOAD),
    rb'(\xef\xbb\xbf)?\s*\{\s*"': ("a JSON file", "Name the file or folder that has the weights."),
}
# The same, by the name of a file within a zip archive.
_MEMBERS = {
    "*/constants.pkl": ("a TorchScript archive", _TORCHSCRIPT),
    "*archive_format": ("a torch.export archive", _CONVERT),
    "*/.data/version": ("a torch.package archive", _CONVERT),
    "model.weights.*": ("a Keras model", _CONVERT),
    "*": ("a zip archive", _UNPACK),
}
# These formats have no signature, or are folders. So they go by a file's name.
_NAMES = {
    "*.onnx": ("an ONNX model", _CONVERT),
    "*.msgpack": ("a Flax checkpoint", _CONVERT),
    "_CHECKPOINT_METADATA": ("an Orbax checkpoint", _CONVERT),
    "*.pb": ("a TensorFlow model", _CONVERT),
    "*.data-?????-of-?????": ("a TensorFlow checkpoint", _CONVERT),
    "*.index": ("a TensorFlow checkpoint", _CONVERT),
    "*.ubj": ("an XGBoost model", _CONVERT),
    "*.joblib": ("a joblib file", _CONVERT),
    "*.distcp": ("part of a DCP checkpoint", "Import the folder that holds it and its .metadata."),
    "zero_to_fp32.py": (
        "a DeepSpeed checkpoint",
        "Run its zero_to_fp32.py, and import the result.",
    ),
}


def format_of(path: Path) -> Format:
    """Return the format to read a file as, or raise if it is known to have another."""
    with path.open("rb") as file:
        start = file.read(512)
    if _SAFETENSORS.match(start):
        return "safetensors"
    if start.startswith(b"PK") and zipfile.is_zipfile(path):
        return _zip_format(path)
    for signature, (what, way_out) in _SIGNATURES.items():
        if re.match(signature, start, re.DOTALL):
            raise _unreadable(path, what, way_out)
    _refuse(path, [path.name], _NAMES)
    # What remains is a pickle, or is damaged. The reader that its name suggests says how.
    by_suffix: dict[str, Format] = {".safetensors": "safetensors", ".npz": "npz"}
    return by_suffix.get(path.suffix.lower(), "torch")


def check_folder(folder: Path) -> None:
    """Raise if a folder is known to have a format that wdcp cannot read."""
    _refuse(folder, [path.name for path in folder.iterdir()], _NAMES)


def _zip_format(path: Path) -> Format:
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except zipfile.BadZipFile:
        return "torch"
    if all(name.endswith(".npy") for name in names):
        return "npz"
    within = {name.partition("/")[2] for name in names}
    if "data.pkl" not in within or "constants.pkl" in within:
        _refuse(path, names, _MEMBERS)
    return "torch"


def _refuse(path: Path, names: list[str], table: dict[str, tuple[str, str]]) -> None:
    for pattern, (what, way_out) in table.items():
        if any(fnmatchcase(name, pattern) for name in names):
            raise _unreadable(path, what, way_out)


def _unreadable(path: Path, what: str, way_out: str) -> UsageError:
    return UsageError(f"{path} is {what}, which wdcp does not import. {way_out}")
