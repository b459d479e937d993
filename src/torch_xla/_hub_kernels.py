"""Lets a model from transformers' `from_pretrained` change between `train()` and `eval()` on the `xla` device.

Each change asks the `kernels` package for replacement layers. That package keeps a layer's own `forward` when it has
nothing for the device, but first rejects the names of devices that it doesn't know. So its check is made to accept
"xla", whenever the package is imported. Nothing changes for other devices.
"""

from types import ModuleType

from torch_xla._import_hooks import after_import

_MODULES = ("kernels._internals.layer.kernelize", "kernels.layer.kernelize")  # The second is in older releases.


def _accept_xla(module: ModuleType) -> None:
    if validate := vars(module).get("_validate_device_type"):
        vars(module)["_validate_device_type"] = lambda name: None if name == "xla" else validate(name)


def install() -> None:
    """Extend the check now if `kernels` is loaded, and otherwise when it is."""
    for name in _MODULES:
        after_import(name, _accept_xla)
