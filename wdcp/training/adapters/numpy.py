"""NumPy arrays, scalars and generators, and Python's own generator."""

import importlib
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from wdcp.errors import UsageError
from wdcp.format.dtypes import ITEM_BYTES, Words, word_type, words_per_element
from wdcp.format.part import Piece
from wdcp.format.records import Hasher
from wdcp.format.tree import Node, Path, unknown_tag
from wdcp.training.adapters.base import (
    Buffer,
    Copier,
    LoadPlan,
    OptimizerSpec,
    Region,
    Sharing,
    Source,
    Walk,
)

_BIT_GENERATORS = {
    name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
}
# Asking a dtype for its name is slow.
_NAMES = {
    np.dtype(name): name
    for name in ITEM_BYTES
    if name in np.sctypeDict and np.dtype(name).isbuiltin == 1
}
# ml_dtypes gives NumPy these, under the names that torch has for them.
_ADDED = ("bfloat16", "float8_")


class ArrayOptimizer(ABC):
    """An entry whose `state_dict` is of arrays, and that knows which of them move together."""

    @abstractmethod
    def stepped(self, walk: Walk) -> Iterable[OptimizerSpec]: ...


def empty_words(piece: Piece) -> Words:
    return np.empty(piece.elements * words_per_element(piece.dtype), word_type(piece.dtype))


class _NumPy:
    def flatten(self, value: Any, path: Path, walk: Walk) -> Node | None:
        kind = type(value)
        if kind in (np.ndarray, np.memmap) and _is_storable(value.dtype):
            if name := _name(value.dtype):
                return ["numpy.array", walk.add(self, value, path, name)]
            # Text, dates, records and the other byte order go as their bytes.
            raw = walk.add(self, np.frombuffer(value.tobytes(), np.uint8), path, "uint8")
            return [
                "numpy.raw",
                raw,
                walk.flatten((dtype_to_descr(value.dtype), value.shape), path),
            ]
        if kind is np.str_ or kind is np.bytes_:  # An array would drop their trailing zeros.
            plain = str.__str__(value) if kind is np.str_ else bytes(memoryview(value))
            return ["numpy.text", walk.flatten(plain, path)]
        if isinstance(value, np.generic) and _is_plain((held := np.array(value)).dtype):
            return ["numpy.scalar", walk.flatten(dtype_to_descr(held.dtype), path), held.tobytes()]
        if isinstance(value, np.dtype) and _is_plain(value):
            return ["numpy.dtype", walk.flatten(dtype_to_descr(value), path)]
        if (state := _generator_state(value)) is not None:
            return ["numpy.generator", kind.__name__, walk.flatten(state, path)]
        return None

    def build(self, tag: str, children: list[Any]) -> Any:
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
                generator = random.Random() if kind == "Random" else _new_generator(kind, state)
                _set_generator_state(generator, state)
                return generator
        raise unknown_tag(tag)

    def identity(self, value: Any) -> Hashable | None:
        if not isinstance(value, np.ndarray) or not value.size:
            return None
        return value.ctypes.data, value.dtype, value.shape, value.strides

    def state_of(self, value: Any, path: Path) -> None:
        return None

    def stepped(self, value: Any, walk: Walk) -> Sequence[OptimizerSpec]:
        return list(value.stepped(walk)) if isinstance(value, ArrayOptimizer) else ()

    def sharing(self, objects: Sequence[Any], values: Mapping[str, Any]) -> Sharing:
        return Sharing([], [])

    def regions(self, live: Any, path: Path) -> Iterable[tuple[str, Region]]:
        return ()

    def digest(self, value: Any) -> bytes:
        return Hasher(value.tobytes()).digest()

    def allocate(self, source: Source) -> Buffer:
        words = empty_words(source.piece)
        return Buffer(words, _as_array(words, source.piece), self)

    @contextmanager
    def copying(self) -> Iterator[Callable[[Any, Buffer], None]]:
        yield lambda array, buffer: np.copyto(buffer.native, array)

    def copying_later(self, values: Sequence[Any]) -> Copier:
        return self.copying()

    def version(self, value: Any) -> None:
        return None

    def before_steps(self, callback: Callable[[], None]) -> Callable[[], None]:
        return lambda: None

    def loads_in_place(self, live: Any) -> bool:
        if isinstance(live, np.ndarray):
            return live.flags.writeable and _is_storable(live.dtype)
        return _generator_state(live) is not None

    def plan_load(self, live: Any, saved: Any, path: Path, loading: LoadPlan) -> bool:
        if not self.loads_in_place(live):
            return False
        if _describe(saved) != _describe(live):
            loading.compare(path, _describe(saved), _describe(live))
        elif isinstance(live, np.ndarray):
            loading.claim(path, self.identity(live), saved, lambda a, b: a.tobytes() == b.tobytes())
            loading.actions.append(partial(np.copyto, live, saved))
        else:
            loading.actions.append(partial(_set_generator_state, live, _generator_state(saved)))
        return True

    def random_state(self) -> Any:
        return {"python": _packed(random.getstate()), "numpy": np.random.get_state(legacy=False)}

    def set_random_state(self, state: Any) -> None:
        random.setstate(_unpacked(state["python"]))
        np.random.set_state(state["numpy"])


def _name(dtype: np.dtype[Any]) -> str | None:
    if name := _NAMES.get(dtype):
        return name
    is_added = dtype.isbuiltin == 2 and dtype.name.startswith(_ADDED)
    return dtype.name if is_added and dtype.name in ITEM_BYTES else None


def _as_array(words: Words, piece: Piece) -> Any:
    if piece.dtype.startswith(_ADDED):
        try:
            importlib.import_module("ml_dtypes")
        except ImportError as error:
            raise UsageError(
                f"{piece.name} is a NumPy array of {piece.dtype}. Install ml_dtypes to load it."
            ) from error
    return words.view(piece.dtype).reshape(piece.shape)


def _is_storable(dtype: np.dtype[Any]) -> bool:
    return bool(_name(dtype)) or _is_plain(dtype)


def _is_plain(dtype: np.dtype[Any]) -> bool:
    """Whether its bytes are its whole value, and its description brings back the same type."""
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


def _describe(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"a {value.dtype} array of shape {list(value.shape)}"
    state = _generator_state(value)
    engine = f" on {state['bit_generator']}" if isinstance(state, dict) else ""
    return f"a {type(value).__name__}{engine}"


def _packed(state: tuple[Any, ...]) -> tuple[Any, ...]:
    return state[0], np.array(state[1], np.uint32), state[2]


def _unpacked(state: tuple[Any, ...]) -> tuple[Any, ...]:
    return state[0], tuple(state[1].tolist()), state[2]


def _generator_state(value: Any) -> Any | None:
    if type(value) is random.Random:
        return _packed(value.getstate())
    if type(value) is np.random.Generator:
        state = value.bit_generator.state
    elif type(value) is np.random.RandomState:
        state = value.get_state(legacy=False)
    elif isinstance(value, np.random.BitGenerator):
        state = value.state
    else:
        return None
    return state if state["bit_generator"] in _BIT_GENERATORS else None


def _new_generator(kind: str, state: Any) -> Any:
    engine = _BIT_GENERATORS[state["bit_generator"]]()
    if kind == state["bit_generator"]:
        return engine
    return {"Generator": np.random.Generator, "RandomState": np.random.RandomState}[kind](engine)


def _set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(_unpacked(state))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.BitGenerator):
        generator.state = state
    else:
        generator.set_state(state)


NUMPY = _NumPy()
