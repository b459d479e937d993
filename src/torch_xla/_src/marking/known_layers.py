"""Finds the RMS norms, rotary embeddings and SwiGLUs that a model spells in plain ops.

A layer is a candidate by its parts or its parameters' names. It is marked if a trial call on placeholders records the
whole op's formula. A marked layer runs its own code, and what that has recorded is checked again at each call.
"""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torch_xla import _XLAC
from torch_xla._src.capture.context import capturing
from torch_xla._src.composites.known_ops import as_whole_op, replacement
from torch_xla._src.marking.overrides import Function, Override, WithFunctions, functions_called_by

Placeholder = Callable[..., Tensor]  # Takes the sizes.


class _RmsNorm(Override):
    def __call__(self, *args: object, **kwargs: object) -> object:
        inputs = [*args, *kwargs.values()][:1]
        return as_whole_op(self.own_forward(*args, **kwargs), [*inputs, self.module.weight], "rms_norm")


class _DownProjection(Override):
    def __call__(self, *args: object, **kwargs: object) -> object:
        return self.own_forward(*(as_whole_op(each, [], "swiglu") for each in args[:1]), *args[1:], **kwargs)


class _Swiglu(Override):
    """The product is what `down_proj` gets. That module may be replaced later, as by an adapter."""

    def follow_down_projection(self) -> None:
        if (down := self.module._modules.get("down_proj")) is not None and "forward" not in vars(down):
            vars(down)["forward"] = _DownProjection(down)

    def __call__(self, *args: object, **kwargs: object) -> object:
        if not torch.compiler.is_compiling():
            self.follow_down_projection()
        return self.own_forward(*args, **kwargs)


def _rope_for(original: Function, _: object) -> Function:
    def rope(*args: object, **kwargs: object) -> Any:
        rotated = original(*args, **kwargs)
        if type(rotated) is not tuple or len(rotated) != 2 or len(args) < 4:
            return rotated
        return tuple(as_whole_op(rotated[i], [args[i], args[2], args[3]], "rope") for i in range(2))

    return rope


def _stand_in(module: nn.Module, **attributes: object) -> nn.Module:
    """A copy for the trial, which calls no hooks and sets no attribute of the model's."""
    copied = copy.copy(module)
    hooks: dict[str, object] = {name: {} for name in vars(module) if name.endswith("_hooks")}
    children = {name: each and _stand_in(each) for name, each in module._modules.items()}
    vars(copied).update(hooks, _modules=children, _buffers=dict(module._buffers), **attributes)
    vars(copied).pop("forward", None)
    return copied


class _Projection(nn.Module):
    def __init__(self, result: Tensor) -> None:
        super().__init__()
        self.result = result

    def forward(self, x: Tensor) -> Tensor:
        self.given = x
        return self.result


def _try_rms_norm(module: nn.Module, new: Placeholder) -> Override | None:
    (width,) = module.get_parameter("weight").shape
    x, weight = new(2, 3, width), new(width)
    result = _stand_in(module, _parameters=module._parameters | {"weight": weight}).forward(x)
    return None if replacement(result, [x, weight], "rms_norm") is None else _RmsNorm(module)


def _try_swiglu(module: nn.Module, new: Placeholder) -> Override | None:
    widths = {"gate_proj": 4, "up_proj": 4, "gate_up_proj": 8, "down_proj": 4}
    projections = {name: _Projection(new(2, 3, width)) for name, width in widths.items() if name in module._modules}
    trial = _stand_in(module)
    trial._modules.update(projections)
    trial.forward(new(2, 3, 4))
    if replacement(projections["down_proj"].given, [], "swiglu") is None:
        return None
    forward = _Swiglu(module)
    forward.follow_down_projection()
    return forward


def _try_rope(names: Sequence[str], module: nn.Module, new: Placeholder) -> Override | None:
    q, k, cos, sin = new(2, 4, 3, 8), new(2, 2, 3, 8), new(2, 3, 8), new(2, 3, 8)
    for name in names:
        pairs = zip(functions_called_by(module)[name](q, k, cos, sin), (q, k), strict=True)
        if any(replacement(rotated, [x, cos, sin], "rope") is None for rotated, x in pairs):
            return None
    return WithFunctions(module, tuple((name, _rope_for, None) for name in names))


def _takes_tables(function: Any) -> bool:
    with contextlib.suppress(TypeError, ValueError):
        return list(inspect.signature(getattr(function, "forward", function)).parameters)[2:4] == ["cos", "sin"]
    return False


def _candidate(module: nn.Module) -> tuple[str, Callable[[nn.Module, Placeholder], Override | None]] | None:
    if rotations := [name for name, function in functions_called_by(module).items() if _takes_tables(function)]:
        return "composite.rope", functools.partial(_try_rope, rotations)
    parts = set(module._modules)
    if "down_proj" in parts and ({"gate_proj", "up_proj"} <= parts or "gate_up_proj" in parts):
        return "composite.swiglu", _try_swiglu
    shapes = {name: each.dim() for name, each in module.named_parameters()}
    is_pytorchs = type(module).__module__.startswith("torch.")
    if shapes == {"weight": 1} and any("eps" in name for name in vars(module)) and not is_pytorchs:
        return "composite.rms_norm", _try_rms_norm
    return None


def _trial(module: nn.Module, attempt: Callable[[nn.Module, Placeholder], Override | None]) -> Override | None:
    capture = _XLAC.Capture("a trial of a layer")

    def new(*sizes: int) -> Tensor:
        return capture.argument(torch.empty(sizes, dtype=torch.float32, device="meta")).requires_grad_()

    # Whatever the layer's code raises, it cannot be marked.
    with contextlib.suppress(Exception), torch.inference_mode(False), torch.random.fork_rng(), capturing(capture):
        return attempt(module, new)
    return None


def survey(model: nn.Module) -> Iterator[tuple[str, str, Override | str]]:
    """Yield each candidate's path and composite, and its new `forward`, or else why it is left."""
    for path, module in model.named_modules():
        if (candidate := _candidate(module)) is None:
            continue
        name, attempt = candidate
        if not isinstance(vars(module).get("forward"), _RmsNorm | _Swiglu | WithFunctions | None):
            yield path, name, "its forward has been replaced"
        elif name != "composite.rope" and len(inspect.signature(type(module).forward).parameters) != 2:
            yield path, name, "it takes other arguments"
        else:
            yield path, name, _trial(module, attempt) or "it differs from the plain definition"
