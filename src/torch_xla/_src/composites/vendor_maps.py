"""Kernels that emit the composites of Tenstorrent's and LiteRT's compilers. A call that they cannot take stays ours."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_xla._src.composites.builder import StableHLOCompositeBuilder
from torch_xla._src.composites.kernels import register_kernel
from torch_xla._src.config import Undo

_Function = Callable[..., Any]
_TILE = 32  # Tenstorrent pads to multiples of this, and keeps the logsumexp in rows of this width.


def _composite(name: str, attributes: Mapping[str, object], body: _Function, *operands: Tensor) -> Any:
    builder = StableHLOCompositeBuilder(name, attributes)
    marked = builder.mark_inputs(*operands)
    results = body(marked) if isinstance(marked, Tensor) else body(*marked)
    return builder.mark_outputs(results) if isinstance(results, Tensor) else builder.mark_outputs(*results)


def _register(platform: str, kernels: Mapping[str, tuple[_Function, _Function | None]]) -> Undo:
    stack = contextlib.ExitStack()
    for name, (emit, when) in kernels.items():
        stack.callback(register_kernel(f"composite.{name}", emit, platform, when, emits=True).remove)
    return Undo(stack.close)


def _tt_gelu(x: Tensor, approximate: str) -> Any:
    name = "tenstorrent.gelu_tanh" if approximate == "tanh" else "tenstorrent.gelu"
    return _composite(name, {}, lambda x: F.gelu(x, approximate=approximate), x)


def _tt_rms_norm(x: Tensor, weight: Tensor | None, normalized_shape: Sequence[int], eps: float) -> Any:
    def body(x: Tensor, weight: Tensor | None = None) -> Tensor:
        return F.rms_norm(x, list(normalized_shape), weight, eps)

    attributes = {"normalized_shape": normalized_shape, "epsilon": eps}
    return _composite("tenstorrent.rms_norm", attributes, body, *_given(x, weight))


def _given(*tensors: Tensor | None) -> list[Tensor]:
    return [each for each in tensors if each is not None]


def _tt_takes_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, **_: object) -> bool:
    return weight is not None or bias is None


def _tt_layer_norm(x: Tensor, *affine: Tensor | None, normalized_shape: Sequence[int], eps: float) -> Any:
    def body(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Any:
        return torch.native_layer_norm(x, normalized_shape, weight, bias, eps)

    attributes = {"normalized_shape": normalized_shape, "epsilon": eps}
    output = _composite("tenstorrent.layer_norm", attributes, lambda *inputs: body(*inputs)[0], *_given(x, *affine))
    return output, *body(x, *affine)[1:]  # The statistics are dead code, unless a gradient needs them.


def _tt_group_norm(x: Tensor, *affine: Tensor | None, N: int, C: int, HxW: int, group: int, eps: float) -> Any:
    def body(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Any:
        return torch.native_group_norm(x, weight, bias, N, C, HxW, group, eps)

    attributes = {"num_groups": group, "epsilon": eps, "channel_dim": 1}
    output = _composite("tenstorrent.group_norm", attributes, lambda *inputs: body(*inputs)[0], *_given(x, *affine))
    return output, *body(x, *affine)[1:]


def _tt_trains(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout_p: float, **_: object) -> bool:
    """`sdpa_fw` and `sdpa_bw` take the scale and the length from shapes that are padded to whole tiles."""
    in_tiles = q.size(2) % _TILE == 0 and q.size(3) % _TILE == 0
    return in_tiles and mask is None and not dropout_p and q.size(2) == k.size(2) and k.shape == v.shape


def _tt_infers(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool, dropout_p: float, **_: object
) -> bool:
    return not dropout_p and k.shape == v.shape and not (is_causal and q.size(2) != k.size(2))


def _needs_gradient(needs_result: Sequence[bool] | None) -> bool:
    return needs_result is None or needs_result[1]  # Only the backward pass reads the logsumexp.


def _tt_takes_attention(*operands: Any, needs_result: Sequence[bool] | None = None, **attributes: Any) -> bool:
    return (_tt_trains if _needs_gradient(needs_result) else _tt_infers)(*operands, **attributes)


def _tt_inference(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool, scale: float) -> Any:
    """Theirs takes only an additive mask, with a row for each query."""

    def body(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Any:
        return torch.ops.lazuli.scaled_dot_product_attention(q, k, v, bias, is_causal, scale)[0]

    if mask is not None:
        mask = torch.where(mask, q.new_zeros(()), -math.inf) if mask.dtype is torch.bool else mask
        mask = mask.expand(-1, -1, q.size(2), k.size(2))
    attributes = {"is_causal": is_causal, "scale": scale}
    output = _composite("tenstorrent.scaled_dot_product_attention", attributes, body, *_given(q, k, v, mask))
    return output, q.new_zeros(q.shape[:3], dtype=torch.promote_types(q.dtype, torch.float32))


def _tt_settings(
    q: Tensor, is_causal: bool, scale: float
) -> tuple[dict[str, object], float, Callable[[Tensor], Tensor]]:
    """Return the attributes, their fixed scale, and a function that multiplies by the rest of ours."""
    fixed = 1 / math.sqrt(q.size(-1))
    attributes: dict[str, object] = {"mask_type": int(is_causal), "dropout_probability": 0.0}
    return attributes, fixed, lambda x: x if math.isclose(scale, fixed) else x * (scale / fixed)


def _as_tiles(logsumexp: Tensor) -> Tensor:
    return logsumexp.unsqueeze(-1).expand(*logsumexp.shape, _TILE)


def _tt_attention(
    *operands: Any, is_causal: bool, scale: float, needs_result: Sequence[bool] | None = None, **_: object
) -> Any:
    q, k, v, mask = operands
    if not _needs_gradient(needs_result):
        return _tt_inference(q, k, v, mask, is_causal, scale)
    attributes, fixed, rescale = _tt_settings(q, is_causal, scale)

    def body(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        output, logsumexp = torch.ops.lazuli.scaled_dot_product_attention(q, k, v, None, is_causal, fixed)
        return output, _as_tiles(logsumexp)

    output, tiles = _composite("tenstorrent.sdpa_fw", attributes, body, rescale(q), k, v)
    return output, tiles[..., 0]


def _tt_attention_backward(*operands: Tensor, is_causal: bool, scale: float, **_: object) -> Any:
    grad, q, k, v, _mask, output, logsumexp = operands
    attributes, fixed, rescale = _tt_settings(q, is_causal, scale)

    def body(grad: Tensor, output: Tensor, q: Tensor, k: Tensor, v: Tensor, tiles: Tensor) -> Any:
        backward = torch.ops.lazuli.scaled_dot_product_attention_backward
        return backward(grad, q, k, v, None, output, tiles[..., 0], is_causal, fixed, False)[:3]

    theirs = grad, output, rescale(q), k, v, _as_tiles(logsumexp)
    grad_q, grad_k, grad_v = _composite("tenstorrent.sdpa_bw", attributes, body, *theirs)
    return rescale(grad_q), grad_k, grad_v, None


def tenstorrent(platform: str = "tt") -> Undo:
    """Emit `tenstorrent.gelu`, `gelu_tanh`, the three norms and attention. Also a context manager.

    Attention is `scaled_dot_product_attention` where it needs no gradient, and otherwise `sdpa_fw` and `sdpa_bw`. Those
    two take no mask, as many queries as keys, and only multiples of 32 for the length and the head size. Other calls,
    and all with dropout, stay ours. With `platform="export"`, this applies in exports.
    """

    def takes_backward(*operands: Any, **attributes: Any) -> bool:
        return _tt_trains(*operands[1:5], **attributes)

    return _register(
        platform,
        {
            "gelu": (_tt_gelu, None),
            "rms_norm": (_tt_rms_norm, None),
            "layer_norm": (_tt_layer_norm, _tt_takes_norm),
            "group_norm": (_tt_group_norm, _tt_takes_norm),
            "scaled_dot_product_attention": (_tt_attention, _tt_takes_attention),
            "scaled_dot_product_attention_backward": (_tt_attention_backward, takes_backward),
        },
    )


def _odml_rms_norm(x: Tensor, weight: Tensor | None, normalized_shape: Sequence[int], eps: float) -> Any:
    def body(x: Tensor, weight: Tensor) -> Tensor:
        return F.rms_norm(x, list(normalized_shape), weight, eps)

    return _composite("odml.rms_norm", {"epsilon": eps}, body, x, x.new_ones(x.size(-1)) if weight is None else weight)


def _odml_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool, scale: float, **_: object
) -> Any:
    """Theirs has the tokens before the heads, and always an additive mask."""

    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Any:
        return torch.ops.lazuli.scaled_dot_product_attention(q, k, v, bias, False, scale)

    def body(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Any:
        return attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), bias)[0].transpose(1, 2)

    bias = q.new_zeros(1, 1, q.size(2), k.size(2))
    if is_causal:
        bias = bias.masked_fill(torch.ones_like(bias, dtype=torch.bool).triu(1), -math.inf)
    if mask is not None:
        bias = torch.where(mask, bias, -math.inf) if mask.dtype is torch.bool else bias + mask
    theirs = (each.transpose(1, 2) for each in (q, k, v))
    output = _composite("odml.scaled_dot_product_attention", {"scale": scale}, body, *theirs, bias)
    return output.transpose(1, 2), attend(q, k, v, bias)[1]  # The logsumexp is dead code, unless a gradient needs it.


def litert(platform: str = "export") -> Undo:
    """Emit `odml.rms_norm` and `odml.scaled_dot_product_attention` in exports. Also a context manager.

    Those take a norm over the last dimension, and float32 attention without dropout.
    """

    def takes_norm(*operands: Tensor, normalized_shape: Sequence[int], eps: float) -> bool:
        return len(normalized_shape) == 1

    def takes_attention(q: Tensor, k: Tensor, v: Tensor, mask: object, dropout_p: float, **_: object) -> bool:
        return q.dtype is torch.float32 and not dropout_p and q.size(0) == k.size(0) and k.shape == v.shape

    return _register(
        platform,
        {"rms_norm": (_odml_rms_norm, takes_norm), "scaled_dot_product_attention": (_odml_attention, takes_attention)},
    )
