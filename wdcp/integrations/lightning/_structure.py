"""Noticing how callbacks change the model and optimizers during a run, and repeating pruning."""

from collections.abc import Iterator
from typing import Any

from lightning.pytorch import Callback, Trainer
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils import prune
from torch.optim.lr_scheduler import LRScheduler

from wdcp import MismatchError
from wdcp.integrations.lightning._entries import State, model_state

_WAY_OUT = "Make the same change in an `on_load_checkpoint` hook, which then runs before the load"


class Structure:
    """Compares the model and the optimizers with those that the script built."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        # A lazy module changes its class in its first forward pass, on a resume too.
        self._modules = {
            name
            for name, module in trainer.lightning_module.named_modules()
            if not isinstance(module, LazyModuleMixin)
        }
        self._built, self._pruned_when_built = self._describe(), pruned(trainer)
        self._flags = dict(_flags(trainer))
        # The changes that a resume has seen the script repeat, which need no warning.
        self._repeated: State = {}
        self._pruned_at_train_start = False

    def changes(self) -> State:
        """Describe each part that differs from what was built. None means that it is gone."""
        now = self._describe()
        differing = (name for name in self._built | now if self._built.get(name) != now.get(name))
        return {name: now.get(name) for name in differing}

    def lacks(self, changes: State) -> list[str]:
        """Return the names of those saved changes that the live objects do not have."""
        now = self._describe()
        return [name for name, one in changes.items() if now.get(name) != one]

    def check_repeated(self, changes: State) -> None:
        """Raise if a saved change is missing. A module's own load hooks may still add tensors."""
        for name in self.lacks(changes):
            if "a tensor" not in (changes[name], self._built.get(name)):
                raise MismatchError(
                    f"During the run, {name} became {changes[name] or 'absent'}, and it is not so "
                    f'now. {_WAY_OUT}, or skip "layout" and whatever else does not fit.'
                )
        self._repeated = changes

    def prune_as(self, saved: list[str]) -> None:
        """Give these weights the masks that a resume is to load."""
        modules, done = dict(self._trainer.lightning_module.named_modules()), pruned(self._trainer)
        for path in saved:
            owner, _, name = path.rpartition(".")
            if path not in done and hasattr(modules.get(owner), name):
                prune.identity(modules[owner], name)
        self._pruned_when_built = pruned(self._trainer)

    def note_first_epoch(self) -> None:
        self._pruned_at_train_start = pruned(self._trainer) != self._pruned_when_built
        self._pruned_when_built, self._flags = pruned(self._trainer), dict(_flags(self._trainer))

    def problems(self, *, schedulers_swapped: bool) -> Iterator[str]:
        """Yield a warning for each kind of change that a resume would not repeat by itself."""
        if changed := [one for one in self.changes().items() if one not in self._repeated.items()]:
            yield (
                f"A resume cannot repeat what has changed during the run at {changed[0][0]}, and "
                f"may be refused. {_WAY_OUT}, or make it before training starts."
            )
        if self._pruned_at_train_start:
            yield (
                "The model was pruned in `on_train_start`, so a resume would prune it a second "
                "time. Prune in `on_fit_start`, or only if `trainer.global_step` is 0."
            )
        if schedulers_swapped or pruned(self._trainer) != self._pruned_when_built:
            for name, value in _flags(self._trainer):
                if value is not self._flags.get(name, False):
                    yield (
                        f"{name} has changed along with the schedulers or the model, and is not "
                        "saved. Give that callback `state_dict` and `load_state_dict`."
                    )

    def _describe(self) -> dict[str, str]:
        """Describe the modules, tensors and optimizers as if nothing were pruned."""
        model, described = self._trainer.lightning_module, {}
        for name, module in model.named_modules():
            if name in self._modules:
                described[f"model.{name}".rstrip(".")] = f"a {type(module).__name__}"
        masked = pruned(self._trainer)
        aliases = {f"{name}_{part}": name for name in masked for part in ("orig", "mask")}
        for key in model_state(self._trainer):
            described[f"model.{aliases.get(key, key)}"] = "a tensor"
        for number, optimizer in enumerate(self._trainer.optimizers):
            size = len(optimizer.param_groups[0]["params"])
            described[f"optimizers.{number}"] = f"a {type(optimizer).__name__} of {size} parameters"
        return described


def pruned(trainer: Trainer) -> list[str]:
    """Return the names of the weights that `torch.nn.utils.prune` has masked, in their order."""
    model = trainer.lightning_module
    buffers = dict(model.named_buffers())
    names = (name for name, _ in model.named_parameters(remove_duplicate=False))
    stems = (name.removesuffix("_orig") for name in names if name.endswith("_orig"))
    return [stem for stem in stems if f"{stem}_mask" in buffers]


def _flags(trainer: Trainer) -> Iterator[tuple[str, Any]]:
    """Yield the attributes in which a callback that saves nothing may note what it has done."""
    for callback in trainer.callbacks:
        kind = type(callback)
        saves_nothing = (kind.state_dict, kind.on_save_checkpoint) == (
            Callback.state_dict,
            Callback.on_save_checkpoint,
        )
        if saves_nothing and not kind.__module__.startswith(("lightning.", "wdcp.")):
            for name, value in vars(callback).items():
                if isinstance(value, bool | LRScheduler):
                    yield f"{kind.__name__}.{name}", value
