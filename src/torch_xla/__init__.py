"""Lazuli: PyTorch's `xla` device. It records ops, lowers them to StableHLO, and runs them on XLA."""

import importlib as _importlib
from types import ModuleType as _ModuleType

from torch_xla import _version_check

__version__ = _version_check.check()

from torch_xla import _XLAC as _XLAC  # noqa: E402
from torch_xla import _startup  # noqa: E402
from torch_xla._composite_list import get_composites, set_composites  # noqa: E402
from torch_xla._devices import device, device_count, devices, manual_seed, real_devices, strict  # noqa: E402
from torch_xla._kernels import builtin_kernels, register_kernel  # noqa: E402
from torch_xla._step import sync  # noqa: E402

__all__ = [
    "builtin_kernels",
    "device",
    "device_count",
    "devices",
    "get_composites",
    "manual_seed",
    "real_devices",
    "register_kernel",
    "set_composites",
    "strict",
    "sync",
]

_startup.run()


def __getattr__(name: str) -> _ModuleType:
    # Libraries reach submodules as attributes after a bare import.
    try:
        return _importlib.import_module(f"{__name__}.{name}")
    except ModuleNotFoundError as error:
        if error.name != f"{__name__}.{name}":
            raise
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
