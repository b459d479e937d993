"""Records a training step, with the model's and the optimizer's tensors as the program's state."""

import contextlib
from collections.abc import Callable, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from torch_xla._src.export.program import Program, capture_program
from torch_xla._src.trees import tensors_in

Place = tuple[MutableMapping[str, Any], str]


def _places(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Place]:
    """Return the dict and key that hold each tensor of the state, by name. A tied tensor is listed once."""
    places: dict[Tensor, tuple[str, Place]] = {}
    for prefix, module in model.named_modules():
        tables: list[MutableMapping[str, Any]] = [module._parameters, module._buffers]
        for table in tables:
            for key, tensor in table.items():
                if tensor is not None:
                    places.setdefault(tensor, (f"{prefix}.{key}" if prefix else key, (table, key)))
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter not in places:
                raise ValueError("export_training_step expected the optimizer to hold only the model's parameters")
            for key, value in optimizer.state.get(parameter, {}).items():
                if isinstance(value, Tensor):
                    places[value] = (f"optimizer.{places[parameter][0]}.{key}", (optimizer.state[parameter], key))
    return dict(places.values())


def _restore_later(stack: contextlib.ExitStack, table: MutableMapping[Any, Any]) -> None:
    stack.callback(table.update, dict(table))
    stack.callback(table.clear)


def _outline(optimizer: torch.optim.Optimizer) -> list[dict[str, object]]:
    return [
        {key: Tensor if isinstance(value, Tensor) else value for key, value in entry.items()}
        for entry in optimizer.state.values()
        if entry
    ]


def capture_step(
    step: Callable[..., object],
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    args: tuple[object, ...],
    inline_composites: bool,
) -> Program:
    """Return the program for `step(*args)`. The model and the optimizer are left as they were."""
    places = _places(model, optimizer)

    def run(state: dict[str, Tensor], arguments: list[Tensor]) -> object:
        with contextlib.ExitStack() as stack:
            for table in (optimizer.state, *optimizer.state.values(), *optimizer.param_groups):
                _restore_later(stack, table)
            for group in optimizer.param_groups:
                # This keeps the step count in the graph, where it can advance; otherwise it would be a constant.
                if "capturable" in group and not group.get("fused"):
                    group.update(capturable=True, foreach=False)
            for name, (table, key) in places.items():
                tensor = table[key]
                stack.callback(table.__setitem__, key, tensor)
                stack.callback(setattr, tensor, "grad", tensor.grad)
                stack.callback(setattr, tensor, "data", tensor.data)
                stack.callback(setattr, tensor, "grad", None)
                tensor.grad, tensor.data = None, state[name]
            before, tensors = _outline(optimizer), iter(arguments)
            results = step(*pytree.tree_map_only(Tensor, lambda _: next(tensors), args))
            if _outline(optimizer) != before:
                raise ValueError(
                    "the step made new optimizer state, or changed state that is not a tensor; "
                    "take one step before export_training_step, so that the state exists"
                )
            state.update({name: table[key].detach() for name, (table, key) in places.items()})
            return results

    state = {name: table[key] for name, (table, key) in places.items()}
    return capture_program(run, state, tensors_in(args), inline_composites)
