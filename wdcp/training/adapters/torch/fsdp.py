"""The views of FSDP1, which joins parameters into flat tensors and gives each rank a slice.

FSDP's own `state_dict` gathers the parameters, or else does not name them. These views read its
private record of where each parameter lies.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FlatParameter, FullyShardedDataParallel
from torch.distributed.fsdp._common_utils import clean_tensor_name

from wdcp.format.tree import Path
from wdcp.training.adapters import stacks
from wdcp.training.adapters.base import SavedObject, unstorable
from wdcp.training.adapters.stacks import FlatMember, View, is_flattened
from wdcp.training.adapters.torch import modules
from wdcp.training.adapters.torch.partitions import Part, Partition, PartitionedOptimizer, Whole
from wdcp.training.adapters.wrappers import named_weights, unwrap
from wdcp.training.distributed.declarations import Replicated
from wdcp.training.restore.load_plan import LoadPlan

_ADD_MODEL = "Put the outermost FullyShardedDataParallel in the state."


def view_of(value: Any) -> View | None:
    if isinstance(value, nn.Module):
        return ModelView(value) if any(map(_is_managed, value.modules())) else None
    if isinstance(value, torch.optim.Optimizer) and any(map(is_flattened, _stepped_by(value))):
        return OptimizerView(value, stacks.models_beside(value))
    return None


class ModelView(View):
    """Presents a model as it was before FSDP wrapped it, or parts of it."""

    def __init__(self, root: nn.Module) -> None:
        self._root, self._units = root, _units_in(root)
        # The buffers in the last `state_dict`, each with the ranks of the wrapper that it is in.
        self._buffers: dict[Tensor, Sequence[int]] = {}

    @property
    def kind(self) -> str:
        return type(_inside(self._root)).__name__

    def members(self) -> Iterable[tuple[Path, Any]]:
        with self._unwrapped() as (module, partitions):
            return [
                ((key,), partitions[one].weight if one in partitions else one)
                for key, one in named_weights(module)
            ]

    def check(self, path: Path) -> None:
        if _has_lost_parameters(self._root):
            raise unstorable(path, "only a part of what FSDP1 has sharded", _ADD_MODEL)
        for unit in self._units:
            if problem := _problem_of(unit):
                raise unstorable(path, *problem)

    def state_dict(self) -> Any:
        with self._unwrapped() as (module, partitions):
            state = modules.state_of(module)
            self._buffers = _buffers_of(self._units)
        declared = {id(local): part.declared(local) for local, part in partitions.items()}
        state.update({key: declared.get(id(value), value) for key, value in state.items()})
        return state

    def declarations(self) -> Iterator[tuple[Tensor, Replicated]]:
        return ((one, Replicated(one, ranks=ranks)) for one, ranks in self._buffers.items())

    def buffers(self) -> Iterable[Tensor]:
        return self._buffers

    def plan_load(self, saved: SavedObject, path: Path, plan: LoadPlan) -> None:
        first = len(plan.actions)
        with self._unwrapped() as (module, _):
            modules.plan_load(module, saved.state, path, plan)
        plan.actions[first:] = [partial(self._load, plan.actions[first:])]

    def _load(self, actions: Sequence[Callable[[], object]]) -> None:
        # After a forward pass, FSDP may keep the gathered weights, and would use them again.
        for handle in filter(None, (unit._handle for unit in self._units)):
            if handle.uses_sharded_strategy and hasattr(handle.flat_param, "_local_shard"):
                _reshard(handle)
        with self._unwrapped(writing=True):
            for action in actions:
                action()

    @contextmanager
    def _unwrapped(
        self, *, writing: bool = False
    ) -> Iterator[tuple[nn.Module, dict[Tensor, Partition]]]:
        """Take FSDP out of the model for a moment, so that the model's own methods and hooks work.

        Each parameter is then this rank's range of it. Yield the model, and their partitions.
        """
        partitions: dict[Tensor, Partition] = {}
        with ExitStack() as undo:
            for unit in self._units:
                partitions |= _register_ranges(unit, undo)
                _widen_buffers(unit, undo, writing)
            for parent in list(self._root.modules()):
                for name, child in parent._modules.items():
                    if isinstance(child, FullyShardedDataParallel):
                        _replace(parent._modules, name, _inside(child), undo)
            yield _inside(self._root), partitions


class OptimizerView(PartitionedOptimizer):
    """Presents an optimizer of FSDP's flat parameters, or of the ranges that stand for them."""

    def __init__(self, optimizer: torch.optim.Optimizer, models: Sequence[nn.Module]) -> None:
        within = _partitions_by_stepped(models)
        self._lacks_model = any(
            is_flattened(one) and one not in within for one in _stepped_by(optimizer)
        )
        self._is_flat = any(isinstance(one, FlatParameter) for one in _stepped_by(optimizer))
        groups: list[list[Part]] = []
        for group in optimizer.param_groups:
            placed: list[tuple[float, Part]] = []
            for one in group["params"]:
                placed += within.get(one, [(math.inf, Whole(one, one))])
            if self._is_flat:  # This gives the numbers that the unwrapped model would have.
                placed.sort(key=lambda pair: pair[0])
            groups.append([part for _, part in placed])
        super().__init__(optimizer, groups, spread=not self._is_flat)

    def members(self) -> Iterable[tuple[Path, Any]]:
        return [((), self if self._is_flat else self.optimizer)]

    def check(self, path: Path) -> None:
        if self._lacks_model:
            what = "an optimizer of FSDP1's parameters, which only their model can name"
            raise unstorable(path, what, f"{_ADD_MODEL} Put the optimizer beside it.")
        super().check(path)


def _stepped_by(optimizer: torch.optim.Optimizer) -> Iterator[Tensor]:
    return (one for group in optimizer.param_groups for one in group["params"])


def _units_in(root: nn.Module) -> list[Any]:
    return [one for one in root.modules() if isinstance(one, FullyShardedDataParallel)]


def _inside(module: Any) -> Any:
    while isinstance(module := unwrap(module), FullyShardedDataParallel):
        module = module.module
    return module


def _is_managed(module: nn.Module) -> bool:
    return isinstance(module, FullyShardedDataParallel) or _holds_flattened(module)


def _holds_flattened(module: nn.Module) -> bool:
    # Without `use_orig_params`, FSDP takes a module's parameters away, and leaves only this mark.
    has_lost_them = vars(module).get("_fsdp_use_orig_params") is False
    return has_lost_them or any(map(is_flattened, module._parameters.values()))


def _has_lost_parameters(module: nn.Module) -> bool:
    """Return whether a module has parameters that an FSDP wrapper outside it has sharded."""
    if isinstance(module, FullyShardedDataParallel):
        return module._is_root is False
    return _holds_flattened(module) or any(map(_has_lost_parameters, module.children()))


def _problem_of(unit: Any) -> tuple[str, str] | None:
    """Return what keeps one FSDP wrapper from being saved, and the way out."""
    if unit.training_state.name == "SUMMON_FULL_PARAMS":
        return "an FSDP1 model within summon_full_params()", "Leave that block first."
    if not unit._handle:
        return None
    flat = unit._handle.flat_param
    if any(extension is not None for extension in flat._param_extensions):
        return "sharded by FSDP1 over tensor parallelism", "Use FSDP2 (fully_shard) for that."
    # Since torch 2.6, FSDP flattens a parameter in the order of its memory.
    for shape, stride in zip(flat._shapes, getattr(flat, "_strides", ()), strict=False):
        if not torch.empty_strided(shape, stride, device="meta").is_contiguous():
            what = "an FSDP1 model with parameters that are not contiguous, as in channels_last"
            return what, "Make them contiguous before wrapping the model."
    return None


def _partitions(unit: Any) -> list[Partition]:
    """Return what this rank holds of each parameter that one FSDP wrapper has flattened."""
    if not unit._handle:
        return []
    # A wrapper that a forward pass prefetched and then skipped still has its gathered weights.
    if unit._handle._prefetched and unit.training_state.name == "IDLE":
        _reshard(unit._handle)
    flat, found = unit._handle.flat_param, []
    ranks, replicas = _ranks_of(unit)
    for index, (shape, held) in enumerate(zip(flat._shapes, flat._shard_param_infos, strict=True)):
        offset, length = held.intra_param_start_idx or 0, held.numel_in_shard or 0
        if flat._params is None:
            weight, stepped, start = FlatMember(flat, index), flat, held.offset_in_shard or 0
        else:  # With `use_orig_params`, each parameter is a view of its own range.
            weight, start = flat._params[index], 0
            stepped = weight if length else None
        found.append(
            Partition(weight, tuple(shape), stepped, offset, start, length, ranks, replicas)
        )
    return found


def _reshard(handle: Any) -> None:
    """Point a flat parameter at this rank's shard, and make the next forward pass gather again."""
    handle.reshard(free_unsharded_flat_param=handle.uses_sharded_strategy)
    handle.post_reshard()
    handle._prefetched = False


def _buffers_of(units: Sequence[Any]) -> dict[Tensor, Sequence[int]]:
    """Return the buffers within these wrappers, each with the ranks of its innermost wrapper."""
    found: dict[Tensor, Sequence[int]] = {}
    for unit in units:
        found |= dict.fromkeys(unit.module.buffers(), _ranks_of(unit)[0])
    return found


def _ranks_of(unit: Any) -> tuple[Sequence[int], Sequence[int]]:
    """Return the ranks that hold a wrapper's parameters, and those that hold this rank's slice."""
    group, rank = dist.get_process_group_ranks(unit.process_group), dist.get_rank()
    is_hybrid = getattr(unit, "_inter_node_pg", None) is not None
    across = dist.get_process_group_ranks(unit._inter_node_pg) if is_hybrid else [rank]
    if len(group) * len(across) == dist.get_world_size():
        ranks = list(range(dist.get_world_size()))
    else:  # The two groups are a row and a column of a device mesh.
        ranks = sorted(one + other - rank for one in group for other in across)
    return ranks, ranks if unit.sharding_strategy.name == "NO_SHARD" else across


def _partitions_by_stepped(models: Sequence[nn.Module]) -> dict[Any, list[tuple[int, Partition]]]:
    """Return the partitions within each tensor that may be stepped, with their modules' places."""
    everything = (module for model in models for module in model.modules())
    places = {module: place for place, module in enumerate(dict.fromkeys(everything))}
    found = defaultdict(list)
    for unit in dict.fromkeys(unit for model in models for unit in _units_in(model)):
        for index, part in enumerate(_partitions(unit)):
            flat = unit._handle.flat_param
            place = places[flat._param_infos[index].module]
            found[flat if flat._params is None else part.weight].append((place, part))
    return dict(found)


def _register_ranges(unit: Any, undo: ExitStack) -> dict[Tensor, Partition]:
    """Put this rank's range of each of a wrapper's parameters in that parameter's place."""
    if not unit._handle:
        return {}
    flat, partitions = unit._handle.flat_param, {}
    # The module that FSDP wraps holds the flat parameter, even if it has no others.
    ranges: dict[nn.Module, dict[str, Tensor]] = defaultdict(dict, {unit.module: {}})
    for part, (name, module, _) in zip(_partitions(unit), flat._param_infos, strict=True):
        local = part.weight
        if not (isinstance(local, Tensor) and local.ndim == 1):
            local = nn.Parameter(part.local_weight(), requires_grad=local.requires_grad)
        ranges[module][name], partitions[local] = local, part
    for name, module, _, first_name, first_module, _ in flat._shared_param_infos:
        ranges[module][name] = ranges[first_module][first_name]
    for module, own in ranges.items():
        others = {
            name: one
            for name, one in module._parameters.items()
            if name not in own and one is not flat
        }
        _replace(vars(module), "_parameters", own | others, undo)
    return partitions


def _widen_buffers(unit: Any, undo: ExitStack, writing: bool) -> None:
    """Give buffers a dtype that holds both the one they were built with and the one FSDP uses.

    Mixed precision casts them in the first forward pass, which a resumed model has not yet run.
    """
    if (cast := unit.mixed_precision.buffer_dtype) is None:
        return
    for prefix, module in unit.named_modules():
        for name, buffer in module._buffers.items():
            built = unit._buffer_name_to_orig_dtype.get(clean_tensor_name(f"{prefix}.{name}"))
            if buffer is None or not (built and built.is_floating_point):
                continue
            if (wide := buffer.detach().to(torch.promote_types(built, cast))).dtype != buffer.dtype:
                _replace(module._buffers, name, wide, undo)
                if writing:
                    undo.callback(buffer.detach().copy_, wide)


def _replace(held: dict[str, Any], key: str, value: Any, undo: ExitStack) -> None:
    undo.callback(held.__setitem__, key, held[key])
    held[key] = value
