"""What the C++ core asks of Python."""

import os
import sys
import sysconfig
import threading
import warnings
from collections.abc import Callable
from types import FrameType

import torch

_OURS = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, __file__))
_INSTALLED = ("<frozen", "<eval_with_key>", *(sysconfig.get_path(kind) + os.sep for kind in ("stdlib", "purelib")))


class FallbackWarning(UserWarning):
    """An op ran PyTorch's CPU kernel, because it has no lowering."""


def find_decomposition(name: str, overload: str) -> Callable[..., object] | None:
    """Return PyTorch's Python decomposition of an op such as ("aten::add", "Tensor")."""
    from torch._decomp import decomposition_table

    namespace, _, op = name.partition("::")
    packet = getattr(getattr(torch.ops, namespace), op)
    return decomposition_table.get(getattr(packet, overload or "default"))


def user_line(skip_libraries: bool = False) -> tuple[str, int]:
    """Return the innermost line outside PyTorch and this package; on request, outside all installed code if any is."""
    skipped = _OURS + _INSTALLED if skip_libraries else _OURS
    # Autograd's thread has no Python frames of its own, and works for a call of `backward` on the main thread.
    for thread in (threading.get_ident(), threading.main_thread().ident or 0):
        frame: FrameType | None = sys._current_frames().get(thread)
        while frame is not None and frame.f_code.co_filename.startswith(skipped):
            frame = frame.f_back
        if frame is not None:
            return frame.f_code.co_filename, frame.f_lineno
    return user_line() if skip_libraries else ("<unknown>", 0)


def warn(message: str) -> None:
    """Warn of a fallback, at the user's line."""
    warnings.warn_explicit(message, FallbackWarning, *user_line())
