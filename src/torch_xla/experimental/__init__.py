"""Names that PyTorch/XLA keeps under `experimental`."""

from torch_xla._unsupported import unsupported

__getattr__ = unsupported(__name__, eager_mode="eager_mode is_eager_mode eager_mode_context")
