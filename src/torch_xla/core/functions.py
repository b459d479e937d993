"""Differentiable collectives. Each replica's gradient is that of the sum of all the replicas' losses."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_xla import _replicas, _world
from torch_xla._step import outside_dynamo

Groups = Sequence[Sequence[int]] | None

_REDUCTIONS = ("sum", "mul", "and", "or", "min", "max")


def own_group(caller: str, groups: Groups) -> list[int]:
    """Return the one of `groups` that has this replica, by default all replicas."""
    everyone = list(range(_world.replicas()))
    members = [int(replica) for group in groups or () for replica in group]
    if len(set(members)) < len(members) or not set(members) <= set(everyone):
        known = "the only replica is 0" if everyone == [0] else f"expected each of the replicas {everyone} at most once"
        raise ValueError(f"{caller}(): {known}, got {members}")
    for group in groups if members else [everyone]:  # type: ignore[union-attr]
        if _world.replica() in group:
            return [int(replica) for replica in group]
    raise ValueError(f"{caller}(): expected a group with this replica, {_world.replica()}, got {groups}")


def check_reduction(caller: str, reduce_type: str) -> None:
    """Raise unless `reduce_type` is one of the `REDUCE_*` names."""
    if reduce_type not in _REDUCTIONS:
        raise ValueError(f"{caller}(): expected one of {', '.join(_REDUCTIONS)}, got {reduce_type!r}")


def scaled(tensor: Tensor, scale: float) -> Tensor:
    """Multiply, and keep the dtype."""
    return tensor if scale == 1 else (tensor * scale).to(tensor.dtype)


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, reduction: str, group: list[int]) -> Tensor:
        result = _replicas.all_reduce(value, reduction, group)
        ctx.reduction, ctx.group = reduction, group
        if reduction != "sum":
            ctx.save_for_backward(value)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        total = _AllReduce.apply(grad, "sum", ctx.group)  # type: ignore[no-untyped-call]
        if ctx.reduction == "sum":
            return total, None, None
        with torch.enable_grad():
            values = _replicas.all_gather(ctx.saved_tensors[0], ctx.group).requires_grad_()
            result = {"mul": torch.prod, "min": torch.amin, "max": torch.amax}[ctx.reduction](values, 0)  # type: ignore[operator]
        return torch.autograd.grad(result, values, total)[0][ctx.group.index(_world.replica())], None, None


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, group: list[int]) -> Tensor:
        ctx.group = group
        return _replicas.all_gather(value, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _replicas.reduce_scatter(grad, "sum", ctx.group), None


@outside_dynamo
def all_reduce(reduce_type: str, value: Tensor, scale: float = 1.0, groups: Groups = None) -> Tensor:
    """Combine the replicas' values, and multiply by `scale`."""
    check_reduction("all_reduce", reduce_type)
    return scaled(_AllReduce.apply(value, reduce_type, own_group("all_reduce", groups)), scale)  # type: ignore[no-untyped-call]


@outside_dynamo
def all_gather(value: Tensor, dim: int = 0, groups: Groups = None) -> Tensor:
    """Concatenate the replicas' values along `dim`."""
    value = torch.atleast_1d(value)
    value.size(dim)  # Raises before the others start to wait.
    dim %= value.dim()
    stacked: Tensor = _AllGather.apply(value, own_group("all_gather", groups))  # type: ignore[no-untyped-call]
    return stacked.movedim(0, dim).flatten(dim, dim + 1)
