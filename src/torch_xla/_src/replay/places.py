"""The places that hold a step's Python state, and how their values are compared."""

import dataclasses
import operator
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)
_PYTHON = torch._C.DispatchKey.Python

Key = tuple[int, object]  # The id of a place's owner, and its name there.


class _Missing:
    def __repr__(self) -> str:
        return "not set"


MISSING = _Missing()


class Place(NamedTuple):
    """Somewhere that holds a value, which `function(*args)` returns. One without `set` is derived, as a length is."""

    key: Key
    path: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    set: Callable[[Any], None] | None = None
    delete: Callable[[], object] | None = None

    def assignment(self, value: object) -> Callable[[], object]:
        """Return a function that puts the value there."""
        assert self.set is not None
        return self.delete if value is MISSING and self.delete else partial(self.set, value)

    def value(self) -> Any:
        """Return what it holds now."""
        try:
            return self.function(*self.args)
        except (LookupError, AttributeError, ValueError):  # A list has shrunk, or a variable was deleted.
            return MISSING


def entry(path: str, table: dict[Any, Any], key: object) -> Place:
    """Return the place of an entry, which may be absent."""
    name = key if is_plain(key) else (id(key),)  # A tensor cannot be compared.
    put, delete = partial(operator.setitem, table, key), partial(table.pop, key, None)
    return Place((id(table), name), path, dict.get, (table, key, MISSING), put, delete)


def item(path: str, items: Any, index: int) -> Place:
    """Return the place of an item of a list or a deque."""
    return Place((id(items), index), path, operator.getitem, (items, index), partial(items.__setitem__, index))


def field(path: str, owner: object, name: str) -> Place:
    """Return the place of an attribute that a built-in type stores."""
    put, delete = partial(setattr, owner, name), partial(delattr, owner, name)
    return Place((id(owner), name), path, getattr, (owner, name), put, delete)


def slot(path: str, owner: object, descriptor: Any) -> Place:
    """Return the place of an attribute in `__slots__`."""
    put, delete = partial(descriptor.__set__, owner), partial(descriptor.__delete__, owner)
    return Place((id(owner), descriptor.__name__), path, type(descriptor).__get__, (descriptor, owner), put, delete)


def derived(path: str, function: Callable[..., object], *args: object) -> Place:
    """Return a place whose value is computed from these arguments."""
    return Place((id(args[0] if args else None), function), path, function, args)


def is_on_device(value: Any) -> bool:
    """Return whether this is an xla tensor with a storage of its own, and so no wrapper of others."""
    return issubclass(type(value), Tensor) and value.is_xla and not torch._C._dispatch_keys(value).has(_PYTHON)


def is_plain(value: object) -> bool:
    """Return whether the value is immutable, and holds no other objects."""
    return all(map(is_plain, value)) if type(value) is tuple else issubclass(type(value), PLAIN)


def same(a: Any, b: Any) -> bool:
    """Return whether no code could tell the values apart."""
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) is tuple:
        return len(a) == len(b) and all(map(same, a, b))
    return is_plain(a) and (a == b if type(a) in (str, bytes, int) else repr(a) == repr(b))


def flatten(data: object, path: str = "") -> list[tuple[str, object]]:
    """Return the path and type of each container in a call's arguments or results, and each other value's path."""
    if isinstance(data, Tensor):
        return [(path, data)]
    if isinstance(data, list | tuple) and not isinstance(data, torch.Size):
        items = [(f"{path}[{index}]", value) for index, value in enumerate(data)]
    elif isinstance(data, dict | Mapping):
        items = [(f"{path}[{key!r}]", value) for key, value in data.items()]
    elif dataclasses.is_dataclass(data) and not isinstance(data, type):
        names = dict.fromkeys([*(each.name for each in dataclasses.fields(data)), *getattr(data, "__dict__", ())])
        items = [(f"{path}.{name}", getattr(data, name)) for name in names]
    else:
        return [(path, data)]
    return [(path, type(data)), *(found for name, each in items for found in flatten(each, name))]
