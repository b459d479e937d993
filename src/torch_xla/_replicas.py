"""Collectives on xla tensors, among the ranks of a group that includes this one. Each is an op of the graph."""

import collections
import functools
import sys
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_xla import _XLAC, _store, _world

Group = Sequence[int]

_BITWISE = {"and": torch.bitwise_and, "or": torch.bitwise_or, "xor": torch.bitwise_xor}
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SMALL = 1 << 16  # Elements below which a message costs more than copying them into a shared one.
_connected: set[tuple[int, ...]] = set()


def _record(name: str, tensor: Tensor, group: Group, option: str | list[int] | None = None) -> Tensor:
    # XLA connects a group at its first collective, and gives up for good if a member is 30 seconds late.
    if tuple(group) not in _connected:
        one = torch.ones((), device="cpu").to("xla")
        _XLAC.launch_collectives("a group's first collective")
        _store.meet(group, "at a group's first collective")
        _XLAC.collective("all_reduce", one, group, _world.size(), "sum").item()
        _connected.add(tuple(group))
    return _XLAC.collective(name, tensor.detach().to("xla"), group, _world.size(), option).to(tensor.device)


def all_gather(tensor: Tensor, group: Group) -> Tensor:
    """Return the ranks' tensors, stacked."""
    return _record("all_gather", tensor, group) if len(group) > 1 else tensor.detach()[None].clone()


def all_reduce(tensor: Tensor, reduction: str, group: Group) -> Tensor:
    """Return the ranks' tensors, combined by "sum", "mul", "min", "max", "and", "or" or "xor"."""
    if len(group) == 1:
        return tensor.detach().clone()
    if reduction not in _BITWISE:
        return _record("all_reduce", tensor, group, reduction)
    return functools.reduce(_BITWISE[reduction], all_gather(tensor, group).unbind())


def all_reduce_many(tensors: Sequence[Tensor], reduction: str, group: Group) -> list[Tensor]:
    """Reduce each tensor. The small ones of each dtype travel together."""
    results = list(tensors)
    bundles = collections.defaultdict(list)
    for i, tensor in enumerate(tensors):
        if tensor.numel() < _SMALL:
            bundles[tensor.dtype, tensor.device].append(i)
        else:
            results[i] = all_reduce(tensor, reduction, group)
    for members in bundles.values():
        flat = all_reduce(torch.cat([tensors[i].detach().reshape(-1) for i in members]), reduction, group)
        for i, part in zip(members, flat.split([tensors[i].numel() for i in members]), strict=True):
            results[i] = part.view(tensors[i].shape)
    return results


def reduce_scatter(rows: Tensor, reduction: str, group: Group) -> Tensor:
    """Return this rank's row of the combined tensors, which have a row for each rank."""
    if len(group) == 1 or reduction in _BITWISE:
        return all_reduce(rows, reduction, group)[group.index(_world.replica())]
    return _record("reduce_scatter", rows, group, reduction)


def all_to_all(rows: Tensor, group: Group) -> Tensor:
    """Send a row to each rank, and return the rows that arrive."""
    return _record("all_to_all", rows, group) if len(group) > 1 else rows.detach().clone()


def permute(tensor: Tensor, pairs: Sequence[Sequence[int]]) -> Tensor:
    """Send the tensor from the first rank of each pair to the second. A rank that gets none returns zeros."""
    if not pairs or _world.replicas() == 1:
        return tensor.detach().clone() if pairs else torch.zeros_like(tensor)
    return _record("collective_permute", tensor, range(_world.size()), [rank for pair in pairs for rank in pair])


def broadcast(tensors: Sequence[Tensor], root: int, group: Group) -> None:
    """Give the tensors, in place, the bits that they have on the root."""
    if len(group) == 1:
        return
    # A sum of integers keeps what one of floats would lose: negative zeros and denormals.
    reals = [torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach() for tensor in tensors]
    bits = [real.view(_INTEGERS[real.itemsize]) if real.is_floating_point() else real for real in reals]
    is_root = root == _world.replica()
    sent = all_reduce_many(bits if is_root else [torch.zeros_like(each) for each in bits], "sum", group)
    for real, each in zip(reals, sent, strict=True) if not is_root else ():
        real.data.copy_(each.view(real.dtype))


def finish() -> None:
    """Run the collectives that other processes may be waiting for, unless this one is ending on an exception."""
    if not hasattr(sys, "last_value"):
        _XLAC.launch_collectives("the end of the process")
    _XLAC.wait()
