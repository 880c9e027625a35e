"""Extracts the LoRA adapter from a PEFT model's state, with the names that PEFT's files use."""

import logging
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from wdcp.errors import UsageError
from wdcp.interchange.formats.weights import read_json

_PREFIX = "base_model.model."
_LORA = re.compile(r"\.lora_(?:A\.([^.]+)\.weight|embedding_A\.([^.]+))$")
# Matches PEFT's containers, which hold a module or tensor under each adapter's name.
_CONTAINER = re.compile(r"(.*\.(?:lora_\w+|modules_to_save|trainable_tokens_delta))\.([^.]+)(.*)")
# The names that Transformers' models give to their input and output embeddings.
_LAYERS = (
    *("embed_tokens", "wte", "word_embeddings", "embed_in", "tok_embeddings", "token_embedding"),
    *("shared", "lm_head", "lm_head.decoder", "embed_out", "predictions.decoder"),
)
_LAYER = rf"(?:^|\.)(?:{'|'.join(map(re.escape, _LAYERS))})\."
_EMBEDDING = re.compile(rf"{_LAYER}(?:token_adapter\.)?(?:base_layer\.)?(?:weight|bias)$")
_SAVED_WHOLE = re.compile(rf"{_LAYER}modules_to_save\.")
_TARGETED = re.compile(r"(?:^|\.)(?:embed_tokens|lm_head)\.lora_")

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
    return _prefixed(kept)


def embeddings_of(names: Mapping[str, str]) -> dict[str, str]:
    """Return the base model's input and output embeddings, in the form of `adapter_of`."""
    found = {name: stored for name, stored in names.items() if _EMBEDDING.search(name)}
    if not found:
        logger.warning("No layer has a usual name for embeddings, so the adapter holds none.")
    return _prefixed(found)


def needs_embeddings(shapes: Mapping[str, Sequence[int]], vocabulary: int | None) -> bool:
    """Decide as PEFT does: an adapter holds the embeddings if they have LoRA or were resized.

    `vocabulary` is the size of the base model's, if that is known.
    """
    if any(map(_TARGETED.search, shapes)):
        return True
    rows = {shape[0] for name, shape in shapes.items() if _EMBEDDING.search(name)}
    if not rows:
        # Under unusual names, the only sign of a resize is that no tensor has the original size.
        sizes = {size for shape in shapes.values() for size in shape[:1]}
        return (
            bool(vocabulary)
            and vocabulary not in sizes
            and not any(map(_SAVED_WHOLE.search, shapes))
        )
    if vocabulary is None:
        logger.warning(
            "Cannot tell whether the embeddings were resized, so the adapter leaves them out. "
            "Pass --embeddings or --no-embeddings, or a --config that names a base model on this "
            "machine."
        )
        return False
    return rows != {vocabulary}


def base_vocabulary(peft_config: Mapping[str, Any]) -> int | None:
    """Read the base model's `vocab_size` from its folder or the Hub's cache, without a download."""
    if not (base := peft_config.get("base_model_name_or_path")):
        return None
    with suppress(ImportError, KeyError, OSError, TypeError, ValueError, UsageError):
        path: Any = Path(base, "config.json")
        if not path.is_file():
            from huggingface_hub import try_to_load_from_cache

            path = try_to_load_from_cache(base, "config.json", revision=peft_config.get("revision"))
        config = read_json(Path(path), dict[str, Any])
        return int((config | (config.get("text_config") or {}))["vocab_size"])
    return None


def _prefixed(names: Mapping[str, str]) -> dict[str, str]:
    return {_PREFIX + name.removeprefix(_PREFIX): stored for name, stored in names.items()}
