"""A stack of equal layers as a loop, which compiles once however deep it is."""

from torch_xla._src.capture.layers import scan_layers
from torch_xla._src.util import publish as _publish

__all__ = ["scan_layers"]

_publish(__name__)
