"""One call of a user's composite. Its gradient is the backward composite.

That one's body includes the forward ops that it depends on. So it recomputes them, with the same random keys.
"""

import contextlib
import inspect
from collections.abc import Callable, Sequence

from torch import Tensor

from torch_xla import _XLAC
from torch_xla._src.capture.context import capturing
from torch_xla._src.capture.function import Call, Function, Keys, mask_of, spread, zeros_like
from torch_xla._src.capture.transforms import Gradients
from torch_xla._src.composites.attributes import Attributes
from torch_xla._src.util import R, is_differentiable

# It takes the gradients, the operands and the saved results.
Backward = Callable[[Sequence[Tensor], Sequence[Tensor], Sequence[Tensor]], Gradients]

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


class CompositeCall(Function):
    """A composite whose body is being recorded on `arguments`. `finish` replaces that with one node."""

    def __init__(self, name: str, version: int, attributes: Attributes, capture: "_XLAC.Capture | None" = None) -> None:
        super().__init__(name, capture)
        self.version, self.attributes = version, attributes
        self.own_backward: Backward | None = None
        self.narrow_attributes = False
        self.saves_results = False

    def finish(self, operands: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Tensor]:
        """Return the composite's results, given the body's."""
        try:
            self.end(outputs)
        finally:
            self.capture.set_open(False)
        self.saves_all = self.saves_results or self.own_backward is not None
        if self.own_backward is not None:
            self.differentiable = list(map(is_differentiable, outputs))
            if self.closed_over:
                raise RuntimeError(
                    f"{self.name} has its own backward, so each tensor that needs a gradient must be an argument"
                )
        return self(operands)

    def forward(self, operands: Sequence[Tensor], keys: Keys) -> tuple[list[Tensor], "_XLAC.SavedTensors"]:
        names_recorded.add(self.name)
        description = self.name, self.version, self.attributes, self.narrow_attributes
        with self.opened():
            results = self.capture.call(*description, self.arguments, self.outputs, self.checks, operands)
        return results, _XLAC.SavedTensors(results if self.saves_results else ())

    def backward(self, call: Call, grads: Gradients) -> Gradients:
        """The composite takes all floating-point gradients. Those that are undefined are zeros, and unused."""
        inputs, floating = self.inputs, list(map(is_differentiable, self.outputs))
        pairs = zip(grads, self.outputs, strict=True)
        given = [zeros_like(each) if grad is None else grad for grad, each in pairs if is_differentiable(each)]
        results = call.residuals.tensors if call.residuals else []
        wanted = {WANTED: [each.requires_grad for each in inputs if is_differentiable(each)]}
        backward = CompositeCall(f"{self.name}_backward", self.version, self.attributes | wanted, self.capture)
        backward.closed_over, backward.narrow_attributes = self.closed_over, self.narrow_attributes
        incoming = backward.placeholders(given)
        with self.opened(), capturing(self.capture):
            if self.own_backward is not None:
                saved = backward.placeholders(results)
                found = self.own_backward(incoming, inputs, saved)
            else:
                # A body ends at its arguments, so what computes these is left out. The derived gradient's own gradient
                # goes through the forward body, and so not through them.
                saved = [each.detach().clone() for each in self.outputs[: len(results)]]
                results = [each.detach() for each in results]
                used = zip(spread(incoming, floating), grads, strict=True)
                found = self.gradients([None if grad is None else each for each, grad in used])
            pairs = zip(found, inputs, strict=True)
            backward.arguments = [*incoming, *self.arguments, *saved]
            backward.end(
                [zeros_like(each) if grad is None else grad for grad, each in pairs if is_differentiable(each)]
            )
        recorded = spread(backward([*given, *call.operands(), *results]), map(is_differentiable, inputs))
        return [each if has else None for each, has in zip(recorded, mask_of(found), strict=True)]
