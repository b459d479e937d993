"""`SparseAdam` for embeddings on the device, whose gradients are dense."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from torch_xla import _XLAC
from torch_xla._src.patches.import_hooks import wrap

# For each table, whether each row has been looked up since its gradient was dropped or used.
_looked_up = WeakIdKeyDictionary()


def note_rows(table: Tensor, indices: Tensor, padding: int) -> None:
    """Remember the rows of a sparse gradient. `SparseAdam` updates them even where the gradient is zero."""
    if table.grad is None or table not in _looked_up or _XLAC.is_lost(_looked_up[table]):
        _looked_up[table] = torch.zeros(len(table), dtype=torch.bool, device=table.device)
    _looked_up[table].index_fill_(0, indices.flatten().long(), True)
    if padding >= 0:
        _looked_up[table][padding] = False


def _lazy_adam(parameter: Tensor, grad: Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
    if not state:
        state.update(step=0, exp_avg=torch.zeros_like(parameter), exp_avg_sq=torch.zeros_like(parameter))
    state["step"] += 1
    used = grad.ne(0).any(tuple(range(1, grad.dim())), keepdim=True) if grad.dim() > 1 else grad != 0
    if (rows := _looked_up.pop(parameter, None)) is not None and not _XLAC.is_lost(rows):
        used = used | rows[:, None]
    first, second = group["betas"]
    average, square = state["exp_avg"], state["exp_avg_sq"]
    average.lerp_(-grad if group["maximize"] else grad, used * (1 - first))
    square.lerp_(grad * grad, used * (1 - second))
    step_size = group["lr"] * (1 - second ** state["step"]) ** 0.5 / (1 - first ** state["step"])
    parameter.sub_(used * step_size * average / (square.sqrt() + group["eps"]))


def allow_dense_gradients() -> None:
    """SparseAdam refuses a dense gradient. It updates the rows that were looked up, or are not zero."""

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
