"""Small helpers that several layers share."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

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


def publish(module: str, *exported: Any) -> None:
    """Make a public module the `__module__` of these, so that pickles and messages name no private path.

    A private module stands for all that it defines. The default is the public module's `__all__`.
    """
    for each in exported or [getattr(sys.modules[module], name) for name in sys.modules[module].__all__]:
        if not inspect.ismodule(each):
            values = [each] if getattr(each, "__module__", "").startswith("torch_xla._src.") else []
        else:
            named = (value for name, value in vars(each).items() if name[0] != "_" and "._src." in each.__name__)
            values = [value for value in named if getattr(value, "__module__", None) == each.__name__]
        for value in values:
            if inspect.isclass(value) or inspect.isfunction(value):
                value.__module__ = module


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
