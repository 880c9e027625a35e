"""A `Checkpointer` over everything that an `Accelerator` holds."""

import logging
import os
from collections import ChainMap
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

from torch import nn

from wdcp import Checkpointer, Replicated, UsageError, protect_workers
from wdcp.integrations._patching import missing
from wdcp.integrations.toolkit import unwrap

__all__ = ["checkpointer"]

# An accelerator has no public way to list what it holds. These are its private lists.
_LISTS = ("_models", "_optimizers", "_schedulers", "_custom_objects")


def checkpointer(
    accelerator: Any,
    url: str | os.PathLike[str],
    state: MutableMapping[str, Any] | None = None,
    **options: Any,
) -> Checkpointer:
    """Save all that `accelerator` has prepared or registered so far, and the entries of `state`.

    The options are those of `Checkpointer`. `docs/accelerate.md` gives the entries' names.
    """
    if not hasattr(accelerator, "register_for_checkpointing"):
        raise UsageError(f"Pass the Accelerator first, not a {type(accelerator).__name__}.")
    if accelerator.distributed_type.name == "MEGATRON_LM":
        raise UsageError(
            "wdcp cannot put together what Megatron-LM shards. Use DDP, FSDP or DeepSpeed, or keep "
            "to accelerator.save_state()."
        )
    if not isinstance(state := {} if state is None else state, Mapping):
        raise UsageError(f"The state must be a dict, not a {type(state).__name__}.")
    if absent := missing(accelerator, *_LISTS, "step"):
        problem = (
            f"This version of Accelerate has no {', '.join(absent)}, so wdcp cannot find what was "
            "kept there. It is saved only if you pass it in state, as in {'model': model}."
        )
        has_model = any(isinstance(unwrap(one), nn.Module) for one in state.values())
        if "_models" in absent and not has_model:
            raise UsageError(problem)
        logging.getLogger("wdcp").warning(problem)
    if "_models" not in absent and not accelerator._models:
        raise UsageError("The accelerator holds no model. Call accelerator.prepare() first.")
    named = {id(unwrap(value)) for value in state.values()}
    held = {name: one for name, one in _entries(accelerator) if id(unwrap(one)) not in named}
    if taken := held.keys() & state.keys():
        raise UsageError(f"The accelerator's own {min(taken)!r} has that name. Choose another.")
    for loader in getattr(accelerator, "_dataloaders", ()):
        protect_workers(loader)
    return Checkpointer(url, ChainMap(state, held), **options)


def _entries(accelerator: Any) -> Iterator[tuple[str, Any]]:
    models, optimizers, schedulers, registered = (getattr(accelerator, one, ()) for one in _LISTS)
    engines = [model for model in models if _is_engine(model)]
    # An engine's entry holds its model and optimizer, and the scheduler if the engine steps that.
    in_engines = [part for one in engines for part in (one.optimizer, one.lr_scheduler)]
    kinds = {
        "engine": engines,
        "model": [_as_prepared(accelerator, model) for model in models if model not in engines],
        "optimizer": [one for one in map(unwrap, optimizers) if one not in in_engines],
        "scheduler": [one for one in map(unwrap, schedulers) if one not in in_engines],
        "scaler": [] if accelerator.scaler is None else [accelerator.scaler],
        "registered": registered,
        "accelerator": [_Counters(accelerator)] if hasattr(accelerator, "step") else [],
    }
    for kind, values in kinds.items():
        for number, value in enumerate(values):
            yield f"{kind}_{number}" if number else kind, value


def _is_engine(model: nn.Module) -> bool:
    return type(model).__module__.startswith("deepspeed.")


def _as_prepared(accelerator: Any, model: nn.Module) -> nn.Module | Replicated:
    """Declare the model replicated if `prepare` wraps it in DDP. Accelerate keeps no wrapper."""
    is_split = getattr(getattr(accelerator, "parallelism_config", None), "tp_enabled", False)
    uses_ddp = accelerator.distributed_type.name.startswith("MULTI_") and not is_split
    if not (uses_ddp and any(weight.requires_grad for weight in model.parameters())):
        return model
    per_rank = list(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))
    if not getattr(accelerator.ddp_handler, "broadcast_buffers", True):
        per_rank += [name for name, _ in model.named_buffers()]
    return Replicated(model, per_rank=per_rank)


class _Counters:
    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def state_dict(self) -> dict[str, int]:
        # All accelerators share `sync_gradients`, so a new one may have an interrupted one's value.
        if self._accelerator.step and not self._accelerator.sync_gradients:
            raise UsageError(
                "Gradients are still being accumulated, and a checkpoint would lose them. Go on "
                "with each pass until accelerator.sync_gradients is true."
            )
        return {"step": self._accelerator.step}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._accelerator.step = state["step"]
        self._accelerator.sync_gradients = True
