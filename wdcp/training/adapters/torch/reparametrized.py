"""Weights that were pruned or parametrized on only one side of a load, and so have other keys."""

import re
from collections.abc import Collection, Iterator

from torch import nn
from torch.nn.utils import prune

# Each pattern matches a key that replaces a weight's own. Its groups join to give that weight's.
_REPLACEMENTS = {
    r"(.*\.|)parametrizations\.(\w+)\.original\d*": "parametrization",
    r"(.*)_mask": "pruning",
    r"(.*)_u": "spectral_norm",
    r"(.*)_g": "weight_norm",
}


def prune_as_saved(root: nn.Module, saved: Collection[str]) -> None:
    """Prune each weight that was saved with a mask. It stays the same `Parameter`."""
    modules = dict(root.named_modules(remove_duplicate=False))
    for name in [key.removesuffix("_mask") for key in saved if key.endswith("_mask")]:
        if f"{name}_orig" in saved and name not in saved:
            owner, _, attribute = name.rpartition(".")
            module = modules.get(owner)
            if module is not None and module._parameters.get(attribute) is not None:
                prune.identity(module, attribute)


def explain(live: Collection[str], saved: Collection[str]) -> dict[str, str]:
    """Return what to do about each weight that has its own key on only one side."""
    advice = {}
    for name, what in _replaced(saved, live):
        advice[name] = f"saved with {what} applied. Apply the {what} again before resuming"
    for name, what in _replaced(live, saved):
        advice[name] = f"saved without {what}. Apply the {what} only after resuming"
    return advice


def _replaced(keys: Collection[str], others: Collection[str]) -> Iterator[tuple[str, str]]:
    for key in keys:
        for pattern, what in _REPLACEMENTS.items():
            if key not in others and (match := re.fullmatch(pattern, key)):
                name = "".join(match.groups())
                if name in others and name not in keys:
                    yield name, what
