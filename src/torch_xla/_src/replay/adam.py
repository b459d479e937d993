"""Adam and AdamW inside a recording. Their numbers are inputs, which the recording knows by the stand-ins it saw."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from torch_xla import _XLAC
from torch_xla._src.patches import optimizers

SWITCHES = ("amsgrad", "maximize", "foreach", "fused", "capturable", "differentiable", "decoupled_weight_decay")
_FIRST_STAND_IN = 2**23 + 271_828  # No step has such a number of its own, and a float32 step count can hold it.


def has_hooks(optimizer: Optimizer) -> bool:
    """Return whether Python code must run around the optimizer's step."""
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def _numbers_of(group: dict[str, Any]) -> list[Any]:
    return [group["lr"], *group["betas"], group["weight_decay"], group["eps"]]


def can_inline(optimizer: Optimizer) -> bool:
    """Return whether the optimizer's step is one fused op for each group, as `patches/optimizers.py` makes it."""

    def is_fused(group: dict[str, Any]) -> bool:
        counts = [optimizer.state[each]["step"] for each in group["params"] if optimizer.state.get(each)]
        options = group | {"has_complex": False} | dict(enumerate(_numbers_of(group)))
        plain = all(type(each) in (Tensor, torch.nn.Parameter) for each in group["params"])
        default = not group["fused"] and group["foreach"] is not False
        return plain and default and optimizers.can_fuse(group["params"], counts, options)  # type: ignore[arg-type]

    exact = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
    return exact and bool(optimizer.state) and not has_hooks(optimizer) and all(map(is_fused, optimizer.param_groups))


def has_state(optimizer: Optimizer) -> bool:
    """Return whether the next step finds all the state that it needs."""
    stepped = (each for group in optimizer.param_groups for each in group["params"] if each.grad is not None)
    return all(optimizer.state.get(each) for each in stepped)


class InlinedStep:
    """One call of `optimizer.step()`. Calling this advances the step counts, and returns the step's numbers."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._groups = list(optimizer.param_groups)
        stepped = (each for group in self._groups for each in group["params"] if each.grad is not None)
        self._counts: list[Tensor] = [optimizer.state[each]["step"] for each in stepped]
        self._alike = self._first_of_equal_counts()  # Equal counts share an input.
        self._distinct = sorted(set(self._alike))

    def _first_of_equal_counts(self) -> list[int]:
        values = _XLAC.advance_counts(self._counts, 0)
        return list(map(values.index, values))

    def still_applies(self) -> bool:
        """Return whether the counts that were equal still are."""
        return self._first_of_equal_counts() == self._alike

    def __call__(self) -> list[float]:
        counts = _XLAC.advance_counts(self._counts, 1)
        numbers = [float(number) for group in self._groups for number in _numbers_of(group)]
        return numbers + [counts[index] for index in self._distinct]

    @contextlib.contextmanager
    def standing_in(self, stand_ins: list[float]) -> Iterator[None]:
        """Give the optimizer a stand-in for each of the step's numbers, and add them to the list."""

        def new() -> float:
            stand_ins.append(float(_FIRST_STAND_IN + len(stand_ins)))
            return stand_ins[-1]

        with contextlib.ExitStack() as stack:
            for group in self._groups:
                stack.callback(group.update, dict(group))
                group.update(lr=new(), betas=(new(), new()), weight_decay=new(), eps=new())
            counts = {index: new() for index in self._distinct}
            for count, first in zip(self._counts, self._alike, strict=True):
                stack.callback(setattr, count, "data", count.data)
                count.data = torch.tensor(counts[first] - 1, dtype=count.dtype, device="cpu")
            yield
