"""The Python state that a step can reach: its variables, and from them attributes and items, to any depth."""

import collections
import dataclasses
import functools
import io
import itertools
import operator
import sys
import types
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from torch_xla import _XLAC
from torch_xla._src.replay import adam
from torch_xla._src.replay.tracing import CodeUse, unreplayable

_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)
_SCHEDULE = ("param_groups", "get_last_lr", "last_epoch")  # A step that uses these depends on the hyperparameters.
_MOST_ITEMS = 10_000  # Of a longer container, such as a dataset, only the length is a place.


class _Missing:
    def __repr__(self) -> str:
        return "not set"


MISSING = _Missing()


class Place(NamedTuple):
    """Somewhere that holds a value. One without `set` is derived, as a container's length is."""

    path: str
    variable: str  # The last variable or attribute on the path.
    get: "functools.partial[Any]"
    set: Callable[[Any], None] | None = None
    owner: object = None


class Reader:
    """Reads thousands of places at once, with no Python call for each. `places` has the order of the values."""

    def __init__(self, places: Iterable[Place]) -> None:
        groups: dict[tuple[Callable[..., Any], int], list[Place]] = {}
        for place in places:
            groups.setdefault((place.get.func, len(place.get.args)), []).append(place)
        self.places = [place for group in groups.values() for place in group]
        self._calls: list[tuple[Any, ...]] = [
            (function, *zip(*(place.get.args for place in group), strict=True))
            for (function, _), group in groups.items()
        ]

    def __call__(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(itertools.starmap(map, self._calls))

    def checks(self, values: Iterable[Any], equal: Callable[[Any, Any], bool]) -> list[Callable[[], bool]]:
        """Return functions that are all true while the places hold these values."""

        def all_return(function: Callable[..., Any], *columns: tuple[Any, ...]) -> bool:
            return all(map(equal, map(function, *columns[:-1]), columns[-1]))

        in_bulk: dict[object, Callable[..., bool]] = {dict.get: _XLAC.have_entries, len: _XLAC.have_lengths}
        remaining = iter(values)
        return [
            functools.partial(
                in_bulk.get(function) or functools.partial(all_return, function),
                *columns,
                tuple(itertools.islice(remaining, len(columns[0]))),
            )
            for function, *columns in self._calls
        ]


def is_on_device(value: object) -> bool:
    """Return whether this is an xla tensor with a storage of its own, and so no wrapper of others."""
    return isinstance(value, Tensor) and value.device.type == "xla" and not torch._C._dispatch_keys(value).has(_PYTHON)


_PYTHON = torch._C.DispatchKey.Python


def is_plain(value: object) -> bool:
    """Return whether the value is immutable, and holds no other objects."""
    return all(map(is_plain, value)) if type(value) is tuple else isinstance(value, _PLAIN)


def same(a: object, b: object) -> bool:
    """Return whether no code could tell the values apart."""
    return a is b or (type(a) is type(b) and is_plain(a) and is_plain(b) and repr(a) == repr(b))


def value_of(place: Place) -> object:
    """Return what the place holds now."""
    try:
        return place.get()
    except (IndexError, AttributeError, ValueError):  # A list has shrunk, or a variable was deleted.
        return MISSING


def is_tally(code: CodeUse, place: Place, old: Any, new: Any) -> bool:
    """Return whether a count or a log of plain values has grown, which the code reads only in order to add to it."""
    if code.loads[place.variable] != 1 or type(old) is not int or type(new) is not int or old == new:
        return False
    return place.set is not None or (isinstance(place.owner, list) and all(map(is_plain, place.owner[old:])))


def flatten(data: object, path: str = "") -> Iterator[tuple[str, object]]:
    """Yield the path and the type of each container in a call's arguments or results, and each other value's path."""
    if isinstance(data, Mapping):
        items: Iterable[tuple[str, object]] = ((f"{path}[{key!r}]", value) for key, value in data.items())
    elif isinstance(data, list | tuple) and not isinstance(data, torch.Size):
        items = ((f"{path}[{index}]", value) for index, value in enumerate(data))
    elif dataclasses.is_dataclass(data) and not isinstance(data, type):
        items = ((f"{path}.{field.name}", getattr(data, field.name)) for field in dataclasses.fields(data))
    else:
        yield path, data
        return
    yield path, type(data).__qualname__
    for name, item in items:
        yield from flatten(item, name)


def _set_entry(table: dict[Any, Any], key: object, value: object) -> None:
    if value is MISSING:
        del table[key]
    else:
        table[key] = value


def _entry(path: str, variable: str, table: dict[Any, Any], key: object) -> Place:
    get = functools.partial(dict.get, table, key, MISSING)
    return Place(path, variable, get, functools.partial(_set_entry, table, key))


def _attribute(path: str, owner: object, name: str) -> Place:
    return Place(path, name, functools.partial(getattr, owner, name), functools.partial(setattr, owner, name))


def _derived(path: str, variable: str, function: Callable[[Any], object], owner: object) -> Place:
    return Place(path, variable, functools.partial(function, owner), owner=owner)


class Reachable:
    """All places that the code can reach from the roots, and the schedulers and inlined optimizers on the way."""

    def __init__(self, roots: Iterable[tuple[str, object]], code: CodeUse) -> None:
        self.places: list[Place] = []
        self.schedulers: list[LRScheduler] = []
        self.inlined: list[Optimizer] = []
        self._code = code
        self._visited: dict[int, object] = {}
        self._queue: collections.deque[tuple[str, str, object]] = collections.deque()
        self._add(_entry(name, name, table, name) for (_, name), table in code.globals.items())
        self._explore(roots)
        self._explore((type(each).__name__, each) for each in list(code.objects))

    def __contains__(self, value: object) -> bool:
        return id(value) in self._visited

    def _explore(self, roots: Iterable[tuple[str, object]]) -> None:
        self._queue.extend((path, "", value) for path, value in roots)
        while self._queue:
            path, variable, value = self._queue.popleft()
            if value not in self and not isinstance(value, _PLAIN):
                self._visited[id(value)] = value
                self._add(self._places_in(path, variable, value))

    def _add(self, places: Iterable[Place]) -> None:
        for place in places:
            self.places.append(place)
            self._queue.append((place.path, place.variable, place.get()))

    def _places_in(self, path: str, variable: str, value: Any) -> Iterator[Place]:
        if isinstance(value, Tensor) and value.device.type != "xla":
            if not value.is_inference():
                yield _derived(f"the version of {path}", variable, operator.attrgetter("_version"), value)
        elif is_on_device(value):
            if value.is_leaf and (value.requires_grad or isinstance(value, torch.nn.Parameter)):
                yield from (_attribute(f"{path}.{name}", value, name) for name in ("grad", "requires_grad"))
        elif isinstance(value, np.ndarray):
            yield _derived(f"the checksum of {path}", variable, lambda array: zlib.crc32(array.tobytes()), value)
        elif isinstance(value, torch.Generator):
            if value not in self._code.generators:
                self._code.generators.append(value)
        elif isinstance(value, Optimizer) and "param_groups" in vars(value):
            yield from self._places_in_optimizer(path, value)
        elif isinstance(value, LRScheduler):
            self.schedulers.append(value)
            self._queue.append((f"{path}.optimizer", "optimizer", value.optimizer))
        elif isinstance(value, Iterator) and not isinstance(value, io.IOBase) and self._code.loads[variable]:
            what = f"takes from the iterator {path}; take the batch outside, and pass it as an argument"
            raise unreplayable(self._code.title, self._code.line_of(variable), what)
        else:
            yield from self._items_in(path, variable, value)
            yield from self._attributes_in(path, variable, value)

    def _items_in(self, path: str, variable: str, value: Any) -> Iterator[Place]:
        if isinstance(value, dict | list | set | collections.deque):
            yield _derived(f"len({path})", variable, len, value)
        if not isinstance(value, dict | list | tuple | collections.deque) or len(value) > _MOST_ITEMS:
            return
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            if isinstance(value, dict):
                registry = path.endswith(("._modules", "._parameters", "._buffers"))
                name = f"{path.rpartition('.')[0]}.{key}" if registry else f"{path}[{key!r}]"
                yield _entry(name, str(key) if registry else variable, value, key)
            elif not isinstance(value, tuple) or not is_plain(value[key]):
                items: Any = value
                get = functools.partial(operator.getitem, items, key)
                put = functools.partial(operator.setitem, items, key)
                yield Place(f"{path}[{key}]", variable, get, put)

    def _attributes_in(self, path: str, variable: str, value: Any) -> Iterator[Place]:
        if isinstance(value, types.FunctionType):
            for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                if "empty" not in repr(cell).rpartition(": ")[2]:
                    yield _attribute(name, cell, "cell_contents")._replace(variable=name)
            self._queue.append((f"the defaults of {path}", "", (value.__defaults__, value.__kwdefaults__)))
        elif isinstance(value, types.MethodType):
            self._queue.extend([("self", variable, value.__self__), (path, variable, value.__func__)])
        elif isinstance(value, functools.partial):
            self._queue.append((path, variable, (value.func, value.args, value.keywords)))
        elif isinstance(value, type | types.ModuleType):
            module = sys.modules.get(value.__module__) if isinstance(value, type) else value
            file = getattr(module, "__file__", "<stdin>" if getattr(module, "__name__", "") == "__main__" else None)
            if file and self._code.is_users(file):
                names = [name for name in vars(value) if name in self._code.names and not name.startswith("__")]
                yield from (_attribute(f"{path}.{name}", value, name) for name in names if _is_stored(value, name))
        elif type(table := getattr(value, "__dict__", None)) is dict:
            yield _derived(f"the number of attributes of {path}", variable, len, table)._replace(owner=None)
            yield from (_entry(f"{path}.{name}", name, table, name) for name in list(table) if name in self._code.names)
            self._queue.append((type(value).__name__, "", type(value)))

    def _places_in_optimizer(self, path: str, optimizer: Optimizer) -> Iterator[Place]:
        """An optimizer looks after its own state and numbers, unless it is inlined or the step reads them."""
        inlined = adam.can_inline(optimizer)
        reads_schedule = any(self._code.loads[name] for name in _SCHEDULE)
        self._visited[id(optimizer.param_groups)] = optimizer.param_groups
        yield _entry(f"{path}.param_groups", "param_groups", vars(optimizer), "param_groups")
        yield _derived(f"len({path}.param_groups)", "param_groups", len, optimizer.param_groups)
        # GradScaler sets these around a fused step.
        yield from (_entry(f"{path}.{name}", name, vars(optimizer), name) for name in ("grad_scale", "found_inf"))
        for index, group in enumerate(optimizer.param_groups):
            for key in group:
                if key == "params" or reads_schedule or (inlined and key in adam.SWITCHES):
                    yield _entry(f"{path}.param_groups[{index}][{key!r}]", "param_groups", group, key)
        if inlined:
            self.inlined.append(optimizer)
            self._visited |= {id(state["step"]): state["step"] for state in optimizer.state.values() if state}
            yield _derived(f"the hooks of {path}", path, adam.has_hooks, optimizer)
            yield _entry(f"{path}.state", "state", vars(optimizer), "state")


def _is_stored(owner: object, name: str) -> bool:
    """A class makes a new object at each access of a class method, for one."""
    return getattr(owner, name, MISSING) is vars(owner)[name]
