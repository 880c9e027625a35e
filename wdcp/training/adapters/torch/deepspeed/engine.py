"""The views through which an engine and its model are saved and loaded."""

import copy
import inspect
from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from wdcp.format.tree import Path
from wdcp.training.adapters.base import SavedObject, unstorable
from wdcp.training.adapters.stacks import View
from wdcp.training.adapters.torch import modules, tensors
from wdcp.training.adapters.torch.deepspeed import layouts, refusals
from wdcp.training.adapters.torch.partitions import Partition, PartitionedOptimizer
from wdcp.training.adapters.wrappers import named_weights, unwrap
from wdcp.training.distributed.declarations import Replicated, Sharded, bare
from wdcp.training.restore.load_plan import LoadPlan

_COUNTERS = ("global_steps", "global_samples", "skipped_steps", "micro_steps")
# What training changes in a dynamic loss scaler. Its other fields come from the configuration.
_SCALER_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")

# This rank's part of each frozen stage 3 weight. `frozen="trust"` needs one object at every save.
_frozen_parts = WeakIdKeyDictionary()


class EngineView(View):
    """An engine: its model, optimizer, scheduler, loss scaler and counters."""

    kind = "DeepSpeedEngine"

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self._layout = layouts.layout_of(engine)

    @cached_property
    def _groups(self) -> list[list[Partition]]:
        return self._layout.groups()

    @cached_property
    def _model(self) -> "ModelView":
        return ModelView(self._engine.module, [one for group in self._groups for one in group])

    @cached_property
    def _optimizer(self) -> PartitionedOptimizer | None:
        inner = self._layout.optimizer
        return None if inner is None else PartitionedOptimizer(inner, self._groups)

    def check(self, path: Path) -> None:
        refusals.check_engine(self._engine, path)
        self._model.check((*path, "model"))
        if self._optimizer:
            self._optimizer.check((*path, "optimizer"))

    def contents(self) -> tuple[Any, ...]:
        return self._engine.module, self._engine.basic_optimizer

    def members(self) -> Iterator[tuple[Path, Any]]:
        yield from ((("model", name), one) for name, one in named_weights(self._engine.module))
        # The layout of an engine that `check` refuses may not be readable.
        if self._layout.optimizer is not None and not refusals.unsupported_feature(self._engine):
            yield ("optimizer",), self._optimizer
        if self._engine.lr_scheduler is not None:
            yield ("scheduler",), unwrap(self._engine.lr_scheduler)

    def state_dict(self) -> dict[str, Any]:
        engine, scheduler, scaler = self._engine, self._engine.lr_scheduler, self._loss_scaler()
        counters = {name: getattr(engine, name) for name in _COUNTERS}
        return {
            "model": self._model,
            "optimizer": self._optimizer,
            # The scheduler itself could be pickled, and would take the optimizer with it.
            "scheduler": None if scheduler is None else scheduler.state_dict(),
            "loss_scaler": None if scaler is None else scaler.state_dict(),
            "counters": counters | {"accumulation_steps": engine.gradient_accumulation_steps()},
        }

    def plan_load(self, saved: SavedObject, path: Path, plan: LoadPlan) -> None:
        state, live = saved.state, self.state_dict()
        if not (isinstance(state, Mapping) and state.keys() == live.keys()):
            plan.reject(path, f"saved as a {saved.kind}, but is now a DeepSpeedEngine")
            return
        for name in ("optimizer", "scheduler", "loss_scaler"):
            was, now = state[name], live[name]
            plan.compare(
                (*path, name), *("None" if one is None else "in use" for one in (was, now))
            )
            if isinstance(was, dict) and isinstance(now, dict) and (new := now.keys() - was.keys()):
                plan.reject((*path, name), f"saved as another kind, which has no {min(new)}")
        plan.actions.append(partial(self._finish_load, state))

    def _finish_load(self, state: Any) -> None:
        """Load the rest. The model and the optimizer are views too, and so are loaded by now."""
        engine, counters = self._engine, state["counters"]
        self._layout.update_model()
        if self._optimizer:
            _replay_bias_correction(self._layout.optimizer)
        if engine.lr_scheduler is not None:
            engine.lr_scheduler.load_state_dict(state["scheduler"])
        if scaler := self._loss_scaler():
            scaler.load_state_dict(state["loss_scaler"])
        for name in _COUNTERS:
            setattr(engine, name, counters[name])
        # The engine steps at multiples of its accumulation, which often changes with the ranks.
        engine.micro_steps *= engine.gradient_accumulation_steps()
        engine.micro_steps //= counters["accumulation_steps"]

    def _loss_scaler(self) -> Any:
        """Return the scaler of a float16 run, or None if the scale is constant."""
        wrapper = self._engine.optimizer
        own = getattr(wrapper, "loss_scaler", None) or getattr(wrapper, "loss_scale_config", None)
        if getattr(own, "last_overflow_iter", None) is not None:
            return _LossScaler(own)
        # DeepSpeed's `torch_autocast` mode uses torch's scaler.
        without_zero = self._engine.torch_autocast_z0_gradscaler
        return getattr(wrapper, "torch_autocast_gradscaler", None) or without_zero


class ModelView(View):
    """An engine's model. Each trained weight is saved as its float32 master."""

    def __init__(self, module: nn.Module, trained: list[Partition]) -> None:
        self._module, self._trained = module, trained
        self._weights, self._live = dict(named_weights(module)), modules.state_of(module)

    @property
    def kind(self) -> str:
        return type(unwrap(self._module)).__name__

    def check(self, path: Path) -> None:
        saved = {weight for name, weight in self._weights.items() if name in self._live}
        if missing := {one.weight for one in self._trained} - saved:
            what = f"a model whose state_dict() lacks {len(missing)} of the trained weights"
            raise unstorable(path, what, "Make each one a parameter of the model, by its own name.")

    def members(self) -> Iterator[tuple[Path, Any]]:
        return (((name,), weight) for name, weight in self._weights.items())

    def buffers(self) -> Iterator[Tensor]:
        return self._module.buffers()

    def state_dict(self) -> Any:
        state, parts, ranks = copy.copy(self._live), self._parts(), layouts.all_ranks()
        for name, value in state.items():
            if name in parts:
                state[name] = parts[name]
            elif isinstance(value, Tensor) and not name.endswith("_extra_state"):
                state[name] = Replicated(value, ranks=ranks)
        return state

    def plan_load(self, saved: SavedObject, path: Path, plan: LoadPlan) -> None:
        """Copy this rank's parts, and leave all else to the module's own `load_state_dict`."""
        live, rest = self._live, copy.copy(saved.state)  # `copy` keeps the `_metadata`.
        rest.update((name, bare(value)) for name, value in saved.state.items())
        for name, part in self._parts().items():
            if name in rest and name in live and not _is_same_tensor(part.local, live[name]):
                tensors.plan_load(part.local, rest[name], (*path, name), plan)
                rest[name] = live[name]
        modules.plan_load(self._module, rest, path, plan)

    def _parts(self) -> dict[str, Sharded]:
        """Return this rank's part of each weight that has a master, or that stage 3 has split."""
        parts = {one.weight: one.declared_weight() for one in self._trained}
        for weight in self._weights.values():
            if weight not in parts and hasattr(weight, "ds_tensor"):
                parts[weight] = _frozen_part(weight)
        return {name: parts[one] for name, one in self._weights.items() if one in parts}


class _LossScaler:
    """Gives DeepSpeed's dynamic loss scalers the methods that torch's has."""

    def __init__(self, scaler: Any) -> None:
        self._scaler = scaler

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self._scaler, name) for name in _SCALER_FIELDS}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self._scaler).update(state)


def _is_same_tensor(master: Tensor, weight: Tensor) -> bool:
    """Without ZeRO, a float32 weight is its own master, and must not be given two values."""
    return bool(place := tensors.identity(master)) and place == tensors.identity(weight)


def _frozen_part(weight: Any) -> Sharded:
    part = layouts.split_partition(weight, held := weight.ds_tensor.detach())
    local = _frozen_parts.get(weight)
    if local is None or tensors.identity(local) != tensors.identity(held[: part.length]):
        local = _frozen_parts[weight] = nn.Parameter(held[: part.length], requires_grad=False)
    return Sharded(local, part.shape, part.offset, ranks=part.ranks)


def _replay_bias_correction(optimizer: Any) -> None:
    """Bring the hidden state of DeepSpeed's Adam for CPUs to the step that has been loaded.

    Its C++ code keeps the powers of the betas as running products, and after a jump in the step it
    calls `pow`, which rounds differently. So this steps a dummy weight as often as the real ones.
    """
    stepped = [(one, state["step"]) for one, state in optimizer.state.items() if "step" in state]
    is_native = type(optimizer).__name__ in ("DeepSpeedCPUAdam", "FusedAdam")
    if not (is_native and stepped and stepped[-1][0].is_cpu):
        return
    dummy, groups = torch.zeros(1, device="cpu"), optimizer.param_groups
    dummy.grad = torch.zeros_like(dummy)
    step_without_hooks = inspect.unwrap(type(optimizer).step)
    optimizer.param_groups = [{**groups[-1], "params": [dummy]}]
    try:
        for _ in range(int(stepped[-1][1])):
            step_without_hooks(optimizer)
    finally:
        optimizer.param_groups = groups
        optimizer.state.pop(dummy, None)
