"""Lazuli: PyTorch's `xla` device. It records ops, lowers them to StableHLO, and runs them on XLA."""

import importlib as _importlib
from typing import Any as _Any

import torch as _torch

from torch_xla._built_for import TORCH_VERSION as _TORCH_VERSION
from torch_xla._built_for import VERSION as _VERSION

# The extension is bound to one release of torch; with another it would fail to link, or crash.
if (_installed := _torch.__version__.partition("+")[0]) != _TORCH_VERSION:
    raise ImportError(
        f"torch_xla was built against torch {_TORCH_VERSION}, but torch {_installed} is installed. "
        f"Install torch=={_TORCH_VERSION}, or build torch_xla again with `pip install .`."
    )

from torch_xla import _XLAC as _XLAC
from torch_xla._src import callbacks as _callbacks
from torch_xla._src import patches as _patches
from torch_xla._src.callbacks import FallbackWarning
from torch_xla._src.cluster.launcher import launch
from torch_xla._src.compile_api import compile, step
from torch_xla._src.composites.kernels import (
    builtin_kernels,
    ffi_include_dir,
    load_ffi_kernel,
    register_kernel,
    verify_kernels,
)
from torch_xla._src.composites.op_list import get_composites, set_composites
from torch_xla._src.composites.user_defined import composite
from torch_xla._src.config import Undo
from torch_xla._src.diagnostics.composite_usage import CompositeReport, CompositeUse, composite_report
from torch_xla._src.diagnostics.explain import RecompileWarning
from torch_xla._src.marking.api import LayerMark, mark_composites
from torch_xla._src.replay.replayer import ReplayWarning
from torch_xla._src.replay.tracing import UnreplayableError
from torch_xla._src.replay.verify import verify_replay
from torch_xla._src.runtime.compiled_region import CompiledRegion
from torch_xla._src.runtime.devices import device, device_count, devices, manual_seed, real_devices, strict
from torch_xla._src.runtime.policy import compile_policy, get_compile_policy, set_custom_compile_options
from torch_xla._src.runtime.step import sync
from torch_xla._src.util import publish as _publish

__version__ = _VERSION

__all__ = [
    "CompiledRegion",
    "CompositeReport",
    "CompositeUse",
    "FallbackWarning",
    "LayerMark",
    "RecompileWarning",
    "ReplayWarning",
    "Undo",
    "UnreplayableError",
    "builtin_kernels",
    "compile",
    "compile_policy",
    "composite",
    "composite_report",
    "device",
    "device_count",
    "devices",
    "ffi_include_dir",
    "get_compile_policy",
    "get_composites",
    "launch",
    "load_ffi_kernel",
    "manual_seed",
    "mark_composites",
    "real_devices",
    "register_kernel",
    "set_composites",
    "set_custom_compile_options",
    "step",
    "strict",
    "sync",
    "verify_kernels",
    "verify_replay",
]

_publish(__name__)
_callbacks.install(lambda: __version__)
_patches.install(_patches.EARLY)
_callbacks.apply_environment()


def __getattr__(name: str) -> _Any:
    if name in ("save_as_stablehlo", "save_torch_model_as_stablehlo"):
        return getattr(__getattr__("stablehlo"), name)
    # Libraries reach submodules as attributes after a bare import.
    try:
        return _importlib.import_module(f"{__name__}.{name}")
    except ModuleNotFoundError as error:
        if error.name != f"{__name__}.{name}":
            raise
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
