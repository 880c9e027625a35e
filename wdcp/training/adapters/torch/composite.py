"""Splitting sparse, quantized and subclassed tensors into plain parts, and joining them again.

Each kind splits into a form, which is a tuple of plain values, and a dict of its parts.
"""

from typing import Any

import torch
from torch import Tensor

from wdcp.training import instances

Form = tuple[Any, ...]

_COMPRESSED = {
    "sparse_csr": ("crow_indices", "col_indices"),
    "sparse_bsr": ("crow_indices", "col_indices"),
    "sparse_csc": ("ccol_indices", "row_indices"),
    "sparse_bsc": ("ccol_indices", "row_indices"),
}
# These are the packed weights that torch's quantized modules put in their `state_dict`.
_PACKED = (
    "__torch__.torch.classes.rnn.CellParamsBase",
    "__torch__.torch.classes.quantized.LinearPackedParamsBase",
)


def name_of(constant: object) -> str:
    return str(constant).removeprefix("torch.")


def split_sparse(sparse: Tensor) -> tuple[Form, dict[str, Tensor]]:
    sparse, layout = sparse.detach(), name_of(sparse.layout)
    if sparse.layout is torch.sparse_coo:
        parts = {"indices": sparse._indices(), "values": sparse._values()}
        return (layout, tuple(sparse.shape), sparse.is_coalesced()), parts
    parts = {name: getattr(sparse, name)() for name in (*_COMPRESSED[layout], "values")}
    return (layout, tuple(sparse.shape), None), parts


def join_sparse(form: Form, parts: dict[str, Tensor]) -> Tensor:
    layout, shape, coalesced = form
    options: dict[str, Any] = {"size": shape, "device": "cpu", "check_invariants": True}
    if layout == "sparse_coo":
        options["is_coalesced"] = coalesced
        return torch.sparse_coo_tensor(parts["indices"], parts["values"], **options)
    indices = [parts[name] for name in _COMPRESSED[layout]]
    options["layout"] = getattr(torch, layout)
    return torch.sparse_compressed_tensor(indices[0], indices[1], parts["values"], **options)


def split_quantized(tensor: Tensor) -> tuple[Form, dict[str, Tensor]]:
    if tensor.qscheme() == torch.per_tensor_affine:
        axis = None
        scale = torch.tensor(tensor.q_scale(), dtype=torch.float64, device="cpu")
        zero_point = torch.tensor(tensor.q_zero_point(), device="cpu")
    else:
        axis = tensor.q_per_channel_axis()
        scale, zero_point = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    parts = {"int_repr": tensor.int_repr(), "scale": scale, "zero_point": zero_point}
    return (tensor.dtype, tuple(tensor.shape), axis), parts


def join_quantized(form: Form, parts: dict[str, Tensor]) -> Tensor:
    dtype, shape, axis = form
    scale, zero_point = parts["scale"], parts["zero_point"]
    options: dict[str, Any] = {"dtype": dtype, "device": "cpu"}
    if axis is None:
        options |= {"scale": scale.item(), "zero_point": zero_point.item()}
        tensor = torch._empty_affine_quantized(shape, **options)
    else:
        options |= {"scales": scale, "zero_points": zero_point, "axis": axis}
        tensor = torch._empty_per_channel_affine_quantized(shape, **options)
    # Copying the memory works for 4-bit and 2-bit types too, whose `int_repr` is packed.
    tensor.untyped_storage().copy_(parts["int_repr"].untyped_storage())
    return tensor


def is_packed(value: object) -> bool:
    """Return whether a value is the packed weights of a quantized recurrent layer."""
    return isinstance(value, torch.ScriptObject) and value._type().qualified_name() in _PACKED


def split_packed(packed: Any) -> tuple[str, Any]:
    parts, name = packed.__getstate__()
    return name, parts


def join_packed(name: str, parts: Any) -> Any:
    if name not in _PACKED:
        raise ValueError(f"{name!r} is not a class of packed weights")
    packed: Any = torch.ScriptObject.__new__(torch.ScriptObject)
    packed.__setstate__((parts, name))
    return packed


def is_wrapper(kind: type[Tensor]) -> bool:
    """Return whether such tensors have no memory of their own, and keep values in attributes."""
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def attributes_of(tensor: Tensor) -> dict[str, Any]:
    """Return a subclass's attributes, without torch's mark of a parameter and its size caches."""
    return {
        name: value
        for name, value in instances.attributes_of(tensor).items()
        if name != "_is_param" and not name.endswith(("_capsule", "_capsule_len"))
    }


def set_attributes(tensor: Tensor, attributes: dict[str, Any]) -> None:
    instances.fill(tensor, instances.Instance("", None, attributes))


def join_subclass(kind: Any, data: Tensor | Form, attributes: dict[str, Any]) -> Any:
    """Make a tensor of a subclass from its values, or a wrapper's form, and run none of its code.

    If the class is not defined, return the plain tensor, or a wrapper's attributes.
    """
    has_values = isinstance(data, Tensor)
    if not (kind and issubclass(kind, Tensor)) or is_wrapper(kind) == has_values:
        return data if has_values else attributes
    if isinstance(data, Tensor):
        tensor = data.as_subclass(kind)
    else:
        dtype, shape, strides = data
        cpu = torch.device("cpu")
        tensor = Tensor._make_wrapper_subclass(kind, shape, strides, dtype=dtype, device=cpu)
    set_attributes(tensor, attributes)
    return tensor
