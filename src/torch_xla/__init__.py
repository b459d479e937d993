"""Lazuli: PyTorch's `xla` device. It records ops, lowers them to StableHLO, and runs them on XLA."""

import importlib as _importlib
from typing import Any as _Any

from torch_xla import _version_check

__version__ = _version_check.check()

from torch_xla import _XLAC as _XLAC
from torch_xla import _startup
from torch_xla._compile import compile, step
from torch_xla._composite import composite, mark_composites
from torch_xla._composite_list import get_composites, set_composites
from torch_xla._devices import device, device_count, devices, manual_seed, real_devices, strict
from torch_xla._kernels import builtin_kernels, ffi_include_dir, load_ffi_kernel, register_kernel, verify_kernels
from torch_xla._launch import launch
from torch_xla._report import composite_report
from torch_xla._step import sync

__all__ = [
    "builtin_kernels",
    "compile",
    "composite",
    "composite_report",
    "device",
    "device_count",
    "devices",
    "ffi_include_dir",
    "get_composites",
    "launch",
    "load_ffi_kernel",
    "manual_seed",
    "mark_composites",
    "real_devices",
    "register_kernel",
    "set_composites",
    "step",
    "strict",
    "sync",
    "verify_kernels",
]

_startup.run()
_EXPORTERS = ("save_as_stablehlo", "save_torch_model_as_stablehlo")


def __getattr__(name: str) -> _Any:
    if name in _EXPORTERS:
        return getattr(__getattr__("stablehlo"), name)
    # Libraries reach submodules as attributes after a bare import.
    try:
        return _importlib.import_module(f"{__name__}.{name}")
    except ModuleNotFoundError as error:
        if error.name != f"{__name__}.{name}":
            raise
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
