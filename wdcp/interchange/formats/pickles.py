"""Reads a pickle as data, without importing or calling anything that it names.

Reading has two stages. `Unpickler` replaces every class and function with a `Call` class, whose
instances only record what the pickle does to them. `as_data` then builds a value for each call
that is in a fixed table. Any other object becomes an `Instance`, or is left out.

With `Unpickler` and `load`, this module can be the `pickle_module` of `torch.load`.
"""

import datetime
import io
import pickle
import random
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from pathlib import PosixPath, PurePosixPath, PureWindowsPath
from types import SimpleNamespace
from typing import IO, Any, ClassVar, Self
from uuid import UUID
from zoneinfo import ZoneInfo

import ml_dtypes
import numpy as np
import torch

from wdcp.format.dtypes import ITEM_BYTES
from wdcp.interchange.imported import LeftOut, RawSubclass
from wdcp.training.adapters.numpy import generators
from wdcp.training.instances import Instance

# The names that other versions of Python and NumPy have for the same things.
_RENAMED = {
    "__builtin__": "builtins",
    "copy_reg": "copyreg",
    "pathlib._local": "pathlib",
    "numpy.core.multiarray": "numpy._core.multiarray",
    "numpy.core.numeric": "numpy._core.numeric",
    "builtins:xrange": "builtins:range",
    "builtins:long": "builtins:int",
    "builtins:unicode": "builtins:str",
}
_BUILTINS = (bool, int, float, str, bytes, tuple, list, dict, set, frozenset)
# What a constructor raises for arguments that do not fit it.
_MISFITS = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


class Call:
    """Records a call of the class or function `name`, and what was then put in its result."""

    name: ClassVar[str]
    args: tuple[Any, ...]
    # Whether the pickle called it. Otherwise it only used `__new__`, so this is surely a class.
    called: bool
    state: Any
    items: list[Any]
    pairs: dict[Any, Any]

    def __new__(cls, *args: Any, **keywords: Any) -> Self:
        self = super().__new__(cls)
        self.args, self.called = (*args, *keywords.values()), False
        self.state, self.items, self.pairs = None, [], {}
        return self

    def __init__(self, *_: Any) -> None:
        self.called = True

    def __call__(self, *args: Any) -> "Call":
        return _named(f"{self.name}()")(*args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.pairs[key] = value

    def append(self, item: Any) -> None:
        self.items.append(item)


def _named(name: str) -> type[Call]:
    return type("Call", (Call,), {"name": name})


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        full = f"{_RENAMED.get(module, module)}:{name}"
        if full == "builtins:getattr":  # This is how a pickle names a nested class or a method.
            return lambda owner, attribute: _named(f"{owner.name}.{attribute}")
        if full == "torch.storage:UntypedStorage":  # `torch.load` asks a storage for its dtype.
            return SimpleNamespace(dtype=torch.uint8)
        return _named(_RENAMED.get(full, full))


def load(file: IO[bytes], **options: Any) -> Any:
    return Unpickler(file, **options).load()


def as_data(loaded: Any) -> Any:
    """Replace each `Call` in what `Unpickler` returned with a value, or with `LeftOut`."""
    # The originals are kept here too, so that their ids are not reused.
    done: dict[int, tuple[Any, Any]] = {}

    def convert(value: Any) -> Any:
        if isinstance(value, type) and issubclass(value, Call):
            return _CONSTANTS.get(
                value.name, LeftOut(f"the class or function {_dotted(value.name)}")
            )
        if not isinstance(value, Call | dict | list | tuple | set | frozenset):
            return value
        if id(value) not in done:
            done[id(value)] = value, LeftOut("a reference to what holds it")
            done[id(value)] = value, convert_parts(value)
        return done[id(value)][1]

    def convert_parts(value: Any) -> Any:
        if isinstance(value, dict):
            return {convert(key): convert(item) for key, item in value.items()}
        if not isinstance(value, Call):
            return type(value)(map(convert, value))
        try:
            return _build(value, convert)
        except _MISFITS as error:
            if value.name.startswith("torch._utils:_rebuild_tensor"):
                raise pickle.UnpicklingError(f"a tensor is malformed: {error}") from error
            return LeftOut(f"a {_dotted(value.name)}")

    return convert(loaded)


def _dotted(name: str) -> str:
    return name.replace(":", ".")


def _build(call: Call, convert: Callable[[Any], Any]) -> Any:
    """Build the value of one call. Raise if it is not data."""
    name, args = call.name, call.args
    if name == "torch._tensor:_rebuild_from_type_v2":
        return _tensor_with_attributes(convert, *args)
    if name.startswith("omegaconf.") and "_content" in call.state:
        flags = call.state["_metadata"].state["flags"] or {}
        flags = {flag: flags.get(flag) for flag in ("struct", "readonly")}
        content = convert(_config_content(call))
        return Instance(name, content, flags) if isinstance(content, dict | list) else content
    if name == "copyreg:_reconstructor":  # Protocols 0 and 1 write every object in this way.
        name, args = args[0].name, () if args[2] is None else args[2:]
    elif not (name in _FROM_ARGUMENTS or name in _FROM_STATE or _shows_its_data(call)):
        raise ValueError("it is the result of unknown code")

    args, state, items, pairs = map(convert, (args, call.state, call.items, call.pairs))
    if name in _FROM_STATE:
        return _FROM_STATE[name](state, *args)
    if name not in _FROM_ARGUMENTS:
        if type(state) is list and not (args or items or pairs):
            return Instance(name, state, None)  # A frozen dataclass with slots lists its fields.
        content = pairs or items or _content(args, call.called)
        return _instance(name, content, _attributes(state))
    value = _FROM_ARGUMENTS[name](*args)
    if items:
        deque.extend(value, items)
    for key, item in pairs.items():
        value[key] = item
    if type(value) is OrderedDict and state and "_metadata" in state:
        value._metadata = state["_metadata"]  # type: ignore[attr-defined]
    return value


def _tensor_with_attributes(
    convert: Callable[[Any], Any], function: type[Call], kind: type[Call], args: Any, state: Any
) -> Any:
    if kind.name.endswith(":DTensor"):
        return LeftOut("one rank's shard of a DTensor")
    if function.name == "torch._utils:_rebuild_wrapper_subclass":
        dtype, shape, strides = convert(args[1:4])
        data = dtype, tuple(shape), strides
    else:
        data = convert(function(*args))
    if kind.name == "torch:Tensor":
        return data
    attributes = _attributes(convert(state)) or {}
    attributes.pop("_is_param", None)
    return RawSubclass(kind.name, data, attributes)


def _shows_its_data(call: Call) -> bool:
    """Whether an unknown call makes an ordinary object, an enum's member or a container."""
    is_class = _dotted(call.name).rpartition(".")[2].lstrip("_")[:1].isupper()
    return not call.called or (is_class and len(call.args) <= 1)


def _attributes(state: Any) -> dict[str, Any] | None:
    """Return the attributes in an object's pickled state. Raise if the state has no names."""
    if state is None:
        return None
    in_dict, in_slots = state if type(state) is tuple else (state, None)
    attributes = {**(in_dict or {}), **(in_slots or {})}
    return {**attributes.pop("__dict__", {}), **attributes}  # pydantic nests its fields.


def _content(args: tuple[Any, ...], called: bool) -> Any:
    """Return the builtin value, the enum's value or the named tuple's fields in these arguments."""
    if len(args) != 1:
        return args or None
    (only,) = args
    if called:
        return only
    # A subclass of one of these builtins is pickled just as a named tuple with one field is. If
    # the class proves to be a named tuple, a resume mends it, unless the value has one item too.
    if type(only) is tuple and len(only) == 1:
        raise ValueError("it may be a tuple, or a named tuple that holds one")
    return only if type(only) in (int, float, str, bytes, tuple) else args


def _instance(name: str, content: Any, attributes: dict[str, Any] | None) -> Any:
    """Return an object's parts, or the `state_dict` of a module, an optimizer or a scheduler."""
    held = attributes or {}
    if {"_parameters", "_buffers", "_modules"} <= held.keys():
        return _module_state(held)
    if {"defaults", "state", "param_groups"} <= held.keys():
        return _optimizer_state(held)
    if "optimizer" in held and ("base_lrs" in held or name.startswith("torch.optim.lr_scheduler:")):
        return {key: value for key, value in held.items() if key != "optimizer"}
    return Instance(name, content, attributes)


def _optimizer_state(optimizer: dict[str, Any]) -> dict[str, Any]:
    """Return the state of an optimizer that was pickled whole, with its parameters numbered."""
    groups = optimizer["param_groups"]
    parameters = (parameter for group in groups for parameter in group["params"])
    numbers = {id(parameter): number for number, parameter in enumerate(parameters)}
    return {
        "state": {numbers.get(id(key), key): value for key, value in optimizer["state"].items()},
        "param_groups": [
            group | {"params": [numbers[id(parameter)] for parameter in group["params"]]}
            for group in groups
        ],
    }


def _module_state(module: dict[str, Any]) -> OrderedDict[str, Any]:
    """Return the parameters and buffers of a module that was pickled whole, by their names."""
    unsaved = module.get("_non_persistent_buffers_set", ())
    own = {**module["_parameters"], **module["_buffers"]}
    state = OrderedDict((k, v) for k, v in own.items() if v is not None and k not in unsaved)
    for prefix, child in module["_modules"].items():
        if isinstance(child, dict):
            state.update({f"{prefix}.{name}": value for name, value in child.items()})
        elif child is not None:
            state[prefix] = LeftOut("a module that pickles itself in its own way")
    return state


def _config_content(node: Any) -> Any:
    """Strip OmegaConf's nodes from a config, leaving interpolations unresolved."""
    if "_val" in node.state:
        return node.state["_val"]
    content = node.state["_content"]
    if isinstance(content, dict):
        return {key: _config_content(child) for key, child in content.items()}
    if isinstance(content, Call):  # An optional or union field holds another node.
        return _config_content(content)
    return [*map(_config_content, content)] if isinstance(content, list | tuple) else content


# NumPy's own `__setstate__` methods trust their input, so these use only its public functions.
def _dtype(state: tuple[Any, ...], code: Any, *_: Any) -> Any:
    _, byte_order, subarray, names, fields, size, _, _, *metadata = state
    if names:
        formats, offsets = zip(*(fields[name][:2] for name in names), strict=True)
        return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": size})
    if code in ("M8", "m8"):
        unit, count, *_ = metadata[0][1]
        code = f"{code}[{count}{unit.decode()}]"
    dtype = np.dtype(subarray or code)
    return dtype if byte_order in "|<" else dtype.newbyteorder(byte_order)


def _array(data: Any, dtype: Any, shape: Any, order: Any, axes: Any = None) -> Any:
    array = np.frombuffer(data, dtype)
    return array.reshape(shape).transpose(axes) if axes else array.reshape(shape, order=order)


def _scalar(dtype: Any, data: bytes) -> Any:
    return np.frombuffer(data, dtype)[0] if data else dtype.type()


def _reconstructed_array(state: tuple[Any, ...], *_: Any) -> Any:
    shape, dtype, is_fortran, data = state[-4:]
    if dtype.hasobject:
        return LeftOut("a NumPy array of objects")
    return _array(data, dtype, shape, "F" if is_fortran else "C")


def _bit_generator(state: Any, *_: Any) -> Any:
    state = state[0] if type(state) is tuple else state  # NumPy 2 adds the seed.
    return generators.build(state["bit_generator"], state)


def _python_generator(state: Any) -> random.Random:
    generator = random.Random()
    generator.setstate(state)
    return generator


def _storage(data: bytes) -> Any:
    """Load a storage from a plain pickle, which holds it as a `torch.save` file of its own."""
    from wdcp.interchange.formats import torch_files

    return torch_files.load(io.BytesIO(data), "a tensor")


# What a name stands for when it is a value, and is not called.
_CONSTANTS: dict[str, Any] = {
    **{f"builtins:{kind.__name__}": kind for kind in _BUILTINS},
    **{f"ml_dtypes:{name}": kind for name, kind in vars(ml_dtypes).items() if name in ITEM_BYTES},
    **{
        f"torch:{name}": value
        for name, value in vars(torch).items()
        if isinstance(value, torch.dtype | torch.qscheme)
    },
}
# With `_FROM_STATE`, these are the only functions that reading a pickle can run.
_FROM_ARGUMENTS: dict[str, Callable[..., Any]] = {
    **{
        f"{kind.__module__}:{kind.__name__}": kind
        for kind in (
            *(set, frozenset, complex, range, slice, bytes, bytearray, OrderedDict, Counter, deque),
            *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta),
            *(datetime.timezone, Decimal, Fraction, torch.Size, torch.device),
        )
    },
    **{
        f"torch._utils:{name}": getattr(torch._utils, name)
        for name in (
            *("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3"),
            *("_rebuild_sparse_tensor", "_rebuild_qtensor"),
        )
    },
    "torch._utils:_rebuild_parameter": lambda data, *_: data,
    "torch._utils:_rebuild_parameter_with_state": lambda data, *_: data,
    "torch._utils:_rebuild_device_tensor_from_cpu_tensor": lambda data, dtype, *_: data.to(dtype),
    "torch._utils:_rebuild_device_tensor_from_numpy": (
        lambda data, dtype, *_: torch.tensor(data, dtype=dtype)
    ),
    "torch.serialization:_get_layout": torch.serialization._get_layout,
    "torch.storage:_load_from_bytes": _storage,
    "numpy._core.multiarray:scalar": _scalar,
    "numpy._core.numeric:_frombuffer": _array,
    "_codecs:encode": lambda text, _: text.encode("latin-1"),  # Protocol 2 writes bytes as text.
    "collections:defaultdict": lambda kind=None: defaultdict(kind if kind in _BUILTINS else None),
    "pathlib:PosixPath": PosixPath,
    "pathlib:PurePosixPath": PurePosixPath,
    "pathlib:WindowsPath": PureWindowsPath,
    "pathlib:PureWindowsPath": PureWindowsPath,
    "zoneinfo:ZoneInfo._unpickle": lambda key, _: ZoneInfo(key),
}
# These take the object's state, and then the call's arguments.
_FROM_STATE: dict[str, Callable[..., Any]] = {
    "numpy:dtype": _dtype,
    "numpy._core.multiarray:_reconstruct": _reconstructed_array,
    "numpy.random._pickle:__bit_generator_ctor": _bit_generator,
    "numpy.random._pickle:__generator_ctor": (
        lambda state, engine, *_: generators.build("Generator", state or engine.state)
    ),
    "numpy.random._pickle:__randomstate_ctor": (
        lambda state, *_: generators.build("RandomState", state)
    ),
    "random:Random": _python_generator,
    "torch._C:Generator": lambda state, device: torch.Generator(device).set_state(state[2]),
    "uuid:UUID": lambda state: UUID(int=state["int"]),
}
