"""The patched Linear. The names for sharding can be imported, and raise when used."""

from torch_xla._unsupported import unsupported
from torch_xla.distributed.spmd.xla_sharding import (
    _SPMD_NAMES,
    XLAPatchedLinear,
    apply_xla_patch_to_nn_linear,
    xla_patched_nn_linear_forward,
)

__all__ = ["XLAPatchedLinear", "apply_xla_patch_to_nn_linear", "xla_patched_nn_linear_forward"]
__getattr__ = unsupported(__name__, SPMD=_SPMD_NAMES)
