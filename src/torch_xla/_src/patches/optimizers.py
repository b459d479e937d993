"""Patches of `torch.optim`."""

import contextlib
import functools
import itertools
import operator
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils import _foreach_utils

from torch_xla import _XLAC
from torch_xla._src.patches.import_hooks import wrap
from torch_xla._src.runtime import compiled_region
from torch_xla._src.runtime.step import sync_if_overdue
from torch_xla._src.spmd import optimizer_sharding

_HYPERPARAMETERS = ("lr", "beta1", "beta2", "weight_decay", "eps", "amsgrad", "maximize")
_SPECIAL_CASES = ("has_complex", "capturable", "differentiable")


def can_fuse(params: list[Tensor], steps: list[Tensor], options: dict[str, Any]) -> bool:
    """Return whether Adam's default step on these parameters is recorded as the fused op."""
    # Only float32: in lower precision the fused and the default form round differently.
    return (
        not torch.compiler.is_compiling()
        and set(map(operator.attrgetter("is_xla", "dtype"), params)) == {(True, torch.float32)}
        and all(map(operator.attrgetter("is_cpu"), steps))
        and not any(options[name] for name in _SPECIAL_CASES)
        and not any(isinstance(value, Tensor) for value in options.values())
    )


def _with_fused_path(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def step(*lists: list[Tensor], **options: Any) -> None:
        *tensors, steps = lists
        if not can_fuse(tensors[0], steps, options):
            return original(*lists, **options)
        numbers = _XLAC.advance_counts(steps, 1)  # The counts stay on the CPU, as by default.
        on_device = {number: torch.full((), number, dtype=torch.float32, device="xla") for number in set(numbers)}
        fused: Callable[..., None] = torch._fused_adamw_ if options["decoupled_weight_decay"] else torch._fused_adam_
        fused(*tensors, [on_device[number] for number in numbers], **{name: options[name] for name in _HYPERPARAMETERS})
        # Unlike the default form, the fused op does not bump the version counters of what it writes.
        params, _, *state = tensors
        return torch.autograd.graph.increment_version(itertools.chain(params, *state))

    return step


def fuse_adam() -> None:
    """Default Adam and AdamW would record ten ops for each parameter. The fused op is one, and keeps the same state."""
    module = vars(sys.modules["torch.optim.adam"])
    module["_multi_tensor_adam"] = _with_fused_path(module["_multi_tensor_adam"])


def allow_fast_paths() -> None:
    """Optimizers offer their foreach and fused forms only for the devices and tensor classes in these lists."""
    from torch_xla._src.spmd.sharded_tensor import XLAShardedTensor

    def with_xla(original: Callable[[], list[str]]) -> Callable[[], list[str]]:
        return lambda: [*original(), "xla"]

    for module in (vars(_foreach_utils), vars(sys.modules["torch.optim.optimizer"])):  # Each has its own bindings.
        module["_foreach_supported_types"].append(XLAShardedTensor)
        for name in ("_get_foreach_kernels_supported_devices", "_get_fused_kernels_supported_devices"):
            module[name] = with_xla(module[name])


def _after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if not torch.compiler.is_compiling():
        optimizer_sharding.shard_state_of(optimizer)
        if not compiled_region.open_regions:  # A compiled region ends its own step.
            sync_if_overdue(optimizer)


def hook_step() -> None:
    """New optimizer state must be sharded like its parameter, and a loop that never syncs must still end its steps."""
    register_optimizer_step_post_hook(_after_step)


def _lazy_adam(parameter: Tensor, grad: Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
    if not state:
        state.update(step=0, exp_avg=torch.zeros_like(parameter), exp_avg_sq=torch.zeros_like(parameter))
    state["step"] += 1
    used = grad.ne(0).any(tuple(range(1, grad.dim())), keepdim=True) if grad.dim() > 1 else grad != 0
    first, second = group["betas"]
    average, square = state["exp_avg"], state["exp_avg_sq"]
    average.lerp_(-grad if group["maximize"] else grad, used * (1 - first))
    square.lerp_(grad * grad, used * (1 - second))
    step_size = group["lr"] * (1 - second ** state["step"]) ** 0.5 / (1 - first ** state["step"])
    parameter.sub_(used * step_size * average / (square.sqrt() + group["eps"]))


def allow_sparse_adam() -> None:
    """An embedding's gradient is always dense, which SparseAdam refuses. It updates the rows that are not zero."""

    def step(original: Any, self: torch.optim.SparseAdam, closure: Callable[[], object] | None = None) -> object:
        with torch.enable_grad():
            loss = closure and closure()
        with contextlib.ExitStack() as stack, torch.no_grad():
            for group in self.param_groups:
                for parameter in group["params"]:
                    if parameter.is_xla and parameter.grad is not None:
                        _lazy_adam(parameter, parameter.grad, self.state[parameter], group)
                        stack.callback(setattr, parameter, "grad", parameter.grad)
                        parameter.grad = None
            original(self)
        return loss

    wrap(torch.optim.SparseAdam, "step", step)
