"""Reading and restoring torch's live objects, and its global random state."""

from functools import partial
from typing import Any

import torch
from torch.optim import lr_scheduler

from wdcp.format.tree import Path
from wdcp.training.adapters import stacks
from wdcp.training.adapters.base import SavedObject
from wdcp.training.adapters.torch import generators, modules, optimizers, tensors
from wdcp.training.adapters.wrappers import unwrap
from wdcp.training.restore.load_plan import LoadPlan

random_state, set_random_state = generators.get_global, generators.set_global


def state_of(value: Any, path: Path) -> Any | None:
    if view := stacks.view_of(value):
        view.check(path)
        return view.state_dict()
    stacks.check_supported(value, path)
    return modules.state_of(value) if isinstance(value, torch.nn.Module) else None


def loads_in_place(live: Any) -> bool:
    return isinstance(live, torch.Tensor | torch.Generator)


def plan_load(live: Any, saved: Any, path: Path, plan: LoadPlan) -> bool:
    live = unwrap(live)
    if isinstance(live, torch.Tensor):
        tensors.plan_load(live, saved, path, plan)
    elif isinstance(live, torch.Generator):
        plan.compare(path, *map(generators.describe, (saved, live)))
        plan.actions.append(lambda: live.set_state(saved.get_state()))
    elif isinstance(saved, SavedObject) and (view := stacks.view_of(live)):
        view.check(path)
        view.plan_load(saved, path, plan)
    elif isinstance(live, torch.nn.Module) and isinstance(saved, SavedObject):
        modules.plan_load(live, saved.state, path, plan)
    elif isinstance(live, torch.optim.Optimizer) and isinstance(saved, SavedObject):
        optimizers.plan_load(live, saved, path, plan)
    elif isinstance(live, lr_scheduler.LRScheduler) and isinstance(saved, SavedObject):
        # A scheduler would silently accept the state of any other kind.
        if hasattr(lr_scheduler, saved.kind) and hasattr(lr_scheduler, type(live).__name__):
            plan.compare(path, saved.kind, type(live).__name__)
        plan.hand_over(live, saved.state)
    elif _is_stateful_loader(live) and isinstance(saved, SavedObject):
        plan.actions.append(partial(_load_loader, live, saved.state))
    else:
        return False
    return True


def _is_stateful_loader(value: Any) -> bool:
    return isinstance(value, torch.utils.data.DataLoader) and hasattr(value, "load_state_dict")


def _load_loader(loader: Any, state: Any) -> None:
    """Restore torchdata's loader. Its restart draws a seed, which the unbroken run does not."""
    with torch.random.fork_rng(devices=[]):
        loader.load_state_dict(state)
        loader.state_dict()  # This makes it restart now.
