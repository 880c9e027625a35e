"""Reads and writes the folders of torch.distributed.checkpoint (DCP).

torch's own reader is not used, because it unpickles data in a way that can run any code.
"""

import io
import math
import pickle
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._traverse import set_element
from torch.distributed.checkpoint.metadata import BytesStorageMetadata, MetadataIndex

from wdcp.errors import UsageError, WdcpError
from wdcp.interchange.formats import torch_files

_ALLOWED_GLOBALS = {
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("BytesStorageMetadata", "ChunkStorageMetadata", "TensorStorageMetadata"),
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", *(name for name, obj in vars(torch).items() if isinstance(obj, torch.dtype))},
    "collections": {"OrderedDict"},
}


class _MetadataReader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib":  # The original path is not needed.
            return lambda *_: None
        if name not in _ALLOWED_GLOBALS.get(module, ()):
            raise UsageError(
                f"The DCP metadata names {module}.{name}, and loading that could run any code. If "
                "you trust it, pass --allow-pickle."
            )
        return super().find_class(module, name)


def read(folder: Path, *, allow_pickle: bool) -> dict[str, Any]:
    state: dict[str, Any] = {}
    try:
        reader = pickle.Unpickler if allow_pickle else _MetadataReader
        metadata = reader(io.BytesIO((folder / ".metadata").read_bytes())).load()
        for name in metadata.state_dict_metadata:
            path = (metadata.planner_data or {}).get(name, (name,))
            set_element(state, path, _value(folder, metadata, name, allow_pickle))
        _restore_keys(state)
    except (WdcpError, OSError):
        raise
    except Exception as error:  # A broken pickle raises almost anything.
        raise UsageError(
            f"Cannot read {folder} as a DCP folder ({error!r}). Check that it was copied in full."
        ) from error
    return state


def _value(folder: Path, metadata: Any, name: str, allow_pickle: bool) -> Any:
    described = metadata.state_dict_metadata[name]
    if isinstance(described, BytesStorageMetadata):
        return _item(folder, metadata.storage_data[MetadataIndex(name)], name, allow_pickle)
    chunks = [chunk for chunk in described.chunks if all(chunk.sizes)]
    if sum(math.prod(chunk.sizes) for chunk in chunks) != math.prod(described.size):
        raise ValueError(f"its shards do not make up {name}")
    whole = torch.zeros(described.size, dtype=described.properties.dtype)
    for chunk in chunks:
        shard = _item(folder, metadata.storage_data[MetadataIndex(name, chunk.offsets)], name)
        if (shard.shape, shard.dtype) != (chunk.sizes, whole.dtype):
            raise ValueError(f"a shard of {name} is not as described")
        sides = zip(chunk.offsets, chunk.sizes, strict=True)
        whole[tuple(slice(first, first + size) for first, size in sides)] = shard.detach()
    return whole


def _item(folder: Path, place: Any, name: str, allow_pickle: bool = False) -> Any:
    if Path(place.relative_path).name != place.relative_path:
        raise ValueError(f"{name} lies outside it")
    if getattr(place, "transform_descriptors", None):
        raise UsageError(f"{folder} was saved with a DCP extension. Save it again without.")
    with (folder / place.relative_path).open("rb") as file:
        file.seek(place.offset)
        data = io.BytesIO(file.read(place.length))
    return torch_files.load(data, f"{name} in {file.name}", allow_pickle=allow_pickle)


def _restore_keys(value: Any) -> None:
    """Undo DCP's conversion of keys to text, or optimizers and schedulers would miss theirs."""
    if isinstance(value, dict):
        if isinstance(groups := value.get("param_groups"), list):
            keys = {str(key): key for group in groups for key in group.get("params", ())}
            value["state"] = {
                keys.get(key, key): entry for key, entry in value.get("state", {}).items()
            }
        if "last_epoch" in value and isinstance(drops := value.get("milestones"), dict):
            value["milestones"] = Counter({int(float(at)): count for at, count in drops.items()})
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            _restore_keys(child)


def write(state: dict[str, Any], folder: Path) -> None:
    """Write a DCP folder. Call it only without a process group, or DCP waits for other ranks."""
    try:
        with warnings.catch_warnings():
            # DCP warns that there is only one process.
            warnings.filterwarnings("ignore", "torch.distributed is")
            dcp.save(state, storage_writer=dcp.FileSystemWriter(folder))
    except dcp.CheckpointException as failure:
        cause, _ = failure.failures[0]
        for error in (cause, cause.__context__):
            if isinstance(error, OSError | KeyboardInterrupt):
                raise error from None
        raise UsageError(
            f"DCP cannot hold this state ({cause}). Pick entries with --only, or restore to .pt."
        ) from failure
