"""Lets a model from transformers' `from_pretrained` change between `train()` and `eval()` on the `xla` device.

Each change asks the `kernels` package for replacement layers. That package keeps a layer's own `forward` when it has
nothing for the device, but first rejects the names of devices that it doesn't know. So its check is made to accept
"xla", whenever the package is imported. Nothing changes for other devices.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

_MODULES = ("kernels._internals.layer.kernelize", "kernels.layer.kernelize")  # The second is in older releases.


def _accept_xla(module: ModuleType) -> None:
    if validate := vars(module).get("_validate_device_type"):
        vars(module)["_validate_device_type"] = lambda name: None if name == "xla" else validate(name)


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _accept_xla(module)


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name in _MODULES else None
        if spec is None or not isinstance(spec.loader, SourceFileLoader):
            return None
        spec.loader = _Loader(name, spec.loader.path)
        return spec


def install() -> None:
    """Extend the check now if `kernels` is loaded, and otherwise when it is. This imports nothing."""
    loaded = [sys.modules[name] for name in _MODULES if name in sys.modules]
    for module in loaded:
        _accept_xla(module)
    if not loaded:
        sys.meta_path.insert(0, _Finder())
