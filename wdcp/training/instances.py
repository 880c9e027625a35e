"""Objects that are only data: dataclasses, named tuples, enums, namespaces and the like.

Such an object is stored as its class's name and its plain parts, without pickle. It is rebuilt
from a class that the program has already defined. Nothing is imported to find that class, and
none of its code is run.
"""

import argparse
import dataclasses
import enum
import sys
from collections import Counter, OrderedDict, UserDict, UserList, UserString, defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

from wdcp.training.adapters.base import is_instance

# Each builtin that a data class may extend, and how to copy an instance's content without calling
# methods that the class has overridden.
_CONTENT: dict[type, Any] = {
    str: str.__str__,
    int: int.__int__,
    float: float.__float__,
    bytes: lambda value: bytes(memoryview(value)),
    tuple: lambda value: tuple(tuple.__iter__(value)),
    frozenset: lambda value: frozenset(frozenset.__iter__(value)),
    set: lambda value: set(set.__iter__(value)),
    list: list.copy,
    deque: lambda value: deque(deque.__iter__(value), value.maxlen),
    OrderedDict: lambda value: {key: dict.get(value, key) for key in OrderedDict.__iter__(value)},
    dict: lambda value: dict(dict.items(value)),
}
CONTAINERS = (list, tuple, deque, set, dict, OrderedDict, Counter, defaultdict)
_ATOMS = (int, float, str, bool, bytes, type(None))
_MUTABLE = (set, list, deque, OrderedDict, dict)
# The classes whose data is in their attributes, and the marks of dataclasses, attrs and pydantic.
_RECORDS = (SimpleNamespace, argparse.Namespace, UserDict, UserList, UserString)
_RECORD_MARKS = ("__dataclass_fields__", "__attrs_attrs__", "__pydantic_fields__")


@dataclasses.dataclass(eq=False)
class Instance:
    """An object, taken apart."""

    # Its class, as "module:qualname".
    name: str
    # The object as the builtin type that it extends, an enum member's value, or None.
    content: Any
    attributes: dict[str, Any] | None

    @property
    def plain(self) -> Any:
        """What stands in for the object if its class is not defined."""
        return self.attributes or {} if self.content is None else self.content


def take_apart(value: Any) -> Instance | None:
    """Return the parts of a data object, as shallow copies, or None if it is not one."""
    kind: Any = type(value)
    if is_instance(value, "omegaconf", "Container"):
        api = sys.modules["omegaconf"].OmegaConf
        flags = {"struct": api.is_struct(value), "readonly": api.is_readonly(value)}
        return Instance(class_name(kind), api.to_container(value), flags)
    if isinstance(value, enum.Enum):
        return Instance(class_name(kind), value.value, None)
    if not (base := _base(kind)):
        return None
    content = _CONTENT[base](value) if base in _CONTENT else None
    if getattr(value, "__dict__", None) is value:  # A dict whose items are its attributes.
        return Instance(class_name(kind), content, {"__dict__": None})
    return Instance(class_name(kind), content, attributes_of(value))


def attributes_of(value: Any) -> dict[str, Any]:
    """Return an object's attributes, whether they are in its `__dict__` or in slots."""
    state = object.__getstate__(value)
    in_dict, in_slots = state if isinstance(state, tuple) else (state, None)
    return {**(in_dict or {}), **(in_slots or {})}


def rebuild(saved: Instance, kind: Any) -> Any:
    """Return an object of this class with these parts. Raise `ValueError` if they do not fit."""
    content, attributes = saved.content, saved.attributes or {}
    if kind is None:
        raise ValueError("define or import that class before resuming")
    if _is_config(kind):
        config = sys.modules["omegaconf"].OmegaConf.create(content)
        return config._set_flag([*attributes], [*attributes.values()])
    if isinstance(kind, enum.EnumType):
        return _member(kind, content)
    base: Any = _base(kind)
    saved = _with_declared_fields(saved, kind)
    content = saved.content
    if not base or (
        base in _CONTENT and not isinstance(content, dict if base is OrderedDict else base)
    ):
        raise ValueError("the class of that name holds another kind of data")
    if base is tuple and len(getattr(kind, "_fields", content)) != len(content):
        raise ValueError("the class has other fields now")
    value = (
        base.__new__(kind, content) if base in _CONTENT.keys() - _MUTABLE else base.__new__(kind)
    )
    fill(value, saved)
    return value


def fill(live: Any, saved: Instance) -> None:
    """Give a data object these parts, in place. An attribute that was not saved stays as it is."""
    kind: Any = type(live)
    content = saved.content
    if _is_config(kind):
        _fill_config(live, content)
        return
    base: Any = _base(kind)
    if base in (dict, OrderedDict):
        base.clear(live)
        for key, item in content.items():
            base.__setitem__(live, key, item)
    elif base in _MUTABLE:
        base.__init__(live, content, *[content.maxlen] if base is deque else [])
    for name, item in (saved.attributes or {}).items():
        if name == "__dict__":
            object.__setattr__(live, name, live)
        elif isinstance(slot := getattr(kind, name, None), MemberDescriptorType):
            slot.__set__(live, item)
        else:
            vars(live)[name] = item


def _fill_config(live: Any, content: Any) -> None:
    """Change only what differs, so that a config keeps its nodes and its schema's types."""
    omegaconf = sys.modules["omegaconf"]
    if (current := omegaconf.OmegaConf.to_container(live)) == content:
        return
    with omegaconf.flag_override(live, ["struct", "readonly"], False):
        if isinstance(content, list):
            live[:] = content
            return
        for key, item in content.items():
            if isinstance(item, dict | list) and type(current.get(key)) is type(item):
                _fill_config(live[key], item)
            elif key not in current or current[key] != item:
                live[key] = item


def is_mutable(value: Any) -> bool:
    """Return whether a value is a data object that a resume fills instead of replacing it."""
    kind: Any = type(value)
    if (base := _base(kind)) and base not in _CONTENT:
        # One that is hashed by its value is frozen, or had better be treated as if it were.
        return kind.__hash__ in (None, object.__hash__)
    return base in _MUTABLE or _is_config(kind)


def children_of(value: Any) -> Iterable[Any]:
    """Return the values directly within a container or a data object."""
    if type(value) in CONTAINERS:
        return () if type(value) is set else value.values() if isinstance(value, dict) else value
    parts = take_apart(value)
    return (parts.content, parts.attributes) if parts else ()


def descendants(value: Any) -> Iterator[Any]:
    """Yield all but the numbers and text within a value, as often as each is referred to."""
    seen, waiting = {id(value): value}, [value]
    while waiting:
        for child in children_of(waiting.pop()):
            if type(child) not in _ATOMS:
                yield child
                if id(child) not in seen:
                    seen[id(child)] = child
                    waiting.append(child)


def is_tangled(value: Any) -> bool:
    """Return whether a value refers to itself, or twice to a mutable part, as only pickle can."""
    parts = [
        part for part in (value, *descendants(value)) if is_mutable(part) or type(part) in _MUTABLE
    ]
    return len(set(map(id, parts))) < len(parts)


def class_name(kind: type) -> str:
    # A process that `multiprocessing` spawns has another name for the main script.
    return f"{kind.__module__}:{kind.__qualname__}".replace("__mp_main__:", "__main__:")


def find_class(name: str, live: Iterable[type]) -> type | None:
    """Find a class among those of the live state, which may have moved, or else among all."""
    alike = [kind for kind in live if name.endswith(f":{kind.__qualname__}")]
    if alike:
        return next((kind for kind in alike if class_name(kind) == name), alike[0])
    qualname = name.partition(":")[2]
    found = [k for k in _all_classes() if k.__qualname__ == qualname and class_name(k) == name]
    return found[-1] if found else None  # A notebook may have defined it more than once.


def _with_declared_fields(saved: Instance, kind: Any) -> Instance:
    """Supply what a pickle leaves to the class, for an object that was imported from one.

    It lists a slotted dataclass's fields without names, and unpacks a named tuple's only field.
    """
    content = saved.content
    if len(getattr(kind, "_fields", ())) == 1 and not (
        type(content) is tuple and len(content) == 1
    ):
        return Instance(saved.name, (content,), saved.attributes)
    if _base(kind) is not object or content is None:
        return saved
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    if type(content) is not list or len(fields) != len(content):
        raise ValueError("the class has other fields now")
    return Instance(saved.name, None, {f.name: v for f, v in zip(fields, content, strict=True)})


def _member(kind: Any, value: Any) -> Any:
    for member in kind.__members__.values():
        if member.value == value:
            return member
    if not issubclass(kind, enum.Flag):
        raise ValueError("the enum has no such member")
    return kind(value)  # A combination of flags is not listed.


def _all_classes() -> Iterator[type]:
    seen, waiting = {id(object)}, deque([object])
    while waiting:
        yield (kind := waiting.popleft())
        new = [child for child in type.__subclasses__(kind) if id(child) not in seen]
        seen.update(map(id, new))
        waiting += new


def _is_config(kind: type) -> bool:
    return issubclass(kind, getattr(sys.modules.get("omegaconf"), "Container", ()))


@lru_cache(maxsize=1024)
def _base(kind: type) -> type | None:
    """Return the builtin class that holds the data of this class, or None if it is not data."""
    base: Any = next(each for each in kind.__mro__ if each in (*_CONTENT, SimpleNamespace, object))
    is_record = issubclass(kind, _RECORDS) or any(hasattr(kind, mark) for mark in _RECORD_MARKS)
    # An object with a finalizer holds some resource. Making one would also run that code.
    if (is_record or base in _CONTENT.keys() - {kind}) and not hasattr(kind, "__del__"):
        with suppress(TypeError):  # An extension's type has state that Python cannot see.
            base.__new__(kind)
            return None if issubclass(kind, enum.Enum) else base
    return None
