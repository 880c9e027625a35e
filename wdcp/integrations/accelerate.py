"""A `Checkpointer` over everything that an `Accelerator` holds."""

import gc
from collections import ChainMap
from collections.abc import Iterator, MutableMapping
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from wdcp import protect_workers
from wdcp.errors import UsageError
from wdcp.integrations.toolkit import unwrap
from wdcp.repository.url import Location
from wdcp.training.checkpointer import Checkpointer
from wdcp.training.save.flatten import check_state

__all__ = ["checkpointer"]

_REFUSED = {"DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM"}


def checkpointer(
    accelerator: Any, url: Location, state: MutableMapping[str, Any] | None = None, **options: Any
) -> Checkpointer:
    """Save all that `accelerator` has prepared or registered so far, and the entries of `state`.

    The options are those of `Checkpointer`. `docs/accelerate.md` gives the entries' names.
    """
    if not hasattr(accelerator, "register_for_checkpointing"):
        raise UsageError(f"Pass the Accelerator first, not a {type(accelerator).__name__}.")
    if engine := _REFUSED.get(accelerator.distributed_type.name):
        raise UsageError(
            f"wdcp cannot put together what {engine} shards. Use DDP, or keep to "
            "accelerator.save_state()."
        )
    if not accelerator._models:
        raise UsageError("The accelerator holds no model. Call accelerator.prepare() first.")
    state = {} if state is None else state
    check_state(state)
    named = {id(_inner(value)) for value in state.values()}
    held = {name: one for name, one in _entries(accelerator) if id(_inner(one)) not in named}
    if taken := held.keys() & state.keys():
        raise UsageError(f"The accelerator's own {min(taken)!r} has that name. Choose another.")
    for loader in getattr(accelerator, "_dataloaders", ()):
        protect_workers(loader)
    return Checkpointer(url, ChainMap(state, held), **options)


def _entries(accelerator: Any) -> Iterator[tuple[str, Any]]:
    kinds = {
        "model": _as_prepared(accelerator._models),
        "optimizer": map(unwrap, accelerator._optimizers),
        "scheduler": map(unwrap, accelerator._schedulers),
        "scaler": [] if accelerator.scaler is None else [accelerator.scaler],
        "registered": accelerator._custom_objects,
        "accelerator": [_Counters(accelerator)],
    }
    for kind, values in kinds.items():
        for number, value in enumerate(values):
            yield f"{kind}_{number}" if number else kind, value


def _as_prepared(models: list[nn.Module]) -> list[nn.Module]:
    """Accelerate keeps no DDP wrapper, and only that shows which weights the ranks share."""
    wrappers = {
        id(_inner(one)): one for one in gc.get_objects() if type(one) is DistributedDataParallel
    }
    return [wrappers.get(id(_inner(model)), model) for model in models]


def _inner(value: Any) -> Any:
    return unwrap(value)


class _Counters:
    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def state_dict(self) -> dict[str, int]:
        if not self._accelerator.sync_gradients:
            raise UsageError(
                "Gradients are still being accumulated, and a checkpoint would lose them. Go on "
                "with each pass until accelerator.sync_gradients is true."
            )
        return {"step": self._accelerator.step}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._accelerator.step = state["step"]
        self._accelerator.sync_gradients = True
