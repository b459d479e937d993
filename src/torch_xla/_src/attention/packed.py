"""Sequences that are packed end to end, as `varlen_attn` and jagged tensors pass them to ATen's flash attention."""

from typing import Any

import torch
from torch import Tensor

from torch_xla import _XLAC
from torch_xla._src.attention import ranges
from torch_xla._src.attention.blocks import Attention

_BLOCK = 128


def _check_starts(starts: Tensor, tokens: int) -> Tensor:
    is_valid = (starts[0] == 0) & (starts.diff() >= 0).all() & (starts[-1] <= tokens)
    torch._assert_async(is_valid, f"attention expected sequences that start at 0, in order, within {tokens} tokens")
    return starts.long()


def _key_ranges(
    tokens: int, starts: Tensor, key_starts: Tensor, used: Tensor | None, left: int | None, right: int | None
) -> tuple[Tensor, Tensor]:
    """Return each query's first key and the one after its last. A window is aligned at the ends of the sequences."""
    position = torch.arange(tokens, device="xla")
    sequence = torch.searchsorted(starts, position, right=True).clamp(1, len(starts) - 1) - 1
    first, end = key_starts[sequence], key_starts[sequence + 1]
    end = end if used is None else torch.minimum(end, first + used[sequence])
    own = position - starts[sequence + 1] + end
    first = first if left is None or left < 0 else torch.maximum(first, own - left)
    end = end if right is None or right < 0 else torch.minimum(end, own + right + 1)
    return first, torch.where(position < starts[-1], end, 0)


def _attention(
    operands: list[Tensor], starts: Any, key_starts: Any, is_causal: bool, **options: Any
) -> tuple[Attention, Tensor]:
    """With the range of keys that each query sees. The operands are [tokens, heads, features]."""
    unknown = [name for name in ("alibi_slopes", "block_table") if options.get(name) is not None]
    if unknown or starts is None or key_starts is None:
        raise NotImplementedError(f"flash attention takes only packed sequences here, with no {unknown or 'padding'}")
    query, key, value = operands
    if not (
        query.dim() == key.dim() == value.dim() == 3
        and query.dtype == key.dtype == value.dtype
        and query.numel() * key.numel() > 0
        and (query.shape[2], key.shape[:2], query.shape[1] % key.shape[1]) == (key.shape[2], value.shape[:2], 0)
        and starts.shape == key_starts.shape == (max(starts.numel(), 2),)
    ):
        shapes = [f"{each.dtype}{list(each.shape)}" for each in (*operands, starts, key_starts)]
        raise ValueError(f"attention expected [tokens, heads, features] and two lists of offsets, but got {shapes}")
    first, end = _key_ranges(
        *(len(query), _check_starts(starts, len(query)), _check_starts(key_starts, len(key))),
        *(options.get("seqused_k"), options.get("window_size_left")),
        0 if is_causal else options.get("window_size_right"),
    )
    sizes = min(_BLOCK, len(query)), min(_BLOCK, len(key))
    rows = (
        torch.arange(-(-len(query) // sizes[0]) * sizes[0], device="xla").clamp_max(len(query) - 1).view(-1, sizes[0])
    )
    columns = torch.arange(0, len(key), sizes[1], device="xla")
    is_needed = (columns < end[rows].amax(1, keepdim=True)) & (columns + sizes[1] > first[rows].amin(1, keepdim=True))
    return Attention(
        *map(_heads_first, (query, key, value)),  # type: ignore[misc, arg-type]
        scale=query.shape[2] ** -0.5 if options.get("scale") is None else options["scale"],
        kinds=is_needed[None, None].int(),
        block_sizes=sizes,
        mask=lambda queries, keys: (first[queries, None] <= keys[:, :, None]) & (keys[:, :, None] < end[queries, None]),
    ), torch.stack([first, end], 1)[None, None]


def _heads_first(x: Tensor) -> Tensor:
    return x.transpose(0, 1).unsqueeze(0)


def _tokens_first(x: Tensor) -> Tensor:
    return x.squeeze(0).transpose(0, 1).clone(memory_format=torch.contiguous_format)


def forward(*arguments: Any, **options: Any) -> tuple[Tensor, ...]:
    """The kernel of `_flash_attention_forward`. The seed of its dropout stays on the host."""
    *operands, starts, key_starts, _, _, dropout, is_causal, _ = arguments
    attention, seen = _attention(operands, starts, key_starts, is_causal, **options)
    attention.dropout, attention.seed = dropout, _XLAC.next_random_key() if dropout else 0
    output, logsumexp, *_ = ranges.forward(attention, seen) if ranges.has_kernel(operands[0]) else attention.forward()
    seed = torch.tensor(attention.seed, device="cpu")
    return _tokens_first(output), logsumexp.squeeze(0).clone(), seed, seed.clone(), output.new_empty(0)


def backward(*arguments: Any, **options: Any) -> tuple[Tensor, ...]:
    """The kernel of `_flash_attention_backward`."""
    grad, *operands, output, logsumexp, starts, key_starts, _, _, dropout, is_causal, seed, _ = arguments
    attention, seen = _attention(operands, starts, key_starts, is_causal, **options)
    attention.dropout, attention.seed = dropout, int(seed) if dropout else 0
    given = _heads_first(grad), _heads_first(output), logsumexp.unsqueeze(0)
    grads = ranges.backward(attention, seen, *given) if ranges.has_kernel(grad) else attention.backward(*given, None)
    return tuple(map(_tokens_first, grads))
