"""Copies tensors to the host and preserves aliasing: those that share a storage still do, as `torch.save` needs."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_xla import _XLAC
from torch_xla._src.data.nested import map_tensors, materialize


def alias_groups(data: Any) -> tuple[Any, list[list[Tensor]]]:
    """Return a copy of `data`'s containers, and its tensors, computed and grouped by storage.

    A group has one dtype, because `torch.save` refuses a storage that is viewed with several.
    """
    groups: dict[Hashable, list[Tensor]] = {}

    def add(tensor: Tensor) -> Tensor:
        is_dense = tensor.layout == torch.strided and not tensor.is_nested and tensor.numel() > 0
        key = (tensor.untyped_storage()._cdata, tensor.dtype) if is_dense else id(tensor)
        groups.setdefault(key, []).append(tensor)
        return tensor

    data = map_tensors(add, data)
    materialize(data)
    return data, list(groups.values())


def download_group(group: Sequence[Tensor], *, read_only: bool = False) -> list[Tensor]:
    """Return a group of aliases on the CPU, with one transfer. With `read_only`, they may be the device's memory."""
    if group[0].device.type != "xla":
        return list(group)
    if len({(each.shape, each.stride(), each.storage_offset(), each.is_conj(), each.is_neg()) for each in group}) == 1:
        first = group[0].detach()
        copy = _XLAC.borrow_on_host(first) if read_only and type(first) is Tensor else first.cpu()
        return [copy.detach().requires_grad_(each.requires_grad) for each in group]
    start, stop = min(int(each.storage_offset()) for each in group), max(map(_last_offset, group)) + 1
    memory = _toggle_signs(group[0].detach().as_strided((stop - start,), (1,), start), group[0]).cpu()
    views = {each: memory.as_strided(each.shape, each.stride(), each.storage_offset() - start) for each in group}
    return [_toggle_signs(views[each], each).detach().requires_grad_(each.requires_grad) for each in group]


def download(data: Any, *, read_only: bool = False) -> Any:
    """Copy `data` with its `xla` tensors moved to the CPU."""
    data, groups = alias_groups(data)
    copies: dict[int, Tensor] = {}
    for group in groups:
        copies.update(zip(map(id, group), download_group(group, read_only=read_only), strict=True))
    return map_tensors(lambda tensor: copies[id(tensor)], data)


def _last_offset(tensor: Tensor) -> int:
    steps = ((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return int(tensor.storage_offset()) + sum(steps)


def _toggle_signs(tensor: Tensor, like: Tensor) -> Tensor:
    """Flip the lazy conjugation and negation bits that `like` has set."""
    tensor = tensor.conj() if like.is_conj() else tensor
    return torch._neg_view(tensor) if like.is_neg() else tensor
