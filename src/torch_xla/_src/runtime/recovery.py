"""After a failed op, removes the training state that it has lost. In eager, the program would not have made that."""

import contextlib
import gc

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from torch_xla import _XLAC
from torch_xla._src.runtime import step


def _is_lost(value: object) -> bool:
    return isinstance(value, Tensor) and _XLAC.is_lost(value)


def _drop_lost(states: dict[object, object]) -> None:
    for key, state in list(states.items()):
        if any(map(_is_lost, pytree.tree_leaves(state))):
            del states[key]


def drop_lost_state() -> None:
    """Nothing lists a program's parameters and optimizers, and failures are rare, so this searches all objects."""
    step.drop_closures()
    with torch._C.DisableTorchFunction():
        for each in gc.get_objects():
            kind = type(each)  # `isinstance` would wake lazy proxies.
            if issubclass(kind, Tensor):
                with contextlib.suppress(RuntimeError):  # `is_leaf` raises for a chunk whose base has been written.
                    if each.is_xla and each.is_leaf and _is_lost(each.grad):
                        each.grad = None
            elif issubclass(kind, torch.optim.Optimizer):
                _drop_lost(vars(each).get("state", {}))
            elif issubclass(kind, torch.amp.GradScaler):
                _drop_lost(vars(each).get("_per_optimizer_states", {}))
                if _is_lost(vars(each).get("_scale")):
                    each._scale = each._growth_tracker = None
