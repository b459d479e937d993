"""A custom call by name, for a compiler or plugin that implements it."""

from torch_xla._src.composites.custom_call import place_to_device, place_to_host, stablehlo_custom_call
from torch_xla._src.util import publish as _publish

__all__ = ["place_to_device", "place_to_host", "stablehlo_custom_call"]

_publish(__name__)
