"""NumPy arrays, scalars and dtypes: describing them, and copying their bits."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import ml_dtypes  # noqa: F401 (importing it lets NumPy find its dtypes by name)
import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from wdcp.format.dtypes import ITEM_BYTES, Words, word_type, words_per_element
from wdcp.format.part import Piece
from wdcp.format.records import Hasher
from wdcp.format.tree import Node, Path, unknown_tag
from wdcp.training.adapters.base import Buffer, Source
from wdcp.training.adapters.numpy import generators
from wdcp.training.save.flatten import Flattener

# Asking a dtype for its name is slow.
_NAMES = {
    np.dtype(name): name
    for name in ITEM_BYTES
    if name in np.sctypeDict and np.dtype(name).isbuiltin == 1
}
# The ml_dtypes package adds these to NumPy, under the names that torch has for them.
_ML_DTYPES = ("bfloat16", "float8_")


def empty_words(piece: Piece) -> Words:
    return np.empty(piece.elements * words_per_element(piece.dtype), word_type(piece.dtype))


def flatten(value: Any, path: Path, flat: Flattener) -> Node | None:
    kind = type(value)
    if kind in (np.ndarray, np.memmap) and is_storable(value.dtype):
        if name := _name(value.dtype):
            return ["numpy.array", flat.add("numpy", value, path, name)]
        # Text, dates, records and the other byte order go as their bytes.
        raw = flat.add("numpy", np.frombuffer(value.tobytes(), np.uint8), path, "uint8")
        return [
            "numpy.raw",
            raw,
            flat.flatten((dtype_to_descr(value.dtype), value.shape), path),
        ]
    if kind is np.str_ or kind is np.bytes_:  # An array would drop their trailing zeros.
        plain = str.__str__(value) if kind is np.str_ else bytes(memoryview(value))
        return ["numpy.text", flat.flatten(plain, path)]
    if isinstance(value, np.generic) and _is_plain((held := np.array(value)).dtype):
        return ["numpy.scalar", flat.flatten(dtype_to_descr(held.dtype), path), held.tobytes()]
    if isinstance(value, np.dtype) and _is_plain(value):
        return ["numpy.dtype", flat.flatten(dtype_to_descr(value), path)]
    if (state := generators.get_state(value)) is not None:
        return ["numpy.generator", kind.__name__, flat.flatten(state, path)]
    return None


def build(tag: str, children: list[Any]) -> Any:
    match tag, children:
        case "numpy.array", [(piece, words)]:
            return _as_array(words, piece)
        case "numpy.raw", [(_, words), (descr, shape)]:
            return np.frombuffer(words, _plain_dtype(descr)).reshape(shape)
        case "numpy.scalar", [descr, data]:
            return np.frombuffer(data, _plain_dtype(descr)).copy()[0]
        case "numpy.text", [text]:
            return np.str_(text) if type(text) is str else np.bytes_(text + b"")
        case "numpy.dtype", [descr]:
            return _plain_dtype(descr)
        case "numpy.generator", [kind, state]:
            return generators.build(kind, state)
    raise unknown_tag(tag)


def identity(value: Any) -> Hashable | None:
    if not isinstance(value, np.ndarray) or not value.size:
        return None
    return value.ctypes.data, value.dtype, value.shape, value.strides


def digest(value: Any) -> bytes:
    return Hasher(value.tobytes()).digest()


def allocate(source: Source) -> Buffer:
    words = empty_words(source.piece)
    return Buffer(words, _as_array(words, source.piece), source.adapter)


@contextmanager
def copier(deferred: Sequence[Any] = ()) -> Iterator[Callable[[Any, Buffer], None]]:
    yield lambda array, buffer: np.copyto(buffer.native, array)


def version(value: Any) -> None:
    return None


def _name(dtype: np.dtype[Any]) -> str | None:
    if name := _NAMES.get(dtype):
        return name
    is_ml_dtype = dtype.isbuiltin == 2 and dtype.name.startswith(_ML_DTYPES)
    return dtype.name if is_ml_dtype and dtype.name in ITEM_BYTES else None


def _as_array(words: Words, piece: Piece) -> Any:
    return words.view(piece.dtype).reshape(piece.held_shape)


def is_storable(dtype: np.dtype[Any]) -> bool:
    return bool(_name(dtype)) or _is_plain(dtype)


def _is_plain(dtype: np.dtype[Any]) -> bool:
    """Return whether its bytes are its whole value, and its description gives the same dtype."""
    if dtype in _NAMES:
        return True
    if dtype.hasobject or not dtype.itemsize or dtype.isbuiltin == 2:
        return False
    try:
        return bool(descr_to_dtype(dtype_to_descr(dtype)) == dtype)
    except ValueError:  # Fields that overlap or are out of order have no description.
        return False


def _plain_dtype(descr: Any) -> np.dtype[Any]:
    dtype: np.dtype[Any] = descr_to_dtype(descr)
    if dtype.hasobject:
        raise ValueError("its type holds pointers")
    return dtype
