"""Gives the device PyTorch's other forms of attention."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from torch_xla._src.attention import flex, packed
from torch_xla._src.capture.context import can_record
from torch_xla._src.patches.import_hooks import after_import, wrap, wrap_after_import

_libraries: list[torch.library.Library] = []


def _validate(original: Any, query: Tensor, *others: Tensor) -> None:
    if query.device.type != "xla":
        original(query, *others)


def _kernel(ours: Callable[..., Any], dense: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    fits = can_record(args[:3]) and all(each.numel() for each in args[:3])
    return (ours if fits else dense)(*args, **kwargs)


def serve_flex_attention() -> None:
    """`flex_attention` refuses devices that it doesn't know, and its general form holds all the scores."""
    key, ops = torch._C._dispatch_key_parse, torch.ops.higher_order

    def under_autocast(*args: Any, **kwargs: Any) -> Any:
        dtype = torch.get_autocast_dtype("xla")
        operands = [each if each.dtype is torch.float64 else each.to(dtype) for each in args[:3]]
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(key("AutocastXLA"))):
            return ops.flex_attention(*operands, *args[3:], **kwargs)

    def patch(module: ModuleType) -> None:
        wrap(module, "_validate_device", _validate)
        ops.flex_attention.py_impl(key("AutocastXLA"))(under_autocast)
        ops.flex_attention_backward.fallthrough(key("AutocastXLA"))
        for op, ours in ((ops.flex_attention, flex.forward), (ops.flex_attention_backward, flex.backward)):
            op.py_impl(key("XLA"))(functools.partial(_kernel, ours, op.py_kernels[key("CompositeExplicitAutograd")]))

    after_import("torch.nn.attention.flex_attention", patch)


def _choose_backend(original: Any, query: Any, key: Any, value: Any, mask: Any, dropout: float, *flags: bool) -> Any:
    """Flash attention aligns a causal mask at the ends of the sequences, and the plain form at their starts."""
    if query.device.type == "xla" and query.dim() == 4 and mask is None:
        if flags[0] and query.shape[2] != key.shape[2]:
            raise NotImplementedError("causal attention expected jagged queries and keys with the same offsets")
        return torch.nn.attention.SDPBackend.FLASH_ATTENTION
    return original(query, key, value, mask, dropout, *flags)


def serve_packed_sequences() -> None:
    """`varlen_attn` and jagged tensors call flash attention, which only CUDA has."""
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    library.impl("_flash_attention_forward", packed.forward, "XLA")
    library.impl("_flash_attention_backward", packed.backward, "XLA")
    wrap_after_import("torch.nested._internal.sdpa", "_select_sdp_backend", _choose_backend)
