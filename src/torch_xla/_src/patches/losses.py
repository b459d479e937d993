"""Sends `F.linear_cross_entropy` to the pass that joins a Linear and its cross entropy."""

from typing import Any

import torch
from torch import Tensor

from torch_xla._src.patches.import_hooks import wrap_after_import


def _in_chunks(original: Any, x: Tensor, matrix: Tensor, target: Tensor, *others: Any) -> Any:
    if x.device.type != "xla":
        return original(x, matrix, target, *others)
    bias, weight, *settings = others
    reduction, ignore_index = settings[:2] if isinstance(settings[0], str) else ("none", settings[0])
    loss = torch.nn.functional.linear_cross_entropy(
        x, matrix, target, linear_bias=bias, weight=weight, reduction=reduction, ignore_index=ignore_index
    )
    return loss if reduction == "none" else (loss,)


def join_linear_cross_entropy() -> None:
    """Its own chunks would be unrolled in the graph, where XLA holds them all. The plain form becomes our joined op."""
    for name in ("_linear_cross_entropy_batch_chunked", "_linear_cross_entropy_batch_chunked_no_reduction"):
        wrap_after_import("torch.nn.modules.linear_cross_entropy", name, _in_chunks)
