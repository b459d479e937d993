"""Sharding annotations on tensors. XLA propagates them to the rest of the program."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_xla import _XLAC
from torch_xla._src.runtime import world
from torch_xla._src.runtime.step import optimization_barrier_
from torch_xla._src.spmd import optimizer_sharding
from torch_xla._src.spmd.mesh import Mesh, PartitionSpec, axes_of, mesh_or_global, sharding_for
from torch_xla._src.spmd.sharded_tensor import XLAShardedTensor
from torch_xla._src.util import ModuleT, outside_dynamo


def check_on_device(caller: str, t: object) -> None:
    """Raise unless `t` is an xla tensor."""
    if not isinstance(t, Tensor):
        raise TypeError(f"{caller} expected a tensor, but got {type(t).__name__}")
    if t.device.type != "xla":
        raise ValueError(f"{caller} expected a tensor on the xla device, but got one on {t.device}")


@outside_dynamo
def mark_sharding(t: Tensor, mesh: Mesh, partition_spec: PartitionSpec) -> XLAShardedTensor:
    """Shard `t` in place. The spec has an entry for each dimension: an axis of the mesh, a tuple of axes, or None.

    In-place updates keep the sharding. A parameter's gradient and optimizer state take it too.
    """
    check_on_device("mark_sharding", t)
    mesh = mesh_or_global("mark_sharding", mesh)
    _XLAC.mark_sharding(t, sharding_for("mark_sharding", mesh, partition_spec, t.shape))
    optimizer_sharding.shard_gradient_of(t)
    return XLAShardedTensor.of(t, mesh, partition_spec, t.global_tensor if isinstance(t, XLAShardedTensor) else t)


@outside_dynamo
def clear_sharding(t: Tensor) -> Tensor:
    """Make `t` replicated on each device again, in place."""
    check_on_device("clear_sharding", t)
    if _XLAC._get_xla_sharding_spec(t):
        _XLAC.mark_sharding(t, _XLAC.Sharding.unmarked())
    return t.global_tensor if isinstance(t, XLAShardedTensor) else t


class _WithGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, t: Tensor, sharding: _XLAC.Sharding) -> Tensor:
        ctx.sharding = sharding
        _XLAC.mark_sharding(t, sharding)
        return _XLAC.resharded(t, _XLAC.Resharding.constrain, sharding)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _WithGradients.apply(grad.clone(), ctx.sharding), None  # type: ignore[no-untyped-call]


@outside_dynamo
def mark_sharding_with_gradients(t: Tensor, mesh: Mesh, partition_spec: PartitionSpec) -> Tensor:
    """Shard `t`, and return a copy whose gradient is sharded alike."""
    check_on_device("mark_sharding_with_gradients", t)
    marked: Tensor = _WithGradients.apply(  # type: ignore[no-untyped-call]
        t, sharding_for("mark_sharding_with_gradients", mesh, partition_spec, t.shape)
    )
    return marked


class MarkShardingFunction:
    """`MarkShardingFunction.apply` is `mark_sharding_with_gradients`."""

    apply = staticmethod(mark_sharding_with_gradients)


@dataclass
class ShardingSpec:
    """How a loader shards tensors. It applies to those with as many dimensions as `partition_spec` has entries.

    With `minibatch`, each process supplies only its own rows of the batch; otherwise each supplies all of it.
    """

    mesh: Mesh
    partition_spec: PartitionSpec
    minibatch: bool = False

    def __post_init__(self) -> None:
        self.mesh = mesh_or_global("ShardingSpec", self.mesh)
        axes_of("ShardingSpec", self.mesh, self.partition_spec)

    def can_apply(self, t: Tensor) -> bool:
        """Return whether `t` has the spec's number of dimensions."""
        return t.dim() == len(self.partition_spec)

    def apply(self, t: Tensor) -> None:
        """Shard `t` in place."""
        mark_sharding(t, self.mesh, self.partition_spec)

    def upload(self, t: Tensor) -> Tensor:
        """Return `t` on the xla device, sharded if the spec applies."""
        if self.minibatch and self.can_apply(t) and t.dim() > 0 and world.process_count() > 1:
            return self._from_own_rows(t.detach().cpu())
        uploaded = t.to("xla")
        if self.can_apply(t):
            self.apply(uploaded)
        return uploaded

    def _from_own_rows(self, rows: Tensor) -> Tensor:
        shape = (len(rows) * world.process_count(), *rows.shape[1:])
        sharding = sharding_for("ShardingSpec", self.mesh, self.partition_spec, shape)
        every_tile = sharding.tiles(shape)
        tiles = [every_tile[device] for device in _XLAC.local_devices()]
        firsts = sorted({starts[0] for starts, _ in tiles})
        height = tiles[0][1][0]
        if shape[0] % sharding.ways(0) or len(firsts) * height != len(rows):
            raise ValueError(
                f"ShardingSpec(minibatch=True) expected a spec that gives each process its own {len(rows)} rows, "
                f"in equal parts, but got {self.partition_spec} on {self.mesh}"
            )
        shards = []
        for (first, *starts), sizes in tiles:
            corner = (firsts.index(first) * height, *starts)
            shards.append(rows[tuple(slice(start, start + size) for start, size in zip(corner, sizes, strict=True))])
        return _XLAC.from_shards(shards, shape, sharding)


def _fence_backward(module: torch.nn.Module, args: tuple[object, ...]) -> None:
    def fence(grad: Tensor) -> Tensor:
        grad = grad.clone()
        optimization_barrier_([grad, *(p.grad for p in module.parameters() if p.grad is not None)])
        return grad

    # Leaves are skipped: one would keep the hook, and gain another at each step.
    if inputs := [arg for arg in args if isinstance(arg, Tensor) and arg.grad_fn is not None]:
        inputs[0].register_hook(fence)


def apply_backward_optimization_barrier(m: ModuleT) -> ModuleT:
    """Make XLA finish the gradients of the module's parameters before the backward pass of earlier layers."""
    m.register_forward_pre_hook(_fence_backward)
    return m
