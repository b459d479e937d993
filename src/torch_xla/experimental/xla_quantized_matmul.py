"""A Linear with int8 weights."""

from torch_xla._src.composites.quantized import XlaQuantizedLinear
from torch_xla._src.util import publish as _publish

__all__ = ["XlaQuantizedLinear"]

_publish(__name__)
