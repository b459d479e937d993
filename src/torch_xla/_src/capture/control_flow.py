"""Branches and loops on flat lists of xla tensors. Each is one instruction, and so is its gradient.

The bodies are recorded once, on placeholders, and their gradients right after them. A tensor that a body closes over
gets its gradient too.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_xla import _XLAC
from torch_xla._src.capture.context import capturing
from torch_xla._src.util import gradients_of, is_differentiable

Body = Callable[[Sequence[Tensor]], Sequence[Tensor]]
Gradients = Sequence[Tensor | None]


class TypeMismatch(ValueError):
    """Two branches return tensors of different shapes or dtypes, or a loop changes those of its carry."""


def _types(tensors: Sequence[Tensor]) -> list[str]:
    return [f"{str(each.dtype).removeprefix('torch.')}{list(each.shape)}" for each in tensors]


def _placeholder(capture: "_XLAC.Capture", like: Tensor, row: bool = False) -> Tensor:
    return capture.argument(torch.empty(like.shape[row:], dtype=like.dtype, device="meta"))


def _dense(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Each copy has a storage of its own, and an autograd edge for `cut_gradients` even if it is closed over."""
    return [each.clone(memory_format=torch.contiguous_format) for each in tensors]


def _or_zeros(gradients: Gradients, inputs: Sequence[Tensor]) -> list[Tensor]:
    pairs = zip(gradients, inputs, strict=True)
    return [torch.zeros_like(each) if grad is None else grad for grad, each in pairs if each.requires_grad]


class _Flow:
    """Bodies that take the same arguments. The first `carried` go round a loop, and those after `whole` are rows."""

    def __init__(self, name: str, operands: Sequence[Tensor], carried: int, whole: int) -> None:
        self.name, self.carried = name, carried
        self.capture = _XLAC.Capture(name)
        self.arguments = [_placeholder(self.capture, each, i >= whole) for i, each in enumerate(operands)]
        for i, (argument, operand) in enumerate(zip(self.arguments, operands, strict=True)):
            # A carry may come to need a gradient in a later iteration.
            wanted = is_differentiable(operand) if i < carried else operand.requires_grad
            argument.requires_grad_(wanted and torch.is_grad_enabled())
        self.outputs: list[list[Tensor]] = []  # Of each body.
        self.checks: list[_XLAC.Checks] = []
        self.inputs: list[Tensor] = []  # The arguments, then a leaf for each closed-over tensor that needs a gradient.
        self.differentiable: list[bool] = []  # For each result.
        self.reached: list[bool] = []  # For each input, whether it gets a gradient.

    def __call__(self, bodies: Sequence[Body], operands: Sequence[Tensor]) -> list[Tensor]:
        try:
            with capturing(self.capture):
                for body in bodies:
                    self.outputs.append(_dense(body(self.arguments)))
                    self.checks.append(self.capture.take_checks())
            self.check()
            closed_over = self.capture.cut_gradients(self.arguments, [t for each in self.outputs for t in each])
            needed = closed_over or any(each.requires_grad for each in operands)
            if not (torch.is_grad_enabled() and needed and any(t.requires_grad for each in self.outputs for t in each)):
                with torch.no_grad():
                    return self.forward(operands)[0]
            self.inputs = [*self.arguments, *(inner for inner, _ in closed_over)]
            self.record_backward()
            apply: Callable[..., tuple[Tensor, ...]] = _AutogradNode.apply
            return list(apply(self, *operands, *(outer for _, outer in closed_over)))
        finally:
            self.capture.set_open(False)

    @contextlib.contextmanager
    def recording(self, backward: "_XLAC.Capture") -> Iterator[None]:
        try:
            with capturing(backward), torch.autocast("xla", enabled=False), torch.no_grad():
                yield
        finally:
            backward.set_open(False)

    def differentiate(self, outputs: Sequence[Tensor], incoming: Sequence[Tensor]) -> Gradients:
        """`incoming` has a gradient for each differentiable result."""
        results = [each for each, wanted in zip(outputs, self.differentiable, strict=True) if wanted]
        grads = [grad for grad, each in zip(incoming, results, strict=True) if each.requires_grad]
        return gradients_of(results, self.inputs, grads) if grads else [None] * len(self.inputs)

    def check(self) -> None:
        raise NotImplementedError

    def record_backward(self) -> None:
        raise NotImplementedError

    def forward(self, operands: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Record the instruction. Return its results, and what `backward` needs."""
        raise NotImplementedError

    def backward(self, grads: Sequence[Tensor], saved: Sequence[Tensor]) -> list[Tensor]:
        """Return a gradient for each input that requires one."""
        raise NotImplementedError


class _Cond(_Flow):
    """Its gradient is a branch too, which computes again what it needs of the forward one."""

    def check(self) -> None:
        if len(set(map(tuple, types := [_types(each) for each in self.outputs]))) > 1:
            raise TypeMismatch(f"cond expected branches with results of the same types, but got {types}")

    def record_backward(self) -> None:
        self.differentiable = [a.requires_grad or b.requires_grad for a, b in zip(*self.outputs, strict=True)]
        backward = _XLAC.Capture("the backward pass of cond")
        pairs = zip(self.outputs[0], self.differentiable, strict=True)
        self.incoming = [_placeholder(backward, each) for each, wanted in pairs if wanted]
        with self.recording(backward):
            found = [self.differentiate(each, self.incoming) for each in self.outputs]
            self.gradients = [_dense(_or_zeros(each, self.inputs)) for each in found]
        self.reached = [a is not None or b is not None for a, b in zip(*found, strict=True)]

    def forward(self, operands: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        flow = _XLAC.ControlFlow.cond()
        return self.capture.control_flow(flow, self.arguments, self.outputs, self.checks, operands), [*operands]

    def backward(self, grads: Sequence[Tensor], saved: Sequence[Tensor]) -> list[Tensor]:
        arguments = [*self.arguments, *self.incoming]
        return self.capture.control_flow(_XLAC.ControlFlow.cond(), arguments, self.gradients, [], [*saved, *grads])


class _Scan(_Flow):
    """Its gradient is a scan in the other direction, over the residuals that the forward one has stacked.

    The backward carry is the gradients of the carry, then the sums of those of the closed-over tensors.
    """

    length = 0
    recomputes = False
    residuals: Sequence[Tensor] = ()

    def check(self) -> None:
        before, after = _types(self.arguments[: self.carried]), _types(self.outputs[-1][: self.carried])
        if before != after:
            raise TypeMismatch(f"{self.name} expected a body that keeps its carry's types, {before}, but got {after}")

    def record_backward(self) -> None:
        outputs, count = self.outputs[-1], len(self.arguments)
        self.differentiable = [
            each.requires_grad for each in (*self.arguments[: self.carried], *outputs[self.carried :])
        ]
        self.split = sum(self.differentiable[: self.carried])
        backward = _XLAC.Capture(f"the backward pass of {self.name}")
        pairs = zip(outputs, self.differentiable, strict=True)
        incoming = [_placeholder(backward, each) for each, wanted in pairs if wanted]
        self.sums = [_placeholder(backward, each) for each in self.inputs[count:]]
        self.incoming = [*incoming[: self.split], *self.sums, *incoming[self.split :]]
        with self.recording(backward):
            found = self.differentiate(outputs, incoming)
            own = _or_zeros(found[:count], self.arguments)
            sums = [
                total if grad is None else total + grad for total, grad in zip(self.sums, found[count:], strict=True)
            ]
            self.gradients = _dense([*own[: self.split], *sums, *own[self.split :]])
        self.reached = [grad is not None for grad in found]
        needed = self.capture.residuals(backward, self.incoming, self.gradients)
        self.residuals = [each.detach() for each in self.arguments] if self.recomputes else needed

    def forward(self, operands: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        rows = list(zip(self.arguments, operands, strict=True))[self.carried :]
        given = [
            next((xs for row, xs in rows if _XLAC.same_content(each, row) and _types([each]) == _types([row])), None)
            for each in self.residuals
        ]
        outputs = [*self.outputs[-1], *(each for each, xs in zip(self.residuals, given, strict=True) if xs is None)]
        results = self.scan(self.arguments, outputs, operands, self.carried, reverse=False)
        stacked = iter(results[len(self.outputs[-1]) :])
        return results[: len(self.outputs[-1])], [next(stacked) if xs is None else xs for xs in given]

    def backward(self, grads: Sequence[Tensor], saved: Sequence[Tensor]) -> list[Tensor]:
        carry = [*grads[: self.split], *(torch.zeros(each.shape, dtype=each.dtype, device="xla") for each in self.sums)]
        operands = [*carry, *grads[self.split :], *saved]
        results = self.scan([*self.incoming, *self.residuals], self.gradients, operands, len(carry), reverse=True)
        return [*results[: self.split], *results[len(carry) :], *results[self.split : len(carry)]]

    def scan(
        self, arguments: list[Tensor], outputs: list[Tensor], operands: Sequence[Tensor], carried: int, reverse: bool
    ) -> list[Tensor]:
        if self.length == 0:
            empty = (torch.empty(0, *each.shape, dtype=each.dtype, device="xla") for each in outputs[carried:])
            return [*_dense(operands[:carried]), *empty]
        flow = _XLAC.ControlFlow.scan(carried, self.length, reverse)
        return self.capture.control_flow(flow, arguments, [outputs], [] if reverse else self.checks[-1:], operands)


class _While(_Scan):
    """Its backward pass reads the number of iterations on the host, and then treats the loop as a scan."""

    def check(self) -> None:
        if (types := _types(self.outputs[0])) != ["bool[]"]:
            raise TypeMismatch(f"while_loop expected a condition that returns a boolean scalar, but got {types}")
        if len(self.outputs[1]) != self.carried:
            raise TypeMismatch(
                f"while_loop expected a body with {self.carried} results, but got {len(self.outputs[1])}"
            )
        super().check()

    def forward(self, operands: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        flow = _XLAC.ControlFlow.while_loop()
        *results, count = self.capture.control_flow(flow, self.arguments, self.outputs, self.checks, operands)
        return results, [count, *operands]

    def backward(self, grads: Sequence[Tensor], saved: Sequence[Tensor]) -> list[Tensor]:
        self.length = int(saved[0])
        return super().backward(grads, super().forward(saved[1:])[1])


class _AutogradNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, flow: _Flow, *tensors: Tensor) -> tuple[Tensor, ...]:
        results, saved = flow.forward(tensors[: len(flow.arguments)])
        ctx.flow = flow
        ctx.save_for_backward(*saved)
        ctx.mark_non_differentiable(*(each for each, has in zip(results, flow.differentiable, strict=True) if not has))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors  # This raises if an earlier backward pass has freed the graph.
        flow: _Flow = ctx.flow
        if torch.is_grad_enabled():
            raise NotImplementedError(f"{flow.name} on the xla device does not support create_graph=True")
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.flow = None  # Its bodies hold the weights' present values, which could then not be updated in place.
        found = iter(flow.backward([grad for grad, has in zip(grads, flow.differentiable, strict=True) if has], saved))
        gradients = [next(found) if each.requires_grad else None for each in flow.inputs]
        return None, *(grad if reached else None for grad, reached in zip(gradients, flow.reached, strict=True))


def cond(predicate: Tensor, if_true: Body, if_false: Body, operands: Sequence[Tensor]) -> list[Tensor]:
    """Return `if_true(operands)` if the predicate's one element is not zero, and otherwise `if_false(operands)`."""
    given = [predicate.detach(), *operands]
    branches = [lambda arguments: if_true(arguments[1:]), lambda arguments: if_false(arguments[1:])]
    return _Cond("cond", given, 0, len(given))(branches, given)


def while_loop(condition: Body, step: Body, carry: Sequence[Tensor]) -> list[Tensor]:
    """Replace the carry by `step(carry)` for as long as `condition(carry)` holds, and return it."""
    return _While("while_loop", carry, len(carry), len(carry))([torch.no_grad()(condition), step], carry)


def scan(
    step: Body, carry: Sequence[Tensor], xs: Sequence[Tensor], length: int, recompute: bool = False
) -> list[Tensor]:
    """`step` takes the carry and a row of each of `xs`, and returns the next carry and more rows, which are stacked.

    With `recompute`, only each iteration's carry is saved for the backward pass.
    """
    flow = _Scan("scan", [*carry, *xs], len(carry), len(carry))
    flow.length, flow.recomputes = length, recompute
    return flow([step], [*carry, *xs])
