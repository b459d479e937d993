"""The Linear that keeps its input's leading dimensions. On this backend `F.linear` is that Linear already."""

from typing import TypeVar

import torch

from torch_xla._unsupported import unsupported

_SPMD_NAMES = """
    Mesh HybridMesh ShardingSpec XLAShardedTensor get_1d_mesh get_global_mesh set_global_mesh mark_sharding
    mark_sharding_with_gradients clear_sharding enable_manual_sharding disable_manual_sharding
    apply_backward_optimization_barrier xla_distribute_tensor xla_distribute_module auto_policy
"""
__getattr__ = unsupported(__name__, SPMD=_SPMD_NAMES)

_Module = TypeVar("_Module", bound=torch.nn.Module)


class XLAPatchedLinear:
    """A linear map as one N-d `dot_general`, with one more for each gradient. It follows autocast."""

    @staticmethod
    def apply(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        """Contract the last axis of `input` with the second of `weight`, and add `bias`."""
        return torch.nn.functional.linear(input, weight, bias)


def xla_patched_nn_linear_forward(m: torch.nn.Linear, input: torch.Tensor) -> torch.Tensor:
    """Apply the layer `m` through `XLAPatchedLinear`."""
    return XLAPatchedLinear.apply(input, m.weight, m.bias)


def apply_xla_patch_to_nn_linear(module: _Module) -> _Module:
    """Return `module`, whose Linear layers need no change to compute what `XLAPatchedLinear` does."""
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"apply_xla_patch_to_nn_linear(): expected a Module, got {type(module).__name__}")
    return module
