"""One call of a user's composite: its body, captured on placeholders, and its node in the outer autograd graph.

The body's own autograd graph is kept. Differentiating it records the backward composite, whose body includes the
forward ops that it depends on. So the backward recomputes them, with the same random keys, and runs no Python twice.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_xla import _XLAC
from torch_xla._src.capture.context import capturing
from torch_xla._src.composites.attributes import Attributes
from torch_xla._src.util import gradients_of

Backward = Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor | None]]

names_recorded: set[str] = set()


def is_differentiable(tensor: Tensor) -> bool:
    """Return whether the tensor's dtype has gradients."""
    return tensor.is_floating_point() or tensor.is_complex()


class CompositeCall:
    """A composite whose body is being recorded on `arguments`. `finish` replaces that with one node."""

    def __init__(self, name: str, version: int, attributes: Attributes, capture: "_XLAC.Capture | None" = None) -> None:
        self.name, self.version, self.attributes = name, version, attributes
        self.capture = capture or _XLAC.Capture(name)
        self.arguments: list[Tensor] = []
        self.outputs: list[Tensor] = []
        # (leaf inside the body, outer tensor) for each tensor that the body closes over and that needs a gradient.
        self.closed_over: list[tuple[Tensor, Tensor]] | None = None
        self.backward: Backward | None = None
        self.narrow_attributes = False

    def placeholders(self, operands: Sequence[Tensor]) -> list[Tensor]:
        """Return a placeholder for each operand."""
        wanted = torch.is_grad_enabled()
        return [self.capture.argument(each).requires_grad_(wanted and each.requires_grad) for each in operands]

    def finish(self, operands: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Tensor]:
        """Return the composite's results, given the body's."""
        try:
            if not torch.is_grad_enabled():
                self.outputs = list(outputs)
                return self.record(operands)
            # The view gives even a closed-over tensor that is returned as is an autograd edge for `cut_gradients`.
            self.outputs = [each.view_as(each) if each.requires_grad else each for each in outputs]
            if self.closed_over is None:
                self.closed_over = self.capture.cut_gradients(self.arguments, self.outputs)
            if self.closed_over and self.backward is not None:
                raise RuntimeError(
                    f"{self.name} has its own backward, so each tensor that needs a gradient must be an argument"
                )
            apply: Callable[..., tuple[Tensor, ...]] = _Composite.apply
            return list(apply(self, *operands, *(outer for _, outer in self.closed_over)))
        finally:
            self.capture.set_open(False)

    def record(self, operands: Sequence[Tensor]) -> list[Tensor]:
        """Record the composite's node."""
        names_recorded.add(self.name)
        description = self.name, self.version, self.attributes, self.narrow_attributes
        return self.capture.call(*description, self.arguments, self.outputs, list(operands))

    def differentiate(self, grads: Sequence[Tensor], operands: Sequence[Tensor]) -> list[Tensor | None]:
        """Record the backward composite. Return the gradients of the operands, then of the closed-over tensors."""
        backward = CompositeCall(f"{self.name}_backward", self.version, self.attributes, self.capture)
        backward.closed_over, backward.narrow_attributes = self.closed_over, self.narrow_attributes
        self.capture.set_open(True)
        incoming = backward.placeholders(grads)
        backward.arguments = [*incoming, *self.arguments]
        inputs = [*self.arguments, *(inner for inner, _ in self.closed_over or ())]
        try:
            with capturing(self.capture):
                found = self._gradients(incoming, inputs)
                results = [
                    torch.zeros_like(each) if grad is None else grad
                    for each, grad in zip(inputs, found, strict=True)
                    if is_differentiable(each)
                ]
        except BaseException:
            self.capture.set_open(False)
            raise
        recorded = iter(backward.finish([*grads, *operands], results))
        gradients = [next(recorded) if is_differentiable(each) else None for each in inputs]
        return [None if inner is None else outer for inner, outer in zip(found, gradients, strict=True)]

    def _gradients(self, incoming: Sequence[Tensor], inputs: Sequence[Tensor]) -> Sequence[Tensor | None]:
        if self.backward is not None:
            return self.backward(incoming, inputs)
        outputs = [each for each in self.outputs if is_differentiable(each)]
        wanted = [grad for grad, output in zip(incoming, outputs, strict=True) if output.requires_grad]
        return gradients_of(outputs, inputs, wanted, retain_graph=True, create_graph=torch.is_grad_enabled())


class _Composite(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: CompositeCall, *tensors: Tensor) -> tuple[Tensor, ...]:
        operands = tensors[: len(call.arguments)]
        results = call.record(operands)
        ctx.call = call
        ctx.save_for_backward(*operands)
        if call.backward is None:
            pairs = zip(results, call.outputs, strict=True)
            ctx.mark_non_differentiable(*(result for result, inner in pairs if not inner.requires_grad))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        call: CompositeCall = ctx.call
        wanted = [grad for grad, output in zip(grads, call.outputs, strict=True) if is_differentiable(output)]
        return None, *call.differentiate(wanted, ctx.saved_tensors)
