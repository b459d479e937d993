"""How an accelerator's maker describes their platform."""

from torch_xla._src.runtime.device_plugin import DevicePlugin
from torch_xla._src.runtime.plugins import default, register_plugin

__all__ = ["DevicePlugin", "default", "register_plugin"]
