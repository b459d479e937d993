"""`SyncBatchNorm` for xla tensors. PyTorch's has kernels only for its own devices, and reads the counts on the host."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torch_xla._src.cluster import differentiable
from torch_xla._src.runtime import world


def forward(original: Callable[..., Tensor], module: Any, input: Tensor) -> Tensor:
    """Normalize by the statistics of all the group's batches, whose sizes may differ."""
    if not (input.device.type == "xla" and module.training and dist.is_initialized()):
        return original(module, input)
    module._check_input_dim(input)
    module._check_non_zero_input_channels(input)
    ranks = [0] if world.is_spmd() else dist.get_process_group_ranks(module.process_group or dist.group.WORLD)
    x = input.to(torch.promote_types(input.dtype, torch.float32)).transpose(1, -1)
    rows = x.flatten(0, -2)
    own = torch.var_mean(rows, 0, correction=0) if len(rows) else (rows.sum(0),) * 2
    gathered = differentiable.all_gather(
        torch.stack([*own, torch.full_like(own[0], len(rows))])[None], 0, [ranks], local=False
    )
    variances, means, counts = gathered.unbind(1)
    total = counts.sum(0).detach()
    shares = counts.detach() / total
    mean = (means * shares).sum(0)
    variance = ((variances + (means - mean).square()) * shares).sum(0)
    if module.track_running_stats:
        with torch.no_grad():
            module.num_batches_tracked += 1
            rate = 1 / module.num_batches_tracked if module.momentum is None else module.momentum
            for running, seen in ((module.running_mean, mean), (module.running_var, variance * total / (total - 1))):
                running += (seen - running) * rate
    y = (x - mean) * torch.rsqrt(variance + module.eps)
    y = y if module.weight is None else y * module.weight
    y = y if module.bias is None else y + module.bias
    return y.transpose(1, -1).to(input.dtype)
