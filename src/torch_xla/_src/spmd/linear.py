"""PyTorch/XLA's patched Linear, which does not flatten its input. On this backend `F.linear` already does not."""

import torch

from torch_xla._src.util import ModuleT


class XLAPatchedLinear:
    """A linear map as one N-d `dot_general`, with one more for each gradient. It follows autocast."""

    @staticmethod
    def apply(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        """Contract the last axis of `input` with the second of `weight`, and add `bias`."""
        return torch.nn.functional.linear(input, weight, bias)


def xla_patched_nn_linear_forward(m: torch.nn.Linear, input: torch.Tensor) -> torch.Tensor:
    """Apply the layer `m` through `XLAPatchedLinear`."""
    return XLAPatchedLinear.apply(input, m.weight, m.bias)


def apply_xla_patch_to_nn_linear(module: ModuleT) -> ModuleT:
    """Return `module`, whose Linear layers need no change to compute what `XLAPatchedLinear` does."""
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"apply_xla_patch_to_nn_linear(): expected a Module, got {type(module).__name__}")
    return module
