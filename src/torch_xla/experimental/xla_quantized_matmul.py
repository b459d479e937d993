"""A Linear with int8 weights."""

from torch_xla._src.composites.quantized import XlaQuantizedLinear

__all__ = ["XlaQuantizedLinear"]
