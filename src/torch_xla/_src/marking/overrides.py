"""Gives one module another `forward`, in which some of the functions that it calls may be others."""

import functools
import inspect
import types
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

Function = Callable[..., Any]


class Override:
    """Stands for a module's `forward`. Unlike a closure, it lets the module be copied and pickled."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    @property
    def __wrapped__(self) -> Function:
        forward: Function = type(self.module).forward.__get__(self.module)
        return forward


def functions_called_by(module: nn.Module) -> dict[str, Function]:
    """Return the global functions that the module's `forward` names."""
    forward = inspect.unwrap(type(module).forward)
    names = forward.__code__.co_names if isinstance(forward, types.FunctionType) else ()
    return {name: found for name in names if callable(found := forward.__globals__.get(name))}


def _with_globals(function: Any, replacements: Mapping[str, Function]) -> Function:
    """Return a copy that sees other globals. A decorator's copy calls a copy of what it wraps."""
    table, cells = function.__globals__, function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        copied = types.CellType(_with_globals(inner, replacements))
        cells = tuple(copied if cell.cell_contents is inner else cell for cell in cells or ())
    else:
        table = {**table, **replacements}
        del table["__name__"]  # Dynamo would look the names up in that module.
    copy = types.FunctionType(function.__code__, table, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


@functools.cache
def _forward_with(forward: Function, changes: tuple[tuple[str, Function, object], ...]) -> Function:
    table = inspect.unwrap(forward).__globals__
    return _with_globals(forward, {name: replace(table[name], detail) for name, replace, detail in changes})


class WithFunctions(Override):
    """Each change is a global's name, a function that makes its replacement from it, and that one's second argument."""

    def __init__(self, module: nn.Module, changes: tuple[tuple[str, Function, object], ...]) -> None:
        super().__init__(module)
        self.changes = changes
        self._forward = _forward_with(type(module).forward, changes)

    def __reduce__(self) -> tuple[Any, ...]:
        return WithFunctions, (self.module, self.changes)

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self._forward(self.module, *args, **kwargs)
