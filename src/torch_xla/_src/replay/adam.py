"""Adam and AdamW inside a recording. Their hyperparameters and step counts are inputs."""

import functools
import sys
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from torch_xla import _XLAC
from torch_xla._src.patches import optimizers
from torch_xla._src.replay import places
from torch_xla._src.replay.state import State

SWITCHES = ("amsgrad", "maximize", "foreach", "fused", "capturable", "differentiable", "decoupled_weight_decay")
_NUMBERS = ("lr", "beta1", "beta2", "weight_decay", "eps")  # As the fused op names them.
_MODULE = sys.modules[Optimizer.__module__]


def _stays_in_python(optimizer: Optimizer) -> bool:
    """Hooks must run, and a number that is a tensor takes another path."""
    own = (optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks)
    others = (*_MODULE._global_optimizer_pre_hooks.values(), *_MODULE._global_optimizer_post_hooks.values())
    has_tensors = any(isinstance(each, Tensor) for group in optimizer.param_groups for each in _numbers_of(group))
    return any(own) or any(each is not optimizers.after_step for each in others) or has_tensors


def _values_of(table: dict[Any, Any]) -> tuple[Any, ...]:
    return (*table, *table.values())


def is_adam(optimizer: Optimizer) -> bool:
    """Return whether it is PyTorch's own."""
    return type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)


def _numbers_of(group: dict[str, Any]) -> list[Any]:
    return [group["lr"], *group["betas"], group["weight_decay"], group["eps"]]


def can_inline(optimizer: Optimizer) -> bool:
    """Return whether the optimizer's step is one fused op for each group, as `patches/optimizers.py` makes it."""

    def is_fused(group: dict[str, Any]) -> bool:
        counts = [optimizer.state[each]["step"] for each in group["params"] if optimizer.state.get(each)]
        options = group | {"has_complex": False}
        plain = all(type(each) in (Tensor, torch.nn.Parameter) for each in group["params"])
        default = not group["fused"] and group["foreach"] is not False
        return plain and default and optimizers.can_fuse(group["params"], counts, options)

    return bool(optimizer.state) and not _stays_in_python(optimizer) and all(map(is_fused, optimizer.param_groups))


def has_state(optimizer: Optimizer) -> bool:
    """Return whether the next step finds all the state that it needs."""
    stepped = (each for group in optimizer.param_groups for each in group["params"] if each.grad is not None)
    return all(optimizer.state.get(each) for each in stepped)


def _guard(optimizer: Optimizer, state: State) -> None:
    """Guard all that the optimizer's step reads, but the values of its numbers."""
    path = state.objects[id(optimizer)].path
    state.read_groups(optimizer, SWITCHES)
    state.guard(places.derived(f"whether {path} has hooks", _stays_in_python, optimizer))
    for name in ("grad_scale", "found_inf"):  # GradScaler sets these around a fused step.
        state.follow(places.entry(f"{path}.{name}", vars(optimizer), name))
    table = state.guard(places.entry(f"{path}.state", vars(optimizer), "state"))
    state.guard(places.derived(f"the entries of {path}.state", _values_of, table))
    for index, entries in enumerate(table.values()):
        for name in entries:
            place = places.entry(f"{path}.state[{index}][{name!r}]", entries, name)
            state.guard(place) if name == "step" else state.follow(place)
        state.guard(places.derived(f"len({path}.state[{index}])", len, entries))


class InlinedStep:
    """One call of `optimizer.step()`. Calling this advances the step counts, and returns the step's numbers."""

    def __init__(self, optimizer: Optimizer, state: State) -> None:
        _guard(optimizer, state)
        self._groups = list(optimizer.param_groups)
        stepped = (each for group in self._groups for each in group["params"] if each.grad is not None)
        self._counts: list[Tensor] = [optimizer.state[each]["step"] for each in stepped]
        self._alike = self._first_of_equal_counts()  # Equal counts share an input.
        self._distinct = sorted(set(self._alike))
        self.count = len(_NUMBERS) * len(self._groups) + len(self._distinct)  # Of its numbers.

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

    def take_numbers(self, capture: "_XLAC.StepCapture", first_op: int, first_number: int) -> None:
        """Tell the capture which of the step's numbers the optimizer's ops have just taken."""
        values = _XLAC.advance_counts(self._counts, 0)
        counts = [values[index] for index in self._distinct]

        def position(group: int, name: str, value: float) -> int:
            if name in _NUMBERS:
                return first_number + len(_NUMBERS) * group + _NUMBERS.index(name)
            return first_number + len(_NUMBERS) * len(self._groups) + counts.index(value)

        for index, group in enumerate(self._groups):
            stepped = [each for each in group["params"] if each.grad is not None and each.numel()]
            capture.take_numbers(stepped, first_op, functools.partial(position, index))
