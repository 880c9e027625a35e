"""Letting code change a live module, and then undoing what it did, without copying the module."""

import operator
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from wdcp.training.adapters.torch import tensors


@contextmanager
def undone(root: nn.Module) -> Iterator[None]:
    """On leaving, restore each submodule's class, attributes, tensors and extra state.

    A tensor is copied only if it is written to. Changes to other objects are not undone.
    """
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(), ExitStack() as undo:
        warnings.simplefilter("ignore")
        for module in root.modules():
            _keep_attributes(module, undo)
            held = (*module._parameters.values(), *module._buffers.values(), *vars(module).values())
            for tensor in held:
                if isinstance(tensor, Tensor):
                    _keep_memory(tensor, undo)
        for module in root.modules():
            if type(module).set_extra_state is not nn.Module.set_extra_state:
                copied = tree_map(lambda leaf: leaf, module.get_extra_state())
                undo.callback(module.set_extra_state, copied)
        with _KeepOverwritten(undo):
            yield


def _keep_attributes(module: nn.Module, undo: ExitStack) -> None:
    """Its parameters, buffers, children and hooks are in dicts, which are refilled in place."""
    undo.callback(object.__setattr__, module, "__class__", type(module))
    for held in (vars(module), *vars(module).values()):
        for base in (OrderedDict, dict, set, list):
            if isinstance(held, base):
                undo.callback(_refill, held, base, _contents(held, base))
                break


def _contents(held: Any, base: Any) -> list[Any]:
    """Return a container's items, or a dict's keys and values in turn."""
    if issubclass(base, dict):
        return [part for pair in base.items(held) for part in pair]
    return [*base.__iter__(held)]


def _refill(held: Any, base: Any, before: list[Any]) -> None:
    """Restore a container that changed. A subclass may be read-only, so its base does the work."""
    now = _contents(held, base)
    if len(now) == len(before) and all(map(operator.is_, now, before)):
        return
    base.clear(held)
    if issubclass(base, dict):
        for key, value in zip(before[::2], before[1::2], strict=True):
            base.__setitem__(held, key, value)
    else:
        base.__init__(held, before)


def _keep_memory(tensor: Tensor, undo: ExitStack) -> None:
    """Resizing a tensor, setting its `data` or materialising it gives it other memory."""
    if tensors.is_dense(tensor):
        kind, data = type(tensor), tensor.data

        @undo.callback
        def restore() -> None:
            tensor.data, tensor.__class__ = data, kind


class _KeepOverwritten(TorchDispatchMode):
    """Copies each tensor just before an operation writes to it."""

    def __init__(self, undo: ExitStack) -> None:
        super().__init__()
        self._undo = undo

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch imports its compiler, which takes seconds.

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        declared = operation._schema.arguments
        given = dict(zip((each.name for each in declared), args, strict=False)) | (kwargs or {})
        for each in declared:
            if each.alias_info and each.alias_info.is_write:
                for tensor in tree_leaves(given.get(each.name)):
                    if isinstance(tensor, Tensor):
                        self._undo.callback(tensors.copy_in, tensor.detach(), tensor.clone())
        return operation(*args, **(kwargs or {}))


class ReplaceCopies(torch.overrides.TorchFunctionMode):
    """Offers each `target.copy_(source)` to a function, which returns whether it dealt with it."""

    def __init__(self, replacement: Callable[[Tensor, Any], bool]) -> None:
        super().__init__()
        self._replacement = replacement

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is Tensor.copy_ and len(args) > 1 and self._replacement(*args[:2]):
            return args[0]
        return function(*args, **(kwargs or {}))
