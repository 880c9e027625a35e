"""A `Checkpointer` over everything that an `Accelerator` holds."""

import logging
import os
from collections import ChainMap
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

from torch import distributed, nn

from wdcp import Checkpointer, UsageError, protect_workers
from wdcp.integrations._patching import missing
from wdcp.integrations.toolkit import unwrap

__all__ = ["checkpointer"]

_REFUSED = {"DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM"}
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
    if engine := _REFUSED.get(accelerator.distributed_type.name):
        raise UsageError(
            f"wdcp cannot put together what {engine} shards. Use DDP, or keep to "
            "accelerator.save_state()."
        )
    if not isinstance(state := {} if state is None else state, Mapping):
        raise UsageError(f"The state must be a dict, not a {type(state).__name__}.")
    if absent := missing(accelerator, *_LISTS, "step"):
        problem = (
            f"This version of Accelerate has no {', '.join(absent)}, so wdcp cannot find what was "
            "kept there. It is saved only if you pass it in state, as in {'model': model}."
        )
        if "_models" in absent and not any(isinstance(one, nn.Module) for one in state.values()):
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
    kinds = {
        "model": [_as_prepared(accelerator, model) for model in models],
        "optimizer": map(unwrap, optimizers),
        "scheduler": map(unwrap, schedulers),
        "scaler": [] if accelerator.scaler is None else [accelerator.scaler],
        "registered": registered,
        "accelerator": [_Counters(accelerator)] if hasattr(accelerator, "step") else [],
    }
    for kind, values in kinds.items():
        for number, value in enumerate(values):
            yield f"{kind}_{number}" if number else kind, value


def _as_prepared(accelerator: Any, model: nn.Module) -> nn.Module:
    """Mark the model as replicated if `prepare` wraps such a model in DDP."""
    is_split = getattr(getattr(accelerator, "parallelism_config", None), "tp_enabled", False)
    uses_ddp = accelerator.distributed_type.name.startswith("MULTI_") and not is_split
    is_trained = any(weight.requires_grad for weight in model.parameters())
    return _Replicated(model, accelerator.ddp_handler) if uses_ddp and is_trained else model


class _Replicated(nn.parallel.DistributedDataParallel):
    """Tells wdcp what the DDP wrapper would, since Accelerate does not keep that. It never runs."""

    def __init__(self, module: nn.Module, ddp_options: Any) -> None:
        nn.Module.__init__(self)  # DDP's own constructor would communicate and add hooks.
        self.module = module
        self.process_group: Any = distributed.group.WORLD
        self.broadcast_buffers = getattr(ddp_options, "broadcast_buffers", True)
        self.parameters_to_ignore = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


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
