"""The places that hold a step's Python state, and how their values are compared."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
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

    def value(self) -> Any:
        """Return what it holds now."""
        try:
            return self.function(*self.args)
        except (LookupError, AttributeError, ValueError):  # A list has shrunk, or a variable was deleted.
            return MISSING


def _setter(put: Callable[..., None], delete: Callable[..., None], *args: object) -> Callable[[Any], None]:
    return lambda value: delete(*args) if value is MISSING else put(*args, value)


def entry(path: str, table: dict[Any, Any], key: object) -> Place:
    """Return the place of an entry, which may be absent."""
    name = key if is_plain(key) else (id(key),)  # A tensor cannot be compared.
    put = _setter(operator.setitem, lambda *_: table.pop(key, None), table, key)
    return Place((id(table), name), path, dict.get, (table, key, MISSING), put)


def item(path: str, items: Any, index: int) -> Place:
    """Return the place of an item of a list or a deque."""
    return Place(
        (id(items), index), path, operator.getitem, (items, index), functools.partial(items.__setitem__, index)
    )


def field(path: str, owner: object, name: str) -> Place:
    """Return the place of an attribute that a built-in type stores."""
    return Place((id(owner), name), path, getattr, (owner, name), _setter(setattr, delattr, owner, name))


def slot(path: str, owner: object, descriptor: Any) -> Place:
    """Return the place of an attribute in `__slots__`."""
    put = _setter(descriptor.__set__, descriptor.__delete__, owner)
    return Place((id(owner), descriptor.__name__), path, type(descriptor).__get__, (descriptor, owner), put)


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


def flatten(data: object, path: str = "") -> Iterator[tuple[str, object]]:
    """Yield the path and the type of each container in a call's arguments or results, and each other value's path."""
    if isinstance(data, Mapping):
        items: Iterable[tuple[str, object]] = ((f"{path}[{key!r}]", value) for key, value in data.items())
    elif isinstance(data, list | tuple) and not isinstance(data, torch.Size):
        items = ((f"{path}[{index}]", value) for index, value in enumerate(data))
    elif dataclasses.is_dataclass(data) and not isinstance(data, type):
        names = dict.fromkeys([*(each.name for each in dataclasses.fields(data)), *getattr(data, "__dict__", ())])
        items = ((f"{path}.{name}", getattr(data, name)) for name in names)
    else:
        yield path, data
        return
    yield path, type(data)
    for name, each in items:
        yield from flatten(each, name)
