"""Kernels for the ops that PyTorch defines for `fully_shard` and DTensor. Its own would each end the graph."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from torch_xla._src.cluster import replica_ops


def _all_gather_copy_in(inputs: list[Tensor], output: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    """The input need not be a part of the output, which the all-gather replaces as a whole."""
    return torch.cat([each.reshape(-1) for each in inputs]).to(output.dtype), output


def _split_with_sizes_copy(whole: Tensor, sizes: Sequence[int], dim: int = 0, *, out: list[Tensor]) -> None:
    """Without the barrier XLA would read a bias in the whole, as late as the backward pass, and so keep all of it."""
    parts = torch.ops.lazuli.optimization_barrier(torch.split(whole, list(sizes), dim))
    for destination, part in zip(out, parts, strict=True):
        destination.copy_(part)


def _chunk_cat(tensors: list[Tensor], dim: int, num_chunks: int, *, out: Tensor) -> None:
    def chunks(tensor: Tensor) -> Tensor:
        if missing := -tensor.size(dim) % num_chunks:
            tensor = F.pad(tensor, (0, 0) * (tensor.dim() - 1 - dim) + (0, missing))
        return tensor.reshape(*tensor.shape[:dim], num_chunks, -1).to(out.dtype)

    out.copy_(torch.cat([chunks(each) for each in tensors], -1))


def _shard_dim_alltoall(tensor: Tensor, gather_dim: int, shard_dim: int, group: Any) -> Tensor:
    ranks = dist.get_process_group_ranks(
        dist.distributed_c10d._resolve_process_group(group) if isinstance(group, str) else group  # type: ignore[arg-type]
    )
    rows = torch.stack(tensor.chunk(len(ranks), shard_dim))
    return torch.cat(replica_ops.all_to_all(rows, ranks).unbind(), gather_dim).contiguous()


def serve_fsdp() -> None:
    """Register the kernels for FSDP2's copies."""
    for kernel in (_all_gather_copy_in, _split_with_sizes_copy, _chunk_cat):
        torch.library.impl(f"fsdp::{kernel.__name__[1:]}", "XLA", kernel)


def serve_dtensor() -> None:
    """Register the kernel that shards a tensor along another dimension."""
    torch.library.impl("_dtensor::shard_dim_alltoall", "XLA", _shard_dim_alltoall)
