"""The random generators of NumPy and of Python."""

import random
from typing import Any

import numpy as np

_BIT_GENERATORS = {
    name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
}


def get_state(value: Any) -> Any | None:
    """Return the state of a generator, or None if the value is not one that wdcp knows."""
    if type(value) is random.Random:
        return _pack(value.getstate())
    if type(value) is np.random.Generator:
        state = value.bit_generator.state
    elif type(value) is np.random.RandomState:
        state = value.get_state(legacy=False)
    elif isinstance(value, np.random.BitGenerator):
        state = value.state
    else:
        return None
    return state if state["bit_generator"] in _BIT_GENERATORS else None


def build(kind: str, state: Any) -> Any:
    """Return a new generator of the class with this name, in this state."""
    generator = random.Random() if kind == "Random" else _new_generator(kind, state)
    set_state(generator, state)
    return generator


def _new_generator(kind: str, state: Any) -> Any:
    engine = _BIT_GENERATORS[state["bit_generator"]]()
    if kind == state["bit_generator"]:
        return engine
    return {"Generator": np.random.Generator, "RandomState": np.random.RandomState}[kind](engine)


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(_unpack(state))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.BitGenerator):
        generator.state = state
    else:
        generator.set_state(state)


def get_global() -> dict[str, Any]:
    return {"python": _pack(random.getstate()), "numpy": np.random.get_state(legacy=False)}


def set_global(state: dict[str, Any]) -> None:
    random.setstate(_unpack(state["python"]))
    np.random.set_state(state["numpy"])


def _pack(state: tuple[Any, ...]) -> tuple[Any, ...]:
    """Python's state holds 625 numbers, which are far cheaper to save as one array."""
    return state[0], np.array(state[1], np.uint32), state[2]


def _unpack(state: tuple[Any, ...]) -> tuple[Any, ...]:
    return state[0], tuple(state[1].tolist()), state[2]
