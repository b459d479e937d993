"""Kernels that emit the composites of Tenstorrent's and LiteRT's compilers. A call that they cannot take stays ours."""

import contextlib
import functools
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
_TILE = 32  # Tenstorrent keeps the logsumexp in rows of this width.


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


def _tt_takes_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout_p: float, **_: object) -> bool:
    return mask is None and not dropout_p and q.size(2) == k.size(2) and q.size(0) == k.size(0) and k.shape == v.shape


def _tt_settings(
    q: Tensor, is_causal: bool, scale: float
) -> tuple[dict[str, object], float, Callable[[Tensor], Tensor]]:
    """Return the attributes, their fixed scale, and a function that multiplies by the rest of ours."""
    fixed = 1 / math.sqrt(q.size(-1))
    attributes: dict[str, object] = {"mask_type": int(is_causal), "dropout_probability": 0.0}
    return attributes, fixed, lambda x: x if math.isclose(scale, fixed) else x * (scale / fixed)


def _as_tiles(logsumexp: Tensor) -> Tensor:
    return logsumexp.unsqueeze(-1).expand(*logsumexp.shape, _TILE)


def _tt_attention(q: Tensor, k: Tensor, v: Tensor, mask: None, is_causal: bool, scale: float, **_: object) -> Any:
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
    """Emit `tenstorrent.gelu`, `gelu_tanh`, the three norms, `sdpa_fw` and `sdpa_bw`. Also a context manager.

    Attention with a mask, with dropout or with fewer queries than keys stays ours. With `platform="export"`, this
    applies in exports.
    """

    def takes_backward(*operands: Any, **attributes: Any) -> bool:
        return _tt_takes_attention(*operands[1:5], **attributes)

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


def _tt_adamw(numbers: Mapping[str, float], parameter: Tensor, grad: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
    average = state[0].lerp(grad, 1 - numbers["beta1"])
    square = state[1].lerp(grad * grad, 1 - numbers["beta2"])
    largest = [each.maximum(square) for each in state[2:]]
    root = ((largest[0] if largest else square) / (1 - numbers["beta2_pow"])).sqrt() + numbers["epsilon"]
    change = average / root * (numbers["lr"] / (1 - numbers["beta1_pow"]))
    return parameter * (1 - numbers["lr"] * numbers["weight_decay"]) - change, average, square, *largest


class TenstorrentAdamW(torch.optim.AdamW):
    """AdamW, whose update of each parameter is a `tenstorrent.adamw`. It keeps AdamW's state.

    That composite has the learning rate and the powers of the betas as attributes, so each step is a new program.
    """

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters, and return what `closure` does."""
        with torch.enable_grad():
            loss = closure and closure()
        with torch.no_grad():
            for group in self.param_groups:
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        self._update(parameter, -parameter.grad if group["maximize"] else parameter.grad, group)
        return loss

    def _update(self, parameter: Tensor, grad: Tensor, group: dict[str, Any]) -> None:
        state, names = self.state[parameter], ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"][: 2 + group["amsgrad"]]
        if not state:
            state.update({name: torch.zeros_like(parameter) for name in names}, step=torch.zeros((), device="cpu"))
        count, (beta1, beta2) = float(state["step"].add_(1)), map(float, group["betas"])
        numbers = {"beta1": beta1, "beta2": beta2, "beta1_pow": beta1**count, "beta2_pow": beta2**count}
        numbers |= {"lr": float(group["lr"]), "epsilon": group["eps"], "weight_decay": float(group["weight_decay"])}
        kept = [state[name] for name in names]
        body = functools.partial(_tt_adamw, numbers)
        torch._foreach_copy_([parameter, *kept], _composite("tenstorrent.adamw", numbers, body, parameter, grad, *kept))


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
