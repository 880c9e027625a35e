"""torch tensors, modules, optimizers and generators."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.optim import lr_scheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook

from wdcp.format.tree import Node, Path, unknown_tag
from wdcp.training.adapters.base import LoadPlan, OptimizerSpec, SavedObject, Walk
from wdcp.training.adapters.torch import distributed, modules, optimizers, tensors, updates


class _Torch:
    allocate = staticmethod(tensors.allocate)
    identity = staticmethod(tensors.identity)
    copying = staticmethod(tensors.copying)
    copying_later = staticmethod(tensors.copying_later)
    digest = staticmethod(tensors.digest)
    sharing = staticmethod(distributed.sharing)
    regions = staticmethod(distributed.regions)
    version = staticmethod(tensors.version)

    def flatten(self, value: Any, path: Path, walk: Walk) -> Node | None:
        if isinstance(value, torch.Tensor):
            tensors.check(value, path)
            if value.layout is not torch.strided:
                form, parts = tensors.take_apart(value, path)
                return ["torch.sparse", walk.flatten(form, path), walk.flatten(parts, path)]
            frozen = not value.requires_grad and isinstance(value, torch.nn.Parameter)
            dtype = tensors.DTYPE_NAMES[value.dtype]
            return ["torch.tensor", walk.add(self, value, path, dtype, frozen=frozen)]
        if type(value) is torch.Size:
            return ["torch.size", *value]
        if type(value) is torch.dtype:
            return ["torch.dtype", str(value).removeprefix("torch.")]
        if type(value) is torch.device:
            return ["torch.device", str(value)]
        if type(value) is torch.Generator:
            return ["torch.generator", str(value.device), walk.flatten(value.get_state(), path)]
        return None

    @torch.inference_mode(False)  # Training could not update what was made in that mode.
    def build(self, tag: str, children: list[Any]) -> Any:
        try:
            match tag, children:
                case "torch.tensor", [(piece, words)]:
                    return tensors.from_words(piece, words)
                case "torch.sparse", [form, parts]:
                    return tensors.put_together(form, parts)
                case "torch.size", sides:
                    return torch.Size(sides)
                case "torch.dtype", [name] if isinstance(getattr(torch, name), torch.dtype):
                    return getattr(torch, name)
                case "torch.device", [name]:
                    return torch.device(name)
                case "torch.generator", [device, state]:
                    return torch.Generator(device).set_state(state)
        except RuntimeError as error:
            raise ValueError(error) from error
        raise unknown_tag(tag)

    def state_of(self, value: Any, path: Path) -> Any | None:
        distributed.check_supported(optimizers.unwrapped(value), path)
        return modules.state_of(value) if isinstance(value, torch.nn.Module) else None

    def stepped(self, value: Any, walk: Walk) -> Sequence[OptimizerSpec]:
        is_optimizer = isinstance(value, torch.optim.Optimizer)
        return list(updates.stepped(optimizers.unwrapped(value), walk)) if is_optimizer else ()

    def before_steps(self, callback: Callable[[], None]) -> Callable[[], None]:
        return register_optimizer_step_pre_hook(lambda *_: callback()).remove

    def loads_in_place(self, live: Any) -> bool:
        return isinstance(live, torch.Tensor | torch.Generator)

    def plan_load(self, live: Any, saved: Any, path: Path, loading: LoadPlan) -> bool:
        live = optimizers.unwrapped(live)
        if isinstance(live, torch.Tensor):
            tensors.plan_load(live, saved, path, loading)
        elif isinstance(live, torch.Generator):
            loading.compare(path, *map(_describe_generator, (saved, live)))
            loading.actions.append(lambda: live.set_state(saved.get_state()))
        elif isinstance(live, torch.nn.Module) and isinstance(saved, SavedObject):
            modules.plan_load(live, saved.state, path, loading)
        elif isinstance(live, torch.optim.Optimizer) and isinstance(saved, SavedObject):
            optimizers.plan_load(live, saved, path, loading)
        elif isinstance(live, lr_scheduler.LRScheduler) and isinstance(saved, SavedObject):
            # A scheduler would take any other's state without a word.
            if hasattr(lr_scheduler, saved.kind) and hasattr(lr_scheduler, type(live).__name__):
                loading.compare(path, saved.kind, type(live).__name__)
            loading.actions.append(partial(live.load_state_dict, saved.state))
        elif _is_stateful_loader(live) and isinstance(saved, SavedObject):
            loading.actions.append(partial(_load_loader, live, saved.state))
        else:
            return False
        return True

    def random_state(self) -> Any:
        # Asking for more would start CUDA in a job that does not use it.
        cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        return {"cpu": torch.get_rng_state(), "cuda": cuda}

    def set_random_state(self, state: Any) -> None:
        torch.set_rng_state(state["cpu"])
        if state["cuda"] and torch.cuda.is_available():
            # Left for later, this would lose to a pending `manual_seed`.
            torch.cuda.init()
            torch.cuda.set_rng_state_all(state["cuda"][: torch.cuda.device_count()])


def _is_stateful_loader(value: Any) -> bool:
    return isinstance(value, torch.utils.data.DataLoader) and hasattr(value, "load_state_dict")


def _load_loader(loader: Any, state: Any) -> None:
    """torchdata's loader draws a seed when it restarts, which the unbroken run does not."""
    with torch.random.fork_rng(devices=[]):
        loader.load_state_dict(state)
        loader.state_dict()  # This makes it restart now.


def _describe_generator(value: Any) -> str:
    where = f" on {value.device.type}" if isinstance(value, torch.Generator) else ""
    return f"a {type(value).__name__}{where}"


TORCH = _Torch()
