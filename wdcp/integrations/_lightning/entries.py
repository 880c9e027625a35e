"""What a `Trainer` holds, as entries of a state."""

from typing import Any

import lightning
from lightning.pytorch import Trainer
from lightning.pytorch.trainer import call


def live(trainer: Trainer) -> dict[str, Any]:
    """Prediction needs the optimizers themselves, and storing DDP's weights once its wrapper."""
    return {
        "model": trainer.strategy.model,
        "optimizers": list(trainer.optimizers),
        "schedulers": [config.scheduler for config in trainer.lr_scheduler_configs],
    }


def layout(trainer: Trainer) -> dict[str, Any]:
    """What freezing and thawing change, and no `state_dict` holds."""
    owners = _mode_owners(trainer)
    numbers = {weight: number for number, weight in enumerate(owners["requires_grad"])}
    return {
        **{name: bytes(getattr(one, name) for one in owners[name]) for name in owners},
        "groups": [
            [[numbers.get(weight) for weight in group["params"]] for group in one.param_groups]
            for one in trainer.optimizers
        ],
    }


def add_groups(trainer: Trainer, saved: dict[str, Any]) -> None:
    weights = dict(enumerate(trainer.lightning_module.parameters()))
    for optimizer, groups in zip(trainer.optimizers, saved.get("groups", ()), strict=False):
        held = {weight for group in optimizer.param_groups for weight in group["params"]}
        for group in groups[len(optimizer.param_groups) :]:
            if all(number in weights and weights[number] not in held for number in group):
                optimizer.add_param_group({"params": [weights[number] for number in group]})


def set_modes(trainer: Trainer, saved: dict[str, Any]) -> None:
    for name, owners in _mode_owners(trainer).items():
        if len(owners) == len(saved[name]):
            for owner, flag in zip(owners, saved[name], strict=True):
                setattr(owner, name, bool(flag))


def _mode_owners(trainer: Trainer) -> dict[str, list[Any]]:
    modules = list(trainer.lightning_module.modules())
    return {
        "requires_grad": list(trainer.lightning_module.parameters()),
        "training": modules,
        "track_running_stats": [one for one in modules if "track_running_stats" in vars(one)],
    }


def progress(trainer: Trainer) -> dict[str, Any]:
    # The fit loop's own part is its loaders' states, which belong to the data.
    return {**trainer.fit_loop.state_dict(), "state_dict": {}}


def set_progress(trainer: Trainer, saved: dict[str, Any]) -> None:
    """Set the counters, without Lightning's guesses at what was left half done."""
    epochs = trainer.fit_loop
    epochs.load_state_dict(saved)
    for loop in epochs, epochs.epoch_loop, epochs.epoch_loop.val_loop:
        loop.on_iteration_done()


def extras(trainer: Trainer) -> dict[str, Any]:
    """A Lightning checkpoint, after its hooks, less what the other entries hold."""
    plugin, datamodule = trainer.precision_plugin, trainer.datamodule
    held = _held_elsewhere(trainer)
    weights = dict(held["state_dict"])
    checkpoint = held | {"callbacks": call._call_callbacks_state_dict(trainer)}
    for owner in plugin, datamodule:
        if owner is not None and (state := owner.state_dict()):
            checkpoint[type(owner).__qualname__] = state
    plugin.on_save_checkpoint(checkpoint)
    call._call_callbacks_on_save_checkpoint(trainer, checkpoint)
    call._call_lightning_module_hook(trainer, "on_save_checkpoint", checkpoint)
    if any(weights.get(key) is not one for key, one in checkpoint.get("state_dict", {}).items()):
        del held["state_dict"]  # A hook has put weights of its own there, and will want them back.
    return {key: value for key, value in checkpoint.items() if key not in held}


def set_extras(trainer: Trainer, saved: dict[str, Any]) -> None:
    connector = trainer._checkpoint_connector
    checkpoint = connector._loaded_checkpoint = _held_elsewhere(trainer) | saved
    try:
        call._call_lightning_module_hook(trainer, "on_load_checkpoint", checkpoint)
        connector.restore_datamodule()
        connector.restore_callbacks()
        connector.restore_precision_plugin_state()
    finally:
        connector._loaded_checkpoint = {}


def _held_elsewhere(trainer: Trainer) -> dict[str, Any]:
    return {
        "epoch": trainer.current_epoch,
        "global_step": trainer.global_step,
        "pytorch-lightning_version": lightning.__version__,
        "state_dict": trainer.lightning_module.state_dict(),
        "optimizer_states": [optimizer.state_dict() for optimizer in trainer.optimizers],
        "lr_schedulers": [one.scheduler.state_dict() for one in trainer.lr_scheduler_configs],
        "loops": {"fit_loop": progress(trainer)},
        "hyper_parameters": dict(trainer.lightning_module.hparams),
    }
