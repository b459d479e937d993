"""How an accelerator's maker describes their platform."""

from torch_xla._src.runtime.plugins import DevicePlugin, default, register_plugin

__all__ = ["DevicePlugin", "default", "register_plugin"]
