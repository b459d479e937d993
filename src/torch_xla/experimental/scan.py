"""A loop over the rows of tensors, which compiles once however many there are."""

from torch_xla._src.capture.loops import scan

__all__ = ["scan"]
