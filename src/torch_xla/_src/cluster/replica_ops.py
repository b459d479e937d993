"""Collectives on xla tensors, among the ranks of a group that includes this one. Each is an op of the graph."""

import collections
import functools
import sys
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_xla import _XLAC
from torch_xla._src.runtime import world

Group = Sequence[int]
Groups = Sequence[Sequence[int]] | None

_REDUCTIONS = ("sum", "mul", "and", "or", "min", "max")
_BITWISE = {"and": torch.bitwise_and, "or": torch.bitwise_or, "xor": torch.bitwise_xor}
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SMALL = 1 << 16  # Tensors with fewer elements are cheaper to concatenate than to send one by one.


def own_group(caller: str, groups: Groups) -> list[int]:
    """Return the group that contains this replica; without `groups`, all replicas."""
    everyone = list(range(world.world_size()))
    members = [int(replica) for group in groups or () for replica in group]
    if len(set(members)) < len(members) or not set(members) <= set(everyone):
        known = "the only replica is 0" if everyone == [0] else f"expected each of the replicas {everyone} at most once"
        raise ValueError(f"{caller}(): {known}, got {members}")
    for group in groups if members else [everyone]:  # type: ignore[union-attr]
        if world.global_ordinal() in group:
            return [int(replica) for replica in group]
    raise ValueError(f"{caller}(): expected a group with this replica, {world.global_ordinal()}, got {groups}")


def check_reduction(caller: str, reduce_type: str) -> None:
    """Raise unless `reduce_type` is one of the `REDUCE_*` names."""
    if reduce_type not in _REDUCTIONS:
        raise ValueError(f"{caller}(): expected one of {', '.join(_REDUCTIONS)}, got {reduce_type!r}")


def scaled(tensor: Tensor, scale: float) -> Tensor:
    """Multiply, and keep the dtype."""
    return tensor if scale == 1 else (tensor * scale).to(tensor.dtype)


def _record(name: str, tensor: Tensor, group: Group, option: str | list[int] | None = None) -> Tensor:
    return _XLAC.collective(name, tensor.detach().to("xla"), group, world.process_count(), option).to(tensor.device)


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
    """Reduce each tensor. The small ones of each dtype are concatenated, and share one collective."""
    results = list(tensors)
    buckets = collections.defaultdict(list)
    for i, tensor in enumerate(tensors):
        if tensor.numel() < _SMALL:
            buckets[tensor.dtype, tensor.device].append(i)
        else:
            results[i] = all_reduce(tensor, reduction, group)
    for members in buckets.values():
        flat = all_reduce(torch.cat([tensors[i].detach().reshape(-1) for i in members]), reduction, group)
        for i, part in zip(members, flat.split([tensors[i].numel() for i in members]), strict=True):
            results[i] = part.view(tensors[i].shape)
    return results


def reduce_scatter(rows: Tensor, reduction: str, group: Group) -> Tensor:
    """Return this rank's row of the combined tensors, which have a row for each rank."""
    if len(group) == 1 or reduction in _BITWISE:
        return all_reduce(rows, reduction, group)[group.index(world.global_ordinal())]
    return _record("reduce_scatter", rows, group, reduction)


def all_to_all(rows: Tensor, group: Group) -> Tensor:
    """Send a row to each rank, and return the rows that arrive."""
    return _record("all_to_all", rows, group) if len(group) > 1 else rows.detach().clone()


def permute(tensor: Tensor, pairs: Sequence[Sequence[int]]) -> Tensor:
    """Send the tensor from the first rank of each pair to the second. A rank that gets none returns zeros."""
    if not pairs or world.world_size() == 1:
        return tensor.detach().clone() if pairs else torch.zeros_like(tensor)
    flat_pairs = [rank for pair in pairs for rank in pair]
    return _record("collective_permute", tensor, range(world.process_count()), flat_pairs)


def broadcast(tensors: Sequence[Tensor], root: int, group: Group) -> None:
    """Overwrite the tensors with the root's, bit for bit."""
    if len(group) == 1:
        return
    # The bits are summed as integers, since a float sum would lose negative zeros and denormals.
    reals = [torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach() for tensor in tensors]
    bits = [real.view(_INTEGERS[real.itemsize]) if real.is_floating_point() else real for real in reals]
    is_root = root == world.global_ordinal()
    sent = all_reduce_many(bits if is_root else [torch.zeros_like(each) for each in bits], "sum", group)
    for real, each in zip(reals, sent, strict=True) if not is_root else ():
        real.data.copy_(each.view(real.dtype))


def finish() -> None:
    """Run the collectives that other processes may be waiting for, unless this one is exiting with an exception."""
    if not hasattr(sys, "last_value"):
        _XLAC.launch_collectives("the end of the process")
    _XLAC.wait()
