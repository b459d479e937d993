"""Finds the RMS norms, rotary embeddings and SwiGLUs that a model spells in plain ops, and calls whole ops for them.

A layer is a candidate by its parts or its parameters' names. It is marked only if it then agrees with the whole op, on
the CPU, on random data of many magnitudes, in values and in dtypes.
"""

import contextlib
import copy
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_xla._src.marking.overrides import Function, Override, WithFunctions, functions_called_by
from torch_xla._src.util import tensors_in

_DTYPES = list(itertools.product([torch.float32, torch.bfloat16], repeat=2))  # Of the input, and of what it meets.


class _RmsNorm(Override):
    def __init__(self, module: nn.Module, eps: str, offset: int, promotes: bool) -> None:
        super().__init__(module)
        self.eps, self.offset, self.promotes = eps, offset, promotes

    def __call__(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        (x,), weight = (*args, *kwargs.values()), self.module.weight
        assert isinstance(weight, Tensor)
        dtype = torch.promote_types(x.dtype, weight.dtype) if self.promotes else x.dtype
        scale = weight.float() + self.offset if self.offset else weight
        wide = torch.promote_types(x.dtype, scale.dtype)
        return F.rms_norm(x.to(wide), weight.shape, scale.to(wide), getattr(self.module, self.eps)).to(dtype)


class _Swiglu(Override):
    def __call__(self, *args: Tensor, **kwargs: Tensor) -> Any:
        (x,) = (*args, *kwargs.values())
        layers: dict[str, Any] = self.module._modules
        fused = "gate_up_proj" in layers
        gate, up = layers["gate_up_proj"](x).chunk(2, -1) if fused else (layers["gate_proj"](x), layers["up_proj"](x))
        dtype = torch.promote_types(gate.dtype, up.dtype)  # An adapter on one of them may have widened it.
        return layers["down_proj"](torch.ops.lazuli.swiglu(gate.to(dtype), up.to(dtype)))


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    width = cos.size(-1)
    rotated: Tensor = torch.ops.lazuli.rope(x[..., :width], cos, sin)
    return rotated if width == x.size(-1) else torch.cat([rotated, x[..., width:]], -1)


def _rope_for(original: Function, promotes: bool) -> Function:
    def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *args: object, **kwargs: object) -> Any:
        if args or kwargs or (q.dim(), k.dim(), cos.dim()) != (4, 4, 3):  # No such call has been checked.
            return original(q, k, cos, sin, *args, **kwargs)
        rotated = [_rotate(each, cos.unsqueeze(1), sin.unsqueeze(1)) for each in (q, k)]
        return tuple(new if promotes else new.to(old.dtype) for new, old in zip(rotated, (q, k), strict=True))

    return rope


def _random(*shape: int, seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def _rows(width: int) -> Tensor:
    return _random(2, 8, width) * torch.logspace(-4, 2, 8)[:, None]


def _agree(original: Function, whole: Function, *inputs: Tensor, exact: bool = True) -> bool:
    """Each row must match to a share of its largest element."""
    try:
        expected, actual = (tensors_in(function(*inputs)) for function in (original, whole))
    except Exception:
        return False
    share = 1e-5 if exact and all(each.dtype is torch.float32 for each in inputs) else 5e-2
    return len(expected) == len(actual) and all(
        (a.dtype, a.shape) == (b.dtype, b.shape) and bool(((a - b).abs() <= share * b.abs().amax(-1, True)).all())
        for a, b in zip(actual, expected, strict=True)
    )


def _stand_in(module: nn.Module, **attributes: object) -> nn.Module:
    probe = copy.copy(module)
    vars(probe).update(attributes)
    return probe


def _takes_one_tensor(module: nn.Module) -> bool:
    return len(inspect.signature(type(module).forward).parameters) == 2


def _rms_norm_of(module: nn.Module) -> Override | None:
    weight: Any = module.weight

    def agrees(form: tuple[str, int, bool], dtypes: Sequence[torch.dtype]) -> bool:
        probe = _stand_in(module, _parameters={"weight": _random(*weight.shape).to(dtypes[1])})
        x = _rows(weight.numel()).to(dtypes[0])
        return _agree(Override(probe).__wrapped__, _RmsNorm(probe, *form), x, exact=dtypes[1] is torch.float32)

    names = [name for name, value in vars(module).items() if "eps" in name and isinstance(value, float)]
    for form in itertools.product(names, (0, 1), (True, False)):
        if all(agrees(form, dtypes) for dtypes in _DTYPES):
            return _RmsNorm(module, *form)
    return None


class _Product(nn.Module):
    def __init__(self, outputs: int, seed: int) -> None:
        super().__init__()
        self.weight = _random(outputs, 4, seed=seed)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight)


def _swiglu_of(module: nn.Module) -> Override | None:
    widths = {"gate_proj": 4, "up_proj": 4, "gate_up_proj": 8, "down_proj": 4}
    small = {
        name: _Product(width, seed) for seed, (name, width) in enumerate(widths.items()) if name in module._modules
    }
    others = [each for name, each in module.named_children() if name not in small]
    if any(isinstance(each, nn.Dropout) and each.p > 0 for each in others):
        return None
    probe = _stand_in(module, _modules=module._modules | small, training=True)
    return _Swiglu(module) if _agree(Override(probe).__wrapped__, _Swiglu(probe), _rows(4)) else None


def _is_rope(function: Function, promotes: bool) -> bool:
    def agrees(width: int, dtypes: Sequence[torch.dtype]) -> bool:
        heads = [_random(2, count, 3, 8, seed=count).to(dtypes[0]) for count in (4, 2)]
        tables = [_random(2, 3, width, seed=seed).to(dtypes[1]) for seed in (0, 1)]
        with contextlib.suppress(RuntimeError):  # It need not take tables for a part of the width.
            function(*heads, *tables)
            return _agree(function, _rope_for(function, promotes), *heads, *tables)
        return width < 8

    return all(agrees(width, dtypes) for width in (8, 4) for dtypes in _DTYPES)


def _rope_of(names: Sequence[str], module: nn.Module) -> Override | None:
    functions = functions_called_by(module)
    for promotes in (True, False):
        if all(_is_rope(functions[name], promotes) for name in names):
            return WithFunctions(module, tuple((name, _rope_for, promotes) for name in names))
    return None


def _takes_tables(function: Any) -> bool:
    with contextlib.suppress(TypeError, ValueError):
        return list(inspect.signature(getattr(function, "forward", function)).parameters)[2:4] == ["cos", "sin"]
    return False


def _candidate(module: nn.Module) -> tuple[str, Callable[[nn.Module], Override | None]] | None:
    if rotations := [name for name, function in functions_called_by(module).items() if _takes_tables(function)]:
        return "composite.rope", functools.partial(_rope_of, rotations)
    parts = set(module._modules)
    if "down_proj" in parts and ({"gate_proj", "up_proj"} <= parts or "gate_up_proj" in parts):
        return "composite.swiglu", _swiglu_of
    shapes = {name: each.dim() for name, each in module.named_parameters()}
    is_pytorchs = type(module).__module__.startswith("torch.")
    if shapes == {"weight": 1} and any("eps" in name for name in vars(module)) and not is_pytorchs:
        return "composite.rms_norm", _rms_norm_of
    return None


def survey(model: nn.Module) -> Iterator[tuple[str, str, Override | str]]:
    """Yield each candidate's path and composite, and its new `forward`, or else why it is left."""
    for path, module in model.named_modules():
        if (candidate := _candidate(module)) is None:
            continue
        name, find = candidate
        if not isinstance(vars(module).get("forward"), _RmsNorm | _Swiglu | WithFunctions | None):
            yield path, name, "its forward has been replaced"
        elif name != "composite.rope" and not _takes_one_tensor(module):
            yield path, name, "it takes other arguments"
        else:
            with torch.device("cpu"), torch.no_grad(), torch.autocast("cpu", enabled=False), torch.random.fork_rng([]):
                found = find(module)
            yield path, name, found or "it differs from the plain definition"
