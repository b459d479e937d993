"""What importing the package does: read the environment, and hook into PyTorch. It starts no runtime."""

import atexit
import os

from torch_xla import _XLAC, _composite_list, _custom_ops, _hub_kernels, _torch_hooks

_FLAG_VALUES = {"": False, "0": False, "false": False, "1": True, "true": True}


def flag(name: str) -> bool:
    """Return the value of an on-or-off environment variable."""
    text = os.environ.get(name, "")
    if text.strip().lower() not in _FLAG_VALUES:
        raise ValueError(f"the environment variable {name} should be 0 or 1, but is {text!r}")
    return _FLAG_VALUES[text.strip().lower()]


def _finish_work_in_flight() -> None:
    # XLA's threads must not call into an interpreter that is shutting down.
    if _XLAC.runtime_started() and not _XLAC.in_bad_fork():
        _XLAC.wait()


def run() -> None:
    """Apply the environment's settings and install the hooks."""
    _XLAC.trace_sources(flag("XLA_HLO_DEBUG"))
    _XLAC.set_strict(flag("XLA_STRICT"))
    _XLAC.set_verify_kernels(flag("XLA_VERIFY_KERNELS"))
    _composite_list.apply(os.environ.get("XLA_COMPOSITE_OP", "").strip() or "default", "XLA_COMPOSITE_OP")
    _torch_hooks.install()
    _hub_kernels.install()
    _custom_ops.install()
    atexit.register(_finish_work_in_flight)
