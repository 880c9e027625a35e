"""Writing a checkpoint's tensors as a safetensors file, a chunk at a time.

The safetensors library needs every tensor in memory at once, and needs torch for bfloat16.
"""

import json
import os
import struct
from collections import defaultdict
from pathlib import Path
from typing import Any

from wdcp.codec.workers import Workers
from wdcp.errors import UsageError
from wdcp.format import tree
from wdcp.format.dtypes import ITEM_BYTES, Words
from wdcp.replay.contents import Contents, Progress

_DTYPES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    **{f"float{size}": f"F{size}" for size in (16, 32, 64)},
    **{f"int{size}": f"I{size}" for size in (8, 16, 32, 64)},
    **{f"uint{size}": f"U{size}" for size in (8, 16, 32, 64)},
}


def write(contents: Contents, path: Path, workers: Workers, progress: Progress | None) -> None:
    """A tied tensor is written under each of its names, since the format has no sharing."""
    named = [pair for node in contents.state.values() for pair in tree.tensors(node)]
    # Widest elements first, so that every tensor is aligned.
    named.sort(key=lambda pair: -ITEM_BYTES[contents.tensor(pair[1]).dtype])
    header: dict[str, Any] = {
        "__metadata__": {"format": "pt", "step": str(contents.checkpoint.step)}
    }
    if not contents.checkpoint.exact:
        header["__metadata__"]["tolerance"] = str(contents.checkpoint.tolerance)
    offsets: dict[str, list[int]] = defaultdict(list)
    end = 0
    for name, stored_as in named:
        tensor = contents.tensor(stored_as)
        if tensor.dtype not in _DTYPES or name in header:
            raise UsageError(
                f"safetensors cannot hold {name!r}, of type {tensor.dtype}. Restore to a .pt file."
            )
        header[name] = {
            "dtype": _DTYPES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": (end, end + tensor.nbytes),
        }
        offsets[stored_as].append(end)
        end += tensor.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)

    with path.open("wb") as file:
        start = file.write(struct.pack("<Q", len(text)) + text)
        file.flush()

        def put(name: str, at: int, words: Words) -> None:
            for offset in offsets[name]:
                _write_at(file.fileno(), words.data.cast("B"), start + offset + at * words.itemsize)

        contents.stream(dict.fromkeys(offsets), put, workers, progress)


def _write_at(descriptor: int, data: memoryview, position: int) -> None:
    while data:
        written = os.pwrite(descriptor, data, position)
        data, position = data[written:], position + written
