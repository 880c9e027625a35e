"""Reads a model's weights from one file, or from shards with an index."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec

from wdcp.errors import UsageError
from wdcp.interchange.formats import detect, npz, safetensors, torch_files

INDEX = ".index.json"
_USUAL_NAMES = (
    *("model.safetensors", f"model.safetensors{INDEX}"),
    *("pytorch_model.bin", f"pytorch_model.bin{INDEX}"),
    *("adapter_model.safetensors", "adapter_model.bin"),
)

T = TypeVar("T")


class Loaded(NamedTuple):
    value: Any
    metadata: dict[str, str]


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def find(folder: Path) -> Path | None:
    """Find the file or index that holds a folder's weights. Return None if it is ambiguous."""
    for name in _USUAL_NAMES:
        if (folder / name).is_file():
            return folder / name
    found = [*folder.glob(f"*.safetensors{INDEX}")] or [*folder.glob("*.safetensors")]
    return found[0] if len(found) == 1 else None


def read(path: Path, *, allow_pickle: bool) -> Loaded:
    if path.name.endswith(INDEX):
        return _read_shards(path, allow_pickle)
    if (shard := re.search(r"-\d{5}-of-(\d{5})\.", path.name)) and int(shard[1]) > 1:
        raise UsageError(
            f"{path} is one shard of {int(shard[1])}. Import the folder that holds them all, with "
            f"their {INDEX}."
        )
    return _read_file(path, allow_pickle)


def read_json(path: Path, kind: type[T]) -> T:
    try:
        # Unlike msgspec, json accepts the NaN that a diverged run logs.
        return msgspec.convert(json.loads(path.read_bytes()), kind)
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise UsageError(
            f"Cannot read {path} as JSON: {error}. Check that it is the right file, and has no "
            "comments or trailing commas."
        ) from error


def shard_of_each(index: Path) -> dict[str, str]:
    """Read which file holds each tensor."""
    return read_json(index, _Index).weight_map


def _read_file(path: Path, allow_pickle: bool) -> Loaded:
    match detect.format_of(path):
        case "safetensors":
            return Loaded(*safetensors.read(path))
        case "npz":
            return Loaded(npz.read(path, allow_pickle=allow_pickle), {})
        case "torch":
            return Loaded(torch_files.load(path, path, allow_pickle=allow_pickle), {})


def _read_shards(index: Path, allow_pickle: bool) -> Loaded:
    places = shard_of_each(index)
    tensors: dict[str, Any] = {}
    metadata: dict[str, str] = {}
    for file in dict.fromkeys(places.values()):
        if Path(file).name != file or not (index.parent / file).is_file():
            raise UsageError(f"{index} names {file!r}, which is not beside it. Copy every shard.")
        shard, metadata = _read_file(index.parent / file, allow_pickle)
        expected = {name for name, place in places.items() if place == file}
        if differing := expected ^ set(shard if isinstance(shard, Mapping) else ()):
            raise UsageError(
                f"{index} and {file} disagree on {min(map(str, differing))!r}. Check that both "
                "are from the same save."
            )
        tensors |= shard
    return Loaded({name: tensors[name] for name in places}, metadata)
