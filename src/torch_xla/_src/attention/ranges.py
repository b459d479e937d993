"""Attention in which each query sees one range of keys, as under a window or in packed documents.

The CPU's flash attention kernel takes such ranges, and is several times faster than the loops over blocks.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torch_xla import _XLAC
from torch_xla._src.attention.blocks import Attention, Block, laid_out_like
from torch_xla._src.capture import control_flow


def has_kernel(query: Tensor) -> bool:
    """Return whether the functions below are faster than the loops."""
    return _XLAC.device_type() == "CPU" and query.dtype in (torch.float32, torch.bfloat16)


def _operands(attention: Attention, ranges: Tensor) -> list[Tensor]:
    operands = attention.query, attention.key, attention.value
    return [*(each.detach().expand(attention.batch, -1, -1, -1) for each in operands), ranges.int()]


def forward(attention: Attention, ranges: Tensor) -> list[Tensor]:
    """Return the output and the logsumexp. `ranges` is [batch, heads, queries, 2]: the first key, and the end."""
    options = False, attention.scale, attention.dropout, attention.seed
    output, logsumexp = torch.ops.lazuli.ranged_attention(*_operands(attention, ranges), *options)
    return [output, logsumexp.masked_fill(ranges[..., 1] <= ranges[..., 0], -math.inf)]


def backward(attention: Attention, ranges: Tensor, grad: Tensor, output: Tensor, logsumexp: Tensor) -> list[Tensor]:
    """Return the gradients of the three operands."""
    results = output.detach(), logsumexp.detach().masked_fill(logsumexp == -math.inf, 0)
    options = False, attention.scale, False, attention.dropout, attention.seed
    grads = torch.ops.lazuli.ranged_attention_backward(grad.detach(), *_operands(attention, ranges), *results, *options)
    return [grads[0], grads[1].sum_to_size(attention.key.shape), grads[2].sum_to_size(attention.value.shape)]


def if_mask_has_ranges(
    attention: Attention,
    with_ranges: Callable[[Tensor], Sequence[Tensor]],
    otherwise: Callable[[], Sequence[Tensor]],
    layouts: Sequence[Tensor],
) -> list[Tensor]:
    """Ask the mask in the graph, and take one branch. The first results get the memory orders of `layouts`."""
    keys = attention.key.shape[2]

    def widen(block: Block, first: Tensor, end: Tensor, count: Tensor) -> list[Tensor]:
        positions = block.keys.unsqueeze(2).int()
        return [
            torch.minimum(first, torch.where(block.is_visible, positions, keys).amin(3, keepdim=True)),
            torch.maximum(end, torch.where(block.is_visible, positions + 1, 0).amax(3, keepdim=True)),
            count + block.is_visible.sum(3, keepdim=True, dtype=torch.int32),
        ]

    first, end, count = attention.fold_mask(widen, [keys, 0, 0])
    ranges, is_exact = torch.cat([first, end], 3), (count == (end - first).clamp_min(0)).all()
    with torch.no_grad():
        results = control_flow.cond(is_exact, lambda _: with_ranges(ranges), lambda _: otherwise(), [])
    return [*map(laid_out_like, layouts, results), *results[len(layouts) :]]
