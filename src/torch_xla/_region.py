"""One call of a user's composite: its body, recorded on placeholders, and the autograd node that stands for it.

The body's own autograd graph is kept. Differentiating it records the backward composite, which reaches back through
the forward ops to the placeholders: so it recomputes the body, with the same random keys, and runs no Python twice.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_xla import _XLAC
from torch_xla._attributes import Attributes

Backward = Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor | None]]


def can_record(tensors: Sequence[Tensor]) -> bool:
    """Return whether these are plain xla tensors, outside any transform that must see the body's ops."""
    return (
        any(tensor.device.type == "xla" for tensor in tensors)
        and all(type(tensor) in (Tensor, torch.nn.Parameter) for tensor in tensors)
        and not torch.compiler.is_compiling()
        and not torch._C._are_functorch_transforms_active()
        and torch.autograd.forward_ad._current_level < 0
    )


def is_differentiable(tensor: Tensor) -> bool:
    """Return whether the tensor's dtype has gradients."""
    return tensor.is_floating_point() or tensor.is_complex()


def _detach(tensor: Tensor) -> Tensor:
    return tensor.detach()


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Keep the body's tensors from caches and hooks outside it: autocast's casts, and checkpointing's saved tensors."""
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        if torch._C._autograd._top_saved_tensors_default_hooks(False) is not None:
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(_detach, _detach))
        yield


@contextlib.contextmanager
def inside(region: "_XLAC.Region") -> Iterator[None]:
    """Record in the region, backward passes included, which would otherwise run on another thread."""
    region.enter()
    try:
        with isolated(), torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        region.leave()


class Call:
    """A composite whose body is being recorded on `arguments`. `finish` replaces that with one node."""

    def __init__(self, name: str, version: int, attributes: Attributes, region: "_XLAC.Region | None" = None) -> None:
        self.name, self.version, self.attributes = name, version, attributes
        self.region = region or _XLAC.Region(name)
        self.arguments: list[Tensor] = []
        self.outputs: list[Tensor] = []
        # For each tensor from outside that the body uses and that needs a gradient: its leaf inside, and itself.
        self.captured: list[tuple[Tensor, Tensor]] | None = None
        self.backward: Backward | None = None

    def placeholders(self, operands: Sequence[Tensor]) -> list[Tensor]:
        """Return what the body gets in place of each operand."""
        wanted = torch.is_grad_enabled()
        return [self.region.argument(each).requires_grad_(wanted and each.requires_grad) for each in operands]

    def finish(self, operands: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Tensor]:
        """Return the composite's results, given the body's."""
        try:
            if not torch.is_grad_enabled():
                self.outputs = list(outputs)
                return self.record(operands)
            # A view, so that even an output that comes straight from outside has an edge to cut.
            self.outputs = [each.view_as(each) if each.requires_grad else each for each in outputs]
            if self.captured is None:
                self.captured = self.region.cut_gradients(self.arguments, self.outputs)
            if self.captured and self.backward is not None:
                raise RuntimeError(
                    f"{self.name} has its own backward, so each tensor that needs a gradient must be an argument"
                )
            apply: Callable[..., tuple[Tensor, ...]] = _Composite.apply
            return list(apply(self, *operands, *(outer for _, outer in self.captured)))
        finally:
            self.region.set_open(False)

    def record(self, operands: Sequence[Tensor]) -> list[Tensor]:
        """Record the composite's node."""
        return self.region.call(self.name, self.version, self.attributes, self.arguments, self.outputs, list(operands))

    def differentiate(self, grads: Sequence[Tensor], operands: Sequence[Tensor]) -> list[Tensor | None]:
        """Record the backward composite. Return the gradients of the operands, then those of the captured tensors."""
        backward = Call(f"{self.name}_backward", self.version, self.attributes, self.region)
        backward.captured = self.captured
        self.region.set_open(True)
        incoming = backward.placeholders(grads)
        backward.arguments = [*incoming, *self.arguments]
        inputs = [*self.arguments, *(inner for inner, _ in self.captured or ())]
        try:
            with inside(self.region):
                found = self._gradients(incoming, inputs)
                results = [
                    torch.zeros_like(each) if grad is None else grad
                    for each, grad in zip(inputs, found, strict=True)
                    if is_differentiable(each)
                ]
        except BaseException:
            self.region.set_open(False)
            raise
        recorded = iter(backward.finish([*grads, *operands], results))
        gradients = [next(recorded) if is_differentiable(each) else None for each in inputs]
        return [None if inner is None else outer for inner, outer in zip(found, gradients, strict=True)]

    def _gradients(self, incoming: Sequence[Tensor], inputs: Sequence[Tensor]) -> Sequence[Tensor | None]:
        if self.backward is not None:
            return self.backward(incoming, inputs)
        outputs = [each for each in self.outputs if is_differentiable(each)]
        pairs = [pair for pair in zip(outputs, incoming, strict=True) if pair[0].requires_grad]
        found = iter(
            torch.autograd.grad(
                [output for output, _ in pairs],
                [each for each in inputs if each.requires_grad],
                [grad for _, grad in pairs],
                retain_graph=True,
                create_graph=torch.is_grad_enabled(),
                allow_unused=True,
            )
        )
        return [next(found) if each.requires_grad else None for each in inputs]


class _Composite(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, *tensors: Tensor) -> tuple[Tensor, ...]:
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
        call: Call = ctx.call
        wanted = [grad for grad, output in zip(grads, call.outputs, strict=True) if is_differentiable(output)]
        return None, *call.differentiate(wanted, ctx.saved_tensors)
