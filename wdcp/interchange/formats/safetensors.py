"""Reads safetensors files through a memory map, and writes them one chunk at a time.

The safetensors library is not used, since it needs all tensors in memory and torch for bfloat16.
"""

import json
import math
import mmap
import os
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from wdcp.errors import UsageError
from wdcp.format.dtypes import ITEM_BYTES, Words
from wdcp.format.part import Piece, Shape
from wdcp.format.records import Count
from wdcp.interchange.imported import RawTensor

_CODES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    **{f"float{size}": f"F{size}" for size in (16, 32, 64)},
    **{f"int{size}": f"I{size}" for size in (8, 16, 32, 64)},
    **{f"uint{size}": f"U{size}" for size in (8, 16, 32, 64)},
}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}
_LENGTH = struct.Struct("<Q")
_METADATA = "__metadata__"
_METADATA_BYTES = 128
_MAX_HEADER_BYTES = 100_000_000


class _Entry(msgspec.Struct):
    dtype: str
    shape: Shape
    data_offsets: tuple[Count, Count]


def read(path: Path) -> tuple[dict[str, RawTensor], dict[str, str]]:
    """Return a file's tensors and its metadata."""
    try:
        with path.open("rb") as file:
            # The kernels need writable arrays, although they do not write to them.
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        start = _LENGTH.size + _LENGTH.unpack_from(mapped)[0]
        if start > min(len(mapped), _MAX_HEADER_BYTES):
            raise ValueError("its header has an impossible length")
        header = msgspec.json.decode(mapped[_LENGTH.size : start], type=dict[str, Any])
        metadata = msgspec.convert(header.pop(_METADATA, None) or {}, dict[str, str])
        entries = msgspec.convert(header, dict[str, _Entry])
        data, end = np.frombuffer(mapped, np.uint8)[start:], 0
        for first, last in sorted(entry.data_offsets for entry in entries.values()):
            if first != end:
                raise ValueError("its tensors overlap, or leave gaps")
            end = last
        if end != data.size:
            raise ValueError(f"it holds {data.size:,} bytes of tensors, and should hold {end:,}")
        return {name: _tensor(name, entry, data) for name, entry in entries.items()}, metadata
    except (ValueError, struct.error, msgspec.DecodeError, RecursionError) as error:
        raise UsageError(
            f"Cannot read {path} as safetensors: {error}. Check that it was copied in full."
        ) from error


def _tensor(name: str, entry: _Entry, data: Words) -> RawTensor:
    if not (dtype := _DTYPES.get(entry.dtype)):
        raise ValueError(f"{name!r} has the unknown type {entry.dtype!r}")
    bits = data[slice(*entry.data_offsets)]
    if bits.size != math.prod(entry.shape) * ITEM_BYTES[dtype]:
        raise ValueError(f"the size of {name!r} does not fit its shape")
    return RawTensor(dtype, bits.view(f"<u{ITEM_BYTES[dtype]}").reshape(entry.shape))


def begin(path: Path, tensors: Mapping[str, Piece], metadata: Mapping[str, str]) -> dict[str, int]:
    """Write a file's header, and return the position at which each tensor is to be `put`."""
    header: dict[str, Any] = {_METADATA: metadata}
    offsets, end = {}, 0
    # Widest elements first, so that every tensor is aligned.
    for name, tensor in sorted(tensors.items(), key=lambda pair: -ITEM_BYTES[pair[1].dtype]):
        if tensor.dtype not in _CODES or name in header:
            raise UsageError(
                f"safetensors cannot hold {name!r}, of type {tensor.dtype}. Restore to a .pt file."
            )
        header[name] = {
            "dtype": _CODES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": (end, end + tensor.nbytes),
        }
        offsets[name], end = end, end + tensor.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    # The safetensors library opens a file once for its header and again for its tensors. If a
    # later step replaces the file in between, the tensors must still be at the same positions.
    text += b" " * max(_METADATA_BYTES - len(json.dumps(metadata, separators=(",", ":"))), 0)
    text += b" " * (-len(text) % 8)
    start = path.write_bytes(_LENGTH.pack(len(text)) + text)
    return {name: start + offset for name, offset in offsets.items()}


def put(path: Path, position: int, words: Words) -> None:
    descriptor, data = os.open(path, os.O_WRONLY), words.data.cast("B")
    try:
        while data:
            written = os.pwrite(descriptor, data, position)
            data, position = data[written:], position + written
    finally:
        os.close(descriptor)
