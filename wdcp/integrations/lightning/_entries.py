"""Reading and setting the parts of a `Trainer` that are saved as entries of the state."""

import logging
from copy import deepcopy
from typing import Any

import lightning
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import FSDPStrategy

State = dict[str, Any]

logger = logging.getLogger("wdcp")


def live(trainer: Trainer) -> State:
    """Return the live objects. Prediction needs the optimizers, and DDP is known by its wrapper."""
    return {
        "model": trainer.strategy.model,
        "optimizers": list(trainer.optimizers),
        "schedulers": [config.scheduler for config in trainer.lr_scheduler_configs],
    }


def model_state(trainer: Trainer) -> State:
    """Return the module's `state_dict`, or nothing under FSDP1, which would gather every weight."""
    is_gathered = isinstance(trainer.strategy, FSDPStrategy)
    return {} if is_gathered else trainer.lightning_module.state_dict()


def layout(trainer: Trainer) -> State:
    """Return what freezing and unfreezing layers changes, besides `requires_grad`."""
    owners = _mode_owners(trainer)
    numbers = {weight: at for at, weight in enumerate(trainer.lightning_module.parameters())}
    return {
        **{name: bytes(getattr(one, name) for one in owners[name]) for name in owners},
        "groups": [
            [[numbers.get(weight) for weight in group["params"]] for group in one.param_groups]
            for one in trainer.optimizers
        ],
    }


def repeat_fine_tuning(trainer: Trainer, saved: State) -> None:
    """Add the saved parameter groups, and set `requires_grad` if an older wdcp saved it here."""
    weights = dict(enumerate(trainer.lightning_module.parameters()))
    for optimizer, groups in zip(trainer.optimizers, saved.get("groups", ()), strict=False):
        held = {weight for group in optimizer.param_groups for weight in group["params"]}
        for group in groups[len(optimizer.param_groups) :]:
            if all(number in weights and weights[number] not in held for number in group):
                optimizer.add_param_group({"params": [weights[number] for number in group]})
    _set_flags([*weights.values()], "requires_grad", saved.get("requires_grad", b""))


def set_modes(trainer: Trainer, saved: State) -> None:
    for name, owners in _mode_owners(trainer).items():
        _set_flags(owners, name, saved.get(name, b""))


def _set_flags(owners: list[Any], name: str, flags: bytes) -> None:
    if len(owners) == len(flags):
        for owner, flag in zip(owners, flags, strict=True):
            setattr(owner, name, bool(flag))


def _mode_owners(trainer: Trainer) -> dict[str, list[Any]]:
    modules = list(trainer.lightning_module.modules())
    return {
        "training": modules,
        "track_running_stats": [one for one in modules if "track_running_stats" in vars(one)],
    }


def progress(trainer: Trainer) -> State:
    # The inner "state_dict" has the loaders' states, which are saved with the data position.
    return {**trainer.fit_loop.state_dict(), "state_dict": {}}


def at_epoch_start(saved: State) -> State:
    """Return these counters as if the unfinished epoch and batch had not been started."""
    saved = deepcopy(saved)
    for name in "epoch_progress", "epoch_loop.batch_progress":
        for span in "total", "current":
            saved[name][span] = dict.fromkeys(saved[name][span], saved[name][span]["completed"])
    return saved


def set_progress(trainer: Trainer, saved: State) -> None:
    """Set the counters, and turn off Lightning's own handling of a restart."""
    epochs = trainer.fit_loop
    epochs.load_state_dict(saved)
    for loop in epochs, epochs.epoch_loop, epochs.epoch_loop.val_loop:
        loop.on_iteration_done()


def extras(trainer: Trainer) -> State:
    """Return a Lightning checkpoint after its hooks have run, without what other entries hold."""
    held = _held_elsewhere(trainer)
    weights = dict(held["state_dict"])
    states = {one.state_key: state for one in trainer.callbacks if (state := one.state_dict())}
    checkpoint = held | {"callbacks": states}
    for owner in trainer.precision_plugin, trainer.datamodule:
        if owner is not None and (state := owner.state_dict()):
            checkpoint[type(owner).__qualname__] = state
    trainer.precision_plugin.on_save_checkpoint(checkpoint)
    for callback in trainer.callbacks:
        callback.on_save_checkpoint(trainer, trainer.lightning_module, checkpoint)
    trainer.lightning_module.on_save_checkpoint(checkpoint)
    if any(weights.get(key) is not one for key, one in checkpoint.get("state_dict", {}).items()):
        del held["state_dict"]  # A hook has put other weights there, so they must be saved too.
    return {key: value for key, value in checkpoint.items() if key not in held}


def set_extras(trainer: Trainer, saved: State) -> None:
    checkpoint = _held_elsewhere(trainer) | saved
    trainer.lightning_module.on_load_checkpoint(checkpoint)
    trainer.precision_plugin.on_load_checkpoint(checkpoint)
    for owner in trainer.precision_plugin, trainer.datamodule:
        if state := checkpoint.get(type(owner).__qualname__):
            owner.load_state_dict(state)
    for callback in trainer.callbacks:
        callback.on_load_checkpoint(trainer, trainer.lightning_module, checkpoint)
    states = dict(checkpoint.get("callbacks", {}))
    for callback in trainer.callbacks:
        if state := states.pop(callback.state_key, None):
            callback.load_state_dict(state)
    if states:
        logger.warning("The run was saved with callbacks that are now missing: %s.", list(states))


def latest_metrics(trainer: Trainer) -> State:
    return {"latest": dict(trainer.callback_metrics), "sums": {}, "modules": {}}


def set_latest_metrics(trainer: Trainer, saved: State) -> None:
    latest = move_data_to_device(saved["latest"], trainer.strategy.root_device)
    trainer.callback_metrics.update(latest)


def set_stopped(trainer: Trainer, saved: State) -> None:
    if saved["should_stop"]:
        trainer.should_stop = True
        logger.warning('This run was stopped early. To train on, pass skip="stopped".')


def _held_elsewhere(trainer: Trainer) -> State:
    return {
        "epoch": trainer.current_epoch,
        "global_step": trainer.global_step,
        "pytorch-lightning_version": lightning.__version__,
        "state_dict": model_state(trainer),
        "optimizer_states": [optimizer.state_dict() for optimizer in trainer.optimizers],
        "lr_schedulers": [one.scheduler.state_dict() for one in trainer.lr_scheduler_configs],
        "loops": {"fit_loop": progress(trainer)},
        "hyper_parameters": dict(trainer.lightning_module.hparams),
    }
