"""Small helpers that several layers share."""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")
ModuleT = TypeVar("ModuleT", bound=torch.nn.Module)

_MAX_BULLETS = 5


def outside_dynamo(function: Callable[P, R]) -> Callable[P, R]:
    """Make `torch.compile` break its graph at the function. Unlike `torch.compiler.disable`, this imports nothing."""
    disabled = torch._disable_dynamo(function)  # Imports Dynamo at its first call.  # type: ignore[attr-defined]

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        return (disabled if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    return wrapper


def tensors_in(tree: object) -> list[Tensor]:
    """Return the tensors in a nest of containers, in order."""
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def flatten_tensors(tree: R) -> tuple[list[Tensor], Callable[[Sequence[Tensor]], R]]:
    """Return the tensors in a nest of containers, and a function that rebuilds it with other tensors."""
    leaves, structure = pytree.tree_flatten(tree)
    outline = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]

    def rebuild(tensors: Sequence[Tensor]) -> Any:
        new = iter(tensors)
        return pytree.tree_unflatten([next(new) if leaf is Tensor else leaf for leaf in outline], structure)

    return [leaf for leaf in leaves if isinstance(leaf, Tensor)], rebuild


def is_differentiable(tensor: Tensor) -> bool:
    """Return whether the tensor's dtype has gradients."""
    return tensor.is_floating_point() or tensor.is_complex()


def graph_modules(module: "torch.fx.GraphModule") -> Iterator["torch.fx.GraphModule"]:
    """Yield the module and its subgraphs."""
    return (part for part in module.modules() if isinstance(part, torch.fx.GraphModule))


def bullets(items: Sequence[str]) -> str:
    """Return the first few items as a list for a message, each on a new line."""
    rest = [f"and {len(items) - _MAX_BULLETS} more"] if len(items) > _MAX_BULLETS else []
    return "".join(f"\n    - {line}" for line in [*items[:_MAX_BULLETS], *rest])


def gradients_of(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], grads: Sequence[Tensor], **options: Any
) -> list[Tensor | None]:
    """Return each input's gradient, or None. `grads` has an entry for each output that requires a gradient."""
    roots, leaves = ([each for each in tensors if each.requires_grad] for tensors in (outputs, inputs))
    found = iter(torch.autograd.grad(roots, leaves, grads, allow_unused=True, **options))
    return [next(found) if each.requires_grad else None for each in inputs]
