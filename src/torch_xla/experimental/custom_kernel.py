"""Attention under the name and conventions of PyTorch/XLA's TPU kernel."""

import torch

from torch_xla._src.composites.xla_ops import XLA_LIB as XLA_LIB
from torch_xla._src.spmd.marking import mark_sharding_with_gradients
from torch_xla._src.spmd.mesh import Mesh, PartitionSpec, mesh_or_global


def flash_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    causal: bool = False,
    q_segment_ids: torch.Tensor | None = None,
    kv_segment_ids: torch.Tensor | None = None,
    sm_scale: float = 1.0,
    *,
    ab: torch.Tensor | None = None,
    partition_spec: PartitionSpec | None = None,
    mesh: Mesh | None = None,
) -> torch.Tensor:
    """Return `softmax((q @ k.mT + ab) * sm_scale) @ v` for `[batch, heads, length, width]` operands.

    The scores are not scaled by default. A query sees only the keys with its segment id; ids are `[batch, length]`.
    `partition_spec` shards `q`, `k` and `v` on `mesh`, by default the global one.
    """
    if partition_spec is not None:
        mesh = mesh_or_global("flash_attention", mesh)
        q, k, v = (mark_sharding_with_gradients(each.clone(), mesh, partition_spec) for each in (q, k, v))
    if (q_segment_ids is None) != (kv_segment_ids is None):
        raise ValueError("flash_attention(): expected both q_segment_ids and kv_segment_ids, or neither")
    mask = None if ab is None else (ab * sm_scale).to(q.dtype)
    if q_segment_ids is not None and kv_segment_ids is not None:
        mask = _restrict(mask, q_segment_ids[:, None, :, None] == kv_segment_ids[:, None, None, :])
    if causal and mask is not None:  # PyTorch takes either a mask or the flag.
        mask = _restrict(mask, torch.ones(q.size(-2), k.size(-2), dtype=torch.bool, device=q.device).tril())
    is_causal = causal and mask is None
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, scale=sm_scale)


def _restrict(mask: torch.Tensor | None, visible: torch.Tensor) -> torch.Tensor:
    if mask is None:
        return visible
    return mask & visible if mask.dtype == torch.bool else mask.where(visible, -torch.inf)
