"""Our composites in the terms that vendors' compilers match. Written from their sources, and never run through them."""

from torch_xla._src.composites.vendor_maps import litert, tenstorrent
from torch_xla._src.util import publish as _publish

__all__ = ["litert", "tenstorrent"]

_publish(__name__)
