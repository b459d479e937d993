"""Patches of `torch.optim`."""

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


def after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """The hook that follows each optimizer's step."""
    if not torch.compiler.is_compiling():
        optimizer_sharding.shard_state_of(optimizer)
        if not compiled_region.open_regions:  # A compiled region ends its own step.
            sync_if_overdue(optimizer)


def hook_step() -> None:
    """New optimizer state must be sharded like its parameter, and a loop that never syncs must still end its steps."""
    register_optimizer_step_post_hook(after_step)
