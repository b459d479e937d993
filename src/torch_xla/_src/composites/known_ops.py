"""Puts the whole ops `rms_norm`, `rope` and `swiglu` in place of the plain ops that a layer's own code has recorded.

That happens only if those ops are a `Formula` of the layer's inputs, and equal the whole op on random rows of many
magnitudes, in double precision. Each formula is compared once.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_xla import _XLAC
from torch_xla._src.capture.context import can_record
from torch_xla._src.composites import markers

WholeOp = Callable[..., Tensor]

_MOST_FORMULAS = 4096
_TOLERANCE = 1e-11  # Of each row's largest element.
_verdicts: dict[tuple[str, bytes], WholeOp | None] = {}


def _rms_norm(eps: float, offset: int, x: Tensor, weight: Tensor) -> Tensor:
    scale = weight.to(torch.promote_types(weight.dtype, torch.float32)) + offset if offset else weight
    wide = torch.promote_types(x.dtype, scale.dtype)
    return F.rms_norm(x.to(wide), weight.shape, scale.to(wide), eps)


def _rope(heads: int | None, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`heads` is the dimension that the tables lack. They may cover only the first columns."""
    tables, width = [each if heads is None else each.unsqueeze(heads) for each in (cos, sin)], cos.size(-1)
    rotated: Tensor = torch.ops.lazuli.rope(x[..., :width], *tables)
    return rotated if width == x.size(-1) else torch.cat([rotated, x[..., width:]], -1)


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    dtype = torch.promote_types(gate.dtype, up.dtype)  # An adapter on one of them may have widened it.
    product: Tensor = torch.ops.lazuli.swiglu(gate.to(dtype), up.to(dtype))
    return product


# The ops that a formula with these numbers may be.
_CANDIDATES: dict[str, Callable[[list[float]], list[WholeOp]]] = {
    "rms_norm": lambda numbers: [functools.partial(_rms_norm, eps, offset) for eps in numbers for offset in (0, 1)],
    "rope": lambda _: [functools.partial(_rope, heads) for heads in (1, 2, None)],
    "swiglu": lambda _: [_swiglu],
}


def _gate_and_up(product: Tensor) -> list[Tensor]:
    """Find them in `silu(gate) * up` or `gate * sigmoid(gate) * up`, whatever the order of the factors."""
    op, factors = _XLAC.producer_of(product)
    for activated, up in (factors, factors[::-1]) if op == "aten::mul" and len(factors) == 2 else ():
        activation, operands = _XLAC.producer_of(activated)
        gates = [each for each in operands if _XLAC.producer_of(each)[0] != "aten::sigmoid"]
        if activation == "aten::silu" or (activation == "aten::mul" and (len(operands), len(gates)) == (2, 1)):
            return [operands[0] if activation == "aten::silu" else gates[0], up]
    return []


def _few_rows(like: Tensor, scale: float, generator: torch.Generator) -> Tensor:
    shape = [*(min(size, 2) for size in like.shape[:-1]), *like.shape[-1:]]
    return torch.randn(shape, dtype=torch.float64, device="cpu", generator=generator) * scale


def _agrees(formula: "_XLAC.Formula", op: WholeOp, inputs: Sequence[Tensor]) -> bool:
    generator = torch.Generator().manual_seed(0)
    for scale in (1e-4, 1e-2, 1, 1e2):
        rows = [_few_rows(each, scale, generator) for each in inputs]
        expected, actual = formula.evaluate(rows), op(*rows)
        bound = _TOLERANCE * expected.abs().amax(-1, keepdim=True)
        if actual.shape != expected.shape or not ((actual - expected).abs() <= bound).all():
            return False
    return True


def _verify(kind: str, formula: "_XLAC.Formula", inputs: Sequence[Tensor]) -> WholeOp | None:
    for op in _CANDIDATES[kind](formula.numbers()):
        with contextlib.suppress(RuntimeError, IndexError):  # The op does not take such shapes.
            if _agrees(formula, op, inputs):
                return op
    return None


def replacement(result: Tensor, inputs: Sequence[Tensor], kind: str) -> Tensor | None:
    """Return the result as the whole op computes it, or None if it is anything else. A SwiGLU's inputs are found."""
    on_device = all(each.device.type == "xla" for each in (result, *inputs)) and can_record([result, *inputs])
    if not on_device or torch._C._len_torch_dispatch_stack() or result.numel() == 0:
        return None
    inputs = inputs or _gate_and_up(result)
    if not inputs or (formula := _XLAC.Formula.of(result, inputs)) is None:
        return None
    if (key := (kind, formula.key())) not in _verdicts:
        if len(_verdicts) == _MOST_FORMULAS:
            _verdicts.clear()
        _verdicts[key] = _verify(kind, formula, inputs)
    op = _verdicts.get(key)
    return None if op is None else formula.replaced_by(op(*inputs).to(result.dtype))


def as_whole_op(result: object, inputs: Sequence[object], kind: str) -> object:
    """Return the `replacement`, or else the result. A traced graph gets an op that does this when it runs."""
    tensors = [each for each in inputs if isinstance(each, Tensor)]
    if not isinstance(result, Tensor) or len(tensors) < len(inputs):
        return result
    if markers.wanted([result]):
        return torch.ops.lazuli.as_whole_op.default(result, tensors, kind)
    return result if (found := replacement(result, tensors, kind)) is None else found
