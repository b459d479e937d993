"""Names that PyTorch/XLA keeps under `experimental`."""

from torch_xla._src.runtime.compiled_region import eager_mode, eager_mode_context, is_eager_mode
from torch_xla._src.util import publish as _publish

__all__ = ["eager_mode", "eager_mode_context", "is_eager_mode"]

_publish(__name__)
