"""A counted loop."""

from torch_xla._src.capture.loops import fori_loop

__all__ = ["fori_loop"]
