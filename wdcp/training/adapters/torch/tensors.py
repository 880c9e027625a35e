"""torch tensors and small values: describing them, and copying their bits out and back."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wdcp.format.dtypes import ITEM_BYTES, Words, word_type
from wdcp.format.part import Piece
from wdcp.format.tree import Node, Path, dotted, tensors, unknown_tag
from wdcp.training.adapters.base import Buffer, Copier, Source, is_instance, unstorable
from wdcp.training.adapters.numpy.arrays import empty_words
from wdcp.training.restore.load_plan import LoadPlan
from wdcp.training.save.flatten import Flattener

DTYPES = {name: getattr(torch, name) for name in ITEM_BYTES if hasattr(torch, name)}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_PLAIN = (Tensor, torch.nn.Parameter)
# torch cannot copy every dtype, and may round some on the way. It can copy integers.
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_COPIED_AS = {
    dtype: _INTEGERS[dtype.itemsize]
    for dtype in DTYPES.values()
    if dtype.itemsize < 4 and dtype not in (torch.bfloat16, torch.float16)
}
_COMPRESSED = {
    "sparse_csr": ("crow_indices", "col_indices"),
    "sparse_bsr": ("crow_indices", "col_indices"),
    "sparse_csc": ("ccol_indices", "row_indices"),
    "sparse_bsc": ("ccol_indices", "row_indices"),
}


def flatten(value: Any, path: Path, flat: Flattener) -> Node | None:
    if isinstance(value, torch.Tensor):
        _check_storable(value, path)
        if value.layout is not torch.strided:
            form, parts = _split_sparse(value, path)
            return ["torch.sparse", flat.flatten(form, path), flat.flatten(parts, path)]
        frozen = not value.requires_grad and isinstance(value, torch.nn.Parameter)
        dtype = DTYPE_NAMES[value.dtype]
        trainable = value.requires_grad and value.is_leaf
        node = flat.add("torch", value, path, dtype, frozen=frozen, trainable=trainable)
        if (owner := _owner(path, flat)) is not None:
            _follow(owner, node, flat)
        return ["torch.tensor", node]
    if type(value) is torch.Size:
        return ["torch.size", *value]
    if type(value) is torch.dtype:
        return ["torch.dtype", _name(value)]
    if type(value) is torch.device:
        return ["torch.device", str(value)]
    if type(value) is torch.Generator:
        return ["torch.generator", str(value.device), flat.flatten(value.get_state(), path)]
    return None


@torch.inference_mode(False)  # Training cannot update a tensor made in inference mode.
def build(tag: str, children: list[Any]) -> Any:
    try:
        match tag, children:
            case "torch.tensor", [(piece, words)]:
                return from_words(piece, words)
            case "torch.sparse", [form, parts]:
                return _join_sparse(form, parts)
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


def is_dtensor(value: object) -> bool:
    return type(value) not in _PLAIN and is_instance(value, "torch.distributed.tensor", "DTensor")


def local(tensor: Tensor) -> Tensor:
    """Return the plain tensor with this rank's values: a DTensor's shard, or a subclass's data."""
    if is_dtensor(tensor):
        tensor = tensor._local_tensor  # type: ignore[attr-defined]
    if type(tensor) in _PLAIN or _is_wrapper(tensor) or torch.nn.parameter.is_lazy(tensor):
        return tensor
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.as_subclass(Tensor)


def _is_wrapper(tensor: Tensor) -> bool:
    """Return whether a tensor has no memory of its own, and keeps its values in its attributes."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def _owner(path: Path, flat: Flattener) -> Tensor | None:
    """Return the `Parameter` subclass that a tensor belongs to, as `weight.absmax` to `weight`."""
    name = dotted(path)
    while name := name.rpartition(".")[0]:
        if source := flat.sources.get(name):
            return source.origin if type(source.origin) not in _PLAIN else None  # type: ignore[no-any-return]
    return None


def _follow(owner: Tensor, node: Node, flat: Flattener) -> None:
    """Count the tensors in `node` as frozen if `owner` is, and as changed whenever it changes."""
    if isinstance(owner, torch.nn.Parameter) and not owner.requires_grad:
        for name, stored in tensors(node):
            if name == stored:
                flat.sources[name] = flat.sources[name]._replace(frozen=True, origin=owner)


def _check_storable(tensor: Tensor, path: Path) -> None:
    tensor = local(tensor)
    if type(tensor) not in _PLAIN:
        if torch.nn.parameter.is_lazy(tensor):
            raise unstorable(path, "not initialised yet", "Run one forward pass before saving.")
        what = f"a {type(tensor).__name__}, a tensor subclass"
        raise unstorable(path, what, "Save plain tensors from which you can rebuild it.")
    if tensor.is_meta:
        raise unstorable(path, "on the meta device, and has no values", "Materialise it first.")
    if tensor.is_nested or tensor.is_mkldnn:
        raise unstorable(
            path, "a nested or MKL-DNN tensor", "Save .unbind() or .to_dense() instead."
        )
    if tensor.dtype not in DTYPE_NAMES:
        hint = "If it is quantized, save its int_repr() with its scale and zero point."
        raise unstorable(path, f"a tensor of type {tensor.dtype}", hint)


def identity(tensor: Any) -> Hashable | None:
    if is_dtensor(tensor):
        # An empty shard has no address, but every rank must find the same tensors tied.
        return "sharded", identity(local(tensor)) or id(tensor)
    if (
        not isinstance(tensor, Tensor)
        or type(tensor := local(tensor)) not in _PLAIN
        or tensor.layout is not torch.strided
        or not (address := tensor.data_ptr())
    ):
        return None
    view = tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()
    return address, tensor.device, view


def describe(value: Any) -> str:
    if not isinstance(value, Tensor):
        return f"a {type(value).__name__}"
    if value.layout is torch.strided:
        placed = f" placed as {value.placements}" if is_dtensor(value) else ""  # type: ignore[attr-defined]
        return f"a {_name(value.dtype)} tensor of shape {list(value.shape)}{placed}"
    (layout, shape, _), parts = _sparse_parts(value)
    indices, *_, values = parts.values()
    each = list(values.shape[1 if value.is_sparse else indices.ndim :])
    return (
        f"a {_name(value.dtype)} {layout} tensor of shape {list(shape)} "
        f"with {_name(indices.dtype)} indices to values of shape {each}"
    )


def _name(constant: object) -> str:
    return str(constant).removeprefix("torch.")


def _split_sparse(sparse: Tensor, path: Path) -> tuple[tuple[Any, ...], dict[str, Tensor]]:
    form, parts = _sparse_parts(sparse)
    try:
        # torch lets a program make an invalid sparse tensor, which a resume would then refuse.
        _join_sparse(form, parts)
    except RuntimeError as error:
        what = f"an invalid sparse tensor ({error})"
        raise unstorable(path, what, "Sort its indices, or save .to_dense().") from error
    return form, parts


def _sparse_parts(sparse: Tensor) -> tuple[tuple[Any, ...], dict[str, Tensor]]:
    sparse, layout = sparse.detach(), _name(sparse.layout)
    if sparse.layout is torch.sparse_coo:
        parts = {"indices": sparse._indices(), "values": sparse._values()}
        return (layout, tuple(sparse.shape), sparse.is_coalesced()), parts
    parts = {name: getattr(sparse, name)() for name in (*_COMPRESSED[layout], "values")}
    return (layout, tuple(sparse.shape), None), parts


def _join_sparse(form: tuple[Any, ...], parts: dict[str, Tensor]) -> Tensor:
    layout, shape, coalesced = form
    options: dict[str, Any] = {"size": shape, "device": "cpu", "check_invariants": True}
    if layout == "sparse_coo":
        options["is_coalesced"] = coalesced
        return torch.sparse_coo_tensor(parts["indices"], parts["values"], **options)
    indices = [parts[name] for name in _COMPRESSED[layout]]
    options["layout"] = getattr(torch, layout)
    return torch.sparse_compressed_tensor(indices[0], indices[1], parts["values"], **options)


def from_words(piece: Piece, words: Words) -> Tensor:
    if not words.size:
        return torch.empty(piece.held_shape, dtype=DTYPES[piece.dtype], device="cpu")
    return torch.from_numpy(words.view(np.uint8)).view(DTYPES[piece.dtype]).view(piece.held_shape)


def allocate(source: Source) -> Buffer:
    piece = source.piece
    if source.value.is_cuda and piece.nbytes:
        pinned = torch.empty(piece.nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        native = pinned.view(DTYPES[piece.dtype]).view(piece.held_shape)
        return Buffer(pinned.numpy().view(word_type(piece.dtype)), native, source.adapter)
    words = empty_words(piece)
    return Buffer(words, from_words(piece, words), source.adapter)


def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> None:
    if integers := _COPIED_AS.get(source.dtype):
        target, source = target.view(integers), source.resolve_neg().view(integers)
    target.copy_(source, non_blocking)


def copier(deferred: Sequence[Tensor] = ()) -> Copier:
    # These events mark the present point in each device's stream.
    devices = {tensor.device for tensor in deferred if tensor.is_cuda}
    return _copying(
        {device: torch.cuda.current_stream(device).record_event() for device in devices}
    )


@contextmanager
def _copying(events: dict[torch.device, Any]) -> Iterator[Callable[[Tensor, Buffer], None]]:
    """Copy on a side stream for each device that has an event, and else on the current stream."""
    devices = set()

    def copy_out(tensor: Tensor, buffer: Buffer) -> None:
        if tensor.is_cuda:
            devices.add(tensor.device)
        _copy(buffer.native, local(tensor), tensor.is_cuda)

    with ExitStack() as stack:
        for device, event in events.items():
            side = torch.cuda.Stream(device)
            side.wait_event(event)
            stack.enter_context(torch.cuda.stream(side))
        try:
            # Inference mode may write to buffers that were made under any mode.
            with torch.inference_mode():
                yield copy_out
        finally:
            for device in devices:
                torch.cuda.current_stream(device).synchronize()


def version(tensor: Tensor) -> Hashable | None:
    """Return torch's change counters, which miss writes through `.data`, NumPy or fused steps."""
    held = local(tensor)
    return None if held.is_inference() else (held.data_ptr(), held._version, tensor._version)


def copy_in(live: Tensor, saved: Tensor) -> None:
    live, saved = local(live), local(saved)
    with torch.inference_mode(live.is_inference()), torch.no_grad():
        if live.layout is not torch.strided:
            if not live.is_sparse:  # Only COO takes on a new number of values by itself.
                live.resize_as_sparse_(saved.to(live.device))
            live.copy_(saved)
            return
        # An expanded view repeats its memory, and torch writes only to one that does not.
        for axis, stride in enumerate(live.stride()):
            if stride == 0 and live.shape[axis]:
                live, saved = live.narrow(axis, 0, 1), saved.narrow(axis, 0, 1)
        _copy(live, saved)


def same_bits(first: Tensor, second: Tensor) -> bool:
    return torch.equal(as_bytes(first), as_bytes(second))


def as_bytes(tensor: Tensor) -> Tensor:
    tensor = local(tensor)
    dense = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    _copy(dense, tensor)
    return dense.view(-1).view(torch.uint8)


def _fits_expanded(live: Tensor, saved: Tensor) -> bool:
    """Return whether `saved` repeats itself wherever `live` repeats its memory."""
    return live.layout is not torch.strided or all(
        same_bits(saved, saved.narrow(axis, 0, 1).expand_as(saved))
        for axis, stride in enumerate(live.stride())
        if stride == 0 and live.shape[axis] > 1 and live.numel()
    )


def plan_load(live: Tensor, saved: Any, path: Path, plan: LoadPlan) -> None:
    if saved is live:  # It was skipped.
        return
    if live.is_meta:
        plan.reject(path, "on the meta device, where it can hold no values")
    elif describe(saved) != describe(live):
        plan.compare(path, describe(saved), describe(live))
    elif not _fits_expanded(local(live), local(saved)):
        plan.reject(path, "an expanded view, but saved with values that do not repeat")
    else:
        plan.claim(path, identity(live), saved, same_bits)
        plan.actions.append(partial(copy_in, live, saved))
