"""A counted loop."""

from torch_xla._src.capture.loops import fori_loop
from torch_xla._src.util import publish as _publish

__all__ = ["fori_loop"]

_publish(__name__)
