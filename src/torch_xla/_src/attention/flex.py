"""`flex_attention` and its backward op, on the blocks that a `BlockMask` lists."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from torch_xla._src.attention import ranges
from torch_xla._src.attention.blocks import FULL, PARTIAL, Attention
from torch_xla._src.capture.function import spread

_MOST_IN_BLOCK = 256


def _block_size(given: int, length: int) -> int:
    """A large block, such as the one that stands for no mask, is taken in parts."""
    part = math.gcd(given, _MOST_IN_BLOCK) if given < length else _MOST_IN_BLOCK
    return min(length, part if given > _MOST_IN_BLOCK and part >= _MOST_IN_BLOCK // 8 else given)


def _kinds(block_mask: Sequence[Any], lengths: Sequence[int], sizes: Sequence[int]) -> Tensor:
    given = block_mask[-3:-1]
    columns = -(-lengths[1] // given[1])

    def listed(counts: Tensor, indices: Tensor, kind: int) -> Tensor:
        is_listed = (torch.arange(indices.shape[3], device="xla") < counts.unsqueeze(3)) & (indices < columns)
        table = indices.new_zeros(*indices.shape[:3], columns + 1)
        return table.scatter(3, torch.where(is_listed, indices, columns).long(), kind)

    kinds = listed(block_mask[2], block_mask[3], PARTIAL)
    if block_mask[4] is not None:
        kinds = torch.maximum(kinds, listed(block_mask[4], block_mask[5], FULL))
    for dim, length, size, whole in zip((2, 3), lengths, sizes, given, strict=True):
        kinds = kinds.index_select(dim, torch.arange(0, length, size, device="xla") // whole)
    return kinds


def _over_block(
    function: Callable[..., Any], query: Tensor, buffers: Sequence[Any], out_dims: Any = 0
) -> Callable[..., Any]:
    """The user's functions are written for one score. The result takes the scores and their gradient, if they do."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

    def of_one(b: Tensor, h: Tensor, m: Tensor, n: Tensor, *scores: Tensor) -> Any:
        return function(*scores[:1], b, h, m, n, *scores[1:], *buffers)

    def call(queries: Tensor, keys: Tensor, *scores: Tensor) -> Any:
        by_batch, by_head = (0 if size > 1 else None for size in keys.shape[:2])
        mapped = of_one
        levels = (None, None, None, 0), (None, None, 0, None), (None, 0, None, by_head), (0, None, None, by_batch)
        for dims in levels:
            mapped = torch.vmap(mapped, (*dims, *[0] * len(scores)), out_dims)
        batches, heads = (torch.arange(size, device="xla") for size in query.shape[:2])
        with TransformGetItemToIndex():
            return mapped(batches, heads, queries, keys.squeeze((0, 1)), *scores)

    return call


def _without_repeats(mask: Tensor) -> Tensor:
    """What does not depend on the batch or the head is computed once."""
    return mask[tuple(slice(1 if stride == 0 else None) for stride in mask.stride())]


def _attention(
    operands: Sequence[Tensor], score_mod: Any, block_mask: Sequence[Any], scale: float, buffers: Sequence[Any]
) -> Attention:
    query, key, value = operands
    if key.shape[0] not in (1, query.shape[0]):
        raise RuntimeError(f"flex_attention expected keys with a batch of 1 or {len(query)}, but got {len(key)}")
    lengths = query.shape[2], key.shape[2]
    queries, keys = map(_block_size, block_mask[-3:-1], lengths)
    kinds = _kinds(block_mask, lengths, (queries, keys))
    if any(size not in (1, whole) for size, whole in zip(kinds.shape, query.shape[:2], strict=False)):
        raise ValueError(
            f"flex_attention expected a block mask for {list(query.shape[:2])} batches and heads, or for one, "
            f"but got {list(kinds.shape[:2])}"
        )
    mask, modify = _over_block(block_mask[-1], query, buffers[1]), _over_block(score_mod, query, buffers[0])
    return Attention(
        *(query, key, value, scale, kinds, (queries, keys)),
        mask=lambda *positions: _without_repeats(mask(*positions)),
        modify=lambda scores, *positions: modify(*positions, scores),
    )


def _changes_nothing(score_mod: Any) -> bool:
    if not isinstance(score_mod, fx.GraphModule):
        return score_mod is torch.nn.attention.flex_attention._identity
    score, *_, output = score_mod.graph.nodes
    return bool(output.args[0] is score or output.args[0] == (score,))


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Any,
    block_mask: Sequence[Any],
    scale: float,
    kernel_options: dict[str, Any],
    score_mod_other_buffers: Sequence[Any] = (),
    mask_mod_other_buffers: Sequence[Any] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """The kernel of the higher-order op, whose logarithms have base 2."""
    buffers = score_mod_other_buffers, mask_mod_other_buffers
    attention = _attention((query, key, value), score_mod, block_mask, scale, buffers)
    if ranges.has_kernel(query) and _changes_nothing(score_mod) and not kernel_options.get("OUTPUT_MAX", True):
        branches = functools.partial(ranges.forward, attention), lambda: attention.forward()[:2]
        output, logsumexp = ranges.if_mask_has_ranges(attention, *branches, [query])
        greatest = torch.zeros_like(logsumexp)  # Nobody has asked for it.
    else:
        output, logsumexp, greatest = attention.forward()
    return output, logsumexp.contiguous() / math.log(2), greatest.contiguous() / math.log(2)


def backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    grad: Tensor | None,
    grad_logsumexp: Tensor | None,
    score_mod: Any,
    joint_graph: Any,
    block_mask: Sequence[Any],
    scale: float,
    kernel_options: object,
    score_mod_other_buffers: Sequence[Any] = (),
    mask_mod_other_buffers: Sequence[Any] = (),
) -> tuple[Any, ...]:
    """The kernel of its backward op. `joint_graph` gives a gradient or None for each argument of `score_mod`."""
    read = score_mod_other_buffers
    is_trained = [isinstance(each, Tensor) and each.requires_grad for each in read]
    attention = _attention((query, key, value), score_mod, block_mask, scale, (read, mask_mod_other_buffers))
    joint = _over_block(joint_graph, query, read, [0, *[None] * (4 + len(read))])

    def modify_backward(scores: Tensor, grad: Tensor, *positions: Tensor) -> list[Tensor]:
        of_scores, _, _, _, _, *of_read = joint(*positions, scores, grad)
        wanted = [(found, each) for found, each, has in zip(of_read, read, is_trained, strict=True) if has]
        return [torch.zeros_like(each) if found is None else found for found, each in [(of_scores, scores), *wanted]]

    attention.modify_backward = modify_backward
    given = torch.zeros_like(output) if grad is None else grad, output, logsumexp * math.log(2)
    trained = [each for each, has in zip(read, is_trained, strict=True) if has]
    if ranges.has_kernel(query) and _changes_nothing(score_mod) and grad_logsumexp is None and not trained:
        branches = lambda found: ranges.backward(attention, found, *given), lambda: attention.backward(*given, None)
        grads = ranges.if_mask_has_ranges(attention, *branches, [query, key, value])
    else:
        grads = attention.backward(*given, None if grad_logsumexp is None else grad_logsumexp / math.log(2), trained)
    return *grads[:3], tuple(spread(grads[3:], is_trained))
