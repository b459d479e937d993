"""ZeRO-1: each replica keeps the optimizer's state for one part of each parameter."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from torch_xla._src.cluster import collectives
from torch_xla._src.cluster.replica_ops import Groups, own_group
from torch_xla._src.runtime import world


class ZeroRedundancyOptimizer(Optimizer):
    """`step` averages the gradients over the replicas, clips them to `max_norm`, and runs `optimizer_class` on this
    replica's parts, in `optimizer_dtype`. Each replica saves and loads its own state dict.

    `grad_norm_groups` are replicas that hold other parameters of the model. With `lazy_init`, call `init_zero` once the
    parameters are on the device. Layouts, buckets and `use_grad_acc_hook` have no effect. Master weights are always
    saved.
    """

    def __init__(
        self,
        params: ParamsT,
        optimizer_class: type[Optimizer],
        optimizer_dtype: torch.dtype | None = None,
        grad_clipping: bool = True,
        max_norm: float | None = None,
        pin_layout: bool = True,
        sharding_groups: Groups = None,
        grad_norm_groups: Groups = None,
        lazy_init: bool = False,
        bucket_cap_mb_all_gather: int = 0,
        bucket_cap_mb_reduce_scatter: int = 0,
        use_grad_acc_hook: bool = False,
        save_master_weights: bool = False,
        higher_cc_precision: bool = False,
        **defaults: Any,
    ) -> None:
        super().__init__(params, defaults)
        self.optimizer_class, self.optimizer_dtype = optimizer_class, optimizer_dtype or torch.float32
        self.grad_clipping, self.max_norm = grad_clipping, 1.0 if max_norm is None else max_norm
        self.sharding_groups, self._grad_norm_groups = sharding_groups, grad_norm_groups
        self.higher_cc_precision = higher_cc_precision
        self.grad_norm: Tensor | None = None
        self.inited = False
        if not lazy_init:
            self.init_zero()

    def init_zero(self) -> None:
        """Make this replica's parts, and `base_optimizer` for them."""
        group = own_group("ZeroRedundancyOptimizer", self.sharding_groups)
        self.local_rank, self.local_world_size = group.index(world.global_ordinal()), len(group)

        def part(parameter: Tensor) -> Tensor:
            return self._rows(parameter.detach())[self.local_rank].to(self.optimizer_dtype, copy=True)

        groups = [each | {"params": list(map(part, each["params"]))} for each in self.param_groups]
        self.base_optimizer = self.optimizer_class(groups, **self.defaults)
        for ours, theirs in zip(self.param_groups, self.base_optimizer.param_groups, strict=True):
            ours.update(theirs | ours)  # A scheduler may need the class's defaults.
        self.inited = True

    def _rows(self, tensor: Tensor) -> Tensor:
        padded = torch.nn.functional.pad(tensor.flatten(), (0, -tensor.numel() % self.local_world_size))
        return padded.view(self.local_world_size, len(padded) // self.local_world_size)

    def _pairs(self) -> Iterator[tuple[Tensor, Tensor]]:
        for ours, theirs in zip(self.param_groups, self.base_optimizer.param_groups, strict=True):
            theirs.update(ours | {"params": theirs["params"]})
            yield from zip(ours["params"], theirs["params"], strict=True)

    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        """Update the parameters on all replicas, and return what `closure` does."""
        if not self.inited:
            raise RuntimeError("ZeroRedundancyOptimizer expected a call of init_zero() before step()")
        with torch.enable_grad():
            loss = closure and closure()
        count, groups = self.local_world_size, self.sharding_groups
        pairs = [(parameter, part) for parameter, part in self._pairs() if parameter.grad is not None]
        with torch.no_grad():
            grads: list[Any] = []
            for parameter, part in pairs:
                rows = self._rows(parameter.grad).to(part.dtype if self.higher_cc_precision else parameter.dtype)  # type: ignore[arg-type]
                mean: Any = collectives.reduce_scatter("sum", rows, 1 / count, 0, count, groups)
                grads.append(mean[0].to(part.dtype))
                part.grad = grads[-1]
            if self.grad_clipping and grads:
                self._clip(grads)
            self.base_optimizer.step(**kwargs)
            self.base_optimizer.zero_grad()
            for parameter, part in pairs:
                whole: Any = collectives.all_gather(part.to(parameter.dtype), groups=groups)
                parameter.copy_(whole[: parameter.numel()].view(parameter.shape))
        return loss

    def _clip(self, grads: list[Tensor]) -> None:
        total = torch.stack([grad.float().square().sum() for grad in grads]).sum()
        for groups in [self.sharding_groups] + [self._grad_norm_groups] * (self._grad_norm_groups is not None):
            collectives.all_reduce("sum", [total], groups=groups)
        self.grad_norm = total.sqrt()
        torch._foreach_mul_(grads, (self.max_norm / (self.grad_norm + 1e-6)).clamp(max=1))

    def state_dict(self) -> dict[str, Any]:
        """Return the usual entries, and this replica's `base_state` and `sharded_master_weights`."""
        parts = dict(enumerate(part for _, part in self._pairs()))
        own = {"base_state": self.base_optimizer.state_dict()["state"], "sharded_master_weights": parts}
        return super().state_dict() | own | {"version": 1, "part": [self.local_rank, self.local_world_size]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore what `state_dict` returned on the same replica."""
        given, expected = (
            [state_dict.get(key) for key in ("version", "part")],
            [1, [self.local_rank, self.local_world_size]],
        )
        if given != expected:
            raise ValueError(f"ZeroRedundancyOptimizer expected the version and the part {expected}, but got {given}")
        super().load_state_dict(state_dict)
        self.base_optimizer.load_state_dict(state_dict | {"state": state_dict["base_state"]})
        for index, (_, part) in enumerate(self._pairs()):
            part.copy_(state_dict["sharded_master_weights"][index])
