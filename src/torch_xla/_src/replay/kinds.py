"""What each kind of object holds besides its attributes. One that is not known here has its pickle, or is refused."""

import abc
import collections
import contextlib
import contextvars
import functools
import gc
import io
import logging
import operator
import pickle
import re
import sys
import threading
import types
import typing
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_xla._src.replay import places
from torch_xla._src.replay.places import Place, derived, is_on_device, is_plain

DRAWS = "draws random numbers on the host or from a generator of its own, or seeds a generator"

_MOST_PLACES = 1000  # A longer container of plain values is compared as a whole.
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9
_LRU_CACHE = type(functools.cache(id))

# Built-in functions of these packages compute their results from their arguments. Those of any other, such as the
# clock's or a file's, may not. The last few only write.
_PURE = {
    *("builtins", "abc", "array", "bisect", "cmath", "codecs", "collections", "contextvars", "functools", "gc"),
    *("heapq", "itertools", "json", "math", "numpy", "operator", "re", "sre", "string", "struct", "sys", "thread"),
    *("torch", "torch_xla", "types", "typing", "unicodedata", "warnings", "weakref"),
}
_IMPURE_NAMES = {"globals", "input", "fromfile", "from_file"}
_HARMLESS_NAMES = {"fspath", "getpid", "isatty", "sleep", "write", "flush"}

_ONLY_ATTRIBUTES = (object, types.SimpleNamespace, types.ModuleType, types.FunctionType, threading.local)
_CONSTANT: tuple[Any, ...] = (
    *places.PLAIN,
    *(type, range, type(...), type(NotImplemented), types.CodeType, re.Pattern, np.dtype, np.generic, typing.TypeVar),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.WrapperDescriptorType, type(Place.key)),
    *(type(threading.Lock()), type(threading.RLock()), type(vars(abc.ABC)["_abc_impl"])),
    *(torch.layout, torch.memory_format, torch.qscheme, torch.finfo, torch.iinfo, torch.Stream),
    *(torch.ScriptFunction, torch.ConcreteModuleType, torch.ParameterDict, torch.BufferDict, torch.ModuleDict),
)
# Not even the attributes of these are a step's state.
_IGNORED = (logging.Logger, torch._ops.OperatorBase, torch._ops.OpOverloadPacket, torch.distributed.ProcessGroup)
# These never change what they refer to.
_HOLDERS: tuple[Any, ...] = (
    *(tuple, frozenset, slice, functools.partial, property, classmethod, staticmethod, types.MappingProxyType),
    *(type({}.keys()), type({}.values()), type({}.items()), types.MethodWrapperType, types.GenericAlias),
    *(types.UnionType, operator.attrgetter, operator.itemgetter, operator.methodcaller),
)


class Unguardable(Exception):
    """The message completes the sentence "it ..."."""


def is_mutable_class(kind: type) -> bool:
    """Return whether the class's attributes can be set."""
    return kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE


def native_base(kind: Any) -> Any:
    """Return the class, not written in Python, whose data the instances have."""
    while is_mutable_class(kind) and type(vars(kind).get("__new__")) is not types.BuiltinFunctionType:
        kind = kind.__base__
    return kind


def is_ignored(value: object) -> bool:
    """Return whether nothing that the value holds can matter. What is read from any module is seen by itself."""
    return type(value) in places.PLAIN or issubclass(type(value), _IGNORED) or value is sys.modules


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """Keep calls on tensors from the step's modes and transforms."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch():
        yield


def _content(value: Any, count: int | None = None) -> bytes:
    with unseen():
        if isinstance(value, torch.Generator):
            value = value.get_state().numpy()
        elif isinstance(value, Tensor):
            value = value.detach()
        return pickle.dumps(value if count is None else value[:count], pickle.HIGHEST_PROTOCOL)


def _cached(function: object) -> tuple[object, ...]:
    kept = (each for each in gc.get_referents(function) if type(each) is not dict)
    tables = (each for each in gc.get_referents(function) if type(each) is dict and each is not vars(function))
    results = (each for table in tables for each in table.values() if type(each).__name__ != "_lru_list_elem")
    return tuple(sorted((*kept, *results), key=id))


def _itself(value: object) -> object:
    return value


def _scripted_attribute(module: Any, name: str) -> object:
    return module.getattr(name)


def _check_built_in(function: Any, path: str) -> None:
    owner = getattr(function, "__objclass__", None) or getattr(function, "__self__", None)
    module = getattr(function, "__module__", None) or (owner if isinstance(owner, type) else type(owner)).__module__
    name = getattr(function, "__name__", "")
    if "random" in module:
        raise Unguardable(DRAWS)
    if name not in _HARMLESS_NAMES and (module.partition(".")[0].lstrip("_") not in _PURE or name in _IMPURE_NAMES):
        raise Unguardable(f"calls {path}, whose result a replay cannot know; call it outside, and pass the result")


def _items(value: Any, path: str) -> Iterator[Place | tuple[str, object]]:
    yield derived(f"len({path})", len, value)
    if len(value) > _MOST_PLACES and all(map(is_plain, value.items() if isinstance(value, dict) else value)):
        yield derived(f"the content of {path}", _content, value, len(value) if isinstance(value, list) else None)
    elif isinstance(value, dict):
        if len(value) > 1:
            yield derived(f"the order of {path}", tuple, value)
        is_registry = path.endswith(("._modules", "._parameters", "._buffers"))
        for key in list(value):
            name = repr(key) if is_plain(key) else f"a {type(key).__name__}"
            yield places.entry(f"{path.rpartition('.')[0]}.{key}" if is_registry else f"{path}[{name}]", value, key)
            yield f"a key of {path}", key
    elif isinstance(value, set):
        yield derived(f"the members of {path}", tuple, value)
    else:
        yield from (places.item(f"{path}[{index}]", value, index) for index in range(len(value)))


def contents(value: Any, path: str) -> Iterator[Place | tuple[str, object]]:
    """Yield the places in the value, and with its path each object that it holds for good."""
    kind, native = type(value), native_base(type(value))
    if native in _ONLY_ATTRIBUTES or issubclass(kind, _CONSTANT) or hasattr(kind, "__members__"):
        return
    if issubclass(kind, Tensor):
        if value.is_xla and (value.requires_grad or issubclass(kind, torch.nn.Parameter)) and value.is_leaf:
            names = ("grad", "requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")
            yield from (places.field(f"{path}.{name}", value, name) for name in names)
        if not value.is_xla:
            yield derived(f"the content of {path}", _content, value)
    elif issubclass(kind, dict | list | set | collections.deque):
        yield from _items(value, path)
        if issubclass(kind, collections.defaultdict):
            yield f"{path}.default_factory", value.default_factory
    elif kind is types.MethodType:
        yield from (("self", value.__self__), (path, value.__func__))
    elif issubclass(kind, _HOLDERS):
        held = value if issubclass(kind, tuple | frozenset) else gc.get_referents(value)
        for index, each in enumerate(held):  # A tensor is an input, since `.data = ...` gives it another storage.
            yield derived(f"{path}[{index}]", _itself, each) if is_on_device(each) else (f"{path}[{index}]", each)
    elif kind is torch.ScriptMethod:
        yield path, value.owner
    elif kind is torch.ScriptModule:
        members: Any = torch.ConcreteModuleType.from_jit_type(value._type())
        yield from ((f"{path}.{name}", value.getattr(name)) for name, _ in members.get_modules())
        for name in members.get_attributes():
            yield Place((id(value), name), f"{path}.{name}", _scripted_attribute, (value, name))
    elif kind is _LRU_CACHE:
        yield derived(f"the cache of {path}", _cached, value)
    elif kind is contextvars.ContextVar:
        yield derived(f"{path}.get()", kind.get, value)
    elif issubclass(kind, weakref.ref):
        yield derived(f"{path}()", weakref.ref.__call__, value)
    elif hasattr(native, "__next__") and not (issubclass(kind, io.IOBase) and not value.closed and value.writable()):
        raise Unguardable(f"takes from the iterator {path}; take the batch outside, and pass it as an argument")
    elif callable(value) and (hasattr(value, "__name__") or native is types.ClassMethodDescriptorType):
        _check_built_in(value, path)
        if kind is types.BuiltinMethodType and value.__module__ is None:
            yield f"the object of {path}", value.__self__
    elif not issubclass(kind, io.IOBase):
        try:
            _content(value)
        except Exception:
            raise Unguardable(f"uses {path}, a {kind.__name__}, whose state a replay cannot check") from None
        yield derived(f"the state of {path}", _content, value)


def is_generator(place: Place) -> bool:
    """Return whether the place is the state of a generator of random numbers."""
    kind = type(place.args[0]) if place.function is _content else type(None)
    return kind is torch.Generator or "random" in kind.__module__


def has_autograd_history(value: object) -> bool:
    """Return whether a backward pass through this value would go on into a graph from before the step."""
    return is_on_device(value) and value.grad_fn is not None  # type: ignore[attr-defined]
