"""The means of patching: wrappers, and post-import hooks, which reach a module without forcing it to be loaded."""

import functools
from collections.abc import Callable
from types import BuiltinFunctionType, MethodDescriptorType, MethodType, ModuleType
from typing import Any

import torch
import wrapt


def after_import(name: str, hook: Callable[[ModuleType], None]) -> None:
    """Call `hook(module)` now if the module is loaded, and otherwise when it is."""
    wrapt.register_post_import_hook(hook, name)


class _BuiltinMethod:
    """Stands for a built-in method. Dynamo goes by its type, and pickle by its place."""

    def __init__(self, function: Any, owner: object, name: str) -> None:
        self._function, self._place = function, (owner, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._function.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._function.__wrapped__, name)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self._function, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> Any:
        return getattr, self._place


def wrap(owner: object, name: str, wrapper: Callable[..., object]) -> None:
    """Make calls of a function or a method go to `wrapper(original, ...)`. A version that lacks it is left alone."""
    if (original := getattr(owner, name, None)) is None:
        return

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    # Dynamo must not compile a wrapper as a frame of its own: its guards call some of these functions.
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    for code in (wrapped.__code__, _BuiltinMethod.__call__.__code__):
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))
    functools.update_wrapper(wrapped, original)
    if isinstance(original, BuiltinFunctionType):
        wrapped.__qualname__, wrapped.__module__ = name, getattr(owner, "__name__", "")  # Where pickle finds it.
    setattr(
        owner, name, _BuiltinMethod(wrapped, owner, name) if isinstance(original, MethodDescriptorType) else wrapped
    )


def wrap_after_import(module: str, name: str, wrapper: Callable[..., object]) -> None:
    """`wrap` a module's function, or as in "Class.method" a method, once the module is loaded."""
    owner, _, attribute = name.rpartition(".")
    after_import(module, lambda loaded: wrap(getattr(loaded, owner, None) if owner else loaded, attribute, wrapper))
