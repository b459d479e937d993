"""Gives one module another `forward`, in which some of the functions that it calls may be others."""

import dis
import functools
import inspect
import types
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

Function = Callable[..., Any]

_MOST_NAMES = 128  # That one byte of an instruction can choose from.


class Override:
    """Stands for a module's `forward`. Unlike a closure, it lets the module be copied and pickled."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    @property
    def __wrapped__(self) -> Function:
        forward: Function = type(self.module).forward.__get__(self.module)
        return forward

    def own_forward(self, *args: object, **kwargs: object) -> Any:
        """Call the class's `forward`."""
        return type(self.module).forward(self.module, *args, **kwargs)


def functions_called_by(module: nn.Module) -> dict[str, Function]:
    """Return the global functions that the module's `forward` names."""
    forward = inspect.unwrap(type(module).forward)
    names = forward.__code__.co_names if isinstance(forward, types.FunctionType) else ()
    return {name: found for name in names if callable(found := forward.__globals__.get(name))}


def _with_names(function: Any, names: Mapping[str, str]) -> Function:
    """Return a copy that loads some globals by other names. A decorator's copy calls a copy of what it wraps."""
    code, cells = function.__code__, function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        copied = types.CellType(_with_names(inner, names))
        cells = tuple(copied if cell.cell_contents is inner else cell for cell in cells or ())
    else:
        table, instructions = (*code.co_names, *names.values()), bytearray(code.co_code)
        if len(table) > _MOST_NAMES:
            raise ValueError(f"cannot mark the functions that {code.co_qualname} calls: it uses too many names")
        for each in dis.get_instructions(code):
            if each.opname == "LOAD_GLOBAL" and each.argval in names:  # The lowest bit is a flag.
                instructions[each.offset + 1] = table.index(names[each.argval]) << 1 | instructions[each.offset + 1] & 1
        code = code.replace(co_names=table, co_code=bytes(instructions))
    copy = types.FunctionType(code, function.__globals__, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _call_global(*args: object, **kwargs: object) -> object:
    """A template: each copy has another name in the place of `target`."""
    return target(*args, **kwargs)  # type: ignore[name-defined]  # noqa: F821


@functools.cache
def _forward_with(forward: Function, changes: tuple[tuple[str, Function, object], ...]) -> Function:
    """The replacements are new globals beside the originals, so that the copy shares all others."""
    table = inspect.unwrap(forward).__globals__
    names: dict[str, str] = {}
    for name, replace, detail in changes:
        if callable(table.get(name)):
            latest = _with_names(types.FunctionType(_call_global.__code__, table), {"target": names.get(name, name)})
            names[name] = f"_{name}_marked_{len(table)}"
            table[names[name]] = replace(functools.update_wrapper(latest, table[name], updated=()), detail)
    return _with_names(forward, names)


class WithFunctions(Override):
    """Each change is a global's name, a function that makes its replacement from it, and that one's second argument."""

    def __init__(self, module: nn.Module, changes: tuple[tuple[str, Function, object], ...]) -> None:
        super().__init__(module)
        self.changes = changes
        self._original = type(module).forward
        self._forward = _forward_with(self._original, changes)

    def __reduce__(self) -> tuple[Any, ...]:
        return WithFunctions, (self.module, self.changes)

    def __call__(self, *args: object, **kwargs: object) -> object:
        if type(self.module).forward is not self._original:
            return _forward_with(type(self.module).forward, self.changes)(self.module, *args, **kwargs)
        return self._forward(self.module, *args, **kwargs)
