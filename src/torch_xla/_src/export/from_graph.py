"""Replays a `torch.export` graph on the xla device."""

import copy
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from torch_xla._src.composites.custom_call import stablehlo_custom_call
from torch_xla._src.export.program import Program, capture_program
from torch_xla._src.trees import tensors_in, with_tensors
from torch_xla._src.util import graph_modules


def _as_custom_call(op: Any) -> Callable[..., object]:
    def custom_call(*args: object, **kwargs: object) -> object:
        if op._schema.is_mutable:
            raise NotImplementedError(f"{op} writes to an argument, and so cannot be exported as a custom call")
        named = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
        model = op(**pytree.tree_map_only(Tensor, lambda each: torch.empty_like(each, device="meta"), named))
        like = tensors_in(model)
        others = {name: str(value) for name, value in named.items() if not tensors_in(value)}
        shapes, dtypes = [each.shape for each in like], [each.dtype for each in like]
        results = stablehlo_custom_call(tensors_in(named), str(op), shapes, dtypes, frontend_attributes=others)
        return with_tensors(model, tensors_in(results))

    return custom_call


def _retarget(module: fx.GraphModule, custom_namespaces: Collection[str]) -> fx.GraphModule:
    """Return a copy that makes its tensors on the xla device, and has custom calls for the ops of these namespaces."""

    def move(value: Any) -> Any:
        return torch.device("xla", 0) if isinstance(value, torch.device) else value

    module = copy.deepcopy(module)
    for part in graph_modules(module):
        for node in part.graph.nodes:
            node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), move)
            if node.target is torch.ops.higher_order.wrap_with_autocast:
                node.args = ("xla", *node.args[1:])
            if isinstance(node.target, torch._ops.OpOverload) and node.target.namespace in custom_namespaces:
                node.target = _as_custom_call(node.target)
        part.recompile()
    return module


def capture_exported(
    exported: ExportedProgram, example: object, inline_composites: bool, custom_namespaces: Collection[str]
) -> Program:
    """Return the program for inputs like `example`, which is `(args, kwargs)`."""
    signature = exported.graph_signature
    stored: dict[Any, Any] = {**exported.state_dict, **exported.constants}
    names = [str(spec.target) for spec in signature.input_specs if spec.kind != InputKind.USER_INPUT]
    state = {name: stored[name] for name in names}
    if not all(isinstance(value, Tensor) for value in state.values()):
        raise NotImplementedError("a program with custom objects or side effects cannot be exported to StableHLO")
    leaves = pytree.tree_leaves(example)
    module = _retarget(exported.graph_module, custom_namespaces)

    def run(inner_state: dict[Any, Tensor], arguments: list[Tensor]) -> list[object]:
        tensors = iter(arguments)
        given = iter([next(tensors) if isinstance(leaf, Tensor) else leaf for leaf in leaves])
        inputs = {
            spec.target or spec.arg.name: next(given) if spec.kind == InputKind.USER_INPUT else inner_state[spec.target]
            for spec in signature.input_specs
        }
        results = []
        with torch.no_grad():
            for spec, output in zip(signature.output_specs, module(*inputs.values()), strict=True):
                if spec.kind == OutputKind.USER_OUTPUT:
                    results.append(output)
                else:
                    inputs[spec.target or ""].copy_(output)
        return results

    return capture_program(run, state, tensors_in(leaves), inline_composites)
