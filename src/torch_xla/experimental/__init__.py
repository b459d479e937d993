"""Names that PyTorch/XLA keeps under `experimental`."""

from torch_xla._compile import eager_mode, eager_mode_context, is_eager_mode

__all__ = ["eager_mode", "eager_mode_context", "is_eager_mode"]
