"""Casts floating-point tensors without torch, giving the same bits as torch does."""

import numpy as np

from wdcp.errors import UsageError
from wdcp.format import tree
from wdcp.format.dtypes import Words, word_type
from wdcp.format.numbers import NUMPY_TYPES
from wdcp.format.part import Piece

FLOATS = ("float64", "float32", "float16", "bfloat16")
_SPELLINGS = {
    **dict.fromkeys(("float32", "fp32", "f32", "float"), "float32"),
    **dict.fromkeys(("float16", "fp16", "f16", "half"), "float16"),
    **dict.fromkeys(("bfloat16", "bf16"), "bfloat16"),
}


def as_dtype(value: object) -> str:
    """Return the name of a dtype to cast to, given as text or as torch or NumPy has it."""
    text = value.__name__ if isinstance(value, type) else str(value)
    if name := _SPELLINGS.get(text.strip().lower().removeprefix("torch.")):
        return name
    raise UsageError(
        f"dtype must be float32 (fp32), float16 (fp16) or bfloat16 (bf16), not {value!r}."
    )


def is_castable(tensor: Piece) -> bool:
    """Whether to cast a tensor. An optimizer's step count is a float, but must not be rounded."""
    return tensor.dtype in FLOATS and not (tensor.name.endswith(".step") and not tensor.shape)


def quantized_parts(node: tree.Node) -> set[str]:
    """Return the stored names of the parts of quantized tensors, whose scales must not be cast."""
    stored = dict(tree.tensors(node))
    # bitsandbytes saves each part of a weight under a key that continues the weight's own.
    marker = ".quant_state.bitsandbytes__"
    weights = {name.partition(marker)[0] for name in stored if marker in name}
    parts = {stored[name] for name in stored if {name, name.rpartition(".")[0]} & weights}
    return parts | _within_quantized(node)


def _within_quantized(node: tree.Node) -> set[str]:
    match node:
        case ["torch.quantized" | "torch.packed", *_] | ["torch.subclass", _, ["tuple", *_], _]:
            return {stored for _, stored in tree.tensors(node)}
        case [_, *children]:
            return set().union(*map(_within_quantized, children))
    return set()


def cast(words: Words, old: str, new: str) -> tuple[Words, bool]:
    """Round to the dtype `new`. Also return whether any value overflowed to infinity."""
    with np.errstate(all="ignore"):
        values = words.view(NUMPY_TYPES[old])
        # torch rounds float64 to float32 first, and gives every bfloat16 NaN the same bits.
        result = values.astype(np.float32, copy=False).astype(NUMPY_TYPES[new])
        if new == "bfloat16":
            result[np.isnan(result)] = np.nan
        return result.view(word_type(new)), bool((np.isinf(result) & np.isfinite(values)).any())
