"""Takes a recorded backward pass through vmap and forward mode, whose tensors it cannot take as they are."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch as functorch
from torch._functorch.pyfunctorch import VmapInterpreter, retrieve_current_functorch_interpreter
from torch.autograd import forward_ad

from torch_xla import _XLAC

Gradients = Sequence[Tensor | None]
Backward = Callable[[Gradients], Gradients]


def _map(function: Callable[[Tensor], Any], grads: Gradients) -> list[Any]:
    return [None if each is None else function(each) for each in grads]


def _row_by_row(backward: Backward, batches: Gradients, size: int) -> Gradients:
    rows = [on_plain_tensors(backward, _map(lambda each: each[i], batches)) for i in range(size)]  # noqa: B023
    return [None if column[0] is None else torch.stack(column) for column in zip(*rows, strict=True)]


def _under_vmap(backward: Backward, grads: Gradients) -> Gradients:
    vmap = retrieve_current_functorch_interpreter()
    if not isinstance(vmap, VmapInterpreter):
        raise NotImplementedError(
            f"a recorded function's backward pass cannot run under torch.func's {vmap.key().name.lower()}, "
            "unless its forward pass has run under that too"
        )
    level, size = vmap.level(), vmap.batch_size()
    with vmap.lower():
        found = _row_by_row(backward, _map(lambda each: functorch._remove_batch_dim(each, level, size, 0), grads), size)
    return _map(lambda each: functorch._add_batch_dim(each, 0, level), found)


def _with_tangents(backward: Backward, duals: Sequence[Any]) -> Gradients:
    """A backward pass is linear in its gradients."""
    primals, tangents = ([None if each is None else each[part] for each in duals] for part in (0, 1))
    pairs = zip(on_plain_tensors(backward, primals), on_plain_tensors(backward, tangents), strict=True)
    return [value if value is None or slope is None else forward_ad.make_dual(value, slope) for value, slope in pairs]


def on_plain_tensors(backward: Backward, grads: Gradients) -> Gradients:
    """Return `backward(grads)`, calling it once for each row of a batch, and once more for tangents."""
    if torch._C._are_functorch_transforms_active():
        return _under_vmap(backward, grads)
    if batches := list(filter(None, _map(_XLAC.legacy_batch_of, grads))):  # As `is_grads_batched` makes them.
        level, size = max(batches)
        found = _row_by_row(backward, _map(lambda each: torch._remove_batch_dim(each, level, size, 0), grads), size)
        return _map(lambda each: torch._add_batch_dim(each, 0, level), found)
    if forward_ad._current_level >= 0:
        duals = _map(forward_ad.unpack_dual, grads)
        if any(each is not None and each.tangent is not None for each in duals):
            return _with_tangents(backward, duals)
    return backward(grads)
