"""PyTorch's ways to divide a workload among processes."""

import collections
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

PARALLELISMS = ("ddp", "fully_shard", "tensor")
SHARDED = ("gpt2", "llama")  # The workloads that the last two know.

_COLUMNS = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "mlp.c_fc")
_ROWS = ("o_proj", "down_proj", "mlp.c_proj")


def _as_linear(layer: Any) -> nn.Linear:
    """PyTorch cannot split GPT-2's `Conv1D`, whose weight is transposed."""
    linear = nn.Linear(*layer.weight.shape, device=layer.weight.device)
    linear.load_state_dict({"weight": layer.weight.T, "bias": layer.bias})
    return linear


def _split_layers(model: nn.Module, mesh: Any) -> None:
    """GPT-2's attention stays whole, since one weight holds its queries, keys and values."""
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    for name, layer in list(model.named_modules()):
        if name.endswith(_COLUMNS + _ROWS):
            if not isinstance(layer, nn.Linear):
                model.set_submodule(name, layer := _as_linear(layer))
            parallelize_module(layer, mesh, ColwiseParallel() if name.endswith(_COLUMNS) else RowwiseParallel())


def divide(model: Any, batch: dict[str, torch.Tensor], parallelism: str, device: str) -> tuple[nn.Module, Any]:
    """Return this process's model and batch."""
    size = dist.get_world_size()
    own = {key: value.tensor_split(size)[dist.get_rank()] for key, value in batch.items()}
    if parallelism == "ddp":
        return nn.parallel.DistributedDataParallel(model), own
    from torch.distributed.fsdp import fully_shard  # Slow to import.

    mesh = dist.init_device_mesh(device, (size,))
    if parallelism == "tensor":
        _split_layers(model, mesh)
        return model, batch
    for module in model.modules():
        if type(module).__name__ in model._no_split_modules:
            fully_shard(module, mesh=mesh)
    return fully_shard(model, mesh=mesh), own


def by_class(parameters: Iterable[nn.Parameter]) -> list[dict[str, Any]]:
    """Return an optimizer's groups. One op cannot take both DTensors and plain tensors."""
    groups = collections.defaultdict(list)
    for parameter in parameters:
        groups[type(parameter)].append(parameter)
    return [{"params": each} for each in groups.values()]
