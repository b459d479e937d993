"""Kernels, which replace composites when a graph is compiled."""

from collections.abc import Callable

from torch_xla import _XLAC, _composite_list
from torch_xla._undo import Undo


def register_kernel(
    name: str, fn: Callable[..., object], platform: str = "cpu", when: Callable[..., object] | None = None
) -> Undo:
    """Run `fn` in place of the composite `name` in graphs compiled from now on. Also a context manager.

    `fn` takes the operands as CPU tensors, by position, and the attributes as keywords, and returns the results.
    `when` is called in the same way at compile time, on tensors without data, and declines by returning false.
    """
    if not callable(fn) or not (when is None or callable(when)):
        raise TypeError(f"register_kernel expected functions for `fn` and `when`, but got {fn!r} and {when!r}")
    if platform.upper() != "CPU":
        raise NotImplementedError(f"a Python kernel runs only on the platform 'cpu', but got {platform!r}")
    if "." not in name:
        raise ValueError(f"register_kernel expected a composite's full name, like 'composite.gelu', but got {name!r}")
    if name.startswith(_composite_list.PREFIX):
        _composite_list.check_op_name(name.removeprefix(_composite_list.PREFIX), "register_kernel")
    token = _XLAC.add_kernel(name, platform.upper(), fn, when)
    return Undo(lambda: _XLAC.remove_kernel(token))


def builtin_kernels(enabled: bool) -> Undo:
    """Turn this package's own CPU kernels on or off for graphs compiled from now on. Also a context manager."""
    previous = _XLAC.builtin_kernels()
    _XLAC.set_builtin_kernels(enabled)
    return Undo(lambda: _XLAC.set_builtin_kernels(previous))
