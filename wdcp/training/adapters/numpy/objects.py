"""Loading NumPy arrays and random generators in place."""

from functools import partial
from typing import Any

import numpy as np

from wdcp.format.tree import Path
from wdcp.training.adapters.numpy import arrays, generators
from wdcp.training.restore.load_plan import LoadPlan

random_state, set_random_state = generators.get_global, generators.set_global


def state_of(value: Any, path: Path) -> None:
    return None


def loads_in_place(live: Any) -> bool:
    if isinstance(live, np.ndarray):
        return live.flags.writeable and arrays.is_storable(live.dtype)
    return generators.get_state(live) is not None


def plan_load(live: Any, saved: Any, path: Path, plan: LoadPlan) -> bool:
    if not loads_in_place(live):
        return False
    if _describe(saved) != _describe(live):
        plan.compare(path, _describe(saved), _describe(live))
    elif isinstance(live, np.ndarray):
        plan.claim(path, arrays.identity(live), saved, lambda a, b: a.tobytes() == b.tobytes())
        plan.actions.append(partial(np.copyto, live, saved))
    else:
        plan.actions.append(partial(generators.set_state, live, generators.get_state(saved)))
    return True


def _describe(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"a {value.dtype} array of shape {list(value.shape)}"
    state = generators.get_state(value)
    engine = f" on {state['bit_generator']}" if isinstance(state, dict) else ""
    return f"a {type(value).__name__}{engine}"
