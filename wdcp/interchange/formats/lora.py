"""Extracts the LoRA adapter from a PEFT model's state, with the names that PEFT's files use."""

import logging
import re
from collections.abc import Collection, Mapping

_PREFIX = "base_model.model."
_LORA = re.compile(r"\.lora_(?:A\.([^.]+)\.weight|embedding_A\.([^.]+))$")
# Matches PEFT's containers, which hold a module or tensor under each adapter's name.
_CONTAINER = re.compile(r"(.*\.(?:lora_\w+|modules_to_save|trainable_tokens_delta))\.([^.]+)(.*)")

logger = logging.getLogger("wdcp")


def adapter_of(names: Mapping[str, str], trained: Collection[str]) -> dict[str, str]:
    """Return the adapter's entries of `names`, renamed, or nothing if the model has no LoRA.

    `names` and the result map each name to the name that it is stored under. `trained` has the
    stored names of the weights that are known to have been trained.
    """
    found = {name: match[1] or match[2] for name in names if (match := _LORA.search(name))}
    if not found or any(f".{_PREFIX}" in name for name in found):
        return {}
    adapter = min(found.values(), key=lambda label: (label != "default", label))
    if len(set(found.values())) > 1:
        logger.warning("The model has several adapters, and only %r is written.", adapter)
    kept = {}
    for name, stored in names.items():
        if match := _CONTAINER.fullmatch(f".{name}"):
            if match[2] == adapter:
                kept[match[1].removesuffix(".modules_to_save")[1:] + match[3]] = stored
        elif stored in trained or (not trained and name.endswith(".bias")):
            kept[name] = stored  # LoRA's `bias` setting trains the base model's biases.
    return {_PREFIX + name.removeprefix(_PREFIX): stored for name, stored in kept.items()}
