"""An exported program, and how a function becomes one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from torch_xla import _XLAC
from torch_xla._region import inside

KINDS = ("state", "argument", "constant", "random_key")


@dataclass
class Port:
    """An input or an output of the program's `main`. An output that is named after an input is its new value."""

    kind: str
    name: str
    dtype: torch.dtype
    shape: list[int]

    @staticmethod
    def like(kind: str, name: str, tensor: Tensor) -> "Port":
        """Return a port of this tensor's type."""
        return Port(kind, name, tensor.dtype, list(tensor.shape))


@dataclass
class Program:
    """A StableHLO module with the meaning of its inputs and outputs. `values` holds state and constants, by name."""

    text: str
    inputs: list[Port]
    outputs: list[Port]
    values: dict[str, Tensor]


def tensors_in(tree: object) -> list[Tensor]:
    """Return the tensors in a nest of containers, in order."""
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def capture(
    function: Callable[[dict[str, Tensor], list[Tensor]], object],
    state: Mapping[str, Tensor],
    arguments: Sequence[Tensor],
    inline_composites: bool,
) -> Program:
    """Record `function(state, arguments)` on placeholders. It may write to both, or replace entries of `state`."""
    inputs = [Port.like("state", name, tensor) for name, tensor in state.items()]
    inputs += [Port.like("argument", f"argument {index}", tensor) for index, tensor in enumerate(arguments)]
    region = _XLAC.Region("the exported function")
    placeholders = [region.argument(tensor) for tensor in (*state.values(), *arguments)]
    try:
        with inside(region):
            writable = [placeholder.clone() for placeholder in placeholders]
            inner_state, inner_arguments = dict(zip(state, writable, strict=False)), writable[len(state) :]
            results = [result.to("xla") for result in tensors_in(function(inner_state, inner_arguments))]
            outputs = [Port.like("result", f"result {index}", result) for index, result in enumerate(results)]
            for port, before, after in zip(
                inputs, placeholders, [*inner_state.values(), *inner_arguments], strict=True
            ):
                if not _XLAC.same_content(before, after):
                    results.append(after.to(port.dtype).reshape(port.shape))
                    outputs.append(port)
        if not results:
            raise ValueError("the exported function should return or change at least one tensor")
        text, others = region.export(placeholders, results, inline_composites)
    finally:
        region.set_open(False)

    values = {name: tensor.detach().to("cpu", copy=True) for name, tensor in state.items()}
    for index, constant in enumerate(others):
        if constant is None:
            inputs.append(Port("random_key", f"random key {index}", torch.int64, []))
        else:
            inputs.append(Port.like("constant", f"constant {index}", constant))
            values[inputs[-1].name] = constant.cpu()
    return Program(text, inputs, outputs, values)
