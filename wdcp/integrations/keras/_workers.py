"""Keeping the worker processes of `fit`'s input alive through a preemption signal."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import keras

from wdcp import protect_workers
from wdcp.integrations._patching import wrapped
from wdcp.integrations.toolkit import protected_context


@contextmanager
def workers_protected(epoch_iterator: Any) -> Iterator[None]:
    """Protect the input's torch `DataLoader`, and the pool of any `PyDataset` that starts here."""
    for held in getattr(getattr(epoch_iterator, "data_adapter", None), "__dict__", {}).values():
        protect_workers(held)
    pools: Any = keras
    for name in ("src", "trainers", "data_adapters", "py_dataset_adapter"):
        pools = getattr(pools, name, None)
    protecting = wrapped(pools, "_get_mp_context", lambda usual: protected_context(usual()))
    with protecting if hasattr(pools, "_get_mp_context") else nullcontext():
        yield
