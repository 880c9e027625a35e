"""torch tensors and small values: describing them, and copying their bits out and back."""

from collections.abc import Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from wdcp.format.records import Hasher
from wdcp.format.tree import Node, Path, dotted, tensors, unknown_tag
from wdcp.training.adapters.base import is_instance, unstorable
from wdcp.training.adapters.torch import buffers, composite, generators
from wdcp.training.adapters.torch.buffers import DTYPES, copy_bits, from_words
from wdcp.training.adapters.torch.composite import is_wrapper, name_of
from wdcp.training.instances import class_name
from wdcp.training.restore.load_plan import LoadPlan
from wdcp.training.save.flatten import Flattener

allocate, copier = buffers.allocate, buffers.copier

DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_PLAIN = (Tensor, torch.nn.Parameter)


def flatten(value: Any, path: Path, flat: Flattener) -> Node | None:
    if isinstance(value, Tensor):
        # A save visits every tensor, so the usual one skips the checks that cannot apply to it.
        if _is_ordinary(value) and not flat.owners:
            return _flatten_dense(value, path, flat)
        _check_storable(value, path)
        node = _flatten_tensor(value, path, flat)
        _follow(value if _is_subclass(value) else _owner(path, flat), node, flat)
        return node
    if composite.is_packed(value):
        name, parts = composite.split_packed(value)
        return ["torch.packed", name, flat.flatten(parts, path)]
    if type(value) is torch.Size:
        return ["torch.size", *value]
    if type(value) is torch.dtype:
        return ["torch.dtype", name_of(value)]
    if type(value) is torch.device:
        return ["torch.device", str(value)]
    if type(value) is torch.Generator:
        return ["torch.generator", str(value.device), flat.flatten(value.get_state(), path)]
    return None


def _is_ordinary(tensor: Tensor) -> bool:
    """Return whether a tensor is dense, storable and of no subclass, as nearly all are."""
    return (
        type(tensor) in _PLAIN
        and tensor.layout is torch.strided
        and tensor.dtype in DTYPE_NAMES
        and not (tensor.is_meta or tensor.is_nested)
    )


def _flatten_dense(tensor: Tensor, path: Path, flat: Flattener) -> Node:
    plain = local(tensor) if _is_subclass(tensor) else tensor
    frozen, trainable = _is_frozen(tensor), tensor.requires_grad and tensor.is_leaf
    dtype = DTYPE_NAMES[plain.dtype]
    node = flat.add("torch", plain, path, dtype, frozen=frozen, trainable=trainable)
    return ["torch.tensor", node] if plain.is_cpu else ["torch.tensor", node, plain.device.type]


def _flatten_tensor(tensor: Tensor, path: Path, flat: Flattener) -> Node:
    if is_wrapper(type(local(tensor))):
        data = flat.flatten((tensor.dtype, tuple(tensor.shape), tensor.stride()), path)
    elif tensor.layout is not torch.strided or tensor.is_quantized:
        tag = "torch.quantized" if tensor.is_quantized else "torch.sparse"
        split = composite.split_quantized if tensor.is_quantized else composite.split_sparse
        return [tag, *(flat.flatten(each, path) for each in split(tensor))]
    else:
        data = _flatten_dense(tensor, path, flat)
    if not _has_attributes(tensor):
        return data
    attributes = flat.flatten(composite.attributes_of(tensor), path)
    return ["torch.subclass", class_name(type(tensor)), data, attributes]


@torch.inference_mode(False)  # Training cannot update a tensor made in inference mode.
def build(tag: str, children: list[Any]) -> Any:
    try:
        match tag, children:
            case "torch.tensor", [(piece, words)] | [(piece, words), str()]:
                return from_words(piece, words)
            case "torch.sparse", [form, parts]:
                return composite.join_sparse(form, parts)
            case "torch.quantized", [form, parts]:
                return composite.join_quantized(form, parts)
            case "torch.subclass", [kind, data, attributes]:
                return composite.join_subclass(kind, data, attributes)
            case "torch.packed", [name, parts]:
                return composite.join_packed(name, parts)
            case "torch.size", sides:
                return torch.Size(sides)
            case "torch.dtype", [name] if isinstance(getattr(torch, name), torch.dtype):
                return getattr(torch, name)
            case "torch.device", [name]:
                return torch.device(name)
            case "torch.generator", [device, state]:
                return generators.build(device, state)
    except RuntimeError as error:
        raise ValueError(error) from error
    raise unknown_tag(tag)


def is_dtensor(value: object) -> bool:
    return type(value) not in _PLAIN and (
        is_instance(value, "torch.distributed.tensor", "DTensor")
        or is_instance(value, "torch.distributed._tensor", "DTensor")  # Its module in torch 2.4.
    )


def local(tensor: Tensor) -> Tensor:
    """Return the plain tensor with this rank's values: a DTensor's shard, or a subclass's data."""
    if is_dtensor(tensor):
        tensor = tensor._local_tensor  # type: ignore[attr-defined]
    if type(tensor) in _PLAIN or is_wrapper(type(tensor)) or torch.nn.parameter.is_lazy(tensor):
        return tensor
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.as_subclass(Tensor)


def is_dense(tensor: Tensor) -> bool:
    """Return whether a tensor's values are simply its memory."""
    return not (is_wrapper(type(tensor)) or tensor.is_quantized) and tensor.layout is torch.strided


def _is_subclass(tensor: Tensor) -> bool:
    return type(tensor) not in _PLAIN and not is_dtensor(tensor)


def _has_attributes(tensor: Tensor) -> bool:
    """Like `state_dict`, this takes a subclass of `Parameter` for its plain values."""
    kind = type(tensor)
    return _is_subclass(tensor) and (is_wrapper(kind) or not issubclass(kind, torch.nn.Parameter))


def _inner(tensor: Tensor) -> dict[str, Tensor]:
    """Return the tensors in which a wrapper subclass keeps its values."""
    if not (_is_subclass(tensor) and is_wrapper(type(tensor))):
        return {}
    attributes = sorted(composite.attributes_of(tensor).items())
    return {name: value for name, value in attributes if isinstance(value, Tensor)}


def _is_frozen(tensor: Tensor) -> bool:
    return not tensor.requires_grad and isinstance(tensor, torch.nn.Parameter)


def _owner(path: Path, flat: Flattener) -> Any:
    """Return the subclassed tensor that this one is a part of, as `weight.absmax` of `weight`."""
    name = dotted(path)
    while name := name.rpartition(".")[0]:
        if name in flat.owners:
            return flat.owners[name]
    return None


def _follow(owner: Tensor | None, node: Node, flat: Flattener) -> None:
    """If `owner` is frozen, count the tensors in `node` as frozen, and as changed when it is.

    They need it because they are not parameters, and may be made anew for each `state_dict`.
    """
    if owner is not None and _is_frozen(owner):
        for name, stored in tensors(node):
            if name == stored:
                flat.sources[name] = flat.sources[name]._replace(frozen=True, origin=owner)
                flat.owners[name] = owner


def _check_storable(tensor: Tensor, path: Path) -> None:
    held = local(tensor)
    if torch.nn.parameter.is_lazy(held):
        raise unstorable(path, "not initialised yet", "Run one forward pass before saving.")
    if held.is_meta:
        raise unstorable(path, "on the meta device, and has no values", "Materialise it first.")
    if held.is_nested or held.is_mkldnn:
        raise unstorable(
            path, "a nested or MKL-DNN tensor", "Save .unbind() or .to_dense() instead."
        )
    if is_wrapper(type(held)):
        hint = "Save plain tensors from which you can rebuild it."
        if any(map(is_dtensor, (tensor, *_inner(held).values()))):
            raise unstorable(path, f"a sharded {type(held).__name__}", hint)
        if held.data_ptr():
            what = f"a {type(held).__name__}, with both __torch_dispatch__ and memory of its own"
            raise unstorable(path, what, hint)
    elif held.layout is not torch.strided:
        try:
            # torch lets a program make an invalid sparse tensor, which a resume would then refuse.
            composite.join_sparse(*composite.split_sparse(held))
        except RuntimeError as error:
            what = f"an invalid sparse tensor ({error})"
            raise unstorable(path, what, "Sort its indices, or save .to_dense().") from error
    elif held.dtype not in DTYPE_NAMES and not held.is_quantized:
        raise unstorable(path, f"a tensor of type {held.dtype}", "View it as integers.")


def identity(tensor: Any) -> Hashable | None:
    if type(tensor) not in _PLAIN:
        if is_dtensor(tensor):
            # An empty shard has no address, but every rank must find the same tensors tied.
            return "sharded", identity(local(tensor)) or id(tensor)
        if not isinstance(tensor, Tensor) or type(tensor := local(tensor)) not in _PLAIN:
            return None
    if not (is_dense(tensor) and (address := tensor.data_ptr())):
        return None
    view = tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()
    return address, tensor.device, view


def describe(value: Any) -> str:
    if not isinstance(value, Tensor):
        return f"a {type(value).__name__}"
    if torch.nn.parameter.is_lazy(value):
        return "a tensor that is not initialised yet"
    if _is_subclass(value):
        value = local(value)
    shape = f"of shape {list(value.shape)}"
    if is_dtensor(value):
        return f"a {name_of(value.dtype)} tensor {shape} placed as {value.placements}"
    if is_wrapper(type(value)):
        parts = "".join(f", whose {name} is {describe(one)}" for name, one in _inner(value).items())
        return f"a {name_of(value.dtype)} {type(value).__name__} {shape}{parts}"
    if value.is_quantized:
        return f"a {name_of(value.dtype)} {name_of(value.qscheme())} tensor {shape}"
    if value.layout is torch.strided:
        return f"a {name_of(value.dtype)} tensor {shape}"
    indices, *_, values = composite.split_sparse(value)[1].values()
    each = list(values.shape[1 if value.is_sparse else indices.ndim :])
    return (
        f"a {name_of(value.dtype)} {name_of(value.layout)} tensor {shape} "
        f"with {name_of(indices.dtype)} indices to values of shape {each}"
    )


def version(tensor: Tensor) -> Hashable | None:
    """Return torch's change counters, which miss writes through `.data`, NumPy or fused steps."""
    held = local(tensor)
    if held.is_inference():
        return None
    return held.data_ptr(), held._version, tensor._version, *map(version, _inner(held).values())


def copy_in(live: Tensor, saved: Tensor) -> None:
    """Give a live tensor the bits of one that `describe` finds alike."""
    if _has_attributes(live) and _has_attributes(saved):
        inner, attributes = _inner(live), composite.attributes_of(saved)
        for name, tensor in inner.items():
            copy_in(tensor, attributes.pop(name))
        composite.set_attributes(live, attributes)
    live, saved = local(live), local(saved)
    if is_wrapper(type(live)):
        return
    with torch.inference_mode(live.is_inference()), torch.no_grad():
        if live.dtype in (torch.quint4x2, torch.quint2x4):  # torch cannot copy these.
            live.data = saved.to(live.device)
            return
        if not is_dense(live):
            if name_of(live.layout) not in ("strided", "sparse_coo"):
                live.resize_as_sparse_(saved.to(live.device))  # The others do this themselves.
            live.copy_(saved)
            return
        # An expanded view repeats its memory, and torch writes only to one that does not.
        for axis, stride in enumerate(live.stride()):
            if stride == 0 and live.shape[axis]:
                live, saved = live.narrow(axis, 0, 1), saved.narrow(axis, 0, 1)
        copy_bits(live, saved)


def digest(tensor: Tensor) -> bytes:
    return Hasher(as_bytes(tensor).numpy().data).digest()


def same_bits(first: Tensor, second: Tensor) -> bool:
    return torch.equal(as_bytes(first), as_bytes(second))


def as_bytes(tensor: Tensor) -> Tensor:
    tensor = local(tensor).detach()
    dense = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    copy_bits(dense, tensor)
    return dense.view(-1).view(torch.uint8)


def _fits_expanded(live: Tensor, saved: Tensor) -> bool:
    """Return whether `saved` repeats itself wherever `live` repeats its memory."""
    return not is_dense(live) or all(
        same_bits(saved, saved.narrow(axis, 0, 1).expand_as(saved))
        for axis, stride in enumerate(live.stride())
        if stride == 0 and live.shape[axis] > 1 and live.numel()
    )


def check(live: Tensor, saved: Any, path: Path, plan: LoadPlan) -> None:
    """Reject a saved value that `copy_in` cannot put into this tensor exactly."""
    if live.is_meta:
        plan.reject(path, "on the meta device, where it can hold no values")
    elif describe(saved) != describe(live):
        plan.compare(path, describe(saved), describe(live))
    elif not _fits_expanded(local(live), local(saved)):
        plan.reject(path, "an expanded view, but saved with values that do not repeat")
    else:
        plan.claim(path, identity(live), saved, same_bits)


def plan_load(live: Tensor, saved: Any, path: Path, plan: LoadPlan) -> None:
    if saved is not live:  # If it is, it was skipped.
        check(live, saved, path, plan)
        plan.actions.append(partial(copy_in, live, saved))
