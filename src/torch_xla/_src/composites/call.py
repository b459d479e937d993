"""One call of a user's composite: its body, captured on placeholders, and its node in the outer autograd graph.

The body's own autograd graph is kept. Differentiating it records the backward composite, whose body includes the
forward ops that it depends on. So the backward recomputes them, with the same random keys, and runs no Python twice.
"""

import contextlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_xla import _XLAC
from torch_xla._src.capture.context import capturing
from torch_xla._src.composites.attributes import Attributes
from torch_xla._src.util import R, gradients_of, is_differentiable

# It takes the gradients, the operands and the saved results.
Backward = Callable[[Sequence[Tensor], Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor | None]]
Keys = dict[int, int]  # The random key to use for each recorded one.

WANTED = "needs_input_grad"  # A backward composite's attribute, with a boolean for each result.
names_recorded: set[str] = set()


def told_if_it_asks(function: Callable[..., R], keywords: Sequence[str]) -> Callable[..., R]:
    """Return a function that may be given these keywords, and passes on only those that this one names."""
    unasked = set(keywords)
    with contextlib.suppress(ValueError):  # A built-in function has no signature.
        unasked -= inspect.signature(function).parameters.keys()
    if not unasked:
        return function
    return lambda *operands, **given: function(*operands, **{k: v for k, v in given.items() if k not in unasked})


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
        self.saves_results = False
        # For each kind of incoming gradients: the backward composite, and which inputs get a gradient from it.
        self._differentiated: dict[bytes, tuple[CompositeCall, list[bool]]] = {}

    def placeholders(self, operands: Sequence[Tensor]) -> list[Tensor]:
        """Return a placeholder for each operand."""
        wanted = torch.is_grad_enabled()
        return [self.capture.argument(each).requires_grad_(wanted and each.requires_grad) for each in operands]

    def finish(self, operands: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Tensor]:
        """Return the composite's results, given the body's."""
        try:
            self._end_body(outputs)
            return self.repeat(operands, {})
        finally:
            self.capture.set_open(False)

    def _end_body(self, outputs: Sequence[Tensor]) -> None:
        self.outputs, self._checks = list(outputs), self.capture.take_checks()
        if not torch.is_grad_enabled():
            return
        # The view gives even a closed-over tensor that is returned as is an autograd edge for `cut_gradients`.
        self.outputs = [each.view_as(each) if each.requires_grad else each for each in outputs]
        if self.closed_over is None:
            self.closed_over = self.capture.cut_gradients(self.arguments, self.outputs)
        if self.closed_over and self.backward is not None:
            raise RuntimeError(
                f"{self.name} has its own backward, so each tensor that needs a gradient must be an argument"
            )

    def repeat(self, operands: Sequence[Tensor], keys: Keys) -> list[Tensor]:
        """Return the finished composite's results for operands like the first ones, in the same modes."""
        if not torch.is_grad_enabled():
            return self.record(operands, keys)
        apply: Callable[..., tuple[Tensor, ...]] = _Composite.apply
        return list(apply(self, keys, *operands, *(outer for _, outer in self.closed_over or ())))

    def record(self, operands: Sequence[Tensor], keys: Keys) -> list[Tensor]:
        """Record the composite's node."""
        names_recorded.add(self.name)
        description = self.name, self.version, self.attributes, self.narrow_attributes
        self.capture.set_open(True)
        try:
            return self.capture.call(*description, self.arguments, self.outputs, self._checks, list(operands), keys)
        finally:
            self.capture.set_open(False)

    def differentiate(self, grads: Sequence[Tensor], saved: Sequence[Tensor], keys: Keys) -> list[Tensor | None]:
        """Record the backward composite. Return the gradients of the operands, then of the closed-over tensors."""
        inputs, count = [*self.arguments, *(inner for inner, _ in self.closed_over or ())], len(self.arguments)
        # The derived gradient's own gradient goes through the forward body, and so not through its saved results.
        results = saved[count:] if self.backward else [each.detach() for each in saved[count:]]
        if (key := _XLAC.call_key(grads)) not in self._differentiated:
            self.capture.set_open(True)
            try:
                self._differentiated[key] = self._record_backward(grads, inputs, results)
            finally:
                self.capture.set_open(False)
        backward, reached = self._differentiated[key]
        recorded = iter(backward.repeat([*grads, *saved[:count], *results], keys))
        gradients = [next(recorded) if is_differentiable(each) else None for each in inputs]
        return [gradient if has else None for has, gradient in zip(reached, gradients, strict=True)]

    def _record_backward(
        self, grads: Sequence[Tensor], inputs: Sequence[Tensor], results: Sequence[Tensor]
    ) -> tuple["CompositeCall", list[bool]]:
        wanted = [each.requires_grad for each in inputs if is_differentiable(each)]
        backward = CompositeCall(
            f"{self.name}_backward", self.version, self.attributes | {WANTED: wanted}, self.capture
        )
        backward.closed_over, backward.narrow_attributes = self.closed_over, self.narrow_attributes
        incoming = backward.placeholders(grads)
        with capturing(self.capture):
            if self.backward is not None:
                saved = backward.placeholders(results)
                found = self.backward(incoming, inputs, saved)
            else:  # A body ends at its arguments, so what computes these is left out.
                saved = [each.detach().clone() for each in self.outputs[: len(results)]]
                found = self._derive(incoming, inputs)
            pairs = [(each, grad) for each, grad in zip(inputs, found, strict=True) if is_differentiable(each)]
            outputs = [torch.zeros_like(each) if grad is None else grad for each, grad in pairs]
        backward.arguments = [*incoming, *self.arguments, *saved]
        backward._end_body(outputs)
        return backward, [grad is not None for grad in found]

    def _derive(self, incoming: Sequence[Tensor], inputs: Sequence[Tensor]) -> Sequence[Tensor | None]:
        outputs = [each for each in self.outputs if is_differentiable(each)]
        wanted = [grad for grad, output in zip(incoming, outputs, strict=True) if output.requires_grad]
        return gradients_of(outputs, inputs, wanted, retain_graph=True, create_graph=torch.is_grad_enabled())


class _Composite(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: CompositeCall, keys: Keys, *tensors: Tensor) -> tuple[Tensor, ...]:
        operands = tensors[: len(call.arguments)]
        results = call.record(operands, keys)
        ctx.call, ctx.keys = call, keys
        ctx.save_for_backward(*operands, *(results if call.saves_results else ()))
        if call.backward is None:
            pairs = zip(results, call.outputs, strict=True)
            ctx.mark_non_differentiable(*(result for result, inner in pairs if not inner.requires_grad))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        call: CompositeCall = ctx.call
        wanted = [grad for grad, output in zip(grads, call.outputs, strict=True) if is_differentiable(output)]
        return None, None, *call.differentiate(wanted, ctx.saved_tensors, ctx.keys)
