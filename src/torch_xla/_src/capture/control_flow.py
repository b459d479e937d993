"""Branches and loops on flat lists of xla tensors. Each is one instruction, and its gradient is another branch or loop.

The bodies are recorded once, on placeholders. A tensor that a body closes over gets its gradient too.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from torch_xla import _XLAC
from torch_xla._src.capture.context import capturing
from torch_xla._src.capture.function import (
    Call,
    Derivative,
    Edge,
    Function,
    Keys,
    Mask,
    defined,
    dense,
    edges_from,
    mask_of,
    spread,
    zeros_like,
)
from torch_xla._src.capture.transforms import Gradients
from torch_xla._src.util import is_differentiable

Body = Callable[[Sequence[Tensor]], Sequence[Tensor]]


def _types(tensors: Sequence[Tensor]) -> list[str]:
    return [f"{str(each.dtype).removeprefix('torch.')}{list(each.shape)}" for each in tensors]


def like(tensor: Tensor, row: bool = False) -> Tensor:
    """Return a contiguous tensor without data, of the type of this one or of its rows."""
    return torch.empty(tensor.shape[row:], dtype=tensor.dtype, device="meta", requires_grad=tensor.requires_grad)


def _filled(grads: Gradients, models: Sequence[Tensor], mask: Sequence[bool]) -> list[Tensor]:
    """Return the gradients that the mask selects, with zeros for those that are undefined."""
    chosen = zip(grads, models, mask, strict=False)
    return [zeros_like(model) if grad is None else grad for grad, model, has in chosen if has]


def record_bodies(name: str, codes: Sequence[Body], operands: Sequence[Tensor], carried: int = 0) -> list[Function]:
    """Record bodies that take the same arguments, like these. The first `carried` go round a loop."""
    first = Function(name)
    arguments, bodies = first.placeholders(list(map(like, operands))), [first]
    for each in arguments[:carried]:  # A carry may come to need a gradient in a later iteration.
        each.requires_grad_(is_differentiable(each) and torch.is_grad_enabled())
    bodies += [Function(name, first.capture) for _ in codes[1:]]
    try:
        with capturing(first.capture):
            for body, code in zip(bodies, codes, strict=True):
                body.arguments = arguments
                body.end(code(arguments), contiguous=True)
                for other in bodies:
                    other.closed_over = body.closed_over
    finally:
        first.capture.set_open(False)
    return bodies


class _Flow(Function):
    def __init__(self, name: str, bodies: Sequence[Function]) -> None:
        super().__init__(name, bodies[0].capture)
        self.bodies, self.closed_over = bodies, bodies[0].closed_over
        self.leaves = self.arguments = bodies[0].arguments

    def record(
        self, flow: "_XLAC.ControlFlow", operands: Sequence[Tensor], bodies: Sequence[Function], *extra: Tensor
    ) -> list[Tensor]:
        outputs = [[*each.outputs, *extra] for each in bodies]
        with self.opened():
            return self.capture.control_flow(flow, self.arguments, outputs, [each.checks for each in bodies], operands)


class _Cond(_Flow):
    """Its gradient computes again what it needs of the branch. The first operand is the predicate."""

    def __init__(self, codes: Sequence[Body], operands: Sequence[Tensor]) -> None:
        super().__init__("cond", record_bodies("cond", codes, operands))
        if len(set(map(tuple, types := [_types(each.outputs) for each in self.bodies]))) > 1:
            raise ValueError(f"cond expected branches with results of the same types, but got {types}")
        self.differentiable = list(map(max, *(each.differentiable for each in self.bodies)))

    def forward(self, operands: Sequence[Tensor], keys: Keys) -> tuple[list[Tensor], "_XLAC.SavedTensors"]:
        return self.record(_XLAC.ControlFlow.cond(), operands, self.bodies), _XLAC.SavedTensors(())

    def roots(self, mask: Mask) -> list[GradientEdge]:
        return [edge for body in self.bodies for edge in body.roots(mask)]

    def stand_ins(self, position: int) -> list[Tensor]:
        return [tensor for body in self.bodies for tensor in body.stand_ins(position)]

    def backward(self, call: Call, grads: Gradients) -> Gradients:
        derivatives, count = [Derivative(body, grads) for body in self.bodies], len(self.arguments)
        reached = list(map(max, *(each.reached for each in derivatives)))

        def branch(derivative: Derivative) -> Body:
            return lambda given: _filled(derivative.apply(given[count:], given[:count]), self.inputs, reached)

        operands = [*call.operands(), *defined(grads)]
        return spread(_Cond(list(map(branch, derivatives)), operands)(operands) if any(reached) else (), reached)


class _Loop(_Flow):
    """Its gradient is a scan in the other direction. The last body is the step."""

    def __init__(self, name: str, bodies: Sequence[Function], operands: Sequence[Tensor], carried: int) -> None:
        super().__init__(name, bodies)
        self.step, self.carried = bodies[-1], carried
        before, after = _types(self.arguments[:carried]), _types(self.step.outputs[:carried])
        if before != after:
            raise ValueError(f"{name} expected a body that keeps its carry's types, {before}, but got {after}")
        needed = bool(self.closed_over) or any(each.requires_grad for each in operands)
        self.has_gradient = needed and any(self.step.differentiable)
        results = [*self.arguments[:carried], *self.step.outputs[carried:]]
        self.differentiable = [self.has_gradient and each.requires_grad for each in results]

    def _edges_behind(self, mask: Mask) -> set[Edge]:
        """Those of one iteration, without the copies of its outputs."""
        return edges_from(root.node.next_functions[0] for root in self.step.roots(mask))

    def _with_earlier_iterations(self, mask: Mask) -> Mask:
        """Add the parts of the carry that have a gradient in some iteration before the last."""
        edges = self._edges_behind(mask)
        carry = [each.requires_grad and get_gradient_edge(each)[:2] in edges for each in self.arguments[: self.carried]]
        wider = (*map(max, carry, mask), *mask[self.carried :])
        return mask if wider == mask else self._with_earlier_iterations(wider)

    def _widened(self, mask: Mask) -> Mask:
        """Zeros can stand for undefined gradients where they reach no other ops, and so bring no NaN of their own."""
        wider = self._with_earlier_iterations(mask)
        return wider if wider == mask or self._edges_behind(wider) == self._edges_behind(mask) else mask

    def roots(self, mask: Mask) -> list[GradientEdge]:
        return self.step.roots(self._with_earlier_iterations(mask))

    def stand_ins(self, position: int) -> list[Tensor]:
        is_stacked = position >= len(self.arguments) + self.carried  # Eager too would save the rows, not their stack.
        return [] if is_stacked else self.step.stand_ins(position)

    def stacked_arguments(self, operands: Sequence[Tensor], length: int, first: int, reverse: bool) -> list[Tensor]:
        """Run the loop again, and return what each iteration took."""
        count = self.carried
        again = _Scan(lambda now: [*self.step(now)[:count], *now[:count]], operands, count, length, first, reverse)
        return [*again(operands)[count:], *operands[count:]]

    def backward_over(
        self,
        grads: Gradients,
        given: Sequence[Tensor],
        stacked: Sequence[Tensor],
        length: int,
        first: int = 0,
        reverse: bool = False,
    ) -> Gradients:
        """`stacked` has each iteration's values of `given`, which are tensors of the step.

        Until the same parts of the carry have a gradient in each iteration, those are taken one at a time.
        """
        count, rows = self.carried, slice(self.carried, len(self.arguments))
        totals: Gradients = [*grads[:count], *[None] * (len(self.inputs) - count)]  # For each input that is no row.
        pieces: list[tuple[int, Gradients]] = []  # For each stretch, its length and the gradients of its rows.
        done = 0
        while done < length and any(mask := self._widened(mask_of([*totals[:count], *grads[count:]]))):
            models = [*self.arguments[:count], *self.step.outputs[count:]]
            higher = torch.is_grad_enabled()
            wanted = [like(each).requires_grad_(higher) for each, has in zip(models, mask, strict=True) if has]
            derivative = Derivative(self.step, spread(wanted, mask), given)
            is_steady = self._widened((*derivative.reached[:count], *mask[count:])) == mask
            size = length - done if is_steady else 1
            start = done if reverse else length - done - size
            xs = [each.narrow(0, start, size) for each in (*defined(grads[count:]), *stacked)]
            totals = self._stretch(derivative, mask, totals, xs, size, first + start, not reverse)
            pieces.append((size, totals[rows]))
            done += size
        pieces.append((length - done, [None] * len(self.arguments[rows])))
        joined = [_join(pieces if reverse else pieces[::-1], i) for i in range(len(self.arguments[rows]))]
        return [*totals[:count], *joined, *totals[rows.stop :]]

    def _stretch(
        self,
        derivative: Derivative,
        mask: Mask,
        totals: Gradients,
        xs: Sequence[Tensor],
        length: int,
        first: int,
        reverse: bool,
    ) -> Gradients:
        """One scan, whose carry is the gradients of the carry, then the sums of those of the closed-over tensors."""
        count, closed, reached = self.carried, len(self.arguments), derivative.reached
        looped = [*map(max, mask[:count], reached), *[False] * (closed - count), *reached[closed:]]
        is_row = [count <= i < closed and has for i, has in enumerate(reached)]
        carry = _filled(totals, self.inputs, looped)

        def step(now: Sequence[Tensor]) -> list[Tensor]:
            before, rest = spread(now[: len(carry)], looped), now[len(carry) :]
            incoming = [each for each, has in zip(before[:count], mask, strict=False) if has]
            found = derivative.apply(incoming, rest)
            for i in range(closed, len(found)):
                found[i] = None if found[i] is None else found[i] + before[i]  # type: ignore[operator]
            return [*_filled(found, self.inputs, looped), *_filled(found, self.inputs, is_row)]

        if not any(reached):
            return [*[None] * closed, *totals[closed:]]
        results = _Scan(step, [*carry, *xs], len(carry), length, first, reverse)([*carry, *xs])
        after, rows = spread(results[: len(carry)], looped), spread(results[len(carry) :], is_row)
        own = [(rows if is_row[i] else after)[i] if reached[i] else None for i in range(closed)]
        return [*own, *(after[i] if reached[i] else totals[i] for i in range(closed, len(reached)))]


def _join(pieces: Sequence[tuple[int, Gradients]], index: int) -> Tensor | None:
    parts = [(size, grads[index]) for size, grads in pieces if size]
    if not (found := defined([part for _, part in parts])):
        return None
    filled = [found[0].new_zeros(size, *found[0].shape[1:]) if part is None else part for size, part in parts]
    return filled[0] if len(filled) == 1 else torch.cat(filled)


class _Scan(_Loop):
    """It stacks what the backward pass needs of each iteration, or with `recompute` only the carry."""

    def __init__(
        self,
        step: Body,
        operands: Sequence[Tensor],
        carried: int,
        length: int,
        first: int = 0,
        reverse: bool = False,
        recompute: bool = False,
    ) -> None:
        models = [like(each, i >= carried) for i, each in enumerate(operands)]
        bodies = [step] if isinstance(step, Function) else record_bodies("scan", [step], models, carried)
        super().__init__("scan", bodies, operands, carried)
        self.range = length, first, reverse
        self.residuals: Sequence[Tensor] = ()
        if self.has_gradient:
            self.residuals = self.arguments if recompute else self._residuals()

    def _residuals(self) -> list[Tensor]:
        backward = _XLAC.Capture("the backward pass of scan")
        incoming = [backward.argument(each) for each in self.step.outputs]
        with self.opened(), capturing(backward), torch.autocast("xla", enabled=False), torch.no_grad():
            return self.capture.residuals(backward, incoming, defined(self.step.gradients(incoming)))

    def forward(self, operands: Sequence[Tensor], keys: Keys) -> tuple[list[Tensor], "_XLAC.SavedTensors"]:
        rows = list(zip(self.arguments, operands, strict=True))[self.carried :]
        given = [
            next((xs for row, xs in rows if _XLAC.same_content(each, row) and _types([each]) == _types([row])), None)
            for each in self.residuals
        ]
        extra = [each for each, xs in zip(self.residuals, given, strict=True) if xs is None]
        length, first, reverse = self.range
        if length:
            flow = _XLAC.ControlFlow.scan(self.carried, length, reverse, first)
            results = self.record(flow, operands, self.bodies, *extra)
        else:
            outputs = [*self.step.outputs[self.carried :], *extra]
            results = dense(operands[: self.carried]) + [each.new_empty(0, *each.shape) for each in outputs]
        stacked = iter(results[len(self.step.outputs) :])
        residuals = [next(stacked) if xs is None else xs.detach().clone() for xs in given]
        return results[: len(self.step.outputs)], _XLAC.SavedTensors(residuals)

    def backward(self, call: Call, grads: Gradients) -> Gradients:
        if call.residuals is None or torch.is_grad_enabled():  # Residuals have no gradients.
            stacked = self.stacked_arguments(call.operands(), *self.range)
            return self.backward_over(grads, self.arguments, stacked, *self.range)
        return self.backward_over(grads, self.residuals, call.residuals.tensors, *self.range)


class _While(_Loop):
    """Its backward pass reads the number of iterations on the host, and then treats the loop as a scan."""

    def __init__(self, condition: Body, step: Body, carry: Sequence[Tensor]) -> None:
        bodies = record_bodies("while_loop", [torch.no_grad()(condition), step], carry, len(carry))
        super().__init__("while_loop", bodies, carry, len(carry))
        if (types := _types(self.bodies[0].outputs)) != ["bool[]"]:
            raise ValueError(f"while_loop expected a condition that returns a boolean scalar, but got {types}")

    def forward(self, operands: Sequence[Tensor], keys: Keys) -> tuple[list[Tensor], "_XLAC.SavedTensors"]:
        *results, count = self.record(_XLAC.ControlFlow.while_loop(), operands, self.bodies)
        return results, _XLAC.SavedTensors([count])

    def backward(self, call: Call, grads: Gradients) -> Gradients:
        operands = call.operands()
        length = int((call.residuals or self.forward(operands, {})[1]).tensors[0])
        return self.backward_over(grads, self.arguments, self.stacked_arguments(operands, length, 0, False), length)


def cond(predicate: Tensor, if_true: Body, if_false: Body, operands: Sequence[Tensor]) -> list[Tensor]:
    """Return `if_true(operands)` if the predicate's one element is not zero, and otherwise `if_false(operands)`."""
    given = [predicate.detach(), *operands]
    return _Cond([lambda arguments: if_true(arguments[1:]), lambda arguments: if_false(arguments[1:])], given)(given)


def while_loop(condition: Body, step: Body, carry: Sequence[Tensor]) -> list[Tensor]:
    """Replace the carry by `step(carry)` for as long as `condition(carry)` holds, and return it."""
    return _While(condition, step, carry)(carry)


def scan(
    step: Body, carry: Sequence[Tensor], xs: Sequence[Tensor], length: int, recompute: bool = False
) -> list[Tensor]:
    """`step` takes the carry and a row of each of `xs`, and returns the next carry and more rows, which are stacked.

    It may be one of `record_bodies`. With `recompute`, only each iteration's carry is saved for the backward pass.
    """
    return _Scan(step, [*carry, *xs], len(carry), length, recompute=recompute)([*carry, *xs])
