"""DLPack for xla tensors. Both directions copy, through the host."""

from typing import Any

import torch
import torch.utils.dlpack


def to_dlpack(xla_tensor: torch.Tensor) -> Any:
    """Return a capsule of the tensor's copy on the CPU."""
    return xla_tensor.detach().cpu().__dlpack__()


def from_dlpack(ext_tensor: Any) -> torch.Tensor:
    """Return a copy on the xla device of a capsule, or of an object that has `__dlpack__`."""
    return torch.utils.dlpack.from_dlpack(ext_tensor).to("xla")
