"""How an accelerator's maker describes their platform."""

from torch_xla._src.runtime.device_plugin import DevicePlugin
from torch_xla._src.runtime.plugins import default, register_plugin
from torch_xla._src.util import publish as _publish

__all__ = ["DevicePlugin", "default", "register_plugin"]

_publish(__name__)
