"""Bringing back the schedulers that a callback has swapped or added during the run."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch.optim import lr_scheduler, swa_utils

from wdcp import MismatchError
from wdcp.integrations.lightning._entries import State

# The schedulers that can be rebuilt, because their `state_dict` holds all but their optimizer.
_REBUILDABLE: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        lr_scheduler.ConstantLR,
        lr_scheduler.CosineAnnealingLR,
        lr_scheduler.CosineAnnealingWarmRestarts,
        lr_scheduler.ExponentialLR,
        lr_scheduler.LinearLR,
        lr_scheduler.MultiStepLR,
        lr_scheduler.OneCycleLR,
        lr_scheduler.PolynomialLR,
        lr_scheduler.ReduceLROnPlateau,
        lr_scheduler.StepLR,
        swa_utils.SWALR,
    )
}
_WAY_OUT = "Make the same change in `on_train_start` when `trainer.global_step` is past it"


class _Placeholder:
    """Takes the saved state of a scheduler that does not exist yet."""

    def __init__(self) -> None:
        self._state: State = {}

    def state_dict(self) -> State:
        return self._state

    def load_state_dict(self, state: State) -> None:
        self._state = state


class Schedulers:
    """Compares the trainer's schedulers with those that the script configured."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._configured = self._at_first_epoch = self.live()
        self._configured_as = self._describe()
        # These are kept from the resume until `install`.
        self._saved: list[tuple[State, _Placeholder]] | None = None
        self._groups: list[tuple[State, State]] = []

    def live(self) -> list[Any]:
        return [config.scheduler for config in self._trainer.lr_scheduler_configs]

    def swapped(self) -> list[State] | None:
        """Describe the schedulers, or return None if they are still the configured ones."""
        described = self._describe()
        is_same = self.live() == self._configured and described == self._configured_as
        return None if is_same else described

    def to_load(self, swapped: list[State] | None) -> list[Any]:
        """Return the objects that a resume is to load, given what `swapped` said at the save."""
        if swapped is None:
            return self.live()
        self._saved = [(one, _Placeholder()) for one in swapped]
        return [placeholder for _, placeholder in self._saved]

    def note_rates(self) -> None:
        """Remember the loaded settings of each group, because making a scheduler changes them."""
        self._groups = [
            (group, deepcopy({name: group[name] for name in group if name != "params"}))
            for optimizer in self._trainer.optimizers
            for group in optimizer.param_groups
        ]

    def install(self) -> None:
        """Put the saved schedulers in place. Call this after the `on_train_start` hooks."""
        if self._saved is not None:
            self._trainer.lr_scheduler_configs[:] = [
                self._config(number, saved, placeholder.state_dict())
                for number, (saved, placeholder) in enumerate(self._saved)
            ]
        if self.live() != self._configured:
            for group, settings in self._groups:
                group.update(settings)
        self._saved, self._groups, self._at_first_epoch = None, [], self.live()

    def problems(self) -> Iterator[str]:
        """Yield a warning for each scheduler that a resume could not bring back."""
        for scheduler, one in zip(self.live(), self._describe(), strict=True):
            if scheduler in self._at_first_epoch or one["rebuildable"]:
                continue
            if hasattr(scheduler, "lr_lambdas") or one not in self._configured_as:
                yield (
                    f"The scheduler {one['kind']} was put in place during the run, and a resume "
                    f"cannot rebuild it. {_WAY_OUT}, and wdcp will load its state."
                )

    def _config(self, number: int, saved: State, state: State) -> LRSchedulerConfig:
        live, kinds = self.live(), [one["kind"] for one in self._describe()]
        if kinds[number : number + 1] == [saved["kind"]]:
            scheduler = live[number]
        elif saved["rebuildable"] and (kind := _REBUILDABLE.get(saved["kind"])):
            scheduler = kind.__new__(kind)
            scheduler.optimizer = self._trainer.optimizers[saved["optimizer"]]
        else:
            raise MismatchError(
                f"The scheduler {saved['kind']} was put in place during the run, and cannot be "
                f'rebuilt. {_WAY_OUT}, or pass skip="schedulers" to go on with the script\'s.'
            )
        scheduler.load_state_dict(state)
        return LRSchedulerConfig(scheduler, **saved["config"])

    def _describe(self) -> list[State]:
        # A scheduler may hold Lightning's wrapper of an optimizer, which shares its groups.
        numbers = {id(one.param_groups): at for at, one in enumerate(self._trainer.optimizers)}
        described = []
        for config in self._trainer.lr_scheduler_configs:
            scheduler = config.scheduler
            optimizer = numbers.get(id(scheduler.optimizer.param_groups))
            described.append(
                {
                    "kind": _kind(scheduler),
                    "optimizer": optimizer,
                    "rebuildable": type(scheduler) in _REBUILDABLE.values()
                    and optimizer is not None,
                    "config": {key: one for key, one in vars(config).items() if key != "scheduler"},
                }
            )
        return described


def _kind(scheduler: Any) -> str:
    """Name a scheduler's class, and the functions that its `state_dict` leaves out."""
    functions = {getattr(one, "__qualname__", "") for one in getattr(scheduler, "lr_lambdas", ())}
    return " of ".join([type(scheduler).__name__, *sorted(filter(None, functions))])
