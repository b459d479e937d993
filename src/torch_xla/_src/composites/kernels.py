"""Kernels, which replace composites when a graph is compiled."""

import atexit
import ctypes
import difflib
import functools
import importlib.util
import os
import re
import warnings
from collections.abc import Callable

import torch

from torch_xla import _XLAC
from torch_xla._src import config
from torch_xla._src.composites import op_list
from torch_xla._src.composites.attributes import check_name
from torch_xla._src.composites.call import WANTED, names_recorded, told_if_it_asks
from torch_xla._src.config import Undo

_TERMS = r"(\.\.\.)?[A-Za-z_]*(,(\.\.\.)?[A-Za-z_]*)*"


def _checked_rule(rule: object) -> str:
    if rule is not None and not (isinstance(rule, str) and re.fullmatch(f"{_TERMS}->{_TERMS}", rule.replace(" ", ""))):
        raise ValueError(f"register_kernel expected an equation like '..._, _ -> ..._' for `split`, but got {rule!r}")
    return (rule or "").replace(" ", "")


def _accepts_on_cuda(
    name: str, when: Callable[..., object] | None, /, *operands: object, **attributes: object
) -> object:
    if not torch.cuda.is_available():
        raise RuntimeError(f"the Python kernel for {name} gets CUDA tensors, so it needs a CUDA build of torch")
    torch.cuda.init()
    return when is None or when(*operands, **attributes)


def _warn_if_never_seen(name: str) -> None:
    if name not in (known := names_recorded | _XLAC.composite_names()):
        nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)[0]
        warnings.warn(f"{name!r} has a kernel, but no such composite occurred. Did you mean {nearest!r}?", stacklevel=4)


def register_kernel(
    name: str,
    fn: Callable[..., object] | str,
    platform: str = "cpu",
    when: Callable[..., object] | None = None,
    split: str | Callable[..., str | None] | None = None,
    emits: bool = False,
) -> Undo:
    """Run `fn` in place of the composite `name` in graphs compiled from now on. Also a context manager.

    `fn` takes the operands by position and the attributes as keywords, and returns the results. It gets CPU tensors, or
    on the platform "cuda" CUDA tensors. With `emits`, on any platform, it gets xla tensors when a graph is compiled,
    and the ops that it records become the StableHLO. `fn` may also be the name of a custom call: one from
    `load_ffi_kernel`, or one that the platform's PJRT plugin implements. With `emits`, a name is the composite's new
    name, and its attributes get a builder's types. Kernels of the platform "export" apply in exports.

    `when` is called like `fn` at compile time, on tensors without data, and declines by returning false. The newest
    kernel that accepts wins. A function that names `needs_input_grad` learns which results of a backward composite of
    yours are wanted, and may return None for the others. With `emits`, one that names
    `needs_result` learns which results of any op the graph reads.

    `split` says how the kernel may run on shards: an equation with a term for each operand and result, or a function
    that is called like `when` and returns one or None. Letters and `...` may be split, `_` may not, and a result that
    lacks a split dimension is summed over the devices. Without it, sharded calls use the decomposition.
    """
    if not (callable(fn) or (isinstance(fn, str) and fn)):
        raise TypeError(f"register_kernel expected a function or the name of a custom call, but got {fn!r}")
    if not (when is None or callable(when)):
        raise TypeError(f"register_kernel expected a function for `when`, but got {when!r}")
    if emits and isinstance(fn, str):
        check_name(fn)
        if split is not None:
            raise ValueError(f"register_kernel expected no `split` for a new name, but got {split!r}")
    runs_in_python = callable(fn) and not emits
    hints = [WANTED] * name.endswith("_backward") + ["needs_result"] * (not runs_in_python)
    when = when and told_if_it_asks(when, hints)
    fn = told_if_it_asks(fn, hints) if callable(fn) else fn
    split = told_if_it_asks(split, hints) if callable(split) else split
    if runs_in_python and platform.upper() not in ("CPU", "CUDA"):
        raise NotImplementedError(f"a Python kernel runs only on the platforms 'cpu' and 'cuda', but got {platform!r}")
    if runs_in_python and platform.upper() == "CUDA":
        when = functools.partial(_accepts_on_cuda, name, when)
    if "." not in name:
        raise ValueError(f"register_kernel expected a composite's full name, like 'composite.gelu', but got {name!r}")
    if name.startswith(op_list.PREFIX):
        op_list.check_op_name(name.removeprefix(op_list.PREFIX), "register_kernel")
    if not callable(split):
        _checked_rule(split)

    def rule(*operands: object, **attributes: object) -> str:
        return _checked_rule(split(*operands, **attributes) if callable(split) else split)

    token = _XLAC.add_kernel(name, platform.upper(), fn, when, rule, bool(emits))
    warn = functools.partial(_warn_if_never_seen, name)
    atexit.register(warn)

    def remove() -> None:
        _XLAC.remove_kernel(token)
        atexit.unregister(warn)
        warn()

    return Undo(remove)


def ffi_include_dir() -> str:
    """Return the folder to put on the include path for `xla/ffi/api/ffi.h`."""
    jaxlib = importlib.util.find_spec("jaxlib")
    if jaxlib is None or jaxlib.origin is None:
        raise ImportError("XLA's FFI headers come with jaxlib, which is not installed")
    return os.path.join(os.path.dirname(jaxlib.origin), "include")


def load_ffi_kernel(library: str | os.PathLike[str], symbol: str) -> str:
    """Load an XLA FFI handler for the current platform, the CPU or CUDA. Return its name for `register_kernel`."""
    try:
        handler = ctypes.CDLL(os.path.abspath(library))[symbol]
    except AttributeError:
        raise ValueError(f"{os.fspath(library)} has no symbol {symbol!r}: use XLA_FFI_DEFINE_HANDLER_SYMBOL") from None
    address = ctypes.cast(handler, ctypes.c_void_p).value or 0
    target = f"{symbol}_{address:x}"  # Two libraries may use one symbol.
    _XLAC.register_ffi_handler(target, address)
    return target


def builtin_kernels(enabled: bool) -> Undo:
    """Turn this package's own kernels on or off for graphs compiled from now on. Also a context manager."""
    return config.change(builtin_kernels=bool(enabled))


def verify_kernels(enabled: bool = True) -> Undo:
    """Run each kernel beside its decomposition in later graphs, and raise on a difference. Also a context manager."""
    return config.change(verify_kernels=bool(enabled))
