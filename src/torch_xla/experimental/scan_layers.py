"""A stack of equal layers as a loop, which compiles once however deep it is."""

from torch_xla._src.capture.loops import scan_layers

__all__ = ["scan_layers"]
