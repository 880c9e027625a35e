"""The adapter within a live PEFT model, under the names that PEFT's own files use."""

import logging
import re
from collections.abc import Collection, Mapping

_PREFIX = "base_model.model."
_LORA = re.compile(r"\.lora_(?:A\.([^.]+)\.weight|embedding_A\.([^.]+))$")
# Each of these holds one module or tensor for each adapter, under the adapter's name.
_HELD = re.compile(r"(.*\.(?:lora_\w+|modules_to_save|trainable_tokens_delta))\.([^.]+)(.*)")

logger = logging.getLogger("wdcp")


def adapter_of(names: Mapping[str, str], trained: Collection[str]) -> dict[str, str]:
    """Both map a name to the one it is stored under. Empty unless this is a model with LoRA.

    `trained` has the stored names of the weights that are known to have been trained.
    """
    found = {name: match[1] or match[2] for name in names if (match := _LORA.search(name))}
    if not found or any(f".{_PREFIX}" in name for name in found):
        return {}
    adapter = min(found.values(), key=lambda one: (one != "default", one))
    if len(set(found.values())) > 1:
        logger.warning("The model has several adapters, and only %r is written.", adapter)
    kept = {}
    for name, stored in names.items():
        if held := _HELD.fullmatch(f".{name}"):
            if held[2] == adapter:
                kept[held[1].removesuffix(".modules_to_save")[1:] + held[3]] = stored
        elif stored in trained or (not trained and name.endswith(".bias")):
            kept[name] = stored  # LoRA's `bias` setting trains those of the base model.
    return {_PREFIX + name.removeprefix(_PREFIX): stored for name, stored in kept.items()}
