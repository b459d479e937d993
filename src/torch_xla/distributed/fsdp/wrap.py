"""Which submodules FSDP wraps. Not supported."""

from torch_xla._unsupported import unsupported

__getattr__ = unsupported(__name__, FSDP="always_wrap_policy size_based_auto_wrap_policy transformer_auto_wrap_policy")
