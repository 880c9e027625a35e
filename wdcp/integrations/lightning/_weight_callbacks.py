"""What Lightning's weight averaging and pruning need in order to go on, and do not restore."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelPruning, StochasticWeightAveraging

from wdcp.integrations.lightning._entries import State
from wdcp.integrations.lightning._structure import pruned

# The private name under which `ModelPruning` keeps the weights that a lottery ticket resets to.
ORIGINALS = "_original_layers"


def continue_averaging(trainer: Trainer) -> None:
    """Make a loaded `StochasticWeightAveraging` set up its scheduler and its count again.

    It does that when an epoch starts. Told that this is the epoch that it has averaged last, it
    does nothing more.
    """
    epochs = trainer.fit_loop.epoch_progress.current
    for callback in _of_kind(trainer, StochasticWeightAveraging):
        if (last := callback.state_dict()["latest_update_epoch"]) >= 0:
            now, epochs.processed = epochs.processed, last
            callback.on_train_epoch_start(trainer, trainer.lightning_module)
            epochs.processed = now


def averaging_state(trainer: Trainer) -> State:
    """Return the last gradients, if the next epoch is the extra one for batch normalisation.

    That epoch computes no gradients, but Lightning still steps the optimizer with the old ones.
    """
    model = trainer.lightning_module
    is_next = any(
        trainer.current_epoch == one.swa_end + 1 and one.pl_module_contains_batch_norm(model)
        for one in _of_kind(trainer, StochasticWeightAveraging)
    )
    weights = model.named_parameters() if is_next else ()
    return {"gradients": {name: one.grad for name, one in weights if one.grad is not None}}


def set_averaging_state(trainer: Trainer, saved: State) -> None:
    for name, weight in trainer.lightning_module.named_parameters():
        if name in saved["gradients"]:
            weight.grad = saved["gradients"][name].to(weight.device)


def finish(trainer: Trainer) -> None:
    """Give the model its final weights, for a finished run whose `on_train_end` is skipped."""
    for callback in _of_kind(trainer, StochasticWeightAveraging | ModelPruning):
        # After its extra epoch for batch normalisation, the averaged weights are the saved ones.
        if isinstance(callback, ModelPruning) or trainer.current_epoch - 1 <= callback.swa_end:
            callback.on_train_end(trainer, trainer.lightning_module)


def pruning_state(trainer: Trainer) -> State:
    """Return the tensors that the next pruning reads, and that no `state_dict` holds."""
    weights = {one.data_ptr() for one in trainer.lightning_module.parameters()}
    tickets = []
    for callback in _of_kind(trainer, ModelPruning):
        layers = _originals(callback)
        # On a CPU, a reset makes the model share its memory with the originals.
        shared = any(one.data_ptr() in weights for layer in layers for one in layer.parameters())
        tickets.append({"layers": [dict(one.state_dict()) for one in layers], "shared": shared})
    # Weights are ranked by their masked values as of the last forward pass.
    masked = {path: getattr(*_owner(trainer, path)).detach() for path in pruned(trainer)}
    return {"masked": masked, "tickets": tickets}


def set_pruning_state(trainer: Trainer, saved: State) -> None:
    for path in saved["masked"].keys() & pruned(trainer):
        module, name = _owner(trainer, path)
        setattr(module, name, saved["masked"][path].to(getattr(module, name).device))
    for callback, ticket in zip(_of_kind(trainer, ModelPruning), saved["tickets"], strict=False):
        layers = _originals(callback)
        for layer, weights in zip(layers, ticket["layers"], strict=False):
            layer.load_state_dict(weights)
        if layers and ticket["shared"]:
            callback.apply_lottery_ticket_hypothesis()


def _originals(callback: ModelPruning) -> list[Any]:
    return [one["data"] for one in (getattr(callback, ORIGINALS, None) or {}).values()]


def _owner(trainer: Trainer, path: str) -> tuple[Any, str]:
    module, _, name = path.rpartition(".")
    return trainer.lightning_module.get_submodule(module), name


def _of_kind(trainer: Trainer, kind: Any) -> list[Any]:
    return [callback for callback in trainer.callbacks if isinstance(callback, kind)]
