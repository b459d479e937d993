"""A loop over the rows of tensors, which compiles once however many there are."""

from torch_xla._src.capture.loops import scan
from torch_xla._src.util import publish as _publish

__all__ = ["scan"]

_publish(__name__)
