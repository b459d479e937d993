"""Activation checkpointing. PyTorch's own works on this device; this is it with PyTorch/XLA's default."""

from collections.abc import Callable
from typing import Any

import torch.utils.checkpoint


def checkpoint(function: Callable[..., Any], *args: Any, use_reentrant: bool = True, **kwargs: Any) -> Any:
    """Return `function(*args)`, and recompute it during backward instead of keeping its activations."""
    return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=use_reentrant, **kwargs)
