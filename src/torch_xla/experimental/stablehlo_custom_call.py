"""A custom call by name, for a compiler or plugin that implements it."""

from torch_xla._src.composites.custom_call import place_to_device, place_to_host, stablehlo_custom_call

__all__ = ["place_to_device", "place_to_host", "stablehlo_custom_call"]
