"""Collectives over the one replica. Libraries call them whatever the world's size; `xla_model` exports them."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

import torch_xla
from torch_xla._nested import to_cpu

REDUCE_SUM = "sum"
REDUCE_MUL = "mul"
REDUCE_AND = "and"
REDUCE_OR = "or"
REDUCE_MIN = "min"
REDUCE_MAX = "max"
_REDUCTIONS = (REDUCE_SUM, REDUCE_MUL, REDUCE_AND, REDUCE_OR, REDUCE_MIN, REDUCE_MAX)

_Groups = Sequence[Sequence[int]] | None
_T = TypeVar("_T")
_R = TypeVar("_R")


def all_reduce(
    reduce_type: str,
    inputs: torch.Tensor | Sequence[torch.Tensor],
    scale: float = 1.0,
    groups: _Groups = None,
    pin_layout: bool = True,
) -> torch.Tensor | Sequence[torch.Tensor]:
    """Reduce over the replicas and multiply by `scale`. A tensor gives a new tensor; a list is changed in place."""
    if reduce_type not in _REDUCTIONS:
        raise ValueError(f"all_reduce(): expected one of {', '.join(_REDUCTIONS)}, got {reduce_type!r}")
    _check_replicas("all_reduce", groups)
    if isinstance(inputs, torch.Tensor):
        return inputs.clone() if scale == 1 else (inputs * scale).to(inputs.dtype)
    if scale != 1:
        with torch.no_grad():
            for tensor in inputs:
                tensor.copy_(tensor * scale)
    return inputs


def all_gather(
    value: torch.Tensor | Sequence[torch.Tensor],
    dim: int = 0,
    groups: _Groups = None,
    output: torch.Tensor | Sequence[torch.Tensor] | None = None,
    pin_layout: bool = True,
    channel_id: int | None = None,
    use_global_device_ids: bool | None = None,
) -> torch.Tensor | list[torch.Tensor]:
    """Concatenate the replicas' values along `dim`, into `output` if it is given."""
    _check_replicas("all_gather", groups)
    values = [value] if isinstance(value, torch.Tensor) else value
    results = [torch.cat([torch.atleast_1d(tensor)], dim) for tensor in values]
    if output is not None:
        outputs = [output] if isinstance(output, torch.Tensor) else output
        results = [out.copy_(result) for out, result in zip(outputs, results, strict=True)]
    return results[0] if isinstance(value, torch.Tensor) else results


def collective_broadcast(
    tensors: Sequence[torch.Tensor], root_ordinal: int = 0, groups: _Groups = None, pin_layout: bool = True
) -> None:
    """Give `tensors`, in place, the values that they have on replica `root_ordinal`."""
    _check_replicas("collective_broadcast", [[root_ordinal], *(groups or ())])


def broadcast_master_param(model: torch.nn.Module) -> None:
    """Give every replica the first one's parameters, and sync."""
    torch_xla.sync()


def reduce_gradients(optimizer: torch.optim.Optimizer, groups: _Groups = None, pin_layout: bool = True) -> None:
    """Average the optimizer's gradients over the replicas."""
    _check_replicas("reduce_gradients", groups)


def rendezvous(tag: str, payload: bytes = b"", replicas: Sequence[int] = ()) -> list[bytes]:
    """Sync, wait for all replicas to arrive, and return their payloads."""
    _check_replicas("rendezvous", [replicas])
    torch_xla.sync()
    return [payload]


def mesh_reduce(tag: str, data: _T, reduce_fn: Callable[[list[_T]], _R]) -> _R:
    """Apply `reduce_fn` to the list of the replicas' `data`, with its tensors on the CPU."""
    return reduce_fn([to_cpu(data)])


def _check_replicas(caller: str, groups: _Groups) -> None:
    for group in groups or ():
        if any(replica != 0 for replica in group):
            raise ValueError(f"{caller}(): the only replica is 0, got {list(group)}")
